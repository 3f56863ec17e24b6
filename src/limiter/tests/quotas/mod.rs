//! Records, ledgers and reservations on a simulated clock, in memory and on real servers.

/// Turns each `async fn name(program)` into a test for each store. `None` stands for memory.
macro_rules! on_every_store {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            use crate::store::tests::servers::{REDIS, VALKEY};

            #[tokio::test]
            async fn memory() {
                super::$name(None).await;
            }

            #[tokio::test]
            async fn sqlite() { super::$name(Some(crate::limiter::tests::quotas::SQLITE)).await; }
            #[tokio::test]
            async fn valkey() {
                super::$name(Some(VALKEY)).await;
            }

            #[tokio::test]
            async fn redis() {
                super::$name(Some(REDIS)).await;
            }
        }
    )+};
}

mod budgets;
mod edits;
mod format;
mod ledger;
mod migration;
mod records;
mod reports;
mod reservations;

use super::*;
use crate::clients::{Change, ClientRef, WriteMode};
use crate::store::tests::servers::{PATIENCE, Server, eventually};
use crate::store::{SharedSettings, valkey};
use crate::time::{parse_time, show_time};
use crate::workers::Workers;

const SQLITE: &str = "sqlite";
const MINUTE: Micros = 60 * SECOND;
const HOUR: Micros = 60 * MINUTE;

struct Quotas {
    rig: Rig,
    server: Option<Server>,
    _folder: tempfile::TempDir,
}

impl Quotas {
    /// `rules` is the domain `d` without its name. Keys expire by a server's real clock, so the time is in 2061.
    async fn new(program: Option<&str>, rules: &str) -> Self {
        let (time, metrics) = (SimulatedTime::default(), Arc::new(Metrics::default()));
        time.set(parse_time("2060-06-01T00:00:00Z").unwrap());
        let (mut server, folder) = (None, tempfile::TempDir::new().unwrap());
        let store = match program {
            None => Store::in_memory(
                Capacity::default(),
                time.clock(),
                metrics.clone(),
                Tasks::on(tokio::runtime::Handle::current()),
            ),
            Some(SQLITE) => {
                let path = folder.path().join("headgate.db");
                let (store, file) = Store::with_file(
                    path,
                    Capacity::default(),
                    time.clock(),
                    metrics.clone(),
                    Tasks::on(tokio::runtime::Handle::current()),
                )
                .unwrap();
                file.open().unwrap();
                store
            }
            Some(program) => {
                let url = server.insert(Server::start_with(program, &[]).await).url();
                let main = valkey::Settings::from(url.parse::<valkey::Address>().unwrap());
                let settings = SharedSettings {
                    timeout: PATIENCE,
                    ..main.into()
                };
                let workers = Workers::only(tokio::runtime::Handle::current());
                Store::connect(
                    settings,
                    Capacity::default(),
                    time.clock(),
                    metrics.clone(),
                    &workers,
                    Tasks::on(tokio::runtime::Handle::current()),
                )
                .await
            }
        };
        eventually("a connection", async || store.health().failure().is_none()).await;
        let settings = Settings {
            refusal_history: true,
            ..Settings::default()
        };
        let quotas = Self {
            rig: Rig {
                limiter: Limiter::new(store, settings, metrics),
                time,
            },
            server,
            _folder: folder,
        };
        quotas.install(rules).await;
        // The ledgers began in an earlier period, so they have no gap.
        quotas.limiter().ledgers.write().await.unwrap();
        quotas.go_to("2061-01-10T00:00:00Z");
        quotas
    }

    async fn install(&self, rules: &str) {
        let loaded = RuleSet::parse("rules", &format!("domain: d\n{rules}"));
        self.limiter()
            .install(loaded.unwrap_or_else(|problems| panic!("{problems}")).rules);
        let is_read = async || {
            self.limiter()
                .clients
                .all()
                .iter()
                .all(|records| records.is_loaded())
        };
        eventually("the records", is_read).await;
    }

    fn limiter(&self) -> &Arc<Limiter> {
        &self.rig.limiter
    }

    fn now(&self) -> Micros {
        self.rig.time.get()
    }

    fn go_to(&self, time: &str) {
        self.rig.time.set(parse_time(time).unwrap());
    }

    fn pass(&self, time: Micros) {
        self.rig.time.set(self.now() + time);
    }

    async fn spend(&self, descriptor: &str, cost: u64) -> Decision {
        let mut descriptor = hits(descriptor, cost);
        descriptor.read_reservation_entry(Some(cost));
        self.rig.decide([descriptor]).await
    }

    async fn allows(&self, descriptor: &str, cost: u64) -> bool {
        self.spend(descriptor, cost).await.verdict.allows()
    }

    async fn used(&self, descriptor: &str) -> Vec<u64> {
        self.rig.used(descriptor).await
    }

    async fn set(&self, client: &str, change: Change) {
        self.try_set(&[change_to(client, change)]).await.unwrap();
    }

    async fn try_set(&self, changes: &[Change]) -> Result<(), Error> {
        self.limiter()
            .admin("test")
            .set_clients("d", changes, WriteMode::Write)
            .await
            .map(drop)
    }

    async fn grant(&self, descriptor: &str, hits: u64, id: &str) -> Result<bool, Error> {
        let entries = descriptor
            .split(',')
            .map(|entry| entry.split_once('=').unwrap());
        let entries = entries
            .map(|(key, value)| (key.into(), value.into()))
            .collect();
        let order = GrantOrder {
            domain: "d".into(),
            entries,
            limit: "calls".into(),
            hits,
            id: id.into(),
            revoke: false,
        };
        Ok(self.limiter().admin("test").grant(&order).await?.1)
    }

    /// The size of each limit, and where it came from.
    async fn sizes(&self, descriptor: &str) -> Vec<(u64, &'static str)> {
        let usage = self
            .limiter()
            .admin("test")
            .usage(&call([hits(descriptor, 0)]), None)
            .await
            .unwrap();
        usage
            .limits
            .iter()
            .map(|status| (status.reading.capacity, status.matched.source.name()))
            .collect()
    }

    /// When the descriptor's last limit resets.
    async fn period_end(&self, descriptor: &str) -> String {
        let usage = self
            .limiter()
            .admin("test")
            .usage(&call([hits(descriptor, 0)]), None)
            .await
            .unwrap();
        show_time(self.now() + usage.limits.last().unwrap().reading.reset)
    }
}

fn client(entry: &str) -> ClientRef {
    let (key, value) = entry.split_once('=').unwrap();
    ClientRef {
        key: key.into(),
        value: Some(value.into()),
        id: None,
    }
}

fn change_to(entry: &str, change: Change) -> Change {
    Change {
        client: client(entry),
        ..change
    }
}

fn plan(name: &str) -> Change {
    Change {
        plan: Some(name.into()),
        ..Change::default()
    }
}

fn billing_day(day: u32) -> Change {
    Change {
        billing_day: Some(day),
        ..Change::default()
    }
}
