//! Raises a quota's counter to what has been billed, if the store has lost it or gone back in time.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::balancing::Balancing;
use super::pending::Sum;
use super::{Book, Ledgers, WRITE_INTERVAL};
use crate::algorithm::{Limit, MAX_COUNT};
use crate::policy::FailurePolicy;
use crate::store::billing::{Entry, Row, Total};
use crate::store::{Action, Check, CounterKey, Failure};
use crate::time::Micros;

const MAX_WAITING: usize = 50_000;
const CHECKS_PER_STEP: usize = 128;

/// The counters that seem to be behind.
#[derive(Default)]
pub struct Mending(Vec<Suspect>);

struct Suspect {
    book: Arc<Book>,
    entry: Entry,
    key: CounterKey,
    limit: Limit,
    total: Total,
    since: Instant,
}

impl Mending {
    /// A bill can be above its counter for a moment, so that alone is no sign of a loss.
    pub fn consider(
        &mut self,
        book: &Arc<Book>,
        entry: Entry,
        sum: &Sum,
        total: &Total,
        went_back_at: Micros,
    ) {
        let Some((key, counter)) = sum.account.counter.zip(sum.counter) else {
            return;
        };
        let may_have_lost = sum.found_empty || total.earlier_stamp < went_back_at;
        let is_behind = total.period.billed_since_reset() > counter.count
            || total.credit_spent > counter.credit_spent as i64;
        if may_have_lost && is_behind && self.0.len() < MAX_WAITING {
            self.0.push(Suspect {
                book: book.clone(),
                entry,
                key,
                limit: sum.account.limit.clone(),
                total: total.clone(),
                since: Instant::now(),
            });
        }
    }

    /// Another replica may hold a reset or a settle that lowers the bill. So a row is read again after every
    /// replica has written and has sent its sums under `sync`, and the lower figures count.
    pub async fn run(&mut self, ledgers: &Ledgers, balancing: &mut Balancing) {
        let is_due = |suspect: &Suspect| {
            !ledgers.store.is_shared()
                || suspect.since.elapsed()
                    > WRITE_INTERVAL * 5 / 4
                        + Duration::from_micros(2 * suspect.limit.sync.unwrap_or(0))
        };
        let due = self.0.iter().take_while(|suspect| is_due(suspect)).count();
        self.0[..due]
            .sort_by_key(|suspect| (suspect.book.id(), Book::partition_of(&suspect.entry.id)));
        let is_together = |one: &Suspect, other: &Suspect| {
            Arc::ptr_eq(&one.book, &other.book)
                && Book::partition_of(&one.entry.id) == Book::partition_of(&other.entry.id)
        };
        let steps = self.0[..due]
            .chunk_by(is_together)
            .flat_map(|together| together.chunks(CHECKS_PER_STEP));
        let steps: Vec<_> = steps.map(|step| mend(ledgers, step)).collect();
        if futures_util::future::try_join_all(steps).await.is_ok() {
            for Suspect {
                book,
                entry,
                key,
                limit,
                total,
                ..
            } in self.0.drain(..due)
            {
                balancing.watch(key, &book, entry.id, &limit, &total, ledgers.store.now());
            }
        }
    }
}

/// The suspects are all in one partition.
async fn mend(ledgers: &Ledgers, suspects: &[Suspect]) -> Result<(), Failure> {
    let table = suspects[0]
        .book
        .table(Book::partition_of(&suspects[0].entry.id));
    let fields = suspects
        .iter()
        .map(|suspect| Bytes::copy_from_slice(&suspect.entry.id))
        .collect();
    let rows = ledgers.store.tables.get(&table, fields).await?;
    let now = ledgers.store.now();
    let check = |(suspect, row): (&Suspect, Bytes)| {
        let (first, mut lower) = (&suspect.total, Row::decode(row)?.total(&suspect.entry)?);
        if first.period.reset_at == lower.period.reset_at {
            lower.period.counted = lower.period.counted.min(first.period.counted);
        }
        lower.credit_spent = lower.credit_spent.min(first.credit_spent);
        Some(raise(suspect.key, &suspect.limit, &lower, now))
    };
    let checks: Vec<_> = suspects.iter().zip(rows).filter_map(check).collect();
    let readings = ledgers
        .store
        .apply(&checks, FailurePolicy::Error, None)
        .await?;
    ledgers.metrics.counters_mended.inc_by(
        readings
            .iter()
            .filter(|reading| reading.after > reading.before)
            .count() as u64,
    );
    Ok(())
}

/// The check that raises a counter to a period's total. Once the period is over, only its credit still counts.
pub fn raise(key: CounterKey, limit: &Limit, total: &Total, now: Micros) -> Check {
    let period = &total.period;
    let (count, from_credit) = if now < period.end {
        (
            period.billed_since_reset().min(MAX_COUNT),
            period.from_credit.max(0) as u64,
        )
    } else {
        (0, 0)
    };
    let action = Action::Raise {
        from_credit,
        credit_spent: total.credit_spent.max(0) as u64,
    };
    // A window that has to be opened again ends when its period does.
    let limit = Limit {
        pinned_end: Some(period.end),
        ..limit.clone()
    };
    Check::of_quota(key, limit, action, count)
}
