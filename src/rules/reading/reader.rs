//! Checks a mapping against the table of fields, and hands out its values.

use jiff::{Span, SpanRelativeTo};
use smallvec::SmallVec;

use crate::algorithm::{MAX_AMOUNT, MAX_WINDOW};
use crate::rules::Size;
use crate::rules::diagnosing::problem::{Diagnostic, Diagnostics, Location};
use crate::rules::diagnosing::suggest;
use crate::rules::reading::fields::{Field, FieldType, Section};
use crate::rules::reading::scalar::ScalarValue;
use crate::rules::reading::yaml::{NodeContent, YamlNode};
use crate::time::{Micros, SECOND};

/// The fields of one mapping that are set and have the right type.
pub struct Fields<'n> {
    pub at: Location,
    /// No field was rejected, so a field that is absent here was really left out of the file.
    pub valid: bool,
    values: SmallVec<[(&'static Field, Location, &'n YamlNode<'n>); 6]>,
}

impl<'n> Fields<'n> {
    pub fn read(
        node: &'n YamlNode<'n>,
        section: Section,
        diagnostics: &mut Diagnostics,
    ) -> Option<Self> {
        let NodeContent::Mapping(entries) = &node.content else {
            let example = section.fields().next().map_or("", |field| field.name);
            let message = format!(
                "{} must be a mapping, not {}",
                section.noun(),
                describe(node)
            );
            diagnostics.error(node.at.diagnostic(
                message,
                format!("write its fields with colons, as in `{example}: ...`"),
            ));
            return None;
        };
        let mut fields = Self {
            at: node.at,
            valid: true,
            values: SmallVec::new(),
        };
        for (key, value) in entries.iter() {
            match section.field(key.text()) {
                Some(_) if value.is_null() => {}
                Some(field) => match check_type(field, key.at, value) {
                    Ok(()) => fields.values.push((field, key.at, value)),
                    Err(error) => {
                        diagnostics.error(error);
                        fields.valid = false;
                    }
                },
                None => match misplaced_key(key, section) {
                    Some(warning) => diagnostics.warn(warning),
                    None => {
                        diagnostics.error(unknown_key(key, section));
                        fields.valid = false;
                    }
                },
            }
        }
        for Field { name, help, .. } in section.fields().filter(|field| field.required) {
            let is_empty = |node: &YamlNode| node.text().is_empty() && node.items().is_empty();
            if fields.valid && fields.node(name).is_none_or(is_empty) {
                let message = format!("{} needs `{name}`", section.noun());
                diagnostics.error(
                    fields
                        .location(name)
                        .diagnostic(message, format!("set `{name}`. {help}")),
                );
                fields.valid = false;
            }
        }
        Some(fields)
    }

    fn entry(&self, name: &str) -> Option<(&'static Field, Location, &'n YamlNode<'n>)> {
        self.values
            .iter()
            .find(|(field, ..)| field.name == name)
            .copied()
    }

    pub fn node(&self, name: &str) -> Option<&'n YamlNode<'n>> {
        self.entry(name).map(|(.., node)| node)
    }

    /// Returns the location of the field, or of the mapping if the field is absent.
    pub fn location(&self, name: &str) -> Location {
        self.entry(name).map_or(self.at, |(_, at, _)| at)
    }

    /// Returns the field's text. Empty text counts as absent.
    pub fn text(&self, name: &str) -> Option<&'n str> {
        self.node(name)
            .map(YamlNode::text)
            .filter(|text| !text.is_empty())
    }

    pub fn flag(&self, name: &str) -> bool {
        self.node(name).and_then(YamlNode::scalar_value) == Some(ScalarValue::Flag(true))
    }

    pub fn count<T: TryFrom<u64>>(&self, name: &str) -> Option<T> {
        self.node(name).and_then(count)?.try_into().ok()
    }

    pub fn counts(&self, name: &str) -> Vec<u32> {
        self.list(name)
            .iter()
            .filter_map(|item| count(item)?.try_into().ok())
            .collect()
    }

    /// Reads a length of time such as `90s` or `1h 30m`.
    pub fn duration(&self, name: &str) -> Result<Option<Micros>, Diagnostic> {
        self.duration_within(
            name,
            SECOND..=MAX_WINDOW,
            "one second to 50 years",
            "write a number with its unit, such as 30s, 5m, 1h or 7d",
        )
    }

    pub fn sync(&self) -> Result<Option<Counting>, Diagnostic> {
        if self
            .text("sync")
            .is_some_and(|text| text.eq_ignore_ascii_case("exact"))
        {
            return Ok(Some(Counting::Exact));
        }
        let interval = self.duration_within(
            "sync",
            SECOND / 100..=10 * SECOND,
            "10ms to 10s",
            "write one such as 100ms, or `exact`",
        )?;
        Ok(interval.map(Counting::Synced))
    }

    fn duration_within(
        &self,
        name: &str,
        range: std::ops::RangeInclusive<Micros>,
        in_words: &str,
        fix: &str,
    ) -> Result<Option<Micros>, Diagnostic> {
        let Some(text) = self.text(name) else {
            return Ok(None);
        };
        let duration = text
            .parse::<Span>()
            .and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()));
        match duration
            .ok()
            .and_then(|duration| Micros::try_from(duration.as_micros()).ok())
        {
            Some(micros) if range.contains(&micros) => Ok(Some(micros)),
            _ => Err(self.location(name).diagnostic(
                format!("`{name}` must be a time from {in_words}, not `{text}`"),
                fix,
            )),
        }
    }

    pub fn ipv6_prefix(&self) -> Option<u8> {
        self.count("ipv6_prefix")
    }

    pub fn list(&self, name: &str) -> &'n [YamlNode<'n>] {
        self.node(name).map_or(&[], YamlNode::items)
    }

    /// Returns the item of `values` that the field names. `values` must be in the same order as the
    /// field's words.
    pub fn choice<T: Copy>(&self, name: &str, values: &[T]) -> Result<Option<T>, Diagnostic> {
        let Some((field, at, node)) = self.entry(name) else {
            return Ok(None);
        };
        let FieldType::Choice(words) = field.kind else {
            return Ok(None);
        };
        let words = words();
        let typed = node.text();
        for (word, value) in words.iter().zip(values) {
            if word.eq_ignore_ascii_case(typed) {
                return Ok(Some(*value));
            }
        }
        Err(at.diagnostic(
            format!("`{name}` cannot be `{typed}`"),
            suggest::correction(typed, &words),
        ))
    }
}

/// A whole number up to 10^12, or `unlimited`.
pub fn amount(node: &YamlNode) -> Option<Size> {
    match count(node) {
        Some(hits) => (hits <= MAX_AMOUNT).then_some(Size::Hits(hits)),
        None => node
            .text()
            .eq_ignore_ascii_case("unlimited")
            .then_some(Size::Unlimited),
    }
}

pub fn count(node: &YamlNode) -> Option<u64> {
    if let Some(ScalarValue::Integer(number)) = node.scalar_value() {
        number.try_into().ok()
    } else {
        None
    }
}

fn check_type(field: &Field, at: Location, value: &YamlNode) -> Result<(), Diagnostic> {
    let text = value.text();
    let quoted = value.scalar_value() == Some(ScalarValue::Text)
        && ScalarValue::of(text) != ScalarValue::Text;
    let unquote = |otherwise: &str| {
        if quoted {
            "remove the quotes"
        } else {
            otherwise
        }
        .to_owned()
    };
    let (wanted, fix) = match (field.kind, &value.content) {
        (FieldType::Text, NodeContent::Scalar(_, ScalarValue::Float(_))) => {
            ("text".into(), format!("put it in quotes: \"{text}\""))
        }
        (FieldType::Text | FieldType::Choice(_), NodeContent::Scalar(..))
        | (FieldType::Flag, NodeContent::Scalar(_, ScalarValue::Flag(_)))
        | (
            FieldType::FreeMapping | FieldType::Plans | FieldType::Named(_) | FieldType::One(_),
            NodeContent::Mapping(_),
        )
        | (FieldType::List(_) | FieldType::ListOfLists(_), NodeContent::List(_)) => return Ok(()),
        (FieldType::Count(least, most), _)
            if count(value).is_some_and(|count| (least..=most).contains(&count)) =>
        {
            return Ok(());
        }
        (FieldType::Amount, _) if amount(value).is_some() => return Ok(()),
        (FieldType::Amount, _) => (
            format!("a whole number from 0 to {MAX_AMOUNT}, or `unlimited`"),
            unquote("write one of those"),
        ),
        (FieldType::TextList, NodeContent::List(items))
            if items.iter().all(|item| !item.text().is_empty()) =>
        {
            return Ok(());
        }
        (FieldType::TextList, _) => (
            "a list of keys".into(),
            "write it as `[tenant, user]`".into(),
        ),
        (FieldType::CountList(least, most), NodeContent::List(items))
            if items
                .iter()
                .all(|item| count(item).is_some_and(|count| (least..=most).contains(&count))) =>
        {
            return Ok(());
        }
        (FieldType::CountList(least, most), _) => (
            format!("a list of whole numbers from {least} to {most}"),
            "write it as `[80, 100]`".into(),
        ),
        (FieldType::Count(least, most), _) => (
            format!("a whole number from {least} to {most}"),
            unquote("write one in that range, in digits"),
        ),
        (FieldType::Text | FieldType::Choice(_), _) => (
            "text".into(),
            "write one value, in quotes if it has brackets".into(),
        ),
        (FieldType::Flag, _) => ("true or false".into(), unquote("write `true` or `false`")),
        (FieldType::One(Section::Limit), NodeContent::List(_)) => {
            ("a mapping".into(), "for a list, use `rate_limits`".into())
        }
        (
            FieldType::FreeMapping | FieldType::Plans | FieldType::Named(_) | FieldType::One(_),
            _,
        ) => ("a mapping".into(), "indent its fields below it".into()),
        (FieldType::List(_) | FieldType::ListOfLists(_), _) => {
            ("a list".into(), "start each item with `- `".into())
        }
    };
    Err(at.diagnostic(
        format!("`{}` must be {wanted}, not {}", field.name, describe(value)),
        fix,
    ))
}

/// Returns a warning if the key belongs to another section and the reference would ignore it here.
fn misplaced_key(key: &YamlNode, section: Section) -> Option<Diagnostic> {
    let name = key.text();
    let valid_sections: Vec<_> = Section::LENIENT
        .iter()
        .filter(|other| other.field(name).is_some())
        .map(|other| other.noun())
        .collect();
    if !Section::LENIENT.contains(&section) || valid_sections.is_empty() {
        return None;
    }
    let message = format!(
        "`{name}` is ignored, because it is not a field of {}",
        section.noun()
    );
    let fix = format!(
        "it belongs to {}: check the indentation",
        valid_sections.join(" or ")
    );
    Some(key.at.diagnostic(message, fix))
}

fn unknown_key(key: &YamlNode, section: Section) -> Diagnostic {
    let name = key.text();
    let fix = match (section, name) {
        (Section::File, "apiVersion" | "kind" | "data") => {
            "give the rule file that this manifest holds".into()
        }
        (Section::File, "overlay") => {
            "give an overlay with --overlay, and keep it outside the rule folder".into()
        }
        _ => suggest::correction(
            name,
            &section.fields().map(|field| field.name).collect::<Vec<_>>(),
        ),
    };
    let message = format!("`{name}` is not a field of {}", section.noun());
    key.at.diagnostic(message, fix)
}

pub fn describe(node: &YamlNode) -> String {
    match &node.content {
        NodeContent::List(_) => "a list".into(),
        NodeContent::Mapping(_) => "a mapping".into(),
        NodeContent::Scalar(_, ScalarValue::Null) => "empty".into(),
        NodeContent::Scalar(text, ScalarValue::Integer(_) | ScalarValue::Float(_)) => {
            format!("the number {text}")
        }
        NodeContent::Scalar(text, ScalarValue::Flag(_)) => format!("`{text}`"),
        NodeContent::Scalar(text, _) => format!("the text \"{text}\""),
    }
}

/// What `sync` says.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Counting {
    Exact,
    Synced(Micros),
}
