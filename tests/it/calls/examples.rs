//! The middleware of `examples/`, each inside its sample application, in front of the real server.
//!
//! Each application reserves 10 words of the 100 that a tenant has, and charges for the words of the request's body.

use std::fs;
use std::process::Command;

use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::support::calls::{self, Reply, json_request};
use crate::support::headgate::{Builder, Headgate};
use crate::support::process::{Process, Signal, free_port, loopback, output};
use crate::support::{PATIENCE, eventually, repository};

/// Makes the command that starts an application on a port.
type Launcher<'a> = &'a dyn Fn(u16) -> Command;

#[tokio::test]
async fn python() {
    check_the_middleware(&|port| {
        let mut command = Command::new("uvicorn");
        command
            .args(["app:app", "--lifespan", "off", "--port", &port.to_string()])
            .current_dir(repository("examples/python"))
            .env("PYTHONDONTWRITEBYTECODE", "1");
        command
    })
    .await;
}

#[tokio::test]
async fn node() {
    check_the_middleware(&|port| {
        let mut command = Command::new("node");
        command
            .arg(repository("examples/node/app.mjs"))
            .env("PORT", port.to_string());
        command
    })
    .await;
}

#[tokio::test]
async fn go() {
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("app");
    output(
        Command::new("go")
            .args(["build", "-buildvcs=false", "-o"])
            .arg(&program)
            .current_dir(repository("examples/go"))
            .env("CGO_ENABLED", "0"),
    );
    check_the_middleware(&|port| {
        let mut command = Command::new(&program);
        command.env("PORT", port.to_string());
        command
    })
    .await;
}

struct Application {
    process: Process,
    port: u16,
}

impl Application {
    /// Unless `settings` say otherwise, the deadline is one that a loaded machine meets.
    async fn start(launcher: Launcher<'_>, server: &Headgate, settings: &[(&str, &str)]) -> Self {
        let port = free_port();
        let process = Process::spawn(
            launcher(port)
                .env("HEADGATE_SERVER", server.url(""))
                .env("DEADLINE_MS", PATIENCE.as_millis().to_string())
                .env("no_proxy", "127.0.0.1")
                .envs(settings.iter().copied()),
        );
        process.listening(port).await;
        Self { process, port }
    }

    fn request(&self, path: &str, tenant: &str, words: usize) -> reqwest::RequestBuilder {
        calls::http()
            .post(format!("http://{}{path}", loopback(self.port)))
            .header("x-tenant", tenant.as_bytes())
            .body("word ".repeat(words))
    }

    async fn send(&self, tenant: &str, words: usize) -> Reply {
        calls::send(self.request("/", tenant, words)).await
    }

    /// Starts a request whose handler waits for a body that never comes.
    async fn hold(&self, tenant: &str) -> TcpStream {
        let mut stream = TcpStream::connect(loopback(self.port)).await.unwrap();
        let head = format!(
            "POST / HTTP/1.1\r\nhost: app\r\nx-tenant: {tenant}\r\ncontent-length: 9\r\n\r\n"
        );
        stream.write_all(head.as_bytes()).await.unwrap();
        stream
    }
}

fn headgate() -> Builder {
    Headgate::with_rules(&fs::read_to_string(repository("examples/rules.yaml")).unwrap())
}

/// Waits until a tenant has this many requests in flight and has spent this many words.
async fn wait_for_usage(server: &Headgate, tenant: &str, streams: u64, words: u64) {
    let request = json_request("chat", &[&format!("tenant={tenant}")]);
    eventually(
        &format!("{tenant} to have {streams} streams and {words} words"),
        async || {
            let usage = server.post("/v1/usage", &request).await.json();
            let limits = usage["limits"].as_array().unwrap();
            let used =
                |name: &str| &limits.iter().find(|limit| limit["name"] == name).unwrap()["used"];
            used("streams") == streams && used("words") == words
        },
    )
    .await;
}

async fn check_the_middleware(launcher: Launcher<'_>) {
    let server = headgate().start().await;
    // It fails open, so a refusal that it mistook for an outage would show as a 200.
    let application = Application::start(launcher, &server, &[("FAIL_OPEN", "true")]).await;
    refusals_reach_the_client(&application, &server).await;
    the_reservation_is_settled_however_the_handler_ends(&application, &server).await;
    an_outage_gets_the_chosen_answer(launcher).await;
    a_wrong_token_does_not_turn_the_limits_off(launcher).await;
}

async fn refusals_reach_the_client(application: &Application, server: &Headgate) {
    let allowed = application.send("talker", 95).await;
    assert_eq!((allowed.status, allowed.body.as_str()), (200, "95 words\n"));
    assert!(allowed.number("x-ratelimit-remaining") < allowed.number("x-ratelimit-limit"));
    wait_for_usage(server, "talker", 0, 95).await;

    let refused = application.send("talker", 1).await;
    assert_eq!((refused.status, refused.body.as_str()), (429, ""));
    assert_eq!(refused.number("x-ratelimit-limit"), 100);
    assert!(refused.number("x-ratelimit-remaining") <= 5);
    for header in ["retry-after", "x-ratelimit-reset"] {
        assert!((1..=3600).contains(&refused.number(header)), "{refused:?}");
    }
    assert_eq!(application.send("banned", 1).await.status, 403);
}

async fn the_reservation_is_settled_however_the_handler_ends(
    application: &Application,
    server: &Headgate,
) {
    for (tenant, words) in [("silent", 0), ("\"quoted\" é\\", 3)] {
        assert_eq!(application.send(tenant, words).await.status, 200);
    }
    wait_for_usage(server, "silent", 0, 0).await;

    // Each server has its own way to report a crash: a 500, or a closed connection.
    let crashed = application.request("/crash", "crasher", 3).send().await;
    assert!(crashed.ok().is_none_or(|reply| reply.status() == 500));
    wait_for_usage(server, "crasher", 0, 3).await;

    let held = [
        application.hold("leaver").await,
        application.hold("leaver").await,
    ];
    wait_for_usage(server, "leaver", 2, 20).await;
    let third = application.send("leaver", 1).await;
    assert_eq!((third.status, third.number("retry-after")), (429, 1));
    drop(held);
    wait_for_usage(server, "leaver", 0, 20).await;
    assert!(
        !application.process.log().contains("not settled"),
        "{}",
        application.process.log()
    );

    // Headgate goes away between reserving and settling. It drains, because the reservation can show in `usage` before
    // the application has its answer, and a kill would lose that answer.
    let held = application.hold("stranded").await;
    wait_for_usage(server, "stranded", 1, 10).await;
    server.process.signal(Signal::INT);
    server.process.exited().await;
    drop(held);
    application.process.logged("not settled").await;
    assert_eq!(application.send("stranded", 1).await.status, 200);
}

async fn an_outage_gets_the_chosen_answer(launcher: Launcher<'_>) {
    let server = headgate()
        .store(&format!("redis://{}", loopback(free_port())))
        .start()
        .await;
    let start = async |fail_open| {
        Application::start(
            launcher,
            &server,
            &[("FAIL_OPEN", fail_open), ("DEADLINE_MS", "250")],
        )
        .await
    };
    let (open, closed) = (start("true").await, start("false").await);
    let statuses = async || {
        (
            open.send("a", 1).await.status,
            closed.send("a", 1).await.status,
        )
    };

    assert_eq!(statuses().await, (200, 503), "Headgate has no store");
    server.process.signal(Signal::STOP);
    assert_eq!(statuses().await, (200, 503), "Headgate hangs");
    server.process.kill();
    assert_eq!(statuses().await, (200, 503), "Headgate is gone");
    open.process.logged("Headgate is down").await;
}

async fn a_wrong_token_does_not_turn_the_limits_off(launcher: Launcher<'_>) {
    let callers = "callers:
      - name: chat
        token_sha256: 402ea51cd0fd3ab5140c27f5bdc85e0d2236a65cb62d7d2040fc8b61f124e0dd
        domains: [chat]
        may: [check]";
    let server = headgate()
        .file("callers.yaml", callers)
        .env("HEADGATE_CALLERS_FILE", "callers.yaml")
        .start()
        .await;
    for (token, status) in [("open-sesame-open-sesame", 200), ("wrong", 500)] {
        let settings = [("FAIL_OPEN", "true"), ("HEADGATE_TOKEN", token)];
        let application = Application::start(launcher, &server, &settings).await;
        assert_eq!(application.send("a", 1).await.status, status);
    }
}
