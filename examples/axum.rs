//! An axum application that allows each address five requests a minute.
//!
//!     cargo run --example axum -- 127.0.0.1:3000 [redis://127.0.0.1:6379]

use std::net::SocketAddr;

use axum::Router;
use axum::extract::ConnectInfo;
use axum::routing::get;
use headgate::{FailurePolicy, Limiter, RateLimitLayer, Request, Rules};

const RULES: &str = "
domain: site
descriptors:
  - key: address
    rate_limit: {algorithm: sliding_log, requests_per_unit: 5, unit: minute}
";

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let mut args = std::env::args().skip(1);
    let listener =
        tokio::net::TcpListener::bind(args.next().as_deref().unwrap_or("127.0.0.1:3000")).await?;
    let rules = Rules::parse(RULES)?;
    let limiter = match args.next() {
        Some(url) => Limiter::connect(rules, &url, FailurePolicy::Local).await?,
        None => Limiter::in_memory(rules),
    };
    let layer = RateLimitLayer::new(limiter, |request| {
        let ConnectInfo(peer) = request.extensions.get::<ConnectInfo<SocketAddr>>()?;
        Some(Request::new("site").descriptor([("address", peer.ip().to_string())]))
    });
    let app = Router::new().route("/", get("Hello\n")).layer(layer);
    println!("listening on {}", listener.local_addr()?);
    Ok(axum::serve(
        listener,
        app.into_make_service_with_connect_info::<SocketAddr>(),
    )
    .await?)
}
