//! `headgate check`: loads rules as the server would, and prints what is wrong with them.

mod envoy;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;

use super::findings::{Finding, FormatArgs, Severity};
use super::value;
use crate::limiter::KeyFormat;
use crate::rules::{LoadOptions, Loaded, Problems, RuleSet};
use crate::server::Callers;
use crate::source::{Options, manifests};

/// Check rule files, and print every error and warning
#[derive(clap::Args)]
#[command(mut_args = value::conventions)]
#[command(after_help = "Example: helm template ./chart | headgate check -\n\n\
    Exit code: 0 if there is no error, 1 if there is one, 2 if a file cannot be read.")]
pub struct Args {
    /// Rule files, folders of them, Kubernetes manifests, or - for standard input. They load together, as one server's
    #[arg(value_name = "PATH", required_unless_present = "callers_file")]
    paths: Vec<PathBuf>,
    /// Compare the rules with what Envoy would send: a configuration, a config dump, or Istio EnvoyFilters. It can be repeated
    #[arg(long, value_name = "FILE", requires = "paths")]
    envoy: Vec<PathBuf>,
    /// Also check a callers file
    #[arg(long, value_name = "PATH")]
    callers_file: Option<PathBuf>,
    #[command(flatten)]
    format: FormatArgs,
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
    let (mut findings, mut summaries) = (Vec::new(), Vec::new());
    let mut rules = None;
    if !args.paths.is_empty() {
        let names: Vec<_> = args
            .paths
            .iter()
            .map(|path| manifests::name(path))
            .collect();
        let summary = match manifests::load(&args.paths, &args.loading.options(args.key_format)) {
            Ok(loaded) => {
                findings.extend(loaded.warnings.iter().map(Finding::from));
                let rules = rules.insert(loaded.rules);
                [
                    counted(rules.domain_count(), "domain"),
                    counted(rules.rules().len(), "rule"),
                    counted(loaded.warnings.len(), "warning"),
                ]
                .join(", ")
            }
            Err(error) => {
                findings.extend(error.downcast::<Problems>()?.0.iter().map(Finding::from));
                "the rules do not load".into()
            }
        };
        summaries.push(format!("{}: {summary}", names.join(" ")));
    }
    if let Some(rules) = &rules
        && !args.envoy.is_empty()
    {
        summaries.push(envoy::check(&args.envoy, rules, &mut findings)?);
    }
    if let Some(path) = &args.callers_file {
        summaries.push(check_callers(path, rules.as_ref(), &mut findings)?);
    }
    args.format.write(
        &mut std::io::stdout().lock(),
        &findings,
        &summaries.join("\n"),
    )?;
    let fails = |finding: &Finding| {
        finding.severity == Severity::Error
            || (args.strict && finding.severity == Severity::Warning)
    };
    Ok(if findings.iter().any(fails) {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    })
}

/// Returns a summary.
fn check_callers(
    path: &Path,
    rules: Option<&RuleSet>,
    findings: &mut Vec<Finding>,
) -> anyhow::Result<String> {
    let name = path.display().to_string();
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {name}"))?;
    let callers = match Callers::parse(path, &bytes) {
        Ok(callers) => callers,
        Err(error) => {
            // The error starts with its place.
            let error = format!("{error:#}");
            let (place, message) = error.split_once(": ").unwrap_or((&name, &error));
            findings.push(Finding::at(place, Severity::Error, message));
            return Ok(format!("{name}: the callers do not load"));
        }
    };
    if let Some(rules) = rules {
        for caller in callers.without_domain(rules) {
            findings.push(Finding::at(
                &name,
                Severity::Warning,
                format!("the caller `{caller}` has none of the rules' domains"),
            ));
        }
    }
    Ok(format!(
        "{name}: {}",
        counted(callers.names().count(), "caller")
    ))
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
