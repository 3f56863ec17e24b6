//! The reference is envoyproxy/ratelimit, the service that Headgate replaces.

use std::fmt;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::program::{Ports, listen_on_loopback};
use crate::server::Setup;
use crate::store::Store;

/// These settings decide how the reference uses its connections to Valkey.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Tuning {
    pool_size: u8,
    /// Writes are gathered for this many microseconds. The reference does so only on a Cluster.
    window_micros: u16,
    /// On a Cluster, this many of a call's keys are sent at once.
    parallelism: u8,
}

impl Tuning {
    pub const DEFAULT: Self = Self::new(10, 0, 1);
    /// On one Valkey, none of the candidates is much faster than this.
    pub const POOL_OF_THREE: Self = Self::new(3, 0, 1);

    const fn new(pool_size: u8, window_micros: u16, parallelism: u8) -> Self {
        Self {
            pool_size,
            window_micros,
            parallelism,
        }
    }

    /// Lists the settings worth trying. The windows are the ends of the range that its README recommends.
    pub fn candidates(store: Store) -> Vec<Self> {
        if store == Store::Cluster {
            vec![
                Self::DEFAULT,
                Self::new(1, 0, 1),
                Self::new(1, 150, 1),
                Self::new(1, 500, 1),
                Self::new(3, 150, 3),
            ]
        } else {
            vec![
                Self::DEFAULT,
                Self::new(1, 0, 1),
                Self::POOL_OF_THREE,
                Self::new(32, 0, 1),
            ]
        }
    }
}

impl fmt::Display for Tuning {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "pool {}", self.pool_size)?;
        if self.window_micros > 0 {
            write!(out, ", window {} µs", self.window_micros)?;
        }
        if self.parallelism > 1 {
            write!(out, ", parallelism {}", self.parallelism)?;
        }
        Ok(())
    }
}

pub fn configure(
    command: &mut Command,
    setup: &Setup,
    tuning: Tuning,
    folder: &Path,
    ports: &Ports,
    store_url: &str,
) -> Result<()> {
    let rules = folder.join("ratelimit/config");
    fs::create_dir_all(&rules)?;
    fs::write(rules.join("rules.yaml"), &setup.rules)?;
    let (_, address) = store_url
        .split_once("://")
        .context("the reference cannot count in memory")?;
    let kind = if setup.store == Store::Cluster {
        "cluster"
    } else {
        "single"
    };
    listen_on_loopback(command, ports);
    command.env("RUNTIME_ROOT", folder).envs([
        ("RUNTIME_SUBDIRECTORY", "ratelimit"),
        ("RUNTIME_WATCH_ROOT", "false"),
        // By default it sends statistics to statsd. Turning them off can only make it faster.
        ("USE_STATSD", "false"),
        ("DISABLE_STATS", "true"),
        ("REDIS_SOCKET_TYPE", "tcp"),
        ("REDIS_TYPE", kind),
        ("REDIS_URL", address),
        ("REDIS_POOL_SIZE", &tuning.pool_size.to_string()),
        (
            "REDIS_PIPELINE_WINDOW",
            &format!("{}us", tuning.window_micros),
        ),
        (
            "REDIS_CLUSTER_PIPELINE_PARALLELISM",
            &tuning.parallelism.to_string(),
        ),
    ]);
    Ok(())
}
