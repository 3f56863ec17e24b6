//! Reads a server's counters as a monitoring system would, by statsd or by Prometheus.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use crate::support::calls;
use crate::support::headgate::Builder;
use crate::support::process::loopback;

pub type Counters = BTreeMap<String, u64>;

pub enum Stats {
    Statsd {
        port: u16,
        counters: Arc<Mutex<Counters>>,
        _receiver: AbortOnDropHandle<()>,
    },
    Prometheus {
        port: u16,
        client: reqwest::Client,
    },
}

impl Stats {
    pub async fn statsd() -> Self {
        let listener = TcpListener::bind(loopback(0)).await.unwrap();
        let counters = Arc::<Mutex<Counters>>::default();
        Self::Statsd {
            port: listener.local_addr().unwrap().port(),
            _receiver: AbortOnDropHandle::new(tokio::spawn(receive(listener, counters.clone()))),
            counters,
        }
    }

    pub fn prometheus(port: u16) -> Self {
        let client = calls::http();
        Self::Prometheus { port, client }
    }

    pub fn configure(&self, server: Builder) -> Builder {
        let server = server.env("STATS_FLUSH_INTERVAL", "50ms");
        match self {
            Self::Statsd { port, .. } => server.envs([
                ("USE_STATSD", "true"),
                ("STATSD_HOST", "127.0.0.1"),
                ("STATSD_PORT", &port.to_string()),
            ]),
            Self::Prometheus { port, .. } => server.envs([
                ("USE_PROMETHEUS", "true"),
                ("PROMETHEUS_ADDR", &loopback(*port).to_string()),
            ]),
        }
    }

    /// The counters about calls that are above zero.
    pub async fn read(&self) -> Counters {
        let mut counters = match self {
            Self::Statsd { counters, .. } => counters.lock().clone(),
            Self::Prometheus { port, client } => {
                let url = format!("http://{}/metrics", loopback(*port));
                let text = calls::send(client.get(url)).await.body;
                text.lines().filter_map(sample).collect()
            }
        };
        let kinds = [
            ".service.rate_limit.",
            "_service_rate_limit_",
            "global_shadow_mode",
            "total_requests",
        ];
        counters.retain(|name, value| *value > 0 && kinds.iter().any(|kind| name.contains(kind)));
        counters
    }

    /// How many calls the server has reported so far.
    pub async fn calls(&self) -> u64 {
        let counters = self.read().await.into_iter();
        counters
            .filter(|(name, _)| name.contains("total_requests"))
            .map(|(_, value)| value)
            .sum()
    }
}

async fn receive(listener: TcpListener, counters: Arc<Mutex<Counters>>) {
    while let Ok((connection, _)) = listener.accept().await {
        let mut lines = BufReader::new(connection).lines();
        while let Ok(Some(line)) = lines.next_line().await {
            if let Some((name, growth)) = line.strip_suffix("|c").and_then(|it| it.rsplit_once(':'))
            {
                // In a statsd name, Headgate replaces a space and the reference does not.
                *counters.lock().entry(name.replace(' ', "_")).or_default() +=
                    growth.parse::<u64>().unwrap();
            }
        }
    }
}

/// To Prometheus, an empty label is the same as none.
fn sample(line: &str) -> Option<(String, u64)> {
    let (series, value) = line.rsplit_once(' ').filter(|_| !line.starts_with('#'))?;
    let value = value.parse::<f64>().ok()? as u64;
    // The reference puts an unknown domain in the metric's name, where Headgate has a label.
    let prefix = "ratelimit_service_rate_limit_";
    if let Some(domain) = series
        .strip_prefix(prefix)
        .and_then(|rest| rest.strip_suffix("_domain_not_found"))
    {
        return Some((
            format!("{prefix}domain_not_found{{domain=\"{domain}\"}}"),
            value,
        ));
    }
    Some((series.replace(",key2=\"\"", ""), value))
}
