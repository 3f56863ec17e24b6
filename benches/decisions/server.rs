//! A setup describes a server and its load. Starting it gives a server that can be measured.

use std::fs;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tempfile::TempDir;

use crate::json_api::JsonApi;
use crate::load::{Callers, Load, Pace};
use crate::process::{Process, wait_until};
use crate::program::{self, Ports, Program, RULES};
use crate::store::{self, Store};
use crate::tally::Tally;
use crate::workload::{ROOMY, Workload};

/// New rules are written to this file first, so that Headgate never reads half of them.
const DRAFT: &str = "draft";
/// Servers get this long to free memory before it is read.
const SETTLING: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Setup {
    pub program: Program,
    pub store: Store,
    pub workload: Workload,
    pub callers: Callers,
    pub cores: Vec<usize>,
    /// Headgate and the reference get this text as their rule file.
    pub rules: String,
    /// Headgate gets this as `--on-store-failure`.
    pub policy: &'static str,
    /// Headgate gets these after the flags that every run needs.
    pub flags: &'static [&'static str],
    /// Each pair is the name and the text of a file that the flags refer to.
    pub files: Vec<(&'static str, String)>,
}

impl Setup {
    pub fn new(program: Program, store: Store, workload: Workload, core: usize) -> Self {
        Self {
            store: if program == Program::Baseline {
                Store::Memory
            } else {
                store
            },
            program,
            rules: workload.rules(ROOMY),
            workload,
            callers: Callers::BUSY,
            cores: vec![core],
            policy: "error",
            flags: &[],
            files: Vec::new(),
        }
    }

    pub fn with_limit(self, limit: &str) -> Self {
        Self {
            rules: self.workload.rules(limit),
            ..self
        }
    }

    /// Starts the server with a store of its own.
    pub fn start(&self) -> Result<(Server, Load)> {
        let (primaries, store_url) = self.store.start()?;
        let (server, load) = self.start_on(&store_url)?;
        Ok((
            Server {
                primaries,
                ..server
            },
            load,
        ))
    }

    /// Starts the server on a store that is running already. Its `primaries` are left empty.
    pub fn start_on(&self, store_url: &str) -> Result<(Server, Load)> {
        let (folder, ports) = (TempDir::new()?, Ports::reserve()?);
        let command = program::command(self, folder.path(), &ports, store_url)?;
        let started = Instant::now();
        let process = Process::start(command, folder, ports.grpc, &self.cores)?;
        let server = Server {
            process,
            primaries: Vec::new(),
            store_url: store_url.into(),
            startup: started.elapsed(),
            http: JsonApi(ports.http),
            program: self.program.clone(),
        };
        let mut load = server.connect(&self.workload, self.callers)?;
        if self.program.listens_before_ready() {
            wait_until("a first decision", Duration::from_millis(10), || {
                Ok(load.send(Pace::FlatOut, 1)?.decided() > 0.0)
            })?;
        }
        Ok((server, load))
    }
}

pub struct Server {
    pub process: Process,
    pub primaries: Vec<Process>,
    pub store_url: String,
    /// The server took this long to start listening.
    pub startup: Duration,
    /// Only Headgate has this API.
    pub http: JsonApi,
    program: Program,
}

/// The CPU figures are in microseconds a decision.
pub struct Measured {
    pub tally: Tally,
    pub server_cpu: f64,
    /// This is NaN if there is no Valkey.
    pub valkey_cpu: f64,
}

impl Measured {
    pub fn load_cpu(&self) -> f64 {
        self.tally.load_cpu_seconds * 1e6 / self.tally.decided()
    }

    /// Returns the percentage of one core that the server used. Near 100, the server is what limited the rate.
    pub fn server_busy(&self) -> f64 {
        self.server_cpu * self.tally.rate() / 1e4
    }

    /// Adds the server's CPU and Valkey's, if there is a Valkey.
    pub fn total_cpu(&self) -> f64 {
        if self.valkey_cpu.is_nan() {
            self.server_cpu
        } else {
            self.server_cpu + self.valkey_cpu
        }
    }
}

impl Server {
    pub fn connect(&self, workload: &Workload, callers: Callers) -> Result<Load> {
        Load::connect(
            self.process.port.address,
            self.program.api(),
            workload,
            callers,
        )
    }

    pub fn measure(&self, run: impl FnOnce() -> Result<Tally>) -> Result<Measured> {
        let (before, tally, after) = (self.cpu_seconds()?, run()?, self.cpu_seconds()?);
        ensure!(
            tally.decided() > 0.0,
            "{} decided nothing",
            self.program.name()
        );
        let [server_cpu, valkey_cpu] =
            [0, 1].map(|at| (after[at] - before[at]) * 1e6 / tally.decided());
        let valkey_cpu = if self.primaries.is_empty() {
            f64::NAN
        } else {
            valkey_cpu
        };
        Ok(Measured {
            tally,
            server_cpu,
            valkey_cpu,
        })
    }

    /// Waits until the server has written what its calls left, since that would slow the next server on its core.
    pub fn wait_until_quiet(&self) -> Result<()> {
        const SPAN: Duration = Duration::from_millis(500);
        wait_until("the server to go quiet", Duration::ZERO, || {
            let before = self.process.cpu_seconds()?;
            thread::sleep(SPAN);
            Ok(self.process.cpu_seconds()? - before < SPAN.as_secs_f64() / 20.0)
        })
    }

    /// Returns the CPU time so far of the server, and then of all its primaries together.
    pub fn cpu_seconds(&self) -> Result<[f64; 2]> {
        let valkey = self
            .primaries
            .iter()
            .map(Process::cpu_seconds)
            .sum::<Result<_>>()?;
        Ok([self.process.cpu_seconds()?, valkey])
    }

    /// A call that meets no rule is also allowed, and faster, so a run must check that counters exist.
    /// Only Headgate shows the counters in its memory. For other servers without a Valkey, this returns true.
    pub fn has_counted(&self) -> Result<bool> {
        if self.primaries.is_empty() && !matches!(self.program, Program::Headgate(_)) {
            return Ok(true);
        }
        Ok(self.counters()? > 0.0)
    }

    /// Returns the number of keys in Valkey, or else of counters in Headgate's memory.
    pub fn counters(&self) -> Result<f64> {
        if self.primaries.is_empty() {
            return self.http.metric("headgate_counters");
        }
        Ok(self.keys()?.iter().sum())
    }

    /// Returns how many keys each primary holds.
    pub fn keys(&self) -> Result<Vec<f64>> {
        self.primaries.iter().map(store::keys).collect()
    }

    pub fn draft_rules(&self, rules: &str) -> Result<()> {
        Ok(fs::write(self.process.folder.path().join(DRAFT), rules)?)
    }

    /// Replaces Headgate's rule file with the draft, in one step.
    pub fn publish_rules(&self) -> Result<()> {
        let folder = self.process.folder.path();
        Ok(fs::rename(folder.join(DRAFT), folder.join(RULES))?)
    }
}

/// Keeps all these servers lightly busy for a few seconds, before their memory is read.
/// The allocator and Valkey free the old copy of a table that has grown only later, and only while they have work.
pub fn let_memory_settle<'a>(servers: impl IntoIterator<Item = &'a Server>) -> Result<()> {
    thread::scope(|scope| {
        let mut runs = Vec::new();
        for server in servers {
            let mut load = server.connect(&Workload::hot_key(), Callers::BUSY)?;
            runs.push(scope.spawn(move || load.run(Pace::Steady(1000.0), SETTLING)));
        }
        for run in runs {
            run.join().expect("the load panicked")?;
        }
        Ok(())
    })
}
