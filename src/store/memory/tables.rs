//! Tables in this process's memory, which a restart forgets.

use std::collections::BTreeMap;
use std::future::ready;
use std::ops::Bound;

use ahash::AHashMap;
use bytes::Bytes;
use parking_lot::Mutex;

use super::Capacity;
use crate::store::local::{LocalTables, Transaction};
use crate::store::{Answer, Failure, Field};

/// A ledger's row takes about as much memory as this many counters.
const COUNTERS_PER_ROW: usize = 6;
/// However few counters there may be, the ledgers have room for this many rows.
const MIN_ROWS: usize = 10_000;

pub struct MemoryTables(Mutex<Contents>);

struct Contents {
    tables: AHashMap<String, Table>,
    /// The most rows of all ledgers together.
    max_rows: usize,
}

type Table = BTreeMap<Box<[u8]>, Box<[u8]>>;

impl MemoryTables {
    pub fn new(capacity: Capacity) -> Self {
        let max_rows = (capacity.counters.get() / COUNTERS_PER_ROW).max(MIN_ROWS);
        Self(Mutex::new(Contents {
            tables: AHashMap::new(),
            max_rows,
        }))
    }
}

impl LocalTables for MemoryTables {
    fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut dyn Transaction) -> Result<T, Failure> + Send + 'static,
    ) -> Answer<'_, T> {
        Box::pin(ready(work(&mut *self.0.lock())))
    }
}

impl Transaction for Contents {
    fn get(&mut self, table: &str, field: &[u8]) -> Result<Bytes, Failure> {
        let value = self.tables.get(table).and_then(|table| table.get(field));
        Ok(value.cloned().unwrap_or_default().into())
    }

    fn range(&mut self, table: &str, first: &[u8], count: usize) -> Result<Vec<Field>, Failure> {
        let fields =
            self.tables.get(table).into_iter().flat_map(|table| {
                table.range::<[u8], _>((Bound::Included(first), Bound::Unbounded))
            });
        Ok(fields
            .take(count)
            .map(|(field, value)| (field.clone().into(), value.clone().into()))
            .collect())
    }

    fn put(&mut self, table: &str, field: &[u8], value: &[u8]) -> Result<(), Failure> {
        let table = self.tables.entry(table.to_owned()).or_default();
        if value.is_empty() {
            table.remove(field);
        } else {
            table.insert(field.into(), value.into());
        }
        Ok(())
    }

    fn room(&mut self, _: &str) -> Result<usize, Failure> {
        let partitions = self
            .tables
            .iter()
            .filter(|(name, _)| name.starts_with("rows "));
        Ok(self
            .max_rows
            .saturating_sub(partitions.map(|(_, table)| table.len()).sum()))
    }
}
