//! A limit as reservations and ledgers store it, so that they outlive the rule that had it.

use std::sync::Arc;

use jiff::tz::TimeZone;

use super::{Algorithm, Alignment, BillingDay, Calendar, Limit, MAX_WINDOW, Membership, Period};
use crate::time::SECOND;

#[derive(Clone, PartialEq, prost::Message)]
pub struct StoredLimit {
    #[prost(uint32, tag = "1")]
    algorithm: u32,
    #[prost(uint64, tag = "2")]
    rate: u64,
    #[prost(uint64, tag = "3")]
    capacity: u64,
    #[prost(bool, tag = "4")]
    is_unlimited: bool,
    #[prost(uint64, tag = "5")]
    window: u64,
    #[prost(bool, tag = "6")]
    opens_at_first_call: bool,
    #[prost(message, optional, tag = "7")]
    calendar: Option<StoredCalendar>,
    #[prost(uint64, tag = "8")]
    overage: u64,
    #[prost(uint64, tag = "9")]
    credit: u64,
    #[prost(uint32, tag = "10")]
    weight: u32,
    #[prost(uint32, tag = "11")]
    rank: u32,
    #[prost(uint64, optional, tag = "12")]
    sync: Option<u64>,
}

#[derive(Clone, PartialEq, prost::Message)]
struct StoredCalendar {
    #[prost(string, tag = "1")]
    zone: String,
    /// The position in [`Period::ALL`].
    #[prost(uint32, tag = "2")]
    period: u32,
    #[prost(int32, optional, tag = "3")]
    billing_day: Option<i32>,
    #[prost(uint64, optional, tag = "4")]
    changed: Option<u64>,
    #[prost(bool, tag = "5")]
    is_undone: bool,
    #[prost(uint64, optional, tag = "6")]
    anchor: Option<u64>,
}

impl From<&Limit> for StoredLimit {
    fn from(limit: &Limit) -> Self {
        let calendar = |calendar: &Calendar| {
            let billing = calendar.billing.unwrap_or(BillingDay::FIRST);
            StoredCalendar {
                zone: calendar.zone_name().into(),
                period: calendar.period as u32,
                billing_day: calendar.billing.map(|billing| billing.day.into()),
                changed: billing.changed,
                is_undone: billing.is_undone,
                anchor: billing.anchor,
            }
        };
        Self {
            algorithm: limit.algorithm as u32,
            rate: limit.rate,
            capacity: limit.capacity,
            is_unlimited: limit.is_unlimited,
            window: limit.window,
            opens_at_first_call: limit.alignment == Alignment::FirstCall,
            calendar: limit.calendar().map(calendar),
            overage: limit.overage,
            credit: limit.credit,
            weight: limit.membership.weight.into(),
            rank: limit.membership.rank.into(),
            sync: limit.sync,
        }
    }
}

impl StoredLimit {
    /// It is `None` if the stored form is damaged.
    pub fn limit(&self) -> Option<Limit> {
        let alignment = match &self.calendar {
            Some(stored) => Alignment::Calendar(Arc::new(Calendar {
                zone: TimeZone::get(&stored.zone).ok()?,
                period: *Period::ALL.get(stored.period as usize)?,
                billing: stored.billing_day.map(|day| BillingDay {
                    day: day.clamp(1, 31) as i8,
                    changed: stored.changed,
                    is_undone: stored.is_undone,
                    anchor: stored.anchor,
                }),
            })),
            None if self.opens_at_first_call => Alignment::FirstCall,
            None => Alignment::Epoch,
        };
        Some(Limit {
            algorithm: Algorithm::numbered(self.algorithm)?,
            rate: self.rate,
            capacity: self.capacity,
            is_unlimited: self.is_unlimited,
            window: Some(self.window).filter(|window| (SECOND..=MAX_WINDOW).contains(window))?,
            alignment,
            overage: self.overage,
            credit: self.credit,
            pinned_end: None,
            membership: Membership {
                weight: self.weight.try_into().ok()?,
                rank: self.rank.min(2) as u8,
            },
            sync: self.sync,
        })
    }
}
