//! Finding the primaries: by DNS, from sentinels, or from a Cluster's nodes.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use super::address::{Endpoint, Layout};
use super::connection::{Connection, Dialer, Fault, Value, patiently};

pub const SLOTS: u16 = 16_384;

/// Who serves which slots. Outside a Cluster, one primary has them all.
pub type Ranges = Vec<(RangeInclusive<u16>, Endpoint)>;

pub struct Discovery {
    layout: Layout,
    dialer: Dialer,
    connections: HashMap<Endpoint, Connection>,
    /// Whoever answered last. It is asked again while all is well, so that two opinions do not alternate.
    informant: Option<Endpoint>,
}

impl Discovery {
    pub fn new(layout: Layout, dialer: Dialer) -> Self {
        Self { layout, dialer, connections: HashMap::new(), informant: None }
    }

    /// `up` are the primaries that work, and `down` those that do not.
    pub async fn find(&mut self, up: &[Endpoint], down: &[Endpoint]) -> Result<Ranges, String> {
        let layout = self.layout.clone();
        let mut candidates = match &layout {
            Layout::Standalone(Endpoint::Tcp { host, port }) => resolve(host, *port).await?,
            Layout::Standalone(socket) => vec![socket.clone()],
            Layout::Sentinel { sentinels, .. } => sentinels.clone(),
            Layout::Cluster(seeds) => up.iter().chain(seeds).cloned().collect(),
        };
        if let Layout::Standalone(_) = layout {
            let working = candidates.iter().find(|candidate| up.contains(candidate));
            if let Some(settled) = working.or(candidates.first().filter(|_| candidates.len() == 1)) {
                self.connections.clear();
                return Ok(everything(settled.clone()));
            }
        }

        // In trouble the last informant may be the one that is cut off, so any other is as good.
        fastrand::shuffle(&mut candidates);
        let trusted = self.informant.take().filter(|_| down.is_empty());
        candidates.sort_by_key(|candidate| (down.contains(candidate), Some(candidate) != trusted.as_ref()));
        self.connections.retain(|endpoint, _| candidates.contains(endpoint));
        let mut error = String::new();
        for candidate in candidates {
            match patiently(self.ask(&candidate, &layout)).await {
                Ok(ranges) => {
                    self.informant = Some(candidate);
                    return Ok(ranges);
                }
                // A refusal says more than a dead address does.
                Err(Fault::Broken(_)) if !error.is_empty() => {}
                Err(fault) => error = format!("{candidate}: {fault}"),
            }
        }
        Err(error)
    }

    async fn ask(&mut self, informant: &Endpoint, layout: &Layout) -> Result<Ranges, Fault> {
        let connection = match self.connections.remove(informant) {
            Some(connection) => connection,
            None => self.dialer.dial(informant).await?,
        };
        let ranges = match layout {
            Layout::Standalone(_) if connection.is_replica().await? => Err("READONLY it is a replica".into()),
            Layout::Standalone(_) => Ok(everything(informant.clone())),
            Layout::Sentinel { name, .. } => {
                let primary = connection.call("SENTINEL", vec!["GET-MASTER-ADDR-BY-NAME".into(), name.into()]).await?;
                node(primary, informant).map(everything).ok_or(format!("it watches no primary named {name:?}"))
            }
            Layout::Cluster(_) => {
                let listed = connection.call("CLUSTER", vec!["SLOTS".into()]).await?.into_array();
                let ranges: Ranges = listed.into_iter().filter_map(|listed| range(listed, informant)).collect();
                if ranges.is_empty() { Err("the cluster has no slots yet".into()) } else { Ok(ranges) }
            }
        };
        self.connections.insert(informant.clone(), connection);
        ranges.map_err(Fault::Reply)
    }
}

async fn resolve(host: &str, port: u16) -> Result<Vec<Endpoint>, String> {
    let found = tokio::net::lookup_host((host, port)).await.map_err(|error| format!("{host}: {error}"))?;
    Ok(found.map(|address| Endpoint::Tcp { host: address.ip().to_string(), port }).collect())
}

fn everything(primary: Endpoint) -> Ranges {
    vec![(0..=SLOTS - 1, primary)]
}

/// `[first, last, primary, replicas…]`
fn range(listed: Value, informant: &Endpoint) -> Option<(RangeInclusive<u16>, Endpoint)> {
    let mut fields = listed.into_array().into_iter();
    let mut slot = || u16::try_from(fields.next()?.as_u64()?).ok().filter(|slot| *slot < SLOTS);
    let slots = slot()?..=slot()?;
    Some((slots, node(fields.next()?, informant)?))
}

/// `[host, port, …]`
fn node(fields: Value, informant: &Endpoint) -> Option<Endpoint> {
    let fields = fields.into_array();
    let port = u16::try_from(fields.get(1)?.as_u64()?).ok()?;
    let host = if fields[0].is_null() { "".into() } else { fields[0].as_str()? };
    Some(Endpoint::announced(&host, port, informant))
}
