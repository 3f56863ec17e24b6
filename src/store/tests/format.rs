//! What is stored in Valkey. Users have counters in this format: a change needs a new version in the keys.

use super::servers::{REDIS, VALKEY};
use super::*;

/// A key's value, or its list's first entry, in hexadecimal; and when it expires, in milliseconds after `START`.
fn stored(server: &Server, key: &str) -> (String, u64) {
    let script = "local value = redis.call('MGET', KEYS[1])[1] or redis.call('LINDEX', KEYS[1], 0)
                  return (value:gsub('.', function(byte) return string.format('%02x', byte:byte()) end))";
    let expires: u64 = server.cli(&["PEXPIRETIME", key]).parse().unwrap();
    (
        server.cli(&["EVAL", script, "1", key]),
        expires - START / 1000,
    )
}

#[tokio::test]
async fn keys_and_values_keep_their_form() {
    let server = Server::start().await;
    let rig = Rig::with(server, |settings| settings.main.key_prefix = "eu:".into()).await;
    let [fixed, sliding, log, bucket] =
        Algorithm::RATES.map(|algorithm| limit(algorithm, 7, MINUTE));
    for (limit, key, value, expires) in [
        (
            fixed,
            "eu:hg1:{8mp}Etyji/oVifq4v",
            "004e9180da330a0300000000",
            120_001,
        ),
        (
            sliding,
            "eu:hg1:{8mp}eu1qjjKElK0hA",
            "00c7fd7cda330a03000000000300000000",
            180_001,
        ),
        (
            log,
            "eu:hg1:{8mp}+yR8EJ/aNPvr5",
            "8030657cda330a000000000000000300000000",
            125_001,
        ),
        (
            bucket,
            "eu:hg1:{8mp}+PYRAeZh2CGbS",
            "40124a7dda330a050000000040a5ae02000000",
            102_001,
        ),
        (
            monthly(7, "Europe/Paris"),
            "eu:hg1:{8mp}81eqieGrJqHom",
            "003ceb3f49360a0600000000",
            (31 * 24 - 1) * 3_600_000 + 1,
        ),
    ] {
        for (seconds, hits) in [(50, 3), (65, 3)] {
            rig.time.set(START + seconds * SECOND);
            assert!(
                rig.read(&hit("ann", limit.clone()).times(hits))
                    .await
                    .charged
            );
        }
        assert_eq!(rig.server().keys(), [key]);
        assert_eq!(
            stored(rig.server(), key),
            (value.to_owned(), expires),
            "{limit:?}"
        );
        rig.server().run("FLUSHALL");
    }
}

#[tokio::test]
async fn an_unspent_counter_has_no_key() {
    let rig = Rig::on(VALKEY).await;
    for check in Algorithm::RATES.map(|algorithm| hit("ann", limit(algorithm, 5, MINUTE))) {
        for undoing in [
            Action::Refund,
            Action::Clear,
            Action::Undo { taken_at: START },
        ] {
            rig.read(&check).await;
            rig.read(&check.to(undoing)).await;
            rig.read(&check.times(6)).await;
            assert!(rig.server().keys().is_empty(), "{undoing:?} of {check:?}");
        }
    }
}

#[tokio::test]
async fn the_references_keys_are_decimal_counts_named_by_their_window() {
    let rig = Rig::with(Server::start().await, |settings| {
        settings.main.key_prefix = "eu:".into()
    })
    .await;
    let check = hit("ann", limit(Algorithm::FixedWindow, 5, HOUR)).charge(Charge::Always);
    let check = Check {
        envoy_key: Some("shop_user_ann_".into()),
        ..check
    };
    rig.server().run("SET eu:shop_user_ann_2871763200 3");
    rig.pass(HOUR - SECOND);
    assert_eq!(rig.admitted(4, &[&check]).await, 2);
    assert_eq!(rig.read(&check.times(0)).await.reset, SECOND);
    rig.pass(SECOND);
    assert_eq!(rig.admitted(1, &[&check]).await, 1);
    assert_eq!(
        rig.server().cli(&[
            "MGET",
            "eu:shop_user_ann_2871763200",
            "eu:shop_user_ann_2871766800"
        ]),
        "7\n1"
    );
    let seconds_left: u64 = rig
        .server()
        .cli(&["TTL", "eu:shop_user_ann_2871766800"])
        .parse()
        .unwrap();
    assert!((3000..=3600).contains(&seconds_left));
}

#[test]
fn no_two_subjects_share_a_name() {
    let own = |text: &'static str| CountedValue::Own(text.as_bytes());
    let subjects = [
        ("a", vec![("b", own("c"))]),
        ("a", vec![("b", CountedValue::Shared(b"c"))]),
        ("a", vec![("bc", own(""))]),
        ("a", vec![("b_c", own(""))]),
        ("a", vec![("", own("bc"))]),
        ("ab", vec![("", own("c"))]),
        ("a", vec![("b", own("c")), ("", own(""))]),
        ("a", vec![("b", own("c")), ("d", own("e"))]),
        ("a", vec![("b", own("c_d_e"))]),
        ("a", vec![("b", own("ck\0\0\0\x01dv\0\0\0\x01e"))]),
    ];
    let meter = MeterId::of(&limit(Algorithm::FixedWindow, 1, MINUTE));
    let names = subjects.iter().map(|(domain, entries)| {
        let entries = entries
            .iter()
            .map(|(key, value)| (key.as_bytes(), value.clone()));
        CounterKey::new(Subject::new(domain.as_bytes(), entries), meter)
    });
    assert_eq!(
        names.collect::<std::collections::HashSet<_>>().len(),
        subjects.len()
    );
}

#[tokio::test]
async fn a_malformed_value_fails_only_the_calls_that_name_it() {
    let window = |user| hit(user, limit(Algorithm::FixedWindow, 9, HOUR)).charge(Charge::Always);
    let log = |user| hit(user, limit(Algorithm::SlidingLog, 9, HOUR));
    let envoy = |user: &str| Check {
        envoy_key: Some(format!("{user}_").into()),
        ..window("any")
    };
    let mut cases = vec![
        (window("bad"), window("good"), "SET KEY x"),
        (
            window("bad"),
            window("good").charge(Charge::IfAllowed),
            "SET KEY x",
        ),
        (envoy("bad"), envoy("good"), "SET KEY x"),
        (log("bad"), log("good"), "LSET KEY 0 x"),
        (log("bad"), log("good"), "RPUSH KEY x"),
    ];
    for algorithm in Algorithm::RATES {
        cases.push((
            hit("bad", limit(algorithm, 9, HOUR)),
            log("good"),
            "SET KEY x",
        ));
    }
    for (program, envoy_keys) in [(VALKEY, true), (REDIS, false)] {
        let server = Server::start_with(program, &[]).await;
        let rig = Rig::with(server, |settings| settings.main.envoy_keys = envoy_keys).await;
        for (bad, good, damage) in &cases {
            rig.server().run("FLUSHALL");
            rig.read(bad).await;
            let key = rig.server().keys().remove(0);
            rig.server()
                .cli(&damage.replace("KEY", &key).split(' ').collect::<Vec<_>>());

            let calls = [[good], [bad], [good]];
            let answers = join_all(
                calls
                    .iter()
                    .map(|call| rig.store.apply(call, FailurePolicy::Error, None)),
            )
            .await;
            let counts: Vec<_> = answers
                .iter()
                .map(|answer| {
                    answer
                        .as_ref()
                        .map(|readings| readings[0].after)
                        .map_err(|failure| failure.cause)
                })
                .collect();
            assert_eq!(
                counts,
                [Ok(1), Err(Cause::Rejected), Ok(2)],
                "{damage} on {bad:?}"
            );
        }
    }
}

#[tokio::test]
async fn a_call_that_fails_on_a_malformed_value_makes_no_conditional_take() {
    let rig = Rig::on(VALKEY).await;
    let [bad, good] = ["bad", "good"].map(|user| hit(user, limit(Algorithm::FixedWindow, 9, HOUR)));
    rig.read(&bad).await;
    let key = rig.server().keys().remove(0);
    rig.server().cli(&["SET", &key, "x"]);

    let call = [&good, &bad];
    let answer = rig.store.apply(&call, FailurePolicy::Error, None).await;
    assert_eq!(answer.unwrap_err().cause, Cause::Rejected);
    assert_eq!(rig.used(&good).await, 0);
    assert_eq!(rig.server().cli(&["GET", &key]), "x");
}
