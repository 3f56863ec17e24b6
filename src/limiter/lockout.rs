//! Keeps a client refused once it has spent a limit that has `lockout`.
//!
//! Such a limit has three more counters. The lock is full while the lockout lasts. The count of spent hits leaves out
//! open estimates and tentative takes, so that neither can lock anybody out. The third is full until the spent
//! allowance returns, so that each starts only one lockout.

use super::call::Cost;
use crate::algorithm::{Algorithm, Alignment, Limit};
use crate::store::{
    Action, AnsweredBy, Charge, Check, Companion, CounterKey, MeterId, Reading, Retention, Role,
    Store, Subject,
};
use crate::time::{Micros, SECOND};

/// One client's lockout on one limit.
#[derive(Clone, Copy, Debug)]
pub struct Lockout {
    pub lock: CounterKey,
    pub spent: CounterKey,
    pub once: CounterKey,
    pub duration: Micros,
}

/// What a call asks about a lockout, beside its limit's own check.
#[derive(Clone, Debug)]
pub struct LockoutChecks {
    pub lockout: Lockout,
    pub lock: Check,
    pub spent: Check,
    /// The call's hits are tentative, so they count as spent only once it is allowed.
    pub is_spent_later: bool,
}

impl Lockout {
    /// The lock goes by the rule's meter, so that no override ends it. Hits are spent in the window that counts them.
    pub fn new(
        subject: Subject,
        rules_meter: MeterId,
        counting_meter: MeterId,
        duration: Micros,
    ) -> Self {
        Self {
            lock: CounterKey::new(subject, rules_meter.companion(Companion::Lock)),
            spent: CounterKey::new(subject, counting_meter.companion(Companion::SpentHits)),
            once: CounterKey::new(subject, rules_meter.companion(Companion::LockedOnce)),
            duration,
        }
    }

    /// The check that adds hits to those that are spent of `limit`.
    pub fn spend(&self, limit: &Limit, hits: u64) -> Check {
        let limit = Limit {
            credit: 0,
            ..limit.clone()
        };
        Check::new(
            self.spent,
            limit,
            Action::Take(Charge::Always),
            hits,
            Role::Advisory,
        )
    }

    /// The check that lets the next spent allowance start a lockout, after a reset.
    pub fn forget(&self) -> Check {
        flag(self.once, SECOND).then(Action::Clear, 0)
    }

    /// Starts the lockout, unless this allowance has had one. It returns in `until_room`. The result is how long the
    /// client is now locked out, if it is.
    pub async fn start(
        self,
        store: &Store,
        place: AnsweredBy,
        until_room: Micros,
    ) -> Option<Micros> {
        // Only the first of several such calls finds room in both, so the others do not extend the lockout.
        let checks = [
            flag(self.lock, self.duration),
            flag(self.once, until_room.max(SECOND)),
        ];
        let lock = *store.follow_up(place, &checks).await.first()?;
        (lock.after > 0).then_some(lock.reset)
    }
}

/// A take from a counter that one hit fills for `time`.
pub fn flag(key: CounterKey, time: Micros) -> Check {
    let limit = Limit {
        alignment: Alignment::FirstCall,
        ..Limit::new(Algorithm::FixedWindow, 1, time)
    };
    Check {
        retention: Retention::Vital,
        ..Check::new(
            key,
            limit,
            Action::Take(Charge::IfAllowed),
            1,
            Role::Enforced,
        )
    }
}

/// Whether these spent hits leave no room for one more, which costs `hits_multiplier`.
pub fn is_spent(spent: &Reading, hits: u64, hits_multiplier: u32) -> bool {
    spent.answered_by != AnsweredBy::Policy && hits + u64::from(hits_multiplier) > spent.ceiling
}

impl LockoutChecks {
    /// `own` is the limit's check. Its hits are `is_certain` if no other part of the call can have them given back.
    pub fn new(lockout: Lockout, own: &Check, cost: Cost, is_certain: bool) -> Self {
        let lock = flag(lockout.lock, lockout.duration);
        let lock = match own.action {
            Action::Clear => lock.then(Action::Clear, 0),
            Action::Refund => lock.then(Action::Take(Charge::Never), 0),
            _ => Check {
                action: Action::Take(Charge::Never),
                role: own.role,
                ..lock
            },
        };
        let spent_action = match (own.action, cost) {
            (Action::Take(_), Cost::Hits(_)) if is_certain => own.action,
            (Action::Take(_), _) => Action::Take(Charge::Never),
            _ => own.action,
        };
        Self {
            lockout,
            lock,
            spent: lockout
                .spend(&own.limit, own.hits)
                .then(spent_action, own.hits),
            is_spent_later: spent_action != own.action && matches!(cost, Cost::Hits(_)),
        }
    }
}
