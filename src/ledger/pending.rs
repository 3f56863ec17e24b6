//! The usage that this replica has yet to write, summed by client and period.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use dashmap::DashMap;

use super::{Account, LedgerId};
use crate::algorithm::{Alignment, FixedWindow, Limit};
use crate::store::Reading;
use crate::store::billing::{Entry, MAX_SUM, NO_NUMBER, Period, Placement};
use crate::time::Micros;

/// What a sum takes in memory, with its account and its place in a table, apart from its name.
const BYTES_PER_SUM: usize = 480;

/// What one call adds to a bill. The numbers are negative if it gives hits back.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub hits: i64,
    pub from_credit: i64,
    pub overage: i64,
    /// The time of the call. For a settle, it is that of its reserve.
    pub at: Micros,
    /// The end of its period, if a counter gave that.
    pub end: Option<Micros>,
    /// The quota's counter before the call, if the store answered.
    pub counter: Option<FixedWindow>,
    /// It is a settle that came after its period, so only the row can say how much of it is credit or overage.
    pub is_late: bool,
}

impl Usage {
    /// Hits that no counter has seen.
    pub fn of(hits: i64, at: Micros) -> Self {
        Self {
            hits,
            at,
            ..Self::default()
        }
    }

    /// Hits of which the quota's counter gave this reading. Those that it did not charge spend no credit.
    pub fn of_reading(hits: i64, limit: &Limit, reading: &Reading) -> Self {
        let (before, after) = (reading.window_before(), reading.window_after(limit));
        let uncharged = (hits - (after.count as i64 - before.count as i64)).max(0) as u64;
        let with_all = FixedWindow {
            count: after.count + uncharged,
            ..after
        };
        Self {
            hits,
            from_credit: after.from_credit as i64 - before.from_credit as i64,
            overage: with_all.overage(limit) as i64 - before.overage(limit) as i64,
            at: reading.at,
            end: Some(before.end),
            counter: Some(before),
            is_late: false,
        }
    }
}

/// What is noted besides the hits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Note {
    Usage,
    Refusal,
    Reset,
    Terms,
}

/// Calls with the same key are summed.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct SumKey {
    ledger: LedgerId,
    subject: u128,
    end: Micros,
    is_only_terms: bool,
}

pub struct Sum {
    /// The account of the latest call.
    pub account: Arc<Account>,
    /// The sums. The rest is filled in by [`Sum::entry`].
    pub period: Period,
    pub first_at: Micros,
    has_exact_end: bool,
    is_only_terms: bool,
    /// The first call found hits in its counter.
    was_running: bool,
    /// The size that the client had when a call was refused, if one was.
    pub refused_at_size: Option<u64>,
    /// The last counter that a call saw, with the call's hits.
    pub counter: Option<FixedWindow>,
    /// A call found that the counter had no hits, or less credit spent than is possible.
    pub found_empty: bool,
    /// The hits of the settles that came after the period.
    pub late_hits: i64,
    /// The store gave no reading for a call, and may all the same have spent its credit.
    pub is_in_doubt: bool,
}

pub struct Pending {
    /// A sum is large, and is moved several times on its way to the store, so it is boxed.
    sums: DashMap<SumKey, Box<Sum>, ahash::RandomState>,
    /// The bytes of these sums, and of those that the writer has taken and the store has not yet confirmed.
    bytes: AtomicUsize,
    max_bytes: usize,
}

impl Pending {
    pub fn new(max_bytes: usize) -> Self {
        Self {
            sums: DashMap::default(),
            bytes: AtomicUsize::new(0),
            max_bytes,
        }
    }

    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    /// Returns whether there was room.
    pub fn add(&self, account: &Arc<Account>, usage: Usage, note: Note) -> bool {
        let limit = &account.limit;
        let end = usage.end.unwrap_or_else(|| match limit.alignment {
            // Nobody knows when such a window opened. Calls are summed for a window's length, and placed by overlap.
            Alignment::FirstCall => usage.at.next_multiple_of(limit.window),
            _ => limit.window_end(usage.at),
        });
        let key = SumKey {
            ledger: account.ledger,
            subject: account.subject.bits(),
            end,
            is_only_terms: note == Note::Terms,
        };
        let sum = Sum::new(account.clone(), usage, end, note);
        match self.sums.entry(key) {
            dashmap::Entry::Occupied(mut known) => known.get_mut().absorb(sum),
            dashmap::Entry::Vacant(_) if self.bytes() + sum.bytes() > self.max_bytes => {
                return false;
            }
            dashmap::Entry::Vacant(place) => {
                self.bytes.fetch_add(sum.bytes(), Relaxed);
                place.insert(Box::new(sum));
            }
        }
        true
    }

    /// The ledgers that have sums.
    pub fn ledgers(&self) -> BTreeSet<LedgerId> {
        self.sums.iter().map(|sum| sum.key().ledger).collect()
    }

    /// Removes the sums of the ledgers that are `wanted`. Each must be given to [`Pending::release`] in the end.
    #[expect(clippy::vec_box, reason = "the boxes go on to the partitions")]
    pub fn take(&self, wanted: impl Fn(LedgerId) -> bool) -> Vec<Box<Sum>> {
        let keys: Vec<_> = self
            .sums
            .iter()
            .filter(|sum| wanted(sum.key().ledger))
            .map(|sum| *sum.key())
            .collect();
        let sums = keys
            .iter()
            .filter_map(|key| self.sums.remove(key))
            .map(|(_, sum)| sum)
            .collect();
        if self.sums.capacity() > 4 * keys.len().max(1024) {
            self.sums.shrink_to_fit();
        }
        sums
    }

    pub fn release(&self, sum: &Sum) {
        self.bytes.fetch_sub(sum.bytes(), Relaxed);
    }

    pub fn hits(&self) -> i64 {
        self.sums.iter().map(|sum| sum.period.used).sum()
    }
}

impl Sum {
    fn new(account: Arc<Account>, usage: Usage, end: Micros, note: Note) -> Self {
        let after = |before: FixedWindow| FixedWindow {
            count: before.count.saturating_add_signed(usage.hits),
            credit_spent: before.credit_spent.saturating_add_signed(usage.from_credit),
            ..before
        };
        Self {
            period: Period {
                end,
                stamp: usage.at,
                reset_at: if note == Note::Reset { usage.at } else { 0 },
                used: usage.hits,
                from_credit: usage.from_credit,
                overage: usage.overage,
                counted: if account.counter.is_some() {
                    usage.hits
                } else {
                    0
                },
                first_count: usage.counter.map_or(NO_NUMBER, |counter| counter.count),
                ..Period::default()
            },
            refused_at_size: (note == Note::Refusal).then(|| account.stored_size()),
            account,
            first_at: usage.at,
            has_exact_end: usage.end.is_some(),
            is_only_terms: note == Note::Terms,
            was_running: usage.counter.is_some_and(|counter| counter.count > 0),
            counter: usage.counter.map(after),
            late_hits: if usage.is_late { usage.hits } else { 0 },
            is_in_doubt: note == Note::Usage && usage.counter.is_none(),
            found_empty: note != Note::Reset
                && usage.counter.is_some_and(|counter| counter.count == 0),
        }
    }

    fn absorb(&mut self, new: Self) {
        let (period, more) = (&mut self.period, &new.period);
        if more.reset_at > 0 {
            // The store compares this time with that of the last reset.
            (period.reset_at, period.counted, self.first_at) = (more.reset_at, 0, more.reset_at);
        } else if more.stamp < period.reset_at {
            period.counted -= more.counted;
        }
        period.add_sums(more);
        period.counted = (period.counted + more.counted).min(MAX_SUM);
        period.first_count = period.first_count.min(more.first_count);
        if more.stamp >= period.stamp && new.account.name.0.len() == self.account.name.0.len() {
            (period.stamp, self.account) = (more.stamp, new.account);
        }
        self.has_exact_end |= new.has_exact_end;
        self.refused_at_size = new.refused_at_size.or(self.refused_at_size);
        self.counter = new.counter.or(self.counter);
        self.found_empty |= new.found_empty;
        self.late_hits = (self.late_hits + new.late_hits).min(MAX_SUM);
        self.is_in_doubt |= new.is_in_doubt;
    }

    fn bytes(&self) -> usize {
        BYTES_PER_SUM + self.account.name.0.len()
    }

    /// The sum as a batch has it, under this `header`.
    pub fn entry(&self, keep: u8, header: Bytes) -> Entry {
        let (limit, mut end) = (&self.account.limit, self.period.end);
        let billing = limit.calendar().and_then(|calendar| calendar.billing);
        let (start, mut placement) = match &limit.alignment {
            Alignment::FirstCall if !self.has_exact_end => {
                end = self.first_at + limit.window;
                (self.first_at, Placement::Overlapping)
            }
            // A reset or a lost counter opens a new window before the old one has ended.
            Alignment::FirstCall => (end.saturating_sub(limit.window), Placement::Overlapping),
            Alignment::Epoch => (end.saturating_sub(limit.window), Placement::AfterEarlier),
            Alignment::Calendar(_) => {
                let start = limit.window_start(self.first_at.min(end - 1));
                let has_run_on =
                    self.was_running && billing.is_some_and(|billing| billing.changed.is_some());
                match billing.and_then(|billing| billing.anchor) {
                    Some(anchor) if anchor == start => (start, Placement::Exact),
                    _ if has_run_on => (start, Placement::Overlapping),
                    _ => (start, Placement::AfterEarlier),
                }
            }
        };
        let mut period = Period {
            start,
            end,
            size: self.account.stored_size(),
            plan: self.account.plan.clone(),
            ..self.period.clone()
        };
        // New terms that come with a new period must not reach the one that it closes.
        if self.is_only_terms && placement != Placement::Exact {
            (period.start, period.end, placement) =
                (period.stamp, period.stamp + 1, Placement::OnlyTerms);
        }
        Entry {
            id: self.account.name.row_id(),
            keep,
            placement,
            first_at: self.first_at,
            header,
            period,
        }
    }
}
