//! Reads a log's records in the order of their times. Proxies log a request when it ends, so lines come late.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail};

use super::fields::{self, DescriptorPattern, Meaning, NamedFields};
use super::formats::{Parser, Record};
use super::lines::{Line, Lines};
use super::report::Unreadable;
use crate::cli::value::{self, Networks};
use crate::rules::GateSource;
use crate::time::{Micros, SECOND};

/// The memory that lines may take while they wait for earlier ones.
const MAX_HELD_BYTES: usize = 256 << 20;
/// What a record takes, besides the text of its line.
const BYTES_PER_RECORD: usize = 700;
/// How many unreadable lines are located.
const MAX_LOCATED: usize = 10;
const MAX_CAUSE: usize = 200;

// The flags of the commands that read a log. Clap would show a doc comment as help text.
#[derive(clap::Args)]
#[group(skip)]
#[command(mut_args = value::conventions)]
pub struct LogArgs {
    /// The field of a JSON log that holds time, cost, client_ip, path, method, host or header:NAME
    #[arg(long = "field", value_name = "SOURCE=FIELD", value_parser = fields::field)]
    fields: Vec<(Meaning, String)>,
    /// Make a descriptor, such as tenant=tenant_id,route=path,tier==free. Each value is a field of a JSON log;
    /// client_ip, path, method, host or header:NAME; or, after a second =, a constant
    #[arg(long = "descriptor", value_name = "KEY=FIELD,...", value_parser = fields::descriptor)]
    pub descriptors: Vec<DescriptorPattern>,
    /// Networks to pass over when looking for the client in X-Forwarded-For, between commas, or `none`
    #[arg(long, env = "HEADGATE_TRUSTED_PROXIES", value_name = "NETWORKS", default_value = value::LOOPBACK)]
    #[arg(value_parser = value::networks)]
    pub trusted_proxies: Networks,
    /// Put lines back in order if they are late by up to this long, as those of long requests are
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = value::duration)]
    reorder: Duration,
    /// The log, or - for standard input
    #[arg(value_name = "LOG")]
    pub path: PathBuf,
}

/// A record in its turn.
pub struct Timed {
    pub line: u64,
    /// The time to run it at. It is the record's own, unless later ones have run already.
    pub now: Micros,
    pub record: Record,
}

pub struct Log {
    pub parser: Parser,
    span: Micros,
    /// The records that wait for earlier ones, by time and line, each with the memory that it takes.
    held: BTreeMap<(Micros, u64), (Box<Record>, usize)>,
    held_bytes: usize,
    has_run_out_of_room: bool,
    line: u64,
    /// The time of the last line that was read.
    time_read: Micros,
    /// The time that the records have run up to.
    now: Micros,
    pub flaws: Flaws,
}

/// What was wrong with the lines.
#[derive(Default)]
pub struct Flaws {
    pub unreadable: u64,
    pub first_unreadable: Vec<Unreadable>,
    /// The lines that ran more than a second after their time, the first of them, and the longest such delay.
    pub late: u64,
    first_late: u64,
    pub longest_delay: Micros,
}

impl Log {
    /// `sources` are those that the rules' gates read.
    pub fn new(args: &LogArgs, sources: impl Iterator<Item = GateSource>) -> Self {
        let fields = NamedFields::new(args.fields.clone(), args.descriptors.clone());
        let headers =
            sources
                .chain(fields.descriptor_sources())
                .filter_map(|source| match source {
                    GateSource::Header(name) => Some(name),
                    _ => None,
                });
        Self {
            parser: Parser {
                headers: headers.collect(),
                fields,
                trusted_proxies: args.trusted_proxies.clone(),
            },
            span: args.reorder.as_micros().try_into().unwrap_or(Micros::MAX),
            held: BTreeMap::new(),
            held_bytes: 0,
            has_run_out_of_room: false,
            line: 0,
            time_read: 0,
            now: 0,
            flaws: Flaws::default(),
        }
    }

    /// Gives each record of the log to `run`. A line that cannot be read is counted, and passed over.
    pub fn read(
        &mut self,
        args: &LogArgs,
        mut run: impl FnMut(Timed, &mut Flaws) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let mut read = || {
            let mut lines = Lines::open(&args.path)?;
            let mut given = 0;
            while let Some(line) = lines.read()? {
                given += u64::from(!matches!(line, Line::Text([])));
                self.add(line, &mut run)?;
            }
            self.finish(&mut run)?;
            match self.flaws.first_unreadable.first() {
                Some(Unreadable { line, cause }) if self.flaws.unreadable == given => {
                    bail!("no line is readable; line {line}: {cause}")
                }
                _ => anyhow::Ok(()),
            }
        };
        read().with_context(|| format!("cannot replay {}", args.path.display()))
    }

    /// Takes the next line, and runs the records that no later line is expected to come before.
    pub fn add(
        &mut self,
        line: Line<'_>,
        run: &mut impl FnMut(Timed, &mut Flaws) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        self.line += 1;
        match line {
            Line::TooLong => self
                .flaws
                .add_unreadable(self.line, "the line is longer than 1 MiB"),
            Line::Text([]) => {}
            Line::Text(text) => match self.parser.parse(text) {
                Ok(record) => {
                    let bytes = BYTES_PER_RECORD + text.len();
                    self.time_read = record.time;
                    self.held
                        .insert((record.time, self.line), (record.into(), bytes));
                    self.held_bytes += bytes;
                }
                Err(error) => self
                    .flaws
                    .add_unreadable(self.line, format_args!("{error:#}")),
            },
        }
        // Going by the last line and not the latest time, one line far ahead does not end the reordering.
        while let Some((&(time, _), _)) = self.held.first_key_value() {
            if time.saturating_add(self.span) > self.time_read {
                if self.held_bytes <= MAX_HELD_BYTES {
                    break;
                }
                self.has_run_out_of_room = true;
            }
            self.run_earliest(run)?;
        }
        Ok(())
    }

    pub fn finish(
        &mut self,
        run: &mut impl FnMut(Timed, &mut Flaws) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        while !self.held.is_empty() {
            self.run_earliest(run)?;
        }

        Ok(())
    }

    fn run_earliest(
        &mut self,
        run: &mut impl FnMut(Timed, &mut Flaws) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let Some(((time, line), (record, bytes))) = self.held.pop_first() else {
            return Ok(());
        };
        self.held_bytes -= bytes;
        self.now = self.now.max(time);
        let flaws = &mut self.flaws;
        flaws.longest_delay = flaws.longest_delay.max(self.now - time);
        if self.now - time > SECOND {
            if flaws.late == 0 {
                flaws.first_late = line;
            }
            flaws.late += 1;
        }
        run(
            Timed {
                line,
                now: self.now,
                record: *record,
            },
            flaws,
        )
    }

    pub fn lateness_warning(&self) -> Option<String> {
        let Flaws {
            late,
            first_late,
            longest_delay,
            ..
        } = self.flaws;
        let remedy = if self.has_run_out_of_room {
            "the log is too busy to reorder in memory, so sort it by time"
        } else {
            "raise --reorder, or sort the log by time"
        };
        let longest = value::show_duration(Duration::from_secs(longest_delay.div_ceil(SECOND)));
        (late > 0)
            .then(|| format!("lines that came too late to be put in order: {late}, first line {first_late}. They ran up to {longest} after their time, so peaks and refusals may be overstated: {remedy}"))
    }
}

impl Flaws {
    pub fn add_unreadable(&mut self, line: u64, cause: impl std::fmt::Display) {
        self.unreadable += 1;
        // A call that the limiter refuses as malformed is found only in its turn, after later lines have been read.
        let position = self
            .first_unreadable
            .partition_point(|earlier| earlier.line < line);
        if position < MAX_LOCATED {
            // A cause may quote the line.
            let cause = cause
                .to_string()
                .chars()
                .filter(|letter| !letter.is_control())
                .take(MAX_CAUSE)
                .collect();
            self.first_unreadable
                .insert(position, Unreadable { line, cause });
            self.first_unreadable.truncate(MAX_LOCATED);
        }
    }
}
