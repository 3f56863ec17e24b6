//! `config/reservations`, with a real Envoy, two replicas and Valkey.

use std::cell::Cell;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use futures_util::future::join_all;

use super::upstream::Upstream;
use crate::support::envoy::Envoy;
use crate::support::headgate::Headgate;
use crate::support::process::{free_port, loopback};
use crate::support::stores::Store;
use crate::support::{calls, eventually, shipped_config};

struct Fixture {
    replicas: Vec<Headgate>,
    upstream: Arc<Upstream>,
    envoy: Option<Envoy>,
    port: u16,
    client: reqwest::Client,
    _store: Store,
}

impl Fixture {
    /// `edit` is applied to both shipped files.
    async fn start(edit: impl Fn(String) -> String) -> Self {
        let store = Store::valkey().await;
        let replicas = store
            .replicas(&edit(shipped_config("reservations/rules.yaml", &[])))
            .await;
        let ((upstream, upstream_port), port, stand_in) =
            (Upstream::start(), free_port(), free_port());
        let config = shipped_config(
            "reservations/envoy.yaml",
            &[(10000, port), (10001, stand_in), (8081, 1)],
        );
        let endpoint = |port: u16| {
            format!(
                "- endpoint: {{address: {{socket_address: {{address: 127.0.0.1, port_value: {port}}}}}}}"
            )
        };
        let both = replicas
            .iter()
            .map(|replica| endpoint(replica.grpc.port()))
            .collect::<Vec<_>>();
        let config = config
            .replace(&endpoint(1), &both.join("\n              "))
            .replace(&endpoint(stand_in), &endpoint(upstream_port))
            // Envoy lets a late answer through, and a loaded machine can make any answer late.
            .replace("timeout: 0.25s", "timeout: 30s")
            .replace("timeout: 1s", "timeout: 30s");
        let envoy = Some(Envoy::start(&edit(config)).await);
        Self {
            replicas,
            upstream,
            envoy,
            port,
            client: calls::http(),
            _store: store,
        }
    }

    /// Returns once the head of the answer has come. Dropping the response hangs up.
    async fn open(&self, path: &str) -> reqwest::Response {
        let request = self
            .client
            .get(format!("http://127.0.0.1:{}{path}", self.port));
        let request = request
            .header("x-tenant", "acme")
            .header("x-account", "ada")
            .header("x-request-id", "always-the-same");
        request.send().await.unwrap()
    }

    async fn finish(&self, path: &str) -> u16 {
        let response = self.open(path).await;
        let status = response.status().as_u16();
        response.text().await.unwrap();
        status
    }

    /// Starts a request with a chunked body, and returns once the application has it and is holding back the answer.
    async fn hold(&self, path: &str) -> TcpStream {
        let before = self.upstream.received.load(SeqCst);
        self.upstream.holds.store(true, SeqCst);
        let mut stream = TcpStream::connect(loopback(self.port)).unwrap();
        let headers = "host: app\r\nx-tenant: acme\r\nx-account: ada\r\ntransfer-encoding: chunked";
        write!(stream, "POST {path} HTTP/1.1\r\n{headers}\r\n\r\n").unwrap();
        eventually("the request", async || {
            self.upstream.received.load(SeqCst) > before
        })
        .await;
        stream
    }

    /// Sends requests that are all under way at once. Returns how many reached the application.
    async fn in_parallel(&self, count: usize, path: &str) -> usize {
        let (before, refused) = (self.upstream.received.load(SeqCst), Cell::new(0));
        self.upstream.holds.store(true, SeqCst);
        let requests = join_all((0..count).map(|_| async {
            let is_refused = self.finish(path).await == 429;
            refused.set(refused.get() + usize::from(is_refused));
        }));
        let release = async {
            eventually("every verdict", async || {
                self.upstream.received.load(SeqCst) - before + refused.get() == count
            })
            .await;
            self.upstream.holds.store(false, SeqCst);
        };
        tokio::join!(requests, release);
        count - refused.get()
    }

    async fn used_is(&self, descriptor: &str, used: u64) {
        eventually(&format!("{used} used"), async || {
            self.replicas[0].usage("app", descriptor).await[0]["used"] == used
        })
        .await;
    }

    async fn settled(&self, count: usize) {
        let settled = async |replica: &Headgate| {
            replica
                .metric("headgate_reservations_total", &[("event", "settled")])
                .await
        };
        let sum = async || {
            join_all(self.replicas.iter().map(settled))
                .await
                .into_iter()
                .sum::<f64>()
        };
        eventually(&format!("{count} settles"), async || {
            sum().await == count as f64
        })
        .await;
    }
}

#[tokio::test]
async fn fifty_clients_never_have_more_than_five_in_flight() {
    let fixture = Fixture::start(|text| text).await;
    assert_eq!(fixture.in_parallel(50, "/reports").await, 5);
    let client = async |number: usize| {
        while fixture.upstream.received.load(SeqCst) < 100 {
            if number.is_multiple_of(2) {
                fixture.finish("/reports").await;
            } else {
                drop(fixture.open("/reports").await);
            }
        }
    };
    join_all((0..50).map(client)).await;
    fixture.used_is("reports=acme", 0).await;
    assert_eq!(fixture.upstream.most_at_once.load(SeqCst), 5);
    for replica in &fixture.replicas {
        assert!(replica.metric("headgate_decisions_total", &[]).await > 0.0);
    }
}

#[tokio::test]
async fn a_client_that_repeats_its_own_request_id_gains_nothing() {
    let fixture = Fixture::start(|text| {
        text.replace("use_remote_address: true", "use_remote_address: false")
    })
    .await;
    fixture.upstream.holds.store(true, SeqCst);
    let mut held = Vec::new();
    for _ in 0..30 {
        held.push(fixture.open("/reports").await);
    }
    assert_eq!(
        held.iter()
            .filter(|response| response.status() == 200)
            .count(),
        5
    );
}

#[tokio::test]
async fn after_envoy_is_killed_the_slots_return_at_the_timeout() {
    let mut fixture =
        Fixture::start(|text| text.replace("reservation_timeout: 2m", "reservation_timeout: 5s"))
            .await;
    fixture.upstream.holds.store(true, SeqCst);
    let held = join_all((0..5).map(|_| fixture.open("/reports"))).await;
    assert!(held.iter().all(|response| response.status() == 200));
    fixture.envoy = None;
    fixture.used_is("reports=acme", 0).await;
    fixture.settled(0).await;
}

#[tokio::test]
async fn a_stream_pays_its_true_count_and_a_cut_one_the_estimate() {
    let fixture = Fixture::start(|text| text).await;
    assert_eq!(fixture.in_parallel(20, "/chat").await, 3);
    fixture.used_is("chat=acme", 3 * 42).await;

    fixture.upstream.holds.store(true, SeqCst);
    drop(fixture.open("/chat").await);
    fixture.settled(4).await;
    fixture.used_is("chat=acme", 3 * 42 + 300).await;
}

#[tokio::test]
async fn wrong_passwords_lock_an_account_and_right_ones_use_up_nothing() {
    let fixture = Fixture::start(|text| text).await;
    for round in 1..=2 {
        assert_eq!(fixture.in_parallel(20, "/login?password=right").await, 5);
        fixture.settled(5 * round).await;
        fixture.used_is("login=ada", 0).await;
    }
    assert_eq!(fixture.in_parallel(20, "/login?password=wrong").await, 5);
    fixture.settled(15).await;
    for _ in 0..2 {
        let refused = fixture.open("/login?password=right").await;
        let wait: u64 = refused.headers()["retry-after"]
            .to_str()
            .unwrap()
            .parse()
            .unwrap();
        assert!(
            refused.status() == 429 && (3500..=3600).contains(&wait),
            "{refused:?}"
        );
    }
    assert_eq!(
        fixture.replicas[1].usage("app", "login=ada").await[0]["locked"],
        true
    );
}

#[tokio::test]
async fn only_a_wrong_password_spends_a_try() {
    let fixture = Fixture::start(|text| text).await;
    let statuses = [204, 302, 303, 400, 404, 429, 500, 503];
    for (index, status) in statuses.into_iter().enumerate() {
        assert_eq!(
            fixture.finish(&format!("/login?status={status}")).await,
            status
        );
        fixture.settled(index + 1).await;
        fixture.used_is("login=ada", 0).await;
    }
    assert_eq!(fixture.finish("/login?crash").await, 503);
    fixture.settled(statuses.len() + 1).await;
    fixture.used_is("login=ada", 0).await;

    for status in [401, 403] {
        assert_eq!(
            fixture.finish(&format!("/login?status={status}")).await,
            status
        );
    }
    fixture.settled(statuses.len() + 3).await;
    fixture.used_is("login=ada", 2).await;
}

#[tokio::test]
async fn a_chat_that_the_application_fails_costs_nothing() {
    let fixture = Fixture::start(|text| text).await;
    let failures = [
        "status=400",
        "status=429",
        "status=500",
        "status=200&crash",
        "crash",
    ];
    for (index, failure) in failures.into_iter().enumerate() {
        let response = fixture.open(&format!("/chat?{failure}")).await;
        assert_eq!(response.text().await.is_err(), failure == "crash");
        fixture.settled(index + 1).await;
        fixture.used_is("chat=acme", 0).await;
    }

    // The work was done, though the answer has no count.
    assert_eq!(fixture.finish("/chat?status=200").await, 200);
    fixture.settled(failures.len() + 1).await;
    fixture.used_is("chat=acme", 300).await;
}

#[tokio::test]
async fn a_timeout_is_free_unless_a_part_of_the_answer_came() {
    let fixture = Fixture::start(|text| text.replace("timeout: 60s", "timeout: 2s")).await;
    fixture.upstream.holds.store(true, SeqCst);
    let (login, silent, streaming) = tokio::join!(
        fixture.finish("/login"),
        fixture.finish("/chat?status=200"),
        fixture.open("/chat")
    );
    assert_eq!((login, silent), (504, 504));
    assert!(streaming.text().await.is_err());
    fixture.settled(3).await;
    fixture.used_is("login=ada", 0).await;
    fixture.used_is("chat=acme", 300).await;
}

#[tokio::test]
async fn a_client_that_cuts_its_request_short_still_pays() {
    let fixture = Fixture::start(|text| text).await;
    for path in ["/login", "/chat?status=200"] {
        drop(fixture.hold(path).await);

        let (mut stream, mut answer) = (fixture.hold(path).await, [0; 12]);
        stream.write_all(b"not a chunk\r\n").unwrap();
        stream.read_exact(&mut answer).unwrap();
        assert_eq!(&answer, b"HTTP/1.1 400");
    }
    fixture.settled(4).await;
    fixture.used_is("login=ada", 2).await;
    fixture.used_is("chat=acme", 2 * 300).await;
}
