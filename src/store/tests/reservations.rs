//! Reservations, which the Lua and the Rust must answer alike, and what Valkey keeps of them.

use fastrand::Rng;

use super::servers::{REDIS, STRICT, VALKEY};
use super::twins::compare;
use super::*;
use crate::algorithm::{Presentation, Presenter, ReservationId, Standing};

#[tokio::test]
async fn random_reservations_are_answered_as_memory_does() {
    for (program, seeds) in [(VALKEY, 0..40), (REDIS, 40..60), (STRICT, 60..70)] {
        let (lua, rust) = (Rig::on(program).await, Rig::memory());
        for seed in seeds {
            let random = &mut Rng::with_seed(seed);
            let slots = hit(
                &seed.to_string(),
                limit(Algorithm::InFlight, random.u32(..4), MINUTE),
            );
            let mut now = START;
            for step in 0..80 {
                now += random
                    .choice([0, 1, SECOND, 10 * SECOND, 40 * SECOND])
                    .unwrap();
                let calls: Vec<_> = (0..random.usize(1..4))
                    .map(|_| vec![presentation(&slots, random.u32(..6), now, random)])
                    .collect();
                compare(
                    &lua,
                    &rust,
                    &calls,
                    now,
                    &format!("seed {seed}, step {step}"),
                )
                .await;
            }
        }
    }
}

fn presentation(slots: &Check, id: u32, now: Micros, random: &mut Rng) -> Check {
    // These IDs are mostly zeros, so one can seem to lie across two others in a page.
    let mut bytes = [0; 12];
    bytes[..4].copy_from_slice(&id.to_le_bytes());
    let given = Presentation {
        id: ReservationId(bytes),
        estimate: random.u64(..100),
        presenter: random
            .choice([Presenter::Direct, Presenter::Envoy, Presenter::Unverified])
            .unwrap(),
    };
    let check = Check {
        reservation: Some(Arc::new(given)),
        ..slots.clone()
    };
    let advisory = check.times(0).in_role(Role::Advisory);
    match random.u8(..20) {
        0..=8 => check.charge(Charge::WithTheCall),
        9..=14 => advisory.to(Action::Settle),
        15..=16 => advisory.to(Action::Renew),
        17 => advisory.to(Action::Refuse),
        18 => advisory.times(1).to(Action::Undo { taken_at: now }),
        _ => slots.charge(Charge::Never),
    }
}

#[tokio::test]
async fn random_calls_for_several_clients_and_many_ids_are_answered_as_memory_does() {
    for (program, seeds) in [(VALKEY, 0..8), (REDIS, 8..10), (STRICT, 10..12)] {
        let (lua, rust) = (Rig::on(program).await, Rig::memory());
        for seed in seeds {
            let random = &mut Rng::with_seed(seed);
            let clients = ["ann", "bob"].map(|name| {
                let slots = limit(Algorithm::InFlight, random.u32(20..200), MINUTE);
                hit(&format!("{seed}/{name}"), slots)
            });
            let tokens = hit(&seed.to_string(), limit(Algorithm::FixedWindow, 40, MINUTE));
            let mut now = START;
            for step in 0..60 {
                now += random.choice([0, 1, SECOND, 8 * SECOND]).unwrap();
                let mut calls = Vec::new();
                for _ in 0..random.usize(1..60) {
                    let mut call = Vec::new();
                    for _ in 0..random.choice([1, 1, 1, 2]).unwrap() {
                        // The IDs move on, so that the old ones fill pages and are forgotten.
                        let id = random
                            .u32(..12 * step + 40)
                            .max(random.u32(..12 * step + 40));
                        let slots = &clients[random.usize(..2)];
                        call.push(match random.u16(..1500) {
                            0 => slots.to(Action::Clear),
                            _ => presentation(slots, id, now, random),
                        });
                    }
                    if random.u8(..10) == 0 {
                        call.push(tokens.charge(Charge::WithTheCall));
                    }
                    calls.push(call);
                }
                compare(
                    &lua,
                    &rust,
                    &calls,
                    now,
                    &format!("seed {seed}, step {step}"),
                )
                .await;
            }
        }
    }
}

pub(super) fn with_id(check: &Check, id: u32) -> Check {
    let given = Presentation {
        id: ReservationId::of(&id.to_le_bytes()),
        estimate: 1,
        presenter: Presenter::Direct,
    };
    Check {
        reservation: Some(Arc::new(given)),
        ..check.clone()
    }
}

/// A client's only call in a batch is written at once. A second check in the call makes it use a counter.
#[tokio::test]
async fn a_call_stores_the_same_whether_or_not_it_is_written_at_once() {
    const DUMP: &str = "local all, fields = redis.call('HGETALL', KEYS[1]), {}
        for index = 1, #all, 2 do fields[#fields + 1] = redis.sha1hex(all[index] .. all[index + 1]) end
        table.sort(fields)
        return table.concat(fields, ' ') .. ' ' .. redis.call('PEXPIRETIME', KEYS[1])";
    let stored = |rig: &Rig| {
        let dump = |key: &String| rig.server().cli(&["EVAL", DUMP, "1", key]);
        rig.server().keys().iter().map(dump).collect::<Vec<_>>()
    };
    let (alone, accompanied) = (Rig::on(VALKEY).await, Rig::on(VALKEY).await);
    let slots = hit("ann", limit(Algorithm::InFlight, 12, MINUTE));
    let nothing = hit("bob", slots.limit.clone())
        .times(0)
        .charge(Charge::Never);
    let random = &mut Rng::with_seed(1);
    let (mut open, mut settled) = (Vec::new(), 0);
    for step in 0..1500 {
        let check = if open.len() > random.usize(..16) {
            let id = open.swap_remove(random.usize(..open.len()));
            with_id(
                &slots.times(0).in_role(Role::Advisory).to(Action::Settle),
                id,
            )
        } else {
            open.push(step);
            with_id(&slots.charge(Charge::WithTheCall), step)
        };
        let reading = alone.read(&check).await;
        let is_settle = check.action == Action::Settle;
        settled += usize::from(is_settle && reading.standing == Standing::Open);
        assert_eq!(
            reading,
            accompanied.apply(&[check, nothing.clone()]).await[0],
            "step {step}"
        );
        if step % 50 == 0 {
            assert_eq!(stored(&alone), stored(&accompanied), "step {step}");
        }
        let time = random
            .choice([0, 0, SECOND / 10, SECOND, 3 * SECOND])
            .unwrap();
        alone.pass(time);
        accompanied.pass(time);
    }
    assert!(settled > 500, "only {settled} were open when settled");
}

#[tokio::test]
async fn a_malformed_key_later_in_a_batch_applies_no_reserve_or_settle_twice() {
    let rig = Rig::on(VALKEY).await;
    let slots = |name| hit(name, limit(Algorithm::InFlight, 5, MINUTE)).charge(Charge::WithTheCall);
    let (ann, bob, eve) = (slots("ann"), slots("bob"), slots("eve"));
    rig.read(&with_id(&eve, 1)).await;
    let key = rig.server().keys().remove(0);
    rig.server().cli(&["HSET", &key, "", "damaged"]);
    rig.read(&with_id(&bob, 1)).await;

    let calls = [
        with_id(&ann, 1),
        with_id(&bob.times(0).to(Action::Settle), 1),
        with_id(&eve, 2),
    ];
    let answers = calls.iter().map(|check| {
        rig.store
            .apply(std::slice::from_ref(check), FailurePolicy::Error, None)
    });
    let found: Vec<_> = join_all(answers)
        .await
        .into_iter()
        .map(|answer| answer.ok().map(|readings| readings[0].standing))
        .collect();
    assert_eq!(found, [Some(Standing::Open), Some(Standing::Open), None]);
    assert_eq!([rig.used(&ann).await, rig.used(&bob).await], [1, 0]);
}

#[tokio::test]
async fn a_full_store_refuses_a_reserve_and_a_settle_in_its_own_words() {
    let rig = Rig::on(VALKEY).await;
    let slots = hit("ann", limit(Algorithm::InFlight, 5, MINUTE)).charge(Charge::WithTheCall);
    rig.read(&with_id(&slots, 1)).await;
    rig.server().cli(&["CONFIG", "SET", "maxmemory", "1"]);
    for check in [
        with_id(&slots, 2),
        with_id(&slots.times(0).to(Action::Settle), 1),
    ] {
        let failure = rig
            .store
            .apply(&[check], FailurePolicy::Error, None)
            .await
            .unwrap_err();
        assert!(failure.to_string().contains(": OOM"), "{failure}");
    }
    rig.server().cli(&["CONFIG", "SET", "maxmemory", "0"]);
    assert_eq!(rig.used(&slots).await, 1);
}

/// Applies an action to each of some IDs at once, and returns what each was found to be.
async fn standings(rig: &Rig, action: Action, ids: std::ops::Range<u32>) -> Vec<Standing> {
    let slots = hit("ann", limit(Algorithm::InFlight, 1000, MINUTE)).to(action);
    let found = ids.map(async |id| rig.read(&with_id(&slots, id)).await.standing);
    join_all(found).await
}

/// Reserves and settles `count` IDs from `first` on, a hundred at a time.
async fn work(rig: &Rig, first: u32, count: u32) {
    for first in (first..first + count).step_by(100) {
        for action in [Action::Take(Charge::WithTheCall), Action::Settle] {
            let found = standings(rig, action, first..first + 100).await;
            assert_eq!(found, [Standing::Open; 100]);
        }
    }
}

fn stored_fields(rig: &Rig) -> usize {
    let key = rig.server().keys().remove(0);
    rig.server().cli(&["HLEN", &key]).parse().unwrap()
}

#[tokio::test]
async fn settled_ids_are_remembered_for_one_timeout_and_then_take_no_room() {
    let rig = Rig::on(VALKEY).await;
    work(&rig, 0, 1000).await;
    rig.pass(MINUTE - 1);
    for action in [Action::Settle, Action::Renew] {
        assert_eq!(
            standings(&rig, action, 0..1000).await,
            [Standing::Ended; 1000]
        );
    }
    assert_eq!(stored_fields(&rig), 2 + 1000 / 64);

    rig.pass(1);
    let found = standings(&rig, Action::Renew, 0..1000).await;
    assert_eq!(found, [Standing::Unknown; 1000]);
    work(&rig, 1000, 100).await;
    assert_eq!(stored_fields(&rig), 2 + 2, "only the pages with a new ID");
}

#[tokio::test]
async fn only_the_last_ten_thousand_settled_ids_are_remembered() {
    let rig = Rig::on(VALKEY).await;
    work(&rig, 0, 11_000).await;
    assert_eq!(stored_fields(&rig), 2 + 156);
    let found = standings(&rig, Action::Renew, 800..900).await;
    assert_eq!(found, [Standing::Unknown; 100]);
    let found = standings(&rig, Action::Renew, 1000..1100).await;
    assert_eq!(found, [Standing::Ended; 100]);
}
