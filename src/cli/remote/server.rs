//! Finds the server, and sends it requests.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use http::StatusCode;
use reqwest::blocking::Client;
use serde::Serialize;
use serde::de::DeserializeOwned;
use url::Url;

use super::credentials::Credentials;
use crate::cli::value;

/// How long the server may take, besides any wait that was asked for.
pub const TIMEOUT: Duration = Duration::from_secs(10);
/// The same for a request that makes the server read a whole ledger, at a lower priority than calls.
pub const LONG_TIMEOUT: Duration = Duration::from_secs(600);
const WRONG_PORT: &str =
    "--server must be the HTTP port, 8080 by default, of a Headgate that has this command";

// Clap would show a doc comment as help text.
#[derive(clap::Args)]
#[command(mut_args = value::conventions)]
pub struct ServerArgs {
    /// The server's HTTP port
    #[arg(
        long,
        env = "HEADGATE_SERVER",
        value_name = "URL",
        default_value = "http://127.0.0.1:8080"
    )]
    #[arg(value_parser = value::http_url, hide_env_values = true)]
    server: Url,
    #[command(flatten)]
    credentials: Credentials,
}

// The flags of the commands that need the admin token, or a caller's.
#[derive(clap::Args)]
#[command(mut_args = value::conventions)]
pub struct AdminArgs {
    #[command(flatten)]
    server: ServerArgs,
    /// A file with the server's admin token, which is sent if there is no --token-file
    #[arg(long, env = "HEADGATE_ADMIN_TOKEN_FILE", value_name = "PATH")]
    admin_token_file: Option<PathBuf>,
}

pub struct Server {
    url: Url,
    client: Client,
}

/// The server answered with an error.
#[derive(Debug, thiserror::Error)]
#[error("{origin} answered {status}: {message}")]
pub struct Rejection {
    origin: String,
    pub status: StatusCode,
    pub message: String,
}

impl ServerArgs {
    pub fn connect(self) -> anyhow::Result<Server> {
        Ok(Server {
            client: self.credentials.client(&self.server)?,
            url: self.server,
        })
    }
}

impl AdminArgs {
    pub fn connect(mut self) -> anyhow::Result<Server> {
        self.server
            .credentials
            .or_admin_token(self.admin_token_file);
        self.server.connect()
    }
}

impl Server {
    pub fn post<T: DeserializeOwned>(
        &self,
        route: &str,
        request: &impl Serialize,
    ) -> anyhow::Result<T> {
        self.post_within(route, request, TIMEOUT)
    }

    pub fn post_within<T: DeserializeOwned>(
        &self,
        route: &str,
        request: &impl Serialize,
        timeout: Duration,
    ) -> anyhow::Result<T> {
        let origin = self.url.origin().ascii_serialization();
        let url = format!("{}/v1/{route}", self.url.as_str().trim_end_matches('/'));
        let response = self.client.post(url).timeout(timeout).json(request).send();
        let response = response
            .map_err(reqwest::Error::without_url)
            .with_context(|| format!("cannot reach {origin}"))?;
        let status = response.status();
        let body: serde_json::Value = response.json().unwrap_or_default();
        // A refused call has an error status, but is still an answer.
        let is_answer = status.is_success() || body.get("allowed").is_some();
        if is_answer && let Ok(answer) = T::deserialize(&body) {
            return Ok(answer);
        }
        match body["message"]
            .as_str()
            .filter(|message| !message.starts_with("no such path"))
        {
            Some(message) => Err(Rejection {
                origin,
                status,
                message: message.into(),
            }
            .into()),
            None => anyhow::bail!("{origin} answered {status}: {WRONG_PORT}"),
        }
    }
}
