//! One domain's records in this replica's memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ahash::{AHashMap, RandomState};
use hashbrown::hash_table::{Entry, HashTable};
use parking_lot::{Mutex, RwLock};
use prost::Message;

use super::record::{Name, Record, Terms};
use crate::rules::ClientId;
use crate::store::valkey::{BUCKETS, bucket_of};

/// Imported records can name any plan, so the shared terms need a bound of their own.
const MAX_SHARED_TERMS: usize = 10_000;

/// Its shards are the store's buckets, so they are in the order of their IDs.
pub struct Table {
    shards: Box<[RwLock<HashTable<Row>>]>,
    hasher: RandomState,
    len: AtomicUsize,
    /// Most records have only a plan, and those with the same plan share their terms.
    terms_of_plans: Mutex<AHashMap<String, Arc<Terms>>>,
}

struct Row {
    id: ClientId,
    terms: Arc<Terms>,
    /// The encoded [`Name`], which takes one small allocation.
    name: Box<[u8]>,
}

impl Default for Table {
    fn default() -> Self {
        Self {
            shards: (0..BUCKETS).map(|_| RwLock::default()).collect(),
            hasher: RandomState::new(),
            len: AtomicUsize::new(0),
            terms_of_plans: Mutex::default(),
        }
    }
}

impl Table {
    pub fn len(&self) -> usize {
        self.len.load(Relaxed)
    }

    pub fn terms(&self, id: ClientId) -> Option<Arc<Terms>> {
        let shard = self.shards[bucket_of(&id.0)].read();
        self.find(&shard, id).map(|row| row.terms.clone())
    }

    pub fn get(&self, id: ClientId) -> Option<Record> {
        let shard = self.shards[bucket_of(&id.0)].read();
        let row = self.find(&shard, id)?;
        Some(Record {
            id,
            name: Name::decode(&*row.name).ok()?,
            terms: row.terms.clone(),
        })
    }

    pub fn insert(&self, record: &Record) {
        let id = record.id;
        let row = Row {
            id,
            terms: self.shared(&record.terms),
            name: record.name.encode_to_vec().into(),
        };
        let mut shard = self.shards[bucket_of(&id.0)].write();
        let entry = shard.entry(self.hash(id), |row| row.id == id, |row| self.hash(row.id));
        if matches!(entry, Entry::Vacant(_)) {
            self.len.fetch_add(1, Relaxed);
        }
        entry.insert(row);
    }

    pub fn remove(&self, id: ClientId) {
        let mut shard = self.shards[bucket_of(&id.0)].write();
        if let Ok(entry) = shard.find_entry(self.hash(id), |row| row.id == id) {
            entry.remove();
            self.len.fetch_sub(1, Relaxed);
        }
    }

    /// Makes room for a bucket that is about to be loaded, so that its table need not grow step by step.
    pub fn reserve(&self, bucket: usize, records: usize) {
        let mut shard = self.shards[bucket].write();
        let more = records.saturating_sub(shard.len());
        shard.reserve(more, |row| self.hash(row.id));
    }

    /// The IDs of one bucket, in order.
    pub fn ids_in(&self, bucket: usize) -> Vec<ClientId> {
        let mut ids: Vec<_> = self.shards[bucket]
            .read()
            .iter()
            .map(|row| row.id)
            .collect();
        ids.sort_unstable();
        ids
    }

    /// The records in the order of their IDs, from the one that follows `after`.
    pub fn records_after(&self, after: Option<ClientId>) -> impl Iterator<Item = Record> {
        let first = after.map_or(0, |id| bucket_of(&id.0));
        let ids = (first..BUCKETS).flat_map(|bucket| self.ids_in(bucket));
        ids.filter(move |id| Some(*id) > after)
            .filter_map(|id| self.get(id))
    }

    fn hash(&self, id: ClientId) -> u64 {
        self.hasher.hash_one(id)
    }

    /// A search of a large table waits for memory twice: for the table's index, and then for the row. Most rows are in
    /// the first place that their hash names. Looking there first lets the processor fetch both at once.
    fn find<'a>(&self, shard: &'a HashTable<Row>, id: ClientId) -> Option<&'a Row> {
        let hash = self.hash(id);
        let first_place = hash as usize & (shard.num_buckets() - 1);
        match shard.get_bucket(first_place) {
            Some(row) if row.id == id => Some(row),
            _ => shard.find(hash, |row| row.id == id),
        }
    }

    fn shared(&self, terms: &Arc<Terms>) -> Arc<Terms> {
        let Some(plan) = terms.plan_alone() else {
            return terms.clone();
        };
        let mut known = self.terms_of_plans.lock();
        if let Some(shared) = known.get(plan) {
            return shared.clone();
        }
        if known.len() < MAX_SHARED_TERMS {
            known.insert(plan.to_owned(), terms.clone());
        }
        terms.clone()
    }
}
