//! A binary of envoyproxy/ratelimit, which the person who runs the tests supplies.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use crate::support::calls::{Grpc, request};
use crate::support::headgate::Builder;
use crate::support::process::{Process, loopback};

const VARIABLE: &str = "RATELIMIT_REFERENCE";

/// What only later versions of the reference can do.
#[derive(Clone, Copy, Debug)]
pub struct Features {
    pub request_headers: bool,
    pub refunds: bool,
}

pub struct Reference {
    path: PathBuf,
    pub features: Features,
}

impl Reference {
    pub fn from_environment() -> Self {
        let Some(path) = std::env::var_os(VARIABLE) else {
            panic!("set {VARIABLE} to the path of a binary of envoyproxy/ratelimit");
        };
        let path = fs::canonicalize(&path)
            .unwrap_or_else(|error| panic!("cannot find {VARIABLE}={path:?}: {error}"));
        let binary = fs::read(&path).unwrap();
        let mentions = |text: &str| memchr::memmem::find(&binary, text.as_bytes()).is_some();
        let features = Features {
            request_headers: mentions("LIMIT_REQUEST_HEADERS_ENABLED"),
            refunds: mentions("total_negative_hits"),
        };
        Self { path, features }
    }

    /// Starts it in the folder and with the variables that `server` has, and with gRPC on `port`.
    pub async fn start(&self, server: &Builder, port: u16) -> (Process, Grpc) {
        let headgate = server.command();
        let variables = headgate
            .get_envs()
            .filter_map(|(name, value)| Some((name, value?)));
        let process = Process::spawn(
            Command::new(&self.path)
                .current_dir(server.folder())
                .env_clear()
                .envs(variables)
                .env("GRPC_PORT", port.to_string()),
        );
        process.listening(port).await;
        let client = Grpc::connect(loopback(port)).await;
        // It listens only once it has tried its rules, and fails every call if it refused them.
        let probe = client.should_rate_limit(request("probe", &["k=v"])).await;
        assert!(probe.is_ok(), "{probe:?}");
        (process, client)
    }
}
