//! Carries a ledger's rows over from the form `l1`.
//!
//! Each replica that finds this undone does it, which is safe since a carried count replaces and does not add. An
//! old replica that is still running copies whole counters into its rows, with the calls that new ones have billed.
//! [`Period::first_count`] keeps those from being billed twice. What it allows after the rows were read is not
//! billed, so the gap grows for as long as its rows change.

use std::sync::Arc;
use std::time::Duration;

use super::{Book, Gap, GapCause, Ledgers, RowName};
use crate::rules::ClientId;
use crate::store::Failure;
use crate::store::billing::{Entry, Period, Placement, Row};
use crate::time::{Micros, SECOND};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// The rows are written once this many have been read.
const ROWS_PER_WRITE: usize = 5000;
/// The old rows are read again after this long, or after ten times as long as reading them takes.
const WATCH_INTERVAL: Duration = Duration::from_secs(5);
/// If they have not changed for this long, no old replica is taken to be left.
const WATCHED_FOR: Micros = 3600 * SECOND;

impl Ledgers {
    pub(super) fn start_carrying_over(self: &Arc<Self>, book: Arc<Book>) {
        let ledgers = self.clone();
        self.store.tasks.keep_running(async move {
            let hits = loop {
                match ledgers.carry_over(&book).await {
                    Ok(hits) => break hits,
                    Err(failure) if ledgers.warnings.admit().is_some() => {
                        tracing::warn!(domain = book.domain, limit = book.name, cause = %failure, "cannot look for a ledger's rows of an earlier release");
                    }
                    Err(_) => {}
                }
                tokio::time::sleep(RETRY_INTERVAL).await;
            };
            if hits > 0 {
                ledgers.watch_old_replicas(&book, hits).await;
            }
        });
    }

    /// Adds a gap whenever the old rows have changed. They held `hits` when they were carried over.
    async fn watch_old_replicas(&self, book: &Book, mut hits: u64) {
        let (mut pause, mut changed_at) = (WATCH_INTERVAL, self.store.now());
        let mut from = book.began;
        while self.store.now() < changed_at + WATCHED_FOR {
            tokio::time::sleep(pause).await;
            let started = self.store.now();
            let Ok(found) = self.old_hits(book).await else {
                continue;
            };
            let to = self.store.now();
            if found != hits {
                self.note_gap(
                    Some(book.id()),
                    Gap {
                        from,
                        to,
                        cause: GapCause::Began,
                    },
                );
                changed_at = to;
            }
            (hits, from) = (found, started);
            pause = WATCH_INTERVAL.max(Duration::from_micros(10 * to.saturating_sub(started)));
        }
    }

    async fn old_hits(&self, book: &Book) -> Result<u64, Failure> {
        let (mut cursor, mut hits) = (Some(0), 0);
        while let Some(first) = cursor
            && let Some(page) = self
                .store
                .tables
                .read_old_ledger(&book.domain, book.storage_id(), first)
                .await?
        {
            (cursor, hits) = (page.next, hits + hits_of(&page.rows));
        }
        Ok(hits)
    }

    /// Returns the hits of all the old rows.
    async fn carry_over(self: &Arc<Self>, book: &Book) -> Result<u64, Failure> {
        let mut hits = 0;
        let (mut cursor, mut unwritten, mut rows, mut began) = (Some(0), 0, 0, book.began);
        while let Some(first) = cursor
            && let Some(page) = self
                .store
                .tables
                .read_old_ledger(&book.domain, book.storage_id(), first)
                .await?
        {
            let mut writer = self.writer.lock().await;
            for entry in page.rows.iter().flat_map(|row| entries_of(book, row)) {
                began = began.min(entry.period.start);
                writer.push(book.id(), entry);
            }
            for (from, to) in page.gaps {
                writer.add_gap(
                    book.storage_id(),
                    Gap {
                        from,
                        to,
                        cause: GapCause::StoreLost,
                    },
                );
            }
            drop(writer);
            hits += hits_of(&page.rows);
            (cursor, unwritten, rows) = (
                page.next,
                unwritten + page.rows.len(),
                rows + page.rows.len(),
            );
            if unwritten >= ROWS_PER_WRITE {
                self.write().await?;
                unwritten = 0;
            }
        }
        let mut done_at = 0;
        if rows > 0 {
            self.write().await?;
            done_at = self.store.now();
            // Nobody knows whether an old replica went on billing in its own way.
            self.note_gap(
                Some(book.id()),
                Gap {
                    from: book.began,
                    to: done_at,
                    cause: GapCause::Began,
                },
            );
            tracing::warn!(
                domain = book.domain,
                limit = book.name,
                rows,
                "carried a ledger over from an earlier release"
            );
        }
        self.writer.lock().await.change_book(book.id(), |book| {
            (book.began, book.carried_over_at) = (began, done_at)
        });
        self.write().await?;
        Ok(hits)
    }
}

fn hits_of(rows: &[Row]) -> u64 {
    rows.iter()
        .flat_map(|row| &row.periods)
        .map(|period| period.carried)
        .sum()
}

fn entries_of(book: &Book, row: &Row) -> Vec<Entry> {
    // The old form did not say which values are IDs, and had no subject.
    let old_name = RowName(row.header.clone());
    let name = RowName::new(old_name.entries().map(|(key, value)| {
        (
            key,
            value,
            book.is_secret_key(key) && ClientId::parse(value).is_some(),
        )
    }));
    let name = name.masked(|key| book.is_secret_key(key));
    let entry = |period: &Period| {
        let reached = book
            .log_at
            .iter()
            .filter(|&&percent| period.carried * 100 >= period.size * u64::from(percent));
        Entry {
            id: name.row_id(),
            keep: book.keep as u8,
            placement: Placement::Overlapping,
            first_at: period.start,
            header: [&[0; 16][..], &name.0].concat().into(),
            period: Period {
                announced: reached.max().map_or(0, |&percent| percent as u16),
                ..period.clone()
            },
        }
    };
    row.periods.iter().rev().map(entry).collect()
}
