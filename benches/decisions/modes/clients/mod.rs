//! The modes for clients' records and for the ledger share these rules and plans.

pub mod data_file;
pub mod ledger;
pub mod records;
mod replicas;

use crate::bench::Bench;
use crate::server::Setup;
use crate::store::Store;
use crate::workload::Workload;

const KEY: &str = "user";
const LIMIT_NAME: &str = "calls";

/// No run fills a plan. Each has a size of its own, so `usage` shows which one a replica applies.
#[derive(Clone, Copy)]
struct Plan {
    name: &'static str,
    size: u64,
}

const PRO: Plan = Plan {
    name: "pro",
    size: 2_000_000_000,
};
const ENTERPRISE: Plan = Plan {
    name: "enterprise",
    size: 3_000_000_000,
};

/// The calls come from 100,000 of the clients. `fields` are added to the limit, and each starts with a comma.
fn setup(bench: &Bench, store: Store, fields: &str) -> Setup {
    let limit = format!("{{name: {LIMIT_NAME}, unit: day, requests_per_unit: 4000000000{fields}}}");
    let mut setup = bench
        .setup(store, Workload::of(KEY, bench.counters.min(100_000)))
        .with_limit(&limit);
    setup.rules += &format!("client_keys: [{KEY}]\nplans:\n");
    for Plan { name, size } in [PRO, ENTERPRISE] {
        setup.rules += &format!("  {name}: {{{LIMIT_NAME}: {size}}}\n");
    }
    setup
}
