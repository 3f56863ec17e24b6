//! This mode measures what a reserve and its settle cost, compared with plain decisions.

use anyhow::{Result, ensure};

use super::throughput::{COSTS, costs};
use crate::bench::Bench;
use crate::load::{Callers, Load, Pace};
use crate::report::{Rounds, Table, show};
use crate::server::{Measured, Server};
use crate::store::Store;
use crate::workload::{FIRST_NAME, Workload};

/// How many reservations are kept open, and how many clients share them.
#[derive(Clone, Copy)]
struct Case {
    open: usize,
    clients: usize,
}

const CASES: [Case; 3] = [
    Case {
        open: 5,
        clients: 1,
    },
    Case {
        open: 10_000,
        clients: 1,
    },
    Case {
        open: 10_000,
        clients: 1000,
    },
];
/// Each call in flight can hold one slot more than those that are kept open.
const IN_FLIGHT: usize = Callers::BUSY.connections * Callers::BUSY.streams;
/// The load sends as many settles as reserves, and the tally counts each as a decision.
const CALLS_A_RESERVATION: f64 = 2.0;

pub fn run(bench: &Bench) -> Result<()> {
    for store in bench.usual_stores() {
        // Valkey adds up a batch's plain calls for one key in one step, so both kinds of plain call are compared.
        let plain = [
            ("one key", Workload::hot_key()),
            ("100,000 keys", Workload::many_keys()),
        ];
        let mut targets = Vec::new();
        for (_, workload) in &plain {
            targets.push(bench.warm(&bench.setup(store, workload.clone()))?);
        }
        for case in CASES {
            targets.push(start_with_open(bench, store, case)?);
        }
        let results = bench.take_turns(&mut targets, Pace::FlatOut)?;
        let (plain_results, reserved_results) = results.split_at(plain.len());
        let (plain_targets, reserved_targets) = targets.split_at(plain.len());

        let table = Table::start(
            &format!(
                "{}: reserves and settles, flat out, each counted as a decision",
                store.name()
            ),
            &format!("Calls | {COSTS}"),
        )?;
        for (((keys, _), (server, _)), rounds) in plain.iter().zip(plain_targets).zip(plain_results)
        {
            ensure!(server.has_counted()?, "the plain calls met no rule");
            table.row(&[&format!("Plain, {keys}")], &costs(rounds))?;
        }
        for ((case, (server, _)), rounds) in CASES
            .into_iter()
            .zip(reserved_targets)
            .zip(reserved_results)
        {
            ensure!(
                rounds.total(|run| run.tally.refused as f64) == 0.0,
                "a reserve was refused, so settles are not freeing their slots"
            );
            check_open(server, case)?;
            let name = format!("{}, and up to {IN_FLIGHT} more in flight", case.name());
            table.row(&[&name], &costs(rounds))?;
        }

        let table = Table::start(
            &format!(
                "{}: the cost of a reserve and its settle, in plain decisions",
                store.name()
            ),
            "Reservations | Plain decisions on | By rate | By server CPU | By Valkey CPU | By the CPU of both",
        )?;
        for (case, reserved) in CASES.into_iter().zip(reserved_results) {
            for ((keys, _), plain) in plain.iter().zip(plain_results) {
                table.row(&[&case.name(), keys], &in_plain_decisions(reserved, plain))?;
            }
        }
    }
    Ok(())
}

fn in_plain_decisions(reserved: &Rounds<Measured>, plain: &Rounds<Measured>) -> [f64; 4] {
    let ratios = [
        reserved.ratio(plain, |run| run.tally.rate().recip()),
        reserved.ratio(plain, |run| run.server_cpu),
        reserved.ratio(plain, |run| run.valkey_cpu),
        reserved.ratio(plain, Measured::total_cpu),
    ];
    ratios.map(|ratio| CALLS_A_RESERVATION * ratio)
}

impl Case {
    fn name(self) -> String {
        let open = show(self.open as f64);
        match self.clients {
            1 => format!("{open} kept open by one client"),
            clients => format!("{open} kept open by {} clients", show(clients as f64)),
        }
    }

    fn open_for_each(self) -> usize {
        self.open / self.clients
    }
}

fn start_with_open(bench: &Bench, store: Store, case: Case) -> Result<(Server, Load)> {
    let workload = Workload {
        open_reservations: Some(case.open),
        ..Workload::of("user", case.clients as u64)
    };
    // There is little room to spare, so that settles which free nothing soon show as refusals.
    let max = case.open_for_each() + 2 * IN_FLIGHT;
    let setup = bench.setup(store, workload).with_limit(&format!(
        "{{name: streams, algorithm: in_flight, max: {max}}}"
    ));
    let (server, mut load) = setup.start()?;
    load.send(Pace::FlatOut, case.open as u64)?;
    bench.warm_up(&mut load)?;
    check_open(&server, case)?;
    Ok((server, load))
}

fn check_open(server: &Server, case: Case) -> Result<()> {
    let used = server.http.usage("user", &[FIRST_NAME.into()])?[0].used;
    // Answers come in any order, so one of several clients can be a reservation short.
    let least = case.open_for_each() - usize::from(case.clients > 1);
    ensure!(
        used >= least as u64,
        "{used} slots are taken, and at least {least} should be"
    );
    Ok(())
}
