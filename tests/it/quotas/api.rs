//! The routes, the RPCs and the library, on each store.

use headgate::{ClientChange, FailurePolicy, LedgerQuery, Limiter, Request, Rules, SizeSource};

use super::*;
use crate::store::documented_acl;
use crate::support::calls::{json_request, v1};
use crate::support::stores::{Store, on_every_store};
use crate::support::valkey::{REDIS, VALKEY, Valkey};

on_every_store!(
    records_reach_every_replica_and_the_ledger_sums_them,
    the_library_has_records_and_a_ledger
);

async fn records_reach_every_replica_and_the_ledger_sums_them(store: &Store) {
    let replicas = store.replicas_of(server).await;
    let (one, other) = (&replicas[0], replicas.last().unwrap());
    tokio::join!(ready(one), ready(other));
    assert_eq!(
        one.client()
            .await
            .admitted(4, "shop", &["tenant=acme"])
            .await,
        3
    );
    one.process.logged("percentage of its quota").await;

    set(
        one,
        tenant("acme", json!({"plan": "pro", "note": "since May"})),
    )
    .await;
    assert_eq!(
        one.usage("shop", "tenant=acme").await[0]["size_source"],
        "plan"
    );
    has_size(other, "acme", 100).await;
    let order = json!({"domain": "shop", "entries": [tenant("acme", json!({}))], "limit": "calls", "hits": 5, "id": "o1"});
    for (replica, created) in [(one, true), (other, false)] {
        assert_eq!(
            replica
                .admin("/v1/clients/grant", order.clone())
                .await
                .json()["created"],
            created
        );
    }
    has_size(other, "acme", 105).await;
    assert_eq!(
        other
            .client()
            .await
            .admitted(110, "shop", &["tenant=acme"])
            .await,
        102
    );

    let ledger = one
        .admin("/v1/ledger", json!({"domain": "shop", "limit": "calls"}))
        .await
        .json();
    let row = &ledger["rows"][0];
    assert_eq!(
        json!([
            row["entries"],
            row["used"],
            row["size"],
            ledger["gaps"]
                .as_array()
                .unwrap()
                .iter()
                .map(|gap| &gap["cause"])
                .collect::<Vec<_>>()
        ]),
        json!([[{"key": "tenant", "value": "acme"}], 105, 105, ["began"]])
    );

    set(
        other,
        tenant("acme", json!({"blocked": true, "clear": ["plan"]})),
    )
    .await;
    let denied = other
        .post("/v1/check", &json_request("shop", &["tenant=acme"]))
        .await;
    assert_eq!(
        (denied.status, &denied.json()["message"]),
        (403, &json!("denied, because the client is blocked"))
    );
    let record = get(other, "acme").await;
    assert_eq!(
        json!([record["plan"], record["note"], record["blocked"]]),
        json!([null, "since May", true])
    );

    let deleted = other
        .admin(
            "/v1/clients/delete",
            tenant("acme", json!({"domain": "shop"})),
        )
        .await;
    assert_eq!(deleted.json(), json!({"deleted": true}));
    has_size(one, "acme", 3).await;
    assert_eq!(
        one.admin("/v1/clients/get", tenant("acme", json!({"domain": "shop"})))
            .await
            .status,
        404
    );
}

async fn the_library_has_records_and_a_ledger(store: &Store) {
    let rules = Rules::parse(RULES).unwrap();
    let limiter = match store {
        Store::Memory => Limiter::in_memory(rules),
        _ => Limiter::connect(rules, &store.url(), FailurePolicy::Error)
            .await
            .unwrap(),
    };
    let change = ClientChange::new("tenant", "acme").plan("pro");
    eventually("a write", async || {
        limiter.set_clients("shop", [change.clone()]).await.is_ok()
    })
    .await;
    assert!(
        limiter
            .grant("shop", &[("tenant", "acme")], "calls", 5, "o1")
            .await
            .unwrap()
    );
    let decision = limiter
        .check(
            &Request::new("shop")
                .descriptor([("tenant", "acme")])
                .cost(40),
        )
        .await
        .unwrap();
    assert_eq!(
        (decision.limits[0].remaining, decision.limits[0].size_source),
        (65, SizeSource::Grant)
    );

    let page = limiter
        .ledger(&LedgerQuery::new("shop", "calls"), None)
        .await
        .unwrap();
    assert_eq!((page.items[0].used, page.next), (40, None));
    let listed = limiter.list_clients("shop", None).await.unwrap();
    assert_eq!(listed.items[0].plan.as_deref(), Some("pro"));
    assert!(
        limiter
            .delete_client("shop", "tenant", "acme")
            .await
            .unwrap()
    );
    assert!(
        limiter
            .client("shop", "tenant", "acme")
            .await
            .unwrap()
            .is_none()
    );
}

#[tokio::test]
async fn the_same_calls_work_over_grpc() {
    fn with_token<T>(message: T) -> tonic::Request<T> {
        let mut request = tonic::Request::new(message);
        request
            .metadata_mut()
            .insert("authorization", "Bearer the-admin-token".parse().unwrap());
        request
    }
    let server = server().start().await;
    let mut clients = v1::clients_client::ClientsClient::new(server.client().await.0);
    let client = |number: usize| v1::Client {
        key: "tenant".into(),
        value: Some(number.to_string()),
        plan: Some("pro".into()),
        ..Default::default()
    };
    let set = |count| v1::SetClientsRequest {
        domain: "shop".into(),
        clients: (0..count).map(client).collect(),
        ..Default::default()
    };
    assert_eq!(
        clients.set(set(1)).await.unwrap_err().code(),
        tonic::Code::Unauthenticated
    );
    assert_eq!(
        clients.set(with_token(set(1001))).await.unwrap_err().code(),
        tonic::Code::InvalidArgument
    );
    clients.set(with_token(set(1000))).await.unwrap();

    let list = v1::ListClientsRequest {
        domain: "shop".into(),
        ..Default::default()
    };
    let page = clients.list(with_token(list)).await.unwrap().into_inner();
    assert!(page.clients.len() == 100 && !page.next_page_token.is_empty());
    let by_id = v1::ClientRequest {
        domain: "shop".into(),
        id: page.clients[0].id.clone(),
        ..Default::default()
    };
    let found = clients
        .get(with_token(by_id.clone()))
        .await
        .unwrap()
        .into_inner();
    assert_eq!(found.client.as_ref(), page.clients.first());
    clients.delete(with_token(by_id.clone())).await.unwrap();
    assert_eq!(
        clients.get(with_token(by_id)).await.unwrap_err().code(),
        tonic::Code::NotFound
    );

    server.client().await.ask("shop", &["tenant=acme"]).await;
    let ledger = v1::LedgerRequest {
        domain: "shop".into(),
        limit: "calls".into(),
        ..Default::default()
    };
    assert_eq!(
        clients
            .ledger(with_token(ledger))
            .await
            .unwrap()
            .into_inner()
            .rows[0]
            .used,
        1
    );
}

#[tokio::test]
async fn bad_input_changes_nothing_and_names_the_client_and_the_field() {
    let server = server().start().await;
    for (fields, cause) in [
        (json!({"plan": "gold"}), "client tenant=bad: `plan`"),
        (
            json!({"sizes": {"calls": {}}}),
            "client tenant=bad: `sizes.calls`",
        ),
        (
            json!({"sizes": {"calls": {"size": 1, "until": "tomorrow"}}}),
            "client tenant=bad: `sizes.calls.until`",
        ),
        (
            json!({"blocked_until": "2030-01-01"}),
            "client tenant=bad: `blocked_until`",
        ),
        (json!({"id": "17"}), "client tenant=bad: `id`"),
        (json!({"billing_day": -1}), "clients[1].billing_day"),
        (json!({"paln": "pro"}), "unknown field `paln`"),
    ] {
        let clients = [
            tenant("good", json!({"plan": "pro"})),
            tenant("bad", fields),
        ];
        let reply = server
            .admin(
                "/v1/clients/set",
                json!({"domain": "shop", "clients": clients}),
            )
            .await;
        assert!(
            reply.status == 400 && reply.body.contains(cause),
            "{reply:?}"
        );
    }
    assert_eq!(get(&server, "good").await, Value::Null);
}

#[tokio::test]
async fn a_secret_value_is_never_stored_logged_or_shown() {
    const SECRET: &str = "sk-live-hunter2";
    let valkey = Valkey::start_with(VALKEY, &["--rdbcompression", "no"]).await;
    let flags = [
        "--refusal-history",
        "--log-level=trace",
        "--response-dynamic-metadata",
    ];
    let server = server().store(&valkey.url()).args(flags).start().await;
    ready(&server).await;
    let (descriptor, miss) = (
        format!("api_key={SECRET}"),
        format!("api_key={SECRET},deeper=x"),
    );
    let mut shown = server
        .command(&["client", "set", "shop", &descriptor, "--plan", "pro"])
        .await
        .1;
    for _ in 0..3 {
        shown += &server
            .post("/json", &json_request("shop", &[&descriptor, &miss]))
            .await
            .body;
    }
    eventually("the history", async || {
        valkey.keys().iter().any(|key| key.contains("h1:"))
    })
    .await;
    for command in [
        &["why", "shop", &descriptor][..],
        &["why", "shop", &miss],
        &["client", "export", "shop"],
        &["ledger", "shop", "keys"],
        &["reset", "--json", "shop", &descriptor],
    ] {
        let (code, output) = server.command(command).await;
        // A ledger that began in this period says so.
        assert_eq!(code, i32::from(command[0] == "ledger"), "{output}");
        shown += &output;
    }
    for path in ["/api/state", "/api/fleet", "/stats"] {
        shown += &crate::support::calls::get(&server.debug_url(path))
            .await
            .body;
    }
    valkey.run("SAVE");
    shown += &String::from_utf8_lossy(&std::fs::read(valkey.folder().join("dump.rdb")).unwrap());
    shown += &(server.metrics().await + &server.process.log());
    let leaks: Vec<_> = shown.lines().filter(|line| line.contains(SECRET)).collect();
    assert!(
        leaks.is_empty() && shown.contains("change=counter.reset"),
        "{leaks:?}"
    );
}

#[tokio::test]
async fn the_documented_acl_is_enough_for_records_ledgers_reservations_and_the_history() {
    for program in [VALKEY, REDIS] {
        let valkey = Valkey::start_with(program, &[]).await;
        let url = format!("redis://headgate:PASSWORD@{}", valkey.address());
        valkey.run(&documented_acl("headgate"));
        let server = server().store(&url).args(["--refusal-history"]);
        valkey.run(&documented_acl("headgate +hget"));
        let server = server.start().await;
        ready(&server).await;
        set(
            &server,
            tenant("acme", json!({"sizes": {"calls": {"size": 70}}})),
        )
        .await;
        let client = server.client().await;
        for id in 0..75 {
            assert_eq!(
                client
                    .allows("shop", &[&format!("tenant=acme,headgate_reserve={id}")])
                    .await,
                id < 70
            );
        }
        eventually("the history", async || {
            valkey.keys().iter().any(|key| key.contains("h1:"))
        })
        .await;
        for command in [
            &["ledger", "shop", "calls"][..],
            &["client", "delete", "shop", "tenant=acme"],
        ] {
            assert_eq!(
                server.command(command).await.0,
                i32::from(command[0] == "ledger")
            );
        }
        let fleet = crate::support::calls::get(&server.debug_url("/api/fleet"))
            .await
            .json();
        assert_eq!(fleet["refused_clients"][0]["descriptor"], "tenant=acme");
        assert_eq!(
            valkey.cli(&["ACL", "LOG"]),
            "",
            "{program} denied a command"
        );
    }
}
