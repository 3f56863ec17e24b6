//! From no limits to the right ones: `top`, `suggest`, and what `replay` needs to confirm them.

use std::fmt::Write;
use std::fs;

use serde_json::{Value, json};

use crate::support::eventually;
use crate::support::headgate::Headgate;

const RULES: &str = "
domain: shop
client_keys: [tenant]
secret_keys: [api_key]
plans: {pro: {calls: 20}}
descriptors:
  - {key: tenant, rate_limit: {name: calls, requests_per_unit: 10, unit: year}}
  - {key: api_key, rate_limit: {unlimited: true}}
  - {key: site, rate_limit: {name: shared, requests_per_unit: 3, unit: year}}
  - {key: remote_address, rate_limit: {algorithm: sliding_log, requests_per_unit: 5, unit: second, unit_multiplier: 10}}
  - key: user
    rate_limits: [{requests_per_unit: 1000, unit: day}, {requests_per_unit: 10, unit: day, dry_run: true}]
";

async fn server() -> Headgate {
    Headgate::with_rules(RULES)
        .with_admin_token()
        .args(["--refusal-history"])
        .start()
        .await
}

/// The JSON that a command prints before its warnings.
fn report(output: &str) -> Value {
    serde_json::Deserializer::from_str(output)
        .into_iter()
        .next()
        .unwrap()
        .unwrap()
}

fn time(millis: u64) -> jiff::Timestamp {
    jiff::Timestamp::from_millisecond(1_740_830_400_000 + millis as i64).unwrap()
}

fn calls(count: usize, descriptor: &str) -> String {
    format!(
        "{}\n",
        json!({"time": time(0).to_string(), "descriptors": [descriptor]})
    )
    .repeat(count)
}

#[tokio::test]
async fn top_lists_heavy_clients_whether_or_not_they_are_refused() {
    let server = server().await;
    let client = server.client().await;
    for (count, descriptor) in [
        (30, "tenant=big"),
        (10, "tenant=small"),
        (5, "api_key=hush"),
    ] {
        client.admitted(count, "shop", &[descriptor]).await;
    }
    let expected = json!([{"rule": "tenant", "hits": 40, "clients": [
        {"client": "tenant=big", "hits": 30, "cut": false}, {"client": "tenant=small", "hits": 10, "cut": false}]}]);
    for rule in ["tenant", "calls"] {
        assert_eq!(
            report(&server.run(&format!("top shop {rule} --json"), 0).await)["rules"],
            expected
        );
    }
    let all = server.run("top shop", 0).await;
    assert!(
        all.contains("30    75.0%   tenant=big")
            && all.contains("api_key=")
            && !all.contains("hush"),
        "{all}"
    );
    assert!(
        server
            .run("top shop tenent", 2)
            .await
            .contains("did you mean `tenant`?")
    );

    server.run("client erase shop tenant=big", 0).await;
    assert!(!server.run("top shop", 0).await.contains("big"));
}

#[tokio::test]
async fn why_lists_a_clients_refusals_by_a_shared_limit() {
    let server = server().await;
    // Only the first has one of the `client_keys`.
    for (client, site) in [("tenant=acme", "site=eu"), ("user=ada", "site=us")] {
        assert_eq!(
            server
                .client()
                .await
                .admitted(8, "shop", &[client, site])
                .await,
            3
        );
        eventually("the refusals", async || {
            let output = server.run(&format!("why shop {client} --json"), 0).await;
            let refusals = report(&output)["refusals"].take();
            json!([
                refusals[0]["client"],
                refusals[0]["limit"],
                refusals[0]["count"]
            ]) == json!([site, "shared", 5])
        })
        .await;
    }
}

#[tokio::test]
async fn a_replay_of_the_suggested_rules_confirms_their_figure() {
    let (server, mut random) = (server().await, fastrand::Rng::with_seed(1));
    let mut lines = Vec::new();
    for client in 0..400 {
        for _ in 0..(2.0 / (random.f64() + 0.01)) as usize {
            lines.push((random.u64(..200_000), client));
        }
    }
    lines.sort_unstable();
    let line = |(at, client): &(u64, u32)| {
        format!(
            "{}\n",
            json!({"time": time(*at).to_string(), "key": format!("k{client}")})
        )
    };
    fs::write(
        server.path("log"),
        lines.iter().map(line).collect::<String>(),
    )
    .unwrap();

    for descriptors in [
        "--descriptor user=key",
        "--descriptor tier==free,null=key --descriptor tier==free",
    ] {
        let output = server
            .run(&format!("suggest --refuse 5 {descriptors} log"), 0)
            .await;
        let (rules, _) = output.split_once("Calls: ").unwrap();
        assert!(
            rules.contains("unit: minute") && !rules.contains("unit: day"),
            "{output}"
        );
        fs::write(server.path("suggested.yaml"), rules).unwrap();
        server.run("check --strict suggested.yaml", 0).await;

        let replayed = report(
            &server
                .run(
                    &format!("replay --json --rules suggested.yaml {descriptors} log"),
                    0,
                )
                .await,
        );
        let clients = replayed["rules"][0]["clients"].as_u64().unwrap();
        assert!(
            (10..=20).contains(&clients) && replayed["refused"] == 0,
            "{replayed}"
        );
        assert!(
            rules.contains(&format!("would have refused {clients} of 400 clients")),
            "{output}"
        );
    }
}

#[tokio::test]
async fn lines_of_long_requests_are_put_back_in_order() {
    let (server, mut random) = (server().await, fastrand::Rng::with_seed(1));
    let mut requests: Vec<_> = (0..2000)
        .map(|number| (number / 20 * 3000, random.u64(..60_000), number % 20))
        .collect();
    requests.sort_by_key(|(start, duration, _)| start + duration);
    let mut log = String::new();
    for (start, _, client) in requests {
        writeln!(
            log,
            r#"[{}] "GET / HTTP/1.1" 200 - 0 5 1 1 "192.0.2.{client}" "curl" "-" "shop" "-""#,
            time(start)
        )
        .unwrap();
    }
    fs::write(server.path("log"), log).unwrap();

    let output = server.run("replay --json --rules rules.yaml log", 0).await;
    assert!(
        report(&output)["refused"] == 0 && !output.contains("overstated"),
        "{output}"
    );
    let output = server
        .run("replay --json --reorder 1s --rules rules.yaml log", 0)
        .await;
    assert!(
        report(&output)["refused"] != 0 && output.contains("raise --reorder"),
        "{output}"
    );
}

#[tokio::test]
async fn a_replay_takes_an_export_and_names_the_clients_of_a_dry_run() {
    let server = server().await;
    server
        .run("client set shop tenant=acme --plan pro", 0)
        .await;
    server
        .run(
            "client grant shop tenant=acme --limit calls --hits 2 --id 1",
            0,
        )
        .await;
    server.run("client set shop tenant=bad --blocked", 0).await;
    fs::write(
        server.path("records"),
        server.run("client export shop", 0).await,
    )
    .unwrap();
    fs::write(
        server.path("log"),
        calls(30, "tenant=acme") + &calls(1, "tenant=bad") + &calls(30, "user=ada"),
    )
    .unwrap();

    let output = server.run("replay --json --rules rules.yaml log", 0).await;
    assert!(
        report(&output)["refused"] == 20 && output.contains("has plans"),
        "{output}"
    );
    let output = server
        .run("replay --json --rules rules.yaml --records records log", 0)
        .await;
    let replayed = report(&output);
    assert!(!output.contains("warning"), "{output}");
    // The grant is for the present period, which is not the log's.
    assert_eq!(
        json!([
            replayed["refused"],
            replayed["denied"],
            replayed["shadowed"]
        ]),
        json!([10, 1, 20])
    );
    assert_eq!(
        replayed["rules"][0]["top_clients"],
        json!([{"descriptor": "user=ada", "calls": 20, "exact": true}])
    );
}

#[tokio::test]
async fn wrapped_lines_and_haproxys_are_read() {
    let server = server().await;
    let nginx =
        r#"192.0.2.1 - - [01/Mar/2025:12:00:00 +0000] "GET /a HTTP/1.1" 200 5 "-" "curl/8""#;
    let envoy = r#"[2025-03-01T12:00:00.100Z] "GET /a HTTP/1.1" 200 - 0 5 3 2 "192.0.2.1" "curl/8" "id" "shop" "-""#;
    let haproxy = r#"192.0.2.1:3317 [01/Mar/2025:12:00:00.655] in~ web/one 0/0/1/2/3 200 5 - - ---- 1/1/0/0/0 0/0 {curl} "GET https://shop/a HTTP/2.0""#;
    let docker = json!({"log": format!("{nginx}\n"), "stream": "stdout"}).to_string();
    let lines = [
        format!("web-1  | {nginx}"),
        format!("\x1b[36mweb_1  |\x1b[0m 2025-03-01T12:00:00.1Z {nginx}"),
        format!("Mar  1 12:00:00 web1 nginx: {nginx}"),
        format!("2025-03-01T12:00:00.1+00:00 web1 nginx[7]: {nginx}"),
        format!("<190>1 2025-03-01T12:00:00Z web1 envoy 7 - - {envoy}"),
        json!({"message": format!("ACCESS {envoy}")}).to_string(),
        json!({"message": docker}).to_string(),
        docker,
        haproxy.to_owned(),
        format!("<134>Mar  1 12:00:00 haproxy[14389]: {haproxy}"),
    ];
    for line in lines {
        fs::write(server.path("log"), &line).unwrap();
        let output = server
            .run("suggest --descriptor ip=client_ip,path=path log", 0)
            .await;
        assert!(
            output.contains("from 2025-03-01T12:00:00")
                && output.contains("ip=192.0.2.1,path=/a\n"),
            "{line}: {output}"
        );
    }
}
