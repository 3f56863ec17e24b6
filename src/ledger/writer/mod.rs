//! One turn of writing: the sums go to their partitions, and then the replica reports how far it has come.

mod reporting;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::{FutureExt, StreamExt, stream};
use tokio::time::Instant;

use super::balancing::Balancing;
use super::fleet::{Fleet, LONG_SILENCE, Report, SILENCE};
use super::late::LateHits;
use super::mending::Mending;
use super::partition::{KEPT_FOR, Partition, Progress};
use super::pending::Sum;
use super::registry::{self, NOT_YET};
use super::watch::GapWatch;
use super::{Account, Book, Gap, GapCause, LedgerId, Ledgers, PARTITIONS, thresholds};
use crate::store::billing::{Entry, NO_NUMBER, Placement};
use crate::store::{Cause, Failure};
use crate::time::{Micros, SECOND};

pub const REPORT_INTERVAL: Micros = SECOND;
/// How often a partition that gets no usage is asked whether it still has this replica's batches.
const CHECK_INTERVAL: Micros = 3 * SECOND / 2;
const MAX_CHECKS_A_TURN: usize = 256;
/// How often the marks of busy ledgers are written.
pub const MARK_INTERVAL: Micros = 5 * SECOND;
const BOOKS_PER_STEP: usize = 200;

pub struct Writer {
    /// This replica's name in the fleet.
    pub name: Bytes,
    started: Micros,
    ledgers: BTreeMap<LedgerId, OpenLedger>,
    fleet: Fleet,
    watch: GapWatch,
    /// Reports that the store has yet to be told.
    reports: Vec<(Bytes, Option<Report>)>,
    /// The store has all of this replica's usage up to this time.
    through: Micros,
    last_report: Option<Instant>,
    marked_at: Micros,
    has_failed: bool,
    mending: Mending,
    balancing: Balancing,
    late: Vec<LateHits>,
    max_kept_bytes: usize,
}

struct OpenLedger {
    book: Arc<Book>,
    /// The book has been compared with the store's copy. Nothing is written before that.
    is_registered: bool,
    has_news: bool,
    is_being_carried_over: bool,
    partitions: BTreeMap<usize, (Partition, Progress)>,
    /// The last turn left usage unwritten.
    is_stuck: bool,
}

impl OpenLedger {
    fn new(book: Book) -> Self {
        Self {
            book: Arc::new(book),
            is_registered: false,
            has_news: true,
            is_being_carried_over: false,
            partitions: BTreeMap::new(),
            is_stuck: false,
        }
    }

    fn push(&mut self, entry: Entry, sum: Option<Box<Sum>>) {
        let place = self.partitions.entry(Book::partition_of(&entry.id));
        place
            .or_insert_with(|| (Partition::new(), Progress::default()))
            .0
            .push((entry, sum));
    }
}

impl Writer {
    pub fn new(now: Micros, max_kept_bytes: usize) -> Self {
        Self {
            name: Report::new_name(),
            started: now,
            ledgers: BTreeMap::new(),
            fleet: Fleet::default(),
            watch: GapWatch::default(),
            reports: Vec::new(),
            through: 0,
            last_report: None,
            marked_at: 0,
            has_failed: false,
            mending: Mending::default(),
            balancing: Balancing::default(),
            late: Vec::new(),
            max_kept_bytes,
        }
    }

    pub async fn write(&mut self, ledgers: &Arc<Ledgers>) -> Result<(), Failure> {
        let written = self.take_turn(ledgers).await;
        // The counters missed what the failure policy allowed meanwhile.
        if std::mem::replace(&mut self.has_failed, written.is_err()) && written.is_ok() {
            self.note_went_back(ledgers);
        }
        written
    }

    async fn take_turn(&mut self, ledgers: &Arc<Ledgers>) -> Result<(), Failure> {
        let now = ledgers.store.now();
        self.open_ledgers(ledgers).await?;
        if self.ledgers.is_empty() {
            return Ok(());
        }
        // A replica registers before it writes, so that it is missed if it is lost.
        if self.last_report.is_none() {
            self.report(ledgers, self.started, false).await?;
        }
        self.exchange_books(ledgers, now).await?;
        let is_held = self
            .ledgers
            .values()
            .any(|ledger| ledger.is_stuck || !ledger.is_registered);
        self.take_sums(ledgers, now);
        let mut written = self.write_partitions(ledgers, now).await;
        // This is done before the replica reports, so that a row is not final without it.
        if !self.late.is_empty() {
            let divisions: Vec<_> = self.late.iter().map(|late| late.divide(ledgers)).collect();
            let entries = join_all(divisions).await;
            for (late, entry) in std::mem::take(&mut self.late).iter().zip(entries) {
                self.push(late.ledger, entry);
            }
            written = written.and(self.write_partitions(ledgers, now).await);
        }
        self.mending.run(ledgers, &mut self.balancing).await;
        written?;
        self.balancing
            .run(ledgers, self.fleet.through(self.through, SILENCE))
            .await;
        if is_held {
            // Sums were left where they were, and are taken on the next turn.
            return if self.ledgers.values().all(|ledger| ledger.is_registered) {
                Box::pin(self.take_turn(ledgers)).await
            } else {
                Ok(())
            };
        }
        if now >= self.through + REPORT_INTERVAL
            || !self.reports.is_empty()
            || !ledgers.gaps.lock().is_empty()
        {
            self.report(ledgers, now, false).await?;
        }
        Ok(())
    }

    pub async fn sign_off(&mut self, ledgers: &Arc<Ledgers>) -> Result<(), Failure> {
        if self.ledgers.is_empty() {
            return Ok(());
        }
        // A ledger that was not registered until now has yet to be written.
        self.take_turn(ledgers).await?;
        self.marked_at = 0;
        self.exchange_books(ledgers, ledgers.store.now()).await?;
        if self.ledgers.values().any(|ledger| !ledger.is_registered) || ledgers.pending.bytes() > 0
        {
            return Err(Cause::Rejected.because("a ledger could not be registered"));
        }
        self.report(ledgers, ledgers.store.now(), true).await
    }

    /// The ledgers that this replica writes.
    pub fn open_ids(&self) -> BTreeSet<LedgerId> {
        self.ledgers.keys().copied().collect()
    }

    /// The hits that this replica has allowed and the store has not confirmed.
    pub fn unwritten_hits(&self, ledgers: &Ledgers) -> i64 {
        let partitions = self
            .ledgers
            .values()
            .flat_map(|ledger| ledger.partitions.values());
        let taken: i64 = partitions
            .flat_map(|(partition, _)| partition.unwritten())
            .map(|(entry, _)| entry.period.used)
            .sum();
        taken + ledgers.pending.hits()
    }

    /// Takes in the ledgers of new rules, and finds those that only a reservation has named.
    async fn open_ledgers(&mut self, ledgers: &Ledgers) -> Result<(), Failure> {
        for mut book in std::mem::take(&mut *ledgers.declared.lock()) {
            match self.ledgers.get_mut(&book.id()) {
                Some(known) => {
                    book.learn(&known.book);
                    known.is_registered &= *known.book == book;
                    known.book = Arc::new(book);
                }
                None => drop(self.ledgers.insert(book.id(), OpenLedger::new(book))),
            }
        }
        let unknown: BTreeSet<_> = ledgers
            .pending
            .ledgers()
            .into_iter()
            .filter(|id| !self.ledgers.contains_key(id))
            .collect();
        for id in unknown {
            match Book::read(&ledgers.store, id).await? {
                Some(book) => drop(self.ledgers.insert(id, OpenLedger::new(book))),
                None if ledgers.declared.lock().iter().any(|book| book.id() == id) => {}
                None => {
                    for sum in ledgers.pending.take(|of| of == id) {
                        ledgers.pending.release(&sum);
                        tracing::warn!(
                            hits = sum.period.used,
                            "did not bill usage of a ledger that no longer exists"
                        );
                    }
                }
            }
        }
        Ok(())
    }

    async fn exchange_books(&mut self, ledgers: &Arc<Ledgers>, now: Micros) -> Result<(), Failure> {
        let are_marks_due = now >= self.marked_at + MARK_INTERVAL;
        let is_due = |ledger: &OpenLedger| {
            !ledger.is_registered
                || ledger.book.carried_over_at == NOT_YET
                || (ledger.has_news && are_marks_due)
        };
        let mut due: Vec<_> = self
            .ledgers
            .values_mut()
            .filter(|ledger| is_due(ledger))
            .collect();
        for step in due.chunks_mut(BOOKS_PER_STEP) {
            let mut books: Vec<_> = step.iter_mut().map(|ledger| &mut ledger.book).collect();
            // Replicas that start together all register, and the second try finds what the first one wrote.
            if registry::exchange(&ledgers.store, &mut books).await?
                || registry::exchange(&ledgers.store, &mut books).await?
            {
                for ledger in step {
                    (ledger.is_registered, ledger.has_news) = (true, false);
                    if ledger.book.carried_over_at == NOT_YET
                        && !std::mem::replace(&mut ledger.is_being_carried_over, true)
                    {
                        ledgers.start_carrying_over(ledger.book.clone());
                    }
                }
            }
        }
        if are_marks_due {
            self.marked_at = now;
        }
        Ok(())
    }

    /// Moves sums to their partitions. Those of a ledger that cannot be written stay, where later calls add to them.
    fn take_sums(&mut self, ledgers: &Ledgers, now: Micros) {
        let was_given_up = self
            .last_report
            .is_some_and(|last| last.elapsed().as_micros() as Micros > LONG_SILENCE);
        let mut sums = ledgers.pending.take(|id| {
            self.ledgers
                .get(&id)
                .is_some_and(|ledger| ledger.is_registered && !ledger.is_stuck)
        });
        // A period gets its start from its first entry.
        sums.sort_by_cached_key(|sum| sum.first_at);
        for sum in sums {
            let Some(ledger) = self.ledgers.get_mut(&sum.account.ledger) else {
                continue;
            };
            let book = &ledger.book;
            if was_given_up && sum.period.end + book.reservation_timeout < now {
                tracing::warn!(
                    domain = book.domain,
                    limit = book.name,
                    hits = sum.period.used,
                    "did not bill usage of a period that is final"
                );
                ledgers.note_gap(
                    Some(book.id()),
                    Gap {
                        from: sum.first_at,
                        to: sum.period.stamp,
                        cause: GapCause::ReplicaLost,
                    },
                );
                ledgers.pending.release(&sum);
                continue;
            }
            // A key may have become secret since the call.
            let header = if book.secret_keys.is_empty() {
                sum.account.header()
            } else {
                Account {
                    name: sum.account.name.masked(|key| book.is_secret_key(key)),
                    ..Account::clone(&sum.account)
                }
                .header()
            };
            let mut entry = sum.entry(book.keep as u8, header);
            if sum.first_at > book.carried_over_at.saturating_add(MARK_INTERVAL) {
                entry.period.first_count = NO_NUMBER;
            }
            ledger.push(entry, Some(sum));
        }
    }

    /// Adds an entry that sums no calls of this replica's.
    pub fn push(&mut self, ledger: LedgerId, entry: Entry) {
        if let Some(ledger) = self.ledgers.get_mut(&ledger) {
            ledger.push(entry, None);
        }
    }

    /// Adds a gap under a name that follows from it, so that several replicas can add the same one.
    pub fn add_gap(&mut self, ledger: LedgerId, gap: Gap) {
        let name = [&ledger[..], &gap.from.to_be_bytes(), &gap.to.to_be_bytes()].concat();
        self.reports.push((
            name.into(),
            Some(Report::Gap {
                ledger: Some(ledger),
                gap,
            }),
        ));
    }

    /// Changes a ledger's book, which the next turn writes.
    pub fn change_book(&mut self, ledger: LedgerId, change: impl FnOnce(&mut Book)) {
        if let Some(ledger) = self.ledgers.get_mut(&ledger) {
            change(Arc::make_mut(&mut ledger.book));
            ledger.is_registered = false;
        }
    }

    async fn write_partitions(&mut self, ledgers: &Ledgers, now: Micros) -> Result<(), Failure> {
        let (mut busy, mut quiet) = (Vec::new(), Vec::new());
        for ledger in self
            .ledgers
            .values_mut()
            .filter(|ledger| ledger.is_registered)
        {
            for (&number, (partition, progress)) in &mut ledger.partitions {
                progress.mark = ledger.book.marks[number];
                let is_due = now >= partition.checked_at + CHECK_INTERVAL || self.has_failed;
                let list = if partition.has_work() {
                    &mut busy
                } else if is_due {
                    &mut quiet
                } else {
                    continue;
                };
                list.push((ledger.book.table(number), partition, progress));
            }
        }
        quiet.sort_by_key(|(_, partition, _)| partition.checked_at);
        busy.extend(quiet.into_iter().take(MAX_CHECKS_A_TURN));
        let tables = &*ledgers.store.tables;
        let mut writes = Vec::new();
        for (table, partition, progress) in busy {
            writes
                .push(async move { partition.write(tables, &table, now, progress).await }.boxed());
        }
        let results: Vec<_> = stream::iter(writes)
            .buffer_unordered(PARTITIONS)
            .collect()
            .await;
        self.take_in_progress(ledgers, now);
        self.forget_old_batches(now);
        results.into_iter().collect()
    }

    fn take_in_progress(&mut self, ledgers: &Ledgers, now: Micros) {
        let mut has_lost = false;
        for ledger in self.ledgers.values_mut() {
            let (mut added, mut loss) = (Vec::new(), None::<(Micros, Micros)>);
            ledger.is_stuck = false;
            for (&number, (partition, progress)) in &mut ledger.partitions {
                let progress = std::mem::take(progress);
                ledger.is_stuck |= partition.has_work();
                if let Some(since) = progress.lost_since {
                    let (from, to) = (
                        since.max(ledger.book.began).saturating_sub(SECOND),
                        now.min(progress.mark + 2 * MARK_INTERVAL),
                    );
                    loss =
                        Some(loss.map_or((from, to), |known| (known.0.min(from), known.1.max(to))));
                    if let Some(to) = progress.lost_for_good_until {
                        ledgers.note_gap(
                            Some(ledger.book.id()),
                            Gap {
                                from: from.min(to),
                                to,
                                cause: GapCause::StoreLost,
                            },
                        );
                    }
                }
                if progress.mark > ledger.book.marks[number] {
                    (
                        Arc::make_mut(&mut ledger.book).marks[number],
                        ledger.has_news,
                    ) = (progress.mark, true);
                }
                added.extend(progress.added);
            }
            let book = ledger.book.clone();
            if let Some((from, to)) = loss {
                tracing::warn!(
                    domain = book.domain,
                    limit = book.name,
                    "the store has lost usage. This replica has sent what it kept again"
                );
                self.reports.push((
                    Report::new_name(),
                    Some(Report::Loss {
                        ledger: book.storage_id(),
                        from,
                        to,
                        found_at: now,
                    }),
                ));
                has_lost = true;
            }
            for ((entry, sum), total) in added {
                let Some(sum) = sum else { continue };
                ledgers.pending.release(&sum);
                let Some(total) = total else {
                    if entry.placement != Placement::OnlyTerms && sum.period.used != 0 {
                        ledgers.note_overflow(book.id(), sum.first_at, sum.period.stamp);
                    }
                    continue;
                };
                if let Some(announcement) =
                    thresholds::announce(&ledgers.events, &book, &entry, &sum, &total)
                {
                    ledger.push(announcement, None);
                }
                self.late.extend(LateHits::of(&entry, &sum, &total));
                if let Some(key) = sum.account.counter
                    && sum.is_in_doubt
                {
                    self.balancing
                        .watch(key, &book, entry.id, &sum.account.limit, &total, now);
                }
                let went_back_at = if has_lost || self.has_failed {
                    now
                } else {
                    ledgers.went_back_at()
                };
                self.mending
                    .consider(&book, entry, &sum, &total, went_back_at);
            }
        }
        if has_lost {
            self.note_went_back(ledgers);
        }
    }

    /// Drops the batches that are too old, and then the oldest until the rest fit in memory.
    fn forget_old_batches(&mut self, now: Micros) {
        let mut before = now.saturating_sub(KEPT_FOR);
        loop {
            let (mut bytes, mut oldest) = (0, now);
            for ledger in self.ledgers.values_mut() {
                ledger.partitions.retain(|_, (partition, _)| {
                    partition.forget_before(before);
                    bytes += partition.kept_bytes();
                    oldest = oldest.min(partition.oldest_kept().unwrap_or(now));
                    !partition.is_idle()
                });
            }
            if bytes <= self.max_kept_bytes || before > now {
                return;
            }
            before = oldest + (now - oldest) / 8 + 1;
        }
    }
}
