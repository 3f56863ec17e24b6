//! Random calls to several replicas on a Cluster, under random faults. `checker.rs` holds the history to
//! the table in `docs/store-faults.md`.
//!
//! `FAULT_ROUNDS` and `FAULT_SEED` make a longer or a different run.

mod checker;
pub mod faults;
mod slots;

use std::cell::{Cell, RefCell};
use std::time::Duration;

use fastrand::Rng;

use self::checker::{Answer, Call, History, Promise};
use self::faults::{Fault, System};
use self::slots::Slots;
use super::*;
use crate::support::calls::Grpc;
use crate::support::setting;

/// Every limit charges only allowed calls, and lasts longer than any run.
const RULES: &str = "
domain: test
descriptors:
  - {key: user, rate_limits: [{algorithm: token_bucket, requests_per_unit: 12, unit: year}]}
  - key: team
    rate_limits:
      - {algorithm: sliding_log, requests_per_unit: 40, unit: year}
      - {algorithm: fixed_window, requests_per_unit: 45, unit: year}
  - {key: site, rate_limits: [{algorithm: sliding_window, requests_per_unit: 70, unit: year}]}
  - {key: job, reservation_timeout: 1h, rate_limit: {algorithm: in_flight, max: 8}}
";
/// Each key, how many values it takes, and its smallest limit.
const KEYS: [(&str, usize, u64); 3] = [("user", 8, 12), ("team", 2, 40), ("site", 1, 70)];
/// Clients change after this many decided calls, so that limits are being reached throughout a fault. Failed calls
/// do not count, since they can be most of the calls and spend nothing.
const CALLS_PER_GENERATION: usize = 100;
const CALLERS_PER_REPLICA: usize = 3;

#[tokio::test]
async fn the_history_keeps_the_promises_of_the_fault_table() {
    let seed = setting("FAULT_SEED", 1);
    let mut random = Rng::with_seed(seed);
    let mut system = System::start(RULES).await;
    let mut deck = Vec::new();
    let mut earlier: Option<History> = None;
    for round in 0..setting("FAULT_ROUNDS", Fault::ALL.len() as u64) {
        // Every kind of fault comes once before any comes again, and a harmless one may come with it.
        if deck.is_empty() {
            deck = Fault::ALL.to_vec();
            random.shuffle(&mut deck);
        }
        let faults = [deck.pop().unwrap(), random.choice(Fault::HARMLESS).unwrap()];
        let history = run_round(&mut system, round, faults, &mut random).await;
        println!(
            "seed {seed}, round {round}, {faults:?}: {}",
            history.summary()
        );
        history.check(&system.replicas[0]).await;
        // A fault must not change what was counted before it either.
        if let Some(earlier) = earlier
            && !history.promise.may_lose_writes
        {
            earlier.check(&system.replicas[0]).await;
        }
        earlier = Some(history);
    }
}

async fn run_round(
    system: &mut System,
    round: u64,
    faults: [Fault; 2],
    random: &mut Rng,
) -> History {
    let clients = join_all(system.replicas_for(faults[0]).iter().map(Headgate::client)).await;
    let (calls, decided, is_over) = (RefCell::new(Vec::new()), Cell::new(0), Cell::new(false));
    let callers = clients
        .iter()
        .cycle()
        .take(clients.len() * CALLERS_PER_REPLICA)
        .map(|client| {
            let mut random = random.fork();
            let (calls, decided, is_over) = (&calls, &decided, &is_over);
            async move {
                while !is_over.get() {
                    let generation = decided.get() / CALLS_PER_GENERATION;
                    let call =
                        random_call(client, &format!("{round}-{generation}"), &mut random).await;
                    if !matches!(call.answer, Answer::Failed(_)) {
                        decided.set(decided.get() + 1);
                    }
                    calls.borrow_mut().push(call);
                    tokio::time::sleep(Duration::from_millis(random.u64(..6))).await;
                }
            }
        });
    let callers = join_all(callers.collect::<Vec<_>>());
    let more_calls = async |count: usize| {
        let target = calls.borrow().len() + count;
        eventually("more calls", async || calls.borrow().len() >= target).await;
    };
    let inject_faults = async {
        for fault in faults {
            more_calls(random.usize(20..CALLS_PER_GENERATION)).await;
            system.inject(fault, random, &more_calls).await;
        }
        more_calls(CALLS_PER_GENERATION).await;
        eventually("a whole generation of decided calls", async || {
            decided.get() >= CALLS_PER_GENERATION
        })
        .await;
        is_over.set(true);
    };
    let slots = Slots::default();
    tokio::join!(
        callers,
        inject_faults,
        slots.work(&clients, round, &is_over)
    );
    system.recover().await;
    slots
        .check(&system.replicas[0], &Promise::under(&faults))
        .await;
    History {
        calls: calls.take(),
        promise: Promise::under(&faults),
    }
}

async fn random_call(client: &Grpc, generation: &str, random: &mut Rng) -> Call {
    let chosen = random.usize(1..1 << KEYS.len());
    let keys = KEYS
        .iter()
        .enumerate()
        .filter(|(index, _)| chosen & (1 << index) != 0);
    let counters: Vec<_> = keys
        .map(|(_, &(key, values, limit))| {
            (
                format!("{key}={generation}-{}", random.usize(..values)),
                limit,
            )
        })
        .collect();
    let cost = random.u64(1..=3);
    let descriptors: Vec<_> = counters
        .iter()
        .map(|(descriptor, _)| descriptor.as_str())
        .collect();
    let request = v1::CheckRequest {
        cost: Some(cost),
        ..check_request("test", &descriptors)
    };
    let answer = match client.check(request).await {
        Ok(response) if response.allowed => Answer::Allowed,
        Ok(_) => Answer::Refused,
        Err(status) => Answer::Failed(status.message().to_owned()),
    };
    Call {
        counters,
        cost,
        answer,
    }
}
