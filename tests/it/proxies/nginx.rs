//! A real nginx with `config/nginx.conf` limits requests by `config/rules`.

use std::net::Ipv4Addr;
use std::process::Command;

use tempfile::TempDir;

use crate::support::calls::{self, Reply};
use crate::support::headgate::Headgate;
use crate::support::process::{Process, free_port};
use crate::support::{repository, shipped_config};

struct Fixture {
    server: Headgate,
    port: u16,
    _nginx: Process,
    _folder: TempDir,
}

impl Fixture {
    async fn start() -> Self {
        Self::start_with(None).await
    }

    /// `directives` take the place of the application. The folder has an `index.html` and an empty `files`.
    async fn start_with(directives: Option<&str>) -> Self {
        // A reserved port, so that no other test's server takes it over once this one is killed.
        let server = Headgate::builder().env("PORT", free_port().to_string());
        let server = server
            .env("HEADGATE_RULES", repository("config/rules"))
            .start()
            .await;
        let (port, application) = (free_port(), free_port());
        let config = shipped_config(
            "nginx.conf",
            &[
                (8000, port),
                (8001, application),
                (8080, server.http.port()),
            ],
        );
        let proxy_pass = format!("proxy_pass http://127.0.0.1:{application};");
        let config = config.replace(&proxy_pass, directives.unwrap_or(&proxy_pass));
        let folder = TempDir::new().unwrap();
        std::fs::write(folder.path().join("index.html"), "home\n").unwrap();
        std::fs::create_dir(folder.path().join("files")).unwrap();
        let path = folder.path().join("nginx.conf");
        // A loaded machine can make any answer late.
        std::fs::write(&path, config.replace("_timeout 1s", "_timeout 30s")).unwrap();
        // One process, so that killing it leaves no worker behind.
        let options = ["-e", "stderr", "-g", "master_process off;"];
        let nginx = Process::spawn(
            Command::new("nginx")
                .args(options)
                .arg("-p")
                .arg(folder.path())
                .arg("-c")
                .arg(path),
        );
        nginx.listening(port).await;
        nginx.listening(application).await;
        Self {
            server,
            port,
            _nginx: nginx,
            _folder: folder,
        }
    }

    /// A request from the client at 127.0.0.`client`.
    fn request(&self, client: u8, method: http::Method, path: &str) -> reqwest::RequestBuilder {
        calls::http_from(Ipv4Addr::new(127, 0, 0, client))
            .request(method, format!("http://127.0.0.1:{}{path}", self.port))
    }

    async fn get(&self, client: u8, path: &str, headers: &[(&str, &str)]) -> Reply {
        let request = self.request(client, http::Method::GET, path);
        calls::send(headers.iter().fold(request, |request, &(name, value)| {
            request.header(name, value)
        }))
        .await
    }
}

#[tokio::test]
async fn twenty_requests_pass_and_the_next_gets_429() {
    let nginx = Fixture::start().await;
    for remaining in (0..20).rev() {
        let reply = nginx.get(2, "/", &[]).await;
        assert_eq!((reply.status, reply.body.as_str()), (200, "hello\n"));
        assert_eq!(
            (
                reply.number("x-ratelimit-limit"),
                reply.number("x-ratelimit-remaining")
            ),
            (20, remaining)
        );
    }
    let reply = nginx.get(2, "/", &[]).await;
    assert_eq!(
        (reply.status, reply.number("x-ratelimit-remaining")),
        (429, 0)
    );
    assert!((1..=60).contains(&reply.number("retry-after")), "{reply:?}");

    let forged = [
        ("x-forwarded-for", "192.0.2.1"),
        ("x-real-ip", "192.0.2.1"),
        ("forwarded", "for=192.0.2.1"),
    ];
    assert_eq!(nginx.get(2, "/", &forged).await.status, 429);

    let other = nginx.get(3, "/", &[]).await;
    assert_eq!(
        (other.status, other.number("x-ratelimit-remaining")),
        (200, 19)
    );
}

#[tokio::test]
async fn a_route_has_its_own_limit_however_it_is_asked_for() {
    let nginx = Fixture::start().await;
    for _ in 0..5 {
        assert_eq!(
            calls::send(
                nginx
                    .request(2, http::Method::POST, "/login")
                    .body("user=a")
            )
            .await
            .status,
            200
        );
    }
    for path in [
        "/login",
        "//login",
        "/%6cogin",
        "/login?again",
        "/login;a=b",
    ] {
        let decoys = [("x-forwarded-uri", "/"), ("x-original-uri", "/")];
        assert_eq!(nginx.get(2, path, &decoys).await.status, 429, "{path}");
    }
    assert_eq!(nginx.get(2, "/", &[]).await.status, 200);
}

#[tokio::test]
async fn a_denied_client_gets_403_and_a_missing_limiter_503() {
    let nginx = Fixture::start().await;
    let reply = nginx.get(2, "/", &[("user-agent", "Scraper/1.0")]).await;
    assert!(
        reply.status == 403 && !reply.headers.contains_key("retry-after"),
        "{reply:?}"
    );

    nginx.server.process.kill();
    assert_eq!(nginx.get(2, "/", &[]).await.status, 503);
}

#[tokio::test]
async fn an_ambiguous_path_gets_400() {
    let nginx = Fixture::start().await;
    assert_eq!(nginx.get(2, "/files/..;/login", &[]).await.status, 400);
}

#[tokio::test]
async fn files_are_charged_once_and_keep_the_statuses_of_nginx() {
    let by_root = [
        ("/", 200),
        ("/index.html", 200),
        ("/files/", 403),
        ("/absent", 404),
    ];
    let by_try_files = [
        ("/", 200),
        ("/index.html", 200),
        ("/files/", 403),
        ("/absent", 200),
    ];
    for (directives, cases) in [
        ("root .;", by_root),
        ("root .; try_files $uri $uri/ /index.html;", by_try_files),
    ] {
        let nginx = Fixture::start_with(Some(directives)).await;
        for (remaining, (path, status)) in (0..20).rev().zip(cases.into_iter().cycle()) {
            let reply = nginx.get(2, path, &[]).await;
            assert_eq!(
                (reply.status, reply.number("x-ratelimit-remaining")),
                (status, remaining),
                "{path} under {directives}"
            );
        }
        let reply = nginx.get(2, "/", &[]).await;
        assert!(
            reply.status == 429 && reply.number("retry-after") > 0,
            "{reply:?}"
        );
    }
}
