//! The commands that call a running server's `/v1`.

pub mod backup;
pub mod client;
pub mod credentials;
pub mod decisions;
pub mod events;
pub mod ledger;
mod purchases;
mod record_args;
pub mod server;
pub mod top;
pub mod transfer;
pub mod why;

use std::io::Write;
use std::process::ExitCode;

use anyhow::Context;
use indicatif::{ProgressBar, ProgressStyle};
use jiff::Timestamp;
use serde::Serialize;

use super::value;
use crate::rules::parse_descriptor;
use crate::wire::headgate::v1::Entry;

fn entries(descriptor: &str) -> anyhow::Result<Vec<Entry>> {
    let entries = parse_descriptor(descriptor)?.into_iter();
    Ok(entries.map(|(key, value)| Entry { key, value }).collect())
}

fn exit_code(success: bool) -> ExitCode {
    if success {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

fn print_json(answer: &impl Serialize) -> anyhow::Result<()> {
    Ok(writeln!(
        std::io::stdout(),
        "{}",
        serde_json::to_string_pretty(answer)?
    )?)
}

/// It is drawn on standard error, and only if that is a terminal.
fn progress(template: &str) -> anyhow::Result<ProgressBar> {
    Ok(ProgressBar::no_length().with_style(ProgressStyle::with_template(template)?))
}

/// Reads a time, a date, `now`, or a duration from now.
fn time(text: &str) -> anyhow::Result<Timestamp> {
    if text == "now" {
        return Ok(Timestamp::now());
    }
    if let Ok(duration) = value::duration(text) {
        return Ok(Timestamp::now().checked_add(duration)?);
    }
    let time = text
        .parse()
        .or_else(|_| format!("{text}T00:00:00Z").parse());
    time.ok().context(
        "expected a time such as 2030-01-31T12:00:00Z, a date in UTC, or a duration such as 48h",
    )
}
