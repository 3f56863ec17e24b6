//! Each mode measures one subject, and has a file of its own.

mod algorithms;
mod callers;
mod clients;
mod cluster;
mod distance;
mod envoy;
mod features;
mod footprint;
mod history;
mod latency;
mod mixed;
mod outage;
mod overload;
mod pauses;
mod peers;
mod rates;
mod reservations;
mod rules;
mod sliding_logs;
mod soak;
mod throughput;

use anyhow::Result;

use crate::bench::Bench;

const MEBIBYTE: f64 = 1024.0 * 1024.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Mode {
    /// A bucket, a quota and a sliding window in each call, against envoyproxy/ratelimit
    Mixed,
    /// What quotas, credit, SQLite, pools and sync cost
    Features,
    /// The size of a large SQLite file, and the time to start with it
    DataFile,
    /// Decisions a second on one core, and the cost of refusals and misses
    Throughput,
    /// Decisions a second against envoyproxy/ratelimit and Gubernator
    Peers,
    /// CPU and p99 at 2,000 and 10,000 calls a second, against envoyproxy/ratelimit
    Rates,
    /// The latency that limiting adds to a request through Envoy
    Envoy,
    /// Each algorithm against the fixed window
    Algorithms,
    /// Whether a larger sliding log costs more a call
    SlidingLogs,
    /// p50 and p99 at a fixed rate, and the time of a lone call
    Latency,
    /// Bytes a counter, settled and at the peak, in memory and in Valkey
    Footprint,
    /// The longest waits during growth, sweeps, scrapes and reloads
    Pauses,
    /// Matching and loading, from 100 to 100,000 rules
    Rules,
    /// Twice the calls that the server can take
    Overload,
    /// How work spreads over primaries and cores
    Cluster,
    /// Deadlines and throughput with Valkey up to 12 ms away
    Distance,
    /// Ever new keys, reloads and restarts of the store
    Soak,
    /// Answers while the store is away, and the time to recover
    Outage,
    /// What clients' records cost a decision and a replica, and how fast changes spread
    Records,
    /// What listing the ledger does to other calls
    Ledger,
    /// A reserve and its settle against plain decisions
    Reservations,
    /// The cost of checking a token on each call
    Callers,
    /// The cost of the refusal history when every call is refused
    History,
}

impl Mode {
    /// Returns the default length of one measurement.
    pub fn seconds(self) -> u16 {
        match self {
            Self::Pauses | Self::Outage => 10,
            Self::Overload => 30,
            Self::Soak => 600,
            _ => 3,
        }
    }

    pub fn run(self, bench: &Bench) -> Result<()> {
        match self {
            Self::Mixed => mixed::run(bench),
            Self::Features => features::run(bench),
            Self::DataFile => clients::data_file::run(bench),
            Self::Throughput => throughput::run(bench),
            Self::Peers => peers::run(bench),
            Self::Rates => rates::run(bench),
            Self::Envoy => envoy::run(bench),
            Self::Algorithms => algorithms::run(bench),
            Self::SlidingLogs => sliding_logs::run(bench),
            Self::Latency => latency::run(bench),
            Self::Footprint => footprint::run(bench),
            Self::Pauses => pauses::run(bench),
            Self::Rules => rules::run(bench),
            Self::Overload => overload::run(bench),
            Self::Cluster => cluster::run(bench),
            Self::Distance => distance::run(bench),
            Self::Soak => soak::run(bench),
            Self::Outage => outage::run(bench),
            Self::Records => clients::records::run(bench),
            Self::Ledger => clients::ledger::run(bench),
            Self::Reservations => reservations::run(bench),
            Self::Callers => callers::run(bench),
            Self::History => history::run(bench),
        }
    }
}
