//! Whatever a caller sends, it gets the right answer or a clear error, and no other counter moves.

use tonic::Code::{InvalidArgument, ResourceExhausted};
use tonic::Status;

use crate::support::calls::{
    Code, Grpc, RateLimitRequest, RateLimitResponse, rate_limit_descriptor, request,
};
use crate::support::headgate::Headgate;
use crate::support::rules::{ALGORITHMS, each_algorithm};
use crate::support::stores::{Store, on_both_stores};

const LIMIT: usize = 3;
const BYSTANDER: &str = "fixed_window=bystander";

on_both_stores!(
    a_malformed_request_is_named_and_charges_nothing,
    input_past_a_limit_is_refused_by_name,
    input_at_a_limit_is_served,
    the_largest_cost_is_refused_and_never_wraps,
    the_largest_refund_stops_at_a_full_allowance,
    any_bytes_have_a_counter_of_their_own,
);

/// `RateLimitRequest` as Envoy sends it, with no promise of UTF-8.
#[derive(Clone, prost::Message)]
struct RawRequest {
    #[prost(bytes, tag = 1)]
    domain: Vec<u8>,
    #[prost(message, repeated, tag = 2)]
    descriptors: Vec<RawDescriptor>,
}

#[derive(Clone, prost::Message)]
struct RawDescriptor {
    #[prost(message, repeated, tag = 1)]
    entries: Vec<RawEntry>,
}

#[derive(Clone, prost::Message)]
struct RawEntry {
    #[prost(bytes, tag = 1)]
    key: Vec<u8>,
    #[prost(bytes, tag = 2)]
    value: Vec<u8>,
}

struct Fixture {
    server: Headgate,
    client: Grpc,
}

impl Fixture {
    async fn start(store: &Store) -> Self {
        let server = store.server(&each_algorithm(LIMIT)).start().await;
        Self {
            client: server.client().await,
            server,
        }
    }

    async fn ask_raw(&self, domain: &[u8], key: &[u8], value: &[u8]) -> RateLimitResponse {
        let entries = vec![RawEntry {
            key: key.into(),
            value: value.into(),
        }];
        let request = RawRequest {
            domain: domain.into(),
            descriptors: vec![RawDescriptor { entries }],
        };
        let path = "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit"
            .parse()
            .unwrap();
        let mut client = tonic::client::Grpc::new(self.client.0.clone());
        client.ready().await.unwrap();
        client
            .unary(
                tonic::Request::new(request),
                path,
                tonic_prost::ProstCodec::default(),
            )
            .await
            .unwrap()
            .into_inner()
    }

    async fn spend(&self, descriptor: &str, hits: u64, refund: bool) -> RateLimitResponse {
        let mut request = request("test", &[descriptor]);
        request.descriptors[0].hits_addend = Some(hits);
        request.descriptors[0].is_negative_hits = refund;
        self.client.should_rate_limit(request).await.unwrap()
    }

    async fn error(&self, request: RateLimitRequest) -> Status {
        self.client.should_rate_limit(request).await.unwrap_err()
    }

    /// The same connection still serves, and a client that spent nothing has its whole allowance.
    async fn assert_unharmed(&self) {
        assert_eq!(
            self.client.admitted(LIMIT + 1, "test", &[BYSTANDER]).await,
            LIMIT
        );
        assert!(!self.server.process.log().contains("panicked"));
    }
}

#[track_caller]
fn assert_names(status: &Status, code: tonic::Code, cause: &str) {
    assert!(
        status.code() == code && status.message().contains(cause),
        "expected {code:?} naming {cause:?}: {status}"
    );
}

async fn a_malformed_request_is_named_and_charges_nothing(store: &Store) {
    let fixture = Fixture::start(store).await;
    assert_names(
        &fixture.error(request("", &[BYSTANDER])).await,
        InvalidArgument,
        "domain",
    );
    assert_names(
        &fixture.error(request("test", &[])).await,
        InvalidArgument,
        "descriptor",
    );
    for unit in [0, 99, -1] {
        let mut request = request("test", &[BYSTANDER, "fixed_window=a"]);
        request.descriptors[1].limit = Some(rate_limit_descriptor::RateLimitOverride {
            requests_per_unit: 5,
            unit,
            unit_multiplier: None,
        });
        assert_names(&fixture.error(request).await, InvalidArgument, "unit");
    }
    fixture.assert_unharmed().await;
}

async fn input_past_a_limit_is_refused_by_name(store: &Store) {
    let fixture = Fixture::start(store).await;
    assert_names(
        &fixture.error(request("test", &[BYSTANDER; 1025])).await,
        InvalidArgument,
        "1024",
    );
    let deep = ["k=v"; 65].join(",");
    assert_names(
        &fixture.error(request("test", &[BYSTANDER, &deep])).await,
        InvalidArgument,
        "64",
    );
    let huge = format!("fixed_window={}", "x".repeat(4 << 20));
    assert_names(
        &fixture.error(request("test", &[BYSTANDER, &huge])).await,
        ResourceExhausted,
        "4 MiB",
    );
    fixture.assert_unharmed().await;
}

async fn input_at_a_limit_is_served(store: &Store) {
    let fixture = Fixture::start(store).await;
    let many: Vec<_> = (0..1024)
        .map(|number| format!("{}={number}", ALGORITHMS[number % 4]))
        .collect();
    let response = fixture
        .client
        .ask("test", &many.iter().map(String::as_str).collect::<Vec<_>>())
        .await;
    assert_eq!(
        response
            .statuses
            .iter()
            .filter(|status| status.limit_remaining as usize == LIMIT - 1)
            .count(),
        1024
    );

    assert!(
        fixture
            .client
            .allows("test", &[&["k=v"; 64].join(",")])
            .await
    );

    let large = format!("fixed_window={}", "x".repeat((4 << 20) - 100));
    assert_eq!(
        fixture.client.ask("test", &[&large]).await.statuses[0].limit_remaining as usize,
        LIMIT - 1
    );
    fixture.assert_unharmed().await;
}

async fn the_largest_cost_is_refused_and_never_wraps(store: &Store) {
    let fixture = Fixture::start(store).await;
    for algorithm in ALGORITHMS {
        let descriptor = format!("{algorithm}=greedy");
        assert!(fixture.client.allows("test", &[&descriptor]).await);
        for hits in [u64::MAX, u64::MAX, 1 << 63, 1 << 53, 1 << 32] {
            let response = fixture.spend(&descriptor, hits, false).await;
            assert_eq!(
                response.overall_code(),
                Code::OverLimit,
                "{algorithm}, {hits} hits"
            );
        }
        // Of these rules, only the fixed window charges refused calls.
        let left = if algorithm == "fixed_window" {
            0
        } else {
            LIMIT - 1
        };
        assert_eq!(
            fixture.client.admitted(LIMIT, "test", &[&descriptor]).await,
            left,
            "{algorithm}"
        );
    }
    fixture.assert_unharmed().await;
}

async fn the_largest_refund_stops_at_a_full_allowance(store: &Store) {
    let fixture = Fixture::start(store).await;
    for algorithm in ALGORITHMS {
        let descriptor = format!("{algorithm}=refunded");
        assert!(fixture.client.allows("test", &[&descriptor]).await);
        assert_eq!(
            fixture
                .spend(&descriptor, u64::MAX, true)
                .await
                .overall_code(),
            Code::Ok
        );
        assert_eq!(
            fixture
                .client
                .admitted(LIMIT + 1, "test", &[&descriptor])
                .await,
            LIMIT,
            "{algorithm}"
        );
    }
    fixture.assert_unharmed().await;
}

async fn any_bytes_have_a_counter_of_their_own(store: &Store) {
    let fixture = Fixture::start(store).await;
    let long = |end: &[u8]| [&[b'x'; 60_000], end].concat();
    let values: [&[u8]; _] = [
        // All three are the same once made into UTF-8 with replacement characters.
        b"\xff\xfe",
        b"\xfe\xff",
        "\u{fffd}\u{fffd}".as_bytes(),
        &long(b"a"),
        &long(b"b"),
        b"{bystander}",
        b"{bystander}x",
        b"}{",
        b"{}",
        b"bystander\0",
        b"bystander_",
        b"\r\nFLUSHALL\r\n",
        b"",
    ];
    for algorithm in ALGORITHMS {
        for (index, value) in values.iter().enumerate() {
            for call in 1..=LIMIT + 1 {
                let code = fixture
                    .ask_raw(b"test", algorithm.as_bytes(), value)
                    .await
                    .overall_code();
                let expected = if call <= LIMIT {
                    Code::Ok
                } else {
                    Code::OverLimit
                };
                assert_eq!(code, expected, "{algorithm}, value {index}, call {call}");
            }
        }
    }
    for (domain, key) in [
        (&b"test\xff"[..], &b"fixed_window"[..]),
        (b"test", b"fixed_window\xff"),
    ] {
        let response = fixture.ask_raw(domain, key, b"bystander").await;
        assert_eq!(
            (response.overall_code(), &response.statuses[0].current_limit),
            (Code::Ok, &None)
        );
    }
    // Both pages show what clients sent.
    assert!(
        fixture
            .server
            .metrics()
            .await
            .contains("headgate_decisions_total")
    );
    assert!(
        crate::support::calls::get(&fixture.server.debug_url("/api/state"))
            .await
            .json()["misses"]
            .is_array()
    );
    fixture.assert_unharmed().await;
}
