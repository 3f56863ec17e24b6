//! Counting in Valkey, and what callers see when it fails.

/// Turns each `async fn name(program)` into the tests `name::valkey` and `name::redis`.
macro_rules! on_both_servers {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            #[tokio::test]
            async fn valkey() {
                super::$name($crate::support::valkey::VALKEY).await;
            }

            #[tokio::test]
            async fn redis() {
                super::$name($crate::support::valkey::REDIS).await;
            }
        }
    )+};
}

mod access;
mod cluster;
mod envoy_keys;
mod failover;
mod health;
mod kinds;
mod outage;
pub mod random_faults;
mod refusals;

use futures_util::future::join_all;

use crate::support::calls::{RateLimitRequest, check_request, request, v1};
use crate::support::eventually;
use crate::support::headgate::{Builder, Headgate};
use crate::support::load::{Load, Outcome};

/// No test reaches the limit of `user`.
const RULES: &str = "
domain: test
descriptors:
  - {key: user, rate_limit: {requests_per_unit: 100000000, unit: year}}
  - {key: small, rate_limit: {requests_per_unit: 40, unit: year}}
";

fn server(store: &str) -> Builder {
    Headgate::with_rules(RULES).store(store)
}

/// Reads the command that creates this user from `docs/store.md`, so that the documented ACL is tested.
pub fn documented_acl(user: &str) -> String {
    let manual = std::fs::read_to_string(crate::support::repository("docs/store.md")).unwrap();
    let command = manual
        .split("```")
        .find(|block| block.contains(&format!("ACL SETUSER {user} ")));
    command.unwrap().replace('\'', "")
}

/// Starts two replicas.
async fn pair(builder: impl Fn() -> Builder) -> [Headgate; 2] {
    tokio::join!(builder().start(), builder().start()).into()
}

fn call(descriptor: &str) -> RateLimitRequest {
    request("test", &[descriptor])
}

/// Starts steady calls, and waits until the store is counting them.
async fn steady_load(replicas: &[Headgate]) -> Load {
    let load = Load::of(replicas, call("user=steady")).await;
    load.sees(Outcome::Allowed).await;
    load
}

/// What the store holds for each limit of these descriptors. It waits until the store answers.
async fn used(server: &Headgate, descriptors: &[impl AsRef<str>]) -> Vec<u64> {
    let (client, mut used) = (server.client().await, Vec::new());
    for some in descriptors
        .iter()
        .map(AsRef::as_ref)
        .collect::<Vec<_>>()
        .chunks(500)
    {
        let v1::CheckRequest {
            domain,
            descriptors,
            ..
        } = check_request("test", some);
        let request = v1::UsageRequest {
            domain,
            descriptors,
        };
        let ask = async || {
            client
                .limiter()
                .usage(request.clone())
                .await
                .ok()
                .filter(|usage| !usage.get_ref().degraded)
        };
        let usage = server.process.wait_for("usage", ask).await.into_inner();
        used.extend(usage.limits.iter().map(|limit| limit.used));
    }
    used
}

/// Waits until the store, rather than a policy, allows `descriptor` on each replica.
async fn counting(replicas: &[Headgate], descriptor: &str) {
    for client in join_all(replicas.iter().map(Headgate::client)).await {
        let check = async || client.check(check_request("test", &[descriptor])).await;
        eventually("counting", async || {
            check()
                .await
                .is_ok_and(|answer| answer.allowed && !answer.degraded)
        })
        .await;
    }
}

/// Waits until every replica reports that the primary at `address` is up, or that it is not.
async fn primary_is(replicas: &[Headgate], address: &str, up: bool) {
    let series = format!(
        "headgate_store_primary_up{{primary=\"{address}\"}} {}",
        u8::from(up)
    );
    for replica in replicas {
        eventually(&series, async || replica.metrics().await.contains(&series)).await;
    }
}
