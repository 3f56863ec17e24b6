//! The system under test, and the faults that are put on it.

use std::time::Duration;

use fastrand::Rng;
use futures_util::future::join_all;

use crate::support::cluster::Cluster;
use crate::support::eventually;
use crate::support::headgate::{Builder, Headgate};
use crate::support::process::Signal;
use crate::support::valkey::VALKEY;

/// The node that is the replica of the first primary.
const STANDBY: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Delay,
    FlushScripts,
    MoveSlotByKeys,
    MoveSlotAtomically,
    PlannedFailover,
    Pause,
    BreakConnections,
    Restart,
    KillPrimary,
    KillHeadgate,
    Empty,
    Evict,
    OlderSnapshot,
}

impl Fault {
    pub const ALL: [Self; 10] = [
        Self::Delay,
        Self::FlushScripts,
        Self::MoveSlotByKeys,
        Self::MoveSlotAtomically,
        Self::PlannedFailover,
        Self::Pause,
        Self::BreakConnections,
        Self::Restart,
        Self::KillPrimary,
        Self::KillHeadgate,
    ];
    /// The faults in which a primary loses what it had acknowledged.
    pub const LOSSES: [Self; 3] = [Self::Empty, Self::Evict, Self::OlderSnapshot];
    pub const HARMLESS: [Self; 3] = [Self::Delay, Self::FlushScripts, Self::MoveSlotByKeys];

    /// The first cell of this fault's row in `docs/store-faults.md`.
    pub fn row(self) -> &'static str {
        match self {
            Self::Delay => "It is slow, but answers before the deadline",
            Self::FlushScripts => "Its scripts are flushed",
            Self::MoveSlotByKeys | Self::MoveSlotAtomically => "Cluster slots move",
            Self::PlannedFailover => "A planned Cluster failover",
            Self::Pause => "It stalls, or the network goes silent",
            Self::BreakConnections => "The connection breaks before a reply",
            Self::Restart | Self::Empty | Self::Evict | Self::OlderSnapshot => "It restarts",
            Self::KillPrimary => "A primary dies, and its replica is promoted",
            Self::KillHeadgate => "A replica of Headgate is killed",
        }
    }
}

pub struct System {
    cluster: Cluster,
    /// The last replica has a short store timeout, and the others wait out any delay.
    pub replicas: Vec<Headgate>,
    rules: &'static str,
}

impl System {
    pub async fn start(rules: &'static str) -> Self {
        let mut cluster = Cluster::start_with(
            VALKEY,
            "--appendonly yes --appendfsync no --enable-debug-command yes",
        )
        .await;
        cluster.add_replica(0).await;
        let mut system = Self {
            cluster,
            replicas: Vec::new(),
            rules,
        };
        let builders = [
            system.builder(),
            system.builder(),
            system.builder().args(["--store-timeout", "150ms"]),
        ];
        system.replicas = join_all(builders.map(Builder::start)).await;
        system.recover().await;
        system
    }

    pub fn builder(&self) -> Builder {
        Headgate::with_rules(self.rules)
            .with_admin_token()
            .store(&self.cluster.url())
    }

    /// A busy machine can outlast the short timeout, so that replica is used only where calls may fail.
    pub fn replicas_for(&self, fault: Fault) -> &[Headgate] {
        if fault == Fault::Pause {
            &self.replicas
        } else {
            &self.replicas[..2]
        }
    }

    /// `more_calls` waits until that many more calls have been answered.
    pub async fn inject(
        &mut self,
        fault: Fault,
        random: &mut Rng,
        more_calls: &impl AsyncFn(usize),
    ) {
        let victim = random.usize(..STANDBY);
        let node = &self.cluster.nodes[victim];
        match fault {
            Fault::Delay => {
                for _ in 0..4 {
                    node.run(&format!("CLIENT PAUSE {} WRITE", random.u32(5..40)));
                    more_calls(10).await;
                }
            }
            Fault::FlushScripts => node.run("SCRIPT FLUSH"),
            Fault::MoveSlotByKeys => {
                let slot = self
                    .cluster
                    .start_moving(&self.busy_key(random, more_calls).await);
                more_calls(10).await;
                while slot.step() {
                    more_calls(10).await;
                }
                slot.finish().await;
            }
            Fault::MoveSlotAtomically => {
                self.cluster
                    .move_atomically(&self.busy_key(random, more_calls).await)
                    .await
            }
            Fault::PlannedFailover => self.promote_standby("CLUSTER FAILOVER").await,
            Fault::Pause => {
                node.process.signal(Signal::STOP);
                tokio::time::sleep(Duration::from_millis(random.u64(200..1500))).await;
                node.process.signal(Signal::CONT);
            }
            Fault::BreakConnections => {
                for _ in 0..4 {
                    node.cli(&["CLIENT", "KILL", "TYPE", "normal"]);
                    more_calls(15).await;
                }
            }
            Fault::Restart => self.cluster.nodes[victim].restart().await,
            Fault::KillPrimary => {
                self.cluster.nodes[0].process.kill();
                more_calls(20).await;
                self.promote_standby("CLUSTER FAILOVER TAKEOVER").await;
                self.cluster.nodes[STANDBY].restart().await;
            }
            Fault::KillHeadgate => self.replicas[1].process.kill(),
            Fault::Empty => node.run("FLUSHALL"),
            Fault::Evict => {
                node.run("CONFIG SET maxmemory-policy allkeys-random maxmemory 1");
                more_calls(10).await;
                node.run("CONFIG SET maxmemory 0 maxmemory-policy noeviction");
            }
            Fault::OlderSnapshot => {
                // The first primary's replica would keep the later writes.
                let node = &self.cluster.nodes[victim.max(1)];
                node.run("SAVE");
                more_calls(100).await;
                node.run("DEBUG RELOAD NOSAVE");
                // The log of writes has the later ones too, until it is written anew.
                node.cli(&["BGREWRITEAOF"]);
                eventually("the rewrite", async || {
                    node.statistic("aof_rewrite_in_progress:")
                        + node.statistic("aof_rewrite_scheduled:")
                        == 0
                })
                .await;
            }
        }
        self.cluster.agree().await;
    }

    /// Waits until every replica of Headgate is running and has every primary.
    pub async fn recover(&mut self) {
        if !self.replicas[1].process.is_running() {
            self.replicas[1] = self.builder().start().await;
        }
        self.cluster.nodes[STANDBY].synchronised().await;
        for primary in &self.cluster.nodes[..STANDBY] {
            crate::store::primary_is(&self.replicas, &primary.address(), true).await;
        }
    }

    async fn promote_standby(&mut self, command: &str) {
        let standby = &self.cluster.nodes[STANDBY];
        standby.run(command);
        eventually("the promotion", async || {
            standby.cli(&["ROLE"]).starts_with("master")
        })
        .await;
        self.cluster.nodes.swap(0, STANDBY);
    }

    /// The key of a counter that calls are using now.
    async fn busy_key(&self, random: &mut Rng, more_calls: &impl AsyncFn(usize)) -> String {
        let keys = || {
            self.cluster.nodes[..STANDBY]
                .iter()
                .flat_map(|node| node.keys())
        };
        let old: std::collections::HashSet<_> = keys().collect();
        loop {
            more_calls(10).await;
            let new: Vec<_> = keys().filter(|key| !old.contains(key)).collect();
            if let Some(key) = random.choice(new) {
                return key;
            }
        }
    }
}
