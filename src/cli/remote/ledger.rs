//! `headgate ledger`: prints a ledger page by page, so that its length does not matter.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, BufWriter, Seek, Write};
use std::process::ExitCode;

use jiff::Timestamp;

use super::server::{AdminArgs, LONG_TIMEOUT, Server};
use super::{entries, exit_code, progress, time};
use crate::cli::table;
use crate::rules::show_whole_descriptor;
use crate::wire::headgate::v1::{LedgerGap, LedgerRequest, LedgerResponse, LedgerRow};

const PAGE_SIZE: u32 = 10_000;

#[derive(clap::Args)]
#[command(
    after_help = "Example: headgate ledger shop calls --periods-ago 1 --csv > invoices.csv\n\n\
    Exit code: 0 if the ledger is whole, 1 if it may lack some calls, 2 if it cannot be read."
)]
pub struct Args {
    #[command(flatten)]
    server: AdminArgs,
    /// Counts each client's own periods, from 0 for the current one
    #[arg(long, value_name = "N", default_value_t = 0)]
    periods_ago: u32,
    /// List the periods that ended at this time or later; a date is its start in UTC
    #[arg(long, value_name = "TIME", value_parser = time)]
    ended_from: Option<Timestamp>,
    /// List the periods that ended before this time
    #[arg(long, value_name = "TIME", value_parser = time)]
    ended_to: Option<Timestamp>,
    /// List only the clients that have used at least this much of their size
    #[arg(long, value_name = "PERCENT", default_value_t = 0.0)]
    min_percent: f64,
    /// List only this many of the largest rows, in order
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    top: Option<u32>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print CSV, for a spreadsheet
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    /// The domain of the limit
    domain: String,
    /// The name of a limit that has `ledger`
    limit: String,
    /// List only this client, as key=value,key=value, with all its kept periods
    client: Option<String>,
}

/// The pages of one listing.
struct Pages {
    server: Server,
    request: LedgerRequest,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let shown = |time: Option<Timestamp>| time.map(|time| time.to_string()).unwrap_or_default();
    let request = LedgerRequest {
        domain: args.domain,
        limit: args.limit,
        periods_ago: args.periods_ago,
        min_percent: args.min_percent,
        entries: args
            .client
            .as_deref()
            .map(entries)
            .transpose()?
            .unwrap_or_default(),
        ended_from: shown(args.ended_from),
        ended_to: shown(args.ended_to),
        top: args.top.unwrap_or(0),
        page_size: PAGE_SIZE,
        page_token: String::new(),
    };
    let pages = Pages {
        server: args.server.connect()?,
        request,
    };
    let out = &mut BufWriter::new(std::io::stdout().lock());
    let gaps = if args.json {
        write_json(pages, out)?
    } else if args.csv {
        write_csv(pages, out)?
    } else {
        write_table(pages, out)?
    };
    out.flush()?;
    for gap in &gaps {
        writeln!(
            std::io::stderr(),
            "The ledger may lack some calls from {} to {}: {}.",
            gap.from,
            gap.to,
            in_words(&gap.cause)
        )?;
    }
    Ok(exit_code(gaps.is_empty()))
}

impl Pages {
    /// Gives `take` the rows of each page, and returns the gaps of all.
    fn for_each(
        mut self,
        mut take: impl FnMut(&[LedgerRow]) -> anyhow::Result<()>,
    ) -> anyhow::Result<Vec<LedgerGap>> {
        let (progress, mut gaps) = (progress("{human_pos} rows")?, Vec::<LedgerGap>::new());
        loop {
            let page: LedgerResponse =
                self.server
                    .post_within("ledger", &self.request, LONG_TIMEOUT)?;
            progress.suspend(|| take(&page.rows))?;
            progress.inc(page.rows.len() as u64);
            for gap in page.gaps {
                // A gap that is still open has grown since the last page.
                gaps.retain(|known| (&known.cause, &known.from) != (&gap.cause, &gap.from));
                gaps.push(gap);
            }
            if page.next_page_token.is_empty() {
                progress.finish_and_clear();
                return Ok(gaps);
            }
            self.request.page_token = page.next_page_token;
        }
    }
}

fn write_table(pages: Pages, out: &mut impl Write) -> anyhow::Result<Vec<LedgerGap>> {
    let cells = |row: &LedgerRow| {
        let size = if row.unlimited {
            "unlimited".into()
        } else {
            row.size.to_string()
        };
        let parts = [("from credit", row.from_credit), ("overage", row.overage)]
            .into_iter()
            .filter(|(_, hits)| *hits > 0);
        let mut notes: Vec<_> = parts
            .map(|(label, hits)| format!("{hits} {label}"))
            .collect();
        notes.extend(row.r#final.then(|| "final".to_owned()));
        [
            client(row),
            row.used.to_string(),
            size,
            row.period_start.clone(),
            row.period_end.clone(),
            row.plan.replace(char::is_control, " "),
            notes.join(", "),
        ]
    };
    let mut is_empty = true;
    let gaps = pages.for_each(|rows| {
        is_empty &= rows.is_empty();
        table::write(
            out,
            ["CLIENT", "USED", "SIZE", "FROM", "UNTIL", "PLAN", ""],
            rows.iter().map(cells).collect(),
        )?;
        Ok(out.flush()?)
    })?;
    if is_empty {
        writeln!(out, "No client has used that much in this period.")?;
    }
    Ok(gaps)
}

fn write_json(pages: Pages, out: &mut impl Write) -> anyhow::Result<Vec<LedgerGap>> {
    const START: &str = "{\"rows\": [";
    let mut before = START;
    let gaps = pages.for_each(|rows| {
        for row in rows {
            write!(out, "{before}\n  {}", serde_json::to_string(row)?)?;
            before = ",";
        }
        Ok(out.flush()?)
    })?;
    let start = if before == START { START } else { "" };
    writeln!(
        out,
        "{start}\n], \"incomplete\": {}, \"gaps\": {}}}",
        !gaps.is_empty(),
        serde_json::to_string(&gaps)?
    )?;
    Ok(gaps)
}

/// The header needs every row's keys, so the rows wait in a temporary file until the last is known.
fn write_csv(pages: Pages, out: &mut impl Write) -> anyhow::Result<Vec<LedgerGap>> {
    let (mut waiting, mut keys) = (BufWriter::new(tempfile::tempfile()?), BTreeSet::new());
    let gaps = pages.for_each(|rows| {
        for row in rows {
            keys.extend(row.entries.iter().map(|entry| entry.key.clone()));
            writeln!(waiting, "{}", serde_json::to_string(row)?)?;
        }
        Ok(())
    })?;
    let columns: String = keys
        .iter()
        .map(|key| format!(",{}", text_cell(key)))
        .collect();
    write!(
        out,
        "client,used,size,period_start,period_end,plan,final,from_credit,overage{columns}\r\n"
    )?;
    let mut waiting = waiting.into_inner()?;
    waiting.rewind()?;
    for line in BufReader::new(waiting).lines() {
        let row: LedgerRow = serde_json::from_str(&line?)?;
        let LedgerRow {
            used,
            size,
            period_start,
            period_end,
            r#final: is_final,
            from_credit,
            overage,
            ..
        } = &row;
        write!(
            out,
            "{},{used},{size},{period_start},{period_end},{},{is_final},{from_credit},{overage}",
            text_cell(&client(&row)),
            text_cell(&row.plan)
        )?;
        for key in &keys {
            let entry = row.entries.iter().find(|entry| entry.key == *key);
            write!(
                out,
                ",{}",
                entry
                    .map(|entry| text_cell(&entry.value))
                    .unwrap_or_default()
            )?;
        }
        write!(out, "\r\n")?;
    }
    Ok(gaps)
}

fn client(row: &LedgerRow) -> String {
    show_whole_descriptor(
        row.entries
            .iter()
            .map(|entry| (entry.key.as_bytes(), entry.value.as_bytes())),
    )
}

/// A cell that a spreadsheet keeps as text. One that it could take for a formula, a number, a date or a truth value
/// gets an apostrophe first.
fn text_cell(text: &str) -> String {
    const MONTHS: [&str; 12] = [
        "jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec",
    ];
    let lower = text.to_lowercase();
    let word =
        lower.trim_end_matches(|letter: char| letter.is_ascii_digit() || " -/,.".contains(letter));
    let is_date = word.len() < lower.len()
        && word.len() <= "september".len()
        && word.chars().all(char::is_alphabetic)
        && MONTHS.iter().any(|month| word.starts_with(month));
    let is_plain = text.is_empty()
        || (text.starts_with(char::is_alphabetic)
            && !is_date
            && lower != "true"
            && lower != "false");
    let mut cell = String::from(if is_plain { "\"" } else { "\"'" });
    for letter in text.chars() {
        match letter {
            '"' => cell += "\"\"",
            _ if letter.is_control() => cell += &format!("\\x{:02x}", u32::from(letter)),
            // Where a spreadsheet splits at semicolons, this would start a cell.
            '=' | '+' | '-' | '@' if cell.trim_end_matches(['"', ' ']).ends_with(';') => {
                cell.extend(['\'', letter])
            }
            _ => cell.push(letter),
        }
    }
    cell + "\""
}

fn in_words(cause: &str) -> &str {
    match cause {
        "began" => "it had not begun yet",
        "replica_lost" => "a replica was lost before it had written its usage",
        "store_lost" => "the store lost usage that no replica could send again",
        "overflow" => "a replica or the store had no room for more usage",
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use super::text_cell;

    #[test]
    fn a_spreadsheet_takes_no_value_for_anything_but_text() {
        for text in [
            "=1+1",
            "+1",
            "-1",
            "@SUM(A1)",
            "0123",
            "1e5",
            "2030-01-31",
            "MARCH1",
            "Sep-2",
            "TRUE",
            "'x",
        ] {
            assert_eq!(text_cell(text), format!("\"'{text}\""));
        }
        for text in ["acme", "tenant=0123", "marble", "Müller 2", ""] {
            assert_eq!(text_cell(text), format!("\"{text}\""));
        }
        assert_eq!(text_cell("a;=1\n"), "\"a;'=1\\x0a\"");
        assert_eq!(text_cell("a\"b"), "\"a\"\"b\"");
    }
}
