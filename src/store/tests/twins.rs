//! Seeded random calls, which the Lua and the Rust must answer alike.

use fastrand::Rng;

use super::servers::{REDIS, STRICT, VALKEY, eventually, free_port, statistic_in};
use super::*;
use crate::algorithm::{MAX_AMOUNT, MAX_COUNT, MAX_WINDOW};
use crate::store::backend::{Backend, OnHangUp, Timing};

/// Lua is exact for times up to here, in the year 2112.
const LAST: Micros = 1 << 52;

/// A few counters, and what has happened to them.
struct Story {
    random: Rng,
    counters: Vec<Check>,
    now: Micros,
    /// Times at which an undo may find a take.
    past: Vec<Micros>,
}

impl Story {
    fn new(seed: u64) -> Self {
        let mut story = Self {
            random: Rng::with_seed(seed),
            counters: Vec::new(),
            now: START,
            past: vec![START],
        };
        let windows = [SECOND, 7 * SECOND, MINUTE, DAY, 365 * DAY, MAX_WINDOW];
        let window = story.pick(&windows);
        for user in 0..3 {
            let (algorithm, window) = (
                story.pick(&Algorithm::RATES),
                if user < 2 {
                    window
                } else {
                    story.pick(&windows)
                },
            );
            let mut limit = story.sized(limit(algorithm, 0, window));
            if algorithm == Algorithm::FixedWindow && window == DAY {
                limit = monthly(limit.rate, "America/Sao_Paulo");
            }
            story.counters.push(hit(&format!("{seed}/{user}"), limit));
        }
        story
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    fn size(&mut self) -> u64 {
        let most = self.pick(&[3, 10, 10, 1000, 1 << 20, u32::MAX.into(), MAX_AMOUNT]);
        self.random.u64(0..=most).max(self.pick(&[0, 0, 0, most]))
    }

    fn sized(&mut self, limit: Limit) -> Limit {
        let rate = self.size().min(limit.algorithm.max_size());
        let capacity = if limit.algorithm == Algorithm::TokenBucket && self.random.bool() {
            self.size().min(limit.algorithm.max_size())
        } else {
            rate
        };
        Limit {
            rate,
            capacity,
            ..limit
        }
    }

    fn move_clock(&mut self) {
        let window = self.counters[self.random.usize(..2)].limit.window;
        let to_boundary = window - self.now % window;
        let [tiny, small, large] =
            [1000, window / 20, 2 * window].map(|most| self.random.u64(..most));
        let step = self.pick(&[
            0,
            0,
            1,
            tiny,
            small,
            small,
            small,
            small,
            large,
            to_boundary,
            to_boundary - 1,
        ]);
        let next = if self.random.u8(..12) == 0 {
            self.now.saturating_sub(step)
        } else {
            self.now + step
        };
        if (START..LAST).contains(&next) {
            self.now = next;
        }
        self.past.push(self.now);
    }

    fn resize_one(&mut self) {
        let index = self.random.usize(..self.counters.len());
        self.counters[index].limit = self.sized(self.counters[index].limit.clone());
    }

    fn take(&mut self, counter: usize, position: u16) -> Check {
        let capacity = self.counters[counter].limit.capacity;
        let [some, many] = [capacity / 4 + 1, capacity + 1].map(|most| self.random.u64(..=most));
        let hits = if self.random.u8(..40) == 0 {
            MAX_COUNT
        } else {
            self.pick(&[0, 1, 1, some, some, some, many])
        };
        let charge = self.pick(&[Charge::IfAllowed, Charge::IfAllowed, Charge::Always]);
        let role = self.pick(&[
            Role::Enforced,
            Role::Enforced,
            Role::Advisory,
            Role::Quota(position / 2),
        ]);
        self.counters[counter]
            .times(hits)
            .charge(charge)
            .in_role(role)
    }

    /// One to five checks of any kind, which may name a counter more than once.
    fn call(&mut self) -> Vec<Check> {
        let length = self.pick(&[1, 1, 1, 2, 3, 5]);
        let check = |position| {
            let counter = self.random.usize(..self.counters.len());
            let check = self.take(counter, position);
            let taken_at = self.past[self.past.len().saturating_sub(self.random.usize(1..6))];
            match self.random.u8(..40) {
                0 => check.to(Action::Clear),
                1..=4 => check.to(Action::Refund),
                5..=9 => check.to(Action::Undo { taken_at }),
                10..=11 => check.charge(Charge::Never),
                12..=15 => check.charge(Charge::StopIncrement),
                _ => check,
            }
        };
        (0..length).map(check).collect()
    }
}

/// Sends calls as one batch, past the remembered refusals, and expects what memory answers.
pub(super) async fn compare(lua: &Rig, rust: &Rig, calls: &[Vec<Check>], now: Micros, place: &str) {
    [lua, rust].iter().for_each(|rig| rig.time.set(now));

    let (server, timing) = (
        lua.backend.as_ref().unwrap(),
        Timing {
            now,
            deadline: Instant::now() + PATIENCE,
            on_hang_up: OnHangUp::Nothing,
        },
    );
    for (call, answer) in calls.iter().zip(
        join_all(
            calls
                .iter()
                .map(|call| server.apply(None, call[..].into(), &timing)),
        )
        .await,
    ) {
        assert_eq!(
            answer.unwrap(),
            rust.apply(call).await,
            "{place}: {call:#?}"
        );
    }
}

async fn random_calls(program: &str, seeds: std::ops::Range<u64>) {
    let (lua, rust) = (Rig::with_backend(program).await, Rig::memory());
    for seed in seeds {
        let mut story = Story::new(seed);
        for step in 0..60 {
            story.move_clock();
            if story.random.u8(..20) == 0 {
                story.resize_one();
            }
            let calls: Vec<_> = (0..story.pick(&[1, 1, 2, 6]))
                .map(|_| story.call())
                .collect();
            compare(
                &lua,
                &rust,
                &calls,
                story.now,
                &format!("seed {seed}, step {step}"),
            )
            .await;
        }
    }
    let keyspace = lua.server().cli(&["INFO", "KEYSPACE"]);
    assert_eq!(
        lua.server().statistic("db0:keys="),
        lua.server().statistic(",expires="),
        "{keyspace}"
    );
}

#[tokio::test]
async fn valkey_answers_random_calls_as_memory_does() {
    random_calls(VALKEY, 0..120).await;
}

#[tokio::test]
async fn redis_answers_random_calls_as_memory_does() {
    random_calls(REDIS, 120..240).await;
}

#[tokio::test]
async fn lua_5_4_answers_random_calls_as_memory_does() {
    random_calls(STRICT, 240..300).await;
}

#[tokio::test]
async fn credit_overage_and_slots_are_counted_alike() {
    for program in [VALKEY, REDIS, STRICT] {
        let (lua, rust) = (Rig::with_backend(program).await, Rig::memory());
        for seed in 0..40 {
            let mut story = Story::new(seed);
            for (user, counter) in story.counters.iter_mut().enumerate() {
                let [size, overage, credit] = [(); 3].map(|()| story.random.u64(..30));
                let quota = Limit {
                    overage,
                    credit,
                    ..limit(Algorithm::FixedWindow, size, counter.limit.window)
                };
                *counter = hit(
                    &format!("{seed}/{user}"),
                    if user < 2 {
                        quota
                    } else {
                        limit(Algorithm::InFlight, 4, MINUTE)
                    },
                );
            }
            for step in 0..60 {
                // Memory keeps what a read has let pass, so the two may differ after a step back.
                let before = story.now;
                story.move_clock();
                story.now = story.now.max(before);
                story.counters[0].limit.credit += story.pick(&[0, 0, 0, 7]);
                let mut calls: Vec<_> = (0..story.pick(&[1, 2, 6])).map(|_| story.call()).collect();
                for check in calls.iter_mut().flatten() {
                    let raise = Action::Raise {
                        from_credit: story.random.u64(..9),
                        credit_spent: story.random.u64(..20),
                    };
                    if check.limit.algorithm == Algorithm::InFlight {
                        let undo = Action::Undo {
                            taken_at: story.past[story.past.len().saturating_sub(3)],
                        };
                        *check = check.times(1).to(story.pick(&[
                            Action::Take(Charge::WithTheCall),
                            Action::Take(Charge::Never),
                            undo,
                        ]));
                    } else if story.random.u8(..20) == 0 {
                        *check = check.times(check.hits.min(40)).to(story.pick(&[
                            raise,
                            Action::ReturnCredit,
                            Action::SpendCredit,
                        ]));
                    }
                }
                compare(
                    &lua,
                    &rust,
                    &calls,
                    story.now,
                    &format!("seed {seed}, step {step}"),
                )
                .await;
            }
        }
    }
}

#[tokio::test]
async fn pools_and_sums_are_counted_alike() {
    for program in [VALKEY, REDIS, STRICT] {
        let (lua, rust) = (Rig::with_backend(program).await, Rig::memory());
        for seed in 0..30 {
            let mut story = Story::new(seed);
            let window = story.counters[0].limit.window;
            let pool = story.sized(limit(Algorithm::TokenBucket, 0, window));
            let sums = hit(
                &format!("{seed}/sums"),
                limit(Algorithm::FixedWindow, 9, window),
            );
            for step in 0..60 {
                story.move_clock();
                let mut calls = Vec::new();
                for _ in 0..story.pick(&[1, 2, 6]) {
                    let (member, taken_at) = (
                        story.random.u8(..3),
                        story.past[story.past.len().saturating_sub(3)],
                    );
                    let membership = crate::algorithm::Membership {
                        weight: [1, 3, 1000][usize::from(member)],
                        rank: member,
                    };
                    let share = hit(
                        &format!("{seed}/{member}"),
                        Limit {
                            algorithm: Algorithm::Share,
                            membership,
                            ..pool.clone()
                        },
                    );
                    let take = Action::Take(Charge::IfAllowed);
                    let action = story.pick(&[
                        take,
                        take,
                        take,
                        take,
                        Action::Take(Charge::Always),
                        Action::Refund,
                        Action::Undo { taken_at },
                    ]);
                    let hits = story.random.u64(..=pool.capacity / 5 + 1);
                    calls.push(
                        [hit(&seed.to_string(), pool.clone()), share]
                            .map(|check| check.to(action).times(hits))
                            .into(),
                    );
                    calls.push(vec![sums.to(Action::Add { taken_at })]);
                }
                compare(
                    &lua,
                    &rust,
                    &calls,
                    story.now,
                    &format!("seed {seed}, step {step}"),
                )
                .await;
            }
        }
    }
}

#[tokio::test]
async fn long_logs_are_searched_and_trimmed_alike() {
    let (lua, rust, mut random) = (
        Rig::with_backend(VALKEY).await,
        Rig::memory(),
        Rng::with_seed(1),
    );
    let (check, mut times) = (
        hit("ann", limit(Algorithm::SlidingLog, 150, MINUTE)).charge(Charge::Always),
        vec![START],
    );
    let mut longest = 0;
    for step in 0..3000 {
        let gap = if step % 700 == 699 {
            50 * SECOND
        } else {
            random.u64(..SECOND / 5)
        };
        let now = times[step] + gap;
        times.push(now);
        let call = match random.u8(..20) {
            0 => check.to(Action::Refund).times(random.u64(..12)),
            1 => check.to(Action::Undo {
                taken_at: times[step.saturating_sub(random.usize(..200))],
            }),
            2 => check.charge(Charge::IfAllowed).times(random.u64(..160)),
            _ => check.times(random.u64(1..3)),
        };
        compare(&lua, &rust, &[vec![call]], now, &format!("step {step}")).await;
        if step % 700 == 690 {
            longest = longest.max(
                lua.server()
                    .cli(&["LLEN", &lua.server().keys()[0]])
                    .parse()
                    .unwrap(),
            );
        }
    }
    assert!(
        (250..=150 + 128).contains(&longest),
        "a flood left {longest} entries"
    );
}

/// One primary with every slot.
async fn cluster() -> Rig {
    let bus_port = free_port().to_string();
    let server = Server::start_with(
        VALKEY,
        &["--cluster-enabled", "yes", "--cluster-port", &bus_port],
    )
    .await;
    server.run("CLUSTER ADDSLOTSRANGE 0 16383");
    eventually("the cluster to form", async || {
        server.cli(&["CLUSTER", "INFO"]).contains("state:ok")
    })
    .await;
    let layout = valkey::Layout::cluster(&server.address()).unwrap();
    Rig::with(server, |settings| settings.main.address.layout = layout).await
}

#[tokio::test]
async fn a_flood_that_one_slot_refuses_takes_nothing_from_a_bucket_in_another() {
    let (rig, bucket) = (
        cluster().await,
        hit("team", limit(Algorithm::TokenBucket, 1000, SECOND)),
    );
    let spent = hit("ann", limit(Algorithm::FixedWindow, 1, HOUR)).charge(Charge::Always);
    assert_eq!(rig.admitted(2, &[&spent]).await, 1);
    for refusing in [
        spent,
        hit("bob", limit(Algorithm::FixedWindow, 0, HOUR)).charge(Charge::Always),
    ] {
        // A probe of the store's health is one SET and one PEXPIREAT.
        let counter_writes = || {
            let info = rig.server().cli(&["INFO", "COMMANDSTATS"]);
            statistic_in(&info, "cmdstat_set:calls=")
                - statistic_in(&info, "cmdstat_pexpireat:calls=")
        };
        let writes = counter_writes();
        assert_eq!(rig.admitted(20, &[&bucket, &refusing]).await, 0);
        assert_eq!(counter_writes() - writes, 20, "only the window is written");
    }
}

#[tokio::test]
async fn taking_and_giving_back_across_slots_ends_as_one_step_would() {
    let (cluster, memory) = (cluster().await, Rig::memory());
    let verdicts = |all: Readings| {
        all.iter()
            .map(|one| (one.over, one.charged, one.after))
            .collect::<Vec<_>>()
    };
    for seed in 0..40 {
        let mut story = Story::new(seed);
        for step in 0..30 {
            // A second apart, so that no refusal is remembered.
            story.now += SECOND
                + story
                    .random
                    .u64(..story.counters[0].limit.window.min(DAY) / 8);
            [&cluster, &memory]
                .iter()
                .for_each(|rig| rig.time.set(story.now));
            let call: Vec<_> = (0..3)
                .map(|counter| story.take(counter, counter as u16))
                .collect();
            let (scattered, whole) = (cluster.apply(&call).await, memory.apply(&call).await);
            assert_eq!(
                verdicts(scattered),
                verdicts(whole),
                "seed {seed}, step {step}: {call:#?}"
            );
        }
    }
}
