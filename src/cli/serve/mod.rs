//! `headgate serve`: turns flags and variables into the server's settings.

mod answers;
mod ignored;
mod listeners;
mod redis;
mod rules;
mod store;
mod telemetry;

use std::io::Write;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{bail, ensure};

pub use self::store::Args as StoreArgs;
use super::value;
use crate::memory_limit::MemoryLimit;
use crate::rules::Problems;
use crate::server::{self, Settings};
use crate::store::Capacity;
use crate::telemetry::logs;
use crate::tls::Identity;

/// Run the server (the default)
#[derive(clap::Args)]
#[group(skip)]
#[command(mut_args = value::conventions)]
pub struct Args {
    #[command(flatten)]
    rules: rules::Args,
    #[command(flatten)]
    store: store::Args,
    #[command(flatten)]
    answers: answers::Args,
    #[command(flatten)]
    listeners: listeners::Args,
    #[command(flatten)]
    process: Process,
    #[command(flatten)]
    telemetry: telemetry::Args,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Process")]
struct Process {
    /// Worker threads [default: one for each CPU that the process may use]
    #[arg(long, env = "HEADGATE_THREADS", value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// The memory to stay within, such as 512MiB or 2GiB [default: 512MiB, or the container's limit if lower]
    #[arg(long, env = "HEADGATE_MAX_MEMORY", value_name = "SIZE", value_parser = memory_limit)]
    max_memory: Option<MemoryLimit>,
    /// How long to keep serving, reported unhealthy, after a signal to stop [default: 5s on SIGTERM, 0 on Ctrl-C]
    #[arg(long, env = "HEADGATE_DRAIN_DELAY", value_name = "DURATION", value_parser = value::duration)]
    drain_delay: Option<Duration>,
    /// How long calls under way may take after that
    #[arg(
        long,
        env = "HEADGATE_DRAIN_TIMEOUT",
        value_name = "DURATION",
        default_value = "10s"
    )]
    #[arg(value_parser = value::duration)]
    drain_timeout: Duration,
    /// trace, debug, info, warn or error
    #[arg(long, env = "LOG_LEVEL", value_name = "LEVEL", default_value = "warn")]
    log_level: logs::Level,
    /// text or json
    #[arg(
        long,
        env = "LOG_FORMAT",
        value_name = "FORMAT",
        default_value = "text"
    )]
    log_format: logs::Format,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    logs::init(args.process.log_level, args.process.log_format);
    ignored::warn_of_variables();
    let served = args.settings().and_then(server::run);
    logs::flush();
    let Err(error) = served else {
        return Ok(ExitCode::SUCCESS);
    };
    writeln!(std::io::stderr(), "{}", error.downcast::<Problems>()?)?;
    Ok(ExitCode::FAILURE)
}

impl Args {
    fn settings(self) -> anyhow::Result<Settings> {
        let Self {
            rules,
            store,
            answers,
            listeners,
            process,
            telemetry,
        } = self;
        let threads = process
            .threads
            .and_then(|threads| NonZeroUsize::new(threads.into()));
        let memory = process.max_memory.unwrap_or_else(default_memory_limit);
        let choice = store.choice()?;
        let statsd = telemetry.statsd()?;
        Ok(Settings {
            threads: threads.map_or_else(std::thread::available_parallelism, Ok)?,
            grpc: listeners.grpc()?,
            http: listeners.http(),
            http_tls: listeners.http_tls()?,
            debug: listeners.debug(),
            prometheus: telemetry.prometheus(),
            drain_delay: process.drain_delay,
            drain_timeout: process.drain_timeout,
            source: rules.source()?,
            source_options: rules.loading.options(store.key_format),
            start_without_rules: rules.force_start_without_initial_config,
            webhook: answers.webhook(),
            capacity: Capacity {
                counters: store.max_counters.unwrap_or(memory.counters()),
                ..memory.into()
            },
            limiter: crate::limiter::Settings {
                follows_the_reference: store.follows_the_reference(&choice),
                ..answers.limiter(store.on_store_failure, store.key_format, memory)
            },
            store: choice,
            access: answers.access(),
            api: answers.api(),
            metrics: telemetry.metrics(statsd.is_some()),
            statsd,
            traces: telemetry.traces()?,
        })
    }
}

fn memory_limit(text: &str) -> anyhow::Result<MemoryLimit> {
    let bytes = value::size(text)?;
    ensure!(bytes >= MemoryLimit::MIN.bytes(), "expected at least 64MiB");
    Ok(MemoryLimit::at_least_min(bytes))
}

fn default_memory_limit() -> MemoryLimit {
    // The container's limit is in the first file under cgroup v2, and in the second under v1.
    let files = [
        "/sys/fs/cgroup/memory.max",
        "/sys/fs/cgroup/memory/memory.limit_in_bytes",
    ];
    let of_container = files
        .iter()
        .find_map(|file| std::fs::read_to_string(file).ok()?.trim().parse().ok());
    of_container.map_or(MemoryLimit::DEFAULT, |bytes| {
        MemoryLimit::at_least_min(bytes).min(MemoryLimit::DEFAULT)
    })
}

/// A certificate and its key, from the settings named `{prefix}_CERT` and `{prefix}_KEY`.
fn identity(
    prefix: &str,
    certificate: &Option<PathBuf>,
    key: &Option<PathBuf>,
) -> anyhow::Result<Option<Identity>> {
    match (certificate.clone(), key.clone()) {
        (Some(certificate), Some(key)) => Ok(Some(Identity { certificate, key })),
        (None, None) => Ok(None),
        _ => bail!("{prefix}_CERT and {prefix}_KEY must be set together"),
    }
}

/// Whether the program was started as `ratelimit`, in the place of envoyproxy/ratelimit.
pub fn has_references_name() -> bool {
    std::env::args_os()
        .next()
        .is_some_and(|program| Path::new(&program).ends_with("ratelimit"))
}
