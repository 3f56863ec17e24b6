//! Wildcards and regular expressions.

use regex::{Regex, RegexBuilder};

/// Text in which `*` is any run of bytes, even none.
#[derive(Debug)]
pub struct Wildcard {
    /// The text between the stars.
    pieces: Box<[Box<[u8]>]>,
}

impl Wildcard {
    pub fn new(pattern: &str) -> Self {
        Self { pieces: pattern.split('*').map(|piece| piece.as_bytes().into()).collect() }
    }

    pub fn matches(&self, value: &[u8]) -> bool {
        let [first, middle @ .., last] = &*self.pieces else { return *self.pieces[0] == *value };
        let inner = value.strip_prefix(&**first).and_then(|rest| rest.strip_suffix(&**last));
        let after = |rest, piece: &[u8]| memchr::memmem::find(rest, piece).map(|at| at + piece.len());
        inner
            .and_then(|inner| middle.iter().try_fold(inner, |rest, piece| Some(&rest[after(rest, piece)?..])))
            .is_some()
    }
}

#[derive(Debug)]
pub enum Pattern {
    Wildcard(Wildcard),
    Regex(Regex),
}

impl Pattern {
    pub fn matches(&self, value: &[u8]) -> bool {
        match self {
            Self::Wildcard(wildcard) => wildcard.matches(value),
            // On raw bytes `.*` would stop at one that is not UTF-8, and let a client slip past the rule.
            Self::Regex(regex) => regex.is_match(&String::from_utf8_lossy(value)),
        }
    }
}

/// A regex that must match a whole value, line breaks included. The error is one line.
pub fn whole_regex(pattern: &str) -> Result<Regex, String> {
    // Checked alone first, since `a)|(b` would be valid between the brackets.
    Regex::new(pattern)
        .and_then(|_| RegexBuilder::new(&format!(r"\A(?:{pattern})\z")).dot_matches_new_line(true).build())
        .map_err(|error| error.to_string().lines().last().unwrap_or_default().trim_start_matches("error: ").to_owned())
}
