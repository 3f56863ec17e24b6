//! The server under test.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use super::calls::{self, Grpc, Reply};
use super::process::Process;

pub const BINARY: &str = env!("CARGO_BIN_EXE_headgate");

const ADMIN_TOKEN: &str = "the-admin-token";
const RULES: &str = "rules.yaml";

/// These are set as variables, so that a test's own variables and flags both replace them.
const DEFAULTS: [(&str, &str); 8] = [
    ("GRPC_HOST", "127.0.0.1"),
    ("GRPC_PORT", "0"),
    ("HOST", "127.0.0.1"),
    ("PORT", "0"),
    ("DEBUG_HOST", "127.0.0.1"),
    ("DEBUG_PORT", "0"),
    // A loaded machine must not look like a failed store.
    ("HEADGATE_STORE_TIMEOUT", "30s"),
    // Production has several workers, but one for each core would be too many for parallel tests.
    ("HEADGATE_THREADS", "2"),
];

/// How to start a server. It runs in a folder of its own, with none of the tests' environment.
pub struct Builder {
    folder: TempDir,
    env: BTreeMap<OsString, OsString>,
    args: Vec<OsString>,
    program: OsString,
}

impl Builder {
    /// Serves this text as the only rule file.
    pub fn rules(self, text: &str) -> Self {
        self.file(RULES, text).env("HEADGATE_RULES", RULES)
    }

    /// Writes a file that settings can name by this relative path.
    pub fn file(self, path: &str, contents: impl AsRef<[u8]>) -> Self {
        write(&self.folder.path().join(path), contents.as_ref());
        self
    }

    pub fn with_admin_token(self) -> Self {
        self.file("admin.token", ADMIN_TOKEN)
            .env("HEADGATE_ADMIN_TOKEN_FILE", "admin.token")
    }

    pub fn store(self, url: &str) -> Self {
        self.env("HEADGATE_STORE", url)
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.env.insert(name.into(), value.as_ref().into());
        self
    }

    pub fn envs(
        self,
        pairs: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<OsStr>)>,
    ) -> Self {
        pairs.into_iter().fold(self, |builder, (name, value)| {
            builder.env(name.as_ref(), value)
        })
    }

    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.args
            .extend(args.into_iter().map(|arg| arg.as_ref().into()));
        self
    }

    /// Runs another build of Headgate.
    pub fn program(self, program: impl Into<OsString>) -> Self {
        Self {
            program: program.into(),
            ..self
        }
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command
            .current_dir(&self.folder)
            .env_clear()
            .envs(&self.env)
            .args(&self.args);
        command
    }

    /// Starts the process without waiting, for a server that should not come up, or not yet.
    pub fn spawn(&self) -> Process {
        Process::spawn(&mut self.command())
    }

    pub async fn start(self) -> Headgate {
        let process = self.spawn();
        self.attach(process).await
    }

    /// Waits for the listeners of a process that `spawn` started.
    pub async fn attach(self, process: Process) -> Headgate {
        Headgate {
            grpc: listener(&process, "grpc").await,
            http: listener(&process, "http").await,
            debug: listener(&process, "debug").await,
            process,
            builder: self,
        }
    }
}

/// A server with its listeners open.
pub struct Headgate {
    pub process: Process,
    pub grpc: SocketAddr,
    pub http: SocketAddr,
    pub debug: SocketAddr,
    builder: Builder,
}

impl Headgate {
    pub fn builder() -> Builder {
        let builder = Builder {
            folder: TempDir::new().unwrap(),
            env: BTreeMap::new(),
            args: Vec::new(),
            program: BINARY.into(),
        };
        builder.envs(DEFAULTS)
    }

    pub fn with_rules(text: &str) -> Builder {
        Self::builder().rules(text)
    }

    /// Kills the server if it is running, and starts it again with the same settings in the same folder.
    pub async fn restart(self) -> Self {
        self.stopped().start().await
    }

    /// Kills the server if it is running, and gives back its settings and its folder.
    pub fn stopped(self) -> Builder {
        self.process.kill();
        self.builder
    }

    /// Runs a command, written with spaces, that must exit with `code`. Returns its output.
    pub async fn run(&self, command: &str, code: i32) -> String {
        let (exited, output) = self
            .command(&command.split_whitespace().collect::<Vec<_>>())
            .await;
        assert_eq!(exited, code, "{command}: {output}");
        output
    }

    /// A path in the server's working folder.
    pub fn path(&self, name: &str) -> PathBuf {
        self.builder.folder().join(name)
    }

    /// Replaces the file that `Builder::rules` wrote. The server notices in its own time.
    pub fn write_rules(&self, text: &str) {
        write(&self.path(RULES), text.as_bytes());
    }

    /// A new plain-text gRPC connection.
    pub async fn client(&self) -> Grpc {
        Grpc::connect(self.grpc).await
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.http)
    }

    pub fn debug_url(&self, path: &str) -> String {
        format!("http://{}{path}", self.debug)
    }

    pub async fn get(&self, path: &str) -> Reply {
        calls::get(&self.url(path)).await
    }

    pub async fn post(&self, path: &str, body: &serde_json::Value) -> Reply {
        calls::send(calls::http().post(self.url(path)).json(body)).await
    }

    /// Posts with the token of [`Builder::with_admin_token`].
    pub async fn admin(&self, path: &str, body: serde_json::Value) -> Reply {
        calls::send(
            calls::http()
                .post(self.url(path))
                .bearer_auth(ADMIN_TOKEN)
                .json(&body),
        )
        .await
    }

    /// Runs a command against this server, in its folder and with that token. Returns the exit code and the output.
    pub async fn command(&self, args: &[&str]) -> (i32, String) {
        let mut command = Command::new(BINARY);
        command
            .env_clear()
            .current_dir(self.builder.folder())
            .args(args);
        command
            .env("HEADGATE_SERVER", self.url(""))
            .env("HEADGATE_ADMIN_TOKEN_FILE", "admin.token");
        let ran = tokio::task::spawn_blocking(move || command.output())
            .await
            .unwrap()
            .unwrap();
        (
            ran.status.code().unwrap(),
            String::from_utf8([ran.stdout, ran.stderr].concat()).unwrap(),
        )
    }

    /// The `limits` that `/v1/usage` gives for one descriptor, once the store answers.
    pub async fn usage(&self, domain: &str, descriptor: &str) -> serde_json::Value {
        let request = calls::json_request(domain, &[descriptor]);
        let ask = async || {
            let mut answer = self.post("/v1/usage", &request).await.json();
            (answer["degraded"] == false).then(|| answer["limits"].take())
        };
        self.process.wait_for("usage", ask).await
    }

    /// The text of `/metrics`.
    pub async fn metrics(&self) -> String {
        let reply = self.get("/metrics").await;
        assert_eq!(reply.status, 200, "{reply:?}");
        reply.body
    }

    /// The sum of a metric's series that have all of these labels. It is zero if there are none.
    pub async fn metric(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        let text = self.metrics().await;
        let samples = text
            .lines()
            .filter_map(|line| line.strip_prefix(name)?.rsplit_once(' '));
        samples
            .filter(|(series, _)| series.is_empty() || series.starts_with('{'))
            .filter(|(series, _)| {
                let series = series.replacen('{', ",", 1);
                labels
                    .iter()
                    .all(|(label, value)| series.contains(&format!(",{label}=\"{value}\"")))
            })
            .map(|(_, value)| value.parse::<f64>().unwrap())
            .sum()
    }
}

/// The address that the server logs for `grpc`, `http`, `debug` or `metrics`, in text or in JSON.
pub async fn listener(process: &Process, name: &str) -> SocketAddr {
    let pattern =
        regex::Regex::new(&format!(r#"\b{name}(?:=|":)"?([0-9a-f.:\[\]]+:\d+)\D"#)).unwrap();
    let find = async || {
        let log = process.log();
        let mut lines = log
            .split_inclusive('\n')
            .filter(|line| line.contains("listening"));
        lines.find_map(|line| pattern.captures(line)?[1].parse().ok())
    };
    process
        .wait_for(&format!("the {name} listener"), find)
        .await
}

/// Writes the file by renaming another, so that a server never reads half of it.
fn write(path: &Path, contents: &[u8]) {
    let folder = path.parent().unwrap();
    fs::create_dir_all(folder).unwrap();
    let draft = folder.join(".draft");
    fs::write(&draft, contents)
        .and_then(|()| fs::rename(&draft, path))
        .unwrap();
}
