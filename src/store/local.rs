//! The lasting state of one node, on top of anything that has sorted tables and transactions.

use std::future::ready;

use bytes::Bytes;

use super::billing::{
    Batch, Entry, OldLedgerPage, Placement, Receipt, Row, WRITTEN_AT, field_of, number_in,
};
use super::records::{
    BUCKETS, Bucket, Changes, LogPosition, RecordId, RecordWrite, Records, Written, bucket_of,
};
use super::{Answer, Failure, Field, Page, Tables};

const FIELDS_PER_PAGE: usize = 1000;

pub trait LocalTables: Send + Sync + 'static {
    /// Runs `work` as one transaction. Its writes are kept before its answer comes.
    fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut dyn Transaction) -> Result<T, Failure> + Send + 'static,
    ) -> Answer<'_, T>;

    /// See [`Tables::scrub`].
    fn scrub(&self) -> Answer<'_, ()> {
        Box::pin(std::future::ready(Ok(())))
    }
}

pub trait Transaction {
    /// A field's value, which is empty if there is none.
    fn get(&mut self, table: &str, field: &[u8]) -> Result<Bytes, Failure>;

    /// Up to `count` fields in their order, from `first` on.
    fn range(&mut self, table: &str, first: &[u8], count: usize) -> Result<Vec<Field>, Failure>;

    /// An empty value removes the field.
    fn put(&mut self, table: &str, field: &[u8], value: &[u8]) -> Result<(), Failure>;

    /// How many more rows a ledger's partition may take.
    fn room(&mut self, table: &str) -> Result<usize, Failure>;
}

pub struct LocalState<T>(T);

impl<T> LocalState<T> {
    pub fn new(tables: T) -> Self {
        Self(tables)
    }
}

impl<T: LocalTables> Tables for LocalState<T> {
    fn scrub(&self) -> Answer<'_, ()> {
        self.0.scrub()
    }
    fn get(&self, table: &str, fields: Vec<Bytes>) -> Answer<'_, Vec<Bytes>> {
        let table = table.to_owned();
        self.0.run(move |tables| {
            fields
                .iter()
                .map(|field| tables.get(&table, field))
                .collect()
        })
    }

    fn scan(&self, table: &str, cursor: Bytes) -> Answer<'_, Page> {
        let table = table.to_owned();
        self.0.run(move |tables| {
            let mut fields = tables.range(&table, &cursor, FIELDS_PER_PAGE + 1)?;
            let next = fields
                .drain(FIELDS_PER_PAGE.min(fields.len())..)
                .next()
                .map(|(field, _)| field);
            Ok(Page { fields, next })
        })
    }

    fn write(&self, table: &str, expected: Vec<Field>, changes: Vec<Field>) -> Answer<'_, bool> {
        let table = table.to_owned();
        self.0.run(move |tables| {
            for (field, value) in &expected {
                if tables.get(&table, field)? != value {
                    return Ok(false);
                }
            }
            for (field, value) in &changes {
                tables.put(&table, field, value)?;
            }
            Ok(true)
        })
    }

    fn bill(&self, table: &str, batch: Batch) -> Answer<'_, Receipt> {
        let table = table.to_owned();
        self.0.run(move |tables| bill(tables, &table, batch))
    }

    fn evictions(&self) -> Answer<'_, Option<u64>> {
        Box::pin(ready(Ok(Some(0))))
    }

    fn read_old_ledger(&self, _: &str, _: [u8; 9], _: usize) -> Answer<'_, Option<OldLedgerPage>> {
        Box::pin(ready(Ok(None)))
    }
}

fn bill(tables: &mut dyn Transaction, table: &str, mut batch: Batch) -> Result<Receipt, Failure> {
    let mut receipt = Receipt {
        last_number: number_in(&tables.get(table, &batch.writer)?, 0),
        written_at: number_in(&tables.get(table, WRITTEN_AT)?, 0),
        totals: Vec::new(),
    };
    if batch.number == 0 || batch.number > receipt.last_number + 1 {
        return Ok(receipt);
    }
    let is_new = batch.number > receipt.last_number;
    let mut room = None;
    while let Some(entry) = Entry::decode(&mut batch.entries) {
        let stored = Row::decode(tables.get(table, &entry.id)?);
        if !is_new {
            receipt
                .totals
                .push(stored.and_then(|row| row.total(&entry)));
            continue;
        }
        if stored.is_none() && entry.placement != Placement::OnlyTerms {
            let left = room.map_or_else(|| tables.room(table), Ok)?;
            room = Some(left.saturating_sub(1));
            if left == 0 {
                receipt.totals.push(None);
                continue;
            }
        }
        let mut row = stored.unwrap_or_default();
        let total = row.add(&entry);
        if total.is_some() {
            tables.put(table, &entry.id, &row.encode())?;
        }
        receipt.totals.push(total);
    }
    if is_new {
        tables.put(table, &batch.writer, &field_of(&[batch.number, batch.time]))?;
        tables.put(
            table,
            WRITTEN_AT,
            &field_of(&[receipt.written_at.max(batch.time)]),
        )?;
    }
    Ok(receipt)
}

/// Nobody else writes, so there is no log to follow.
impl<T: LocalTables> Records for LocalState<T> {
    fn changes<'a>(&'a self, domain: &'a str, since: &'a LogPosition) -> Answer<'a, Changes> {
        let (table, is_read) = (table_of(domain), *since == only_position());
        self.0.run(move |tables| {
            let is_empty = tables.range(&table, &[], 1)?.is_empty();
            Ok(Changes {
                position: only_position(),
                ids: (is_read || is_empty).then(Vec::new),
                has_more: false,
            })
        })
    }

    fn read<'a>(&'a self, domain: &'a str, ids: &'a [RecordId]) -> Answer<'a, Vec<Bytes>> {
        self.get(
            &table_of(domain),
            ids.iter().map(|id| Bytes::copy_from_slice(id)).collect(),
        )
    }

    fn scan<'a>(&'a self, domain: &'a str, buckets: &'a [usize]) -> Answer<'a, Vec<Bucket>> {
        let (table, first) = (table_of(domain), buckets[0]);
        self.0
            .run(move |tables| Ok(vec![read_bucket(tables, &table, first)?]))
    }

    fn lengths<'a>(&'a self, domain: &'a str, buckets: &'a [usize]) -> Answer<'a, Vec<usize>> {
        let (table, buckets) = (table_of(domain), buckets.to_vec());
        self.0.run(move |tables| {
            buckets
                .into_iter()
                .map(|bucket| Ok(read_bucket(tables, &table, bucket)?.len()))
                .collect()
        })
    }

    fn write<'a>(
        &'a self,
        domain: &'a str,
        writes: &'a [RecordWrite],
    ) -> Answer<'a, Option<Written>> {
        let field =
            |write: &RecordWrite, value: &Bytes| (Bytes::copy_from_slice(&write.id), value.clone());
        let expected = writes
            .iter()
            .map(|write| field(write, &write.old))
            .collect();
        let changes = writes
            .iter()
            .map(|write| field(write, &write.new))
            .collect();
        let written = Tables::write(self, &table_of(domain), expected, changes);
        Box::pin(async {
            Ok(written.await?.then(|| Written {
                before: only_position(),
                after: only_position(),
            }))
        })
    }
}

fn table_of(domain: &str) -> String {
    format!("records {domain}")
}

fn only_position() -> LogPosition {
    LogPosition {
        epoch: "local".into(),
        ..LogPosition::default()
    }
}

fn read_bucket(
    tables: &mut dyn Transaction,
    table: &str,
    bucket: usize,
) -> Result<Bucket, Failure> {
    const STEP: usize = 128;
    let mut first = ((bucket * (1 << u16::BITS) / BUCKETS) as u16)
        .to_be_bytes()
        .to_vec();
    let mut records = Bucket::new();
    loop {
        let fields = tables.range(table, &first, STEP)?;
        let known = records.len();
        let with_ids = fields
            .into_iter()
            .filter_map(|(id, record)| Some((RecordId::try_from(&id[..]).ok()?, record)));
        records.extend(with_ids.take_while(|(id, _)| bucket_of(id) == bucket));
        match records.last() {
            Some((last, _)) if records.len() == known + STEP => first = [&last[..], &[0]].concat(),
            _ => return Ok(records),
        }
    }
}
