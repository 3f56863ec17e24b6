//! How matching and loading grow with the number of rules.

use anyhow::Result;

use crate::bench::Bench;
use crate::load::Pace;
use crate::report::{Table, show};
use crate::server::Setup;
use crate::store::Store;
use crate::workload::{ADDRESS, NAME, Workload, cidr_rules, exact_rules, rule_file};

const COUNTS: [u64; 3] = [100, 10_000, 100_000];

pub fn run(bench: &Bench) -> Result<()> {
    let table = Table::start(
        "Rules, in memory, flat out, with calls spread over all of them",
        "Kind | Rules | Decisions a second | Server CPU | CPU × that of 100 | Start-up in ms | µs for each further rule",
    )?;
    for (kind, shape) in [("Exact", NAME), ("CIDR", ADDRESS)] {
        let results = bench.alternate(&COUNTS, |&count| {
            let rules = match shape {
                NAME => rule_file(exact_rules("client", count)),
                _ => rule_file(cidr_rules("client", count)),
            };
            let workload = Workload { shape, ..Workload::of("client", count) };
            let (server, mut load) = Setup { rules, ..bench.setup(Store::Memory, workload) }.start()?;
            // The first call to a rule sets up its metrics.
            load.send(Pace::FlatOut, COUNTS[2])?;
            Ok((bench.measure(&server, &mut load, Pace::FlatOut)?, server.startup))
        })?;
        let cpu = |index: usize| results[index].median(|(run, _)| run.server_cpu);
        let millis = |index: usize| results[index].median(|(_, startup)| startup.as_secs_f64() * 1e3);
        for (index, count) in COUNTS.into_iter().enumerate() {
            let rate = results[index].median(|(run, _)| run.tally.rate());
            let each = (millis(index) - millis(0)) * 1e3 / (count - COUNTS[0]) as f64;
            table.row(&[kind, &show(count as f64)], &[rate, cpu(index), cpu(index) / cpu(0), millis(index), each])?;
        }
    }
    Ok(())
}
