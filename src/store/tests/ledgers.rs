//! Ledgers, which the Lua and the Rust must keep alike, and what faults in Valkey do to them.

use fastrand::Rng;

use super::servers::{REDIS, STRICT, VALKEY};
use super::twins::compare;
use super::*;
use crate::algorithm::{Alignment, BillingDay};

#[tokio::test]
async fn random_charges_leave_the_ledger_that_memory_has() {
    let (lua, rust) = (Rig::on(VALKEY).await, Rig::memory());
    let mut rows_compared = 0;
    for seed in 0..24 {
        let random = &mut Rng::with_seed(seed);
        let ledger = LedgerId([seed as u8; 9]);
        let entry = LedgerEntry {
            ledger,
            keep: random.u8(..3),
            name: "ann".into(),
        };
        let mut window = match seed % 3 {
            0 => limit(Algorithm::FixedWindow, 20, 30 * DAY),
            1 => Limit {
                alignment: Alignment::FirstCall,
                ..limit(Algorithm::FixedWindow, 20, 30 * DAY)
            },
            _ => monthly(20, "Europe/Paris"),
        };
        let mut now = START;
        for step in 0..50 {
            now += random.u64(..12 * DAY);
            if let Alignment::Calendar(calendar) = &mut window.alignment
                && step % 7 == 0
            {
                Arc::make_mut(calendar).billing = Some(BillingDay {
                    day: random.i8(1..=31),
                    changed: Some(now),
                });
            }
            let check = Check {
                ledger: Some(Arc::new(entry.clone())),
                ..hit(&seed.to_string(), window.clone())
            };
            let check = match random.u8(..10) {
                0 => check.to(Action::Refund),
                1 => check.to(Action::Undo {
                    taken_at: now - random.u64(..DAY).min(now - START),
                }),
                _ => check,
            };
            compare(
                &lua,
                &rust,
                &[vec![check.times(random.u64(..12))]],
                now,
                &format!("seed {seed}, step {step}"),
            )
            .await;
        }
        let expected = rows(&rust, ledger).await;
        assert_eq!(rows(&lua, ledger).await, expected, "seed {seed}");
        rows_compared += expected.len();
    }
    assert_eq!(rows_compared, 24);
}

/// The rows in the order of their names.
async fn rows(rig: &Rig, ledger: LedgerId) -> Vec<LedgerRow> {
    let (mut rows, mut next) = (Vec::new(), Some(LedgerCursor::default()));
    while let Some(cursor) = next {
        let page = rig
            .store
            .read_ledger(ledger, DAY, cursor, 100)
            .await
            .unwrap();
        rows.extend(page.rows.into_iter().map(|(_, row)| row));
        next = page.next;
    }
    rows.sort_by(|one, other| one.name.cmp(&other.name));
    rows
}

const CALLS: LedgerId = LedgerId([7; 9]);

/// One hit by a user, on a limit that has a ledger.
fn billed(user: &str, limit: Limit) -> Check {
    let entry = LedgerEntry {
        ledger: CALLS,
        keep: 2,
        name: user.to_owned().into(),
    };
    Check {
        ledger: Some(Arc::new(entry)),
        ..hit(user, limit)
    }
}

/// A take that only the general script can apply, which a batch must then use for all of its calls.
fn from_a_bucket() -> Check {
    hit("team", limit(Algorithm::TokenBucket, 1000, SECOND))
}

#[tokio::test]
async fn batches_of_takes_are_answered_and_billed_as_memory_does() {
    for (program, seeds) in [(VALKEY, 0..40), (REDIS, 40..50), (STRICT, 50..60)] {
        let (lua, rust) = (Rig::on(program).await, Rig::memory());
        for seed in seeds.clone() {
            let random = &mut Rng::with_seed(seed);
            let first_call = Limit {
                alignment: Alignment::FirstCall,
                ..limit(Algorithm::FixedWindow, 30, 20 * DAY)
            };
            let mut counters = [
                billed(&format!("{seed}/ann"), monthly(40, "Europe/Paris")),
                billed(&format!("{seed}/bob"), first_call),
                hit(
                    &seed.to_string(),
                    limit(Algorithm::FixedWindow, 25, 7 * DAY),
                ),
            ];
            let mut now = START;
            for step in 0..40 {
                now += random.u64(..6 * DAY);
                if let Alignment::Calendar(calendar) = &mut counters[0].limit.alignment
                    && random.u8(..10) == 0
                {
                    Arc::make_mut(calendar).billing = Some(BillingDay {
                        day: random.i8(1..=31),
                        changed: Some(now),
                    });
                }
                if random.u8(..10) == 0 {
                    counters[1] = counters[1].resized(random.u32(20..60));
                }
                let mut calls: Vec<_> = (0..random.usize(1..6))
                    .map(|_| takes(&counters, random))
                    .collect();
                // These batches show that each script reads what the other stored.
                if step % 5 == 4 {
                    calls.push(vec![from_a_bucket()]);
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
        let expected = rows(&rust, CALLS).await;
        assert_eq!(expected.len(), 2 * seeds.count());
        // The strict store reads each of a ledger's hashes by itself, which would take long.
        if program != STRICT {
            assert_eq!(rows(&lua, CALLS).await, expected);
        }
    }
}

/// One to four takes, which may name a counter more than once.
fn takes(counters: &[Check], random: &mut Rng) -> Vec<Check> {
    let charges = [
        Charge::IfAllowed,
        Charge::IfAllowed,
        Charge::IfAllowed,
        Charge::Always,
        Charge::Never,
    ];
    let roles = [Role::Enforced, Role::Enforced, Role::Advisory];
    let length = random.choice([1, 1, 2, 4]).unwrap();
    let take = |_| {
        random
            .choice(counters)
            .unwrap()
            .times(random.u64(..9))
            .charge(random.choice(charges).unwrap())
            .in_role(random.choice(roles).unwrap())
    };
    (0..length).map(take).collect()
}

#[tokio::test]
async fn a_period_that_began_without_the_ledger_does_not_overwrite_the_one_before() {
    let (rig, window) = (
        Rig::on(VALKEY).await,
        limit(Algorithm::FixedWindow, 99, DAY),
    );
    let check = billed("ann", window.clone());
    assert_eq!(rig.admitted(3, &[&check]).await, 3);
    rig.pass(DAY);
    rig.read(&hit("ann", window).times(40)).await;
    assert_eq!(rig.admitted(2, &[&check]).await, 2);

    let periods = rows(&rig, CALLS).await.remove(0).periods;
    let found: Vec<_> = periods.iter().map(|one| (one.start, one.used)).collect();
    assert_eq!(found, [(START + DAY, 42), (START, 3)]);
    assert_eq!(rig.server().cli(&["HLEN", &hash_of(&rig)]), "2");
}

#[tokio::test]
async fn a_clients_new_name_replaces_the_old_one_at_its_next_hit() {
    let rig = Rig::on(VALKEY).await;
    let window = limit(Algorithm::FixedWindow, 99, DAY);
    let check = billed("a-secret", window.clone());
    rig.read(&check).await;
    let ledger = billed("its-id", window).ledger;
    rig.read(&Check { ledger, ..check }).await;

    assert_eq!(rows(&rig, CALLS).await[0].name, "its-id");
    let stored = rig.server().cli(&["--no-raw", "HVALS", &hash_of(&rig)]);
    assert!(
        stored.contains("its-id") && !stored.contains("a-secret"),
        "{stored}"
    );
}

/// The key of the only ledger's only hash.
fn hash_of(rig: &Rig) -> String {
    let mut keys = rig.server().keys().into_iter();
    keys.find(|key| key.contains("l1:")).unwrap()
}

async fn last_loss(rig: &Rig) -> Micros {
    let page = rig
        .store
        .read_ledger(CALLS, DAY, LedgerCursor::default(), 1000);
    page.await.unwrap().last_loss
}

#[tokio::test]
async fn a_counter_that_the_store_lost_is_noticed_at_its_next_hit() {
    let rig = Rig::on(VALKEY).await;
    let check = billed("ann", limit(Algorithm::FixedWindow, 99, DAY));
    assert_eq!(rig.admitted(3, &[&check]).await, 3);
    assert_eq!(last_loss(&rig).await, 0);

    let mut keys = rig.server().keys().into_iter();
    let counter = keys.find(|key| !key.contains("l1:")).unwrap();
    rig.server().cli(&["DEL", &counter]);
    rig.pass(HOUR);
    rig.read(&check).await;
    assert_eq!(last_loss(&rig).await, START + HOUR);
}

#[tokio::test]
async fn a_full_hash_notes_a_loss_until_its_old_rows_can_be_removed() {
    let rig = Rig::on(VALKEY).await;
    // The limits of one descriptor share a hash tag.
    let check = |number: u64| {
        billed(
            "ann",
            limit(Algorithm::FixedWindow, 99, DAY + number * SECOND),
        )
    };
    for number in 0..65 {
        assert_eq!(rig.admitted(2, &[&check(number)]).await, 2);
    }
    assert_eq!(last_loss(&rig).await, START);
    assert_eq!(rows(&rig, CALLS).await.len(), 64);

    rig.pass(6 * DAY);
    assert_eq!(rig.admitted(2, &[&check(64)]).await, 2);
    assert_eq!(
        rig.server().cli(&["HLEN", &hash_of(&rig)]),
        "3",
        "one client, and the loss"
    );
}

#[tokio::test]
async fn a_ledger_that_cannot_be_written_fails_only_its_own_calls() {
    let window = limit(Algorithm::FixedWindow, 99, DAY);
    let (bad, plain) = (billed("ann", window.clone()), hit("bob", window));
    let faults = [
        (&["DEL HASH", "RPUSH HASH x"][..], "does not hold a counter"),
        (&["ACL SETUSER default -@hash"], "refuses a command"),
        (&["ACL SETUSER default -hget -hset"], "refuses a command"),
    ];
    for program in [VALKEY, REDIS] {
        for ((commands, cause), good) in faults
            .iter()
            .flat_map(|fault| [(fault, plain.clone()), (fault, from_a_bucket())])
        {
            let rig = Rig::on(program).await;
            rig.read(&bad).await;
            let hash = hash_of(&rig);
            for command in *commands {
                let command = command.replace("HASH", &hash);
                rig.server().cli(&command.split(' ').collect::<Vec<_>>());
            }
            let calls = [[&good], [&bad], [&good]];
            let answers = calls
                .iter()
                .map(|call| rig.store.apply(call, FailurePolicy::Error, None));
            let [first, second, third] = join_all(answers).await.try_into().unwrap();
            assert_eq!([first.unwrap()[0].after, third.unwrap()[0].after], [1, 2]);
            let failure = second.unwrap_err().to_string();
            assert!(failure.contains(cause), "{failure}");
            let counter = Check {
                ledger: None,
                ..bad.clone()
            };
            assert_eq!(
                rig.used(&counter).await,
                1,
                "the failed call is not charged"
            );
        }
    }
}
