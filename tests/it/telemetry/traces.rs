//! Spans reach a collector over OTLP, under the caller's trace.

use std::sync::Arc;

use axum::body::Bytes;
use axum::routing::post;
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_server::{
    TraceService, TraceServiceServer,
};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest, ExportTraceServiceResponse,
};
use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::trace::v1::Span;
use opentelemetry_proto::tonic::trace::v1::span::SpanKind;
use parking_lot::Mutex;
use prost::Message;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::net::{TcpListener, TcpStream};
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status};

use crate::support::calls::{self, json_request, request};
use crate::support::certs::Authority;
use crate::support::eventually;
use crate::support::headgate::{Builder, Headgate};
use crate::support::process::{Signal, free_port, loopback};
use crate::support::rules::each_algorithm;

const TRACE: &str = "5b8efff798038103d269b633813fc60c";
const PARENT: &str = "eee19b7ec3c1b174";

#[derive(Clone, Default)]
struct Collector(Arc<Mutex<Vec<ExportTraceServiceRequest>>>);

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        self.0.lock().push(request.into_inner());
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}

impl Collector {
    /// A collector, and a server that will export to it.
    async fn start(protocol: &str) -> (Self, Builder) {
        let (collector, port) = Self::listen(protocol).await;
        (collector, exporting_to(port, protocol))
    }

    async fn listen(protocol: &str) -> (Self, u16) {
        let (collector, listener) = (
            Self::default(),
            TcpListener::bind(loopback(0)).await.unwrap(),
        );
        let (inbox, port) = (collector.clone(), listener.local_addr().unwrap().port());
        if protocol == "grpc" {
            tokio::spawn(
                Server::builder().serve_with_incoming(
                    TraceServiceServer::new(inbox),
                    TcpIncoming::from(listener),
                ),
            );
        } else {
            let receive =
                async move |body: Bytes| inbox.0.lock().push(Message::decode(body).unwrap());
            tokio::spawn(
                axum::serve(
                    listener,
                    axum::Router::new().route("/v1/traces", post(receive)),
                )
                .into_future(),
            );
        }
        (collector, port)
    }

    fn spans(&self) -> Vec<Span> {
        let resources = self
            .0
            .lock()
            .clone()
            .into_iter()
            .flat_map(|export| export.resource_spans);
        resources
            .flat_map(|resource| resource.scope_spans)
            .flat_map(|scope| scope.spans)
            .collect()
    }
}

fn exporting_to(port: u16, protocol: &str) -> Builder {
    Headgate::with_rules(&each_algorithm(1))
        .args(["--drain-delay", "0s"])
        .envs([
            ("TRACING_ENABLED", "true"),
            ("TRACING_EXPORTER_PROTOCOL", protocol),
            (
                "OTEL_EXPORTER_OTLP_ENDPOINT",
                &format!("http://{}", loopback(port)),
            ),
            ("OTEL_BSP_SCHEDULE_DELAY", "20"),
        ])
}

/// `T` and `P` in a value stand for the caller's trace and span.
async fn call(server: &Headgate, headers: &[(&'static str, &str)]) {
    let mut request = Request::new(request("test", &["fixed_window=a"]));
    for (name, value) in headers {
        request.metadata_mut().insert(
            *name,
            value
                .replace('T', TRACE)
                .replace('P', PARENT)
                .parse()
                .unwrap(),
        );
    }
    server
        .client()
        .await
        .should_rate_limit(request)
        .await
        .unwrap();
}

async fn stop(server: Headgate) {
    server.process.signal(Signal::TERM);
    assert!(server.process.exited().await.success());
}

fn text<'a>(attributes: &'a [KeyValue], key: &str) -> Option<&'a str> {
    match attributes
        .iter()
        .find(|attribute| attribute.key == key)?
        .value
        .as_ref()?
        .value
        .as_ref()?
    {
        Value::StringValue(text) => Some(text),
        _ => None,
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[tokio::test]
async fn spans_join_a_w3c_or_b3_trace_over_both_protocols() {
    for protocol in ["http", "grpc"] {
        let (collector, builder) = Collector::start(protocol).await;
        let server = builder
            .env("TRACING_SERVICE_NAME", "limits")
            .env("TRACING_SAMPLING_RATE", "0")
            .start()
            .await;
        call(&server, &[]).await;
        call(&server, &[("traceparent", "00-T-P-00")]).await;
        call(&server, &[("traceparent", "00-T-P-01"), ("tracestate", "")]).await;
        call(&server, &[("b3", "T-P-1")]).await;
        call(
            &server,
            &[
                ("x-b3-traceid", "T"),
                ("x-b3-spanid", "P"),
                ("x-b3-sampled", "1"),
            ],
        )
        .await;
        let over_http = calls::http()
            .post(server.url("/v1/check"))
            .json(&json_request("test", &["fixed_window=a"]));
        calls::send(over_http.header("traceparent", format!("00-{TRACE}-{PARENT}-01"))).await;
        eventually("the spans", async || collector.spans().len() >= 4).await;
        stop(server).await;

        assert_eq!(
            collector.spans().len(),
            4,
            "the first two calls are not sampled"
        );
        for span in collector.spans() {
            assert_eq!(
                (hex(&span.trace_id), hex(&span.parent_span_id)),
                (TRACE.into(), PARENT.into())
            );
            assert_eq!(
                (span.kind(), text(&span.attributes, "domain")),
                (SpanKind::Server, Some("test")),
                "{span:?}"
            );
        }
        let resource = collector.0.lock()[0].resource_spans[0]
            .resource
            .clone()
            .unwrap();
        assert_eq!(text(&resource.attributes, "service.name"), Some("limits"));
    }
}

#[tokio::test]
async fn the_last_spans_are_sent_at_exit_and_none_when_tracing_is_off() {
    for (protocol, enabled, spans) in [
        ("http", "true", 1),
        ("grpc", "true", 1),
        ("http", "false", 0),
    ] {
        let (collector, builder) = Collector::start(protocol).await;
        let server = builder
            .env("TRACING_ENABLED", enabled)
            .env("OTEL_BSP_SCHEDULE_DELAY", "3600000")
            .start()
            .await;
        call(&server, &[]).await;
        stop(server).await;
        assert_eq!(collector.spans().len(), spans, "{protocol}");
    }
}

#[tokio::test]
async fn a_collector_that_never_answers_holds_up_neither_calls_nor_the_exit() {
    for protocol in ["http", "grpc"] {
        let port = free_port();
        let _silent = TcpListener::bind(loopback(port)).await.unwrap();
        let server = exporting_to(port, protocol)
            .env("OTEL_EXPORTER_OTLP_TIMEOUT", "3600000")
            .start()
            .await;
        assert_eq!(
            server
                .client()
                .await
                .admitted(200, "test", &["fixed_window=a"])
                .await,
            1
        );
        stop(server).await;
    }
}

/// Returns a port that serves TLS, and passes what it gets on to `plain_port`.
async fn tls_in_front_of(plain_port: u16, authority: &Authority) -> u16 {
    let identity = authority.issue(&["localhost"]);
    let certificate = CertificateDer::from_pem_file(identity.certificate).unwrap();
    let key = PrivateKeyDer::from_pem_file(identity.key).unwrap();
    #[expect(deprecated, reason = "the provider that the server uses")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let config = rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth();
    let mut config = config.with_single_cert(vec![certificate], key).unwrap();
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config));
    let listener = TcpListener::bind(loopback(0)).await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let handshake = acceptor.accept(socket);
            tokio::spawn(async move {
                let mut plain = TcpStream::connect(loopback(plain_port)).await?;
                tokio::io::copy_bidirectional(&mut handshake.await?, &mut plain).await
            });
        }
    });
    port
}

#[tokio::test]
async fn a_collector_behind_tls_is_trusted_by_the_systems_roots_or_by_its_own() {
    let authority = Authority::new();
    for protocol in ["http", "grpc"] {
        for (variable, spans) in [
            ("SSL_CERT_FILE", 1),
            ("OTEL_EXPORTER_OTLP_CERTIFICATE", 1),
            ("UNREAD", 0),
        ] {
            let (collector, port) = Collector::listen(protocol).await;
            let endpoint = format!(
                "https://localhost:{}",
                tls_in_front_of(port, &authority).await
            );
            let server = exporting_to(port, protocol)
                .env("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint)
                .env(variable, &authority.certificate);
            let server = server.start().await;
            call(&server, &[]).await;
            eventually("the span", async || collector.spans().len() >= spans).await;
            stop(server).await;
            assert_eq!(collector.spans().len(), spans, "{protocol} with {variable}");
        }
    }
}

#[tokio::test]
async fn the_protocol_of_otlp_counts_unless_the_references_own_is_set() {
    for (own_setting, protocol) in [("", "grpc"), ("http", "http")] {
        let (collector, builder) = Collector::start(protocol).await;
        let server = builder.envs([
            ("TRACING_EXPORTER_PROTOCOL", own_setting),
            ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"),
        ]);
        let server = server.start().await;
        call(&server, &[]).await;
        eventually("the span", async || collector.spans().len() == 1).await;
    }
}
