//! Reads a ledger's rows, and finds what they may lack.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::try_join_all;
use tokio::time::{Instant, sleep};

use super::fleet::{Fleet, Report};
use super::registry::NOT_YET;
use super::writer::MARK_INTERVAL;
use super::{
    Book, Coverage, Gap, GapCause, LedgerId, Ledgers, PARTITIONS, RowName, WRITE_INTERVAL,
};
use crate::store::billing::{Row, RowId, WRITTEN_AT, number_in};
use crate::store::{Cause, Failure};
use crate::time::SECOND;

/// How long a listing waits for rows that are being carried over from an earlier release.
const CARRY_OVER_WAIT: Duration = Duration::from_secs(20);
/// The time that another replica needs to write, once its turn has come.
const WRITE_TIME: Duration = Duration::from_millis(50);
const MAX_PARTITIONS_AT_ONCE: usize = 16;

/// A place in a ledger. Rows are in the order of their IDs within each partition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cursor {
    pub partition: u8,
    /// The partition's rows up to this one have been read.
    pub after: RowId,
}

impl Ledgers {
    /// Waits until the store has what every replica near it had allowed when this was called.
    pub async fn catch_up(self: &Arc<Self>) -> Result<(), Failure> {
        let asked = Instant::now();
        self.write().await?;
        let own = self.writer.lock().await.name.clone();
        if Fleet::read(&self.store)
            .await?
            .has_others_running(&own, self.store.now())
        {
            tokio::time::sleep_until(asked + WRITE_INTERVAL + WRITE_TIME).await;
        }
        Ok(())
    }

    /// The ledger with this ID, if there is one.
    pub async fn book(&self, id: LedgerId) -> Result<Option<Book>, Failure> {
        let deadline = Instant::now() + CARRY_OVER_WAIT;
        loop {
            match Book::read(&self.store, id).await? {
                Some(book) if book.carried_over_at == NOT_YET && Instant::now() < deadline => {
                    sleep(WRITE_TIME).await
                }
                Some(book) if book.carried_over_at == NOT_YET => {
                    return Err(Cause::Overloaded.because(
                        "the ledger is still being carried over from an earlier release",
                    ));
                }
                found => return Ok(found),
            }
        }
    }

    pub async fn row(&self, book: &Book, name: &RowName) -> Result<Option<Row>, Failure> {
        self.row_with_id(book, name.row_id()).await
    }

    pub(super) async fn row_with_id(&self, book: &Book, id: RowId) -> Result<Option<Row>, Failure> {
        Ok(Row::decode(
            self.store
                .tables
                .get_one(&book.table(Book::partition_of(&id)), id.to_vec())
                .await?,
        ))
    }

    /// The first `count` things that `pick` makes of the rows after `cursor`, each with the place of its row.
    pub async fn rows<T>(
        &self,
        book: &Book,
        cursor: Cursor,
        count: usize,
        pick: impl Fn(Row) -> Option<T>,
    ) -> Result<Vec<(Cursor, T)>, Failure> {
        let (mut found, mut first, mut width) = (Vec::new(), usize::from(cursor.partition), 1);
        while first < PARTITIONS && found.len() < count {
            let partitions = first..PARTITIONS.min(first + width);
            let reads = partitions.clone().map(|partition| {
                self.first_rows(book, partition, cursor, count - found.len(), &pick)
            });
            let (reads, before) = (try_join_all(reads).await?, found.len());
            found.extend(reads.into_iter().flatten());
            // Partitions are about equally full, so more are read at once only if they are small.
            if 4 * (found.len() - before) < count {
                width = MAX_PARTITIONS_AT_ONCE.min(2 * width);
            }
            first = partitions.end;
        }
        found.truncate(count);
        Ok(found)
    }

    /// A scan has no order, so the whole partition is read, and only its first rows are kept.
    async fn first_rows<T>(
        &self,
        book: &Book,
        partition: usize,
        cursor: Cursor,
        count: usize,
        pick: &impl Fn(Row) -> Option<T>,
    ) -> Result<BTreeMap<Cursor, T>, Failure> {
        let mut first = BTreeMap::new();
        let visit = |(field, stored): (Bytes, Bytes)| {
            let Ok(after) = field[..].try_into() else {
                return;
            };
            let place = Cursor {
                partition: partition as u8,
                after,
            };
            let is_among_first = first.len() < count
                || first
                    .last_key_value()
                    .is_some_and(|(last, _)| place < *last);
            if place > cursor
                && is_among_first
                && let Some(picked) = Row::decode(stored).and_then(pick)
            {
                first.insert(place, picked);
                if first.len() > count {
                    first.pop_last();
                }
            }
        };
        self.store
            .tables
            .visit(&book.table(partition), visit)
            .await?;
        Ok(first)
    }

    /// Calls `visit` with every row. It may come upon one twice.
    pub async fn visit_rows(
        &self,
        book: &Book,
        mut visit: impl FnMut(RowId, Row),
    ) -> Result<(), Failure> {
        for partition in 0..PARTITIONS {
            self.store
                .tables
                .visit(&book.table(partition), |(field, stored)| {
                    if let Some((id, row)) = field[..].try_into().ok().zip(Row::decode(stored)) {
                        visit(id, row);
                    }
                })
                .await?;
        }
        Ok(())
    }

    /// The ledger's gaps, and how far all replicas have reported.
    pub async fn coverage(&self, book: &Book) -> Result<Coverage, Failure> {
        let now = self.store.now();
        let mut fleet = Fleet::read(&self.store).await?;
        // No replica may have written to a partition since it lost its rows.
        let marked = book.marks.iter().enumerate().filter(|(_, mark)| **mark > 0);
        let checks = marked.map(|(partition, &mark)| async move {
            let written_at = number_in(
                &self
                    .store
                    .tables
                    .get_one(&book.table(partition), WRITTEN_AT)
                    .await?,
                0,
            );
            Ok::<_, Failure>((written_at < mark).then_some((
                written_at.max(book.began).saturating_sub(SECOND),
                mark + 2 * MARK_INTERVAL,
            )))
        });
        let losses: Vec<_> = try_join_all(checks.collect::<Vec<_>>())
            .await?
            .into_iter()
            .flatten()
            .collect();
        if let Some((from, to)) = losses
            .into_iter()
            .reduce(|one, other| (one.0.min(other.0), one.1.max(other.1)))
        {
            let name = [
                &book.storage_id()[..],
                &from.to_be_bytes(),
                &to.to_be_bytes(),
            ]
            .concat();
            if fleet.time_of(&name) == 0 {
                let loss = Report::Loss {
                    ledger: book.storage_id(),
                    from,
                    to: to.min(now),
                    found_at: now,
                };
                fleet
                    .write(&self.store, vec![(name.into(), Some(loss))])
                    .await?;
            }
        }
        let mut coverage = fleet.coverage(book.storage_id(), now);
        coverage.gaps.insert(
            0,
            Gap {
                from: 0,
                to: book.began,
                cause: GapCause::Began,
            },
        );
        Ok(coverage)
    }
}
