//! `headgate test`: checks that these calls, at these times, get these verdicts.

use std::io::Write;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Deserializer};
use serde_saphyr::Spanned;

use super::findings::{Finding, FormatArgs, Severity};
use super::simulation::{self, Simulation};
use super::value;
use crate::limiter::{self, Api, Call, Cost, Decision, Descriptor, GrantOrder, Match};
use crate::memory_limit::MemoryLimit;
use crate::rules::{LoadOptions, Problems, RuleSet, parse_descriptor, show_descriptor};
use crate::source::{self, Options};
use crate::time::{Micros, SECOND, show_time};
use crate::wire::headgate::v1::Client;

/// Monday 1 January 2024, 00:00 UTC.
const START: Micros = 1_704_067_200 * SECOND;

#[derive(clap::Args)]
#[command(after_help = r#"A test file:

  rules: rules.yaml
  tests:
    - name: a user gets five calls a minute
      domain: api
      calls:
        - {descriptors: [user=ada], times: 5, expect: allowed}
        - {descriptors: [user=ada], expect: refused}
        - {descriptors: [user=ada], after: 1m, expect: allowed}

Exit code: 0 if every test passes, 1 if one fails or the rules do not load, 2 if a file cannot be read."#)]
pub struct Args {
    /// YAML files of expectations, each naming its rules
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    format: FormatArgs,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    rules: PathBuf,
    overlay: Option<PathBuf>,
    #[serde(default)]
    merge_domain_config: bool,
    #[serde(default)]
    use_calendar_month_rate_limit: bool,
    #[serde(default)]
    quota_mode: bool,
    #[serde(default)]
    stop_cache_key_increment_when_overlimit: bool,
    tests: Vec<Test>,
}

/// Each starts with nothing spent, and with no records but its own.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Test {
    name: String,
    #[serde(deserialize_with = "domain")]
    domain: String,
    #[serde(default)]
    clients: Vec<Client>,
    calls: Vec<Spanned<Step>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Step {
    /// These records are set, and this grant is made, before the step's calls.
    #[serde(default)]
    clients: Vec<Client>,
    grant: Option<Grant>,
    descriptors: Vec<String>,
    cost: Option<u64>,
    refund: Option<u64>,
    at: Option<String>,
    after: Option<Span>,
    times: Option<NonZeroU32>,
    every: Option<Span>,
    expect: Expect,
    /// This and the next are of the last of the `times` calls.
    remaining: Option<u64>,
    retry_after: Option<Span>,
}

/// A grant to the step's first descriptor.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Grant {
    limit: String,
    hits: u64,
    id: String,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Expect {
    Allowed,
    Shadowed,
    Refused,
    Denied,
    /// Allowed for want of a rule. It is kept apart so that a misspelt descriptor cannot pass for `allowed`.
    Unmatched,
}

#[derive(Clone, Copy)]
struct Span(Duration);

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        value::duration(&String::deserialize(input)?)
            .map(Self)
            .map_err(serde::de::Error::custom)
    }
}

fn domain<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    let name = Option::<String>::deserialize(input)?.filter(|name| !name.is_empty());
    name.ok_or_else(|| {
        serde::de::Error::custom("`domain` is empty: give the domain of the rules to test")
    })
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let out = &mut std::io::stdout().lock();
    let (mut passed, mut failed, mut findings) = (0, 0, Vec::new());
    for path in &args.files {
        let file = read(path).with_context(|| format!("cannot read {}", path.display()))?;
        let mut simulation = match file.simulation(path.parent().unwrap_or(path)) {
            Ok(simulation) => simulation,
            Err(error) => {
                findings.extend(error.downcast::<Problems>()?.0.iter().map(Finding::from));
                args.format.write(
                    out,
                    &findings,
                    &format!("{}: the rules do not load", path.display()),
                )?;
                return Ok(ExitCode::FAILURE);
            }
        };
        for test in &file.tests {
            simulation.forget();
            let failure = test.run(&mut simulation, path)?;
            if failure.is_some() {
                failed += 1;
            } else {
                passed += 1;
            }
            match failure {
                Some((place, failure)) if args.format.is_text() => writeln!(
                    out,
                    "FAILED  {}\n        {place}: {}",
                    test.name,
                    failure.replace('\n', "\n        ")
                )?,
                Some((place, failure)) => findings.push(Finding::at(
                    &place,
                    Severity::Error,
                    format!("{}: {failure}", test.name),
                )),
                None if args.format.is_text() => writeln!(out, "ok      {}", test.name)?,
                None => {}
            }
        }
    }
    if args.format.is_text() {
        writeln!(out)?;
    }
    args.format
        .write(out, &findings, &format!("{passed} passed, {failed} failed"))?;
    Ok(if failed == 0 {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

fn read(path: &Path) -> anyhow::Result<File> {
    let file: File = serde_saphyr::from_str(&std::fs::read_to_string(path)?)?;
    ensure!(!file.tests.is_empty(), "it has no tests");
    if let Some(test) = file.tests.iter().find(|test| test.calls.is_empty()) {
        bail!("the test {:?} has no calls", test.name);
    }
    Ok(file)
}

impl File {
    fn simulation(&self, folder: &Path) -> anyhow::Result<Simulation> {
        let overlay = self.overlay.as_ref().map(|overlay| folder.join(overlay));
        let options = Options {
            load: LoadOptions {
                merge_domains: self.merge_domain_config,
                calendar_months: self.use_calendar_month_rate_limit,
                envoy_keys: false,
            },
            overlay,
        };
        let settings = limiter::Settings {
            quota_mode: self.quota_mode,
            stop_increment: self.stop_cache_key_increment_when_overlimit,
            ..Default::default()
        };
        Simulation::new(
            source::load_files(&folder.join(&self.rules), &options)?.rules,
            settings,
            MemoryLimit::DEFAULT.counters(),
        )
    }
}

impl Test {
    /// Places and describes the first expectation that fails. An error is a mistake in the test itself.
    fn run(
        &self,
        simulation: &mut Simulation,
        file: &Path,
    ) -> anyhow::Result<Option<(String, String)>> {
        let first_time = self.calls[0].value.start(None).unwrap_or(START);
        simulation
            .set_clients(first_time, &self.domain, &self.clients)
            .with_context(|| format!("{}: the test {:?}", file.display(), self.name))?;
        let mut now = None;
        for step in &self.calls {
            let place = || format!("{}:{}", file.display(), step.referenced.line());
            if let Some(failure) = step
                .value
                .run(simulation, &self.domain, &mut now)
                .with_context(place)?
            {
                return Ok(Some((place(), failure)));
            }
        }
        Ok(None)
    }
}

impl Step {
    fn run(
        &self,
        simulation: &mut Simulation,
        domain: &str,
        now: &mut Option<Micros>,
    ) -> anyhow::Result<Option<String>> {
        let cost = match (self.cost, self.refund) {
            (cost, None) => Cost::Hits(cost.unwrap_or(1)),
            (None, Some(hits)) => Cost::Refund(hits),
            _ => bail!("give `cost` or `refund`, not both"),
        };
        let entries = self
            .descriptors
            .iter()
            .map(|text| parse_descriptor(text))
            .collect::<Result<Vec<_>, _>>()?;
        let descriptors = entries.iter().map(|entries| {
            let mut descriptor = simulation::descriptor(entries, cost);
            descriptor.read_reservation_entry(self.cost);
            descriptor
        });
        let mut call = Call {
            api: Api::Direct,
            domain: domain.as_bytes(),
            descriptors: descriptors.collect(),
        };
        // A reservation is written as Envoy sends it, and Envoy also settles those that were refused.
        if call
            .descriptors
            .iter()
            .any(|descriptor| matches!(descriptor.cost, Cost::Reserve { .. }))
        {
            call.api = Api::Envoy;
        }

        let (first, times) = (self.start(*now)?, self.times.map_or(1, NonZeroU32::get));
        simulation.set_clients(first, domain, &self.clients)?;
        if let Some(Grant { limit, hits, id }) = &self.grant {
            let entries = entries.first().cloned().unwrap_or_default();
            simulation.grant(
                first,
                &GrantOrder {
                    revoke: false,
                    domain: domain.into(),
                    entries,
                    limit: limit.clone(),
                    hits: *hits,
                    id: id.clone(),
                },
            )?;
        }
        for index in 0..times {
            let time = *now.insert(later(first, self.every, index)?);
            let decision = simulation.decide(time, &call)?;
            if let Some(mismatch) = self.mismatch(&decision, index + 1 == times) {
                let which = if times > 1 {
                    format!("call {} of {times}, ", index + 1)
                } else {
                    String::new()
                };
                let account = account(&simulation.active.rules, &call, &decision);
                return Ok(Some(format!(
                    "{which}at {}: {mismatch}\n{account}",
                    show_time(time)
                )));
            }
        }
        Ok(None)
    }

    fn start(&self, now: Option<Micros>) -> anyhow::Result<Micros> {
        let Some(at) = &self.at else {
            return later(now.unwrap_or(START), self.after, 1);
        };
        ensure!(self.after.is_none(), "give `at` or `after`, not both");
        let (at, now) = (simulation::parse_instant(at)?, now.unwrap_or_default());
        ensure!(at >= now, "`at` goes back in time, from {}", show_time(now));
        Ok(at)
    }

    fn mismatch(&self, decision: &Decision, is_last: bool) -> Option<String> {
        let expected =
            ["allowed", "shadowed", "refused", "denied", "unmatched"][self.expect as usize];
        let verdict = if simulation::matches_nothing(decision) {
            "unmatched"
        } else {
            decision.verdict.name()
        };
        if verdict != expected {
            return Some(format!("expected {expected}, got {verdict}"));
        }
        let remaining = decision.tightest().map(|status| status.remaining());
        if let Some(expected) = self
            .remaining
            .filter(|&expected| is_last && Some(expected) != remaining)
        {
            let remaining = remaining.map_or("no limit".into(), |left| left.to_string());
            return Some(format!("expected {expected} remaining, got {remaining}"));
        }
        // To the millisecond, as the API reports it.
        let wait = Duration::from_millis(decision.retry_after().unwrap_or(0).div_ceil(1000));
        let Span(expected) = self
            .retry_after
            .filter(|Span(expected)| is_last && *expected != wait)?;
        Some(format!(
            "expected a retry after {}, got {}",
            value::show_duration(expected),
            value::show_duration(wait)
        ))
    }
}

fn later(time: Micros, span: Option<Span>, times: u32) -> anyhow::Result<Micros> {
    simulation::instant(
        i128::from(time)
            + span.map_or(0, |Span(span)| span.as_micros() as i128) * i128::from(times),
    )
}

/// What became of each descriptor.
fn account(rules: &RuleSet, call: &Call<'_>, decision: &Decision) -> String {
    let line = |(descriptor, matched): (&Descriptor, &limiter::MatchedDescriptor)| {
        let Some(rule) = decision
            .rule(matched)
            .filter(|_| matched.matched != Match::Miss)
        else {
            return rules.explain(call.domain, &descriptor.entries).to_string();
        };
        let state = match decision.tightest_of(matched) {
            Some(status) => {
                let (left, size) = (status.remaining(), status.reading.capacity);
                let over = if status.reading.over {
                    "over"
                } else {
                    "within"
                };
                format!(
                    "{over} the limit {}, {left} of {size} left",
                    decision.name(status)
                )
            }
            None if matched.matched == Match::Blocked => "blocked".into(),
            None if matched.matched == Match::Denied => "denied".into(),
            None => "not limited".into(),
        };
        format!(
            "{}: {state} ({})",
            show_descriptor(rules.masked(call.domain, descriptor.entries()).entries()),
            rule.origin
        )
    };
    call.descriptors
        .iter()
        .zip(&decision.descriptors)
        .map(line)
        .collect::<Vec<_>>()
        .join("\n")
}
