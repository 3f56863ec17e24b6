//! How a command proves who it is to a server, and which server it trusts.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderValue};
use reqwest::blocking::{Client, ClientBuilder};
use url::Url;

use crate::cli::value;
use crate::secret;
use crate::tls::{ClientTls, Identity};

// The flags of every command that calls a server. Clap would show a doc comment as help text.
#[derive(clap::Args)]
#[command(mut_args = value::conventions)]
pub struct Credentials {
    /// A file with the caller's token
    #[arg(long, env = "HEADGATE_TOKEN_FILE", value_name = "PATH")]
    token_file: Option<PathBuf>,
    /// An authority to trust for the server's certificate, besides the system's (PEM)
    #[arg(long, env = "HEADGATE_TLS_CA", value_name = "PATH")]
    tls_ca: Option<PathBuf>,
    /// A client certificate (PEM)
    #[arg(
        long,
        env = "HEADGATE_TLS_CERT",
        value_name = "PATH",
        requires = "tls_key"
    )]
    tls_cert: Option<PathBuf>,
    /// Its private key (PEM)
    #[arg(
        long,
        env = "HEADGATE_TLS_KEY",
        value_name = "PATH",
        requires = "tls_cert"
    )]
    tls_key: Option<PathBuf>,
}

impl Credentials {
    /// Presents the admin token, unless a caller's token is given.
    pub fn or_admin_token(&mut self, file: Option<PathBuf>) {
        self.token_file = self.token_file.take().or(file);
    }

    /// A client that presents these credentials with every request to `server`.
    pub fn client(&self, server: &Url) -> anyhow::Result<Client> {
        let mut builder = client_for(server);
        if let Some(file) = &self.token_file {
            let headers = HeaderMap::from_iter([(AUTHORIZATION, bearer(file)?)]);
            builder = builder.default_headers(headers);
        }
        if self.tls_ca.is_some() || self.tls_cert.is_some() {
            ensure!(
                server.scheme() == "https",
                "--tls-ca and --tls-cert need a --server that starts with https://"
            );
            let identity = self.tls_cert.clone().zip(self.tls_key.clone());
            let tls = ClientTls {
                authority: self.tls_ca.clone(),
                identity: identity.map(|(certificate, key)| Identity { certificate, key }),
                ..ClientTls::default()
            };
            builder = builder.tls_backend_preconfigured(tls.config()?);
        }
        Ok(builder.build()?)
    }
}

/// Plain HTTP needs no authorities, and so works on a machine that has none.
pub fn client_for(server: &Url) -> ClientBuilder {
    if server.scheme() == "http" {
        Client::builder().tls_certs_only([])
    } else {
        Client::builder()
    }
}

fn bearer(file: &Path) -> anyhow::Result<HeaderValue> {
    let mut value = HeaderValue::try_from(format!("Bearer {}", secret::read(file)?))
        .with_context(|| format!("{} must hold one line, the token", file.display()))?;
    value.set_sensitive(true);
    Ok(value)
}
