//! Combines the store's readings into what a caller is told.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use super::active::ActiveRules;

use super::plan::{Match, MatchedDescriptor, Plan, Reserve, SizeSource};
use super::status::LimitStatus;
use crate::rules::{Rule, RuleSet};
use crate::store::{AnsweredBy, CounterKey, Readings, Role, refuses};
use crate::time::{Micros, SECOND};

#[derive(Clone)]
pub struct Decision {
    pub verdict: Verdict,
    /// The failure policy answered for at least one limit.
    pub degraded: bool,
    /// The rules have the call's domain.
    pub has_domain: bool,
    /// The server's shadow mode is on, so no limit refuses.
    pub all_in_shadow: bool,
    /// The call would have been refused, but for the server's shadow mode.
    pub(super) is_spared: bool,
    pub descriptors: Vec<MatchedDescriptor>,
    /// Every limit that the call met, in the order of its descriptors. A limit that the failure
    /// policy let pass is left out, since nothing is known of it.
    pub limits: Vec<LimitStatus>,
    /// The counters that no client is told of, and the limits that the failure policy let pass.
    pub(super) hidden: Vec<LimitStatus>,
    pub(super) reserves: Vec<Reserve>,
    pub(super) active: Arc<ActiveRules>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Allowed,
    /// The call would have been refused, but a shadow mode allows it.
    Shadowed,
    /// A limit refuses the call.
    Refused,
    /// A `deny` rule or a block refuses the call.
    Denied,
}

pub struct Origins {
    pub size_until: Option<Micros>,
    pub overage: SizeSource,
    pub overage_until: Option<Micros>,
}

/// The one limit that a client is told of.
#[derive(Clone, Copy, Debug)]
pub struct Headline {
    pub size: u64,
    pub remaining: u64,
    /// For a refused call, the time until it would pass.
    pub reset: Micros,
}

impl Verdict {
    pub fn allows(self) -> bool {
        matches!(self, Self::Allowed | Self::Shadowed)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Allowed => "allowed",
            Self::Shadowed => "shadowed",
            Self::Refused => "refused",
            Self::Denied => "denied",
        }
    }
}

impl Decision {
    /// `readings` are the store's answers to the plan's limits.
    pub(super) fn new(plan: Plan, readings: Readings, shadow_mode: bool) -> Self {
        let Plan {
            active,
            descriptors,
            limits,
            reserves,
            denied,
            has_domain,
            ..
        } = plan;
        let degraded = readings
            .iter()
            .any(|reading| reading.answered_by != AnsweredBy::Store);
        let (mut readings, planned) = (readings.into_iter(), limits);
        let (mut limits, mut hidden) = (Vec::with_capacity(planned.len()), Vec::new());
        for matched in planned {
            let status = LimitStatus::new(matched, &mut readings);
            if status.is_shown() {
                limits.push(status);
            } else {
                hidden.push(status);
            }
        }
        let refused = refuses(
            limits
                .iter()
                .chain(&hidden)
                .map(|status| (status.role(), status.reading.over)),
        );

        let over_in_shadow = limits.iter().any(|status| {
            status.reading.over
                && (status.is_dry_run() || descriptors[status.matched.descriptor].shadow)
        });
        let denied_in_shadow = descriptors
            .iter()
            .any(|descriptor| descriptor.shadow && descriptor.is_denied());
        let verdict = if (refused || denied) && shadow_mode {
            Verdict::Shadowed
        } else if refused {
            Verdict::Refused
        } else if denied {
            Verdict::Denied
        } else if over_in_shadow || denied_in_shadow {
            Verdict::Shadowed
        } else {
            Verdict::Allowed
        };
        Self {
            verdict,
            degraded,
            has_domain,
            all_in_shadow: shadow_mode,
            is_spared: (refused || denied) && shadow_mode,
            descriptors,
            limits,
            hidden,
            reserves,
            active,
        }
    }

    /// The rules that were in force for this call.
    pub fn rules(&self) -> &RuleSet {
        &self.active.rules
    }

    pub fn rule(&self, descriptor: &MatchedDescriptor) -> Option<&Rule> {
        descriptor.rule.map(|id| self.active.rule(id))
    }

    /// The path of the descriptor's rule, such as `plan=free,user`.
    pub fn rule_path(&self, descriptor: &MatchedDescriptor) -> String {
        match self.rule(descriptor) {
            Some(rule) => self.active.rules.path(rule),
            None if descriptor.matched == Match::Blocked => "blocked".to_owned(),
            None => "override".to_owned(),
        }
    }

    /// Where a limit's overage came from, and when the client's own size and overage end.
    pub fn origins(&self, status: &LimitStatus) -> Origins {
        let (descriptor, name) = (self.descriptor_of(status), &status.matched.name);
        let rule = self
            .rule(descriptor)
            .filter(|_| name.is_some() && !descriptor.terms.is_empty());
        let Some((rule, limit)) = rule.and_then(|rule| {
            Some((
                rule,
                rule.limits().iter().find(|limit| limit.name == *name)?,
            ))
        }) else {
            return Origins {
                size_until: None,
                overage: SizeSource::Rule,
                overage_until: None,
            };
        };
        let own = descriptor
            .terms
            .own_allowance(limit.names(), status.reading.at);
        let plan = descriptor.terms.plan().and_then(|plan| {
            self.rules()
                .clients_or_secrets(rule.domain.as_bytes())
                .plan(plan)
        });
        let is_from_plan = plan.is_some_and(|(_, sizes)| {
            limit.names().any(|name| {
                sizes
                    .get(name)
                    .is_some_and(|allowance| allowance.overage.is_some())
            })
        });
        Origins {
            size_until: own.size.and_then(|(_, until)| until),
            overage: if own.overage.is_some() {
                SizeSource::Client
            } else if is_from_plan {
                SizeSource::Plan
            } else {
                SizeSource::Rule
            },
            overage_until: own.overage.and_then(|(_, until)| until),
        }
    }

    /// The limit's `name`, or else the path of its rule.
    pub fn name(&self, status: &LimitStatus) -> String {
        match &status.matched.name {
            Some(name) => name.to_string(),
            None => self.rule_path(self.descriptor_of(status)),
        }
    }

    /// The limit's `name`, or else its rule's key and its window. It tells a rule's limits apart, and has no value in it.
    pub fn short_name(&self, status: &LimitStatus) -> String {
        match (&status.matched.name, self.rule(self.descriptor_of(status))) {
            (Some(name), _) => name.to_string(),
            (None, Some(rule)) if status.matched.source != SizeSource::Request => format!(
                "{}-{}s",
                rule.key,
                status.matched.check.limit.window / SECOND
            ),
            (None, _) => "override".to_owned(),
        }
    }

    pub fn descriptor_of(&self, status: &LimitStatus) -> &MatchedDescriptor {
        &self.descriptors[status.matched.descriptor]
    }

    /// The tightest of one descriptor's limits, which is the one that the descriptor reports.
    pub fn tightest_of(&self, descriptor: &MatchedDescriptor) -> Option<&LimitStatus> {
        self.limits_of(descriptor)
            .filter(|status| !status.is_dry_run())
            .reduce(|tightest, status| {
                if status.is_tighter_than(tightest) {
                    status
                } else {
                    tightest
                }
            })
    }

    /// Every counter that the call met, reported or not.
    pub fn statuses(&self) -> impl Iterator<Item = &LimitStatus> {
        self.limits.iter().chain(&self.hidden)
    }

    pub fn limits_of(
        &self,
        descriptor: &MatchedDescriptor,
    ) -> impl Iterator<Item = &LimitStatus> + use<'_> {
        let index = descriptor.index;
        let first = self
            .limits
            .partition_point(|status| status.matched.descriptor < index);
        self.limits[first..]
            .iter()
            .take_while(move |status| status.matched.descriptor == index)
    }

    /// Whether the descriptor is denied or over a limit, even if only in shadow mode.
    pub fn is_over(&self, descriptor: &MatchedDescriptor) -> bool {
        descriptor.is_denied()
            || (self.verdict == Verdict::Refused && self.is_held_back())
            || self
                .tightest_of(descriptor)
                .is_some_and(|status| status.reading.over)
    }

    /// Whether the descriptor can refuse nothing, because of its rule's shadow mode or the server's.
    pub fn is_in_shadow(&self, descriptor: &MatchedDescriptor) -> bool {
        descriptor.shadow || self.all_in_shadow
    }

    /// The limit that the whole call reports. For a refused call it is the one to wait for, and
    /// for any other the one with least remaining. A client is never told of a limit in shadow mode.
    pub fn tightest(&self) -> Option<&LimitStatus> {
        if self.verdict == Verdict::Refused {
            // A quota that is too small for the call never makes room, so the wait is for the others.
            return self
                .longest_wait(|status| {
                    !status.is_too_small() && !self.is_filled_by_the_call(status)
                })
                .or_else(|| self.longest_wait(|_| true));
        }
        let live = self
            .descriptors
            .iter()
            .filter(|descriptor| !self.is_in_shadow(descriptor));
        let with_latest = live.flat_map(|descriptor| {
            let is_over = self.is_over(descriptor);
            let limits = self
                .limits_of(descriptor)
                .filter(move |status| !status.is_dry_run() && status.reading.over == is_over);
            limits.map(|status| (status, self.latest_of_quota(status)))
        });
        let tightest = with_latest.min_by_key(|(status, latest)| {
            (
                status.reading.over,
                latest.remaining(),
                Reverse(latest.reading.reset),
            )
        });
        tightest.map(|(_, latest)| latest)
    }

    /// Whether the call's earlier hits on a quota's counter leave no room for this one's, however long it waits.
    fn is_filled_by_the_call(&self, status: &LimitStatus) -> bool {
        if !matches!(status.role(), Role::Quota(_)) {
            return false;
        }
        let earlier = self
            .limits
            .iter()
            .take_while(|other| !std::ptr::eq(*other, status));
        let charged = earlier.filter(|other| {
            other.reading.charged && other.matched.check.key == status.matched.check.key
        });
        let hits: u64 = charged.map(|other| other.matched.check.hits).sum();
        hits > 0 && hits + status.matched.check.hits > status.reading.ceiling
    }

    /// A call can pass on one quota and then overspend the same counter through another descriptor.
    fn latest_of_quota<'a>(&'a self, status: &'a LimitStatus) -> &'a LimitStatus {
        let is_later = |other: &&LimitStatus| other.reading.after > status.reading.after;
        match status.role() {
            Role::Quota(_) => self
                .limit_with_key(status.matched.check.key)
                .filter(is_later)
                .unwrap_or(status),
            Role::Enforced | Role::Advisory => status,
        }
    }

    /// The limit that a refused call must wait longest for. Every enforced limit must have room, but any
    /// one group of quotas will do. It is `None` if the call depends on a limit that will never `make_room`.
    pub(super) fn longest_wait(
        &self,
        makes_room: impl Fn(&LimitStatus) -> bool,
    ) -> Option<&LimitStatus> {
        let can_pass = |status: &LimitStatus| !status.reading.over || makes_room(status);
        let mut needed = Vec::new();
        let mut quota_groups = BTreeMap::<u16, Vec<&LimitStatus>>::new();
        for status in &self.limits {
            match status.role() {
                Role::Enforced if !can_pass(status) => return None,
                Role::Enforced => needed.push(status),
                Role::Quota(group) => quota_groups.entry(group).or_default().push(status),
                Role::Advisory => {}
            }
        }
        if !quota_groups.is_empty() {
            let open_groups = quota_groups
                .into_values()
                .filter(|group| group.iter().all(|status| can_pass(status)));
            let slowest_of_each = open_groups
                .filter_map(|group| group.into_iter().max_by_key(|status| status.delay()));
            needed.push(slowest_of_each.min_by_key(|status| status.delay())?);
        }
        needed.into_iter().max_by_key(|status| status.delay())
    }

    /// Whether the descriptor's own limits, and those of its group of quotas, all had room.
    pub fn has_room(&self, descriptor: &MatchedDescriptor) -> bool {
        let is_spent = |other: &MatchedDescriptor| !other.shadow && self.is_over(other);
        match descriptor.quota {
            Some(_) => !self
                .descriptors
                .iter()
                .any(|other| other.quota == descriptor.quota && is_spent(other)),
            None => !is_spent(descriptor),
        }
    }

    pub(super) fn limit_with_key(&self, key: CounterKey) -> Option<&LimitStatus> {
        self.limits
            .iter()
            .rfind(|status| status.matched.check.key == key)
    }

    /// This decision, had the counter with `key` refused the call for `wait`.
    pub(super) fn refused_by(&self, key: CounterKey, wait: Micros) -> Self {
        let mut refusal = Self {
            verdict: Verdict::Refused,
            ..self.clone()
        };
        for status in refusal
            .limits
            .iter_mut()
            .filter(|status| status.matched.check.key == key)
        {
            status.reading.over = true;
            status.reading.reset = wait;
            status.reading.wait = wait;
        }
        refusal
    }

    /// This decision, as it reads after `age` has passed.
    pub(super) fn aged(mut self, age: Micros) -> Self {
        for status in &mut self.limits {
            status.reading.reset = status.reading.reset.saturating_sub(age);
            status.reading.wait = status.reading.wait.saturating_sub(age);
        }
        self
    }

    /// How long until the same call would pass, if a limit refused it.
    pub fn retry_after(&self) -> Option<Micros> {
        if self.verdict != Verdict::Refused {
            return None;
        }
        if self.is_held_back() {
            return Some(SECOND);
        }
        self.tightest().map(|status| status.reading.wait.max(1))
    }

    /// What a client's rate limit headers say, if a limit applies.
    pub fn headline(&self) -> Option<Headline> {
        if self.verdict == Verdict::Denied {
            return None;
        }
        let status = self.tightest()?;
        Some(Headline {
            size: status.reading.capacity,
            remaining: status.remaining(),
            reset: self.retry_after().unwrap_or(status.reading.reset),
        })
    }
}
