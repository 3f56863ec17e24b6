//! `headgate check`: loads rules as the server would, and prints what is wrong with them.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use super::value;
use crate::limiter::KeyFormat;
use crate::rules::{LoadOptions, Loaded, Problems};
use crate::source::{Options, manifests};

/// Check rule files, and print every error and warning
#[derive(clap::Args)]
#[command(mut_args = value::conventions)]
#[command(after_help = "Example: helm template ./chart | headgate check -\n\n\
    Exit code: 0 if the rules load, 1 if they do not, 2 if they cannot be read.")]
pub struct Args {
    /// A rule file, a folder of them, Kubernetes manifests, or - for standard input
    path: PathBuf,
    /// Exit with 1 on warnings too
    #[arg(long)]
    strict: bool,
    /// The server's --key-format, since some fields cannot go with `envoy`
    #[arg(long, env = "HEADGATE_KEY_FORMAT", value_name = "FORMAT", default_value = "headgate", value_parser = value::key_format)]
    key_format: KeyFormat,
    #[command(flatten)]
    loading: RuleArgs,
}

// The server's settings that change how rules load. Clap would show a doc comment as help text.
#[derive(clap::Args)]
#[group(skip)]
#[command(mut_args = value::conventions)]
pub struct RuleArgs {
    /// A file that sets more fields on the rules
    #[arg(long, env = "HEADGATE_OVERLAY", value_name = "PATH")]
    overlay: Option<PathBuf>,
    /// Let several files share a domain
    #[arg(long, env = "MERGE_DOMAIN_CONFIG")]
    merge_domain_config: bool,
    /// Make a fixed window of one month follow the calendar in UTC, instead of lasting 30 days
    #[arg(long, env = "USE_CALENDAR_MONTH_RATE_LIMIT")]
    use_calendar_month_rate_limit: bool,
}

impl RuleArgs {
    pub fn options(&self, key_format: KeyFormat) -> Options {
        let load = LoadOptions {
            merge_domains: self.merge_domain_config,
            calendar_months: self.use_calendar_month_rate_limit,
            envoy_keys: key_format == KeyFormat::Envoy,
        };
        Options {
            load,
            overlay: self.overlay.clone(),
        }
    }

    pub fn load(&self, path: &Path) -> anyhow::Result<Loaded> {
        manifests::load(&[path], &self.options(KeyFormat::default()))
    }
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut out = std::io::stdout().lock();
    let path = manifests::name(&args.path);
    let options = args.loading.options(args.key_format);
    let Loaded { rules, warnings } = match manifests::load(&[&args.path], &options) {
        Ok(loaded) => loaded,
        Err(error) => {
            let problems = error.downcast::<Problems>()?;
            writeln!(out, "{problems}\n\n{path}: the rules do not load")?;
            return Ok(ExitCode::FAILURE);
        }
    };
    for warning in &warnings {
        writeln!(out, "{warning}\n")?;
    }
    let counts = [
        (rules.domain_count(), "domain"),
        (rules.rules().len(), "rule"),
        (warnings.len(), "warning"),
    ];
    let counts =
        counts.map(|(count, noun)| format!("{count} {noun}{}", if count == 1 { "" } else { "s" }));
    writeln!(out, "{path}: {}", counts.join(", "))?;
    Ok(if args.strict && !warnings.is_empty() {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    })
}
