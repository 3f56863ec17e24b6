//! Keeps the refusal history: a value for each client, within bounds on their number, bytes and age.
//!
//! The limiter gives the values their meaning. It reads one, changes it, and writes it back on condition
//! that no other replica has done so in between. Clients are spread over shards, so that a Cluster's
//! primaries share the work, and each shard removes its values of lowest rank when it is full.

mod memory;

use bytes::{BufMut, Bytes, BytesMut};

pub(super) use self::memory::MemoryHistory;
use super::{Answer, CountedValue, Subject};

pub const SHARDS: usize = 16;
pub const KEPT_MS: u64 = 24 * 3600 * 1000;
pub(super) const MAX_SHARD_CLIENTS: usize = 1024;
pub(super) const MAX_SHARD_BYTES: usize = 1 << 20;
/// The most keys in one read or write, so that calls never wait long behind one.
pub const MAX_BATCH: usize = 32;
const REVISION_LENGTH: usize = 8;

/// Names one client's value, by a hash of its domain and entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HistoryKey(pub(super) u128);

/// A value as it is stored: a random revision, then the limiter's bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Saved(pub(super) Bytes);

pub struct Update {
    pub key: HistoryKey,
    /// What was read. The update is not written if the key has come to hold anything else.
    pub replaces: Option<Saved>,
    pub value: Saved,
    /// A time, in milliseconds. The value expires a day after it, and the lowest goes first to make room.
    pub rank: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub struct ShardReading {
    pub values: Vec<Option<Saved>>,
    /// Some refusals up to this time were dropped, or removed to make room. It is 0 if none were.
    pub incomplete_until_ms: u64,
}

/// What a store does for the refusal history.
pub trait HistoryShards: Send + Sync {
    /// Reads keys that are all in `shard`.
    fn read<'a>(&'a self, shard: usize, keys: &'a [HistoryKey]) -> Answer<'a, ShardReading>;

    /// Reads the `count` values of highest rank.
    fn highest(&self, shard: usize, count: usize) -> Answer<'_, ShardReading>;

    /// Every value of a shard, with its key.
    fn all(&self, shard: usize) -> Answer<'_, Vec<(HistoryKey, Saved)>>;

    /// Says for each update whether it was written. After a failure, that is not known of any.
    /// `dropped_at_ms` is when this replica last dropped a refusal, or 0.
    fn write<'a>(
        &'a self,
        shard: usize,
        updates: &'a [Update],
        dropped_at_ms: u64,
        now_ms: u64,
    ) -> Answer<'a, Vec<bool>>;
}

impl HistoryKey {
    pub fn new<'a>(domain: &[u8], entries: impl Iterator<Item = (&'a [u8], &'a [u8])>) -> Self {
        let entries = entries.map(|(key, value)| (key, CountedValue::Own(value)));
        Self(Subject::new(domain, entries).bits())
    }

    pub fn shard(self) -> usize {
        (self.0 % SHARDS as u128) as usize
    }
}

impl Saved {
    pub fn new(content: &[u8]) -> Self {
        let mut bytes = BytesMut::with_capacity(REVISION_LENGTH + content.len());
        bytes.put_u64(fastrand::u64(..));
        bytes.put_slice(content);
        Self(bytes.freeze())
    }

    pub fn content(&self) -> &[u8] {
        &self.0[self.revision().len()..]
    }

    pub(super) fn revision(&self) -> &[u8] {
        &self.0[..self.0.len().min(REVISION_LENGTH)]
    }
}
