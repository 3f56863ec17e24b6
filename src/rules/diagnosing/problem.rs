//! Errors and warnings, each tied to a location in a file.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use crate::rules::Origin;

/// The most errors kept, and the most warnings. Any more are only counted.
const MAX_KEPT: usize = 200;
/// The most characters shown on each side of the column, since JSON can be one long line.
const SNIPPET_REACH: usize = 80;
/// The most characters in a message, which may quote text of any length from the file.
const MAX_MESSAGE: usize = 600;

/// A position in one of the files of a load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Location {
    pub file: u32,
    /// The line number, counted from 1.
    pub line: u32,
    /// The distance from the start of the file, in bytes.
    pub offset: u32,
}

/// Where a document's lines are in the file that holds it, such as a ConfigMap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// They are lines of the file, and this many come before them.
    After(u32),
    /// They are folded or escaped into a string, which starts on this line.
    Within(u32),
}

/// A mistake found at a location, with its likely fix. It becomes a [`Problem`] once the load ends
/// and its severity and snippets are added.
#[derive(Debug)]
pub struct Diagnostic {
    pub at: Location,
    pub message: String,
    pub fix: String,
    /// The earlier location that this one conflicts with.
    pub first: Option<Location>,
}

impl Location {
    pub fn diagnostic(self, message: impl Into<String>, fix: impl Into<String>) -> Diagnostic {
        Diagnostic {
            at: self,
            message: message.into(),
            fix: fix.into(),
            first: None,
        }
    }
}

impl Diagnostic {
    pub fn conflicts_with(self, first: Location) -> Self {
        Self {
            first: Some(first),
            ..self
        }
    }
}

/// Says whether a problem fails the load or only warns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Severity {
    Error,
    Warning,
}

/// The part of a line that a problem quotes, and the column that it points at.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Snippet {
    origin: Origin,
    text: String,
    column: usize,
}

/// An error or a warning about a rule file. It displays as file, line, snippet and likely fix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    severity: Severity,
    message: String,
    fix: String,
    snippets: Vec<Snippet>,
    /// How many problems this stands for. It is 1, except for the note on those that are not shown.
    pub(crate) count: usize,
}

impl Problem {
    pub(crate) fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }

    pub(crate) fn origin(&self) -> Option<&Origin> {
        self.snippets.first().map(|snippet| &snippet.origin)
    }

    /// The message and the likely fix.
    pub(crate) fn words(&self) -> String {
        format!("{}; {}", self.message, self.fix)
    }

    /// Formats the problem on one line, without the snippet.
    pub fn brief(&self) -> String {
        match self.snippets.first() {
            Some(snippet) => format!("{}: {}", snippet.origin, self.words()),
            None => self.words(),
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let severity = if self.severity == Severity::Error {
            "error"
        } else {
            "warning"
        };
        writeln!(out, "{severity}: {}", self.message)?;
        for Snippet {
            origin,
            text,
            column,
        } in &self.snippets
        {
            writeln!(out, "  --> {origin}\n   | {text}\n   | {:column$}^", "")?;
        }
        write!(out, "   = {}", self.fix)
    }
}

/// Why a set of rules did not load: at least one error, and any warnings.
#[derive(Clone, Debug)]
pub struct Problems(pub(crate) Vec<Problem>);

impl fmt::Display for Problems {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let problems: Vec<_> = self.0.iter().map(Problem::to_string).collect();
        out.write_str(&problems.join("\n\n"))
    }
}

impl std::error::Error for Problems {}

/// Collects the errors and warnings of one load, so that all are reported together.
pub struct Diagnostics<'a> {
    files: &'a [(Arc<str>, Cow<'a, str>)],
    /// This is indexed as `files` is. A document without one is a whole file.
    placements: &'a [Placement],
    /// This and `counts` are indexed by [`Severity`].
    kept: [Vec<Diagnostic>; 2],
    counts: [usize; 2],
}

impl<'a> Diagnostics<'a> {
    /// `files` holds names and texts, in the order that [`Location::file`] counts them.
    pub fn new(files: &'a [(Arc<str>, Cow<'a, str>)]) -> Self {
        Self {
            files,
            placements: &[],
            kept: Default::default(),
            counts: [0; 2],
        }
    }

    pub fn with_placements(self, placements: &'a [Placement]) -> Self {
        Self { placements, ..self }
    }

    pub fn error(&mut self, diagnostic: Diagnostic) {
        self.add(Severity::Error, diagnostic);
    }

    pub fn warn(&mut self, diagnostic: Diagnostic) {
        self.add(Severity::Warning, diagnostic);
    }

    /// Returns the value, or records the error and returns `None`.
    pub fn ok_or_report<T>(&mut self, result: Result<T, Diagnostic>) -> Option<T> {
        match result {
            Ok(value) => Some(value),
            Err(diagnostic) => {
                self.error(diagnostic);
                None
            }
        }
    }

    pub fn shows_next_warning(&self) -> bool {
        self.kept[Severity::Warning as usize].len() < MAX_KEPT
    }

    pub fn has_errors(&self) -> bool {
        self.counts[Severity::Error as usize] > 0
    }

    pub fn origin(&self, at: Location) -> Origin {
        let line = match self.placements.get(at.file as usize) {
            None => at.line,
            Some(Placement::After(lines)) => lines + at.line,
            Some(Placement::Within(line)) => *line,
        };
        Origin {
            file: self.files[at.file as usize].0.clone(),
            line,
        }
    }

    /// Returns the warnings, or all the problems if any of them is an error.
    pub fn finish(&self) -> Result<Vec<Problem>, Problems> {
        let mut problems = self.problems(Severity::Error);
        problems.extend(self.problems(Severity::Warning));
        if self.has_errors() {
            Err(Problems(problems))
        } else {
            Ok(problems)
        }
    }

    fn add(&mut self, severity: Severity, mut diagnostic: Diagnostic) {
        diagnostic.message = one_line(&diagnostic.message);
        diagnostic.fix = one_line(&diagnostic.fix);
        let kept = &mut self.kept[severity as usize];
        // A mistake inside a YAML anchor is found again at each alias, but is reported once.
        if kept
            .iter()
            .any(|known| known.at == diagnostic.at && known.message == diagnostic.message)
        {
            return;
        }
        self.counts[severity as usize] += 1;
        if kept.len() < MAX_KEPT {
            kept.push(diagnostic);
        }
    }

    fn problems(&self, severity: Severity) -> Vec<Problem> {
        let mut kept: Vec<_> = self.kept[severity as usize].iter().collect();
        kept.sort_by_key(|diagnostic| (diagnostic.at.file, diagnostic.at.offset));
        let more = self.counts[severity as usize] - kept.len();

        let mut problems = Vec::new();
        for diagnostic in kept {
            let mut snippets = vec![self.snippet(diagnostic.at)];
            if let Some(first) = diagnostic.first {
                snippets.push(self.snippet(first));
            }
            problems.push(Problem {
                severity,
                message: diagnostic.message.clone(),
                fix: diagnostic.fix.clone(),
                snippets,
                count: 1,
            });
        }
        if more > 0 {
            problems.push(Problem {
                severity,
                message: format!("{more} more are not shown"),
                fix: "fix those above to see them".into(),
                snippets: Vec::new(),
                count: more,
            });
        }
        problems
    }

    fn snippet(&self, at: Location) -> Snippet {
        let text = &self.files[at.file as usize].1;
        let (before, after) = text.split_at(text.floor_char_boundary(at.offset as usize));
        let in_line = |letter: &char| !matches!(letter, '\n' | '\r');
        let before: Vec<_> = before
            .chars()
            .rev()
            .take_while(in_line)
            .take(SNIPPET_REACH)
            .collect();
        let after = after.chars().take_while(in_line).take(SNIPPET_REACH);
        let text = before
            .iter()
            .rev()
            .copied()
            .chain(after)
            .map(printable)
            .collect();
        Snippet {
            origin: self.origin(at),
            text,
            column: before.len(),
        }
    }
}

fn printable(letter: char) -> char {
    if letter.is_control() { ' ' } else { letter }
}

fn one_line(text: &str) -> String {
    let mut letters = text.chars().map(printable);
    let mut line: String = letters.by_ref().take(MAX_MESSAGE).collect();
    if letters.next().is_some() {
        line.push('…');
    }
    line
}
