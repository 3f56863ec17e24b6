//! Where to count. Values that may hold a password stay text until here, since clap quotes what it cannot parse.

use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail, ensure};

use super::redis::{BackendType, DEFAULT_PER_SECOND_SOCKET, DEFAULT_SOCKET, Redis, address};
use super::{identity, ignored};
use crate::cli::value;
use crate::limiter::KeyFormat;
use crate::policy::FailurePolicy;
use crate::server::StoreChoice;
use crate::store::SharedSettings;
use crate::store::valkey::{self, Address, Layout, Login, LoginFile, Reach};
use crate::tls::ClientTls;

const FILE_SCHEME: &str = "sqlite:";

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Store")]
pub struct Args {
    /// `memory`, `sqlite:PATH`, or a redis://, rediss://, redis-cluster://, redis-sentinel:// or redis+unix:// URL
    /// [default: what the Redis settings name, else memory, with a file in --data-dir once rules have records or a ledger]
    #[arg(
        long,
        env = "HEADGATE_STORE",
        value_name = "URL",
        hide_env_values = true
    )]
    store: Option<String>,
    /// The folder for the file of a node that has no other store
    #[arg(
        long,
        env = "HEADGATE_DATA_DIR",
        value_name = "PATH",
        default_value = "headgate-data"
    )]
    data_dir: PathBuf,
    /// The longest that a call waits for the store
    #[arg(
        long,
        env = "HEADGATE_STORE_TIMEOUT",
        value_name = "DURATION",
        default_value = "250ms"
    )]
    #[arg(value_parser = value::positive_duration)]
    store_timeout: Duration,
    /// What to answer when the store does not: error, allow, deny or local
    #[arg(
        long,
        env = "HEADGATE_ON_STORE_FAILURE",
        value_name = "POLICY",
        default_value = "error"
    )]
    #[arg(value_parser = failure_policy)]
    pub on_store_failure: FailurePolicy,
    /// Under `local`, each replica enforces its limits divided by this
    #[arg(
        long,
        env = "HEADGATE_LOCAL_REPLICAS",
        value_name = "N",
        default_value = "1"
    )]
    local_replicas: NonZeroU32,
    /// The most counters to keep in memory [default: 2,000,000 for each 512 MiB of --max-memory]
    #[arg(long, env = "HEADGATE_MAX_COUNTERS", value_name = "N")]
    pub max_counters: Option<NonZeroUsize>,
    /// `headgate`, or `envoy` to share counters with envoyproxy/ratelimit
    #[arg(
        long,
        env = "HEADGATE_KEY_FORMAT",
        value_name = "FORMAT",
        default_value = "headgate"
    )]
    #[arg(value_parser = value::key_format)]
    pub key_format: KeyFormat,
    /// Which keys one script may use: auto, all-keys, cross-slot, one-tag or one-key
    #[arg(
        long,
        env = "HEADGATE_STORE_SCRIPTS",
        value_name = "REACH",
        default_value = "auto"
    )]
    #[arg(value_parser = forced_reach)]
    store_scripts: ForcedReach,
    /// Text to put before every key
    #[arg(long, env = "CACHE_KEY_PREFIX", value_name = "TEXT", value_parser = key_prefix)]
    cache_key_prefix: Option<String>,
    /// A file with the store's password
    #[arg(long, env = "HEADGATE_STORE_PASSWORD_FILE", value_name = "PATH")]
    store_password_file: Option<PathBuf>,
    /// The name of the connections in CLIENT LIST
    #[arg(
        long,
        env = "HEADGATE_STORE_CLIENT_NAME",
        value_name = "NAME",
        default_value = "headgate"
    )]
    #[arg(value_parser = client_name)]
    store_client_name: String,
    /// The name to expect in the store's certificate, if not its host
    #[arg(long, env = "HEADGATE_STORE_TLS_SERVER_NAME", value_name = "NAME")]
    store_tls_server_name: Option<String>,
    #[command(flatten)]
    redis: Redis,
}

/// It holds `None` for `auto`.
#[derive(Clone, Copy)]
struct ForcedReach(Option<Reach>);

impl Args {
    pub fn choice(&self) -> anyhow::Result<StoreChoice> {
        if let Some(shared) = self.shared()? {
            return Ok(StoreChoice::Shared(Box::new(shared)));
        }
        Ok(
            match self
                .store
                .as_deref()
                .map(|store| store.strip_prefix(FILE_SCHEME))
            {
                Some(Some("")) => bail!("bad --store: expected a path after `{FILE_SCHEME}`"),
                Some(Some(path)) => StoreChoice::File(path.into()),
                None if self.redis.backend_type.is_none() => {
                    StoreChoice::FileIfNeeded(self.data_dir.join("headgate.db"))
                }
                Some(None) | None => StoreChoice::Memory,
            },
        )
    }

    /// Whether the store is named as the reference names it, and so may hold the reference's counts.
    pub fn follows_the_reference(&self, choice: &StoreChoice) -> bool {
        self.store.is_none() && matches!(choice, StoreChoice::Shared(_))
    }

    /// It is `None` for one node.
    pub fn shared(&self) -> anyhow::Result<Option<SharedSettings>> {
        ignored::refuse_unsupported()?;
        let redis = &self.redis;
        let Some(address) = self.address()? else {
            let settings = [
                ("REDIS_AUTH", redis.redis_auth.is_some()),
                ("REDIS_AUTH_FILE", redis.redis_auth_file.is_some()),
                ("REDIS_TLS", redis.redis_tls),
                ("REDIS_PERSECOND", redis.redis_persecond),
                ("CACHE_KEY_PREFIX", self.cache_key_prefix.is_some()),
                (
                    "LOCAL_CACHE_SIZE_IN_BYTES",
                    redis.local_cache_size_in_bytes > 0,
                ),
                ("--store-password-file", self.store_password_file.is_some()),
            ];
            ignored::warn(&settings, "counters are kept in memory");
            return Ok(None);
        };
        let mut main = self.server(
            address,
            &redis.redis_auth,
            &redis.redis_sentinel_auth,
            redis.redis_tls,
        )?;
        let password_file = self.store_password_file.clone().map(LoginFile::Password);
        main.login_file = password_file.or(redis.redis_auth_file.clone().map(LoginFile::Login));
        let per_second = redis
            .redis_persecond
            .then(|| self.per_second())
            .transpose()?;
        // The files are read now too, so that a wrong path stops the start.
        for file in [&main]
            .into_iter()
            .chain(&per_second)
            .flat_map(|server| &server.login_file)
        {
            file.read_over(Login::default())?;
        }
        Ok(Some(SharedSettings {
            main,
            per_second,
            timeout: self.store_timeout,
            local_replicas: self.local_replicas,
            local_cache: redis.local_cache_size_in_bytes > 0,
        }))
    }

    fn address(&self) -> anyhow::Result<Option<Address>> {
        let Redis {
            backend_type,
            redis_url,
            redis_type,
            redis_socket_type,
            ..
        } = &self.redis;
        let place = [
            ("REDIS_URL", redis_url.is_some()),
            ("REDIS_TYPE", redis_type.is_some()),
            ("REDIS_SOCKET_TYPE", redis_socket_type.is_some()),
        ];
        if let Some(store) = &self.store {
            let settings = [&place[..], &[("BACKEND_TYPE", backend_type.is_some())]].concat();
            ignored::warn(&settings, "--store names the store");
            return (store != "memory" && !store.starts_with(FILE_SCHEME))
                .then(|| store.parse())
                .transpose()
                .context("bad --store");
        }
        // The reference always counts in Redis, and its replicas must not count apart after the swap.
        let speaks_of_redis = super::has_references_name()
            || place.iter().any(|(_, is_set)| *is_set)
            || self.redis.redis_auth.is_some()
            || self.redis.redis_auth_file.is_some()
            || self.redis.redis_tls
            || self.redis.redis_persecond;
        if !backend_type.map_or(speaks_of_redis, |backend| backend == BackendType::Redis) {
            ignored::warn(&place, "counters are kept in memory");
            return Ok(None);
        }
        let url = redis_url.as_deref().unwrap_or(DEFAULT_SOCKET);
        address(url, *redis_type, *redis_socket_type)
            .map(Some)
            .context("bad REDIS_URL")
    }

    fn per_second(&self) -> anyhow::Result<valkey::Settings> {
        let redis = &self.redis;
        let url = redis
            .redis_persecond_url
            .as_deref()
            .unwrap_or(DEFAULT_PER_SECOND_SOCKET);
        let address = address(
            url,
            redis.redis_persecond_type,
            redis.redis_persecond_socket_type,
        );
        let (auth, sentinel_auth) = (
            &redis.redis_persecond_auth,
            &redis.redis_persecond_sentinel_auth,
        );
        let server = self.server(
            address.context("bad REDIS_PERSECOND_URL")?,
            auth,
            sentinel_auth,
            redis.redis_persecond_tls,
        )?;
        Ok(valkey::Settings {
            login_file: redis
                .redis_persecond_auth_file
                .clone()
                .map(LoginFile::Login),
            ..server
        })
    }

    fn server(
        &self,
        mut address: Address,
        auth: &Option<String>,
        sentinel_auth: &Option<String>,
        use_tls: bool,
    ) -> anyhow::Result<valkey::Settings> {
        if let Some(login) = auth.as_deref().map(Login::parse) {
            address.login = login.over(address.login);
        }
        address.tls |= use_tls;
        let redis = &self.redis;
        let tls = ClientTls {
            authority: redis.redis_tls_cacert.clone(),
            identity: identity(
                "REDIS_TLS_CLIENT",
                &redis.redis_tls_client_cert,
                &redis.redis_tls_client_key,
            )?,
            server_name: self.store_tls_server_name.clone(),
            any_name: redis.redis_tls_skip_hostname_verification,
        };
        if address.tls {
            tls.config().context("cannot set up TLS to the store")?;
        }
        let is_cluster = matches!(address.layout, Layout::Cluster(_));
        match self.store_scripts.0 {
            Some(Reach::AllKeys) if is_cluster => {
                bail!("--store-scripts all-keys cannot work on a Cluster")
            }
            Some(Reach::CrossSlot) if !is_cluster => {
                bail!("--store-scripts cross-slot needs a Cluster")
            }
            _ => {}
        }
        Ok(valkey::Settings {
            address,
            sentinel_login: sentinel_auth
                .as_deref()
                .map(Login::parse)
                .unwrap_or_default(),
            login_file: None,
            tls,
            client_name: self.store_client_name.clone(),
            key_prefix: self.cache_key_prefix.clone().unwrap_or_default(),
            envoy_keys: self.key_format == KeyFormat::Envoy,
            reach: self.store_scripts.0,
        })
    }
}

fn failure_policy(text: &str) -> anyhow::Result<FailurePolicy> {
    let policy = FailurePolicy::ALL
        .into_iter()
        .find(|policy| text.eq_ignore_ascii_case(policy.name()));
    policy.context("expected error, allow, deny or local")
}

fn forced_reach(text: &str) -> anyhow::Result<ForcedReach> {
    let reach = Reach::ALL
        .into_iter()
        .find(|reach| text.eq_ignore_ascii_case(reach.name()));
    ensure!(
        reach.is_some() || text.eq_ignore_ascii_case("auto"),
        "expected auto, all-keys, cross-slot, one-tag or one-key"
    );
    Ok(ForcedReach(reach))
}

fn key_prefix(text: &str) -> anyhow::Result<String> {
    ensure!(
        !text.contains(['{', '}']),
        "a key prefix may hold no braces, which would choose the Cluster slot"
    );
    Ok(text.to_owned())
}

fn client_name(text: &str) -> anyhow::Result<String> {
    ensure!(
        text.bytes().all(|byte| byte.is_ascii_graphic()),
        "expected printable ASCII without spaces"
    );
    Ok(text.to_owned())
}
