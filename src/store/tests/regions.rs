//! Limits with `sync`, on replicas that are far from their store, on a simulated clock.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use fastrand::Rng;
use tokio::time::sleep;

use super::*;
use crate::store::synced::Synced;

const INTERVAL_MS: u64 = 100;
const ROUND_TRIP_MS: u64 = 80;
/// Sums leave on a tick of this length.
const TICK_MS: u64 = 10;

/// The way from one region to the store.
struct Far {
    store: Arc<Memory>,
    is_cut: Arc<AtomicBool>,
}

impl Counters for Far {
    fn apply(
        &self,
        checks: &[&Check],
        _: FailurePolicy,
        _: Option<Instant>,
    ) -> Answer<'_, Readings> {
        let checks: Vec<_> = checks.iter().copied().cloned().collect();
        Box::pin(async move {
            sleep(Duration::from_millis(ROUND_TRIP_MS / 2)).await;
            let readings = (!self.is_cut.load(Relaxed)).then(|| self.store.count(&checks));
            sleep(Duration::from_millis(ROUND_TRIP_MS / 2)).await;
            readings
                .filter(|_| !self.is_cut.load(Relaxed))
                .ok_or_else(Failure::late)
        })
    }

    fn swap(&self, swap: Swap, checks: Vec<Check>) -> Answer<'_, Swapped> {
        self.store.swap(swap, checks)
    }

    fn peek(&self, checks: Vec<Check>) -> Answer<'_, u64> {
        self.store.peek(checks)
    }

    fn health(&self) -> Health {
        self.store.health()
    }

    fn sweep(&self) {}
}

struct Regions {
    rig: Rig,
    replicas: Vec<Arc<Synced>>,
    is_cut: Vec<Arc<AtomicBool>>,
}

impl Regions {
    fn new() -> Self {
        let (rig, is_cut) = (
            Rig::memory(),
            vec![Arc::<AtomicBool>::default(), Arc::default(), Arc::default()],
        );
        let replica = |is_cut: &Arc<AtomicBool>| {
            let far = Far {
                store: rig.memory.clone().unwrap(),
                is_cut: is_cut.clone(),
            };
            let capacity = Capacity {
                counters: NonZeroUsize::new(1000).unwrap(),
                ..Capacity::default()
            };
            let local = Memory::start(
                capacity,
                rig.time.clock(),
                rig.metrics.counters_evicted.clone(),
            );
            Synced::new(
                Box::new(far),
                local,
                rig.time.clock(),
                Tasks::on(tokio::runtime::Handle::current()),
            )
        };
        Self {
            replicas: is_cut.iter().map(replica).collect(),
            rig,
            is_cut,
        }
    }

    async fn pass_ms(&self, millis: u64) {
        let step = if millis < 10_000 { 1 } else { 50 };
        for _ in 0..millis / step {
            self.rig.pass(1000 * step);
            sleep(Duration::from_millis(step)).await;
        }
    }

    fn allows(&self, region: usize, check: &Check) -> bool {
        let answer = futures_util::FutureExt::now_or_never(self.replicas[region].apply(
            &[check],
            FailurePolicy::Error,
            None,
        ));
        !answer.expect("no call waits for the store").unwrap()[0].over
    }

    fn admitted(&self, calls: usize, region: usize, check: &Check) -> usize {
        (0..calls).filter(|_| self.allows(region, check)).count()
    }
}

fn synced(user: &str, size: u64, window: Micros) -> Check {
    hit(
        user,
        Limit {
            sync: Some(1000 * INTERVAL_MS),
            ..limit(Algorithm::FixedWindow, size, window)
        },
    )
}

#[tokio::test(start_paused = true)]
async fn the_overshoot_stays_in_its_bound_and_nothing_is_refused_early() {
    const SIZE: u64 = 600;
    for seed in 0..12 {
        let (regions, mut random, check) = (
            Regions::new(),
            Rng::with_seed(seed),
            synced("ann", SIZE, DAY),
        );
        // One call comes every 2 ms: to any region, mostly to one, or to each in turn for a while.
        let (stay, mut allowed) = (random.u64(20..300), 0);
        for call in 0..2000 {
            let region = match seed % 3 {
                0 => random.usize(..3),
                1 => [0, 0, 0, 0, 0, 0, 1, 2][random.usize(..8)],
                _ => (call / stay % 3) as usize,
            };
            let is_allowed = regions.allows(region, &check);
            assert!(
                is_allowed || allowed >= SIZE,
                "seed {seed}: refused after {allowed}"
            );
            allowed += u64::from(is_allowed);
            regions.pass_ms(2).await;
        }
        let of_others = (2 * INTERVAL_MS + ROUND_TRIP_MS + TICK_MS) / 2;
        let on_meeting = if seed % 3 == 2 {
            2 * (INTERVAL_MS + ROUND_TRIP_MS + TICK_MS) / 2
        } else {
            0
        };
        assert!(
            allowed <= SIZE + of_others + on_meeting,
            "seed {seed}: {allowed}"
        );
        regions.pass_ms(500).await;
        assert_eq!(regions.rig.used(&check).await, allowed, "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_region_that_is_cut_off_goes_on_and_then_adds_its_sums_once() {
    let (regions, daily, short) = (
        Regions::new(),
        synced("ann", 100, DAY),
        synced("ann", 100, 8 * MINUTE),
    );
    assert_eq!(
        (
            regions.admitted(30, 0, &daily),
            regions.admitted(1, 1, &daily)
        ),
        (30, 1)
    );
    regions.pass_ms(300).await;
    regions.is_cut[1].store(true, Relaxed);
    // The first sum after the cut may have arrived, for all that the replica knows.
    assert!(regions.allows(1, &daily));
    regions.pass_ms(300).await;
    assert_eq!(
        (
            regions.admitted(200, 1, &daily),
            regions.admitted(9, 1, &short)
        ),
        (68, 9)
    );
    regions.pass_ms(600_000).await;
    regions.is_cut[1].store(false, Relaxed);
    regions.pass_ms(3000).await;
    assert_eq!(
        (
            regions.rig.used(&daily).await,
            regions.rig.used(&short).await
        ),
        (99, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn a_spent_client_stays_refused_through_a_flood_until_it_is_reset() {
    let (regions, check) = (Regions::new(), synced("ann", 10, DAY));
    assert_eq!(regions.admitted(20, 0, &check), 10);
    for user in 0..3000 {
        regions.allows(0, &synced(&user.to_string(), 10, DAY));
    }
    regions.pass_ms(5000).await;
    assert!(!regions.allows(0, &check));
    regions.pass_ms(5000).await;
    regions.rig.read(&check.to(Action::Clear)).await;
    regions.pass_ms(1000 + INTERVAL_MS).await;
    assert_eq!(regions.admitted(20, 0, &check), 10);
}

#[tokio::test(start_paused = true)]
async fn a_call_with_both_kinds_of_limit_is_charged_to_both_or_neither() {
    let (regions, exact) = (
        Regions::new(),
        hit("bob", limit(Algorithm::TokenBucket, 3, DAY)),
    );
    for (size, passes) in [(2, 2), (9, 1)] {
        let check = synced(&size.to_string(), size, DAY);
        for _ in 0..5 {
            regions.replicas[0]
                .apply(&[&check, &exact], FailurePolicy::Error, None)
                .await
                .unwrap();
        }
        regions.pass_ms(500).await;
        assert_eq!(regions.rig.used(&check).await, passes);
    }
    assert_eq!(regions.rig.used(&exact).await, 3);
}
