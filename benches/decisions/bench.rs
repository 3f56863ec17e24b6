//! What every mode measures with.

use std::time::Duration;

use anyhow::{Result, ensure};

use crate::load::{Load, Pace};
use crate::report::Rounds;
use crate::server::{Measured, Program, Server, Setup};
use crate::store::Store;
use crate::workload::Workload;

pub struct Bench {
    pub headgate: Program,
    pub limitador: Option<Program>,
    /// Servers get the first. The load and Valkey share the last.
    pub cores: Vec<usize>,
    /// Of one measurement.
    pub duration: Duration,
    pub rounds: usize,
    pub counters: u64,
}

impl Bench {
    pub fn setup(&self, store: Store, workload: Workload) -> Setup {
        Setup::new(self.headgate.clone(), store, workload, self.cores[0])
    }

    /// Headgate, the empty handler, and Limitador if it was given.
    pub fn rivals(&self, store: Store, workload: &Workload) -> Vec<Setup> {
        let programs = [self.headgate.clone(), Program::Baseline].into_iter().chain(self.limitador.clone());
        programs.map(|program| Setup::new(program, store, workload.clone(), self.cores[0])).collect()
    }

    /// Runs each case once a round, so that a change in the machine's speed falls on all alike.
    pub fn alternate<C, T>(&self, cases: &[C], mut run: impl FnMut(&C) -> Result<T>) -> Result<Vec<Rounds<T>>> {
        let mut results: Vec<_> = cases.iter().map(|_| Rounds(Vec::new())).collect();
        for round in 0..self.rounds {
            for index in (0..cases.len()).map(|index| (index + round) % cases.len()) {
                results[index].0.push(run(&cases[index])?);
            }
        }
        Ok(results)
    }

    /// Starts a server and takes it past its first connections, scripts and allocations.
    pub fn warm(&self, setup: &Setup) -> Result<(Server, Load)> {
        let (server, mut load) = setup.start()?;
        load.run(Pace::FlatOut, (self.duration / 3).min(Duration::from_secs(1)))?;
        Ok((server, load))
    }

    /// Measures calls that must all be counted and allowed.
    pub fn measure(&self, server: &Server, load: &mut Load, pace: Pace) -> Result<Measured> {
        let measured = server.measure(|| load.run(pace, self.duration))?;
        ensure!(measured.tally.refused == 0, "a limit was reached, so the run is not the one intended");
        ensure!(server.has_counted()?, "the calls met no rule");
        Ok(measured)
    }

    pub fn flat_out(&self, setup: &Setup) -> Result<Measured> {
        let (server, mut load) = self.warm(setup)?;
        self.measure(&server, &mut load, Pace::FlatOut)
    }

    /// The most decisions a second, from a short run.
    pub fn top_rate(&self, setup: &Setup) -> Result<f64> {
        Ok(self.warm(setup)?.1.run(Pace::FlatOut, self.duration.min(Duration::from_secs(3)))?.rate())
    }
}
