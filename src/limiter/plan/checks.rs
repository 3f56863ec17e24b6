//! Says what to ask the store for each limit of a descriptor.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::sizing::SizedLimit;
use super::{
    Kind, MatchedDescriptor, MatchedLimit, Origin, Planner, Purpose, Reserve, Settle, SizeSource,
    is_replaced,
};
use crate::algorithm::{Algorithm, Limit, MAX_AMOUNT, MAX_COUNT};
use crate::ledger::Account;
use crate::limiter::lockout::{Lockout, LockoutChecks};
use crate::limiter::naming::CountedEntries;
use crate::limiter::reports::Reporting;
use crate::limiter::{Api, Cost, Descriptor, Invalid, KeyFormat};
use crate::rules::{Charging, DEFAULT_RESERVATION_TIMEOUT, Rule, RuleLimit, Unit};
use crate::store::{
    Action, Charge, Check, Companion, CounterKey, MeterId, Retention, Role, Subject,
};
use crate::time::{Micros, SECOND};

/// A counter with a window of this length is kept like a quota's.
const LONG_WINDOW: Micros = 28 * 86_400 * SECOND;

/// What a call's descriptors ask of the store.
#[derive(Default)]
pub struct Checks {
    pub limits: Vec<MatchedLimit>,
    pub reserves: Vec<Reserve>,
    pub settles: Vec<Settle>,
}

/// What is the same for all the limits of one descriptor.
struct Target<'a, 'call> {
    matched: &'a MatchedDescriptor,
    descriptor: &'a Descriptor<'call>,
    rule: Option<&'a Rule>,
    entries: CountedEntries<'a, 'call>,
    subject: Subject,
    /// A `deny` rule or a block refuses the call.
    is_denied: bool,
}

impl Target<'_, '_> {
    fn reservation_timeout(&self) -> Micros {
        self.rule
            .map_or(DEFAULT_RESERVATION_TIMEOUT, |rule| rule.reservation_timeout)
    }

    fn is_extended(&self) -> bool {
        self.rule.is_some_and(|rule| rule.extended)
    }
}

impl MatchedLimit {
    /// Whether a cost that is too large to bill whole could pass this limit.
    fn would_be_billed_less(&self) -> bool {
        self.account.is_some()
            && self.cost > MAX_AMOUNT
            && (self.reporting.is_some() || self.check.limit.ceiling() > MAX_COUNT)
    }

    /// Makes the limit refuse the call, and charge and bill nothing.
    fn refuse(&mut self) {
        let closed = Limit::new(self.check.limit.algorithm, 0, self.check.limit.window);
        self.check = Check {
            limit: closed,
            action: Action::Take(Charge::Never),
            hits: 1,
            ..self.check.clone()
        };
        (self.account, self.reporting, self.lockout, self.origin) = (None, None, None, None);
    }
}

impl Planner<'_> {
    pub(super) fn add_checks(
        &self,
        matched: &MatchedDescriptor,
        descriptor: &Descriptor<'_>,
        is_denied: bool,
        checks: &mut Checks,
    ) -> Result<(), Invalid> {
        let rule = matched.rule.map(|id| self.active.rule(id));
        let entries = CountedEntries::new(&self.active.rules, rule, self.domain, descriptor);
        let target = Target {
            matched,
            descriptor,
            rule,
            subject: entries.subject(),
            entries,
            is_denied,
        };
        let first = checks.limits.len();
        if self.clients.is_some() {
            self.for_each_limit(rule, matched, descriptor, |sized| {
                if !is_replaced(sized.limit, &self.replaced) {
                    match (self.plan_limit(&target, &sized), &sized.limit.pool) {
                        (Some(member), Some(pool)) => checks.limits.extend(self.with_pool(
                            member,
                            pool,
                            target.subject,
                            sized.limit.dry_run,
                        )),
                        (limit, _) => checks.limits.extend(limit),
                    }
                }
            });
        }
        for limit in checks.limits[first..]
            .iter_mut()
            .filter(|limit| limit.would_be_billed_less())
        {
            // Envoy lets a request through after an error.
            if self.api != Api::Envoy {
                return Err(Invalid::AmountTooLarge);
            }
            limit.refuse();
        }
        let limits = &checks.limits[first..];
        let needs_slots = !is_denied && !limits.iter().any(MatchedLimit::tracks_reservations);
        let timeout = target.reservation_timeout();
        match descriptor.cost {
            Cost::Settle { cost, .. } if cost > Some(MAX_AMOUNT) => {
                return Err(Invalid::AmountTooLarge);
            }
            // A settle's limits are charged only once the store has said what it knows of the reservation.
            Cost::Settle { id, cost } => checks.settles.push(Settle {
                key: id.key(target.subject),
                cost,
                timeout,
                limits: checks.limits.split_off(first),
            }),
            Cost::Reserve { id, estimate } => {
                checks
                    .limits
                    .extend(needs_slots.then(|| self.unlimited_slots(&target)));
                checks.reserves.push(Reserve {
                    descriptor: matched.index,
                    key: id.key(target.subject),
                    subject: target.subject,
                    estimate,
                    timeout,
                    is_from_envoy: self.api == Api::Envoy,
                });
            }
            _ if self.purpose == Purpose::Inspect && needs_slots => {
                checks.limits.push(self.unlimited_slots(&target))
            }
            Cost::Hits(_) | Cost::Refund(_) => {}
        }
        Ok(())
    }

    /// It is `None` if the store need not be asked about this limit.
    fn plan_limit(&self, target: &Target<'_, '_>, sized: &SizedLimit<'_>) -> Option<MatchedLimit> {
        let limit = sized.limit;
        let (mut action, hits) = if limit.is_in_flight() {
            self.action_on_slots(target)
        } else {
            self.action(target, limit)
        };
        let reporting = self.reporting(target, limit);
        if target.is_denied {
            // A denied call is charged nothing. But a report still is, and shadow mode lets the call through to be billed.
            let is_billed = self.settings.shadow_mode && limit.ledger.is_some();
            match reporting {
                Some(Reporting::Stated) => {}
                Some(Reporting::IfAsked { .. }) => action = Action::Take(Charge::Never),
                _ if is_billed => action = Action::Take(Charge::Never),
                _ => return None,
            }
        }
        let multiplied = |hits: u64| {
            hits.saturating_mul(limit.hits_multiplier.into())
                .min(MAX_COUNT)
        };
        let is_dry_run = limit.dry_run && !target.matched.shadow;
        // The reference's keys cannot tell a multiplied window from a single one.
        let has_envoy_key = self.settings.key_format == KeyFormat::Envoy
            && !target.is_extended()
            && limit.limit.window == limit.unit.length();
        // An operator is shown the store's count, and not what this replica knows of it.
        let sync = limit
            .limit
            .sync
            .filter(|_| !matches!(self.purpose, Purpose::Usage | Purpose::Inspect));
        let check = Check {
            key: CounterKey::new(target.subject, sized.meter),
            envoy_key: has_envoy_key.then(|| target.entries.envoy_key()).flatten(),
            limit: Limit {
                sync,
                ..limit.limit.clone()
            },
            hits: multiplied(hits),
            action,
            role: if is_dry_run || target.is_denied {
                Role::Advisory
            } else {
                self.role(target.matched)
            },
            retention: if limit.is_in_flight() {
                Retention::Vital
            } else if limit.ledger.is_some() || limit.limit.window >= LONG_WINDOW {
                Retention::Quota
            } else {
                Retention::Ordinary
            },
        };
        let (own_limit, own_meter) = sized.without_override.unwrap_or((limit, sized.meter));
        let lockout = limit.lockout.map(|duration| {
            let lockout = Lockout::new(target.subject, own_meter, sized.meter, duration);
            let is_certain = self.is_one_descriptor || action == Action::Take(Charge::Always);
            Box::new(LockoutChecks::new(
                lockout,
                &check,
                target.descriptor.cost,
                is_certain,
            ))
        });
        Some(MatchedLimit {
            descriptor: target.matched.index,
            kind: if is_dry_run {
                Kind::DryRun
            } else {
                Kind::Limit
            },
            name: limit.name.clone(),
            unit: limit.unit,
            unit_multiplier: limit.unit_multiplier,
            source: sized.source,
            hits_multiplier: limit.hits_multiplier,
            cost: multiplied(target.descriptor.cost.asked_hits().unwrap_or(0)),
            account: self.account(
                target,
                own_limit,
                sized.without_override.is_none().then_some(check.key),
            ),
            lockout,
            reporting: reporting.map(Box::new),
            origin: self.origin(target, limit, &check),
            pool: None,
            check,
        })
    }

    fn origin(&self, target: &Target<'_, '_>, limit: &RuleLimit, check: &Check) -> Option<Origin> {
        let (settings, window) = (self.settings, limit.limit.window);
        if !limit.limit.is_carried() || limit.dry_run {
            return None;
        }
        let may_be_of_reference = window == limit.unit.length()
            && (settings.key_format == KeyFormat::Envoy
                || (settings.follows_the_reference && window >= Unit::Day.length()));
        // The reference's key holds the values, so it is not made for a secret one.
        let has_secret = || {
            target
                .descriptor
                .entries()
                .any(|(key, _)| self.active.rules.hides(self.domain, key))
        };
        let envoy_key = (may_be_of_reference && check.envoy_key.is_none() && !has_secret())
            .then(|| target.entries.envoy_key())
            .flatten();
        (may_be_of_reference || limit.limit.calendar().is_some()).then_some(Origin {
            subject: target.subject,
            is_of_the_reference: envoy_key.is_some() && settings.key_format != KeyFormat::Envoy,
            envoy_key,
        })
    }

    fn account(
        &self,
        target: &Target<'_, '_>,
        limit: &RuleLimit,
        counter: Option<CounterKey>,
    ) -> Option<Arc<Account>> {
        let (ledger, settings) = limit.ledger.as_ref().zip(self.clients)?;
        let plan = target
            .matched
            .terms
            .plan()
            .map(|name| settings.plan(name).map_or(name, |(name, _)| name));
        Some(Arc::new(Account {
            ledger: ledger.id,
            subject: target.subject,
            name: target.entries.row_name(settings),
            limit: limit.limit.clone(),
            plan: plan.unwrap_or_default().to_owned().into(),
            counter,
            has_thresholds: !ledger.log_at.is_empty(),
        }))
    }

    /// The bucket of a pool, and then a member's share of it. Both are on the pool's shard.
    fn with_pool(
        &self,
        mut member: MatchedLimit,
        name: &Arc<str>,
        subject: Subject,
        is_dry_run: bool,
    ) -> [MatchedLimit; 2] {
        let (pool, limit) = (
            Subject::of_pool(self.domain, name),
            member.check.limit.pool(),
        );
        let mut meter = MeterId::of(&limit).companion(Companion::Pool);
        // Members that are never refused must not drain the pool of those that are.
        if is_dry_run || member.check.role == Role::Advisory {
            meter = meter.companion(Companion::DryRun);
        }
        member.check.key = CounterKey::new(pool, meter.of_member(subject));
        let action = if member.check.action == Action::Clear {
            Action::Take(Charge::Never)
        } else {
            member.check.action
        };
        let check = Check {
            key: CounterKey::new(pool, meter),
            limit,
            action,
            retention: Retention::Quota,
            ..member.check.clone()
        };
        [
            MatchedLimit {
                kind: Kind::Pool,
                check,
                pool: Some(name.clone()),
                ..member.clone()
            },
            member,
        ]
    }

    /// A descriptor without a limit on calls in flight still has slots, which count its open reservations.
    fn unlimited_slots(&self, target: &Target<'_, '_>) -> MatchedLimit {
        let mut limit = Limit::new(Algorithm::InFlight, 0, target.reservation_timeout());
        limit.make_unlimited();
        let key = CounterKey::new(
            target.subject,
            MeterId::of(&limit).companion(Companion::Slots),
        );
        let (action, hits) = self.action_on_slots(target);
        // A reservation that could not be kept could not be settled, so it is refused.
        let role = self.role(target.matched).on_its_own();
        MatchedLimit {
            descriptor: target.matched.index,
            kind: Kind::Slots,
            name: None,
            unit: Unit::Second,
            unit_multiplier: None,
            source: SizeSource::Rule,
            hits_multiplier: 1,
            cost: 0,
            account: None,
            lockout: None,
            reporting: None,
            origin: None,
            pool: None,
            check: Check {
                retention: Retention::Vital,
                ..Check::new(key, limit, action, hits, role)
            },
        }
    }

    fn role(&self, matched: &MatchedDescriptor) -> Role {
        match matched.quota {
            _ if matched.shadow => Role::Advisory,
            Some(group) if self.quotas_can_refuse => Role::Quota(group),
            Some(_) => Role::Advisory,
            None => Role::Enforced,
        }
    }

    fn action_on_slots(&self, target: &Target<'_, '_>) -> (Action, u64) {
        match (self.purpose, target.descriptor.cost) {
            (Purpose::Reset, _) => (Action::Clear, 0),
            (Purpose::Usage | Purpose::Inspect, _) | (_, Cost::Refund(_) | Cost::Settle { .. }) => {
                (Action::Take(Charge::Never), 0)
            }
            // Nothing would free the slot of a call that has no reservation, so it only needs one to be free.
            (Purpose::Preview, _) | (_, Cost::Hits(_)) => (Action::Take(Charge::Never), 1),
            (_, Cost::Reserve { .. }) => (Action::Take(Charge::WithTheCall), 1),
        }
    }

    /// What the store is to do with the counter of a limit over time, and with how many hits.
    fn action(&self, target: &Target<'_, '_>, limit: &RuleLimit) -> (Action, u64) {
        let cost = target.descriptor.cost;
        let is_reservation = matches!(cost, Cost::Reserve { .. });
        let is_as_the_reference =
            self.api == Api::Envoy && !is_reservation && !target.is_extended();
        let is_closed = limit.limit.ceiling() == 0 && limit.limit.credit == 0;
        match (self.purpose, cost.asked_hits()) {
            (Purpose::Reset, _) => (Action::Clear, 0),
            (Purpose::Decide | Purpose::Attempt, None) if let Cost::Refund(hits) = cost => {
                (Action::Refund, hits)
            }
            (Purpose::Usage | Purpose::Inspect, _) | (_, None) => (Action::Take(Charge::Never), 0),
            // A call that costs nothing must not pass a limit of zero, so it is asked about as if it cost one hit.
            (_, Some(0)) if is_closed && !is_as_the_reference => (Action::Take(Charge::Never), 1),
            (Purpose::Preview, Some(hits)) => (Action::Take(Charge::Never), hits),
            (_, Some(hits)) if is_reservation => (Action::Take(Charge::WithTheCall), hits),
            (Purpose::Attempt, Some(hits)) => (Action::Take(Charge::IfAllowed), hits),
            (Purpose::Decide, Some(hits)) => (Action::Take(self.charge(limit.charge)), hits),
        }
    }

    fn charge(&self, charging: Charging) -> Charge {
        match charging {
            Charging::AsTheReference if self.settings.stop_increment => Charge::StopIncrement,
            Charging::AsTheReference => Charge::UnlessCached,
            Charging::Always | Charging::Reported => Charge::Always,
            Charging::IfAllowed | Charging::Unstated => Charge::IfAllowed,
        }
    }

    /// What the call has to do with reports on this limit, if anything.
    fn reporting(&self, target: &Target<'_, '_>, limit: &RuleLimit) -> Option<Reporting> {
        let (Purpose::Decide, Cost::Hits(hits)) = (self.purpose, target.descriptor.cost) else {
            return None;
        };
        let mark = || Reporting::mark(target.subject, target.reservation_timeout());
        match limit.charge {
            Charging::Reported if hits > 0 => Some(Reporting::Stated),
            // A pool's two checks must stay together, and a limit with `sync` asks the store nothing. So these go by the rule alone.
            Charging::Unstated
                if self.api == Api::Envoy
                    && (limit.pool.is_some() || limit.limit.sync.is_some()) =>
            {
                let gets_reports = &self.active.state(target.rule?).gets_reports;
                if hits == 0 {
                    gets_reports.store(true, Relaxed);
                }
                (hits > 0 && target.descriptor.has_own_cost && gets_reports.load(Relaxed))
                    .then_some(Reporting::Stated)
            }
            Charging::Unstated if self.api == Api::Envoy && !limit.is_in_flight() => {
                let gets_reports = &self.active.state(target.rule?).gets_reports;
                if hits == 0 {
                    gets_reports.store(true, Relaxed);
                    return Some(Reporting::Ask(
                        mark().then(Action::Take(Charge::WithTheCall), 1),
                    ));
                }
                target.descriptor.has_own_cost.then(|| Reporting::IfAsked {
                    mark: mark(),
                    is_likely: gets_reports.load(Relaxed),
                })
            }
            _ => None,
        }
    }
}
