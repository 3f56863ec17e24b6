//! Carries a count over to a counter that has taken another's place in the middle of its window.
//!
//! That happens at the swap from the reference, when an edit moves a rule to or from the reference's keys, and when a
//! zone is given another of its names. No replica need have seen the edit: at a counter's first hit, the places where
//! its count may have been are read. If one has a count, the call is decided again.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use futures_util::future::join_all;
use prometheus::IntCounter;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::Limiter;
use super::lockout::flag;
use super::plan::{Origin, Plan};
use crate::algorithm::{Alignment, Calendar, Limit};

use crate::store::{
    Action, AnsweredBy, Cause, Charge, Check, Companion, CounterKey, Failure, MeterId, Reading,
    Retention, Store, refuses,
};
use crate::telemetry::Metrics;
use crate::time::{Micros, SECOND};

/// More reads than this are not started while others wait.
const MAX_READS: usize = 10_000;
/// The reference's keys are left alone for this long after the store has refused to read one.
const PAUSE_AFTER_REFUSAL: Micros = 60 * SECOND;

pub struct Carrier {
    store: Store,
    reads: Arc<Semaphore>,
    refused_at: AtomicU64,
    carried: IntCounter,
}

/// A counter, and where its count may have been.
struct Carry {
    counter: Check,
    of_reference: Option<Check>,
    of_headgate: Vec<Check>,
    /// The count is taken out of its old place, so that it can come back if the edit is undone.
    is_moved: bool,
    /// It lets only one call carry the count. For a count that is not moved it lasts the window, or that would return after a reset.
    once: Check,
}

impl Limiter {
    /// Carries counts over to those of a plan's counters that had nothing. If there were any, it gives back what the call
    /// took, and returns true.
    pub(super) async fn carry_counts(
        &self,
        plan: &Plan,
        readings: &[Reading],
        deadline: Option<Instant>,
    ) -> bool {
        let mut carries = Vec::new();
        for (counter, origin, reading) in empty_counters(plan, readings) {
            let Ok(permit) = self.carrier.reads.clone().try_acquire_owned() else {
                break;
            };
            let (carrier, carry, hits) = (
                self.carrier.clone(),
                Carry::new(counter, origin, reading),
                reading.after,
            );
            let carrying = self.store.tasks.finish(deadline, async move {
                let _permit = permit;
                carrier.carry(carry, hits).await
            });
            // Under `sync`, no call waits for the store.
            carries.extend(counter.limit.sync.is_none().then_some(carrying));
        }
        if !join_all(carries).await.contains(&Some(true)) {
            return false;
        }
        let taken = plan
            .checks()
            .into_iter()
            .zip(readings)
            .filter(|(_, reading)| reading.charged && reading.answered_by == AnsweredBy::Store);
        let undos: Vec<_> = taken
            .map(|(check, reading)| {
                check.then(
                    Action::Undo {
                        taken_at: reading.at,
                    },
                    check.hits,
                )
            })
            .collect();
        self.store.follow_up(AnsweredBy::Store, &undos).await;
        true
    }
}

/// Whether a call has met a counter that may have a count elsewhere. If the call was refused and left that empty, the
/// next one will do.
pub(super) fn is_due(plan: &Plan, readings: &[Reading]) -> bool {
    let is_refused = || {
        refuses(
            plan.checks()
                .iter()
                .zip(readings)
                .map(|(check, reading)| (check.role, reading.over)),
        )
    };
    empty_counters(plan, readings).any(|(_, _, reading)| reading.after > 0 || !is_refused())
}

fn empty_counters<'a>(
    plan: &'a Plan,
    mut readings: &'a [Reading],
) -> impl Iterator<Item = (&'a Check, &'a Origin, &'a Reading)> {
    plan.limits.iter().filter_map(move |limit| {
        let reading = readings.split_off(..limit.checks().count())?.first()?;
        let is_empty = reading.before == 0
            && reading.answered_by == AnsweredBy::Store
            && limit.check.action != Action::Refund;
        Some((
            &limit.check,
            limit.origin.as_ref().filter(|_| is_empty)?,
            reading,
        ))
    })
}

impl Carry {
    fn new(counter: &Check, origin: &Origin, reading: &Reading) -> Self {
        let (subject, limit) = (origin.subject, &counter.limit);
        let read = |limit: Limit| Check {
            key: CounterKey::new(subject, MeterId::of(&limit)),
            envoy_key: None,
            limit,
            ..counter.then(Action::Take(Charge::Never), 0)
        };
        let (of_reference, of_headgate) = if counter.envoy_key.is_some() {
            (None, vec![read(limit.clone())])
        } else {
            let in_zone = |alignment| {
                read(Limit {
                    alignment,
                    ..limit.clone()
                })
            };
            (
                origin.envoy_key.clone().map(|key| Check {
                    envoy_key: Some(key),
                    ..read(limit.clone())
                }),
                other_spellings(limit).into_iter().map(in_zone).collect(),
            )
        };
        let once = flag(
            CounterKey::new(subject, MeterId::of(limit).companion(Companion::Carried)),
            if origin.is_of_the_reference {
                reading.reset.max(SECOND)
            } else {
                SECOND
            },
        );
        Self {
            counter: counter.clone(),
            is_moved: !origin.is_of_the_reference,
            of_reference,
            of_headgate,
            once: Check {
                retention: Retention::Quota,
                ..once
            },
        }
    }
}

impl Carrier {
    pub fn new(store: Store, metrics: &Metrics) -> Arc<Self> {
        Arc::new(Self {
            store,
            reads: Arc::new(Semaphore::new(MAX_READS)),
            refused_at: AtomicU64::new(0),
            carried: metrics.counts_carried.clone(),
        })
    }

    /// `hits` are those that the counter had after its first call. Returns whether there was a count.
    async fn carry(&self, carry: Carry, hits: u64) -> bool {
        let count = self.former_count(&carry).await;
        if count == 0
            || !self
                .store
                .follow_up(AnsweredBy::Store, std::slice::from_ref(&carry.once))
                .await
                .iter()
                .any(|once| once.charged)
        {
            return false;
        }
        // A raise does no harm if the ledger has mended the counter meanwhile. The reference's keys have no ledger.
        let change = match carry.counter.envoy_key {
            Some(_) => carry.counter.then(Action::Take(Charge::Always), count),
            // The first call's hits are on their way by themselves.
            None if carry.counter.limit.sync.is_some() => carry.counter.then(
                Action::Add {
                    taken_at: self.store.now(),
                },
                count,
            ),
            None => carry.counter.then(
                Action::Raise {
                    from_credit: 0,
                    credit_spent: 0,
                },
                (count + hits).min(crate::algorithm::MAX_COUNT),
            ),
        };
        let changed = self.store.follow_up(AnsweredBy::Store, &[change]).await;
        if carry.is_moved
            && changed
                .iter()
                .any(|reading| reading.answered_by == AnsweredBy::Store)
        {
            for place in carry.of_reference.iter().chain(&carry.of_headgate) {
                self.store
                    .follow_up(AnsweredBy::Store, &[place.then(Action::Clear, 0)])
                    .await;
            }
        }
        self.carried.inc();
        true
    }

    async fn former_count(&self, carry: &Carry) -> u64 {
        let (mut count, now) = (0, self.store.now());
        let is_paused = now < self.refused_at.load(Relaxed) + PAUSE_AFTER_REFUSAL;
        for places in [carry.of_reference.as_slice(), &carry.of_headgate] {
            let crosses_formats = places.first().is_some_and(|place| {
                place.envoy_key.is_some() != carry.counter.envoy_key.is_some()
            });
            if places.is_empty() || (crosses_formats && is_paused) {
                continue;
            }
            match self.store.counters.peek(places.to_vec()).await {
                Ok(found) => count = count.max(found),
                Err(
                    failure @ Failure {
                        cause: Cause::Rejected,
                        ..
                    },
                ) => {
                    if self.refused_at.swap(now, Relaxed) == 0 {
                        tracing::warn!(cause = %failure, "cannot read the keys of envoyproxy/ratelimit, so counts of a day or more are not carried over. If they should be, let the store's ACL cover those keys");
                    }
                }
                Err(_) => {}
            }
        }
        count
    }
}

/// The other ways to write the periods of a limit that has a calendar.
fn other_spellings(limit: &Limit) -> Vec<Alignment> {
    let Some(calendar) = limit.calendar() else {
        return Vec::new();
    };
    let renamed = calendar.aliases().map(|zone| {
        Alignment::Calendar(Arc::new(Calendar {
            zone: zone.clone(),
            ..calendar.clone()
        }))
    });
    renamed
        .chain(
            Calendar::is_plain_day(calendar.primary_zone_name(), limit.window)
                .then_some(Alignment::Epoch),
        )
        .collect()
}
