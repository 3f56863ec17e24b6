//! Reads a log a line at a time, in bounded memory.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{bail, ensure};
use indicatif::{ProgressBar, ProgressBarIter, ProgressStyle};

const MAX_LINE: usize = 1 << 20;
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";
const GZIP: &[u8] = b"\x1f\x8b";

pub struct Lines {
    /// Its progress bar is drawn only on a terminal, and clears itself when it is dropped.
    log: BufReader<ProgressBarIter<Box<dyn Read>>>,
    line: Vec<u8>,
}

pub enum Line<'a> {
    Text(&'a [u8]),
    TooLong,
}

impl Lines {
    /// Opens a file, or standard input for `-`.
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let (log, length): (Box<dyn Read>, _) = if path == "-" {
            (Box::new(io::stdin().lock()), 0)
        } else {
            let file = File::open(path)?;
            let length = file.metadata()?.len();
            (Box::new(file), length)
        };
        let template = if length > 0 {
            "{wide_bar} {bytes} of {total_bytes}, {eta} left"
        } else {
            "{bytes} read"
        };
        let progress = ProgressBar::new(length).with_style(ProgressStyle::with_template(template)?);
        let mut log = BufReader::with_capacity(1 << 16, progress.wrap_read(log));
        let start = log.fill_buf()?;
        ensure!(
            !start.starts_with(GZIP),
            "it is compressed: pipe it through zcat, and give - as the log"
        );
        ensure!(
            start.contains(&b'\n') || !start.trim_ascii_end().contains(&b'\r'),
            "its lines end in a carriage return alone: convert them with tr '\\r' '\\n'"
        );
        if let [0xff, 0xfe, ..] | [0xfe, 0xff, ..] = start {
            bail!("it is UTF-16: save it as UTF-8");
        }
        Ok(Self {
            log,
            line: Vec::new(),
        })
    }

    /// Returns the next line, without the spaces around it.
    pub fn read(&mut self) -> io::Result<Option<Line<'_>>> {
        self.line.clear();
        let mut limited = self.log.by_ref().take(MAX_LINE as u64);
        if limited.read_until(b'\n', &mut self.line)? == 0 {
            return Ok(None);
        }
        if self.line.len() == MAX_LINE && !self.line.ends_with(b"\n") {
            self.log.skip_until(b'\n')?;
            return Ok(Some(Line::TooLong));
        }
        // Files that were joined have a mark at the start of each.
        let text = self
            .line
            .strip_prefix(BYTE_ORDER_MARK)
            .unwrap_or(&self.line);
        Ok(Some(Line::Text(text.trim_ascii())))
    }
}
