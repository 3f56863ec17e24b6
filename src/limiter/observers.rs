//! What watches decisions and changes none: the metrics, the console's samples, the refusal history and the log.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::active::ActiveRules;
use super::history::History;
use super::rule_calls::CallCounts;
use super::samples::Samples;
use super::{
    Call, Cost, Decision, Descriptor, Error, LimitStatus, Match, MatchedDescriptor, RefusalCause,
    Verdict,
};
use crate::algorithm::MAX_COUNT;
use crate::rules::{DescriptorEntry, Masked, Rule, RuleSet, Selector, show_descriptor};

use crate::store::Role;
use crate::telemetry::{Metrics, Naming, Series, Stat, Throttle};

/// An override's statistics are named by its entries, and this many are enough to tell them apart.
const MAX_NAMED_ENTRIES: usize = 8;

/// A name takes this many bytes of a text that a caller chose.
const MAX_CALLERS_TEXT: usize = 256;

/// One descriptor of a decided call.
struct Decided<'a, 'call> {
    domain: &'a [u8],
    descriptor: &'a Descriptor<'call>,
    matched: &'a MatchedDescriptor,
    decision: &'a Decision,
}

impl<'call> Decided<'_, 'call> {
    fn masked(&self) -> Masked<'call> {
        self.descriptor
            .masked(&self.decision.active.rules, self.domain)
    }
}

pub struct Observers {
    pub metrics: Arc<Metrics>,
    pub samples: Samples,
    pub history: Option<History>,
    refusal_log: Throttle,
    started: Instant,
}

impl Observers {
    pub fn new(metrics: Arc<Metrics>, history: Option<History>) -> Self {
        Self {
            metrics,
            samples: Samples::default(),
            history,
            refusal_log: Throttle::new(Duration::from_secs(1)),
            started: Instant::now(),
        }
    }

    /// How one of the `active` rules has answered on this replica.
    pub fn calls_of(&self, active: &ActiveRules, rule: &Rule, now: Instant) -> CallCounts {
        active.state(rule).calls.counts(now - self.started)
    }
    /// A call that chose to wait has no `start`, which keeps it out of the latency histogram.
    pub(super) fn record(
        &self,
        call: &Call<'_>,
        decided: &Result<Decision, Error>,
        start: Option<Instant>,
    ) {
        let now = Instant::now();
        if let Some(start) = start {
            self.metrics
                .decision_duration
                .observe((now - start).as_secs_f64());
        }
        let decision = match decided {
            Ok(decision) => decision,
            Err(error) => return self.record_error(error),
        };
        self.record_verdict(decision.verdict);
        if decision.is_spared {
            self.metrics.global_shadow_mode.inc();
        }
        if !decision.has_domain && !decision.is_held_back() {
            self.metrics.unknown_domain_calls.inc();
        }
        for status in decision.statuses() {
            self.record_counter(decision, status);
        }
        for (matched, descriptor) in decision.descriptors.iter().zip(&call.descriptors) {
            let decided = Decided {
                domain: call.domain,
                descriptor,
                matched,
                decision,
            };
            if matched.matched == Match::Miss {
                self.record_miss(&decided, now);
                continue;
            }
            self.record_match(&decided);
            self.record_hits(&decided);
            if descriptor.cost.asked_hits().is_some() {
                self.record_answer(call, &decided, now);
            }
        }
    }

    fn record_counter(&self, decision: &Decision, status: &LimitStatus) {
        let (matched, reading) = (&status.matched, &status.reading);
        // Members in shadow mode draw on a bucket of their own.
        let has_own_bucket = matched.check.role == Role::Advisory;
        if let Some(pool) = &matched.pool
            && let Some(rule) = decision.rule(decision.descriptor_of(status))
            && reading.at > 0
            && !has_own_bucket
        {
            return decision.active.note_pool(&rule.domain, pool, reading);
        }
        if matched.tracks_reservations() {
            self.metrics
                .reservations_timed_out
                .inc_by(reading.timed_out);
        }
        if status.is_dry_run()
            && reading.over
            && let Some(rule) = decision.rule(decision.descriptor_of(status))
        {
            self.metrics
                .dry_run_refusals
                .with_label_values(&[&*rule.domain, &decision.name(status)])
                .inc();
        }
    }

    /// Counts a call that got no decision.
    pub fn record_error(&self, error: &Error) {
        self.metrics.failed.inc();
        match error {
            Error::Store(_) => self.metrics.store_errors.inc(),
            _ => self.metrics.service_errors.inc(),
        }
    }

    fn record_verdict(&self, verdict: Verdict) {
        match verdict {
            Verdict::Allowed => self.metrics.allowed.inc(),
            Verdict::Shadowed => self.metrics.shadowed.inc(),
            Verdict::Refused => self.metrics.refused.inc(),
            Verdict::Denied => self.metrics.denied.inc(),
        }
    }

    fn record_match(
        &self,
        Decided {
            decision, matched, ..
        }: &Decided<'_, '_>,
    ) {
        if let Some(rule) = decision.rule(matched) {
            let counter = || {
                self.metrics
                    .descriptors
                    .with_label_values(&[&*rule.domain, "yes"])
            };
            decision
                .active
                .state(rule)
                .matched
                .get_or_init(counter)
                .inc();
        }
    }

    /// Drops the clients' values that the metrics and the samples hold.
    pub fn forget_values(&self) {
        self.samples.clear();
        self.metrics.series.remove_named_by_callers();
    }

    fn record_miss(&self, decided: &Decided<'_, '_>, now: Instant) {
        let rules = decided.decision.rules();
        if let Some(domain) = rules.domain(decided.domain) {
            // A rule with no limit exempts its descriptors on purpose.
            let is_exempt = rules
                .find(domain, decided.descriptor.entries())
                .is_some_and(|rule| rules.is_terminal(rule.id));
            self.metrics
                .descriptors
                .with_label_values(&[&*domain.name, if is_exempt { "yes" } else { "no" }])
                .inc();
        } else {
            let series =
                self.metrics
                    .series
                    .get(callers_text(decided.domain), [], Naming::ByCaller);
            series.add(Stat::DomainNotFound, 1);
        }
        self.samples
            .note_miss(decided.domain, || decided.masked(), now);
    }

    /// Adds to the reference's statistics, which count hits and not calls.
    fn record_hits(&self, decided: &Decided<'_, '_>) {
        let Decided {
            domain,
            matched,
            decision,
            ..
        } = *decided;
        let is_denied_by_rule = matched.is_denied() && matched.rule.is_some();
        if !is_denied_by_rule && decision.tightest_of(matched).is_none() {
            return;
        }
        let table = &self.metrics.series;
        let Some(rule) = decision.rule(matched) else {
            let masked = decided.masked();
            let entries = masked.entries().take(MAX_NAMED_ENTRIES);
            let series = table.get(
                domain,
                entries.map(|(key, value)| name_part(callers_text(key), callers_text(value))),
                Naming::ByCaller,
            );
            return self.add_hits(&series, decided);
        };
        let rules = &decision.active.rules;
        let cached = &decision.active.state(rule).series;
        if let Some(series) = cached.get() {
            return self.add_hits(series, decided);
        }
        let name = series_name(rules, rule, decided.masked().entries());
        if rule.detailed_metric
            || rules
                .ancestry(rule)
                .iter()
                .any(|level| level.value_to_metric)
        {
            self.add_hits(&table.get(domain, name, Naming::ByCaller), decided);
        } else {
            self.add_hits(
                cached.get_or_init(|| table.get(domain, name, Naming::ByRule)),
                decided,
            );
        }
    }

    /// As in the reference, charged hits are split where they cross the near mark and the limit.
    fn add_hits(&self, series: &Series, decided: &Decided<'_, '_>) {
        let cost = match decided.descriptor.cost {
            Cost::Hits(hits) | Cost::Reserve { estimate: hits, .. } => hits,
            Cost::Settle { .. } => return,
            Cost::Refund(hits) => return series.add(Stat::TotalNegativeHits, hits.min(MAX_COUNT)),
        };
        let status = decided.decision.tightest_of(decided.matched);
        let hits = status.map_or(cost.min(MAX_COUNT), |status| status.matched.check.hits);
        let mut hits_over = if decided.decision.is_over(decided.matched) {
            hits
        } else {
            0
        };
        if let Some(reading) = status.map(|status| &status.reading)
            && reading.after > reading.before
        {
            let limit = reading.capacity;
            let near_mark = (reading.capacity as f32 * self.metrics.near_limit_ratio) as u64;
            hits_over =
                hits_over.min((reading.before + hits).saturating_sub(reading.before.max(limit)));
            let hits_near = reading
                .after
                .min(limit)
                .saturating_sub(reading.before.max(near_mark));
            series.add(Stat::NearLimit, hits_near);
            if !reading.over {
                series.add(Stat::WithinLimit, hits);
            }
        }
        series.add(Stat::TotalHits, hits);
        series.add(Stat::OverLimit, hits_over);
        if decided.matched.shadow {
            series.add(Stat::ShadowMode, hits_over);
        }
    }

    /// Adds to the console's figures, which count calls, and logs a refusal.
    fn record_answer(&self, call: &Call<'_>, decided: &Decided<'_, '_>, now: Instant) {
        let Decided {
            domain,
            descriptor,
            matched,
            decision,
        } = *decided;
        let refusal = decision.refusal_of(matched);
        // The `deny` policy refuses without asking a limit, so the rule has not answered.
        let rule_answered = refusal.is_none_or(|refusal| {
            refusal.cause != RefusalCause::FailurePolicy || refusal.limit.is_some()
        });
        if rule_answered && let Some(rule) = decision.rule(matched) {
            let calls = &decision.active.state(rule).calls;
            let earlier_calls = calls.add(refusal.map(|refusal| refusal.cause), now - self.started);
            let hits = descriptor
                .cost
                .asked_hits()
                .unwrap_or(0)
                .clamp(1, MAX_COUNT);
            let client = || {
                decided
                    .masked()
                    .folded(decision.active.client_settings(domain))
            };
            self.samples.note_call(
                domain,
                client,
                || decision.rule_path(matched),
                hits,
                earlier_calls,
                now,
            );
        }
        let Some(refusal) = refusal else {
            return;
        };
        if refusal.cause == RefusalCause::Limit
            && let Some(status) = refusal.limit
        {
            self.metrics
                .limit_refusals
                .with_label_values(&[
                    &*String::from_utf8_lossy(domain),
                    &decision.short_name(status),
                ])
                .inc();
        }
        self.samples.note_refusal(
            domain,
            || decided.masked(),
            refusal.cause,
            || decision.rule_path(matched),
            now,
        );
        if let Some(history) = &self.history {
            history.note(call, decision, &refusal, now);
        }
        if tracing::enabled!(tracing::Level::INFO)
            && let Some(more) = self.refusal_log.admit()
        {
            let client = if tracing::enabled!(tracing::Level::DEBUG) {
                decided.masked()
            } else {
                decision.rules().as_ids(domain, descriptor.entries())
            };
            tracing::info!(
                domain = &*String::from_utf8_lossy(domain),
                rule = decision.rule_path(matched),
                client = show_descriptor(client.entries()),
                shadow = refusal.cause == RefusalCause::Shadow,
                more,
                "refused"
            );
        }
    }
}

/// The reference's name for a rule's statistics, with a part for each level.
fn series_name<'a>(
    rules: &RuleSet,
    rule: &Rule,
    entries: impl Iterator<Item = DescriptorEntry<'a>>,
) -> Vec<Vec<u8>> {
    let mut parts = Vec::new();
    for (level, (key, value)) in rules.ancestry(rule).into_iter().zip(entries) {
        let shows_value = !level.share_threshold && (rule.detailed_metric || level.value_to_metric);
        parts.push(match &level.selector {
            Selector::Exact(_) => name_part(key, value),
            // The reference's detailed name keeps the separator of an empty value.
            _ if value.is_empty() && rule.detailed_metric && !rule.shares_on_path => {
                [key, b"_"].concat()
            }
            _ if shows_value => name_part(key, callers_text(value)),
            Selector::Any => name_part(key, b""),
            selector => name_part(key, selector.to_string().as_bytes()),
        });
    }
    parts
}

fn callers_text(text: &[u8]) -> &[u8] {
    &text[..text.len().min(MAX_CALLERS_TEXT)]
}

fn name_part(key: &[u8], value: &[u8]) -> Vec<u8> {
    if value.is_empty() {
        key.to_vec()
    } else {
        [key, value].join(&b'_')
    }
}
