//! This mode measures what each algorithm costs.

use anyhow::Result;

use super::throughput::{COSTS, costs, speed_up};
use crate::bench::Bench;
use crate::report::Table;
use crate::store::Store;
use crate::workload::Workload;

/// No run fills these limits. The bucket refills slowly, so that its counter does not expire between calls.
pub const LIMITS: [(&str, &str); 4] = [
    ("Fixed window", "{unit: day, requests_per_unit: 100000}"),
    (
        "Sliding window",
        "{algorithm: sliding_window, unit: day, requests_per_unit: 100000}",
    ),
    (
        "Token bucket",
        "{algorithm: token_bucket, unit: day, requests_per_unit: 100, burst: 100000}",
    ),
    (
        "Sliding log",
        "{algorithm: sliding_log, unit: day, requests_per_unit: 100000}",
    ),
];

pub fn run(bench: &Bench) -> Result<()> {
    let columns = format!("Store | Algorithm | {COSTS} | × the fixed window | × the earlier build");
    let table = Table::start("Algorithms, flat out, 100,000 keys", &columns)?;
    let cluster = Some(Store::Cluster).filter(|&store| bench.measures(store));
    for store in bench.usual_stores().chain(cluster) {
        let setup = bench.setup(store, Workload::many_keys());
        let current = LIMITS.map(|(_, limit)| setup.clone().with_limit(limit));
        let mut setups = current.to_vec();
        setups.extend(current.iter().filter_map(|setup| bench.on_earlier(setup)));
        let results = bench.compare(&setups)?;
        for (index, (name, _)) in LIMITS.iter().enumerate() {
            let rounds = &results[index];
            let earlier = results.get(LIMITS.len() + index);
            let ratios = vec![
                speed_up(rounds, &results[0]),
                earlier.map_or(f64::NAN, |earlier| speed_up(rounds, earlier)),
            ];
            table.row(&[store.name(), name], &[costs(rounds), ratios].concat())?;
        }
    }
    Ok(())
}
