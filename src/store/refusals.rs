//! Remembers calls that were refused at no charge, so that a client's flood does not reach Valkey.
//!
//! A call is remembered whole, with its limits and hits. So a changed limit or an override makes it
//! another call, which is asked afresh.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicU32, AtomicU64};

use parking_lot::Mutex;

use super::key::KEY_BUCKETS;
use super::{Action, AnsweredBy, Charge, Check, Reading, Readings};
use crate::algorithm::Algorithm;
use crate::time::{Micros, SECOND};

const MAX_CALLS: usize = 4096;
/// A call with more checks than this is not worth the memory.
const MAX_CHECKS: usize = 16;
/// This long can pass before a refund on another replica is noticed.
const MAX_AGE: Micros = SECOND;

pub struct RememberedRefusals {
    /// A call's fingerprint chooses its entry, and it replaces whichever call was there.
    calls: Box<[Mutex<Option<Refusal>>]>,
    /// For each bucket of keys, how often this replica has changed one of its counters.
    changes: Box<[AtomicU32]>,
    /// No refusal lasts beyond this time. When nobody is being refused, a call looks no further.
    latest_expiry: AtomicU64,
    hasher: ahash::RandomState,
    /// The reference's local cache is on, so the refused hits of its kind of rule need not be counted.
    local_cache: bool,
}

struct Refusal {
    fingerprint: u64,
    version: Version,
    trip: RoundTrip,
    until: Micros,
    readings: Box<[Reading]>,
}

/// When a call left for the store and when its answer came, by this replica's clock.
#[derive(Clone, Copy)]
pub struct RoundTrip {
    pub sent: Micros,
    pub answered: Micros,
}

/// A number that changes whenever this replica changes one of a call's counters.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Version(u32);

impl RememberedRefusals {
    pub fn new(local_cache: bool) -> Self {
        Self {
            calls: (0..MAX_CALLS).map(|_| Mutex::new(None)).collect(),
            changes: (0..KEY_BUCKETS).map(|_| AtomicU32::new(0)).collect(),
            latest_expiry: AtomicU64::new(0),
            hasher: ahash::RandomState::new(),
            local_cache,
        }
    }

    pub fn version(&self, checks: &[Check]) -> Version {
        let changes = checks
            .iter()
            .map(|check| self.changes[check.key.bucket()].load(Acquire));
        Version(changes.fold(0, u32::wrapping_add))
    }

    /// The readings of the same call, if it was refused a moment ago and nothing has changed since.
    pub fn recall(&self, checks: &[Check], version: Version, now: Micros) -> Option<Readings> {
        if now >= self.latest_expiry.load(Relaxed) {
            return None;
        }
        let fingerprint = self.fingerprint(checks);
        let entry = self.calls[fingerprint as usize % MAX_CALLS].lock();
        let refusal = entry.as_ref()?;
        let is_current =
            refusal.version == version && (refusal.trip.sent..refusal.until).contains(&now);
        if refusal.fingerprint != fingerprint || !is_current {
            return None;
        }
        let aged = |was: &Reading| {
            // The store's clock can differ from this replica's, but it was read during the round trip.
            let read_at = was.at.max(refusal.trip.sent).min(refusal.trip.answered);
            let age = now.saturating_sub(read_at);
            Reading {
                reset: was.reset.saturating_sub(age),
                wait: was.wait.saturating_sub(age),
                before: was.after,
                at: was.at + age,
                ..*was
            }
        };
        Some(refusal.readings.iter().map(aged).collect())
    }

    /// Remembers a refused call that was sent when its counters had `version`, unless a repeat of it would be charged.
    pub fn remember(
        &self,
        checks: &[Check],
        readings: &[Reading],
        version: Version,
        trip: RoundTrip,
    ) {
        if !self.can_repeat(checks, readings) {
            return;
        }
        // The answer changes as soon as any of the limits resets.
        let resets = readings
            .iter()
            .filter(|reading| reading.over || reading.reset > 0)
            .map(|reading| reading.reset);
        let until = trip.sent + resets.fold(MAX_AGE, Micros::min);
        let fingerprint = self.fingerprint(checks);
        let refusal = Refusal {
            fingerprint,
            version,
            trip,
            until,
            readings: readings.into(),
        };
        *self.calls[fingerprint as usize % MAX_CALLS].lock() = Some(refusal);
        self.latest_expiry.fetch_max(until, Relaxed);
    }

    /// Ends the remembered refusals of every counter that the call changed.
    pub fn note_changes(&self, checks: &[Check], readings: &[Reading], sent: Micros) {
        let any_remembered = sent < self.latest_expiry.load(Relaxed);
        for (check, reading) in checks.iter().zip(readings) {
            let changed = match check.action {
                // A take makes no room, but a remembered refusal would show a stale remainder.
                Action::Take(_) => any_remembered && reading.charged && !reading.over,
                _ => true,
            };
            if changed {
                self.forget(std::slice::from_ref(check));
            }
        }
    }

    /// Ends the remembered refusals of these checks' counters.
    pub fn forget(&self, checks: &[Check]) {
        for check in checks {
            self.changes[check.key.bucket()].fetch_add(1, AcqRel);
        }
    }

    /// Whether the store answered the whole call, and would charge nothing for a repeat of it.
    fn can_repeat(&self, checks: &[Check], readings: &[Reading]) -> bool {
        let is_free = |(check, reading): (&Check, &Reading)| match check.action {
            _ if reading.answered_by != AnsweredBy::Store => false,
            // Slots are freed at any moment, and what is only read may be about to change.
            _ if check.limit.algorithm == Algorithm::InFlight => false,
            Action::Take(Charge::Never | Charge::WithTheCall) => false,
            Action::Take(_) if !reading.charged || check.hits == 0 => true,
            Action::Take(Charge::UnlessCached | Charge::StopIncrement) => {
                self.local_cache && reading.over
            }
            _ => false,
        };
        checks.len() <= MAX_CHECKS && checks.iter().zip(readings).all(is_free)
    }

    fn fingerprint(&self, checks: &[Check]) -> u64 {
        let mut hasher = self.hasher.build_hasher();
        for check in checks {
            (
                check.key,
                &check.limit,
                check.hits,
                check.action,
                check.role,
            )
                .hash(&mut hasher);
        }
        hasher.finish()
    }
}
