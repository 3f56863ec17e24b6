//! What `check`, `test` and `diff` find, as text, as JSON, or as GitHub's annotations.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::json;

use super::value;
use crate::rules::Problem;

#[derive(clap::Args)]
#[group(skip)]
#[command(mut_args = value::conventions)]
pub struct FormatArgs {
    /// How to print what is found
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    format: Format,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    /// Annotations for GitHub Actions
    Github,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
    Notice,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub severity: Severity,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub message: String,
    /// How it is printed as text, if it has a form of its own.
    #[serde(skip)]
    pub text: Option<String>,
}

impl Severity {
    fn name(self) -> &'static str {
        ["error", "warning", "notice"][self as usize]
    }
}

impl From<&Problem> for Finding {
    fn from(problem: &Problem) -> Self {
        let severity = if problem.is_error() {
            Severity::Error
        } else {
            Severity::Warning
        };
        let finding = match problem.origin() {
            Some(origin) => Self::at(&origin.to_string(), severity, problem.words()),
            None => Self::new(severity, problem.words()),
        };
        Self {
            text: Some(format!("{problem}\n")),
            ..finding
        }
    }
}

impl Finding {
    pub fn new(severity: Severity, message: impl Into<String>) -> Self {
        Self {
            severity,
            file: None,
            line: None,
            message: message.into(),
            text: None,
        }
    }

    /// `place` is a file, or `FILE:LINE`.
    pub fn at(place: &str, severity: Severity, message: impl Into<String>) -> Self {
        let numbered = place
            .rsplit_once(':')
            .and_then(|(file, line)| Some((file, line.parse().ok()?)));
        Self {
            file: Some(numbered.map_or(place, |(file, _)| file).into()),
            line: numbered.map(|(_, line)| line),
            ..Self::new(severity, message)
        }
    }

    fn as_text(&self) -> String {
        let place = match (&self.file, self.line) {
            (Some(file), Some(line)) => format!("{file}:{line}: "),
            (Some(file), None) => format!("{file}: "),
            (None, _) => String::new(),
        };
        self.text
            .clone()
            .unwrap_or_else(|| format!("{}: {place}{}", self.severity.name(), self.message))
    }

    /// See "Workflow commands" in the documentation of GitHub Actions.
    fn as_annotation(&self) -> String {
        let escape = |text: &str| {
            text.replace('%', "%25")
                .replace('\r', "%0D")
                .replace('\n', "%0A")
        };
        let file = self.file.iter().map(|file| {
            format!(
                "file={}",
                escape(file).replace(':', "%3A").replace(',', "%2C")
            )
        });
        let place: Vec<_> = file
            .chain(self.line.map(|line| format!("line={line}")))
            .collect();
        let command = format!("{} {}", self.severity.name(), place.join(","));
        format!("::{}::{}", command.trim_end(), escape(&self.message))
    }
}

impl FormatArgs {
    pub fn is_text(&self) -> bool {
        !self.json && self.format == Format::Text
    }

    pub fn is_json(&self) -> bool {
        self.json || self.format == Format::Json
    }

    pub fn write(
        &self,
        out: &mut impl Write,
        findings: &[Finding],
        summary: &str,
    ) -> io::Result<()> {
        if self.is_json() {
            return writeln!(
                out,
                "{:#}",
                json!({"findings": findings, "summary": summary})
            );
        }
        for finding in findings {
            writeln!(
                out,
                "{}",
                if self.format == Format::Github {
                    finding.as_annotation()
                } else {
                    finding.as_text()
                }
            )?;
        }
        writeln!(out, "{summary}")
    }
}
