//! Matches a call's descriptors against the rules, and says what to ask the store for each limit.

mod checks;
mod sizing;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ahash::{AHashMap, AHashSet};
use smallvec::SmallVec;

use self::checks::Checks;
pub use self::sizing::SizeSource;
use super::active::ActiveRules;
use super::call::{Api, Call, Cost, Descriptor, Invalid};
use super::lockout::LockoutChecks;
use super::reports::Reporting;
use super::{Settings, overrides};
use crate::algorithm::Algorithm;
use crate::bounds::MAX_LIMITS;
use crate::clients::{AppliedTerms, DomainRecords};
use crate::ledger::{Account, Usage};
use crate::policy::FailurePolicy;
use crate::rules::{ClientId, ClientSettings, Domain, Effect, Rule, RuleId, RuleLimit, Unit};
use crate::store::{AnsweredBy, Check, CounterKey, Reading, Store, Subject};
use crate::time::Micros;

/// Why the store is asked about a call's limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Decide,
    /// Decide, but charge nothing for a refusal, since a waiting call will try again.
    Attempt,
    /// Say what would be decided, and charge nothing.
    Preview,
    Usage,
    /// Report usage, and the open reservations too.
    Inspect,
    Reset,
}

/// A call after matching. With the store's readings it becomes a [`super::Decision`].
pub struct Plan {
    pub active: Arc<ActiveRules>,
    pub descriptors: Vec<MatchedDescriptor>,
    /// Every limit that the call meets, in the order of its descriptors.
    pub limits: Vec<MatchedLimit>,
    pub reserves: Vec<Reserve>,
    pub settles: Vec<Settle>,
    /// The domain's records, if they are needed and have not been read yet.
    pub unread_records: Option<Arc<DomainRecords>>,
    /// A `deny` rule or a block refuses the call, whatever the store says.
    pub denied: bool,
    pub policy: FailurePolicy,
    pub has_domain: bool,
    /// The domain has no rules because its file has never loaded.
    pub is_held_back: bool,
    /// The call does more than settle, so a block or a plan may matter to it.
    pub needs_records: bool,
}

/// One descriptor's reservation, which is stored once its call has been decided.
#[derive(Clone, Debug)]
pub struct Reserve {
    /// The descriptor's position in the call.
    pub descriptor: usize,
    pub key: CounterKey,
    pub subject: Subject,
    pub estimate: u64,
    pub timeout: Micros,
    /// Envoy settles a reservation even if that was refused.
    pub is_from_envoy: bool,
}

/// One descriptor's settle.
pub struct Settle {
    pub key: CounterKey,
    pub cost: Option<u64>,
    pub timeout: Micros,
    /// The limits that the descriptor meets now. They are charged if the store does not know the reservation.
    pub limits: Vec<MatchedLimit>,
}

/// What the rules say about one descriptor.
#[derive(Clone, Debug)]
pub struct MatchedDescriptor {
    /// The descriptor's position in the call.
    pub index: usize,
    /// An override that stands alone has no rule.
    pub rule: Option<RuleId>,
    pub matched: Match,
    pub shadow: bool,
    /// The group of quotas that it belongs to, named by the position of its first descriptor.
    pub quota: Option<u16>,
    /// What the records of its entries say.
    pub terms: AppliedTerms,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Match {
    /// The descriptor reached no rule, or a rule that has no effect.
    Miss,
    Limited,
    /// Another rule of the same call replaces all of its limits.
    Replaced,
    Unlimited,
    /// A `deny` rule.
    Denied,
    /// A client's record.
    Blocked,
}

/// What names the places where a counter's count may have been.
#[derive(Clone, Debug)]
pub struct Origin {
    pub subject: Subject,
    /// The reference's key, if the store may have it.
    pub envoy_key: Option<bytes::Bytes>,
    /// The reference itself counted under that key, which is then left as it is, for a rollback.
    pub is_of_the_reference: bool,
}

/// What a counter is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Limit,
    /// A limit that is counted and reported, beside others that can refuse.
    DryRun,
    /// The open reservations of a descriptor that has no limit on calls in flight. No client is told of this counter.
    Slots,
    /// The bucket of a pool. A client is told only of its own share, which comes next.
    Pool,
}

/// One limit that a call meets. This value carries the limit from matching to the answer.
#[derive(Clone, Debug)]
pub struct MatchedLimit {
    /// The position in the call of the descriptor that met the limit.
    pub descriptor: usize,
    pub kind: Kind,
    pub name: Option<Arc<str>>,
    pub unit: Unit,
    pub unit_multiplier: Option<u32>,
    pub source: SizeSource,
    pub hits_multiplier: u32,
    /// What the call costs against this limit, if it asks to go ahead.
    pub cost: u64,
    /// What the store is asked about the limit's own counter.
    pub check: Check,
    /// Where the call is billed, if the limit has a ledger.
    pub account: Option<Arc<Account>>,
    pub lockout: Option<Box<LockoutChecks>>,
    pub reporting: Option<Box<Reporting>>,
    /// It is set if the count may be in another counter, from which it is then carried over.
    pub origin: Option<Origin>,
    /// The name of the pool, if this is its bucket.
    pub pool: Option<Arc<str>>,
}

impl MatchedLimit {
    /// All that the store is asked for this limit. [`super::LimitStatus`] takes the readings in the same order.
    pub fn checks(&self) -> impl Iterator<Item = &Check> {
        let lockout = self
            .lockout
            .iter()
            .flat_map(|lockout| [&lockout.lock, &lockout.spent]);
        let mark = self.reporting.as_deref().and_then(Reporting::check);
        [&self.check].into_iter().chain(lockout).chain(mark)
    }

    /// What these hits add to the bill, if its counter gave this reading.
    pub fn usage(&self, hits: i64, reading: &Reading, now: Micros) -> Usage {
        let is_counted = self
            .account
            .as_ref()
            .is_some_and(|account| account.counter.is_some());
        if is_counted && reading.answered_by == AnsweredBy::Store {
            Usage::of_reading(hits, &self.check.limit, reading)
        } else {
            Usage::of(hits, now)
        }
    }

    /// Whether its slots are the count of its descriptor's open reservations.
    pub fn tracks_reservations(&self) -> bool {
        self.check.limit.algorithm == Algorithm::InFlight && self.kind != Kind::DryRun
    }
}

/// The names of the limits that the call's rules replace.
type Replaced<'a> = BTreeSet<&'a str>;

/// What is the same for all the limits of one call.
struct Planner<'a> {
    active: &'a ActiveRules,
    settings: &'a Settings,
    purpose: Purpose,
    api: Api,
    domain: &'a [u8],
    clients: Option<&'a ClientSettings>,
    records: Option<&'a DomainRecords>,
    /// This replica's time. It is read only for a domain that has records.
    now: Micros,
    replaced: Replaced<'a>,
    quotas_can_refuse: bool,
    is_one_descriptor: bool,
}

impl Plan {
    /// `time` is as of when clients' records apply. It is the store's time if it is `None`.
    pub fn new(
        active: Arc<ActiveRules>,
        settings: &Settings,
        store: &Store,
        call: &Call<'_>,
        purpose: Purpose,
        time: Option<Micros>,
    ) -> Result<Self, Invalid> {
        call.validate()?;
        let domain = active.rules.domain(call.domain);
        let has_domain = domain.is_some();
        let with_records = domain.filter(|domain| !domain.clients.client_keys.is_empty());
        let records = with_records.and_then(|domain| active.records(&domain.name));
        let unread_records = records.filter(|records| !records.is_loaded()).cloned();
        let now = records.map_or(0, |_| time.unwrap_or_else(|| store.now()));
        let is_decision = matches!(
            purpose,
            Purpose::Decide | Purpose::Attempt | Purpose::Preview
        );

        let (mut descriptors, replaced) = match_descriptors(&active, domain, settings, call);
        if let Some((domain, records)) = with_records.zip(records) {
            for (matched, descriptor) in descriptors.iter_mut().zip(&call.descriptors) {
                matched.terms = terms_of(descriptor, &domain.clients, records);
                if is_decision
                    && descriptor.cost.asked_hits().is_some()
                    && matched.terms.block(now).is_some()
                {
                    (matched.matched, matched.shadow) = (Match::Blocked, false);
                }
            }
        }
        let denied = is_decision && descriptors.iter().any(MatchedDescriptor::denies);

        let planner = Planner {
            active: &active,
            settings,
            purpose,
            api: call.api,
            domain: call.domain,
            clients: domain.map(|domain| &domain.clients),
            records: records.map(|records| &**records),
            now,
            replaced,
            quotas_can_refuse: quotas_can_refuse(&descriptors),
            is_one_descriptor: descriptors.len() == 1,
        };
        let Checks {
            limits,
            reserves,
            settles,
        } = planner.checks(&descriptors, call, denied)?;
        drop(planner);

        let policy = match domain
            .and_then(|domain| domain.on_store_failure)
            .unwrap_or(settings.on_store_failure)
        {
            // A reset that the store missed must not look like a success.
            _ if purpose == Purpose::Reset => FailurePolicy::Error,
            // An error would let a denied call through a proxy that fails open.
            FailurePolicy::Error if denied => FailurePolicy::Allow,
            policy => policy,
        };
        Ok(Self {
            is_held_back: !has_domain && active.rules.is_held_back(call.domain),
            needs_records: settles.len() < descriptors.len(),
            active,
            descriptors,
            limits,
            reserves,
            settles,
            unread_records,
            denied,
            policy,
            has_domain,
        })
    }

    pub fn checks(&self) -> SmallVec<[&Check; 4]> {
        self.limits.iter().flat_map(MatchedLimit::checks).collect()
    }
}

impl Planner<'_> {
    fn checks(
        &self,
        descriptors: &[MatchedDescriptor],
        call: &Call<'_>,
        denied: bool,
    ) -> Result<Checks, Invalid> {
        let mut checks = Checks {
            limits: Vec::with_capacity(descriptors.len()),
            ..Checks::default()
        };
        let repeats = repeated_reservations(call);
        for (matched, descriptor) in descriptors.iter().zip(&call.descriptors) {
            let has_limits = match matched.matched {
                Match::Blocked => {
                    descriptor.limit.is_some()
                        || matched
                            .rule
                            .is_some_and(|id| !self.active.rule(id).limits().is_empty())
                }
                other => other == Match::Limited,
            };
            let is_denied = denied && descriptor.cost.asked_hits().is_some();
            // A reservation is settled even if its rule has gone since.
            let is_settle = matches!(descriptor.cost, Cost::Settle { .. });
            if (has_limits || is_settle) && !repeats.contains(&matched.index) {
                self.add_checks(matched, descriptor, is_denied, &mut checks)?;
            }
            let to_correct: usize = checks
                .settles
                .iter()
                .map(|settle| settle.limits.len())
                .sum();
            if checks.limits.len() + to_correct > MAX_LIMITS {
                return Err(Invalid::TooManyLimits);
            }
        }
        Ok(checks)
    }
}

impl MatchedDescriptor {
    /// Whether a `deny` rule or a block says no, even if only in shadow mode.
    pub fn is_denied(&self) -> bool {
        matches!(self.matched, Match::Denied | Match::Blocked)
    }

    pub fn denies(&self) -> bool {
        self.is_denied() && !self.shadow
    }
}

fn terms_of(
    descriptor: &Descriptor<'_>,
    settings: &ClientSettings,
    records: &DomainRecords,
) -> AppliedTerms {
    let clients = descriptor
        .entries()
        .filter(|(key, _)| settings.is_client_key(key));
    let mut terms = AppliedTerms::default();
    for (key, value) in clients {
        // A record that is older than its key's `fold` or prefix has the value as it was given.
        if settings.spelling(key).canonical(value) != value {
            terms.extend(records.terms(ClientId::of(key, value)));
        }
        terms.extend(records.terms(descriptor.id_of(settings, (key, value))));
    }
    terms
}

/// The positions of the descriptors that reserve or settle what another descriptor of the call does too. Of
/// each such set, only the one with the greatest cost counts.
fn repeated_reservations(call: &Call<'_>) -> Vec<usize> {
    let mut repeats = Vec::new();
    if call.descriptors.len() == 1 {
        return repeats;
    }
    let mut greatest = None;
    for (index, descriptor) in call.descriptors.iter().enumerate() {
        let (presented, cost) = match descriptor.cost {
            Cost::Reserve { id, estimate } => ((id, false), Some(estimate)),
            Cost::Settle { id, cost } => ((id, true), cost),
            Cost::Hits(_) | Cost::Refund(_) => continue,
        };
        let known = greatest
            .get_or_insert_with(AHashMap::new)
            .entry(presented)
            .or_insert((cost, index));
        if cost > known.0 {
            repeats.push(known.1);
            *known = (cost, index);
        } else if known.1 != index {
            repeats.push(index);
        }
    }
    repeats
}

/// Quotas refuse a call only if every group is spent, and a group without a live limit never can be. As in
/// the reference, an unlimited rule is not counted among the quotas.
fn quotas_can_refuse(descriptors: &[MatchedDescriptor]) -> bool {
    let quotas = descriptors
        .iter()
        .filter(|descriptor| descriptor.quota.is_some() && descriptor.matched != Match::Unlimited);
    let is_live = |descriptor: &&MatchedDescriptor| {
        descriptor.matched == Match::Limited && !descriptor.shadow
    };
    if quotas.clone().all(|descriptor| is_live(&descriptor)) {
        return true;
    }
    let live_groups: AHashSet<_> = quotas
        .clone()
        .filter(is_live)
        .map(|descriptor| descriptor.quota)
        .collect();
    quotas
        .into_iter()
        .all(|descriptor| live_groups.contains(&descriptor.quota))
}

fn match_descriptors<'a>(
    active: &'a ActiveRules,
    domain: Option<&Domain>,
    settings: &Settings,
    call: &Call<'_>,
) -> (Vec<MatchedDescriptor>, Replaced<'a>) {
    let found: SmallVec<[_; 4]> = call
        .descriptors
        .iter()
        .map(|descriptor| find_rule(active, domain, descriptor))
        .collect();
    let mut replaced = Replaced::new();
    for rule in found.iter().filter_map(|(rule, _)| *rule) {
        replaced.extend(rule.replaces.iter().map(|name| &**name));
    }

    let mut quota_groups = BTreeMap::new();
    let mut descriptors = Vec::with_capacity(found.len());
    for (index, (descriptor, (rule, matched))) in call.descriptors.iter().zip(found).enumerate() {
        let all_replaced = matched == Match::Limited
            && !replaced.is_empty()
            && are_all_replaced(rule, descriptor, &replaced);
        // A rule whose limits are all replaced acts as if it had not matched.
        let acting_rule = if all_replaced { None } else { rule };
        let is_quota = settings.quota_mode || acting_rule.is_some_and(|rule| rule.quota_mode);
        let quota = is_quota.then(|| match descriptor.quota_backend() {
            Some(backend) => *quota_groups.entry(backend).or_insert(index as u16),
            None => index as u16,
        });
        descriptors.push(MatchedDescriptor {
            index,
            rule: rule.map(|rule| rule.id),
            matched: if all_replaced {
                Match::Replaced
            } else {
                matched
            },
            shadow: acting_rule.is_some_and(|rule| rule.shadow_mode),
            quota,
            terms: AppliedTerms::default(),
        });
    }
    (descriptors, replaced)
}

fn find_rule<'a>(
    active: &'a ActiveRules,
    domain: Option<&Domain>,
    descriptor: &Descriptor<'_>,
) -> (Option<&'a Rule>, Match) {
    let Some(domain) = domain else {
        return (None, Match::Miss);
    };
    let has_override = descriptor.limit.is_some();
    let found = match descriptor
        .masked_identity
        .and_then(|masked_identity| masked_identity.rule_path.as_deref())
    {
        Some(path) => active.rule_at(&domain.name, path),
        None => active.rules.find(domain, descriptor.entries()),
    };
    let rule = match found {
        Some(rule) if rule.extended || !has_override => rule,
        // As in the reference, an override sets aside a rule of the reference's own kind.
        _ if has_override => return (None, Match::Limited),
        _ => return (None, Match::Miss),
    };
    let matched = match rule.effect {
        // A refund or a settle is never refused, and a `deny` rule has no counter for it to change.
        Effect::Deny if descriptor.cost.asked_hits().is_none() => Match::Unlimited,
        Effect::Deny => Match::Denied,
        _ if has_override => Match::Limited,
        Effect::Limits(_) => Match::Limited,
        Effect::Unlimited => Match::Unlimited,
        Effect::Nothing => return (None, Match::Miss),
    };
    (Some(rule), matched)
}

/// A limit that an override adds has no name, so nothing replaces it.
fn are_all_replaced(
    rule: Option<&Rule>,
    descriptor: &Descriptor<'_>,
    replaced: &Replaced<'_>,
) -> bool {
    let limits = rule.map(Rule::limits).unwrap_or_default();
    let adds_a_limit = descriptor
        .limit
        .is_some_and(|given| overrides::target(given, limits).is_none());
    !adds_a_limit && limits.iter().all(|limit| is_replaced(limit, replaced))
}

fn is_replaced(limit: &RuleLimit, replaced: &Replaced<'_>) -> bool {
    limit
        .name
        .as_deref()
        .is_some_and(|name| replaced.contains(name))
}
