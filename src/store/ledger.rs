//! A ledger keeps a copy of each client's count, under the client's name, for several periods.
//!
//! `valkey/lua/ledger.lua` is the twin of [`LedgerRow::note`], and has the stored form.

use bytes::{Buf, Bytes};

use crate::algorithm::{Alignment, FixedWindow, Limit};
use crate::time::Micros;

const PERIOD_BYTES: usize = 23;
const COUNT_BYTES: usize = 9;

/// A digest of a domain and the name of one of its limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LedgerId(pub [u8; 9]);

/// What a check needs in order to keep its row.
#[derive(Clone, Debug)]
pub struct LedgerEntry {
    pub ledger: LedgerId,
    /// How many earlier periods are kept.
    pub keep: u8,
    /// The client's name, which the store does not look into.
    pub name: Bytes,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LedgerRow {
    pub name: Bytes,
    /// The periods in which the client spent anything, the newest first.
    pub periods: Vec<LedgerPeriod>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LedgerPeriod {
    pub start: Micros,
    pub end: Micros,
    pub used: u64,
    /// The limit's size at the last call.
    pub size: u32,
}

/// A place in a ledger. Rows are in groups, and in the order of their counters' names within a group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct LedgerCursor {
    pub group: u32,
    /// The rows of the group up to this one have been read.
    pub after: [u8; 15],
}

#[derive(Debug, Default)]
pub struct LedgerPage {
    /// Each row comes with the place just after it.
    pub rows: Vec<(LedgerCursor, LedgerRow)>,
    /// Where to go on, unless this was the end.
    pub next: Option<LedgerCursor>,
    /// The last time that a row found no room or a count was found lost, or else zero.
    pub last_loss: Micros,
}

impl LedgerRow {
    /// Copies a counter that a call has just brought from `used_before` to `window`. Returns false if the
    /// row shows that the counter had lost hits.
    pub(super) fn note(
        &mut self,
        keep: u8,
        limit: &Limit,
        used_before: u64,
        window: FixedWindow,
        now: Micros,
    ) -> bool {
        let start = match limit.alignment {
            Alignment::Calendar(_) => limit.window_start(now),
            Alignment::Epoch | Alignment::FirstCall => window.end - limit.window,
        };
        let mut period = LedgerPeriod {
            start,
            end: window.end,
            used: window.count,
            size: limit.capacity,
        };
        if let Some(last) = self.periods.first_mut() {
            // A count that outlives its period's end has run on to a new billing day.
            if last.end > now || (used_before > 0 && last.end > start) {
                let is_whole = last.used <= used_before;
                *last = LedgerPeriod {
                    start: last.start,
                    ..period
                };
                return is_whole;
            }
            period.start = start.max(last.end);
        }
        self.periods.truncate(keep.into());
        self.periods.reserve_exact(1);
        self.periods.insert(0, period);
        true
    }

    /// The client's period that is `ago` periods before the one that holds `now`, if it spent anything in it.
    pub fn period(&self, limit: &Limit, ago: u32, now: Micros) -> Option<LedgerPeriod> {
        if limit.alignment == Alignment::FirstCall {
            let has_current = self.periods.first()?.end > now;
            let position = ago.checked_sub((!has_current).into())?;
            return self.periods.get(position as usize).copied();
        }
        let mut earlier = self.periods.iter().peekable();
        let (mut time, mut found) = (now, None);
        for _ in 0..=ago {
            let last = **earlier.peek()?;
            // A period may have run on to a new billing day, without a call to note that in the row.
            let has_later_end = time == now || last.end <= time;
            let end = if has_later_end {
                limit.spent_window_end(last.end, time)
            } else {
                last.end
            };
            found = (time < end).then_some(LedgerPeriod { end, ..last });
            let start = match earlier.next_if(|_| found.is_some()) {
                Some(period) => period.start,
                None => limit.window_start(time).max(last.end),
            };
            time = start.saturating_sub(1);
        }
        found
    }

    /// When none of the row's periods can be asked for any more.
    pub(super) fn expiry(&self, keep: u8, limit: &Limit) -> Micros {
        let last_end = self.periods.first().map_or(0, |period| period.end);
        last_end + retention(keep, limit)
    }

    pub(super) fn decode(mut stored: Bytes) -> Option<Self> {
        let count = usize::from(stored.try_get_u8().ok()?);
        if stored.len() < count * PERIOD_BYTES {
            return None;
        }
        let period = |_| LedgerPeriod {
            start: stored.get_uint_le(7),
            end: stored.get_uint_le(7),
            used: stored.get_uint_le(5),
            size: stored.get_u32_le(),
        };
        let periods = (0..count).map(period).collect();
        Some(Self {
            name: stored,
            periods,
        })
    }

    /// Valkey keeps the client's name and the newest period's figures apart from the row, under that period's end.
    pub(super) fn apply_count(&mut self, end: &[u8], mut count: Bytes) {
        if let Some(newest) = self.periods.first_mut()
            && end == &newest.end.to_le_bytes()[..7]
            && count.len() >= COUNT_BYTES
        {
            (newest.used, newest.size) = (count.get_uint_le(5), count.get_u32_le());
            self.name = count;
        }
    }
}

/// How long a row is kept after its last period. Months are longer than their unit, and can run on.
pub(super) fn retention(keep: u8, limit: &Limit) -> Micros {
    const MAX: Micros = 1 << 51;
    let periods = u64::from(keep) + 2;
    periods
        .saturating_mul(limit.window + limit.window / 16)
        .min(MAX)
}
