//! This mode measures what listing the ledger does to memory and to other calls.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::records::start_ready;
use super::{KEY, LIMIT_NAME, setup};
use crate::bench::Bench;
use crate::load::{Callers, ENVOY_TIMEOUT, Pace};
use crate::modes::MEBIBYTE;

use crate::report::{Table, show};
use crate::server::{Server, Setup};
use crate::store::Store;
use crate::workload::Workload;

const CALLS_A_SECOND: f64 = 2000.0;

pub fn run(bench: &Bench) -> Result<()> {
    let table = Table::start(
        &format!(
            "Listing the ledger, beside {} calls a second; times in ms",
            show(CALLS_A_SECOND)
        ),
        "Store | During | Rows | Seconds | Most resident MiB | p50 | p99 | Longest | Calls past 20 ms | Failed calls",
    )?;
    for store in bench.usual_stores() {
        // The memory store's ledgers get a tenth of the memory, which by default is too little for a million rows.
        let setup = Setup {
            flags: &["--max-memory", "2GiB"],
            ..setup(bench, store, ", ledger: {keep: 3}")
        };
        let (server, _) = start_ready(&setup)?;
        listing(bench, &table, store, &server)?;
    }
    Ok(())
}

fn listing(bench: &Bench, table: &Table, store: Store, server: &Server) -> Result<()> {
    let mut everyone = server.connect(&Workload::of(KEY, bench.counters), Callers::BUSY)?;
    let filled = everyone.send(Pace::FlatOut, bench.counters)?;
    server.wait_until_quiet()?;

    // These calls go on through the same clients, so they add no rows.
    let pace = Pace::Steady(CALLS_A_SECOND);
    let calm = everyone.run(pace, bench.duration)?;
    let resident_before = server.process.resident_bytes()?;
    let mut listed = Listed::default();
    let busy = everyone.during(pace, || {
        listed = list(server)?;
        Ok(())
    })?;

    let cases = [
        ("No listing", f64::NAN, calm.elapsed, resident_before, &calm),
        (
            "The listing",
            listed.rows as f64,
            listed.elapsed,
            listed.most_resident,
            &busy,
        ),
    ];
    for (name, rows, elapsed, resident, tally) in cases {
        ensure!(tally.refused == 0, "a limit was reached");
        let figures = [
            rows,
            elapsed.as_secs_f64(),
            resident / MEBIBYTE,
            tally.millis(0.5),
            tally.millis(0.99),
            tally.millis(1.0),
            tally.later_than(ENVOY_TIMEOUT),
            tally.undecided(),
        ];
        table.row(&[store.name(), name], &figures)?;
    }
    // A call that failed may or may not have made its row.
    ensure!(
        (filled.allowed..=bench.counters).contains(&listed.rows),
        "the ledger has {} rows for {} clients",
        listed.rows,
        filled.allowed
    );
    let has_failures = filled.undecided() + calm.undecided() + busy.undecided() > 0.0;
    ensure!(
        has_failures || !listed.incomplete,
        "the ledger says that it is incomplete"
    );
    Ok(())
}

#[derive(Default)]
struct Listed {
    rows: u64,
    incomplete: bool,
    elapsed: Duration,
    /// The high-water mark was set while the rows were made, so memory is read after each page instead.
    most_resident: f64,
}

fn list(server: &Server) -> Result<Listed> {
    let (started, mut listed, mut token) = (Instant::now(), Listed::default(), String::new());
    loop {
        let page = server.http.ledger_page(LIMIT_NAME, &token)?;
        listed.rows += page.rows.len() as u64;
        listed.incomplete |= page.gaps.iter().any(|gap| gap["cause"] != "began");
        listed.most_resident = listed.most_resident.max(server.process.resident_bytes()?);
        token = page.next_page_token.unwrap_or_default();
        if token.is_empty() {
            listed.elapsed = started.elapsed();
            return Ok(listed);
        }
    }
}
