//! Where the rules come from.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;

use super::{identity, ignored};
use crate::cli::check::RuleArgs;
use crate::cli::value::{self, Map};
use crate::source::{Owner, Source, XdsSettings};
use crate::tls::ClientTls;

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Rules")]
pub struct Args {
    /// A rule file or a folder of them, reloaded on change [default: the three runtime settings, joined]
    #[arg(long, env = "HEADGATE_RULES", value_name = "PATH")]
    rules: Option<PathBuf>,
    #[command(flatten)]
    pub loading: RuleArgs,
    /// Let a bad rule file hold back only its own domain, at start-up and on reload
    #[arg(long, env = "HEADGATE_ISOLATE_DOMAINS")]
    isolate_domains: bool,
    /// Let only the files of a folder define a domain; `*` stands for any text. It implies --isolate-domains
    #[arg(
        long,
        env = "HEADGATE_DOMAIN_OWNERS",
        value_name = "DOMAIN=FOLDER,...",
        value_delimiter = ','
    )]
    domain_owners: Vec<Owner>,
    /// Listen before the first rules load; calls fail until then
    #[arg(long, env = "FORCE_START_WITHOUT_INITIAL_CONFIG")]
    pub force_start_without_initial_config: bool,
    /// First part of the rule folder's path [default: /srv/runtime_data/current]
    #[arg(long, env = "RUNTIME_ROOT", value_name = "PATH")]
    runtime_root: Option<PathBuf>,
    /// Second part
    #[arg(long, env = "RUNTIME_SUBDIRECTORY", value_name = "PATH")]
    runtime_subdirectory: Option<PathBuf>,
    /// Third part [default: config]
    #[arg(long, env = "RUNTIME_APPDIRECTORY", value_name = "PATH")]
    runtime_appdirectory: Option<PathBuf>,
    /// Whether rules come from files or from an xDS server
    #[arg(
        long,
        env = "CONFIG_TYPE",
        value_name = "TYPE",
        default_value = "FILE",
        ignore_case = true
    )]
    config_type: ConfigType,
    #[command(flatten)]
    xds: Xds,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
#[value(rename_all = "SCREAMING_SNAKE_CASE")]
enum ConfigType {
    File,
    GrpcXdsSotw,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Rules over xDS")]
struct Xds {
    /// The xDS server
    #[arg(
        long,
        env = "CONFIG_GRPC_XDS_SERVER_URL",
        value_name = "HOST:PORT",
        default_value = "localhost:18000"
    )]
    config_grpc_xds_server_url: String,
    /// The node id to present
    #[arg(
        long,
        env = "CONFIG_GRPC_XDS_NODE_ID",
        value_name = "ID",
        default_value = "default"
    )]
    config_grpc_xds_node_id: String,
    /// The node's metadata
    #[arg(long, env = "CONFIG_GRPC_XDS_NODE_METADATA", value_name = "K=V,...", value_parser = value::map::<'='>)]
    config_grpc_xds_node_metadata: Option<Map>,
    /// Headers to send
    #[arg(
        long,
        env = "CONFIG_GRPC_XDS_CLIENT_ADDITIONAL_HEADERS",
        value_name = "K:V,...",
        hide_env_values = true
    )]
    config_grpc_xds_client_additional_headers: Option<String>,
    /// Connect over TLS
    #[arg(long, env = "CONFIG_GRPC_XDS_SERVER_USE_TLS")]
    config_grpc_xds_server_use_tls: bool,
    /// An authority to trust besides the system's (PEM)
    #[arg(long, env = "CONFIG_GRPC_XDS_SERVER_TLS_CACERT", value_name = "PATH")]
    config_grpc_xds_server_tls_cacert: Option<PathBuf>,
    /// The name to expect in the server's certificate, if not its host
    #[arg(long, env = "CONFIG_GRPC_XDS_SERVER_TLS_SAN", value_name = "NAME")]
    config_grpc_xds_server_tls_san: Option<String>,
    /// A client certificate (PEM)
    #[arg(long, env = "CONFIG_GRPC_XDS_CLIENT_TLS_CERT", value_name = "PATH")]
    config_grpc_xds_client_tls_cert: Option<PathBuf>,
    /// Its private key (PEM)
    #[arg(long, env = "CONFIG_GRPC_XDS_CLIENT_TLS_KEY", value_name = "PATH")]
    config_grpc_xds_client_tls_key: Option<PathBuf>,
    /// The largest update to accept; 0 is 4 MiB
    #[arg(
        long,
        env = "XDS_CLIENT_MAX_MSG_SIZE_IN_BYTES",
        value_name = "BYTES",
        default_value_t = 0
    )]
    xds_client_max_msg_size_in_bytes: usize,
    /// The first pause before reconnecting
    #[arg(
        long,
        env = "XDS_CLIENT_BACKOFF_INITIAL_INTERVAL",
        value_name = "DURATION",
        default_value = "1s"
    )]
    #[arg(value_parser = value::duration)]
    xds_client_backoff_initial_interval: Duration,
    /// The longest pause
    #[arg(
        long,
        env = "XDS_CLIENT_BACKOFF_MAX_INTERVAL",
        value_name = "DURATION",
        default_value = "60s"
    )]
    #[arg(value_parser = value::duration)]
    xds_client_backoff_max_interval: Duration,
}

impl Args {
    pub fn source(&self) -> anyhow::Result<Source> {
        let owners = self.domain_owners.clone();
        let isolate_domains = self.isolate_domains || !owners.is_empty();
        if let Some(path) = self.rules.clone() {
            let settings = [
                ("CONFIG_TYPE", self.config_type != ConfigType::File),
                ("RUNTIME_ROOT", self.runtime_root.is_some()),
                ("RUNTIME_SUBDIRECTORY", self.runtime_subdirectory.is_some()),
                ("RUNTIME_APPDIRECTORY", self.runtime_appdirectory.is_some()),
            ];
            ignored::warn(&settings, "--rules names the rules");
            return Ok(Source::Files {
                path,
                isolate_domains,
                owners,
            });
        }
        if self.config_type == ConfigType::GrpcXdsSotw {
            let settings = [("HEADGATE_ISOLATE_DOMAINS", isolate_domains)];
            ignored::warn(&settings, "an xDS update is accepted or refused whole");
            return self.xds.settings().map(Box::new).map(Source::Xds);
        }
        let mut path = self
            .runtime_root
            .clone()
            .unwrap_or("/srv/runtime_data/current".into());
        let app = self
            .runtime_appdirectory
            .as_deref()
            .unwrap_or(Path::new("config"));
        // As in Go, a later part that starts with a slash still goes below the root.
        let parts = self
            .runtime_subdirectory
            .as_deref()
            .into_iter()
            .chain([app]);
        path.extend(parts.map(|part| part.strip_prefix("/").unwrap_or(part)));
        Ok(Source::Files {
            path,
            isolate_domains,
            owners,
        })
    }
}

impl Xds {
    fn settings(&self) -> anyhow::Result<XdsSettings> {
        let headers = value::map::<':'>(
            self.config_grpc_xds_client_additional_headers
                .as_deref()
                .unwrap_or_default(),
        );
        Ok(XdsSettings {
            url: self.config_grpc_xds_server_url.clone(),
            node_id: self.config_grpc_xds_node_id.clone(),
            node_metadata: self
                .config_grpc_xds_node_metadata
                .clone()
                .unwrap_or_default(),
            headers: headers.context("bad CONFIG_GRPC_XDS_CLIENT_ADDITIONAL_HEADERS")?,
            max_message_size: Some(self.xds_client_max_msg_size_in_bytes)
                .filter(|&size| size > 0)
                .unwrap_or(4 << 20),
            tls: self
                .config_grpc_xds_server_use_tls
                .then(|| self.tls())
                .transpose()?,
            backoff_initial: self.xds_client_backoff_initial_interval,
            backoff_max: self.xds_client_backoff_max_interval,
        })
    }

    fn tls(&self) -> anyhow::Result<ClientTls> {
        let (certificate, key) = (
            &self.config_grpc_xds_client_tls_cert,
            &self.config_grpc_xds_client_tls_key,
        );
        Ok(ClientTls {
            authority: self.config_grpc_xds_server_tls_cacert.clone(),
            identity: identity("CONFIG_GRPC_XDS_CLIENT_TLS", certificate, key)?,
            server_name: self.config_grpc_xds_server_tls_san.clone(),
            any_name: false,
        })
    }
}
