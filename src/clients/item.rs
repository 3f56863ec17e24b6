//! What is stored under an ID: a client's record, a top-up of credit, or the tombstone of either.
//!
//! The stored form is a version byte and then the protobuf encoding, which `tests.rs` pins.

use std::sync::Arc;

use bytes::Bytes;
use prost::Message;

use super::record::{Name, Record, Terms};
use crate::rules::ClientId;
use crate::time::{Micros, SECOND};

const VERSION: u8 = 1;
const TOMBSTONES_KEPT_FOR: Micros = 30 * 86_400 * SECOND;
/// Replicas' clocks are taken to agree within this.
const CLOCK_MARGIN: Micros = 60 * SECOND;

#[derive(Clone, Debug, PartialEq)]
pub struct Item {
    pub id: ClientId,
    /// When it was last changed. It is 0 for a record that has not been changed since records had no such time.
    pub changed: Micros,
    /// When the record took the place of a deleted one, or was restored. No older grant belongs to it.
    pub renewed: Micros,
    pub content: Content,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Content {
    Client(Name, Arc<Terms>),
    TopUp(Box<TopUp>),
    /// It stops an older copy of the record from coming back.
    Deleted,
    /// It also stops older usage.
    Erased,
}

/// Credit that was added to a balance, or taken back. It is an item of its own, so that a client can have any number.
#[derive(Clone, PartialEq, Message)]
pub struct TopUp {
    /// The ID of each of the entries whose quota it is for.
    #[prost(bytes, repeated, tag = "1")]
    pub entry_ids: Vec<Vec<u8>>,
    /// The [`super::scope_of`] those.
    #[prost(fixed64, tag = "2")]
    pub scope: u64,
    #[prost(string, tag = "3")]
    pub limit: String,
    #[prost(sint64, tag = "4")]
    pub asked: i64,
    /// What it changed. Only what is unspent can be taken back.
    #[prost(sint64, tag = "5")]
    pub amount: i64,
}

#[derive(Message)]
struct Stored {
    #[prost(message, optional, tag = "1")]
    name: Option<Name>,
    #[prost(message, optional, tag = "2")]
    terms: Option<Terms>,
    #[prost(uint64, tag = "3")]
    changed: Micros,
    #[prost(uint64, tag = "4")]
    renewed: Micros,
    #[prost(message, optional, tag = "5")]
    top_up: Option<TopUp>,
    #[prost(bool, tag = "6")]
    is_erased: bool,
}

impl From<Record> for Item {
    fn from(Record { id, name, terms }: Record) -> Self {
        Self::new(id, Content::Client(name, terms))
    }
}

impl Item {
    pub fn new(id: ClientId, content: Content) -> Self {
        Self {
            id,
            changed: 0,
            renewed: 0,
            content,
        }
    }

    pub fn record(&self) -> Option<Record> {
        match &self.content {
            Content::Client(name, terms) => Some(Record {
                id: self.id,
                name: name.clone(),
                terms: terms.clone(),
            }),
            _ => None,
        }
    }

    pub fn is_tombstone(&self) -> bool {
        matches!(self.content, Content::Deleted | Content::Erased)
    }

    pub fn has_expired(&self, now: Micros) -> bool {
        self.is_tombstone() && self.changed + TOMBSTONES_KEPT_FOR < now
    }

    /// The newer of two copies, or this one if neither is. It gets the other's grants too, since each was paid for.
    pub fn merge(self, other: Self, now: Micros) -> Self {
        let (mut newer, older) = if other.changed > self.changed {
            (other, self)
        } else {
            (self, other)
        };
        if let (Content::Client(_, terms), Content::Client(_, earlier)) =
            (&mut newer.content, &older.content)
        {
            for grant in earlier.grants.iter().filter(|grant| {
                grant.made >= newer.renewed && grant.remembered_until > now + CLOCK_MARGIN
            }) {
                match terms.grants.iter().position(|known| known.id == grant.id) {
                    Some(known) if grant.revoked_hits > terms.grants[known].revoked_hits => {
                        Arc::make_mut(terms).grants[known] = grant.clone()
                    }
                    Some(_) => {}
                    None => Arc::make_mut(terms).grants.push(grant.clone()),
                }
            }
        }
        newer
    }

    pub fn encode(&self) -> Bytes {
        let mut stored = Stored {
            changed: self.changed,
            renewed: self.renewed,
            ..Stored::default()
        };
        match &self.content {
            Content::Client(name, terms) => {
                (stored.name, stored.terms) = (Some(name.clone()), Some(Terms::clone(terms)))
            }
            Content::TopUp(top_up) => stored.top_up = Some(TopUp::clone(top_up)),
            Content::Deleted => {}
            Content::Erased => stored.is_erased = true,
        }
        [vec![VERSION], stored.encode_to_vec()].concat().into()
    }

    pub fn decode(id: ClientId, bytes: &[u8]) -> Option<Self> {
        let stored = Stored::decode(bytes.strip_prefix(&[VERSION])?).ok()?;
        let content = match (stored.name, stored.top_up) {
            (Some(name), _) => Content::Client(name, Arc::new(stored.terms.unwrap_or_default())),
            (None, Some(top_up)) => Content::TopUp(Box::new(top_up)),
            (None, None) if stored.is_erased => Content::Erased,
            (None, None) => Content::Deleted,
        };
        Some(Self {
            id,
            changed: stored.changed,
            renewed: stored.renewed,
            content,
        })
    }
}
