//! This mode measures what a decision costs at everyday rates, where calls are too far apart to be batched.

use anyhow::Result;

use super::algorithms::LIMITS;
use super::throughput::{COSTS, costs};
use crate::bench::Bench;
use crate::load::Pace;
use crate::report::{Table, show};
use crate::server::{Measured, Setup};
use crate::store::Store;
use crate::tally::pooled_millis;
use crate::workload::Workload;

const CALLS_A_SECOND: [f64; 2] = [2000.0, 10_000.0];
/// These keys are few enough that even the slowest server has made every counter before it is measured.
const KEYS: u64 = 10_000;

pub fn run(bench: &Bench) -> Result<()> {
    let table = Table::start(
        &format!(
            "Fixed rates on one Valkey, {} keys, against envoyproxy/ratelimit at its defaults",
            show(KEYS as f64)
        ),
        &format!(
            "Calls a second | Server | {COSTS} | p50 in ms | p99 in ms | p99 of all turns together | Server CPU × the reference's | \
             p99 × the reference's | Valkey CPU × the reference's"
        ),
    )?;
    let headgate = bench.setup(Store::Valkey, Workload::of("user", KEYS));
    let envoy_keys = Setup {
        flags: &["--key-format", "envoy"],
        ..headgate.clone()
    };
    let reference = bench.on_reference(&headgate);
    let earlier = bench.on_earlier(&headgate);
    let mut cases = vec![
        ("Headgate", headgate.clone()),
        (
            "Headgate, sliding window",
            headgate.clone().with_limit(LIMITS[1].1),
        ),
        ("Headgate, token bucket", headgate.with_limit(LIMITS[2].1)),
        ("Headgate, `--key-format envoy`", envoy_keys),
    ];
    cases.extend(earlier.map(|setup| ("The earlier build", setup)));
    let reference_index = cases.len();
    cases.extend(reference.map(|setup| (setup.program.name(), setup)));

    let mut targets = Vec::new();
    for (_, setup) in &cases {
        targets.push(setup.start()?);
    }
    for rate in CALLS_A_SECOND {
        let results = bench.compare_running(&mut targets, Pace::Steady(rate))?;
        for ((name, _), rounds) in cases.iter().zip(&results) {
            let ratio = |figure: fn(&Measured) -> f64| match results.get(reference_index) {
                Some(reference) => rounds.ratio(reference, figure),
                None => f64::NAN,
            };
            let figures = vec![
                rounds.median(|run| run.tally.millis(0.5)),
                rounds.median(|run| run.tally.millis(0.99)),
                // A pause that comes in only a few turns shows here, and not in the median.
                pooled_millis(rounds.0.iter().map(|run| &run.tally), 0.99),
                ratio(|run| run.server_cpu),
                ratio(|run| run.tally.millis(0.99)),
                ratio(|run| run.valkey_cpu),
            ];
            table.row(&[&show(rate), name], &[costs(rounds), figures].concat())?;
        }
    }
    Ok(())
}
