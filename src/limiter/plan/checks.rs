//! Says what to ask the store for each limit of a descriptor.

use std::sync::Arc;

use super::{Kind, MatchedDescriptor, MatchedLimit, Planner, Purpose, SizeSource, is_replaced};
use crate::algorithm::{
    Algorithm, Alignment, Limit, MAX_COUNT, Presentation, Presenter, ReservationId,
};
use crate::limiter::naming::CountedEntries;
use crate::limiter::settling::{Correctable, Settlement};
use crate::limiter::{Api, Cost, Descriptor, KeyFormat, overrides};
use crate::rules::{Charging, DEFAULT_RESERVATION_TIMEOUT, Rule, RuleLimit, Unit};
use crate::store::{
    Action, Charge, Check, Companion, CounterKey, LedgerEntry, LedgerId, MeterId, Role, Subject,
};

/// What a call's descriptors ask of the store.
pub struct Checks {
    pub limits: Vec<MatchedLimit>,
    pub settlements: Vec<Settlement>,
}

/// What is the same for all the limits of one descriptor.
struct Target<'a, 'call> {
    matched: &'a MatchedDescriptor,
    rule: Option<&'a Rule>,
    cost: Cost,
    entries: CountedEntries<'a, 'call>,
    subject: Subject,
    is_denied: bool,
}

impl Planner<'_> {
    pub(super) fn add_checks(
        &self,
        matched: &MatchedDescriptor,
        descriptor: &Descriptor<'_>,
        is_denied: bool,
        checks: &mut Checks,
    ) {
        let rule = matched.rule.map(|id| self.active.rule(id));
        let entries = CountedEntries::new(&self.active.rules, rule, self.domain, descriptor);
        let target = Target {
            matched,
            rule,
            cost: self.cost_of(descriptor),
            subject: entries.subject(),
            entries,
            is_denied,
        };
        let first = checks.limits.len();
        let mut correctable = Vec::new();
        self.for_each_limit(rule, matched, descriptor, |limit, meter, source| {
            if !is_replaced(limit, &self.replaced) {
                self.add_limit(
                    &target,
                    limit,
                    meter,
                    source,
                    &mut checks.limits,
                    &mut correctable,
                );
            }
        });
        if self.purpose == Purpose::Story || !matches!(target.cost, Cost::Hits(_) | Cost::Refund(_))
        {
            self.track_reservations(&target, first, correctable, checks);
        }
    }

    /// An override with a window that the rule lacks charges a counter of its own. That window becomes part of the
    /// reservation's ID, so that a settle without it cannot refund the rule's counter, which was never charged.
    /// A direct caller's ID already covers its override.
    fn cost_of(&self, descriptor: &Descriptor<'_>) -> Cost {
        let mut cost = descriptor.cost;
        if let (Api::Envoy, Some(given)) = (self.api, descriptor.limit)
            && let Cost::Reserve { id, .. } | Cost::Settle { id, .. } = &mut cost
        {
            // The rule is looked up again, because an override can set it aside.
            let rules = &self.active.rules;
            let rule = rules
                .domain(self.domain)
                .and_then(|domain| rules.find(domain, descriptor.entries()));
            let limits = rule.map(Rule::limits).unwrap_or_default();
            if overrides::with_same_window(given, limits).is_none() {
                *id = id.derive(given.window());
            }
        }
        cost
    }

    /// The limits over time of a settle go to `correctable`, since they are charged only once the store has said
    /// what it knows of the reservation.
    fn add_limit(
        &self,
        target: &Target<'_, '_>,
        limit: &RuleLimit,
        meter: MeterId,
        source: SizeSource,
        limits: &mut Vec<MatchedLimit>,
        correctable: &mut Vec<Correctable>,
    ) {
        let mut matched = self.unasked(target, limit, meter, source);
        if limit.is_in_flight() {
            self.ask_about_slots(target, &mut matched.check);
            return limits.push(matched);
        }
        let spent_hits = limit
            .lockout
            .map(|_| CounterKey::new(target.subject, meter.companion(Companion::SpentHits)));
        match target.cost {
            Cost::Settle { .. } => {
                return correctable.push(Correctable {
                    matched,
                    hits_multiplier: limit.hits_multiplier,
                    spent_hits,
                });
            }
            Cost::Renew(_) => return,
            _ if target.is_denied => return,
            _ => {}
        }
        let (action, hits) = self.action(target, limit);
        matched.check.action = action;
        matched.check.hits = hits
            .saturating_mul(limit.hits_multiplier.into())
            .min(MAX_COUNT);
        let (Some(lockout), Some(spent_hits)) = (limit.lockout, spent_hits) else {
            return limits.push(matched);
        };

        let lock = Limit {
            alignment: Alignment::FirstCall,
            ..Limit::new(Algorithm::FixedWindow, 1, lockout)
        };
        let lock_key = CounterKey::new(target.subject, meter.companion(Companion::Lock));
        let lock = match action {
            Action::Clear => Check::new(lock_key, lock, action, 0, Role::Advisory),
            Action::Refund => Check::new(
                lock_key,
                lock,
                Action::Take(Charge::Never),
                0,
                Role::Advisory,
            ),
            _ => Check::new(
                lock_key,
                lock,
                Action::Take(Charge::Never),
                1,
                matched.check.role,
            ),
        };
        // The hits of a call in several parts are tentative, so `lockout.rs` adds them once it is allowed.
        let is_certain =
            self.is_one_descriptor || matched.check.action == Action::Take(Charge::Always);
        let spent_action = match (action, target.cost) {
            (Action::Take(_), Cost::Hits(_)) if is_certain => action,
            (Action::Take(_), _) => Action::Take(Charge::Never),
            _ => action,
        };
        let spent = Check::new(
            spent_hits,
            limit.limit.clone(),
            spent_action,
            matched.check.hits,
            Role::Advisory,
        );
        let is_added_later = spent_action != action && matches!(target.cost, Cost::Hits(_));
        let spent_kind = Kind::SpentHits {
            hits_multiplier: limit.hits_multiplier,
            is_added_later,
        };
        let companions = [(Kind::Lock, lock), (spent_kind, spent)]
            .map(|(kind, check)| MatchedLimit::bookkeeping(target.matched.index, kind, check));
        limits.push(matched);
        limits.extend(companions);
    }

    /// A limit with a check that only reads its counter.
    fn unasked(
        &self,
        target: &Target<'_, '_>,
        limit: &RuleLimit,
        meter: MeterId,
        source: SizeSource,
    ) -> MatchedLimit {
        // The reference's keys cannot tell a multiplied window from a single one.
        let has_envoy_key = self.settings.key_format == KeyFormat::Envoy
            && !target.rule.is_some_and(|rule| rule.extended)
            && limit.limit.window == limit.unit.length();
        let ledger_entry = limit
            .ledger
            .as_ref()
            .zip(self.clients)
            .map(|(ledger, settings)| LedgerEntry {
                ledger: LedgerId(ledger.id),
                keep: ledger.keep,
                name: target.entries.row_name(settings),
            });
        let is_dry_run = limit.dry_run && !target.matched.shadow;
        MatchedLimit {
            descriptor: target.matched.index,
            kind: if is_dry_run {
                Kind::DryRun
            } else {
                Kind::Limit
            },
            name: limit.name.clone(),
            unit: limit.unit,
            unit_multiplier: limit.unit_multiplier,
            source,
            ledger: limit.ledger.clone(),
            check: Check {
                key: CounterKey::new(target.subject, meter),
                envoy_key: if has_envoy_key {
                    target.entries.envoy_key()
                } else {
                    None
                },
                limit: limit.limit.clone(),
                hits: 0,
                action: Action::Take(Charge::Never),
                role: if is_dry_run {
                    Role::Advisory
                } else {
                    self.role(target.matched)
                },
                ledger: ledger_entry.map(Arc::new),
                reservation: None,
            },
        }
    }

    /// Reservations are kept in the counter of the limit on calls in flight. A descriptor without such a limit gets
    /// that counter all the same.
    fn track_reservations(
        &self,
        target: &Target<'_, '_>,
        first: usize,
        correctable: Vec<Correctable>,
        checks: &mut Checks,
    ) {
        let limits = &mut checks.limits;
        let tracking =
            (first..limits.len()).find(|&position| limits[position].tracks_reservations());
        let position = tracking.unwrap_or_else(|| {
            let timeout = target
                .rule
                .map_or(DEFAULT_RESERVATION_TIMEOUT, |rule| rule.reservation_timeout);
            let mut limit = Limit::new(Algorithm::InFlight, 0, timeout);
            limit.make_unlimited();
            let key = CounterKey::new(target.subject, MeterId::of(&limit));
            // A reservation that could not be kept could not be settled, so it is refused.
            let role = self.role(target.matched).on_its_own();
            let mut check = Check::new(key, limit, Action::Take(Charge::Never), 0, role);
            self.ask_about_slots(target, &mut check);
            limits.push(MatchedLimit::bookkeeping(
                target.matched.index,
                Kind::Reservations,
                check,
            ));
            limits.len() - 1
        });
        if let Cost::Settle {
            cost, presenter, ..
        } = target.cost
        {
            checks.settlements.push(Settlement {
                position,
                cost,
                limits: correctable,
                presenter,
            });
        }
    }

    fn ask_about_slots(&self, target: &Target<'_, '_>, check: &mut Check) {
        let presenter = match (target.cost, self.api) {
            (Cost::Settle { presenter, .. }, _) => presenter,
            (_, Api::Envoy) => Presenter::Envoy,
            _ => Presenter::Direct,
        };
        let presented = |id: ReservationId, estimate: u64| {
            Some(Arc::new(Presentation {
                id,
                estimate: estimate.min(MAX_COUNT),
                presenter,
            }))
        };
        (check.action, check.hits, check.reservation) = match (self.purpose, target.cost) {
            (Purpose::Reset, _) => (Action::Clear, 0, None),
            (Purpose::Usage | Purpose::Story, _) | (_, Cost::Refund(_)) => {
                (Action::Take(Charge::Never), 0, None)
            }
            // Nothing would free the slot of a call that has no reservation, so it only needs one to be free.
            (Purpose::Preview, _) | (_, Cost::Hits(_)) => (Action::Take(Charge::Never), 1, None),
            (_, Cost::Reserve { id, estimate }) if target.is_denied => {
                (Action::Refuse, 0, presented(id, estimate))
            }
            (_, Cost::Reserve { id, estimate }) => (
                Action::Take(Charge::WithTheCall),
                1,
                presented(id, estimate),
            ),
            (_, Cost::Settle { id, .. }) => (Action::Settle, 0, presented(id, 0)),
            (_, Cost::Renew(id)) => (Action::Renew, 0, presented(id, 0)),
        };
        if !matches!(check.action, Action::Take(_)) {
            check.role = Role::Advisory;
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

    /// What the store is to do with the counter of a limit over time, and with how many hits.
    fn action(&self, target: &Target<'_, '_>, limit: &RuleLimit) -> (Action, u64) {
        let is_reservation = matches!(target.cost, Cost::Reserve { .. });
        let is_as_the_reference = self.api == Api::Envoy
            && !is_reservation
            && !target.rule.is_some_and(|rule| rule.extended);
        match (self.purpose, target.cost.asked_hits()) {
            (Purpose::Reset, _) => (Action::Clear, 0),
            (Purpose::Decide | Purpose::Attempt, None) if let Cost::Refund(hits) = target.cost => {
                (Action::Refund, hits)
            }
            (Purpose::Usage | Purpose::Story, _) | (_, None) => (Action::Take(Charge::Never), 0),
            // A limit of zero is closed, so a call that costs nothing is asked about as if it cost one hit.
            (_, Some(0)) if limit.limit.capacity == 0 && !is_as_the_reference => {
                (Action::Take(Charge::Never), 1)
            }
            (Purpose::Preview, Some(hits)) => (Action::Take(Charge::Never), hits),
            (_, Some(hits)) if is_reservation => (Action::Take(Charge::WithTheCall), hits),
            (Purpose::Attempt, Some(hits)) => (Action::Take(Charge::IfAllowed), hits),
            (Purpose::Decide, Some(hits)) => {
                if let (Charging::IfAllowed, 0, Some(rule)) = (limit.charge, hits, target.rule) {
                    self.active.warn_of_open_budget(rule);
                }
                (Action::Take(self.charge(limit.charge)), hits)
            }
        }
    }

    fn charge(&self, charging: Charging) -> Charge {
        match charging {
            Charging::AsTheReference if self.settings.stop_increment => Charge::StopIncrement,
            Charging::AsTheReference => Charge::UnlessCached,
            Charging::Always => Charge::Always,
            Charging::IfAllowed => Charge::IfAllowed,
        }
    }
}

impl MatchedLimit {
    fn bookkeeping(descriptor: usize, kind: Kind, check: Check) -> Self {
        Self {
            descriptor,
            kind,
            name: None,
            unit: Unit::Second,
            unit_multiplier: None,
            source: SizeSource::Rule,
            ledger: None,
            check,
        }
    }

    /// Whether this is the one counter that says what became of its descriptor's reservations.
    pub fn tracks_reservations(&self) -> bool {
        self.check.limit.algorithm == Algorithm::InFlight && self.kind != Kind::DryRun
    }
}
