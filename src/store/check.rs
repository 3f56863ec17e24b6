//! What a call asks of a store, what it gets back, and how its checks add up to a verdict.

use bytes::Bytes;
use smallvec::SmallVec;

use super::CounterKey;
use crate::algorithm::{Algorithm, FixedWindow, Limit, Meter};
use crate::time::Micros;

/// A reading for each check of a call, in the same order.
pub type Readings = SmallVec<[Reading; 1]>;

/// What a call asks of one limit's counter.
#[derive(Clone, Debug)]
pub struct Check {
    pub key: CounterKey,
    /// Under `--key-format envoy`, the reference's key without its prefix and window.
    pub envoy_key: Option<Bytes>,
    pub limit: Limit,
    /// At most `MAX_COUNT`.
    pub hits: u64,
    pub action: Action,
    pub role: Role,
    pub retention: Retention,
}

/// How much it matters to keep a counter when memory is short. The first goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Retention {
    Ordinary,
    /// A quota, or any window of about a month or more.
    Quota,
    /// A lockout, or an open reservation.
    Vital,
}

impl AsRef<Check> for Check {
    fn as_ref(&self) -> &Check {
        self
    }
}

impl Check {
    /// A check of an ordinary counter, under one of Headgate's own keys.
    pub fn new(key: CounterKey, limit: Limit, action: Action, hits: u64, role: Role) -> Self {
        Self {
            key,
            envoy_key: None,
            limit,
            hits,
            action,
            role,
            retention: Retention::Ordinary,
        }
    }

    /// The same counter, asked something else. The answer does not affect the call.
    pub fn then(&self, action: Action, hits: u64) -> Self {
        Self {
            action,
            hits,
            role: Role::Advisory,
            ..self.clone()
        }
    }

    /// A check on a quota's counter that is no part of a call.
    pub fn of_quota(key: CounterKey, limit: Limit, action: Action, hits: u64) -> Self {
        Self {
            retention: Retention::Quota,
            ..Self::new(key, limit, action, hits, Role::Advisory)
        }
    }

    /// The checks that leave nothing of a quota's counter, not even the credit that it has spent.
    pub fn forget(&self) -> [Self; 2] {
        [
            self.then(Action::Clear, 0),
            self.then(Action::ReturnCredit, crate::algorithm::NO_CEILING),
        ]
    }

    /// Whether this is a member's check, and `bucket` is that of its pool, which comes just before it.
    pub fn is_share_of(&self, bucket: &Self) -> bool {
        self.limit.algorithm == Algorithm::Share && bucket.limit.algorithm == Algorithm::TokenBucket
    }

    /// About how many times a plain window's work this gives Valkey.
    pub fn weight(&self) -> usize {
        match self.limit.algorithm {
            Algorithm::SlidingLog => 4,
            Algorithm::InFlight => 2,

            _ => 1,
        }
    }

    /// Whether it charges nothing for a call that is refused.
    pub fn charges_only_allowed_calls(&self) -> bool {
        matches!(
            self.action,
            Action::Take(Charge::IfAllowed | Charge::WithTheCall)
        )
    }

    /// Whether its hits are charged only if the whole call goes a certain way.
    pub fn is_conditional(&self) -> bool {
        self.hits > 0
            && (self.charges_only_allowed_calls()
                || self.action == Action::Take(Charge::StopIncrement))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    /// Asks whether the hits fit, and charges them as the [`Charge`] says.
    Take(Charge),
    Refund,
    /// Reverses a take that the store confirmed.
    Undo {
        taken_at: Micros,
    },
    Clear,
    /// Raises a fixed window to the check's hits and to these figures, as far as it is below them.
    Raise {
        from_credit: u64,
        credit_spent: u64,
    },
    /// Gives back credit that an earlier window spent.
    ReturnCredit,
    /// Spends credit for an earlier window, as far as any is left.
    SpendCredit,
    /// Adds hits that a replica has allowed by itself, unless their fixed window has ended.
    Add {
        taken_at: Micros,
    },
}

/// When a take's hits are charged to the counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Charge {
    Always,
    /// The reference's default. It is `Always`, except that a remembered refusal may skip the charge.
    UnlessCached,
    /// Only if the hits fit and the whole call is allowed.
    IfAllowed,
    /// Only if the whole call is allowed, but then even if they do not fit. A settle can so count on
    /// the estimate having been charged.
    WithTheCall,
    /// The reference's stop-increment flag. If some limits were over at the start of the call, only
    /// those are charged. Otherwise all are.
    StopIncrement,
    Never,
}

/// What it means for the call if a check is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// The call is refused.
    Enforced,
    /// The call is refused if every group of quotas has a check that is over. The number is the position
    /// of the group's first descriptor.
    Quota(u16),
    /// The call is not affected.
    Advisory,
}

impl Role {
    /// The role of a check that is judged apart from the rest of its call. A quota then refuses nothing, since
    /// the other quotas may have room.
    pub fn on_its_own(self) -> Self {
        match self {
            Self::Enforced => Self::Enforced,
            Self::Quota(_) | Self::Advisory => Self::Advisory,
        }
    }
}

/// A store's answer to one check.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reading {
    /// The hits do not fit, counting the call's earlier checks on the same counter.
    pub over: bool,
    /// The hits do not fit in the counter as it stood before the call.
    pub over_at_start: bool,
    pub charged: bool,
    /// What was used before and after this check.
    pub before: u64,
    pub after: u64,
    /// The size that the check was measured against, which the `local` policy scales down.
    pub capacity: u64,
    /// The most that can be used after a call that fits, with overage and credit.
    pub ceiling: u64,
    pub reset: Micros,
    /// How long until a repeat of the call would fit in this counter. It can be above zero for a check
    /// that is not over, if the call took the last of the room.
    pub wait: Micros,
    /// The store's time.
    pub at: Micros,
    pub answered_by: AnsweredBy,
    /// The slots of calls in flight that this check found to have timed out.
    pub timed_out: u64,
    /// The credit that the client had spent in all, and the part of `before` that it paid for.
    pub credit_spent: u64,
    pub from_credit: u64,
}

impl Reading {
    /// A fixed window as it was before the check.
    pub fn window_before(&self) -> FixedWindow {
        FixedWindow {
            end: self.at + self.reset,
            count: self.before,
            from_credit: self.from_credit,
            credit_spent: self.credit_spent,
        }
    }

    /// A fixed window as the check left it.
    pub fn window_after(&self, limit: &Limit) -> FixedWindow {
        let mut window = self.window_before();
        match self.after.checked_sub(self.before) {
            Some(hits) => window.take(limit, self.at, hits),
            None => window.refund(limit, self.at, self.before - self.after),
        }
        window
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum AnsweredBy {
    #[default]
    Store,
    /// The store failed, and the `local` policy counted the check in this replica's memory.
    LocalCount,
    /// The store failed, and nothing counted the check.
    Policy,
}

/// What a call's readings say together.
#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    pub refused: bool,
    /// The call is refused on the counts as they stood before it.
    pub refused_at_start: bool,
}

impl Outcome {
    pub fn of(checks: &[impl AsRef<Check>], readings: &[Reading]) -> Self {
        let roles = checks.iter().map(|check| check.as_ref().role);
        let refused = refuses(
            roles
                .clone()
                .zip(readings.iter().map(|reading| reading.over)),
        );
        let refused_at_start =
            refused && refuses(roles.zip(readings.iter().map(|reading| reading.over_at_start)));
        Self {
            refused,
            refused_at_start,
        }
    }

    /// Decides whether a take is charged, and notes that in its reading.
    pub fn decide_charge(self, charge: Charge, reading: &mut Reading) {
        reading.charged = match charge {
            Charge::Always | Charge::UnlessCached => true,
            Charge::IfAllowed => !self.refused && !reading.over,
            Charge::WithTheCall => !self.refused,
            Charge::StopIncrement => !self.refused_at_start || reading.over_at_start,
            Charge::Never => false,
        };
        // The reference reports a limit that its flag left uncharged as within the limit.
        if charge == Charge::StopIncrement && !reading.charged {
            reading.over = false;
        }
    }
}

/// Whether a call is refused, given each check's role and whether it is over.
pub fn refuses(checks: impl Iterator<Item = (Role, bool)>) -> bool {
    let mut quotas = SmallVec::<[(u16, bool); 8]>::new();
    for (role, over) in checks {
        match role {
            Role::Enforced if over => return true,
            Role::Enforced | Role::Advisory => {}
            Role::Quota(group) => quotas.push((group, over)),
        }
    }
    if quotas.is_empty() {
        return false;
    }
    quotas.sort_unstable();
    let mut groups = quotas.chunk_by(|(one, _), (other, _)| one == other);
    groups.all(|group| group.iter().any(|&(_, over)| over))
}
