//! `headgate ask`, `usage` and `reset`.

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::bail;
use serde::Serialize;

use super::server::{AdminArgs, ServerArgs, TIMEOUT};
use super::{entries, exit_code, print_json};
use crate::cli::{table, value};
use crate::rules::{ClientId, Masked, show_descriptor};
use crate::wire::headgate::v1::{
    CheckRequest, CheckResponse, Descriptor, Limit, ResetRequest, ResetResponse, UsageRequest,
    UsageResponse,
};

const NO_LIMIT: &str = "no limit applies; `headgate explain` says why";
const MAY_BE_ID: &str = "nothing is used under this value. If it is an ID, give the secret value itself, which names the counters";
const DEGRADED: &str = "the store did not answer, so the failure policy did";

#[derive(clap::Args)]
#[command(after_help = "Example: headgate ask shop user=ada && send-mail\n\n\
    Exit code: 0 if the call is allowed, 1 if it is refused, 2 if there is no decision.")]
pub struct AskArgs {
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    call: CallArgs,
    /// Hits to spend; 0 only asks whether a limit is overspent
    #[arg(long, value_name = "N", default_value_t = 1)]
    cost: u64,
    /// Wait up to this long for the call to fit, such as 30s
    #[arg(long, value_name = "DURATION", value_parser = value::duration)]
    max_wait: Option<Duration>,
}

#[derive(clap::Args)]
#[command(after_help = "Example: headgate usage shop user=ada\n\n\
    Exit code: 0 if a limit applies, 1 if none does, 2 if there is no answer.")]
pub struct UsageArgs {
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    call: CallArgs,
}

#[derive(clap::Args)]
#[command(
    after_help = "Example: headgate reset --admin-token-file token shop user=ada\n\n\
    Exit code: 0 if a counter is cleared, 1 if no limit applies, 2 if the server refuses or does not answer."
)]
pub struct ResetArgs {
    #[command(flatten)]
    server: AdminArgs,
    #[command(flatten)]
    call: CallArgs,
    /// Clear only the limit that has this name
    #[arg(long, value_name = "NAME")]
    limit: Option<String>,
}

// The arguments that all three commands share. Clap would show a doc comment as help text.
#[derive(clap::Args)]
#[command(mut_args = value::conventions)]
struct CallArgs {
    /// Print the server's answer as JSON
    #[arg(long)]
    json: bool,
    /// The domain of the call
    domain: String,
    /// Each as key=value,key=value, with \, for a comma in a value
    #[arg(required = true, value_name = "DESCRIPTOR")]
    descriptors: Vec<String>,
}

pub fn ask(
    AskArgs {
        server,
        call,
        cost,
        max_wait,
    }: AskArgs,
) -> anyhow::Result<ExitCode> {
    let request = CheckRequest {
        domain: call.domain.clone(),
        descriptors: call.descriptors()?,
        cost: Some(cost),
        max_wait: max_wait.map(TryInto::try_into).transpose()?,
        reserve: false,
    };
    let timeout = TIMEOUT + max_wait.unwrap_or_default();
    let answer: CheckResponse = server.connect()?.post_within("check", &request, timeout)?;
    let verdict = if answer.allowed || answer.denied {
        answer.message.clone()
    } else {
        format!("refused: {}", answer.message)
    };
    let mut notes = vec![verdict.as_str()];
    let reservation = format!("reservation: {}", answer.reservation);
    if !answer.reservation.is_empty() {
        notes.push(&reservation);
    }
    if answer.degraded {
        notes.push(DEGRADED);
    } else if answer.allowed && answer.limits.is_empty() {
        notes.push(NO_LIMIT);
    }
    call.print(&answer, &notes, &answer.limits, &answer.secret_keys)?;
    Ok(exit_code(answer.allowed))
}

pub fn usage(UsageArgs { server, call }: UsageArgs) -> anyhow::Result<ExitCode> {
    let request = UsageRequest {
        domain: call.domain.clone(),
        descriptors: call.descriptors()?,
    };
    let answer: UsageResponse = server.connect()?.post("usage", &request)?;
    if answer.degraded && answer.limits.is_empty() {
        bail!("the store did not answer");
    }
    if answer.may_be_id {
        call.print(&answer, &[MAY_BE_ID], &[], &[])?;
        return Ok(exit_code(false));
    }
    let mut notes = Vec::new();
    if answer.limits.is_empty() {
        notes.push(NO_LIMIT);
    }
    if answer.degraded {
        notes.push(DEGRADED);
    }
    call.print(&answer, &notes, &answer.limits, &answer.secret_keys)?;
    Ok(exit_code(!answer.limits.is_empty()))
}

pub fn reset(
    ResetArgs {
        server,
        call,
        limit,
    }: ResetArgs,
) -> anyhow::Result<ExitCode> {
    let request = ResetRequest {
        limit: limit.unwrap_or_default(),
        domain: call.domain.clone(),
        descriptors: call.descriptors()?,
    };
    let answer: ResetResponse = server.connect()?.post("reset", &request)?;
    if answer.may_be_id {
        call.print(&answer, &["nothing was cleared", MAY_BE_ID], &[], &[])?;
        return Ok(exit_code(false));
    }
    let note = if answer.limits.is_empty() {
        NO_LIMIT
    } else {
        "cleared"
    };
    call.print(&answer, &[note], &answer.limits, &answer.secret_keys)?;
    Ok(exit_code(!answer.limits.is_empty()))
}

impl CallArgs {
    fn descriptors(&self) -> anyhow::Result<Vec<Descriptor>> {
        let descriptor = |text: &String| {
            Ok(Descriptor {
                entries: entries(text)?,
                cost: None,
                limit: None,
            })
        };
        self.descriptors.iter().map(descriptor).collect()
    }

    fn print(
        &self,
        answer: &impl Serialize,
        notes: &[&str],
        limits: &[Limit],
        secret_keys: &[String],
    ) -> anyhow::Result<()> {
        if self.json {
            return print_json(answer);
        }
        let mut out = std::io::stdout().lock();
        for note in notes {
            writeln!(out, "{note}")?;
        }
        let shown: Vec<_> = self
            .descriptors()?
            .iter()
            .map(|descriptor| show(descriptor, secret_keys))
            .collect();
        Ok(write_limits(&mut out, &shown, limits)?)
    }
}

/// A descriptor as text, with the ID of each secret value in its place.
fn show(descriptor: &Descriptor, secret_keys: &[String]) -> String {
    let entries = descriptor
        .entries
        .iter()
        .map(|entry| (entry.key.as_bytes(), entry.value.as_bytes()));
    let masked = Masked::new(entries, |(key, value)| {
        secret_keys
            .iter()
            .any(|secret| secret.as_bytes() == key)
            .then(|| ClientId::of(key, value))
    });
    show_descriptor(masked.entries())
}

fn left(limit: &Limit) -> String {
    if limit.unlimited || limit.unlimited_overage {
        "unlimited".into()
    } else if limit.credit != 0 || limit.overage > 0 {
        format!("{} in all", limit.remaining)
    } else {
        format!("{} of {}", limit.remaining, limit.size)
    }
}

pub(super) fn write_limits(
    out: &mut impl Write,
    descriptors: &[String],
    limits: &[Limit],
) -> std::io::Result<()> {
    let until = |time: &str| {
        if time.is_empty() {
            String::new()
        } else {
            format!(" until {time}")
        }
    };
    let row = |limit: &Limit| {
        let window = match &*limit.calendar {
            "" => value::show_duration(Duration::from_secs(limit.window_seconds)),
            period => format!("calendar {period}"),
        };
        let rate = match &*limit.algorithm {
            "in_flight" => format!("{} at once", limit.size),
            _ if limit.unlimited => format!("counted per {window}"),
            algorithm => format!("{} per {window}, {algorithm}", limit.requests_per_window),
        };
        let flags = [
            ("over", limit.over),
            ("locked", limit.locked),
            ("shadow", limit.shadow),
        ];
        let mut state: Vec<_> = flags
            .into_iter()
            .filter(|(_, is_set)| *is_set)
            .map(|(flag, _)| flag.to_owned())
            .collect();
        if !matches!(&*limit.size_source, "" | "rule") {
            state.push(format!(
                "sized by the {}{}",
                limit.size_source,
                until(&limit.size_until)
            ));
        }
        if limit.algorithm == "pool" {
            state.push(format!(
                "weight {}{}",
                limit.weight,
                if limit.remaining == 0 {
                    ", and the pool is short"
                } else {
                    ""
                }
            ));
        }
        if limit.credit != 0 {
            state.push(format!("credit {}", limit.credit));
        }
        if limit.overage > 0 || limit.unlimited_overage {
            let overage = if limit.unlimited_overage {
                "unlimited".into()
            } else {
                limit.overage.to_string()
            };
            state.push(format!(
                "overage {overage} by the {}{}",
                limit.overage_source,
                until(&limit.overage_until)
            ));
        }
        [
            descriptors
                .get(limit.descriptor as usize)
                .cloned()
                .unwrap_or_default(),
            limit.name.clone(),
            rate,
            limit.used.to_string(),
            left(limit),
            value::show_duration(Duration::from_millis(limit.reset_ms)),
            state.join(", "),
        ]
    };
    let header = ["DESCRIPTOR", "LIMIT", "RATE", "USED", "LEFT", "RESET", ""];
    table::write(out, header, limits.iter().map(row).collect())
}
