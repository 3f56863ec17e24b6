//! Carries a ledger's rows over from the form `l1`.
//!
//! Each replica that finds this undone does it, which is safe since a carried count replaces and does not add. An
//! old replica that is still running copies whole counters into its rows, with the calls that new ones have billed.
//! [`Period::first_count`] keeps those from being billed twice.

use std::sync::Arc;
use std::time::Duration;

use super::{Book, Gap, GapCause, Ledgers, RowName};
use crate::rules::ClientId;
use crate::store::Failure;
use crate::store::billing::{Entry, Period, Placement, Row};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// The rows are written once this many have been read.
const ROWS_PER_WRITE: usize = 5000;

impl Ledgers {
    pub(super) fn start_carrying_over(self: &Arc<Self>, book: Arc<Book>) {
        let ledgers = self.clone();
        self.store.tasks.keep_running(async move {
            while let Err(failure) = ledgers.carry_over(&book).await {
                if ledgers.warnings.admit().is_some() {
                    tracing::warn!(domain = book.domain, limit = book.name, cause = %failure, "cannot look for a ledger's rows of an earlier release");
                }
                tokio::time::sleep(RETRY_INTERVAL).await;
            }
        });
    }

    async fn carry_over(self: &Arc<Self>, book: &Book) -> Result<(), Failure> {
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
        self.write().await
    }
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
