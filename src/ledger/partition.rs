//! One replica's writes to one partition of a ledger: numbered batches, which the store adds once each.

use std::collections::VecDeque;

use bytes::{Bytes, BytesMut};

use super::pending::Sum;
use crate::store::billing::{Batch, Entry, Receipt, Total};
use crate::store::{Failure, Tables};
use crate::time::{Micros, SECOND};

/// A batch is kept for this long after it was written, in case the store loses it.
pub const KEPT_FOR: Micros = 600 * SECOND;
/// A batch holds the store for about a millisecond.
const MAX_ENTRIES: usize = 128;

/// An entry, and the calls that it sums. One that replicas make for each other has none.
pub type Item = (Entry, Option<Box<Sum>>);

pub struct Partition {
    /// The name under which the store knows this replica's numbers.
    writer: [u8; 8],
    /// The batches that the store has confirmed, the oldest first. The last has the number `confirmed`.
    kept: VecDeque<Kept>,
    confirmed: u64,
    /// When the last batch that is no longer kept was written.
    forgotten_until: Micros,
    /// The batch that has been sent and not confirmed. It must be sent again as it is.
    sent: Vec<Item>,
    waiting: VecDeque<Item>,
    /// When the store last showed that it had every confirmed batch.
    pub checked_at: Micros,
}

struct Kept {
    time: Micros,
    /// The time of the partition's batch before it, by any replica.
    follows: Micros,
    entries: Bytes,
}

/// What came of a turn of writing.
#[derive(Default)]
pub struct Progress {
    /// What has been added, each with its period as it now is.
    pub added: Vec<(Item, Option<Total>)>,
    /// The partition has lost what was written after this time.
    pub lost_since: Option<Micros>,
    /// This replica's writes up to this time are among those, and cannot be sent again.
    pub lost_for_good_until: Option<Micros>,
    /// The time of the partition's last batch, as far as is known.
    pub mark: Micros,
}

impl Partition {
    pub fn new() -> Self {
        Self {
            writer: new_writer(),
            kept: VecDeque::new(),
            confirmed: 0,
            forgotten_until: 0,
            sent: Vec::new(),
            waiting: VecDeque::new(),
            checked_at: 0,
        }
    }

    pub fn push(&mut self, item: Item) {
        self.waiting.push_back(item);
    }

    pub fn unwritten(&self) -> impl Iterator<Item = &Item> {
        self.sent.iter().chain(&self.waiting)
    }

    pub fn has_work(&self) -> bool {
        self.unwritten().next().is_some()
    }

    /// Whether it has nothing to write, and nothing that it could write again.
    pub fn is_idle(&self) -> bool {
        self.kept.is_empty() && !self.has_work()
    }

    pub fn kept_bytes(&self) -> usize {
        self.kept
            .iter()
            .map(|batch| size_of::<Kept>() + batch.entries.len())
            .sum()
    }

    pub fn oldest_kept(&self) -> Option<Micros> {
        self.kept.front().map(|batch| batch.time)
    }

    pub fn forget_before(&mut self, time: Micros) {
        while let Some(batch) = self.kept.pop_front_if(|batch| batch.time < time) {
            self.forgotten_until = batch.time;
        }
    }

    /// Writes all that is waiting, or with nothing to write only checks that the store still has what it confirmed.
    /// `progress` holds what was done even if this fails or is dropped.
    pub async fn write(
        &mut self,
        tables: &dyn Tables,
        table: &str,
        now: Micros,
        progress: &mut Progress,
    ) -> Result<(), Failure> {
        loop {
            if self.sent.is_empty() {
                self.sent
                    .extend(self.waiting.drain(..self.waiting.len().min(MAX_ENTRIES)));
            }
            let mut entries = BytesMut::new();
            for (entry, _) in &self.sent {
                entry.encode(&mut entries);
            }
            let entries = Bytes::copy_from_slice(&entries);
            let number = if self.sent.is_empty() {
                0
            } else {
                self.confirmed + 1
            };
            let receipt = tables
                .bill(
                    table,
                    Batch {
                        writer: self.writer,
                        number,
                        time: now,
                        entries: entries.clone(),
                    },
                )
                .await?;
            self.note_loss(&receipt, progress);
            if receipt.last_number < self.confirmed {
                self.send_again(tables, table, receipt.last_number, progress)
                    .await?;
                continue;
            }
            self.checked_at = now;
            if number > 0 {
                self.confirmed = number;
                self.kept.push_back(Kept {
                    time: now,
                    follows: receipt.written_at,
                    entries,
                });
                progress
                    .added
                    .extend(self.sent.drain(..).zip(receipt.totals));
                progress.mark = progress.mark.max(now);
            }
            if self.waiting.is_empty() {
                return Ok(());
            }
        }
    }

    fn note_loss(&self, receipt: &Receipt, progress: &mut Progress) {
        if progress.lost_since.is_none()
            && (receipt.written_at < progress.mark || receipt.last_number < self.confirmed)
        {
            // If the first batch that is missing is one of these, nothing was written in between.
            let first_missing = self
                .kept
                .iter()
                .find(|batch| batch.follows == receipt.written_at && batch.time > batch.follows);
            progress.lost_since =
                Some(first_missing.map_or(receipt.written_at, |batch| batch.time));
        }
    }

    /// Sends the batches after `last_number` again.
    async fn send_again(
        &mut self,
        tables: &dyn Tables,
        table: &str,
        mut last_number: u64,
        progress: &mut Progress,
    ) -> Result<(), Failure> {
        if self.confirmed - last_number > self.kept.len() as u64 {
            // The store will accept none of these numbers, so they start again under a new name.
            progress.lost_for_good_until = Some(self.forgotten_until);
            (self.writer, self.confirmed, last_number) = (new_writer(), self.kept.len() as u64, 0);
        }
        let missing = self.kept.len() - (self.confirmed - last_number) as usize;
        for (batch, number) in self.kept.range(missing..).zip(last_number + 1..) {
            tables
                .bill(
                    table,
                    Batch {
                        writer: self.writer,
                        number,
                        time: batch.time,
                        entries: batch.entries.clone(),
                    },
                )
                .await?;
        }
        Ok(())
    }
}

fn new_writer() -> [u8; 8] {
    fastrand::u64(..).to_le_bytes()
}
