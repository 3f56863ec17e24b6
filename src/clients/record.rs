//! A client's record. `item.rs` has its stored form.

use std::fmt;
use std::sync::Arc;

use ahash::AHashMap;

use prost::Message;

use crate::algorithm::NO_CEILING;
use crate::rules::{Allowance, ClientId, Size};
use crate::time::{Micros, show_time};

#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub id: ClientId,
    pub name: Name,
    pub terms: Arc<Terms>,
}

/// The entry that a record is about.
#[derive(Clone, PartialEq, Message)]
pub struct Name {
    #[prost(string, tag = "1")]
    pub key: String,
    /// A secret value is not kept.
    #[prost(string, optional, tag = "2")]
    pub value: Option<String>,
}

/// All that a record says about its client.
#[derive(Clone, PartialEq, Message)]
pub struct Terms {
    #[prost(string, optional, tag = "1")]
    pub plan: Option<String>,
    /// Of a limit's sizes, the one that ends first is in force. At most one has no end.
    #[prost(message, repeated, tag = "2")]
    pub sizes: Vec<OwnSize>,
    #[prost(bool, tag = "3")]
    pub blocked: bool,
    #[prost(uint64, optional, tag = "4")]
    pub blocked_until: Option<Micros>,
    #[prost(uint32, optional, tag = "5")]
    pub billing_day: Option<u32>,
    #[prost(uint64, optional, tag = "6")]
    pub billing_day_changed: Option<Micros>,
    #[prost(string, optional, tag = "7")]
    pub note: Option<String>,
    #[prost(message, repeated, tag = "8")]
    pub grants: Vec<Grant>,
    /// The instant from which the client's periods are counted, in the place of `billing_day`.
    #[prost(uint64, optional, tag = "9")]
    pub period_start: Option<Micros>,
    /// The billing day before its last change, and whether that change only took back the one before.
    #[prost(uint32, optional, tag = "10")]
    pub earlier_billing_day: Option<u32>,
    #[prost(bool, tag = "11")]
    pub is_billing_day_undone: bool,
}

/// A size of one limit, for one client alone.
#[derive(Clone, PartialEq, Message)]
pub struct OwnSize {
    #[prost(string, tag = "1")]
    pub limit: String,
    /// It is absent for an unlimited size.
    #[prost(uint64, optional, tag = "2")]
    pub hits: Option<u64>,
    #[prost(uint64, optional, tag = "3")]
    pub until: Option<Micros>,
    /// It is [`NO_CEILING`] for unlimited overage.
    #[prost(uint64, optional, tag = "4")]
    pub overage: Option<u64>,
    /// It sets only the overage.
    #[prost(bool, tag = "5")]
    pub has_no_size: bool,
}

/// Hits that are added to one counter's size for one period.
#[derive(Clone, PartialEq, Message)]
pub struct Grant {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, tag = "2")]
    pub limit: String,
    /// The [`scope_of`] the descriptor whose counter is enlarged.
    #[prost(fixed64, tag = "3")]
    pub scope: u64,
    #[prost(uint64, tag = "4")]
    pub hits: u64,
    #[prost(uint64, tag = "5")]
    pub until: Micros,
    /// Until this time, a grant with the same `id` changes nothing.
    #[prost(uint64, tag = "6")]
    pub remembered_until: Micros,
    #[prost(uint64, tag = "7")]
    pub made: Micros,
    /// The hits that it had before it was revoked, or 0.
    #[prost(uint64, tag = "8")]
    pub revoked_hits: u64,
}

/// A digest of a descriptor, from the IDs of its entries.
pub fn scope_of(ids: impl Iterator<Item = ClientId>) -> u64 {
    let mut hasher = blake3::Hasher::new();
    for id in ids {
        hasher.update(&id.0);
    }
    let mut scope = [0; 8];
    hasher.finalize_xof().fill(&mut scope);
    u64::from_be_bytes(scope)
}

impl OwnSize {
    pub fn new(limit: String, allowance: impl Into<Allowance>, until: Option<Micros>) -> Self {
        let Allowance { size, overage } = allowance.into();
        let hits = match size {
            Some(Size::Hits(hits)) => Some(hits),
            _ => None,
        };
        Self {
            limit,
            hits,
            until,
            overage: overage.map(Size::as_overage),
            has_no_size: size.is_none(),
        }
    }

    pub fn allowance(&self) -> Allowance {
        Allowance {
            size: (!self.has_no_size).then(|| self.hits.map_or(Size::Unlimited, Size::Hits)),
            overage: self.overage.map(|hits| {
                if hits == NO_CEILING {
                    Size::Unlimited
                } else {
                    Size::Hits(hits)
                }
            }),
        }
    }
}

/// An end for sorting, where no end comes last.
pub fn end_of(until: Option<Micros>) -> Micros {
    until.unwrap_or(Micros::MAX)
}

impl Terms {
    pub fn is_blocked(&self, now: Micros) -> bool {
        self.blocked && self.blocked_until.is_none_or(|until| now < until)
    }

    /// Blocks the client until this time or for good, unless it is blocked for longer already.
    pub fn block(&mut self, until: Option<Micros>) {
        if !self.blocked || end_of(until) > end_of(self.blocked_until) {
            (self.blocked, self.blocked_until) = (true, until);
        }
    }

    /// A size with an end lies over those that last longer, and replaces those that do not. A lasting size replaces
    /// only the lasting one.
    pub fn add_sizes(&mut self, new: &[OwnSize]) {
        let mut ends_of_new = AHashMap::<&str, Vec<Option<Micros>>>::new();
        for size in new {
            ends_of_new.entry(&size.limit).or_default().push(size.until);
        }
        self.sizes.retain(|old| {
            let replaces = |until: &Option<Micros>| {
                until.is_some() == old.until.is_some() && *until >= old.until
            };
            !ends_of_new
                .get(&*old.limit)
                .is_some_and(|ends| ends.iter().any(replaces))
        });
        self.sizes.extend_from_slice(new);
    }

    /// The sizes of a limit that have not ended, with the one in force first.
    pub fn own_sizes<'a>(
        &self,
        names: impl Iterator<Item = &'a str> + Clone,
        now: Micros,
    ) -> Vec<&OwnSize> {
        let is_running = |size: &&OwnSize| {
            now < end_of(size.until) && names.clone().any(|name| name == size.limit)
        };
        let mut sizes: Vec<_> = self.sizes.iter().filter(is_running).collect();
        // Of two lasting sizes, the one under the limit's new name was set later.
        sizes.sort_by_key(|size| {
            (
                end_of(size.until),
                names.clone().position(|name| name == size.limit),
            )
        });
        sizes
    }

    /// The limit of each size and each grant that has not ended.
    pub fn limits_named(&self, now: Micros) -> impl Iterator<Item = &str> {
        let sizes = self
            .sizes
            .iter()
            .filter(move |size| now < end_of(size.until))
            .map(|size| &*size.limit);
        sizes.chain(
            self.grants
                .iter()
                .filter(move |grant| now < grant.until)
                .map(|grant| &*grant.limit),
        )
    }

    pub fn remove_expired(&mut self, now: Micros) {
        if !self.is_blocked(now) {
            (self.blocked, self.blocked_until) = (false, None);
        }
        self.sizes
            .retain(|size| size.until.is_none_or(|until| now < until));
        self.grants.retain(|grant| now < grant.remembered_until);
    }

    /// The plan, if that is all that the terms have.
    pub fn plan_alone(&self) -> Option<&str> {
        let is_alone = self.sizes.is_empty()
            && self.grants.is_empty()
            && Self {
                plan: None,
                note: self.note.clone(),
                sizes: Vec::new(),
                grants: Vec::new(),
                ..*self
            } == Self::default();
        self.plan.as_deref().filter(|_| is_alone)
    }
}

/// A summary for the log, such as `plan pro, size calls=500, blocked`.
impl fmt::Display for Terms {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let until = |end: Option<Micros>| {
            end.map(|end| format!(" until {}", show_time(end)))
                .unwrap_or_default()
        };
        let mut parts: Vec<_> = self
            .plan
            .iter()
            .map(|plan| format!("plan {plan}"))
            .collect();
        for own in &self.sizes {
            let Allowance { size, overage } = own.allowance();
            parts.extend(size.map(|size| format!("size {}={size}{}", own.limit, until(own.until))));
            parts.extend(
                overage
                    .map(|overage| format!("overage {}={overage}{}", own.limit, until(own.until))),
            );
        }
        parts.extend(
            self.blocked
                .then(|| format!("blocked{}", until(self.blocked_until))),
        );
        parts.extend(self.billing_day.map(|day| format!("billing day {day}")));
        parts.extend(
            self.period_start
                .map(|start| format!("periods from {}", show_time(start))),
        );
        parts.extend(
            self.grants
                .iter()
                .map(|grant| format!("grant {}+{}", grant.limit, grant.hits)),
        );
        parts.extend(self.note.as_ref().map(|_| "a note".to_owned()));
        write!(out, "{{{}}}", parts.join(", "))
    }
}
