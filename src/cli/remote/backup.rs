//! `headgate backup` and `restore`. A backup has a line of JSON for each entry, and ends with a digest of those lines.

use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Seek, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};

use super::progress;
use super::server::{AdminArgs, LONG_TIMEOUT};
use crate::cli::input;
use crate::limiter::{BACKUP_VERSION, BackupEntry};
use crate::wire::headgate::v1::{BackupRequest, BackupResponse, RestoreRequest, RestoreResponse};

const ENTRIES_PER_STEP: usize = 500;
const BYTES_PER_STEP: usize = 512 << 10;

#[derive(clap::Args)]
#[command(after_help = "Example: headgate backup > headgate.backup")]
pub struct BackupArgs {
    #[command(flatten)]
    server: AdminArgs,
}

#[derive(clap::Args)]
#[command(after_help = "Example: headgate restore headgate.backup\n\n\
    The whole file is checked before anything is written. Its records and ledgers replace those that the server has.")]
pub struct RestoreArgs {
    #[command(flatten)]
    server: AdminArgs,
    /// The backup, or - for standard input
    #[arg(default_value = "-")]
    file: PathBuf,
}

/// The last line.
#[derive(PartialEq, Serialize, Deserialize)]
struct End {
    entries: u64,
    blake3: String,
}

/// It covers the lines without their ends, so a change of those does no harm.
#[derive(Default)]
struct Digest {
    entries: u64,
    hasher: blake3::Hasher,
}

impl Digest {
    fn add(&mut self, entry: &str) {
        self.entries += 1;
        self.hasher.update(entry.as_bytes());
    }

    fn end(&self) -> End {
        End {
            entries: self.entries,
            blake3: self.hasher.finalize().to_string(),
        }
    }
}

pub fn backup(args: BackupArgs) -> anyhow::Result<ExitCode> {
    let (server, progress) = (args.server.connect()?, progress("{human_pos} entries")?);
    let (mut out, mut digest, mut request) = (
        BufWriter::new(std::io::stdout().lock()),
        Digest::default(),
        BackupRequest::default(),
    );
    loop {
        let page: BackupResponse = server.post_within("backup", &request, LONG_TIMEOUT)?;
        for entry in &page.entries {
            digest.add(entry);
            writeln!(out, "{entry}")?;
        }
        progress.set_position(digest.entries);
        if page.next_page_token.is_empty() {
            break;
        }
        request.page_token = page.next_page_token;
    }
    writeln!(out, "{}", serde_json::to_string(&digest.end())?)?;
    out.flush()?;
    progress.finish_and_clear();
    Ok(ExitCode::SUCCESS)
}

pub fn restore(args: RestoreArgs) -> anyhow::Result<ExitCode> {
    let (server, name) = (args.server.connect()?, args.file.display());
    let input = input::open(&args.file).with_context(|| format!("cannot read {name}"))?;
    let (checked, count) =
        check(input).with_context(|| format!("nothing was restored from {name}"))?;
    let step = |entries, generation, finish| {
        let answer = server.post_within::<RestoreResponse>(
            "restore",
            &RestoreRequest {
                entries,
                generation,
                finish,
            },
            LONG_TIMEOUT,
        );
        answer.context(if generation == 0 {
            "nothing was restored"
        } else {
            "the restore stopped half way, and must be run again"
        })
    };

    let progress = progress("{wide_bar} {human_pos} of {human_len} entries")?;
    progress.set_length(count);
    let mut lines = BufReader::new(checked).lines().peekable();
    let first = lines.next().transpose()?.unwrap_or_default();
    let generation = step(vec![first.clone()], 0, false)?.generation;
    while lines.peek().is_some() {
        let (mut entries, mut bytes) = (Vec::new(), 0);
        while entries.len() < ENTRIES_PER_STEP
            && bytes < BYTES_PER_STEP
            && let Some(line) = lines.next().transpose()?
        {
            bytes += line.len();
            entries.push(line);
        }
        progress.inc(entries.len() as u64);
        step(entries, generation, false)?;
    }
    step(vec![first], generation, true)?;
    progress.finish_and_clear();
    writeln!(std::io::stdout(), "restored {} entries", count - 1)?;
    Ok(ExitCode::SUCCESS)
}

/// Returns a temporary file with the entries of a whole backup, and their number.
fn check(input: impl BufRead) -> anyhow::Result<(File, u64)> {
    let (mut copy, mut digest, mut end) = (
        BufWriter::new(tempfile::tempfile()?),
        Digest::default(),
        None,
    );
    for (number, line) in (1..).zip(input.lines()) {
        let line = line.with_context(|| format!("cannot read line {number}"))?;
        let line = line.trim_start_matches('\u{feff}').trim();
        if line.is_empty() {
            continue;
        }
        ensure!(end.is_none(), "line {number} comes after its end");
        if digest.entries == 0 {
            let first: serde_json::Value = serde_json::from_str(line).unwrap_or_default();
            let version = first["headgate_backup"]["version"]
                .as_u64()
                .context("it is not a backup of Headgate's")?;
            ensure!(
                version == u64::from(BACKUP_VERSION),
                "it has format {version}, and this Headgate reads format {BACKUP_VERSION}"
            );
        }
        if serde_json::from_str::<BackupEntry>(line).is_ok() {
            digest.add(line);
            writeln!(copy, "{line}")?;
        } else {
            end = Some(
                serde_json::from_str::<End>(line)
                    .ok()
                    .with_context(|| format!("line {number} is cut or damaged"))?,
            );
        }
    }
    let Some(end) = end else {
        bail!("it is cut short: its last line is missing")
    };
    ensure!(
        end == digest.end(),
        "it is damaged: its lines do not have the digest that it ends with"
    );
    let mut copy = copy.into_inner()?;
    copy.rewind()?;
    Ok((copy, end.entries))
}
