//! The store's copy of one descriptor's reservation, and the steps from one state to the next.
//!
//! Its stored form is a version byte and then the protobuf encoding.

use bytes::Bytes;
use prost::Message;

use super::charge::StoredCharge;
use crate::algorithm::Slots;
use crate::store::{CounterKey, Retention, Swap};
use crate::time::{Micros, SECOND};

const VERSION: u8 = 1;
/// Envoy settles a refused request as soon as it has answered it, so a refusal is remembered only for this long.
const REFUSAL_KEPT_FOR: Micros = 30 * SECOND;

/// What a settle finds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReservationState {
    Open,
    /// It was refused, or is settled already.
    Ended,
    /// It has timed out or was reserved twice, so its slots and its estimate are not given back.
    Forfeited,
    Unknown,
}

#[derive(Clone, PartialEq, Message)]
pub struct Record {
    /// It has been neither settled nor refused.
    #[prost(bool, tag = "1")]
    is_unsettled: bool,
    /// Its ID was reserved again while it was open, so no settle can be told apart from another.
    #[prost(bool, tag = "2")]
    is_repeated: bool,
    /// How many settles are still to come for earlier requests that had this ID. They must free nothing.
    #[prost(uint32, tag = "3")]
    settles_due: u32,
    #[prost(uint64, tag = "4")]
    pub estimate: u64,
    #[prost(uint64, tag = "5")]
    pub timeout: Micros,
    /// When it times out.
    #[prost(uint64, tag = "6")]
    pub deadline: Micros,
    #[prost(uint64, tag = "7")]
    forgotten_at: Micros,
    /// What the reserve charged.
    #[prost(message, repeated, tag = "8")]
    pub charges: Vec<StoredCharge>,
    /// The random number of the last settle, by which that can tell whether it took effect.
    #[prost(fixed64, tag = "9")]
    pub settled_by: u64,
}

impl Record {
    /// The record of an allowed reserve. `known` is what the store had under its ID.
    pub fn opened(
        known: Option<Self>,
        estimate: u64,
        timeout: Micros,
        charges: Vec<StoredCharge>,
        now: Micros,
    ) -> Self {
        let mut record = match known {
            Some(open) if open.is_open(now) => Self {
                is_repeated: true,
                ..open
            },
            known => Self {
                is_unsettled: true,
                settles_due: Self::settles_to_come(known),
                estimate,
                timeout,
                charges,
                ..Self::default()
            },
        };
        record.restart_timeout(now);
        record
    }

    /// The record of a refused reserve that will be settled all the same.
    pub fn refused(known: Option<Self>, now: Micros) -> Self {
        match known {
            Some(open) if open.is_open(now) => Self {
                is_repeated: true,
                ..open
            },
            known => {
                let forgotten_at = known
                    .as_ref()
                    .map_or(0, |known| known.forgotten_at)
                    .max(now + REFUSAL_KEPT_FOR);
                Self {
                    settles_due: Self::settles_to_come(known).saturating_add(1),
                    forgotten_at,
                    ..Self::default()
                }
            }
        }
    }

    /// What a settle finds, and the record that it leaves.
    pub fn settled(
        known: Option<&Self>,
        timeout: Micros,
        token: u64,
        now: Micros,
    ) -> (ReservationState, Self) {
        let ended = |settles_due, timeout: Micros| Self {
            settles_due,
            forgotten_at: now + timeout,
            settled_by: token,
            ..Self::default()
        };
        let Some(known) = known else {
            return (ReservationState::Unknown, ended(0, timeout));
        };
        let one_less_due = || Self {
            settles_due: known.settles_due.saturating_sub(1),
            ..known.clone()
        };
        if !known.is_unsettled {
            (ReservationState::Ended, one_less_due())
        } else if now >= known.deadline {
            (
                ReservationState::Forfeited,
                ended(known.settles_due, known.timeout),
            )
        } else if known.is_repeated || known.settles_due > 0 {
            (
                ReservationState::Forfeited,
                Self {
                    settled_by: token,
                    ..one_less_due()
                },
            )
        } else {
            (ReservationState::Open, ended(0, known.timeout))
        }
    }

    pub fn is_open(&self, now: Micros) -> bool {
        self.is_unsettled && now < self.deadline
    }

    pub fn can_be_renewed(&self, now: Micros) -> bool {
        self.is_open(now) && !self.is_repeated
    }

    pub fn restart_timeout(&mut self, now: Micros) {
        self.deadline = Slots::deadline(self.timeout, now);
        self.forgotten_at = self.deadline + self.timeout;
    }

    /// A reservation that timed out is still owed its own settle.
    fn settles_to_come(known: Option<Self>) -> u32 {
        known.map_or(0, |known| {
            known.settles_due.saturating_add(known.is_unsettled.into())
        })
    }

    pub fn from_stored(stored: &[u8], now: Micros) -> Option<Self> {
        Self::decode(stored.strip_prefix(&[VERSION])?)
            .ok()
            .filter(|record| now < record.forgotten_at)
    }

    /// The swap that puts this record in the place of `stored`.
    pub fn swap(&self, key: CounterKey, stored: Bytes) -> Swap {
        Swap {
            key,
            expected: stored,
            new: [vec![VERSION], self.encode_to_vec()].concat().into(),
            expires: self.forgotten_at,
            retention: if self.is_unsettled {
                Retention::Vital
            } else {
                Retention::Ordinary
            },
        }
    }
}
