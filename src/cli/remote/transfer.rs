//! `headgate client export` and `import`. The file has one `Client` message a line, as JSON.

use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use ahash::AHashMap;
use anyhow::{Context, ensure};
use prost::Message;
use serde_json::json;

use super::server::{AdminArgs, Server};
use super::{print_json, progress};
use crate::bounds::MAX_CHANGES;
use crate::cli::input;
use crate::wire::headgate::v1::{
    Client, ListClientsRequest, ListClientsResponse, SetClientsRequest, SetClientsResponse,
};

/// One request of an import takes about this much of the file.
const BATCH_BYTES: usize = 256 << 10;

#[derive(clap::Args)]
#[command(after_help = "Example: headgate client export shop > shop.jsonl")]
pub struct ExportArgs {
    #[command(flatten)]
    server: AdminArgs,
    /// An export is JSON with or without this
    #[arg(long)]
    json: bool,
    /// The domain of the records
    domain: String,
}

#[derive(clap::Args)]
#[command(after_help = "Example: headgate client import shop shop.jsonl\n\n\
    Every line is checked before any is written. An exported line replaces its record but for its grants, and any other sets its fields.")]
pub struct ImportArgs {
    #[command(flatten)]
    server: AdminArgs,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    /// The domain of the records
    domain: String,
    /// The file, or - for standard input
    file: PathBuf,
}

pub fn for_each_page(
    server: &Server,
    domain: String,
    mut take: impl FnMut(Vec<Client>) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let mut request = ListClientsRequest {
        domain,
        page_size: MAX_CHANGES as u32,
        page_token: String::new(),
    };
    loop {
        let page: ListClientsResponse = server.post("clients/list", &request)?;
        take(page.clients)?;
        if page.next_page_token.is_empty() {
            return Ok(());
        }
        request.page_token = page.next_page_token;
    }
}

pub fn export(args: ExportArgs) -> anyhow::Result<ExitCode> {
    let progress = progress("{human_pos} records")?;
    let mut out = BufWriter::new(std::io::stdout().lock());
    for_each_page(&args.server.connect()?, args.domain, |clients| {
        progress.inc(clients.len() as u64);
        for client in clients {
            writeln!(
                out,
                "{}",
                serde_json::to_string(&Client {
                    replace: true,
                    ..client
                })?
            )?;
        }
        Ok(progress.suspend(|| out.flush())?)
    })?;
    progress.finish_and_clear();
    Ok(ExitCode::SUCCESS)
}

pub fn import(args: ImportArgs) -> anyhow::Result<ExitCode> {
    let name = args.file.display();
    let text = read_text(&args.file)?;
    let lines = numbered_lines(&text);

    let (server, batches) = (args.server.connect()?, batches(&lines));

    let progress = progress("{msg} {wide_bar} {human_pos} of {human_len}")?;
    progress.set_length(lines.len() as u64);

    let mut seen = SeenClients::default();
    for validate_only in [true, false] {
        progress.set_message(if validate_only { "Checking" } else { "Writing" });
        progress.set_position(0);
        for batch in &batches {
            let parse = |&(number, line): &(usize, &str)| {
                parse_line(line).with_context(|| format!("{name}:{number}"))
            };
            let clients: Vec<Client> = batch
                .iter()
                .map(parse)
                .collect::<Result<_, _>>()
                .context("nothing was imported")?;

            let request = SetClientsRequest {
                domain: args.domain.clone(),
                clients,
                validate_only,
            };
            let sent = server.post::<SetClientsResponse>("clients/set", &request);
            if validate_only {
                let checked = sent.context("nothing was imported")?;
                for ((&(number, _), given), checked) in
                    batch.iter().zip(&request.clients).zip(checked.clients)
                {
                    seen.note(number, given, checked.id)
                        .with_context(|| format!("nothing was imported: {name}:{number}"))?;
                }
            } else {
                sent.with_context(|| {
                    format!(
                        "the import stopped at {name}:{}, and can be run again",
                        batch[0].0
                    )
                })?;
            }
            progress.inc(batch.len() as u64);
        }
    }
    progress.finish_and_clear();
    if args.json {
        print_json(&json!({"imported": lines.len()}))?;
    } else {
        writeln!(
            std::io::stdout(),
            "imported {} record{}",
            lines.len(),
            if lines.len() == 1 { "" } else { "s" }
        )?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Reads a whole export.
pub fn read_clients(path: &Path) -> anyhow::Result<Vec<Client>> {
    let parse =
        |(number, line)| parse_line(line).with_context(|| format!("{}:{number}", path.display()));
    numbered_lines(&read_text(path)?)
        .into_iter()
        .map(parse)
        .collect()
}

fn read_text(path: &Path) -> anyhow::Result<String> {
    let name = path.display();
    let bytes = input::read(path).with_context(|| format!("cannot read {name}"))?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed, "{name} is not UTF-8");
    ensure!(
        !text.trim_start().starts_with('['),
        "{name} is a JSON array, and an import takes one object a line; `jq -c '.[]'` converts it"
    );
    ensure!(
        text.trim().is_empty() || text.trim_start().starts_with('{'),
        r#"{name} is not JSON. An import takes one object a line, such as {{"key": "tenant", "value": "acme", "plan": "pro"}}, and not CSV"#
    );
    Ok(text.into_owned())
}

fn numbered_lines(text: &str) -> Vec<(usize, &str)> {
    (1..)
        .zip(text.lines())
        .filter(|(_, line)| !line.trim().is_empty())
        .collect()
}

/// An error names the field that it is about.
fn parse_line(line: &str) -> anyhow::Result<Client> {
    let mut json = serde_json::Deserializer::from_str(line);
    let client = serde_path_to_error::deserialize(&mut json)?;
    json.end()?;
    Ok(client)
}

/// For each client's ID, the first line that gave it and a digest of what that line sets.
#[derive(Default)]
struct SeenClients(AHashMap<String, (usize, blake3::Hash)>);

impl SeenClients {
    /// Fails if an earlier line gave the same client other fields, since one of the two would be lost.
    fn note(&mut self, number: usize, given: &Client, id: String) -> anyhow::Result<()> {
        let fields = Client {
            value: None,
            id: String::new(),
            ..given.clone()
        };
        let digest = blake3::hash(&fields.encode_to_vec());
        let (first, first_digest) = *self.0.entry(id).or_insert((number, digest));
        ensure!(
            digest == first_digest,
            "`value`: line {first} gives the same client in another way; join the two"
        );
        Ok(())
    }
}

/// Each line comes with its number.
fn batches<'a, 'text>(mut lines: &'a [(usize, &'text str)]) -> Vec<&'a [(usize, &'text str)]> {
    let mut batches = Vec::new();
    while !lines.is_empty() {
        let (mut count, mut bytes) = (0, 0);
        while count < lines.len().min(MAX_CHANGES) && bytes < BATCH_BYTES {
            bytes += lines[count].1.len();
            count += 1;
        }
        batches.extend(lines.split_off(..count));
    }
    batches
}
