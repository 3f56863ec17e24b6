//! The time of every hit in the last window.
//!
//! Entries carry a running total, so what is used is one subtraction however long the log is.

use std::collections::VecDeque;

use super::{Limit, Meter};
use crate::time::Micros;

/// More hits than this in one entry change no verdict.
const MAX_ENTRY_HITS: u64 = 1 << 32;
/// A log that charges refused calls keeps this many entries beyond its limit, which is more than
/// any verdict needs.
const SLACK: usize = 128;

/// A coarse log of this many entries rounds each new time up to one of this many steps of its window.
const COARSE_STEPS: usize = 64;

#[derive(Clone, Copy, Debug)]
struct Entry {
    at: Micros,
    /// The hits of all earlier entries. It wraps.
    before: u64,
    hits: u64,
}

impl Entry {
    fn after(&self) -> u64 {
        self.before.wrapping_add(self.hits)
    }
}

#[derive(Debug, Default)]
pub struct SlidingLog {
    entries: VecDeque<Entry>,
    /// Leading entries that are out of the window. Only a change drops them, as in Valkey.
    expired: usize,
    is_coarse: bool,
}

impl SlidingLog {
    pub fn of_one_entry(at: Micros, hits: u64) -> Self {
        Self {
            entries: [Entry {
                at,
                before: 0,
                hits,
            }]
            .into(),
            ..Self::default()
        }
    }

    /// A log of these times and hits, from the earliest.
    pub fn of_entries(entries: impl Iterator<Item = (Micros, u64)>) -> Self {
        let entries = entries.scan(0_u64, |total, (at, hits)| {
            let before = std::mem::replace(total, total.wrapping_add(hits));
            Some(Entry { at, before, hits })
        });
        Self {
            entries: entries.collect(),
            ..Self::default()
        }
    }

    pub fn entries(&self) -> impl Iterator<Item = (Micros, u64)> {
        self.entries.iter().map(|entry| (entry.at, entry.hits))
    }

    /// The time and the hits of its entry, if it has exactly one.
    pub fn only_entry(&self) -> Option<(Micros, u64)> {
        let entry = self.entries.front().filter(|_| self.entries.len() == 1)?;
        Some((entry.at, entry.hits))
    }

    /// A coarse log stops growing, because hits that are close in time share an entry. They count for up to
    /// a step longer than they should, and never for less.
    pub fn set_coarse(&mut self, is_coarse: bool) {
        self.is_coarse = is_coarse;
    }

    pub fn bytes(&self) -> usize {
        size_of::<Self>() + self.entries.capacity() * size_of::<Entry>()
    }

    fn drop_expired(&mut self) {
        self.entries.drain(..std::mem::take(&mut self.expired));
        if self.entries.capacity() > 4 * self.entries.len().max(SLACK) {
            self.entries.shrink_to_fit();
        }
    }

    fn hits_since(&self, total: u64) -> u64 {
        self.entries
            .back()
            .map_or(0, |last| last.after().wrapping_sub(total))
    }
}

impl Meter for SlidingLog {
    fn advance(&mut self, limit: &Limit, now: Micros) {
        let is_expired = |entry: &Entry| entry.at + limit.window <= now;
        let any = self.entries.front().is_some_and(is_expired);
        self.expired = if any {
            self.entries.partition_point(is_expired)
        } else {
            0
        };
    }

    fn used(&self, _: &Limit, _: Micros) -> u64 {
        self.entries
            .get(self.expired)
            .map_or(0, |oldest| self.hits_since(oldest.before))
    }

    fn take(&mut self, limit: &Limit, now: Micros, hits: u64) {
        self.drop_expired();
        let is_rounded = self.is_coarse && self.entries.len() >= COARSE_STEPS;
        let now = if is_rounded {
            now.next_multiple_of(limit.window / COARSE_STEPS as u64)
        } else {
            now
        };
        match self.entries.back_mut() {
            Some(last) if last.at >= now => last.hits = (last.hits + hits).min(MAX_ENTRY_HITS),
            last => {
                let before = last.map_or(0, |last| last.after());
                if self.entries.len() >= limit.capacity as usize + SLACK {
                    self.entries.pop_front();
                }
                if self.entries.capacity() == 0 {
                    // Most clients call once.
                    self.entries.reserve_exact(1);
                } else if is_rounded && self.entries.len() == self.entries.capacity() {
                    self.entries.reserve_exact(COARSE_STEPS);
                }
                self.entries.push_back(Entry {
                    at: now,
                    before,
                    hits: hits.min(MAX_ENTRY_HITS),
                });
            }
        }
    }

    fn refund(&mut self, limit: &Limit, now: Micros, hits: u64) {
        self.drop_expired();
        let keep = self.used(limit, now).saturating_sub(hits);
        let base = self.entries.front().map_or(0, |oldest| oldest.before);
        self.entries.truncate(
            self.entries
                .partition_point(|entry| entry.before.wrapping_sub(base) < keep),
        );
        if let Some(last) = self.entries.back_mut() {
            last.hits = keep - last.before.wrapping_sub(base);
        }
    }

    /// A refund since the take may have removed the take's own entry in place of an older one. So the
    /// hits come off the newest entries that are no newer than the take.
    fn undo(&mut self, _: &Limit, _: Micros, hits: u64, taken_at: Micros) {
        self.drop_expired();
        let later = self.entries.partition_point(|entry| entry.at <= taken_at);
        let mut kept = later;
        let mut left = hits;
        while kept > 0 && left > 0 {
            let entry = &mut self.entries[kept - 1];
            let removed = left.min(entry.hits);
            entry.hits -= removed;
            left -= removed;
            if entry.hits == 0 {
                kept -= 1;
            }
        }
        for entry in self.entries.range_mut(later..) {
            entry.before = entry.before.wrapping_sub(hits - left);
        }
        self.entries.drain(kept..later);
    }

    fn until_used(&self, limit: &Limit, now: Micros, room: u64) -> Micros {
        if self.used(limit, now) <= room {
            return 0;
        }
        let last_to_expire = match room {
            0 => self.entries.len() - 1,
            _ => self
                .entries
                .partition_point(|entry| self.hits_since(entry.after()) > room),
        };
        self.entries[last_to_expire].at + limit.window - now
    }
}
