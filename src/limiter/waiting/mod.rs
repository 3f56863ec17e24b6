//! Holds a call until it fits. The calls that wait for one counter form a queue.

mod queue;

use std::time::Duration;

use ahash::AHashMap;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use self::queue::{Queues, Ticket};
use super::plan::Purpose;
use super::{Call, Decision, Error, LimitStatus, Limiter, Verdict};
use crate::algorithm::Limit;
use crate::memory_limit::MemoryLimit;
use crate::store::{self, Check, CounterKey, Reading, Role};
use crate::time::Micros;

const MAX_WAIT: Duration = Duration::from_secs(600);
/// Waiters that wake together ask the store this many at a time. That is about one batch, so other
/// calls are not kept waiting behind them.
const MAX_ATTEMPTS_IN_FLIGHT: usize = 256;
/// What a waiting call holds, apart from its descriptors.
const BYTES_PER_WAITER: usize = 2048;
/// What one of its descriptors or entries holds, apart from its text.
const BYTES_PER_OBJECT: usize = 320;

/// The calls that are waiting on one replica.
pub struct Waiters {
    queues: Queues,
    attempts: Semaphore,
    released: CancellationToken,
}

impl Waiters {
    pub fn new(memory: MemoryLimit) -> Self {
        Self {
            queues: Queues::new(memory.waiting_bytes()),
            attempts: Semaphore::new(MAX_ATTEMPTS_IN_FLIGHT),
            released: CancellationToken::new(),
        }
    }

    /// Lets the next call that waits for this counter ask at once.
    pub fn note_freed_slot(&self, check: &Check, reading: &Reading) {
        self.queues.note_room(check, reading);
    }

    pub fn len(&self) -> usize {
        self.queues.len()
    }

    /// Refuses every call that is held, now and from now on, so that the process can end.
    pub fn release(&self) {
        self.released.cancel();
    }
}

/// A call that has been told no, at least for now.
struct NotYet {
    decision: Decision,
    /// When the store was asked.
    asked: Instant,
}

/// A call that may wait, and the limiter that decides it.
pub struct Waiting<'a> {
    pub limiter: &'a Limiter,
    pub waiters: &'a Waiters,
}

/// Until when a call may be held. Its last attempt needs time to reach the store.
pub fn hold_until(max_wait: Duration, deadline: Option<Instant>) -> Instant {
    let now = Instant::now();
    let left = deadline.map_or(Duration::MAX, |deadline| deadline - now);
    now + max_wait
        .min(MAX_WAIT)
        .min(left - (left / 4).min(store::DEFAULT_TIMEOUT))
}

impl Waiting<'_> {
    /// Asks again and again until the call fits, or until it cannot fit in time.
    pub async fn hold(
        &self,
        call: &Call<'_>,
        until: Instant,
        deadline: Option<Instant>,
    ) -> Result<Decision, Error> {
        let (mut refusal, mut ticket) = match self.arrive(call, until, deadline).await? {
            Arrival::Decided(decision) => return Ok(decision),
            Arrival::Queued(refusal, ticket) => (refusal, ticket),
        };
        loop {
            let turn = async {
                ticket.wait_for_turn().await;
                self.waiters.attempts.acquire().await
            };
            let permit = tokio::select! {
                biased;
                () = self.waiters.released.cancelled() => None,
                permit = turn => permit.ok(),
                // A last attempt is made only if it adds no load to a rush.
                () = sleep_until(until) => self.waiters.attempts.try_acquire().ok(),
            };
            let Some(permit) = permit else {
                return Ok(refusal.into_answer());
            };

            // The store gets its whole timeout, so a short deadline ends in the refusal and not in the
            // failure policy.
            let asked = Instant::now();
            let decision = tokio::select! {
                biased;
                decided = self.limiter.ask(call, Purpose::Attempt, None) => decided?,
                () = sleep_until(deadline.unwrap_or(until + MAX_WAIT)) => return Ok(refusal.into_answer()),
            };
            drop(permit);
            ticket.end_turn(&decision, asked);
            let Some(status) =
                limit_to_wait_for(&decision).filter(|status| is_in_time(status, until))
            else {
                return Ok(decision);
            };
            // A call that another limit now holds must not block this queue.
            if status.matched.check.key != ticket.key() {
                drop(ticket);
                let Some(moved) = self.waiters.queues.join(status, asked, bytes_held(call)) else {
                    return Ok(decision);
                };
                ticket = moved;
            }
            refusal = NotYet { decision, asked };
        }
    }

    /// Decides a call that needs no wait or cannot be helped by one, and queues any other.
    async fn arrive(
        &self,
        call: &Call<'_>,
        until: Instant,
        deadline: Option<Instant>,
    ) -> Result<Arrival<'_>, Error> {
        if let Some(key) = self.queue_ahead_of(call)? {
            let asked = Instant::now();
            let preview = self.limiter.ask(call, Purpose::Preview, deadline).await?;
            if !preview.verdict.allows() {
                return Ok(self.enqueue(
                    call,
                    NotYet {
                        decision: preview,
                        asked,
                    },
                    until,
                ));
            }
            // There is room, but it is due to the calls ahead. If the wait behind them would be too long,
            // this call takes it anyway, as one without `max_wait` would.
            if let Some(decision) = self.waiters.queues.refuse_behind_queue(&preview, key)
                && let queued @ Arrival::Queued(..) =
                    self.enqueue(call, NotYet { decision, asked }, until)
            {
                return Ok(queued);
            }
        }
        let asked = Instant::now();
        let decision = self.limiter.ask(call, Purpose::Attempt, deadline).await?;
        Ok(self.enqueue(call, NotYet { decision, asked }, until))
    }

    /// A counter that this call must have room in, and on which a call that costs no more is waiting.
    fn queue_ahead_of(&self, call: &Call<'_>) -> Result<Option<CounterKey>, Error> {
        if self.waiters.len() == 0 {
            return Ok(None);
        }
        let plan = self.limiter.plan(call, Purpose::Attempt)?;
        let mut checks = plan.limits.iter().map(|limit| &limit.check);
        let behind = checks.find(|check| {
            check.role == Role::Enforced
                && self.waiters.queues.has_waiter_within(check.key, check.hits)
        });
        Ok(behind.map(|check| check.key))
    }

    fn enqueue(
        &self,
        call: &Call<'_>,
        NotYet { decision, asked }: NotYet,
        until: Instant,
    ) -> Arrival<'_> {
        let Some(status) = limit_to_wait_for(&decision) else {
            return Arrival::Decided(decision);
        };
        let behind_queue = self
            .waiters
            .queues
            .refuse_behind_queue(&decision, status.matched.check.key);
        let queued_status = behind_queue
            .as_ref()
            .and_then(|refusal| refusal.limit_with_key(status.matched.check.key));

        let can_wait = is_in_time(queued_status.unwrap_or(status), until)
            && !self.waiters.released.is_cancelled();
        let ticket = if can_wait {
            self.waiters.queues.join(status, asked, bytes_held(call))
        } else {
            None
        };
        let decision = behind_queue.unwrap_or(decision);
        match ticket {
            Some(ticket) => Arrival::Queued(NotYet { decision, asked }, ticket),
            None => Arrival::Decided(decision),
        }
    }
}

enum Arrival<'a> {
    Decided(Decision),
    Queued(NotYet, Ticket<'a>),
}

impl NotYet {
    /// The refusal as it stands now, without asking the store again.
    fn into_answer(self) -> Decision {
        let age = self.asked.elapsed().as_micros() as Micros;
        self.decision.aged(age)
    }
}

fn is_in_time(status: &LimitStatus, until: Instant) -> bool {
    let wait = status
        .matched
        .check
        .limit
        .soonest_pass(status.reading.reset);
    Instant::now() + Duration::from_micros(wait) <= until
}

/// The limit that a refused call must wait longest for, unless no wait can help it.
fn limit_to_wait_for(decision: &Decision) -> Option<&LimitStatus> {
    if decision.verdict != Verdict::Refused {
        return None;
    }
    // A call that names a counter twice needs room for both at once.
    let mut hits = AHashMap::<CounterKey, u64>::new();
    for check in decision.limits.iter().map(|status| &status.matched.check) {
        if matches!(check.action, store::Action::Take(_)) {
            *hits.entry(check.key).or_default() += check.hits;
        }
    }
    decision.longest_wait(|status| {
        let check = &status.matched.check;
        let limit = Limit {
            capacity: status.reading.capacity,
            ..check.limit.clone()
        };
        limit.can_make_room_for(hits.get(&check.key).copied().unwrap_or(0))
    })
}

fn bytes_held(call: &Call<'_>) -> usize {
    let entries = call
        .descriptors
        .iter()
        .flat_map(|descriptor| descriptor.entries());
    let of_entries: usize = entries
        .map(|(key, value)| BYTES_PER_OBJECT + 3 * (key.len() + value.len()))
        .sum();
    BYTES_PER_WAITER
        + 3 * call.domain.len()
        + BYTES_PER_OBJECT * call.descriptors.len()
        + of_entries
}
