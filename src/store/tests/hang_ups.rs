//! Calls whose caller stops waiting after they have left for Valkey.

use std::time::Duration;

use super::servers::{Signal, VALKEY, eventually};
use super::*;

/// Valkey applies the call only once its caller has gone.
async fn hang_up_once_sent(rig: &Rig, call: &[Check]) {
    let batches = || rig.metrics.store_batch_calls.get_sample_count();
    let batches_before = batches();
    rig.server().process.signal(Signal::STOP);
    tokio::select! {
        _ = rig.apply(call) => unreachable!("Valkey is stopped"),
        () = eventually("the call to leave", async || batches() > batches_before) => {}
    }
    rig.server().process.signal(Signal::CONT);
}

#[tokio::test]
async fn a_call_of_one_step_gives_back_only_its_conditional_takes() {
    let rig = Rig::on(VALKEY).await;
    for algorithm in Algorithm::RATES {
        let own = hit("ann", limit(algorithm, 5, DAY));
        let always = hit("all", limit(algorithm, 5, DAY)).charge(Charge::Always);
        rig.read(&own).await;
        for call in [vec![own.clone()], vec![own.clone(), always.clone()]] {
            hang_up_once_sent(&rig, &call).await;
            eventually("the undo", async || rig.used(&own).await == 1).await;
        }
        assert_eq!(rig.used(&always).await, 1, "{algorithm:?}");
    }
}

#[tokio::test]
async fn a_reserve_frees_its_slot() {
    let rig = Rig::on(VALKEY).await;
    let slots = hit("ann", limit(Algorithm::InFlight, 5, MINUTE));
    let reserve = slots.charge(Charge::WithTheCall);
    rig.read(&reserve).await;
    hang_up_once_sent(&rig, &[reserve]).await;
    eventually("the undo", async || rig.used(&slots).await == 1).await;
}

#[tokio::test]
async fn a_call_that_the_policy_allowed_at_its_deadline_stays_charged() {
    let rig = Rig::on(VALKEY).await;
    let call = [hit("ann", limit(Algorithm::FixedWindow, 5, DAY))];
    rig.apply(&call).await;
    rig.server().process.signal(Signal::STOP);
    let deadline = Instant::now() + Duration::from_millis(500);
    let readings = rig.store.apply(&call, FailurePolicy::Allow, Some(deadline));
    assert_eq!(readings.await.unwrap()[0].answered_by, AnsweredBy::Policy);
    rig.server().process.signal(Signal::CONT);
    // An undo would leave when the late reply arrives, which is before the first of these is answered.
    for _ in 0..3 {
        assert_eq!(rig.used(&call[0]).await, 2);
    }
}
