//! The benchmark measures Headgate, and compares it with other rate limiters whose binaries it is given.
//! It runs only on Linux. docs/performance.md describes each mode.

mod api;
mod baseline;
mod bench;
mod connection;
mod envoy;
mod gubernator;
mod json_api;
mod load;
mod messages;
mod modes;
mod process;
mod program;
mod reference;
mod relay;
mod report;
mod server;
mod stalls;
mod store;
mod tally;
mod workload;

#[allow(dead_code, clippy::all)]
mod wire {
    include!(concat!(env!("OUT_DIR"), "/stock/wire.rs"));
}

use std::net::SocketAddr;
use std::num::{NonZeroU16, NonZeroU32};
use std::path::{PathBuf, absolute};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};

use crate::bench::Bench;
use crate::modes::Mode;
use crate::program::Program;
use crate::store::Store;

/// The empty handler runs in this binary, and uses the same allocator as Headgate so that the two compare fairly.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Starts servers on loopback, puts load on them and prints medians as Markdown.
#[derive(Parser)]
#[command(bin_name = "cargo bench --bench decisions --")]
struct Args {
    /// What to measure [default: all but soak]
    modes: Vec<Mode>,
    /// A limitador-server binary to compare with
    #[arg(long, value_name = "PATH")]
    limitador: Option<PathBuf>,
    /// An envoyproxy/ratelimit binary to compare with, in mixed, features, peers, rates and envoy
    #[arg(long, value_name = "PATH")]
    reference: Option<PathBuf>,
    /// A Gubernator binary to compare with, in peers
    #[arg(long, value_name = "PATH")]
    gubernator: Option<PathBuf>,
    /// An earlier Headgate binary to compare with, in mixed, throughput, algorithms and rates
    #[arg(long, value_name = "PATH")]
    earlier: Option<PathBuf>,
    /// The Headgate binary to measure
    #[arg(long, value_name = "PATH", default_value = env!("CARGO_BIN_EXE_headgate"))]
    headgate: PathBuf,
    /// In modes that measure several stores, measure only this one; may be repeated
    #[arg(long = "store", value_name = "STORE")]
    stores: Vec<Store>,
    /// The length of one measurement [default: 3; pauses and outage 10, overload 30, soak 600]
    #[arg(long, value_name = "N")]
    seconds: Option<NonZeroU16>,
    /// How often each measurement is taken; footprint, overload and soak run once
    #[arg(long, value_name = "N", default_value = "3")]
    rounds: NonZeroU16,
    /// How many counters, records or ledger rows to create, in the modes that measure scale
    #[arg(long, value_name = "N", default_value = "1000000")]
    counters: NonZeroU32,
    /// The benchmark starts itself with this flag to run the empty handler.
    #[arg(long, hide = true)]
    serve_baseline: Option<SocketAddr>,
    /// Cargo passes this flag to every benchmark.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    let mut args = Args::parse();
    if let Some(address) = args.serve_baseline {
        return baseline::serve(address);
    }
    if args.modes.is_empty() {
        args.modes.extend(
            Mode::value_variants()
                .iter()
                .filter(|&&mode| mode != Mode::Soak),
        );
    }
    let cores = process::cores()?;
    ensure!(
        cores.len() > 1,
        "the benchmark needs two cores: one for the server, and one for the load and Valkey"
    );
    let (first, last) = (cores[0], cores[cores.len() - 1]);
    process::pin(&[last])?;
    report::note(&format!(
        "The server has core {first}. The load and Valkey share core {last}. CPU is in µs a decision. Rounds: {}. \
         Figures are their medians, and counts of calls are their totals.",
        args.rounds
    ))?;
    if cfg!(debug_assertions) {
        report::note(
            "**This is a debug build of the benchmark, so the empty handler is slow, and the load may be.**",
        )?;
    }
    // Servers run in folders of their own, so their paths must not be relative.
    let given = |path: &Option<PathBuf>| path.as_ref().map(absolute).transpose();
    let mut failed = Vec::new();
    for &mode in &args.modes {
        let seconds = args.seconds.map_or(mode.seconds(), NonZeroU16::get);
        let bench = Bench {
            headgate: Program::Headgate(absolute(&args.headgate)?),
            limitador: given(&args.limitador)?.map(Program::Limitador),
            reference: given(&args.reference)?,
            gubernator: given(&args.gubernator)?,
            earlier: given(&args.earlier)?.map(Program::Headgate),
            stores: args.stores.clone(),
            cores: cores.clone(),
            duration: Duration::from_secs(seconds.into()),
            rounds: args.rounds.get().into(),
            counters: args.counters.get().into(),
        };
        let started = Instant::now();
        // A full run takes many minutes, so the other modes still run after one has failed.
        match mode.run(&bench) {
            Ok(()) => report::note(&format!("{mode:?} took {} s.", started.elapsed().as_secs()))?,
            Err(error) => {
                report::note(&format!("**{mode:?} failed:** {error:#}"))?;
                failed.push(mode);
            }
        }
    }
    ensure!(failed.is_empty(), "these modes failed: {failed:?}");
    Ok(())
}
