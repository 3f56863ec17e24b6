//! Bills, balances and records on a Cluster, under random faults. Each is exact unless a gap says otherwise.
//!
//! `FAULT_ROUNDS` and `FAULT_SEED` make a longer or a different run.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::join_all;

use super::*;
use crate::store::random_faults::faults::{Fault, System};
use crate::support::calls::{Grpc, check_request, v1};
use crate::support::setting;

/// A tenant goes from its size to its credit, and on to overage.
const RULES: &str = "
domain: shop
client_keys: [tenant]
on_store_failure: allow
plans: {pro: {calls: 60}}
descriptors:
  - {key: tenant, rate_limit: {name: calls, requests_per_unit: 30, unit: year, overage: 400, ledger: {}}}
";
const TENANTS: usize = 4;
const CREDIT: i64 = 100;

/// What the callers know of one tenant's bill.
#[derive(Debug, Default)]
struct Bill {
    hits: i64,
    /// What may have been billed or given back without its caller's knowing.
    unsure: i64,
}

#[tokio::test]
async fn bills_balances_and_records_outlive_faults() {
    let seed = setting("FAULT_SEED", 1);
    let mut random = Rng::with_seed(seed);
    let mut system = System::start(RULES).await;
    let mut deck = Vec::new();
    for round in 0..setting("FAULT_ROUNDS", 6) {
        if deck.is_empty() {
            deck = Fault::ALL.to_vec();
            random.shuffle(&mut deck);
            deck.extend(
                [Fault::KillPrimary, Fault::KillHeadgate, Fault::Pause]
                    .into_iter()
                    .chain(Fault::LOSSES),
            );
        }
        let fault = deck.pop().unwrap();
        let names: Vec<_> = (0..TENANTS)
            .map(|number| format!("{round}-{number}"))
            .collect();
        prepare(&system.replicas, &names, round).await;
        let started = jiff::Timestamp::now();
        let bills = run_round(&mut system, fault, &names, &mut random).await;
        println!("seed {seed}, round {round}, {fault:?}: {bills:?}");
        check(&system.replicas[0], &bills, fault, started).await;

        let fresh = system.builder().start().await;
        ready(&fresh).await;
        for name in &names {
            eventually("the record", async || {
                get(&fresh, name).await["plan"] == "pro"
            })
            .await;
        }
        assert!(get(&fresh, &format!("{round}-deleted")).await.is_null());
        fresh.process.signal(crate::support::process::Signal::INT);
        fresh.process.exited().await;
    }
}

async fn prepare(replicas: &[Headgate], names: &[String], round: u64) {
    let (server, deleted) = (&replicas[0], format!("{round}-deleted"));
    ready(server).await;
    for name in names.iter().chain([&deleted]) {
        set(server, tenant(name, json!({"plan": "pro"}))).await;
        assert_eq!(
            server
                .admin("/v1/clients/credit", top_up(name, CREDIT, "1"))
                .await
                .status,
            200
        );
    }
    server
        .admin(
            "/v1/clients/delete",
            tenant(&deleted, json!({"domain": "shop"})),
        )
        .await;
    for replica in &replicas[..2] {
        eventually("the credit", async || {
            replica
                .usage("shop", &format!("tenant={}", names[TENANTS - 1]))
                .await[0]["credit"]
                == CREDIT
        })
        .await;
    }
}

async fn run_round(
    system: &mut System,
    fault: Fault,
    names: &[String],
    random: &mut Rng,
) -> BTreeMap<String, Bill> {
    let clients = join_all(system.replicas_for(fault).iter().map(Headgate::client)).await;
    let (bills, calls, is_over) = (
        RefCell::new(BTreeMap::<String, Bill>::new()),
        Cell::new(0),
        Cell::new(false),
    );
    let caller = async |client: &Grpc, mut random: Rng| {
        while !is_over.get() {
            let name = random.choice(names).unwrap();
            let more = call(client, name, &mut random).await;
            {
                let mut bills = bills.borrow_mut();
                let bill = bills.entry(name.clone()).or_default();
                (bill.hits, bill.unsure) = (bill.hits + more.hits, bill.unsure + more.unsure);
            }
            calls.set(calls.get() + 1);
            tokio::time::sleep(Duration::from_millis(random.u64(..30))).await;
        }
    };
    let callers: Vec<_> = clients
        .iter()
        .chain(&clients)
        .map(|client| caller(client, random.fork()))
        .collect();
    let more_calls = async |count: usize| {
        let target = calls.get() + count;
        eventually("more calls", async || calls.get() >= target).await;
    };
    let inject = async {
        more_calls(random.usize(20..200)).await;
        system.inject(fault, random, &more_calls).await;
        more_calls(100).await;
        is_over.set(true);
    };
    tokio::join!(join_all(callers), inject);
    system.recover().await;
    bills.take()
}

/// Makes a check, or a reserve and its settle.
async fn call(client: &Grpc, name: &str, random: &mut Rng) -> Bill {
    let (estimate, cost, reserve) = (random.i64(1..=5), random.i64(0..=5), random.u8(..4) == 0);
    let request = v1::CheckRequest {
        cost: Some(estimate as u64),
        reserve,
        ..check_request("shop", &[&format!("tenant={name}")])
    };
    let answer = match client.check(request).await {
        Ok(answer) if answer.allowed => answer,
        Ok(_) => return Bill::default(),
        Err(_) => {
            return Bill {
                hits: 0,
                unsure: estimate,
            };
        }
    };
    if !reserve {
        return Bill {
            hits: estimate,
            unsure: 0,
        };
    }
    let settle = v1::SettleRequest {
        reservation: answer.reservation,
        cost: Some(cost as u64),
        costs: Vec::new(),
    };
    match client
        .limiter()
        .settle(settle)
        .await
        .map(tonic::Response::into_inner)
    {
        Ok(settled) if settled.found == "open" && !settled.degraded => Bill {
            hits: cost,
            unsure: 0,
        },
        _ => Bill {
            hits: estimate,
            unsure: (cost - estimate).abs(),
        },
    }
}

async fn check(
    server: &Headgate,
    bills: &BTreeMap<String, Bill>,
    fault: Fault,
    started: jiff::Timestamp,
) {
    for (name, bill) in bills {
        let query =
            json!({"domain": "shop", "limit": "calls", "entries": [tenant(name, json!({}))]});
        let is_settled = async || {
            let ledger = server.admin("/v1/ledger", query.clone()).await;
            let ledger = Some(ledger).filter(|reply| reply.status == 200)?.json();
            let [billed, from_credit] =
                ["used", "from_credit"].map(|field| ledger["rows"][0][field].as_i64().unwrap_or(0));
            let is_of_the_round = |gap: &Value| {
                gap["cause"] == "replica_lost"
                    && gap["to"]
                        .as_str()
                        .unwrap()
                        .parse::<jiff::Timestamp>()
                        .unwrap()
                        > started
            };
            // A killed replica loses its last usage, and with it what its settles gave back.
            if fault == Fault::KillHeadgate
                && ledger["gaps"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .any(is_of_the_round)
            {
                return Some(None);
            }
            ((billed - bill.hits).abs() <= bill.unsure).then_some(Some(from_credit))
        };
        let from_credit =
            crate::support::eventually_some(&format!("the bill of {name}"), is_settled).await;
        if let Some(from_credit) =
            from_credit.filter(|_| bill.unsure == 0 && fault != Fault::KillHeadgate)
        {
            // A call makes the ledger mend a counter that was lost.
            eventually(
                &format!("{name} to have {from_credit} less credit"),
                async || {
                    let nothing = v1::CheckRequest {
                        cost: Some(0),
                        ..check_request("shop", &[&format!("tenant={name}")])
                    };
                    let balance = server
                        .client()
                        .await
                        .check(nothing)
                        .await
                        .unwrap()
                        .limits
                        .first()
                        .map(|limit| limit.credit);
                    balance == Some(CREDIT - from_credit)
                },
            )
            .await;
        }
    }
}
