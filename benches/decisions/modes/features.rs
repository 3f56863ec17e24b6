//! This mode measures what quotas, credit, the SQLite file, pools and `sync` cost, each against the nearest thing without it.

use std::cell::RefCell;

use anyhow::Result;

use super::clients::records::start_ready;
use super::throughput::{COSTS, costs, speed_up};
use crate::bench::Bench;
use crate::load::{Load, Pace};
use crate::report::Table;
use crate::server::{Measured, Server, Setup};
use crate::store::Store;
use crate::workload::{ROOMY, Workload, name};

const QUOTA: &str = "{name: calls, unit: day, requests_per_unit: 4000000000, ledger: {}}";
/// Every call but a tenant's first spends credit.
const BUDGET: &str =
    "{name: calls, unit: day, requests_per_unit: 1, overage: unlimited, ledger: {}}";
const SYNCED: &str = "{unit: day, requests_per_unit: 4000000000, sync: 100ms}";
/// No run empties the bucket or the pool, and neither fills up again between calls.
const RATE: &str = "unit: day, requests_per_unit: 1000000, burst: 1000000000";
const TENANTS: u64 = 10_000;

pub fn run(bench: &Bench) -> Result<()> {
    let table = Table::start(
        "Features",
        &format!("Case | {COSTS} | Rate × the row above | CPU of both × it | Valkey CPU × it"),
    )?;
    let setup = |store, clients, limit: &str| {
        bench
            .setup(store, Workload::of("user", clients))
            .with_limit(limit)
    };
    let with = |setup: Setup, more: &str| Setup {
        rules: setup.rules.clone() + more,
        ..setup
    };
    let flat_out = |names, setups: [Setup; 2]| {
        compare(
            bench,
            &table,
            names,
            [start_ready(&setups[0])?, start_ready(&setups[1])?],
            Pace::FlatOut,
        )
    };

    flat_out(
        ["A plain window, 10,000 tenants on Valkey", "A quota"],
        [ROOMY, QUOTA].map(|limit| setup(Store::Valkey, TENANTS, limit)),
    )?;

    let [quota, budget] = [QUOTA, BUDGET].map(|limit| {
        start_ready(&with(
            setup(Store::Valkey, TENANTS, limit),
            "client_keys: [user]\n",
        ))
    });
    let targets = [quota?, budget?];
    for tenant in 0..TENANTS {
        targets[1]
            .0
            .http
            .add_credit("user", &name(tenant), "calls", 1_000_000_000)?;
    }
    compare(
        bench,
        &table,
        [
            "A quota, 10,000 tenants on Valkey",
            "With credit and overage",
        ],
        targets,
        Pace::FlatOut,
    )?;

    flat_out(
        ["A quota, 100,000 tenants in memory", "In SQLite"],
        [Store::Memory, Store::Sqlite].map(|store| setup(store, 100_000, QUOTA)),
    )?;

    for (store, label) in [
        (Store::Memory, "A token bucket, 1,000 clients in memory"),
        (Store::Valkey, "A token bucket, 1,000 clients on Valkey"),
    ] {
        let bucket = setup(store, 1000, &format!("{{algorithm: token_bucket, {RATE}}}"));
        flat_out(
            [label, "One pool"],
            [
                bucket,
                with(
                    setup(store, 1000, "{pool: all}"),
                    &format!("pools: {{all: {{{RATE}}}}}\n"),
                ),
            ],
        )?;
    }

    flat_out(
        [
            "A plain window, 1,000 clients in memory",
            "On Valkey with `sync`",
        ],
        [
            setup(Store::Memory, 1000, ROOMY),
            setup(Store::Valkey, 1000, SYNCED),
        ],
    )?;
    if let Some(reference) = bench.on_reference(&setup(Store::Valkey, 100, ROOMY)) {
        let targets = [
            reference.start()?,
            setup(Store::Valkey, 100, SYNCED).start()?,
        ];
        compare(
            bench,
            &table,
            [
                "The reference, 100 clients at 10,000 a second",
                "Headgate with `sync`",
            ],
            targets,
            Pace::Steady(10_000.0),
        )?;
    }
    Ok(())
}

/// Writing a ledger or a file goes on after a short turn has ended, so these servers take turns of a whole measurement.
fn compare(
    bench: &Bench,
    table: &Table,
    names: [&str; 2],
    mut targets: [(Server, Load); 2],
    pace: Pace,
) -> Result<()> {
    for (server, load) in &mut targets {
        load.visit_every_key(bench.duration)?;
        bench.warm_up(load)?;
        server.wait_until_quiet()?;
    }
    let targets = targets.map(RefCell::new);
    let results = bench.alternate(&targets, |target| {
        let (server, load) = &mut *target.borrow_mut();
        let measured = bench.measure(server, load, pace)?;
        server.wait_until_quiet()?;
        Ok(measured)
    })?;
    let (base, own) = (&results[0], &results[1]);
    table.row(&[names[0]], &[costs(base), vec![f64::NAN; 3]].concat())?;
    let ratios = vec![
        speed_up(own, base),
        own.ratio(base, Measured::total_cpu),
        own.ratio(base, |run| run.valkey_cpu),
    ];
    table.row(&[names[1]], &[costs(own), ratios].concat())
}
