//! `headgate suggest`: shows how hard a log's clients call, and prints rules that would have refused few of them.

mod peaks;
mod rule_file;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::ensure;

use self::peaks::{Peaks, Suggestion, UNITS};
use super::coverage::Coverage;
use super::default_domain;
use super::log::{Flaws, Log, LogArgs, Timed};
use super::report::Unreadable;
use super::trial::{DEFAULT_KEY, Trial, borrowed};
use crate::cli::check::RuleArgs;
use crate::cli::simulation::Simulation;
use crate::cli::{table, value};
use crate::limiter;
use crate::memory_limit::MemoryLimit;
use crate::rules::{Problems, RuleSet, show_descriptor};
use crate::time::{Micros, show_time};

/// A log can invent any number of keys and domains.
const MAX_SHAPES: usize = 16;
/// The clients that are followed, over all shapes. Beyond this many, a sample stands for them.
const MAX_CLIENTS: usize = 2_000_000;
const PERCENTILES: [(&str, f64); 5] = [
    ("MEDIAN", 50.0),
    ("90%", 90.0),
    ("99%", 99.0),
    ("99.9%", 99.9),
    ("MOST", 100.0),
];

#[derive(clap::Args)]
#[command(mut_args = value::conventions)]
#[command(
    after_help = "It reads the logs that `headgate replay` reads. The rules go to standard output, and the report to standard error.\n\n\
Example: headgate suggest --descriptor api_key=header:x-api-key access.log > rules.yaml"
)]
pub struct Args {
    /// The most clients that the rules may refuse, in percent
    #[arg(long, value_name = "PERCENT", default_value = "1", value_parser = percent)]
    refuse: f64,
    /// Take the `gate` section and the secret keys from these rules
    #[arg(long, value_name = "PATH")]
    rules: Option<PathBuf>,
    #[command(flatten)]
    loading: RuleArgs,
    /// The domain of lines that name none [default: the rules' only domain, or api]
    #[arg(long)]
    domain: Option<String>,
    /// How many of the heaviest clients to list
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u16).range(0..=1000))]
    top: u16,
    #[command(flatten)]
    log: LogArgs,
}

/// A domain, and the keys of a descriptor in it. Each shape gets one rule.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Shape {
    domain: String,
    keys: Vec<String>,
}

struct Survey {
    trial: Trial,
    coverage: Coverage,
    shapes: BTreeMap<Shape, Peaks>,
    /// The descriptors whose shape found no room.
    left_out: u64,
    calls: u64,
    /// The times of the first call and of the last.
    span: Option<(Micros, Micros)>,
}

fn percent(text: &str) -> anyhow::Result<f64> {
    let percent: f64 = text.trim_end_matches('%').parse()?;
    ensure!(
        (0.0..100.0).contains(&percent),
        "expected a percentage from 0 to under 100, such as 0.5"
    );
    Ok(percent)
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let report = &mut io::stderr().lock();
    let trial = match args.trial() {
        Ok(trial) => trial,
        Err(error) => {
            writeln!(report, "{}", error.downcast::<Problems>()?)?;
            return Ok(ExitCode::FAILURE);
        }
    };
    let mut log = Log::new(&args.log, trial.sources().map(|(_, source)| source.clone()));
    let mut survey = Survey {
        coverage: Coverage::new(&trial),
        trial,
        shapes: BTreeMap::new(),
        left_out: 0,
        calls: 0,
        span: None,
    };
    log.read(&args.log, |timed, flaws| survey.add(&timed, flaws))?;
    for warning in survey.warnings(&log) {
        writeln!(report, "warning: {warning}")?;
    }
    let (first, last) = survey.span.unwrap_or_default();
    ensure!(
        !survey.shapes.is_empty(),
        "the log gives no descriptors: say what a client is with --descriptor KEY=FIELD"
    );

    writeln!(
        report,
        "Calls: {}, from {} to {}",
        survey.calls,
        show_time(first),
        show_time(last)
    )?;
    let mut suggestions = BTreeMap::new();
    for (shape, peaks) in &survey.shapes {
        let suggestion = peaks.suggest(args.refuse, last - first);
        write_shape(report, shape, peaks, &suggestion, args.top.into())?;
        suggestions.insert(shape, suggestion);
    }
    write!(
        io::stdout(),
        "{}",
        rule_file::text(&suggestions, survey.trial.rules())
    )?;
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn trial(&self) -> anyhow::Result<Trial> {
        let rules = match &self.rules {
            Some(path) => self.loading.load(path)?.rules,
            None => {
                // Without a rule for it, the client's address makes no descriptor.
                let key = if self.log.descriptors.is_empty() {
                    DEFAULT_KEY
                } else {
                    "none"
                };
                let rules = serde_json::json!({"domain": self.domain.as_deref().unwrap_or("api"), "descriptors": [{"key": key}]});
                RuleSet::parse("--domain", &rules.to_string())?.rules
            }
        };
        let domain = default_domain(&rules, self.domain.clone())?;
        let simulation = Simulation::new(
            rules,
            limiter::Settings::default(),
            MemoryLimit::DEFAULT.counters(),
        )?;
        Ok(Trial::new(
            simulation,
            domain,
            self.log.trusted_proxies.clone(),
        ))
    }
}

impl Survey {
    fn add(
        &mut self,
        &Timed {
            line,
            now,
            ref record,
        }: &Timed,
        flaws: &mut Flaws,
    ) -> anyhow::Result<()> {
        self.trial.ensure_domain(record)?;
        let outcome = match self.trial.decide(record, now) {
            Ok(outcome) => outcome,
            Err(error) => {
                flaws.add_unreadable(line, format_args!("{error:#}"));
                return Ok(());
            }
        };
        self.coverage.add(record, &self.trial);
        self.calls += 1;
        self.span = Some((self.span.map_or(now, |(first, _)| first), now));
        for (entries, &hits) in outcome.descriptors.iter().zip(&outcome.hits) {
            let keys = entries
                .iter()
                .map(|(key, _)| String::from_utf8_lossy(key).into());
            let shape = Shape {
                domain: outcome.domain.clone(),
                keys: keys.collect(),
            };
            let shapes = self.shapes.len();
            if !rule_file::can_match(&shape.keys)
                || (shapes == MAX_SHAPES && !self.shapes.contains_key(&shape))
            {
                self.left_out += 1;
                continue;
            }
            let peaks = self.shapes.entry(shape).or_default();
            peaks.add(
                entries,
                show_descriptor(borrowed(entries)),
                hits,
                now,
                MAX_CLIENTS / shapes.max(1),
            );
        }
        Ok(())
    }

    fn warnings(&self, log: &Log) -> Vec<String> {
        let mut warnings = self.coverage.warnings(&self.trial, &log.parser.fields);
        warnings.extend(log.lateness_warning());
        if let Some(Unreadable { line, cause }) = log.flaws.first_unreadable.first() {
            warnings.push(format!(
                "unreadable lines: {}, first line {line}: {cause}",
                log.flaws.unreadable
            ));
        }
        if self.left_out > 0 {
            warnings.push(format!(
                "descriptors left out: {}. No rule could match them, or their keys are not among the first {MAX_SHAPES} sets",
                self.left_out
            ));
        }
        warnings
    }
}

fn write_shape(
    out: &mut impl Write,
    shape: &Shape,
    peaks: &Peaks,
    suggestion: &Suggestion,
    top: usize,
) -> io::Result<()> {
    let title = format!("{} {}", shape.domain, shape.keys.join(","));
    writeln!(
        out,
        "\n{}: {}",
        title.escape_debug(),
        peaks.clients_in_words()
    )?;
    let row = |unit: usize| {
        let sorted = peaks.sorted(unit);
        let [a, b, c, d, e] = PERCENTILES.map(|(_, percent)| {
            let rank = (sorted.len() as f64 * percent / 100.0).ceil() as usize;
            sorted
                .get(rank.saturating_sub(1))
                .map_or(String::new(), u64::to_string)
        });
        let limit = suggestion.limits[unit]
            .map_or("none: the log is too short".into(), |size| size.to_string());
        [UNITS[unit].name().to_owned(), a, b, c, d, e, limit]
    };
    let [a, b, c, d, e] = PERCENTILES.map(|(name, _)| name);
    table::write(
        out,
        ["PEAK PER", a, b, c, d, e, "LIMIT"],
        (0..UNITS.len()).map(row).collect(),
    )?;
    writeln!(out, "{}\n", suggestion.in_words())?;
    let heaviest = peaks.heaviest(top).into_iter().map(|client| {
        let [second, minute, day] = [0, 1, 2].map(|unit| {
            client
                .peaks
                .map_or("-".into(), |peaks| peaks[unit].to_string())
        });
        [
            format!("{}{}", client.hits, if client.is_exact { "" } else { "+" }),
            second,
            minute,
            day,
            client.name,
        ]
    });
    table::write(
        out,
        ["HITS", "SECOND", "MINUTE", "DAY", "HEAVIEST CLIENTS"],
        heaviest.collect(),
    )
}
