//! Puts a backup's ledgers in the place of those that the store has, and sets their quotas' counters to match.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use prost::Message;

use super::fleet::{Fleet, RESTORED, Report};
use super::mending::raise;
use super::registry::TABLE;

use super::writer::REPORT_INTERVAL;
use super::{Book, Gap, GapCause, Ledgers, PARTITIONS, WRITE_INTERVAL};
use crate::policy::FailurePolicy;
use crate::store::billing::{Batch, Row, RowId, Total};
use crate::store::{Check, Failure, Field};
use crate::time::Micros;

impl Ledgers {
    /// Tells the replicas to send nothing again that they wrote before now, and returns that time.
    pub async fn start_generation(self: &Arc<Self>) -> Result<Micros, Failure> {
        self.catch_up().await?;
        let at = self.store.now();
        Fleet::default()
            .write(
                &self.store,
                vec![(RESTORED.into(), Some(Report::Restored { at }))],
            )
            .await?;
        Ok(at)
    }

    /// Tells the replicas that the restore's rows are all written, and gives them time to read that.
    pub async fn finish_generation(self: &Arc<Self>) -> Result<(), Failure> {
        self.start_generation().await?;
        if self.store.is_shared() {
            tokio::time::sleep(Duration::from_micros(REPORT_INTERVAL) + 2 * WRITE_INTERVAL).await;
        }
        Ok(())
    }

    /// Empties a ledger, and gives it the past of one that was backed up at `time`. What came after that is a gap.
    pub async fn restore_book(
        &self,
        mut book: Book,
        gaps: &[Gap],
        time: Micros,
    ) -> Result<(), Failure> {
        if let Some(known) = Book::read(&self.store, book.id()).await? {
            book = Book {
                began: book.began.min(known.began),
                ..known
            };
        }
        let now = self.store.now();
        for partition in 0..PARTITIONS {
            let (table, mut clearing) = (book.table(partition), Vec::new());
            // The replicas' batch numbers stay, so that none takes its batches for lost.
            self.rewrite(&table, |field, stored| {
                let row =
                    Row::decode(stored.clone()).filter(|_| field.len() == size_of::<RowId>())?;
                clearing.extend(book.counter_of(&row).iter().flat_map(Check::forget));
                Some(Bytes::new())
            })
            .await?;
            self.store
                .apply(&clearing, FailurePolicy::Error, None)
                .await?;
            let mark = Batch {
                writer: fastrand::u64(..).to_le_bytes(),
                number: 1,
                time: now,
                entries: Bytes::new(),
            };
            self.store.tables.bill(&table, mark).await?;
        }
        (book.marks, book.carried_over_at) = (vec![now; PARTITIONS], 0);
        self.store
            .tables
            .write(
                TABLE,
                Vec::new(),
                vec![(book.id().to_vec().into(), book.encode_to_vec().into())],
            )
            .await?;

        let (mut fleet, ledger) = (Fleet::read(&self.store).await?, book.storage_id());
        let is_its_own = |report| matches!(report, Report::Gap { ledger: Some(of), .. } | Report::Loss { ledger: of, .. } if of == ledger);
        let mut changes: Vec<_> = fleet
            .reports()
            .filter(|(_, report)| is_its_own(*report))
            .map(|(name, _)| (name.clone(), None))
            .collect();
        let since_backup = Gap {
            from: time,
            to: now,
            cause: GapCause::StoreLost,
        };
        changes.extend(gaps.iter().chain([&since_backup]).map(|&gap| {
            (
                Report::new_name(),
                Some(Report::Gap {
                    ledger: Some(ledger),
                    gap,
                }),
            )
        }));
        fleet.write(&self.store, changes).await
    }

    pub async fn restore_rows(&self, book: &Book, rows: Vec<(RowId, Row)>) -> Result<(), Failure> {
        let (now, mut partitions, mut checks) = (
            self.store.now(),
            BTreeMap::<usize, Vec<Field>>::new(),
            Vec::new(),
        );
        for (id, row) in rows {
            partitions
                .entry(Book::partition_of(&id))
                .or_default()
                .push((id.to_vec().into(), row.encode()));
            if let Some(counter) = book.counter_of(&row) {
                let total = Total {
                    credit_spent: row.credit_spent,
                    earlier_stamp: 0,
                    period: row.periods.first().cloned().unwrap_or_default(),
                };
                let raise = raise(counter.key, &counter.limit, &total, now);
                checks.extend(raise.forget().into_iter().chain([raise]));
            }
        }
        for (partition, fields) in partitions {
            self.store
                .tables
                .write(&book.table(partition), Vec::new(), fields)
                .await?;
        }
        self.store
            .apply(&checks, FailurePolicy::Error, None)
            .await
            .map(drop)
    }
}
