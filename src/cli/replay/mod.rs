//! `headgate replay`: runs a log through the limiter on the log's own clock.

mod comparison;
mod coverage;
mod fields;
mod formats;
mod lines;
mod log;
mod ranked;
mod records;
mod report;
mod request;
pub mod suggest;
mod tally;
mod trial;
mod unmatched;

#[cfg(test)]
mod tests;

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::ensure;

use self::comparison::Comparison;
use self::coverage::Coverage;
use self::log::{Flaws, Log, LogArgs, Timed};
use self::records::Export;
use self::report::Report;
use self::request::FORWARDED_FOR;
use self::tally::Tally;
use self::trial::Trial;
use super::check::RuleArgs;
use super::simulation::Simulation;
use super::value;
use crate::limiter;
use crate::memory_limit::MemoryLimit;
use crate::rules::{GateSource, Problems, RuleSet};
use crate::source::manifests;

#[derive(clap::Args)]
#[command(mut_args = value::conventions)]
#[command(
    after_help = r#"It reads the access logs of Envoy, Envoy Gateway, Istio, nginx, Apache, Caddy, Traefik, HAProxy and AWS ALB. The domain's
`gate` section turns their lines into descriptors. A line may also be a call in JSON, such as
  {"time": "2025-03-01T12:00:00Z", "domain": "shop", "descriptors": ["user=ada"], "cost": 1}

Example: zcat access.log.gz | headgate replay --rules config/rules --domain web -

Exit code: 0 after a report, 1 if the rules do not load, 2 if the log cannot be read."#
)]
pub struct Args {
    /// A rule file, a folder of them, Kubernetes manifests, or - for standard input
    #[arg(long, env = "HEADGATE_RULES", value_name = "PATH")]
    rules: PathBuf,
    /// Also run these older rules, and show who would be newly refused or newly allowed
    #[arg(long, value_name = "OLD_RULES")]
    against: Option<PathBuf>,
    #[command(flatten)]
    loading: RuleArgs,
    /// The domain of lines that name none [default: the rules' only domain]
    #[arg(long)]
    domain: Option<String>,
    /// The output of `headgate client export`, which gives clients their plans, sizes and blocks
    #[arg(long, value_name = "[DOMAIN=]FILE")]
    records: Vec<Export>,
    #[command(flatten)]
    log: LogArgs,
    /// Refuse a call only when all of its descriptors are over their limits
    #[arg(long, env = "QUOTA_MODE")]
    quota_mode: bool,
    /// When a plain fixed window refuses a call, charge only the windows that refuse it
    #[arg(long, env = "STOP_CACHE_KEY_INCREMENT_WHEN_OVERLIMIT")]
    stop_cache_key_increment_when_overlimit: bool,
    /// The most counters to keep in memory
    #[arg(long, value_name = "N", default_value_t = MemoryLimit::DEFAULT.counters())]
    max_counters: NonZeroUsize,
    /// How many clients to list for each rule
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u16).range(0..=1000))]
    top: u16,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// The simulated limiters and the running totals of one replay.
struct Replay {
    trial: Trial,
    coverage: Coverage,
    /// The old rules have a gate of their own, which may need other things of the log.
    against: Option<(Comparison, Coverage)>,
    tally: Tally,
    /// The lines in a text format, to which named fields do not apply.
    text_lines: u64,
    record_warnings: Vec<String>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let inputs = [&args.rules, &args.log.path]
        .into_iter()
        .chain(&args.against);
    ensure!(
        inputs.filter(|path| *path == "-").count() <= 1,
        "only one of --rules, --against and the log can be standard input"
    );
    let mut replay = match Replay::new(&args) {
        Ok(replay) => replay,
        Err(error) => {
            writeln!(io::stderr(), "{}", error.downcast::<Problems>()?)?;
            return Ok(ExitCode::FAILURE);
        }
    };
    let mut log = Log::new(&args.log, replay.sources().cloned());
    log.read(&args.log, |timed, flaws| replay.run(&timed, flaws))?;
    for warning in replay.warnings(&log) {
        writeln!(io::stderr(), "warning: {warning}")?;
    }

    let report = replay.report(log.flaws, args.top.into());
    let mut out = io::stdout().lock();
    if args.json {
        writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?;
    } else {
        report.write(&mut out)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn default_domain(rules: &RuleSet, given: Option<String>) -> anyhow::Result<Option<String>> {
    let Some(name) = given else {
        if rules.domain_count() != 1 {
            return Ok(None);
        }
        return Ok(rules.rules().first().map(|rule| rule.domain.to_string()));
    };
    ensure!(
        rules.domain(name.as_bytes()).is_some(),
        "the rules have no domain {name:?}"
    );
    Ok(Some(name))
}

impl Args {
    fn trial(&self, rules: RuleSet, domain: Option<String>) -> anyhow::Result<Trial> {
        let settings = limiter::Settings {
            quota_mode: self.quota_mode,
            stop_increment: self.stop_cache_key_increment_when_overlimit,
            ..Default::default()
        };
        let simulation = Simulation::new(rules, settings, self.max_counters)?;
        Ok(Trial::new(
            simulation,
            domain,
            self.log.trusted_proxies.clone(),
        ))
    }
}

impl Replay {
    fn new(args: &Args) -> anyhow::Result<Self> {
        let rules = args.loading.load(&args.rules)?.rules;
        let domain = default_domain(&rules, args.domain.clone())?;
        let mut trial = args.trial(rules, domain.clone())?;
        let mut old = match &args.against {
            Some(path) => Some((
                args.trial(args.loading.load(path)?.rules, domain)?,
                manifests::name(path),
            )),
            None => None,
        };
        let mut trials: Vec<_> = [&mut trial]
            .into_iter()
            .chain(old.as_mut().map(|(old, _)| old))
            .collect();
        let record_warnings = records::load(&args.records, &mut trials)?;
        let against = old.map(|(old, name)| {
            let coverage = Coverage::new(&old);
            (Comparison::new(old, name), coverage)
        });
        Ok(Self {
            coverage: Coverage::new(&trial),
            trial,
            against,
            tally: Tally::default(),
            text_lines: 0,
            record_warnings,
        })
    }

    /// What the gates of both sets of rules read.
    fn sources(&self) -> impl Iterator<Item = &GateSource> {
        let old = self
            .against
            .iter()
            .flat_map(|(comparison, _)| comparison.old.sources());
        self.trial.sources().chain(old).map(|(_, source)| source)
    }

    /// A bad line is counted. The error is for what would make every line bad.
    fn run(&mut self, timed: &Timed, flaws: &mut Flaws) -> anyhow::Result<()> {
        self.trial.ensure_domain(&timed.record)?;
        if let Err(error) = self.decide(timed) {
            flaws.add_unreadable(timed.line, format_args!("{error:#}"));
        }
        Ok(())
    }

    fn decide(&mut self, timed: &Timed) -> anyhow::Result<()> {
        let (record, now) = (&timed.record, timed.now);
        let outcome = self.trial.decide(record, now)?;
        if let Some((comparison, coverage)) = &mut self.against {
            let old = comparison.old.decide(record, now)?;
            comparison.add(&old, &outcome);
            coverage.add(record, &comparison.old);
        }
        self.coverage.add(record, &self.trial);
        self.tally.add(timed, &outcome, &self.trial);
        self.text_lines += u64::from(!record.is_json);
        Ok(())
    }

    fn warnings(&self, log: &Log) -> Vec<String> {
        let fields = &log.parser.fields;
        let mut warnings = self.record_warnings.clone();
        warnings.extend(self.coverage.warnings(&self.trial, fields));
        if let Some((comparison, coverage)) = &self.against {
            for warning in coverage.warnings(&comparison.old, fields) {
                if !warnings.contains(&warning) {
                    warnings.push(format!("with the old rules, {warning}"));
                }
            }
        }
        if self.text_lines > 0 && fields.names_fields() {
            warnings.push(format!(
                "--field did nothing for the lines that are not JSON ({})",
                self.text_lines
            ));
        }
        for (source, field) in &fields.sources {
            if !self.is_read(source) && !fields.descriptor_sources().any(|used| used == *source) {
                warnings.push(format!(
                    "--field did nothing for `{field}`, because the gate does not read {}. \
                     To make a descriptor of it, give --descriptor KEY={field}.",
                    fields::describe(source)
                ));
            }
        }
        warnings.extend(log.lateness_warning());
        warnings
    }

    /// Whether the gate of either set of rules takes anything from `named`.
    fn is_read(&self, named: &GateSource) -> bool {
        self.sources().any(|source| match source {
            GateSource::ClientIp => named == source || *named == GateSource::Header(FORWARDED_FOR),
            GateSource::Query(_) => *named == GateSource::Path,
            _ => named == source,
        })
    }

    fn report(self, flaws: Flaws, top: usize) -> Report {
        let mut report = self.tally.report(&self.trial.simulation, flaws, top);
        if let Some((comparison, _)) = self.against {
            report.evicted_counters += comparison.old.simulation.evicted();
            report.against = Some(comparison.report(top));
        }
        report
    }
}
