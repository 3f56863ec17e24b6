//! A client's record. Its stored form is a version byte and then the protobuf encoding, which `tests.rs` pins.

use std::sync::Arc;

use ahash::AHashMap;
use bytes::Bytes;
use prost::Message;

use crate::rules::{ClientId, Size};
use crate::time::Micros;

const VERSION: u8 = 1;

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
}

/// A size of one limit, for one client alone.
#[derive(Clone, PartialEq, Message)]
pub struct OwnSize {
    #[prost(string, tag = "1")]
    pub limit: String,
    /// It is absent for an unlimited size.
    #[prost(uint32, optional, tag = "2")]
    pub hits: Option<u32>,
    #[prost(uint64, optional, tag = "3")]
    pub until: Option<Micros>,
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
    #[prost(uint32, tag = "4")]
    pub hits: u32,
    #[prost(uint64, tag = "5")]
    pub until: Micros,
    /// Until this time, a grant with the same `id` changes nothing.
    #[prost(uint64, tag = "6")]
    pub remembered_until: Micros,
}

#[derive(Message)]
struct Stored {
    #[prost(message, required, tag = "1")]
    name: Name,
    #[prost(message, required, tag = "2")]
    terms: Terms,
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

impl Record {
    pub fn encode(&self) -> Bytes {
        let stored = Stored {
            name: self.name.clone(),
            terms: Terms::clone(&self.terms),
        };
        [vec![VERSION], stored.encode_to_vec()].concat().into()
    }

    pub fn decode(id: ClientId, bytes: &[u8]) -> Option<Self> {
        let Stored { name, terms } = Stored::decode(bytes.strip_prefix(&[VERSION])?).ok()?;
        Some(Self {
            id,
            name,
            terms: Arc::new(terms),
        })
    }
}

impl OwnSize {
    pub fn new(limit: String, size: Size, until: Option<Micros>) -> Self {
        let hits = match size {
            Size::Hits(hits) => Some(hits),
            Size::Unlimited => None,
        };
        Self { limit, hits, until }
    }

    pub fn size(&self) -> Size {
        self.hits.map_or(Size::Unlimited, Size::Hits)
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

    /// The size that is in force for a limit.
    pub fn own_size(&self, limit: &str, now: Micros) -> Option<&OwnSize> {
        let in_force =
            |size: &&OwnSize| size.limit == limit && size.until.is_none_or(|until| now < until);
        self.sizes
            .iter()
            .filter(in_force)
            .min_by_key(|size| end_of(size.until))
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
        let Self {
            plan,
            sizes,
            blocked,
            blocked_until,
            billing_day,
            billing_day_changed,
            note,
            grants,
        } = self;
        let has_more = !sizes.is_empty()
            || *blocked
            || blocked_until.is_some()
            || billing_day.is_some()
            || billing_day_changed.is_some()
            || note.is_some()
            || !grants.is_empty();
        plan.as_deref().filter(|_| !has_more)
    }
}
