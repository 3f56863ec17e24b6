//! Wildcards and regular expressions.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::error::Error;
use std::fmt::Display;

use regex_automata::meta::Regex;
use regex_automata::util::syntax;

/// Text in which `*` is any run of bytes, even none.
#[derive(Debug)]
pub struct Wildcard {
    /// The text between the stars.
    pieces: Box<[Box<[u8]>]>,
}

impl Wildcard {
    pub fn matches_everything(&self) -> bool {
        self.pieces.len() > 1 && self.pieces.iter().all(|piece| piece.is_empty())
    }

    pub fn new(pattern: &str) -> Self {
        Self {
            pieces: pattern
                .split('*')
                .map(|piece| piece.as_bytes().into())
                .collect(),
        }
    }

    pub fn matches(&self, value: &[u8]) -> bool {
        let [first, middle @ .., last] = &*self.pieces else {
            return *self.pieces[0] == *value;
        };
        let Some(rest) = value.strip_prefix(&**first) else {
            return false;
        };
        let Some(mut rest) = rest.strip_suffix(&**last) else {
            return false;
        };
        for piece in middle {
            let Some(start) = memchr::memmem::find(rest, piece) else {
                return false;
            };
            rest = &rest[start + piece.len()..];
        }
        true
    }
}

/// A selector that has to be tried against each value, because it cannot be looked up.
#[derive(Debug)]
pub enum Pattern {
    Wildcard(Wildcard),
    Regex(Regex),
}

impl Pattern {
    /// Tests `value`. `text` caches its conversion to UTF-8, so that several regexes share one.
    pub fn matches<'a>(&self, value: &'a [u8], text: &OnceCell<Cow<'a, str>>) -> bool {
        match self {
            Self::Wildcard(wildcard) => wildcard.matches(value),
            // On raw bytes, `.*` would stop at invalid UTF-8 and let a client evade the rule.
            Self::Regex(regex) => {
                regex.is_match(&**text.get_or_init(|| String::from_utf8_lossy(value)))
            }
        }
    }
}

/// Compiles a regex that must match a whole value, line breaks included. The error is one line.
pub fn whole_regex(pattern: &str) -> Result<Regex, String> {
    let last_line = |error: &dyn Display| {
        error
            .to_string()
            .lines()
            .last()
            .unwrap_or_default()
            .replacen("error: ", "", 1)
    };
    // The pattern is first checked alone, because `a)|(b` would become valid once it is wrapped.
    syntax::parse(pattern).map_err(|error| last_line(&error))?;
    let regex = Regex::builder()
        .syntax(syntax::Config::new().dot_matches_new_line(true))
        .build(&format!(r"\A(?:{pattern})\z"));
    regex.map_err(|error| last_line(&error.source().unwrap_or(&error)))
}
