//! Starts the programs under test and talks to them.

pub mod browser;
pub mod calls;
pub mod certs;
pub mod cluster;
pub mod envoy;
pub mod frames;
pub mod headgate;
pub mod load;
pub mod mount;
pub mod process;
pub mod proxy;
pub mod relay;
pub mod rules;
pub mod sentinel;
pub mod shards;
pub mod stores;
pub mod valkey;
pub mod xds;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// The clients and servers that tonic generates by default, so the tests share no codec with the server.
#[allow(dead_code, clippy::all)]
pub mod wire {
    include!(concat!(env!("OUT_DIR"), "/stock/wire.rs"));
}

/// The timeout of every wait. It is long enough that only a hang reaches it, however loaded the machine is.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Polls until `probe` gives a value. `what` completes the sentence "timed out waiting for".
pub async fn eventually_some<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = probe().await {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "timed out waiting for {what}");
        tokio::time::sleep(
            (start.elapsed() / 4).clamp(Duration::from_millis(2), Duration::from_millis(100)),
        )
        .await;
    }
}

/// Polls until `condition` holds.
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    eventually_some(what, async || condition().await.then_some(())).await;
}

/// A path from the repository's root.
pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// A file of `config/`, with each `(shipped, free)` port replaced.
pub fn shipped_config(name: &str, ports: &[(u16, u16)]) -> String {
    let text = std::fs::read_to_string(repository("config").join(name)).unwrap();
    for (shipped, _) in ports {
        assert!(
            text.contains(&shipped.to_string()),
            "config/{name} does not use port {shipped}"
        );
    }
    let replace = |number: &regex::Captures| match ports
        .iter()
        .find(|(shipped, _)| shipped.to_string() == number[0])
    {
        Some((_, free)) => free.to_string(),
        None => number[0].to_owned(),
    };
    regex::Regex::new(r"\d+")
        .unwrap()
        .replace_all(&text, replace)
        .into_owned()
}

/// A number from the environment, by which a test can be made longer or different.
pub fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}
