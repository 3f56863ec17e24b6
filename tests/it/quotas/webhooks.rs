//! Events reach a receiver that checks them with Python's Standard Webhooks library.

use std::process::Command;

use super::*;
use crate::support::process::{Process, free_port};
use crate::support::repository;
use crate::support::stores::{Store, on_both_stores};

const SECRET: &str = "whsec_YSBzZWNyZXQgZm9yIHRoZSB0ZXN0cyBhbG9uZQ==";
/// It prints each event whose signature is right, and fails its first post.
const RECEIVER: &str = "
import http.server, json, sys
from standardwebhooks import Webhook

class Handler(http.server.BaseHTTPRequestHandler):
    posts = 0

    def do_POST(self):
        event = Webhook(sys.argv[2]).verify(self.rfile.read(int(self.headers['content-length'])), dict(self.headers))
        Handler.posts += 1
        if Handler.posts > 1:
            print(json.dumps(event), flush=True)
        self.send_response(204 if Handler.posts > 1 else 500)
        self.end_headers()

http.server.HTTPServer(('127.0.0.1', int(sys.argv[1])), Handler).serve_forever()
";

on_both_stores!(a_receiver_that_was_down_gets_every_event);

async fn a_receiver_that_was_down_gets_every_event(store: &Store) {
    let port = free_port().to_string();
    let url = format!("http://127.0.0.1:{port}/hook");
    let replicas = store
        .replicas_of(|| {
            server().file("secret", SECRET).args([
                "--webhook-url",
                &url,
                "--webhook-secret-file",
                "secret",
            ])
        })
        .await;
    let server = &replicas[0];
    ready(server).await;
    assert_eq!(
        server
            .client()
            .await
            .admitted(4, "shop", &["tenant=acme"])
            .await,
        3
    );
    set(
        server,
        json!({"key": "api_key", "value": "hush", "plan": "pro"}),
    )
    .await;
    eventually("the backlog", async || {
        server.metric("headgate_webhook_backlog", &[]).await == 2.0
    })
    .await;

    let receiver = Process::spawn(
        Command::new(repository(".tools/bin/venv-python")).args(["-c", RECEIVER, &port, SECRET]),
    );
    assert!(
        receiver
            .logged("quota.threshold")
            .await
            .contains("tenant=acme")
    );
    assert!(!receiver.logged("client.set").await.contains("hush"));
    eventually("the backlog to empty", async || {
        server.metric("headgate_webhook_backlog", &[]).await == 0.0
    })
    .await;
    assert!(!server.process.log().contains(&SECRET[6..]));
}
