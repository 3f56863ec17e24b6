//! The ledgers: the account of what was allowed, apart from the counters.
//!
//! A call only adds to a sum in memory (`pending`). A few times a second the `writer` sends the sums, in numbered
//! batches, to a ledger's partitions (`partition`). It sends again what the store turns out to have lost, raises the
//! counters that have fallen behind (`mending`), and tells the `fleet` how far it has come. From what all replicas have
//! said there, a listing (`reading`) knows what may be missing.

mod account;
mod balancing;
mod fleet;
mod late;
mod mending;
mod migration;
mod partition;
mod pending;
mod periods;
mod reading;
mod registry;
mod restoring;
mod thresholds;
mod upkeep;
mod watch;
mod writer;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{MissedTickBehavior, interval, timeout};

pub use self::account::{Account, RowName};
pub use self::fleet::{Coverage, Gap, GapCause};
pub use self::pending::Usage;
use self::pending::{Note, Pending};
pub use self::periods::{period_before, usual_period};
pub use self::reading::Cursor;
pub use self::registry::{Book, LedgerId, PARTITIONS};
use self::writer::Writer;
use crate::events::Events;
use crate::memory_limit::MemoryLimit;
use crate::rules::RuleSet;
use crate::store::{Failure, Store};
use crate::telemetry::{Metrics, Throttle};
use crate::time::Micros;

/// How often a replica writes its sums.
pub const WRITE_INTERVAL: Duration = Duration::from_millis(400);

pub struct Ledgers {
    store: Store,
    events: Arc<Events>,
    metrics: Arc<Metrics>,
    pending: Pending,
    /// The ledgers of rules that have come into force since the last write.
    declared: Mutex<Vec<Book>>,
    /// The gaps that this replica has found since its last write.
    gaps: Mutex<Vec<(Option<LedgerId>, Gap)>>,
    /// Whoever holds this is writing.
    writer: tokio::sync::Mutex<Writer>,
    /// When the store was last found to have lost writes, or to be back after an outage.
    went_back_at: AtomicU64,
    warnings: Throttle,
}

impl Ledgers {
    pub fn new(
        store: Store,
        events: Arc<Events>,
        metrics: Arc<Metrics>,
        memory: MemoryLimit,
    ) -> Arc<Self> {
        // Every series exists from the start, so that an alert on its rate sees the first gap.
        for cause in GapCause::ALL {
            metrics.ledger_gaps.with_label_values(&[cause.name()]);
        }
        Arc::new(Self {
            writer: Writer::new(store.now(), memory.kept_batch_bytes()).into(),
            pending: Pending::new(memory.pending_usage_bytes()),
            store,
            events,
            metrics,
            declared: Mutex::default(),
            gaps: Mutex::default(),
            went_back_at: AtomicU64::new(0),
            warnings: Throttle::new(Duration::from_secs(10)),
        })
    }

    /// Writes at every interval, until nobody else has the ledgers.
    pub fn keep_writing(self: &Arc<Self>) {
        let ledgers = Arc::downgrade(self);
        self.store.tasks.keep_running(async move {
            let failures = Throttle::new(Duration::from_secs(60));
            let mut ticks = interval(WRITE_INTERVAL);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            while let (_, Some(ledgers)) = (ticks.tick().await, ledgers.upgrade()) {
                if let Err(failure) = ledgers.write().await && failures.admit().is_some() {
                    tracing::warn!(cause = %failure, "cannot write usage or events, so they are held in memory");
                }
            }
        });
        self.keep_tidy();
    }

    /// Takes in the ledgers of new rules. One that is no longer among them can still be settled and listed.
    pub fn declare(&self, rules: &RuleSet) {
        let books = Book::all_in(rules, self.store.now());
        for (book, percent) in books
            .iter()
            .flat_map(|book| book.log_at.iter().map(move |percent| (book, percent)))
        {
            self.metrics.ledger_thresholds.with_label_values(&[
                &book.domain,
                &book.name,
                &percent.to_string(),
            ]);
        }
        self.declared.lock().extend(books);
    }

    pub fn bill(&self, account: &Arc<Account>, usage: Usage) {
        self.note(account, usage, Note::Usage);
    }

    /// Notes that a quota refused a call, which counts as all of it being used.
    pub fn note_refusal(&self, account: &Arc<Account>, usage: Usage) {
        if account.has_thresholds {
            self.note(account, usage, Note::Refusal);
        }
    }

    pub fn note_reset(&self, account: &Arc<Account>, usage: Usage) {
        self.note(account, usage, Note::Reset);
    }

    /// Notes that the client's size or plan has changed.
    pub fn note_terms(&self, account: &Arc<Account>, now: Micros) {
        self.note(account, Usage::of(0, now), Note::Terms);
    }

    /// Notes a time in which one ledger, or all, missed calls.
    pub fn note_gap(&self, ledger: Option<LedgerId>, gap: Gap) {
        let mut gaps = self.gaps.lock();
        match gaps
            .iter_mut()
            .find(|(other, known)| *other == ledger && known.cause == gap.cause)
        {
            Some((_, known)) => {
                (known.from, known.to) = (known.from.min(gap.from), known.to.max(gap.to))
            }
            None => {
                gaps.push((ledger, gap));
                self.count_gap(gap.cause);
            }
        }
    }

    fn count_gap(&self, cause: GapCause) {
        self.metrics
            .ledger_gaps
            .with_label_values(&[cause.name()])
            .inc();
    }

    /// Notes that a request which may have carried usage was turned away unread, for want of memory.
    pub fn note_turned_away(&self) {
        let now = self.store.now();
        self.note_gap(
            None,
            Gap {
                from: now,
                to: now,
                cause: GapCause::Overflow,
            },
        );
    }

    fn note(&self, account: &Arc<Account>, usage: Usage, note: Note) {
        if !self.pending.add(account, usage, note) && usage.hits != 0 {
            self.note_overflow(account.ledger, usage.at, usage.at);
        }
    }

    fn note_overflow(&self, ledger: LedgerId, from: Micros, to: Micros) {
        self.note_gap(
            Some(ledger),
            Gap {
                from,
                to,
                cause: GapCause::Overflow,
            },
        );
        if let Some(more) = self.warnings.admit() {
            tracing::error!(
                more,
                "a ledger has no room for more usage, so calls go unbilled"
            );
        }
    }

    /// Writes all that this replica holds.
    pub async fn write(self: &Arc<Self>) -> Result<(), Failure> {
        let written = self.writer.lock().await.write(self).await;
        self.metrics
            .ledger_pending_bytes
            .set(self.pending.bytes() as i64);
        written.and(self.events.write().await)
    }

    /// Writes what is left, and tells the fleet that nothing more will come. If that fails, it logs what is lost.
    pub async fn sign_off(self: &Arc<Self>, time_limit: Duration) {
        let signed_off = async {
            // The usage is written again below, and events that are lost leave no gap in it.
            let _ = self.write().await;
            self.writer.lock().await.sign_off(self).await
        };
        if let Err(failure) = timeout(time_limit, signed_off)
            .await
            .unwrap_or_else(|_| Err(Failure::late()))
        {
            let hits = self.writer.lock().await.unwritten_hits(self);
            tracing::error!(cause = %failure, hits, "stopped with usage that the store does not have. The ledger will show a `replica_lost` gap");
        }
    }

    pub fn went_back_at(&self) -> Micros {
        self.went_back_at.load(Relaxed)
    }
}
