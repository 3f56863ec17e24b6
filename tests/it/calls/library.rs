//! `examples/axum.rs`, which embeds the limiter in an application.

use std::net::Ipv4Addr;
use std::path::Path;
use std::process::Command;

use crate::support::calls;
use crate::support::headgate::BINARY;
use crate::support::process::Process;
use crate::support::stores::{Store, on_both_stores};

on_both_stores!(the_axum_example_limits_each_address);

async fn start(store: &Store) -> (Process, String) {
    let example = Path::new(BINARY).with_file_name("examples").join("axum");
    assert!(
        example.exists(),
        "`cargo test --test it` builds no examples: run `cargo build --examples` first"
    );
    let mut command = Command::new(example);
    command.env_clear().arg("127.0.0.1:0");
    if let Store::Valkey(valkey) = store {
        command.arg(valkey.url());
    }
    let process = Process::spawn(&mut command);
    let line = process.logged("listening on ").await;
    (
        process,
        format!("http://{}/", line.rsplit_once(' ').unwrap().1),
    )
}

async fn the_axum_example_limits_each_address(store: &Store) {
    let (_process, url) = start(store).await;
    for _ in 0..5 {
        assert_eq!(calls::get(&url).await.status, 200);
    }
    let refused = calls::get(&url).await;
    assert_eq!(refused.status, 429);
    assert!(
        (1..=60).contains(&refused.number("retry-after")),
        "{refused:?}"
    );
    assert_eq!(
        calls::send(calls::http_from(Ipv4Addr::new(127, 0, 0, 2)).get(&url))
            .await
            .status,
        200
    );

    let (_process, second) = start(store).await;
    let shares_counts = matches!(store, Store::Valkey(_));
    assert_eq!(
        calls::get(&second).await.status,
        if shares_counts { 429 } else { 200 }
    );
}
