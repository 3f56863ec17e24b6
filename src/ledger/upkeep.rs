//! Removes what has expired. Nothing in a ledger has a time to live, so that no eviction policy takes it for a cache.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::registry::TABLE;
use super::{Book, Ledgers, PARTITIONS, RowName};

use crate::policy::FailurePolicy;
use crate::rules::ClientId;
use crate::store::billing::{Row, number_in};
use crate::store::{Failure, Field};
use crate::time::{Micros, SECOND};

/// A replica tidies one partition of each ledger this often, and so all of a ledger in about an hour.
const INTERVAL: Duration = Duration::from_secs(60);
/// A writer's number is kept for this long after its last batch, which no outage outlasts.
const WRITERS_KEPT_FOR: Micros = 7 * 86_400 * SECOND;

impl Ledgers {
    pub(super) fn keep_tidy(self: &Arc<Self>) {
        let ledgers = Arc::downgrade(self);
        self.store.tasks.keep_running(async move {
            for partition in (0..PARTITIONS).cycle().skip(fastrand::usize(..PARTITIONS)) {
                tokio::time::sleep(INTERVAL).await;
                let Some(ledgers) = ledgers.upgrade() else {
                    return;
                };
                // What fails now is tried again in an hour.
                let _ = ledgers.tidy(partition).await;
            }
        });
    }

    /// Removes the expired rows of one partition of each ledger.
    pub async fn tidy(&self, partition: usize) -> Result<(), Failure> {
        let open = self.writer.lock().await.open_ids();
        if open.is_empty() {
            return Ok(());
        }
        let (now, books) = (self.store.now(), Book::read_current(&self.store).await?);
        for book in &books {
            let retention = book.retention();
            let tidied = |field: &Bytes, stored: &Bytes| match field.len() {
                8 => (number_in(stored, 1) + WRITERS_KEPT_FOR < now).then(Bytes::new),
                16 => without_periods(stored, |row| {
                    row.periods.retain(|period| period.end + retention > now)
                }),
                _ => None,
            };
            self.rewrite(&book.table(partition), tidied).await?;
            let last_written = book.marks.iter().copied().fold(book.began, Micros::max);
            if !open.contains(&book.id()) && last_written + 2 * retention + WRITERS_KEPT_FOR < now {
                self.store
                    .tables
                    .write(
                        TABLE,
                        Vec::new(),
                        vec![(book.id().to_vec().into(), Bytes::new())],
                    )
                    .await?;
            }
        }
        Ok(())
    }

    /// Removes what clients had used up to the time that `erased_at` gives for one of their entries.
    pub async fn erase(
        &self,
        domain: &str,
        erased_at: impl Fn(ClientId) -> Option<Micros>,
    ) -> Result<(), Failure> {
        let books = Book::read_all(&self.store).await?;
        for book in books.iter().filter(|book| book.domain == domain) {
            for partition in 0..PARTITIONS {
                let mut clearing = Vec::new();
                let erased = |field: &Bytes, stored: &Bytes| {
                    let row = Row::decode(stored.clone()).filter(|_| field.len() == 16)?;
                    let time = RowName::in_header(&row.header)
                        .0
                        .ids()
                        .filter_map(&erased_at)
                        .max()?;
                    // The counter has the credit that was spent, which a client that comes back must not owe.
                    if let Some(counter) = book.counter_of(&row)
                        && row.periods.iter().all(|period| period.stamp <= time)
                    {
                        clearing.extend(counter.forget());
                    }
                    without_periods(stored, |row| {
                        row.periods.retain(|period| period.stamp > time);
                        row.credit_spent =
                            row.periods.iter().map(|period| period.from_credit).sum();
                    })
                };
                self.rewrite(&book.table(partition), erased).await?;
                self.store
                    .apply(&clearing, FailurePolicy::Error, None)
                    .await?;
            }
        }
        Ok(())
    }

    /// Gives each field of a table the new value that `change` has for it, if any.
    pub(super) async fn rewrite(
        &self,
        table: &str,
        mut change: impl FnMut(&Bytes, &Bytes) -> Option<Bytes>,
    ) -> Result<(), Failure> {
        let mut cursor = Some(Bytes::new());
        while let Some(from) = cursor.clone() {
            let page = self.store.tables.scan(table, from).await?;
            let changed = page.fields.into_iter().filter_map(|(field, old)| {
                let new = change(&field, &old)?;
                Some(((field.clone(), old), (field, new)))
            });
            let (expected, changes): (Vec<Field>, Vec<Field>) = changed.unzip();
            // If a batch has come in between, the page is read again.
            if changes.is_empty() || self.store.tables.write(table, expected, changes).await? {
                cursor = page.next;
            }
        }
        Ok(())
    }
}

/// The stored row after `remove`, if that changes it. A row without periods stays only for its credit.
fn without_periods(stored: &Bytes, remove: impl FnOnce(&mut Row)) -> Option<Bytes> {
    let mut row = Row::decode(stored.clone())?;
    remove(&mut row);
    let new = if row.periods.is_empty() && row.credit_spent == 0 {
        Bytes::new()
    } else {
        row.encode()
    };
    (new != stored).then_some(new)
}
