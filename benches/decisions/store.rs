//! A store is where a server keeps its counters. This file starts the Valkey servers for one, and reads their figures.

use std::time::Duration;

use anyhow::{Result, ensure};
use tempfile::TempDir;

use crate::process::{Port, Process, cores, number_after, tool, wait_until};

pub const DATA_FILE: &str = "headgate.db";
const SLOTS: [&str; 3] = ["0 5460", "5461 10922", "10923 16383"];

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Store {
    Memory,
    #[value(skip)]
    Sqlite,
    Valkey,
    /// This is one Valkey behind a relay, which makes each round trip take this long.
    #[value(skip)]
    Distant(Duration),
    Cluster,
}

impl Store {
    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "Memory",
            Self::Sqlite => "SQLite",
            Self::Valkey | Self::Distant(_) => "Valkey",
            Self::Cluster => "Cluster of 3",
        }
    }

    /// Starts the store's primaries on the load's core, and returns them with the store's URL.
    pub fn start(self) -> Result<(Vec<Process>, String)> {
        let (primaries, scheme) = match self {
            Self::Memory => return Ok((Vec::new(), "memory".into())),
            Self::Sqlite => return Ok((Vec::new(), format!("sqlite:{DATA_FILE}"))),
            Self::Valkey | Self::Distant(_) => (vec![valkey(&[])?], "redis"),
            Self::Cluster => (cluster()?, "redis-cluster"),
        };
        let address = match self {
            Self::Distant(round_trip) => {
                crate::relay::start(primaries[0].port.address, round_trip)?
            }
            _ => primaries[0].port.address,
        };
        let url = format!("{scheme}://{address}");
        Ok((primaries, url))
    }
}

/// Returns one field of Valkey's `INFO`.
pub fn statistic(primary: &Process, name: &str) -> Result<f64> {
    number_after(&format!("\n{name}:"), &ask(primary, "INFO")?)
}

pub fn keys(primary: &Process) -> Result<f64> {
    number_after(":", &ask(primary, "DBSIZE")?)
}

/// Returns the bytes that this Valkey has read and written so far.
pub fn traffic(primary: &Process) -> Result<f64> {
    let stats = ask(primary, "INFO stats")?;
    Ok(number_after("\ntotal_net_input_bytes:", &stats)?
        + number_after("\ntotal_net_output_bytes:", &stats)?)
}

/// Makes Valkey forget the commands so far, and report the longest time of each from now on.
pub fn start_timing_commands(primary: &Process) -> Result<()> {
    ask(primary, "CONFIG SET latency-tracking-info-percentiles 100")?;
    ask(primary, "CONFIG RESETSTAT")?;
    Ok(())
}

/// Returns the longest that one command or script has held Valkey since `start_timing_commands`.
pub fn longest_command(primary: &Process) -> Result<Duration> {
    let mut micros = 0.0_f64;
    for line in ask(primary, "INFO latencystats")?.lines() {
        if line.starts_with("latency_percentiles_usec_") {
            micros = micros.max(number_after("p100=", line)?);
        }
    }
    ensure!(micros > 0.0, "Valkey timed no command");
    Ok(Duration::from_secs_f64(micros / 1e6))
}

fn ask(primary: &Process, command: &str) -> Result<String> {
    let reply = primary.port.ask(&format!("{command}\r\nQUIT\r\n"))?;
    ensure!(!reply.starts_with('-'), "Valkey refused {command}: {reply}");
    Ok(reply)
}

fn valkey(args: &[&str]) -> Result<Process> {
    let (mut command, port) = (tool("valkey-server")?, Port::reserve()?);
    command
        .args([
            "--bind",
            "127.0.0.1",
            "--port",
            &port.number(),
            "--save",
            "",
        ])
        .args(args);
    Process::start(command, TempDir::new()?, port, &cores()?)
}

fn cluster() -> Result<Vec<Process>> {
    let (mut primaries, buses) = (
        Vec::new(),
        [Port::reserve()?, Port::reserve()?, Port::reserve()?],
    );
    for (slots, bus) in SLOTS.iter().zip(&buses) {
        let primary = valkey(&["--cluster-enabled", "yes", "--cluster-port", &bus.number()])?;
        ask(&primary, &format!("CLUSTER ADDSLOTSRANGE {slots}"))?;
        for (known, bus) in primaries.iter().zip(&buses) {
            let Process { port, .. } = known;
            ask(
                &primary,
                &format!("CLUSTER MEET 127.0.0.1 {} {}", port.number(), bus.number()),
            )?;
        }
        primaries.push(primary);
    }
    for primary in &primaries {
        let formed = || Ok(ask(primary, "CLUSTER INFO")?.contains("cluster_state:ok"));
        wait_until("the cluster to form", Duration::from_millis(50), formed)?;
    }
    Ok(primaries)
}
