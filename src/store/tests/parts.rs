//! The router, the undo, the fallback and the remembered refusals, over backends that need no server.

use std::num::NonZeroU32;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot};

use super::*;
use crate::algorithm::Algorithm::{FixedWindow, SlidingLog, TokenBucket};
use crate::store::backend::{Backend, Partition, Timing, Unanswered};
use crate::store::shared::{Options, SharedStore};

/// Counters in memory, of which a step can reach only one descriptor's. A step takes a millisecond.
struct Partitioned {
    memory: Arc<Memory>,
    time: SimulatedTime,
    /// Every check that was applied.
    applied: Mutex<Vec<Check>>,
    /// A reply needs a permit, so a test can hold replies back.
    replies: Arc<Semaphore>,
    is_down: AtomicBool,
    /// It claims that a step can reach every counter, like a proxy that has just gained a shard.
    is_mistaken: AtomicBool,
}

impl Backend for Partitioned {
    fn partition(&self, check: &Check, _: Micros) -> Partition {
        Partition::Tag(check.key.tag())
    }

    fn partition_of_key(&self, key: CounterKey) -> Partition {
        Partition::Tag(key.tag())
    }

    async fn peek(&self, checks: Vec<Check>) -> Result<u64, Failure> {
        self.memory.peek(checks).await
    }

    fn report_health(&self, _: &mut Health) {}

    fn is_one_partition(&self) -> bool {
        self.is_mistaken.load(Relaxed)
    }

    async fn apply(
        &self,
        _: Option<Arc<Swap>>,
        checks: Arc<[Check]>,
        timing: &Timing,
    ) -> Result<Readings, Unanswered> {
        if self.is_down.load(Relaxed) {
            return Err(Unanswered::Failed(Cause::Down.because("it is down")));
        }
        self.applied.lock().extend(checks.iter().cloned());
        let readings = self.memory.count(&checks);
        let (reply, replied) = oneshot::channel();
        let (replies, timing) = (self.replies.clone(), timing.clone());
        tokio::spawn(async move {
            drop(replies.acquire().await);
            if let Err(readings) = reply.send(readings) {
                timing.note_unclaimed(&checks, readings);
            }
        });
        let readings = replied.await.unwrap();
        self.time.set(self.time.get() + SECOND / 1000);
        Ok(readings)
    }
}

struct Parts(Arc<SharedStore<Partitioned>>);

impl Parts {
    fn new() -> Self {
        let (time, metrics) = (SimulatedTime::default(), Arc::<Metrics>::default());
        time.set(START);
        let memory = || {
            Memory::start(
                Capacity::default(),
                time.clock(),
                metrics.counters_evicted.clone(),
            )
        };
        let backend = Partitioned {
            memory: memory(),
            time: time.clone(),
            applied: Mutex::default(),
            replies: Semaphore::new(1).into(),
            is_down: false.into(),
            is_mistaken: false.into(),
        };
        let options = Options {
            timeout: PATIENCE,
            local_replicas: NonZeroU32::new(2).unwrap(),
            local_cache: false,
        };
        Self(Arc::new(SharedStore::new(
            vec![backend],
            memory(),
            &options,
            time.clock(),
            metrics.clone(),
            Tasks::without_background(),
        )))
    }

    fn backend(&self) -> &Partitioned {
        &self.0.backends()[0]
    }

    async fn allows(&self, checks: &[&Check], policy: FailurePolicy) -> Result<bool, Failure> {
        let checks: Arc<[Check]> = checks.iter().copied().cloned().collect();
        let readings = self.0.count(checks.clone(), policy, None).await?;
        Ok(!check::Outcome::of(&checks, &readings).refused)
    }

    async fn passes(&self, checks: &[&Check]) -> bool {
        self.allows(checks, FailurePolicy::Error).await.unwrap()
    }

    fn used(&self, check: &Check) -> u64 {
        self.backend().memory.count(&[check.charge(Charge::Never)])[0].before
    }
}

/// Lets every task run until it has to wait.
async fn settle() {
    for _ in 0..20 {
        tokio::task::yield_now().await;
    }
}

#[tokio::test]
async fn refused_calls_take_no_refill_from_a_shared_bucket() {
    let parts = Parts::new();
    let site = hit("site", limit(TokenBucket, 1000, SECOND));
    assert!(parts.passes(&[&site.times(900)]).await);
    for (number, algorithm) in Algorithm::RATES.into_iter().cycle().take(40).enumerate() {
        let spent = hit(&number.to_string(), limit(algorithm, 1, HOUR));
        parts.backend().memory.count(&[&spent]);
        assert!(!parts.passes(&[&site, &spent]).await);
    }
    let elapsed_millis = (parts.backend().time.get() - START) / 1000;
    assert_eq!(parts.used(&site), 900 - elapsed_millis);
}

#[tokio::test]
async fn a_call_whose_caller_hangs_up_gives_back_its_takes() {
    for algorithm in Algorithm::RATES {
        let parts = Parts::new();
        let (own, shared) = (
            hit("ann", limit(algorithm, 5, DAY)),
            hit("site", limit(SlidingLog, 5, DAY)),
        );
        let always = hit("all", limit(FixedWindow, 5, DAY)).charge(Charge::Always);
        for call in [&[&own][..], &[&own, &shared, &always]] {
            let held_back = parts.backend().replies.acquire().await;
            tokio::select! {
                biased;
                _ = parts.passes(call) => unreachable!("the replies are held back"),
                () = settle() => assert_eq!(parts.used(call[call.len() / 2]), 1),
            }
            drop(held_back);
            settle().await;
            assert_eq!(
                [parts.used(&own), parts.used(&shared)],
                [0, 0],
                "{algorithm:?}"
            );
        }
        assert_eq!(parts.used(&always), 1);
    }
}

#[tokio::test]
async fn a_call_that_is_split_unexpectedly_gives_back_the_parts_that_have_answered() {
    let parts = Parts::new();
    parts.backend().is_mistaken.store(true, Relaxed);
    let (own, site) = (
        hit("ann", limit(FixedWindow, 5, DAY)),
        hit("site", limit(TokenBucket, 5, DAY)),
    );
    let replies = &parts.backend().replies;
    let first_round = replies.acquire().await;
    let hold_back_the_second_round = async {
        settle().await;
        drop(first_round);
        let second_round = replies.acquire().await;
        settle().await;
        second_round
    };
    let call = [&own, &site];
    let second_round = tokio::select! {
        biased;
        _ = parts.passes(&call) => unreachable!("the replies are held back"),
        second_round = hold_back_the_second_round => second_round,
    };
    assert_eq!(call.map(|check| parts.used(check)), [1, 1]);
    drop(second_round);
    settle().await;
    assert_eq!(call.map(|check| parts.used(check)), [0, 0]);
}

#[tokio::test]
async fn a_refund_beside_a_tentative_take_is_not_lost() {
    let parts = Parts::new();
    let (site, spent) = (
        hit("site", limit(SlidingLog, 50, DAY)),
        hit("ann", limit(SlidingLog, 1, DAY)),
    );
    assert!(parts.passes(&[&site.times(10), &spent]).await);
    let held_back = parts.backend().replies.acquire().await;
    let refund = async {
        settle().await;
        parts.backend().memory.count(&[site.to(Action::Refund)]);
        drop(held_back);
    };
    let call = [&site, &spent];
    assert!(!tokio::join!(parts.passes(&call), refund).0);
    assert_eq!(parts.used(&site), 9);
}

#[tokio::test]
async fn a_refusal_that_a_tentative_take_may_have_caused_is_not_remembered() {
    let parts = Parts::new();
    let site = hit("site", limit(FixedWindow, 5, DAY));
    // Another replica takes it all, and then gives it back.
    let taken_at = parts.backend().memory.count(&[site.times(5)])[0].at;
    assert!(!parts.passes(&[&site]).await);
    parts
        .backend()
        .memory
        .count(&[site.times(5).to(Action::Undo { taken_at })]);
    assert!(parts.passes(&[&site]).await);

    let applied = parts.backend().applied.lock().len();
    for _ in 0..3 {
        assert!(!parts.passes(&[&site.times(6)]).await);
    }
    assert_eq!(
        parts.backend().applied.lock().len(),
        applied + 1,
        "a cost that can never fit is remembered"
    );
}

#[tokio::test]
async fn each_policy_answers_for_a_backend_that_is_down() {
    let parts = Parts::new();
    parts.backend().is_down.store(true, Relaxed);
    let call = [&hit("ann", limit(FixedWindow, 2, DAY))];
    assert_eq!(
        parts
            .allows(&call, FailurePolicy::Error)
            .await
            .unwrap_err()
            .cause,
        Cause::Down
    );
    assert_eq!(parts.allows(&call, FailurePolicy::Allow).await, Ok(true));
    assert_eq!(parts.allows(&call, FailurePolicy::Deny).await, Ok(false));
    for allowed in [true, false] {
        assert_eq!(
            parts.allows(&call, FailurePolicy::Local).await,
            Ok(allowed),
            "half of the limit is local"
        );
    }
}
