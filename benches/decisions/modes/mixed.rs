//! This mode measures calls as a real API makes them, which meet a bucket, a quota and a sliding window at once.

use anyhow::Result;

use super::algorithms::LIMITS;
use super::throughput::{COSTS, costs, speed_up};
use crate::bench::Bench;
use crate::load::Pace;
use crate::program::Program;
use crate::reference::Tuning;
use crate::report::Table;
use crate::server::Setup;
use crate::store::Store;
use crate::workload::{Workload, rule, rule_file};

const QUOTA: &str =
    "{name: calls, unit: month, calendar: UTC, requests_per_unit: 4000000000, ledger: {}}";
const SLIDING_WINDOW: &str =
    "{algorithm: sliding_window, unit: day, requests_per_unit: 4000000000}";

pub fn run(bench: &Bench) -> Result<()> {
    let table = Table::start(
        "A bucket for each of 100,000 users, a quota for each of 10,000 tenants and one sliding window, on one Valkey",
        &format!(
            "Pace | Server | {COSTS} | p99 in ms | × the reference | Server CPU × the reference's | Valkey CPU × the reference's"
        ),
    )?;
    let workload = Workload {
        descriptors: vec![("user", 100_000), ("tenant", 10_000), ("site", 1)],
        ..Workload::many_keys()
    };
    let fixed_windows = bench.setup(Store::Valkey, workload);
    let rules = [
        ("user", LIMITS[2].1),
        ("tenant", QUOTA),
        ("site", SLIDING_WINDOW),
    ]
    .map(|(key, limit)| rule(key, "", limit));
    let headgate = Setup {
        rules: rule_file(rules.into_iter()),
        ..fixed_windows.clone()
    };

    let mut cases = vec![("Headgate", headgate.clone())];
    cases.extend(
        bench
            .on_earlier(&headgate)
            .map(|setup| ("The earlier build", setup)),
    );
    let reference_index = cases.len();
    cases.extend(bench.reference.clone().map(|path| {
        (
            "The reference, with three fixed windows",
            Setup {
                program: Program::Reference(path, Tuning::POOL_OF_THREE),
                ..fixed_windows
            },
        )
    }));
    let mut targets = cases
        .iter()
        .map(|(_, setup)| bench.warm(setup))
        .collect::<Result<Vec<_>>>()?;
    for (label, pace) in [
        ("Flat out", Pace::FlatOut),
        ("2,000 a second", Pace::Steady(2000.0)),
    ] {
        let results = bench.compare_running(&mut targets, pace)?;
        for ((name, _), rounds) in cases.iter().zip(&results) {
            let ratios = results
                .get(reference_index)
                .map_or([f64::NAN; 3], |reference| {
                    [
                        speed_up(rounds, reference),
                        rounds.ratio(reference, |run| run.server_cpu),
                        rounds.ratio(reference, |run| run.valkey_cpu),
                    ]
                });
            let p99 = rounds.median(|run| run.tally.millis(0.99));
            table.row(
                &[label, name],
                &[costs(rounds), vec![p99], ratios.into()].concat(),
            )?;
        }
    }
    Ok(())
}
