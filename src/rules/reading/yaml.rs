//! Parses YAML into a tree that keeps the original text of each scalar and the location of each node.

use std::borrow::Cow;
use std::rc::Rc;

use ahash::{AHashMap, AHashSet};
use base64::Engine;
use serde_saphyr::granit_parser::{self, Event, Marker, Parser, ScalarStyle, Tag};

use crate::rules::diagnosing::problem::{Diagnostic, Diagnostics, Location};
use crate::rules::reading::scalar::ScalarValue;

/// The deepest that lists and mappings may nest. It bounds every recursion over the tree, and
/// leaves room for the deepest rules.
const MAX_NESTING: usize = 128;
/// The size charged for a node, besides its text, when an alias repeats it.
const NODE_BYTES: usize = 32;
/// The bytes that all the aliases of a load may repeat, which is about two million nodes. Without a
/// limit, nested aliases could expand exponentially.
pub const ALIAS_BUDGET: usize = 64 << 20;

/// A YAML value and its location.
#[derive(Clone, Debug)]
pub struct YamlNode<'a> {
    pub at: Location,
    pub content: NodeContent<'a>,
}

/// The scalar, list or mapping that a node holds.
#[derive(Clone, Debug)]
pub enum NodeContent<'a> {
    Scalar(Cow<'a, str>, ScalarValue),
    List(Rc<[YamlNode<'a>]>),
    /// Merge keys are already applied, no key occurs twice, and every key is a scalar.
    Mapping(Rc<[(YamlNode<'a>, YamlNode<'a>)]>),
}

impl YamlNode<'_> {
    /// Returns a scalar's text as it was written, or an empty string for a list or a mapping.
    pub fn text(&self) -> &str {
        if let NodeContent::Scalar(text, _) = &self.content {
            text
        } else {
            ""
        }
    }

    pub fn scalar_value(&self) -> Option<ScalarValue> {
        if let NodeContent::Scalar(_, scalar_value) = self.content {
            Some(scalar_value)
        } else {
            None
        }
    }

    pub fn is_null(&self) -> bool {
        self.scalar_value() == Some(ScalarValue::Null)
    }

    pub fn items(&self) -> &[Self] {
        if let NodeContent::List(items) = &self.content {
            items
        } else {
            &[]
        }
    }

    /// Returns a mapping's keys and values, or nothing for a list or a scalar.
    pub fn entries(&self) -> &[(Self, Self)] {
        if let NodeContent::Mapping(entries) = &self.content {
            entries
        } else {
            &[]
        }
    }

    /// Returns the value that a mapping has for `name`.
    pub fn get(&self, name: &str) -> Option<&Self> {
        let (_, value) = self.entries().iter().find(|(key, _)| key.text() == name)?;
        Some(value)
    }
}

/// The size of a node with its aliases written out.
#[derive(Clone, Copy)]
struct ExpandedSize {
    bytes: usize,
    height: usize,
}

/// A list or mapping whose end is still to come.
struct OpenCollection<'a> {
    at: Location,
    anchor: usize,
    children: Vec<YamlNode<'a>>,
    size: ExpandedSize,
}

/// Returns the documents of a file that are not empty. The size of what each alias repeats is
/// subtracted from `budget`.
pub fn parse<'a>(
    file: u32,
    text: &'a str,
    budget: &mut usize,
    diagnostics: &mut Diagnostics,
) -> Result<Vec<YamlNode<'a>>, Diagnostic> {
    let location = |marker: &Marker| Location {
        file,
        line: marker.line() as u32,
        offset: marker.byte_offset().unwrap_or(text.len()) as u32,
    };
    let options =
        granit_parser::options! { emit_comments: false, block_scalar_eof_without_line_feed: true };
    let mut documents = Vec::new();
    let mut open: Vec<OpenCollection> = Vec::new();
    let mut anchors = AHashMap::<usize, (YamlNode, ExpandedSize)>::new();
    for event in Parser::new_from_str_with_options(text, options) {
        let (event, span) =
            event.map_err(|error| syntax_error(location(error.marker()), &error.info(), text))?;
        let at = location(&span.start);
        let (node, size, anchor) = match event {
            Event::SequenceStart { anchor_id, .. } | Event::MappingStart { anchor_id, .. } => {
                let size = ExpandedSize {
                    bytes: NODE_BYTES,
                    height: 1,
                };
                open.push(OpenCollection {
                    at,
                    anchor: anchor_id,
                    children: Vec::new(),
                    size,
                });
                continue;
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                let Some(OpenCollection {
                    at,
                    anchor,
                    children,
                    size,
                }) = open.pop()
                else {
                    continue;
                };
                let is_list = matches!(event, Event::SequenceEnd { .. });
                let content = if is_list {
                    NodeContent::List(children.into())
                } else {
                    mapping(children, diagnostics)?
                };
                (YamlNode { at, content }, size, anchor)
            }
            Event::Scalar {
                value,
                style,
                anchor_id,
                tag,
                ..
            } => {
                let size = ExpandedSize {
                    bytes: NODE_BYTES + value.len(),
                    height: 0,
                };
                (
                    YamlNode {
                        at,
                        content: scalar(at, value, style, tag.as_deref())?,
                    },
                    size,
                    anchor_id,
                )
            }
            Event::Alias { anchor_id, .. } => {
                let circular = || {
                    at.diagnostic(
                        "this alias is inside its own anchor",
                        "write the part out instead",
                    )
                };
                let (node, size) = anchors.get(&anchor_id).ok_or_else(circular)?;
                let over_budget = || {
                    at.diagnostic(
                        "aliases repeat more than 64 MiB of rules",
                        "nest fewer aliases in one another",
                    )
                };
                *budget = budget.checked_sub(size.bytes).ok_or_else(over_budget)?;
                (node.clone(), *size, 0)
            }
            _ => continue,
        };
        if open.len() + size.height > MAX_NESTING {
            return Err(at.diagnostic(
                format!("lists and mappings nest more than {MAX_NESTING} deep"),
                "flatten them",
            ));
        }
        if anchor != 0 {
            anchors.insert(anchor, (node.clone(), size));
        }
        match open.last_mut() {
            Some(parent) => {
                parent.size.bytes += size.bytes;
                parent.size.height = parent.size.height.max(size.height + 1);
                parent.children.push(node);
            }
            None if node.is_null() => {}
            None => documents.push(node),
        }
    }
    Ok(documents)
}

fn syntax_error(at: Location, info: &str, text: &str) -> Diagnostic {
    let (before, after) = text.split_at(text.floor_char_boundary(at.offset as usize));
    let line = [before.rsplit('\n').next(), after.split('\n').next()]
        .map(Option::unwrap_or_default)
        .concat();
    // The parser takes such a space for part of the key, and notices only on a later line.
    let mut lines = before.lines().chain([&*line]).enumerate();
    if let Some((number, _)) = lines.find(|(_, line)| {
        line.contains(":\u{a0}") || line.trim_start_matches(' ').starts_with('\u{a0}')
    }) {
        return at.diagnostic(
            format!(
                "this is not valid YAML: line {} has a no-break space",
                (number + 1).min(before.matches('\n').count() + 1)
            ),
            "type an ordinary space there",
        );
    }
    let fix = if line.contains('\t') {
        "indent with spaces, not tabs"
    } else if line.contains("{{") {
        "if this is a template, render it first"
    } else if after.starts_with('*') {
        "put a value that starts with `*` in quotes"
    } else {
        "check the indentation, quotes and brackets here and just above"
    };
    at.diagnostic(format!("this is not valid YAML: {info}"), fix)
}

fn scalar<'a>(
    at: Location,
    text: Cow<'a, str>,
    style: ScalarStyle,
    tag: Option<&Tag>,
) -> Result<NodeContent<'a>, Diagnostic> {
    // The outer option says whether there is a tag, and the inner one whether it is a standard tag.
    let standard_tag = tag.map(|tag| tag.suffix_in_namespace("tag:yaml.org,2002:"));
    let scalar_value = match standard_tag.as_ref().map(Option::as_deref) {
        Some(Some("binary")) => {
            let bytes = base64::prelude::BASE64_STANDARD
                .decode(text.split_whitespace().collect::<String>());
            let text = bytes.ok().and_then(|bytes| String::from_utf8(bytes).ok());
            let text = text.ok_or_else(|| {
                at.diagnostic(
                    "this is not UTF-8 text in base64",
                    "write it as quoted text",
                )
            })?;
            return Ok(NodeContent::Scalar(text.into(), ScalarValue::Text));
        }
        Some(Some("null" | "bool" | "int" | "float" | "merge")) => ScalarValue::of(&text),
        None if matches!(style, ScalarStyle::Plain { .. }) => ScalarValue::of(&text),
        _ => ScalarValue::Text,
    };
    Ok(NodeContent::Scalar(text, scalar_value))
}

/// Pairs keys with values. The last of a repeated key wins, and written keys win over merged ones.
fn mapping<'a>(
    children: Vec<YamlNode<'a>>,
    diagnostics: &mut Diagnostics,
) -> Result<NodeContent<'a>, Diagnostic> {
    let (pairs, _) = children.as_chunks::<2>();
    let (merges, written): (Vec<_>, Vec<_>) = pairs
        .iter()
        .partition(|[key, _]| key.scalar_value() == Some(ScalarValue::Merge));
    let mut entries = Vec::with_capacity(written.len());
    let mut seen = AHashSet::with_capacity(written.len());
    for [key, value] in written.into_iter().rev() {
        if key.scalar_value().is_none() {
            return Err(key.at.diagnostic(
                "a list or mapping cannot be a key",
                "if this is a template, render it first",
            ));
        } else if seen.insert(key.text()) {
            entries.push((key.clone(), value.clone()));
        } else {
            let message = format!("`{}` is ignored, because it is set again below", key.text());
            diagnostics.warn(
                key.at
                    .diagnostic(message, "remove one, or start a new list item with `-`"),
            );
        }
    }
    entries.reverse();
    for [key, value] in merges {
        let sources = if let NodeContent::List(items) = &value.content {
            items
        } else {
            std::slice::from_ref(value)
        };
        for source in sources {
            let NodeContent::Mapping(merged) = &source.content else {
                return Err(key.at.diagnostic(
                    "`<<` takes a mapping or a list of mappings",
                    "write `<<: *anchor`",
                ));
            };
            for (key, value) in merged.iter() {
                if seen.insert(key.text()) {
                    entries.push((key.clone(), value.clone()));
                }
            }
        }
    }
    Ok(NodeContent::Mapping(entries.into()))
}
