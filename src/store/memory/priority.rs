//! The order in which counters are evicted.

use crate::algorithm::Limit;
use crate::store::Retention;

/// How much it matters to keep a counter. The lowest are evicted first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Priority(pub(super) u8);

/// The ranges of [`Priority`], from the lowest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    /// Expired counters, and ordinary ones by the share that is spent.
    Unrefused,
    /// Ordinary counters that have refused a call, by how far over they are.
    Refused,
    /// Quotas, by the share that is spent.
    Quota,
    /// Quotas that have refused a call, and then lockouts and open reservations.
    Spent,
}

impl Priority {
    pub const EXPIRED: Self = Self(0);
    const LOWEST: Self = Self(1);
    const FULLY_SPENT: Self = Self(150);
    const REFUSED: Self = Self(151);
    const QUOTA: Self = Self(192);
    const FULLY_SPENT_QUOTA: Self = Self(252);
    const REFUSED_QUOTA: Self = Self(253);
    const VITAL: Self = Self(254);

    pub fn of(used: u64, limit: &Limit, retention: Retention) -> Self {
        let capacity = limit.capacity;
        let share = |steps: u8| (used.min(capacity) * u64::from(steps)).div_ceil(capacity) as u8;
        match retention {
            Retention::Vital => Self::VITAL,
            // A limit of zero refuses with or without its counter.
            _ if limit.ceiling() == 0 && limit.credit == 0 => Self::LOWEST,
            Retention::Quota if used > capacity || capacity == 0 => Self::REFUSED_QUOTA,
            // Such a size has no share, so each doubling of the count is a step.
            Retention::Quota if limit.is_unlimited => {
                Self(Self::QUOTA.0 + used.max(1).ilog2() as u8)
            }
            Retention::Quota => {
                Self(Self::QUOTA.0 + share(Self::FULLY_SPENT_QUOTA.0 - Self::QUOTA.0))
            }
            Retention::Ordinary if used > capacity => {
                Self(Self::REFUSED.0 + (used - capacity).ilog2().min(40) as u8)
            }
            Retention::Ordinary => Self(share(Self::FULLY_SPENT.0)).max(Self::LOWEST),
        }
    }

    /// For a value that is not a counter. An ended reservation is worth as much as a spent counter.
    pub fn of_value(retention: Retention) -> Self {
        if retention == Retention::Vital {
            Self::VITAL
        } else {
            Self::FULLY_SPENT
        }
    }

    /// The priority once the counter has refused a call.
    pub fn refused(self) -> Self {
        self.max(if self.is_lasting() {
            Self::REFUSED_QUOTA
        } else {
            Self::REFUSED
        })
    }

    /// The priority of a counter that has had only one call. One oversized call does not make a refused
    /// client, or a flood of such calls would push out the real ones.
    pub fn of_newcomer(self) -> Self {
        match self.class() {
            Class::Refused => Self::FULLY_SPENT,
            _ if self == Self::REFUSED_QUOTA => Self::FULLY_SPENT_QUOTA,
            _ => self,
        }
    }

    pub fn class(self) -> Class {
        if self < Self::REFUSED {
            Class::Unrefused
        } else if self < Self::QUOTA {
            Class::Refused
        } else if self < Self::REFUSED_QUOTA {
            Class::Quota
        } else {
            Class::Spent
        }
    }

    pub fn is_expired(self) -> bool {
        self == Self::EXPIRED
    }

    /// Whether it is a quota's, a lockout's or an open reservation's.
    pub fn is_lasting(self) -> bool {
        self >= Self::QUOTA
    }
}
