//! Takes jobs from one worker's queue and keeps batches of them in flight on its connection.
//!
//! There is no timer. A job leaves at once unless a reply is about to arrive, in which case it leaves
//! just after that reply, with the other jobs that came meanwhile. So a nearby store gets one large
//! batch at a time, and a distant one gets several.

use std::collections::VecDeque;
use std::pin::pin;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::batch::{Reply, Sender};
use super::breaker::Breaker;
use super::connection::CommandError;
use super::job::{Job, JobError};
use crate::store::Cause;
use crate::store::backend::{self, MAX_STEP_WEIGHT};

const MAX_IN_FLIGHT: usize = 256;
/// A call has about this long for the store: three quarters of Envoy's 20 ms, less some time for itself.
const ROUND_TRIP_BUDGET: Duration = Duration::from_millis(12);
/// The bounds on how long before a reply is due a job may be held, for the sake of a larger batch. If that reply
/// is late, the job is held until it comes.
const MIN_HOLD: Duration = Duration::from_micros(250);
const MAX_HOLD: Duration = Duration::from_millis(2);
/// More waiting jobs than this are worth the cost of a second batch. A Cluster's primaries each get only a part of the
/// calls, so the number is lower there.
const SPLIT_ABOVE: usize = 64;
const SPLIT_ABOVE_IN_CLUSTER: usize = 44;

/// Returns when the queue is closed and empty, or with the error that ended the connection.
/// `sender` is asked for each batch, since what the store allows can change.
pub async fn run<'a>(
    sender: impl Fn() -> Sender<'a>,
    breaker: &Breaker,
    queue: &mut mpsc::Receiver<Job>,
    round_trip: Duration,
) -> Result<(), CommandError> {
    let Sender {
        context,
        connection,
        ..
    } = sender();
    let mut closed = pin!(connection.closed());
    let mut in_flight = FuturesOrdered::new();
    let mut pacing = Pacing::new(round_trip, Instant::now());
    let mut undelivered: Vec<Reply> = Vec::new();
    let split_above = if context.is_cluster() {
        SPLIT_ABOVE_IN_CLUSTER
    } else {
        SPLIT_ABOVE
    };
    let mut queue_is_open = true;
    while queue_is_open || !in_flight.is_empty() || !undelivered.is_empty() {
        // The arms are in order of urgency. Replies are delivered last, so that the store is already
        // working on the next batch while their callers are answered.
        tokio::select! {
            biased;
            Some(replies) = in_flight.next() => {
                let elapsed = pacing.note_reply(Instant::now());
                context.metrics.store_duration.observe(elapsed.as_secs_f64());
                let fatal = match replies {
                    Ok(replies) => {
                        undelivered.extend::<Vec<Reply>>(replies);
                        undelivered.iter().find_map(|reply| reply.fatal.clone())
                    }
                    Err(stalled) => Some(stalled),
                };
                if let Some(error) = fatal {
                    deliver(&mut undelivered, breaker);
                    return Err(error);
                }
            }
            job = queue.recv(), if queue_is_open && pacing.may_send(Instant::now()) => {
                let Some(first) = job else {
                    queue_is_open = false;
                    continue;
                };
                let now = Instant::now();
                let sender = sender();
                let waiting = queue.len() + 1;
                let most = pacing.most_jobs(waiting, split_above);
                let jobs = fill_batch(first, queue, most, breaker, now, pacing.expected_round_trip());
                if !jobs.is_empty() {
                    pacing.note_send(now);
                    in_flight.push_back(breaker.watch(async move { Ok(sender.send(jobs).await) }));
                }
            }
            () = std::future::ready(()), if !undelivered.is_empty() => deliver(&mut undelivered, breaker),
            () = &mut closed => {
                // A server may hang up on a connection that is only idle.
                return if in_flight.is_empty() { Ok(()) } else { Err(CommandError::closed()) };
            }
        }
    }
    Ok(())
}

/// Takes the jobs for one batch, and answers those that should not be sent.
fn fill_batch(
    first: Job,
    queue: &mut mpsc::Receiver<Job>,
    most_jobs: usize,
    breaker: &Breaker,
    now: Instant,
    round_trip: Duration,
) -> Vec<Job> {
    let failure = breaker.failure();
    let mut jobs = Vec::with_capacity(MAX_STEP_WEIGHT.min(queue.len() + 1));
    let mut weight = 0;
    let mut next = Some(first);
    while let Some(job) = next {
        // Behind a backlog, every job would leave just too late unless some make way.
        let is_hopeless =
            job.timing.deadline < now + round_trip && queue.len() >= MAX_STEP_WEIGHT / 2;
        if job.timing.deadline <= now || job.is_abandoned() {
            drop(job);
        } else if let Some(failure) = &failure {
            job.finish(Err(JobError::Failed(failure.clone())));
        } else if is_hopeless {
            let failure = breaker.describe(Cause::Overloaded, "too many calls are waiting");
            job.finish(Err(JobError::Failed(failure)));
        } else {
            weight += backend::weight(&job.checks) + usize::from(job.swap.is_some());
            jobs.push(job);
        }
        next = if weight < MAX_STEP_WEIGHT && jobs.len() < most_jobs {
            queue.try_recv().ok()
        } else {
            None
        };
    }
    jobs
}

fn deliver(replies: &mut Vec<Reply>, breaker: &Breaker) {
    let now = Instant::now();
    let mut traffic = breaker.traffic();
    for Reply { jobs, results, .. } in replies.drain(..) {
        for (job, result) in jobs.into_iter().zip(results) {
            traffic.note(&job, &result, now);
            job.finish(result);
        }
    }
}

/// Decides when the next batch may leave, from the round trips so far.
struct Pacing {
    /// When each batch in flight left, the oldest first.
    sent: VecDeque<Instant>,
    /// A reply has arrived since the last batch left.
    has_new_reply: bool,
    last_round_trip: Duration,
    /// The shortest round trips of this second and of the one before, which show the store's distance.
    shortest: [Duration; 2],
    second_began: Instant,
}

impl Pacing {
    fn new(round_trip: Duration, now: Instant) -> Self {
        Self {
            sent: VecDeque::new(),
            has_new_reply: false,
            last_round_trip: round_trip,
            shortest: [round_trip; 2],
            second_began: now,
        }
    }

    fn may_send(&self, now: Instant) -> bool {
        let Some(&oldest) = self.sent.front() else {
            return true;
        };
        let distance = self.distance();
        let hold = (ROUND_TRIP_BUDGET.saturating_sub(distance) / 4).clamp(MIN_HOLD, MAX_HOLD);
        let reply_is_near = oldest + distance <= now + hold;
        self.sent.len() < MAX_IN_FLIGHT && (self.has_new_reply || !reply_is_near)
    }

    /// How many of the waiting jobs the next batch may take. If a lone batch took them all, the worker would be idle
    /// while the store works, and then the store while the worker answers. So a quarter is left for a second batch.
    fn most_jobs(&self, waiting: usize, split_above: usize) -> usize {
        if self.sent.is_empty() && waiting > split_above {
            waiting - waiting / 4
        } else {
            waiting
        }
    }

    fn note_send(&mut self, now: Instant) {
        self.sent.push_back(now);
        self.has_new_reply = false;
    }

    /// Returns the round trip of the oldest batch, whose reply this is.
    fn note_reply(&mut self, now: Instant) -> Duration {
        let round_trip = self
            .sent
            .pop_front()
            .map_or(Duration::ZERO, |sent| now - sent);
        let [current, previous] = self.shortest;
        self.shortest = if now - self.second_began < Duration::from_secs(1) {
            [current.min(round_trip), previous]
        } else {
            self.second_began = now;
            [round_trip, current]
        };
        self.last_round_trip = round_trip;
        self.has_new_reply = true;
        round_trip
    }

    fn distance(&self) -> Duration {
        self.shortest[0].min(self.shortest[1])
    }

    /// The time that the store spent on the last batch is allowed for twice, since it varies.
    fn expected_round_trip(&self) -> Duration {
        self.last_round_trip + self.last_round_trip.saturating_sub(self.distance())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The longest that any call is held, and the number of batches, for one call every `gap`.
    fn simulate(round_trip: Duration, gap: Duration) -> (Duration, usize) {
        let start = Instant::now();
        let mut pacing = Pacing::new(round_trip, start);
        let (mut waiting_since, mut longest, mut batches) = (None, Duration::ZERO, 0);
        for elapsed in (0..1_000_000).step_by(10) {
            let now = start + Duration::from_micros(elapsed);
            if pacing
                .sent
                .front()
                .is_some_and(|&sent| now >= sent + round_trip)
            {
                pacing.note_reply(now);
            }
            if u128::from(elapsed) % gap.as_micros() == 0 {
                waiting_since.get_or_insert(now);
            }
            if let Some(since) = waiting_since.take_if(|_| pacing.may_send(now)) {
                pacing.note_send(now);
                longest = longest.max(now - since);
                batches += 1;
            }
        }
        (longest, batches)
    }

    #[test]
    fn a_call_is_never_held_past_its_share_of_the_deadline() {
        for millis in 1..=12 {
            for gap in [100, 1000].map(Duration::from_micros) {
                let round_trip = Duration::from_millis(millis);
                let (held, _) = simulate(round_trip, gap);
                assert!(
                    held <= MAX_HOLD && held + round_trip <= ROUND_TRIP_BUDGET + MIN_HOLD,
                    "{held:?} at {round_trip:?}"
                );
            }
        }
    }

    #[test]
    fn only_a_long_queue_for_an_idle_store_is_split() {
        let now = Instant::now();
        let mut pacing = Pacing::new(Duration::from_millis(1), now);
        assert_eq!(pacing.most_jobs(64, SPLIT_ABOVE), 64);
        assert_eq!(pacing.most_jobs(128, SPLIT_ABOVE), 96);

        pacing.note_send(now);
        assert_eq!(pacing.most_jobs(128, SPLIT_ABOVE), 128);
    }

    #[test]
    fn a_nearby_store_gets_one_batch_at_a_time() {
        assert_eq!(
            simulate(Duration::from_millis(1), Duration::from_micros(10)).1,
            1000
        );
    }
}
