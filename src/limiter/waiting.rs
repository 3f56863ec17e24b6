//! Holds a call until it fits. Calls held by one counter form a queue, and only its head asks the store.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::plan::{Plan, Purpose};
use super::{Call, Decision, Error, Limiter, Standing, Verdict};
use crate::algorithm::{Algorithm, Micros};
use crate::store::CounterKey;

const MAX_WAIT: Duration = Duration::from_secs(600);
const MAX_WAITERS: usize = 10_000;
const MIN_PAUSE: Duration = Duration::from_millis(1);
/// The head looks again this often, since a refund, a reset or new rules may have made room.
const MAX_PAUSE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Queues {
    by_counter: Mutex<HashMap<CounterKey, Queue>>,
    waiters: AtomicUsize,
    closed: CancellationToken,
}

#[derive(Default)]
struct Queue {
    /// tokio hands a lock over in the order that it was asked for.
    turn: Arc<tokio::sync::Mutex<()>>,
    waiters: usize,
    hits: u64,
}

/// A place in a queue, given up on drop.
struct Ticket<'a> {
    queues: &'a Queues,
    key: CounterKey,
    hits: u64,
    hits_ahead: u64,
    turn: Arc<tokio::sync::Mutex<()>>,
}

impl Limiter {
    /// Like [`Limiter::decide`], but a call that will fit within `max_wait` is held until it does.
    pub async fn decide_within(
        &self,
        call: &Call<'_>,
        max_wait: Duration,
        deadline: Option<Instant>,
    ) -> Result<Decision, Error> {
        if max_wait.is_zero() {
            return self.decide(call, deadline).await;
        }
        let until = Instant::now() + max_wait.min(MAX_WAIT);
        let decided = self.hold(call, deadline.map_or(until, |deadline| deadline.min(until)), deadline).await;
        self.record(call, &decided, None);
        decided
    }

    pub fn waiters(&self) -> usize {
        self.queues.waiters.load(Relaxed)
    }

    /// Refuses every call that is held, now and from now on, so that the process can end.
    pub fn release_waiters(&self) {
        self.queues.closed.cancel();
    }

    async fn hold(&self, call: &Call<'_>, until: Instant, deadline: Option<Instant>) -> Result<Decision, Error> {
        let is_worth = |wait: Micros| Instant::now() + Duration::from_micros(wait) <= until;
        let planned = Plan::new(self.active()?, &self.settings, call, Purpose::Attempt)?.decision;
        let (ticket, mut pause) = match self.queues.first_with_queue(&planned) {
            Some(standing) => (self.queues.join(standing), None),
            None => {
                let decision = self.ask(call, Purpose::Attempt, deadline).await?;
                let joined = wait_for(&decision).filter(|&(_, wait)| is_worth(wait));
                match joined.and_then(|(standing, wait)| Some((self.queues.join(standing)?, wait))) {
                    Some((ticket, wait)) => (Some(ticket), Some(wait)),
                    None => return Ok(decision),
                }
            }
        };
        drop(planned);
        let Some(ticket) = ticket else { return self.ask(call, Purpose::Attempt, deadline).await };

        // The turn is asked for before anything is awaited, which keeps the order of arrival.
        let given_up = async {
            if ticket.hits_ahead > 0 {
                let mut foreseen = self.ask(call, Purpose::Foresee, deadline).await?;
                ticket.refuse(&mut foreseen);
                if wait_for(&foreseen).is_none_or(|(_, wait)| !is_worth(wait)) && !foreseen.verdict.allows() {
                    return Ok(Some(foreseen));
                }
            }
            self.queues.closed.run_until_cancelled(sleep_until(until)).await;
            Ok::<_, Error>(None)
        };
        let _turn = tokio::select! {
            biased;
            turn = ticket.turn.lock() => turn,
            given_up = given_up => return match given_up? {
                Some(refusal) => Ok(refusal),
                None => self.ask(call, Purpose::Attempt, deadline).await,
            },
        };
        pause = pause.filter(|_| ticket.hits_ahead == 0);
        loop {
            if let Some(pause) = pause.map(Duration::from_micros) {
                self.queues.closed.run_until_cancelled(sleep(pause.clamp(MIN_PAUSE, MAX_PAUSE))).await;
            }
            let decision = self.ask(call, Purpose::Attempt, deadline).await?;
            pause = wait_for(&decision).map(|(_, wait)| wait).filter(|&wait| is_worth(wait));
            if pause.is_none() || self.queues.closed.is_cancelled() {
                return Ok(decision);
            }
        }
    }
}

/// The limit to wait for and how long, unless waiting cannot help.
fn wait_for(decision: &Decision) -> Option<(&Standing, Micros)> {
    let (standing, wait) = decision.tightest().zip(decision.retry_after())?;
    (standing.hits <= standing.reading.capacity.into()).then_some((standing, wait))
}

impl Queues {
    fn first_with_queue<'a>(&self, planned: &'a Decision) -> Option<&'a Standing> {
        let by_counter = self.by_counter.lock();
        let is_enforced = |standing: &&Standing| !planned.statuses[standing.descriptor].shadow;
        planned.standings.iter().filter(is_enforced).find(|standing| by_counter.contains_key(&standing.key))
    }

    fn join(&self, standing: &Standing) -> Option<Ticket<'_>> {
        let mut by_counter = self.by_counter.lock();
        if self.waiters.load(Relaxed) >= MAX_WAITERS {
            return None;
        }
        self.waiters.fetch_add(1, Relaxed);
        let queue = by_counter.entry(standing.key).or_default();
        let (key, hits, hits_ahead) = (standing.key, standing.hits, queue.hits);
        (queue.waiters, queue.hits) = (queue.waiters + 1, hits_ahead + hits);
        Some(Ticket { queues: self, key, hits, hits_ahead, turn: queue.turn.clone() })
    }
}

impl Ticket<'_> {
    /// Makes `foreseen` the refusal that this call gets if the hits ahead of it leave no room.
    fn refuse(&self, foreseen: &mut Decision) {
        let Some(standing) = foreseen.standings.iter_mut().find(|standing| standing.key == self.key) else { return };
        let (capacity, window) = (u64::from(standing.reading.capacity), standing.window);
        let queued = self.hits_ahead + self.hits;
        let short = (standing.reading.after.min(capacity) + queued).saturating_sub(capacity);
        if short == 0 || capacity == 0 {
            return;
        }
        // Each is the least that the wait can be. A bucket's use is rounded up, hence one token less.
        let wait = match standing.algorithm {
            Algorithm::TokenBucket => (short - 1).saturating_mul(window) / u64::from(standing.rate.max(1)),
            Algorithm::FixedWindow => {
                ((short - 1) / capacity).saturating_mul(window).saturating_add(standing.reading.reset)
            }
            Algorithm::SlidingWindow | Algorithm::SlidingLog => ((queued - 1) / capacity).saturating_mul(window),
        };
        let own = if standing.reading.over { standing.reading.reset } else { 0 };
        (standing.reading.over, standing.reading.reset) = (true, wait.max(own).min(crate::algorithm::MAX_WINDOW));
        foreseen.verdict = Verdict::Refused;
        foreseen.conclude(false);
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let mut by_counter = self.queues.by_counter.lock();
        self.queues.waiters.fetch_sub(1, Relaxed);
        if let Some(queue) = by_counter.get_mut(&self.key) {
            (queue.waiters, queue.hits) = (queue.waiters - 1, queue.hits - self.hits);
            if queue.waiters == 0 {
                by_counter.remove(&self.key);
            }
        }
    }
}
