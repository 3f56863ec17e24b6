//! Tells the fleet how far this replica has written, and takes in what the others have said.

use std::sync::atomic::Ordering::Relaxed;

use tokio::time::Instant;

use super::Writer;
use crate::ledger::fleet::{Fleet, RESTORED, Report};
use crate::ledger::{GapCause, Ledgers};
use crate::store::Failure;
use crate::time::Micros;

const WENT_BACK: &[u8] = b"went back";

impl Writer {
    pub(super) fn note_went_back(&mut self, ledgers: &Ledgers) {
        let at = ledgers.store.now();
        ledgers.went_back_at.fetch_max(at, Relaxed);
        self.reports.retain(|(name, _)| name != WENT_BACK);
        self.reports
            .push((WENT_BACK.into(), Some(Report::WentBack { at })));
    }

    /// Reads what the fleet has said, and says that the store has this replica's usage up to `through`.
    pub(super) async fn report(
        &mut self,
        ledgers: &Ledgers,
        through: Micros,
        has_signed_off: bool,
    ) -> Result<(), Failure> {
        let mut stored = Fleet::read(&ledgers.store).await?;
        let restored_at = stored.time_of(RESTORED);
        let has_lost_reports = stored.time_of(&self.name) < self.through;
        if restored_at > self.fleet.time_of(RESTORED) {
            for ledger in self.ledgers.values_mut() {
                for (partition, _) in ledger.partitions.values_mut() {
                    partition.forget_before(restored_at);
                }
                // The books now mark partitions that only the restore has written, whose loss must be noticed too.
                ledger.is_registered = false;
            }
        } else if has_lost_reports {
            self.reports.splice(..0, self.fleet.missing_from(&stored));
            self.ledgers
                .values_mut()
                .for_each(|ledger| ledger.is_registered = false);
            self.note_went_back(ledgers);
        }
        ledgers
            .went_back_at
            .fetch_max(stored.time_of(WENT_BACK), Relaxed);
        for (ledger, gap) in std::mem::take(&mut *ledgers.gaps.lock()) {
            let ledger = ledger.map(|id| {
                self.ledgers
                    .get(&id)
                    .map_or(id, |ledger| ledger.book.storage_id())
            });
            self.reports.push(stored.with_gap(ledger, gap));
        }
        let mut changes = self.reports.clone();
        changes.extend(stored.withdraw_silence(&self.name));
        changes.extend(stored.tidying(through));
        if !ledgers.store.is_shared() {
            let killed = stored.end_earlier_runs(&self.name, self.started);
            // The saved counters of a run that was killed can be behind its ledgers.
            if !killed.is_empty() {
                ledgers.count_gap(GapCause::ReplicaLost);
                self.note_went_back(ledgers);
                changes.extend(self.reports.last().cloned());
            }
            changes.extend(killed);
        }
        changes.push((
            self.name.clone(),
            Some(Report::Replica {
                started: self.started,
                through,
                has_signed_off,
            }),
        ));
        stored.write(&ledgers.store, changes).await?;
        self.reports.clear();
        for cause in self.watch.look(&stored, through) {
            ledgers.count_gap(cause);
        }
        (self.fleet, self.through, self.last_report) = (stored, through, Some(Instant::now()));
        Ok(())
    }
}
