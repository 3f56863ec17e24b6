//! The life of a gRPC connection.

use std::time::{Duration, Instant};

use tonic::transport::Endpoint;

use crate::support::calls::{Code, Grpc, request};
use crate::support::frames::{Frames, GOAWAY, RST_STREAM};
use crate::support::headgate::Headgate;
use crate::support::process::Signal;
use crate::support::rules::each_algorithm;

#[tokio::test]
async fn a_burst_of_timed_out_calls_does_not_close_the_connection() {
    let server = Headgate::with_rules(&each_algorithm(1)).start().await;
    let mut envoy = Frames::connect(server.grpc).await;
    let mut streams = (1..).step_by(2);
    for round in 0..3 {
        // All of them reach the server at once, as after a pause. Their bodies fit its first window.
        server.process.signal(Signal::STOP);
        for stream in streams.by_ref().take(300) {
            envoy.open(stream).await;
            envoy.finish(stream, &request("test", &["a=b"])).await;
            envoy
                .send(RST_STREAM, 0, stream, &2_u32.to_be_bytes())
                .await;
        }
        server.process.signal(Signal::CONT);
        let answer = envoy
            .call(
                streams.next().unwrap(),
                &request("test", &[&format!("fixed_window={round}")]),
            )
            .await;
        assert_eq!(answer.overall_code(), Code::Ok);
    }
}

#[tokio::test]
async fn an_old_connection_is_asked_to_leave_and_then_closed() {
    let builder = Headgate::with_rules(&each_algorithm(1)).env("GRPC_MAX_CONNECTION_AGE", "2s");
    let server = builder
        .env("GRPC_MAX_CONNECTION_AGE_GRACE", "1s")
        .start()
        .await;
    let age = async || {
        let start = Instant::now();
        let mut client = Frames::connect(server.grpc).await;
        client.open(1).await;
        assert_eq!(client.goaway().await, [i32::MAX as u32, 0]);
        let age = start.elapsed();
        while client.next(GOAWAY).await.is_some() {}
        assert!(
            age >= Duration::from_millis(1800) && start.elapsed() >= Duration::from_millis(2800),
            "{age:?}"
        );
        age
    };
    let mut ages = futures_util::future::join_all((0..40).map(|_| age())).await;
    ages.sort();
    assert!(
        ages[39] - ages[0] > Duration::from_millis(100),
        "no jitter: {ages:?}"
    );
    assert!(
        server
            .client()
            .await
            .allows("test", &["fixed_window=a"])
            .await
    );
}

#[tokio::test]
async fn a_unix_socket_is_served_again_after_a_crash() {
    let builder = Headgate::with_rules(&each_algorithm(1)).env("GRPC_UDS", "grpc.sock");
    let endpoint =
        Endpoint::from_shared(format!("unix://{}/grpc.sock", builder.folder().display())).unwrap();
    for _ in 0..2 {
        let process = builder.spawn();
        let client = Grpc(
            process
                .wait_for("the socket", async || endpoint.connect().await.ok())
                .await,
        );
        assert_eq!(client.admitted(2, "test", &["fixed_window=a"]).await, 1);
    }
}
