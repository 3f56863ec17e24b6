//! Refusals that are answered without asking Valkey.

use super::servers::VALKEY;
use super::*;
use crate::algorithm::Algorithm::{FixedWindow, TokenBucket};
use crate::store::refusals::{RememberedRefusals, RoundTrip};

fn remembered(rig: &Rig) -> u64 {
    rig.metrics.remembered_refusals.get()
}

#[tokio::test]
async fn a_refusal_is_remembered_for_a_second_and_its_reset_runs_down() {
    let (rig, check) = (
        Rig::on(VALKEY).await,
        hit("ann", limit(TokenBucket, 1, MINUTE)),
    );
    assert_eq!(rig.admitted(2, &[&check]).await, 1);
    rig.server().run("FLUSHALL");
    rig.pass(SECOND - 1);
    let recalled = rig.read(&check).await;
    assert_eq!(
        (recalled.over, recalled.reset, remembered(&rig)),
        (true, 59 * SECOND + 1, 1)
    );
    rig.pass(1);
    assert!(!rig.read(&check).await.over);
}

#[test]
fn a_remembered_reset_runs_down_from_when_the_store_read_it() {
    let checks = [hit("ann", limit(TokenBucket, 1, MINUTE))];
    let trip = RoundTrip {
        sent: 10_000,
        answered: 10_400,
    };
    // The store's clock agrees with the replica's, is behind it, and is ahead of it.
    for (at, age) in [(10_300, 700), (5, 1000), (MINUTE, 600)] {
        let refusals = RememberedRefusals::new(false);
        let version = refusals.version(&checks);
        let refused = Reading {
            over: true,
            reset: MINUTE,
            wait: MINUTE,
            at,
            answered_by: AnsweredBy::Store,
            ..Reading::default()
        };
        refusals.remember(&checks, &[refused], version, trip);
        let recalled = refusals.recall(&checks, version, 11_000).unwrap()[0];
        assert_eq!([recalled.reset, recalled.wait], [MINUTE - age; 2]);
    }
}

#[tokio::test]
async fn a_refusal_is_forgotten_as_soon_as_the_call_would_pass() {
    let (rig, check) = (
        Rig::on(VALKEY).await,
        hit("ann", limit(TokenBucket, 10, SECOND)),
    );
    assert_eq!(rig.admitted(12, &[&check]).await, 10);
    assert_eq!(remembered(&rig), 1);
    rig.pass(SECOND / 10);
    assert_eq!(rig.admitted(2, &[&check]).await, 1);
}

#[tokio::test]
async fn a_smaller_call_is_not_refused_for_a_larger_one() {
    let (rig, check) = (
        Rig::on(VALKEY).await,
        hit("ann", limit(TokenBucket, 5, MINUTE)),
    );
    assert_eq!(rig.admitted(3, &[&check.times(3)]).await, 1);
    assert_eq!(rig.admitted(1, &[&check]).await, 1);
    assert_eq!(
        rig.read(&check.times(3)).await.after,
        4,
        "the remembered remainder is stale"
    );
}

#[tokio::test]
async fn hits_that_count_reach_valkey_unless_the_local_cache_is_on() {
    for (local_cache, charge, counted) in [
        (false, Charge::UnlessCached, 10),
        (true, Charge::UnlessCached, 3),
        (true, Charge::Always, 10),
    ] {
        let server = Server::start().await;
        let rig = Rig::with(server, |settings| settings.local_cache = local_cache).await;
        let check = hit("ann", limit(FixedWindow, 2, MINUTE)).charge(charge);
        assert_eq!(rig.admitted(10, &[&check]).await, 2);
        assert_eq!(rig.used(&check).await, counted);

        let other = hit("bob", limit(FixedWindow, 99, MINUTE)).charge(charge);
        assert_eq!(rig.admitted(10, &[&check, &other]).await, 0);
        assert_eq!(
            rig.used(&other).await,
            10,
            "a limit that is not over is always charged"
        );
    }
}
