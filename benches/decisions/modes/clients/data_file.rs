//! This mode measures how long one node takes to start with a large SQLite file, and whether the file keeps growing.

use std::time::Instant;

use anyhow::Result;

use super::records::{check_records, start_ready, wait_for_records};
use super::{KEY, LIMIT_NAME, PRO, setup};
use crate::bench::Bench;
use crate::json_api::PAGE;
use crate::load::{Callers, Pace};
use crate::modes::MEBIBYTE;
use crate::report::{Table, show};
use crate::server::{Server, Setup};
use crate::store::{DATA_FILE, Store};
use crate::workload::{Workload, name};

pub fn run(bench: &Bench) -> Result<()> {
    let table = Table::start(
        &format!(
            "One node with {} records and as many rows",
            show(bench.counters as f64)
        ),
        "MiB on disk | After two more calls of each client | Seconds until ready after a kill | Resident MiB",
    )?;
    let setup = Setup {
        flags: &["--max-memory", "2GiB"],
        ..setup(bench, Store::Sqlite, ", ledger: {}")
    };
    let (mut server, _) = start_ready(&setup)?;
    for first in (0..bench.counters).step_by(PAGE as usize) {
        let values: Vec<_> = (first..bench.counters.min(first + PAGE))
            .map(name)
            .collect();
        server.http.set_plan(KEY, &values, PRO.name)?;
    }
    let mut everyone = server.connect(&Workload::of(KEY, bench.counters), Callers::BUSY)?;
    let mut size_after = |calls| {
        everyone.send(Pace::Steady(30_000.0), calls)?;
        // A listing waits for the ledger to be written.
        server.http.ledger_page(LIMIT_NAME, "")?;
        size_on_disk(&server)
    };
    let (first, later) = (size_after(bench.counters)?, size_after(2 * bench.counters)?);

    server.process.kill();
    let started = Instant::now();
    server.process.restart()?;
    wait_for_records(&server)?;
    let seconds = started.elapsed().as_secs_f64();
    check_records(&server, bench.counters)?;
    table.row(
        &[],
        &[
            first,
            later,
            seconds,
            server.process.resident_bytes()? / MEBIBYTE,
        ],
    )
}

/// The file and its write-ahead log, in MiB.
fn size_on_disk(server: &Server) -> Result<f64> {
    let length = |suffix| {
        std::fs::metadata(
            server
                .process
                .folder
                .path()
                .join(format!("{DATA_FILE}{suffix}")),
        )
        .map(|file| file.len())
    };
    Ok((length("")? + length("-wal")?) as f64 / MEBIBYTE)
}
