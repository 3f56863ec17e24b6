//! What a reserve charged to one limit, which is all that its settle needs. So a reload in between changes nothing.

use std::sync::Arc;

use bytes::Bytes;
use prost::Message;

use crate::algorithm::{Algorithm, MAX_COUNT, StoredLimit};
use crate::ledger::{Account, RowName, Usage};
use crate::limiter::lockout::Lockout;
use crate::limiter::plan::MatchedLimit;
use crate::store::{
    Action, AnsweredBy, Charge, Check, CounterKey, Reading, Retention, Role, Subject,
};
use crate::time::Micros;

/// One limit of a reservation.
#[derive(Clone)]
pub struct Charged {
    /// It names the counter and its limit.
    pub check: Check,
    pub hits_multiplier: u32,
    /// Who counted the estimate. It is `Policy` if nobody did.
    pub place: AnsweredBy,
    pub taken_at: Micros,
    pub lockout: Option<Lockout>,
    /// Where the estimate was billed, and as what.
    pub bill: Option<(Arc<Account>, Usage)>,
}

impl Charged {
    /// A limit that gave this reading to a reserve. Without a reading, it has been neither charged nor billed.
    pub fn new(limit: &MatchedLimit, reading: Option<&Reading>, now: Micros) -> Self {
        let usage = reading.map_or(Usage::of(0, now), |reading| {
            limit.usage(limit.cost as i64, reading, now)
        });
        let charged = reading.filter(|reading| reading.charged);
        Self {
            check: limit.check.clone(),
            hits_multiplier: limit.hits_multiplier,
            place: charged.map_or(AnsweredBy::Policy, |reading| reading.answered_by),
            taken_at: charged.map_or(now, |reading| reading.at),
            lockout: limit.lockout.as_ref().map(|checks| checks.lockout),
            bill: limit.account.clone().map(|account| (account, usage)),
        }
    }

    pub fn is_slot(&self) -> bool {
        self.check.limit.algorithm == Algorithm::InFlight
    }

    pub fn hits(&self, cost: u64) -> u64 {
        cost.saturating_mul(self.hits_multiplier.into())
            .min(MAX_COUNT)
    }

    /// The check that frees its slot, if it took one.
    pub fn free_slot(&self) -> Option<Check> {
        (self.place != AnsweredBy::Policy).then(|| {
            self.check.then(
                Action::Undo {
                    taken_at: self.taken_at,
                },
                1,
            )
        })
    }

    /// The check that brings its counter from `estimate` to `cost`, if they differ.
    pub fn correction(&self, estimate: u64, cost: u64, now: Micros) -> Option<Check> {
        // The counter has left that period behind. The ledger gives back or spends its credit.
        if self.is_late(now) {
            return None;
        }
        let limit = &self.check.limit;
        let (charged, cost) = (
            if self.place == AnsweredBy::Policy {
                0
            } else {
                self.hits(estimate)
            },
            self.hits(cost),
        );
        if cost >= charged {
            return (cost > charged).then(|| {
                self.check
                    .then(Action::Take(Charge::Always), cost - charged)
            });
        }
        // The reference's key names its window.
        if self.check.envoy_key.is_some() && limit.window_end(self.taken_at) <= now {
            return None;
        }
        Some(self.check.then(
            Action::Undo {
                taken_at: limit.time_of_rest(self.taken_at, cost),
            },
            charged - cost,
        ))
    }

    /// Whether it is a quota whose period has ended since the reserve.
    fn is_late(&self, now: Micros) -> bool {
        self.bill.as_ref().is_some_and(|(account, billed)| {
            account.counter.is_some() && billed.end.is_some_and(|end| end <= now)
        })
    }

    /// What a settle at `cost` adds to the bill, in the reserve's period. `reading` is that of its correction.
    pub fn bill_for(
        &self,
        cost: u64,
        reading: Option<&Reading>,
        now: Micros,
    ) -> Option<(&Arc<Account>, Usage)> {
        let (account, billed) = self.bill.as_ref()?;
        let mut usage = difference(billed, self.hits(cost) as i64);
        if self.is_late(now) {
            (usage.from_credit, usage.overage, usage.is_late) = (0, 0, true);
        }
        let is_counted = |reading: &&Reading| {
            account.counter.is_some()
                && reading.answered_by == AnsweredBy::Store
                && reading.after != reading.before
        };
        if let Some(reading) = reading.filter(is_counted) {
            let counted = Usage::of_reading(
                reading.after as i64 - reading.before as i64,
                &self.check.limit,
                reading,
            );
            (usage.from_credit, usage.overage) = (counted.from_credit, counted.overage);
        }
        (usage.hits != 0 || usage.from_credit != 0).then_some((account, usage))
    }
}

/// What brings a bill to `hits`. If that is less, overage is given back first, and then credit.
fn difference(billed: &Usage, hits: i64) -> Usage {
    let given_back = (billed.hits - hits).max(0);
    let overage = given_back.min(billed.overage);
    Usage {
        hits: hits - billed.hits,
        overage: -overage,
        from_credit: -(given_back - overage).min(billed.from_credit),
        counter: None,
        ..*billed
    }
}

/// The stored form of a [`Charged`].
#[derive(Clone, PartialEq, Message)]
pub struct StoredCharge {
    #[prost(bytes, tag = "1")]
    key: Vec<u8>,
    #[prost(bytes = "bytes", optional, tag = "2")]
    envoy_key: Option<Bytes>,
    #[prost(message, required, tag = "3")]
    limit: StoredLimit,
    #[prost(uint32, tag = "4")]
    hits_multiplier: u32,
    /// This and the next are positions in [`PLACES`] and [`RETENTIONS`].
    #[prost(uint32, tag = "5")]
    place: u32,
    #[prost(uint32, tag = "6")]
    retention: u32,
    #[prost(uint64, tag = "7")]
    taken_at: Micros,
    /// The lockout's three keys.
    #[prost(bytes, repeated, tag = "8")]
    lockout_keys: Vec<Vec<u8>>,
    #[prost(uint64, tag = "9")]
    lockout: Micros,
    #[prost(message, optional, tag = "10")]
    bill: Option<StoredBill>,
}

#[derive(Clone, PartialEq, Message)]
struct StoredBill {
    #[prost(bytes, tag = "1")]
    ledger: Vec<u8>,
    #[prost(bytes = "bytes", tag = "2")]
    header: Bytes,
    #[prost(bytes = "bytes", tag = "3")]
    plan: Bytes,
    /// The quota, if it is not the limit that was counted.
    #[prost(message, optional, tag = "4")]
    quota: Option<StoredLimit>,
    #[prost(int64, tag = "5")]
    hits: i64,
    #[prost(int64, tag = "6")]
    from_credit: i64,
    #[prost(int64, tag = "7")]
    overage: i64,
    #[prost(uint64, tag = "8")]
    at: Micros,
    #[prost(uint64, optional, tag = "9")]
    end: Option<Micros>,
}

const PLACES: [AnsweredBy; 3] = [
    AnsweredBy::Store,
    AnsweredBy::LocalCount,
    AnsweredBy::Policy,
];
const RETENTIONS: [Retention; 3] = [Retention::Ordinary, Retention::Quota, Retention::Vital];

impl From<&Charged> for StoredCharge {
    fn from(charged: &Charged) -> Self {
        let lockout_keys = charged
            .lockout
            .iter()
            .flat_map(|lockout| [lockout.lock, lockout.spent, lockout.once]);
        let bill = |(account, usage): &(Arc<Account>, Usage)| StoredBill {
            ledger: account.ledger.into(),
            header: account.header(),
            plan: account.plan.clone(),
            quota: account.counter.is_none().then(|| (&account.limit).into()),
            hits: usage.hits,
            from_credit: usage.from_credit,
            overage: usage.overage,
            at: usage.at,
            end: usage.end,
        };
        Self {
            key: charged.check.key.bytes().into(),
            envoy_key: charged.check.envoy_key.clone(),
            limit: (&charged.check.limit).into(),
            hits_multiplier: charged.hits_multiplier,
            place: charged.place as u32,
            retention: charged.check.retention as u32,
            taken_at: charged.taken_at,
            lockout_keys: lockout_keys.map(|key| key.bytes().into()).collect(),
            lockout: charged.lockout.map_or(0, |lockout| lockout.duration),
            bill: charged.bill.as_ref().map(bill),
        }
    }
}

impl StoredCharge {
    /// It is `None` if the stored form is damaged.
    pub fn charged(&self) -> Option<Charged> {
        let check = Check {
            envoy_key: self.envoy_key.clone(),
            retention: *RETENTIONS.get(self.retention as usize)?,
            ..Check::new(
                CounterKey::from_bytes(&self.key)?,
                self.limit.limit()?,
                Action::Take(Charge::Never),
                0,
                Role::Advisory,
            )
        };
        let keys: Vec<_> = self
            .lockout_keys
            .iter()
            .filter_map(|key| CounterKey::from_bytes(key))
            .collect();
        let bill = |bill: &StoredBill| {
            let (name, subject) = RowName::in_header(&bill.header);
            let account = Account {
                ledger: bill.ledger[..].try_into().ok()?,
                subject: subject.unwrap_or(Subject::from_bits(0)),
                name,
                limit: bill
                    .quota
                    .as_ref()
                    .map_or(Some(check.limit.clone()), StoredLimit::limit)?,
                plan: bill.plan.clone(),
                counter: bill.quota.is_none().then_some(check.key),
                has_thresholds: false,
            };
            Some((
                Arc::new(account),
                Usage {
                    hits: bill.hits,
                    from_credit: bill.from_credit,
                    overage: bill.overage,
                    at: bill.at,
                    end: bill.end,
                    ..Usage::default()
                },
            ))
        };
        Some(Charged {
            hits_multiplier: self.hits_multiplier,
            place: *PLACES.get(self.place as usize)?,
            taken_at: self.taken_at,
            lockout: keys
                .try_into()
                .ok()
                .map(|[lock, spent, once]: [CounterKey; 3]| Lockout {
                    lock,
                    spent,
                    once,
                    duration: self.lockout,
                }),
            bill: self.bill.as_ref().and_then(bill),
            check,
        })
    }
}
