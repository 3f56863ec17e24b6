//! One domain's records in this replica's memory.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use ahash::{AHashMap, RandomState};
use dashmap::DashMap;
use hashbrown::hash_table::{Entry, HashTable};
use parking_lot::RwLock;
use prost::Message;

use super::item::{Content, Item};
use super::record::{Name, Record, Terms};
use crate::rules::ClientId;
use crate::store::records::{BUCKETS, bucket_of};
use crate::time::Micros;

/// Imported records can name any plan, so the shared terms need a bound of their own.
const MAX_SHARED_TERMS: usize = 10_000;

/// Its shards are the store's buckets, so they are in the order of their IDs.
pub struct Table {
    shards: Box<[RwLock<HashTable<Row>>]>,
    hasher: RandomState,
    len: AtomicUsize,
    /// Most records have only a plan, and those with the same plan share their terms.
    terms_of_plans: DashMap<String, Arc<Terms>>,
    /// The top-ups and the tombstones.
    others: RwLock<BTreeMap<ClientId, Item>>,
    /// For each scope that has top-ups, their sum for each limit.
    credit: DashMap<u64, AHashMap<String, i64>>,
    has_credit: AtomicBool,
    /// How many tombstones of erased clients have come in.
    pub erasures: AtomicUsize,
}

struct Row {
    id: ClientId,
    terms: Arc<Terms>,
    /// The encoded [`Name`], which takes one small allocation.
    name: Box<[u8]>,
    changed: Micros,
    renewed: Micros,
}

impl Default for Table {
    fn default() -> Self {
        Self {
            shards: (0..BUCKETS).map(|_| RwLock::default()).collect(),
            hasher: RandomState::new(),
            len: AtomicUsize::new(0),
            terms_of_plans: DashMap::with_shard_amount(4),
            others: RwLock::default(),
            credit: DashMap::with_shard_amount(4),
            has_credit: AtomicBool::new(false),
            erasures: AtomicUsize::new(0),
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
        self.item(id)?.record()
    }

    pub fn item(&self, id: ClientId) -> Option<Item> {
        let shard = self.shards[bucket_of(&id.0)].read();
        let Some(row) = self.find(&shard, id) else {
            return self.others.read().get(&id).cloned();
        };
        Some(Item {
            id,
            changed: row.changed,
            renewed: row.renewed,
            content: Content::Client(Name::decode(&*row.name).ok()?, row.terms.clone()),
        })
    }

    /// All the credit that a scope has had for a limit with these names. `scope` is called only if there is any credit.
    pub fn credit<'a>(
        &self,
        scope: impl FnOnce() -> u64,
        names: impl Iterator<Item = &'a str>,
    ) -> u64 {
        let sums = self
            .has_credit
            .load(Relaxed)
            .then(|| self.credit.get(&scope()))
            .flatten();
        sums.map_or(0, |sums| {
            names.filter_map(|name| sums.get(name)).sum::<i64>().max(0) as u64
        })
    }

    /// The top-ups and the tombstones that are `wanted`.
    pub fn others(&self, wanted: impl Fn(&Item) -> bool) -> Vec<Item> {
        self.others
            .read()
            .values()
            .filter(|item| wanted(item))
            .cloned()
            .collect()
    }

    /// How many records have terms that are `wanted`.
    pub fn count(&self, wanted: impl Fn(&Terms) -> bool) -> usize {
        self.shards
            .iter()
            .map(|shard| shard.read().iter().filter(|row| wanted(&row.terms)).count())
            .sum()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0 && self.others.read().is_empty()
    }

    pub fn insert(&self, item: &Item) {
        let id = item.id;
        let Content::Client(name, terms) = &item.content else {
            self.remove_record(id);
            let old = self.others.write().insert(id, item.clone());
            if item.content == Content::Erased
                && old.as_ref().is_none_or(|old| old.changed != item.changed)
            {
                self.erasures.fetch_add(1, Relaxed);
            }
            return self.change_credit(old.as_ref(), Some(item));
        };
        self.remove_other(id);
        let row = Row {
            id,
            terms: self.shared(terms),
            name: name.encode_to_vec().into(),
            changed: item.changed,
            renewed: item.renewed,
        };
        let mut shard = self.shards[bucket_of(&id.0)].write();
        let entry = shard.entry(self.hash(id), |row| row.id == id, |row| self.hash(row.id));
        if matches!(entry, Entry::Vacant(_)) {
            self.len.fetch_add(1, Relaxed);
        }
        entry.insert(row);
    }

    pub fn remove(&self, id: ClientId) {
        self.remove_record(id);
        self.remove_other(id);
    }

    fn remove_other(&self, id: ClientId) {
        let old = self.others.write().remove(&id);
        self.change_credit(old.as_ref(), None);
    }

    fn change_credit(&self, old: Option<&Item>, new: Option<&Item>) {
        for (item, sign) in [(old, -1), (new, 1)] {
            if let Some(Item {
                content: Content::TopUp(top_up),
                ..
            }) = item
            {
                *self
                    .credit
                    .entry(top_up.scope)
                    .or_default()
                    .entry(top_up.limit.clone())
                    .or_default() += sign * top_up.amount;
                self.has_credit.store(true, Relaxed);
            }
        }
    }

    fn remove_record(&self, id: ClientId) {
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

    /// The IDs of all the items of one bucket, in order.
    pub fn ids_in(&self, bucket: usize) -> Vec<ClientId> {
        let mut ids: Vec<_> = self.shards[bucket]
            .read()
            .iter()
            .map(|row| row.id)
            .collect();
        let mut first = ClientId([0; 16]);
        first.0[..2].copy_from_slice(&((bucket * (1 << u16::BITS) / BUCKETS) as u16).to_be_bytes());
        ids.extend(
            self.others
                .read()
                .range(first..)
                .map(|(id, _)| *id)
                .take_while(|id| bucket_of(&id.0) == bucket),
        );
        ids.sort_unstable();
        ids
    }

    /// The items in the order of their IDs, from the one that follows `after`.
    pub fn items_after(&self, after: Option<ClientId>) -> impl Iterator<Item = Item> {
        let first = after.map_or(0, |id| bucket_of(&id.0));
        let ids = (first..BUCKETS).flat_map(|bucket| self.ids_in(bucket));
        ids.filter(move |id| Some(*id) > after)
            .filter_map(|id| self.item(id))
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
        let known = &self.terms_of_plans;
        if let Some(shared) = known.get(plan) {
            return shared.clone();
        }
        if known.len() < MAX_SHARED_TERMS {
            known.insert(plan.to_owned(), terms.clone());
        }
        terms.clone()
    }
}
