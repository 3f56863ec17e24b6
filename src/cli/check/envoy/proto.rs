//! Reads Envoy's messages from YAML or JSON, however their fields and their types are spelt.

use crate::rules::yaml::YamlNode;

pub type Node<'a> = &'a YamlNode<'a>;

/// The field with this name in snake case or in camel case, unless it is null.
pub fn field<'a>(message: Node<'a>, name: &str) -> Option<Node<'a>> {
    let (_, value) = message
        .entries()
        .iter()
        .find(|(key, _)| is_named(key, name))?;
    Some(value).filter(|value| !value.is_null())
}

pub fn is_named(key: Node<'_>, name: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = u8> {
        name.bytes()
            .filter(|&letter| letter != b'_')
            .map(|letter| letter.to_ascii_lowercase())
    }
    letters(key.text()).eq(letters(name))
}

pub fn text<'a>(message: Node<'a>, name: &str) -> Option<&'a str> {
    field(message, name)
        .map(YamlNode::text)
        .filter(|text| !text.is_empty())
}

pub fn list<'a>(message: Node<'a>, name: &str) -> &'a [YamlNode<'a>] {
    field(message, name).map_or(&[], YamlNode::items)
}

pub fn is_true(message: Node<'_>, name: &str) -> bool {
    text(message, name).is_some_and(|text| text.eq_ignore_ascii_case("true"))
}

pub fn children<'a>(node: Node<'a>) -> impl Iterator<Item = Node<'a>> {
    node.items()
        .iter()
        .chain(node.entries().iter().map(|(_, value)| value))
}

/// The type and the body of an `Any`, from within the wrappers that may stand round it.
pub fn unpack<'a>(any: Node<'a>) -> Option<(&'a str, Node<'a>)> {
    match text(any, "@type")? {
        kind if kind.ends_with(".TypedStruct") => {
            Some((text(any, "type_url")?, field(any, "value")?))
        }
        kind if kind.ends_with(".FilterConfig") => unpack(field(any, "config")?),
        kind => Some((kind, any)),
    }
}
