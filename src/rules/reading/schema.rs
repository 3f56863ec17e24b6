//! The JSON Schema of rule files and overlays, for editors.

use serde_json::{Map, Value, json};

use crate::rules::reading::fields::{Field, FieldType, Section};

pub fn rules_schema() -> Value {
    schema("Headgate rule file", Section::File)
}

pub fn overlay_schema() -> Value {
    schema("Headgate overlay file", Section::Overlay)
}

fn schema(title: &str, root: Section) -> Value {
    let mut definitions = Map::new();
    let mut schema = object(root, &mut definitions);
    schema["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    schema["title"] = title.into();
    schema["definitions"] = definitions.into();
    schema
}

fn object(section: Section, definitions: &mut Map<String, Value>) -> Value {
    let properties: Value = section
        .fields()
        .map(|field| (field.name, property(field, definitions)))
        .collect();
    let required: Value = section
        .fields()
        .filter(|field| field.required)
        .map(|field| field.name)
        .collect();
    json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false})
}

fn reference(section: Section, definitions: &mut Map<String, Value>) -> Value {
    let name = format!("{section:?}");
    if !definitions.contains_key(&name) {
        // A placeholder goes in first, to end the recursion for a section that contains itself.
        definitions.insert(name.clone(), Value::Null);
        definitions[&name] = object(section, definitions);
    }
    json!({"$ref": format!("#/definitions/{name}")})
}

fn property(field: &Field, definitions: &mut Map<String, Value>) -> Value {
    let array = |items| json!({"type": "array", "items": items});
    let mut forms = match field.kind {
        // Unquoted numbers and flags are read as the text typed.
        FieldType::Text => vec![json!({"type": ["string", "integer", "boolean"]})],
        FieldType::Flag => vec![json!({"type": "boolean"})],
        FieldType::Count(least, most) => {
            vec![json!({"type": "integer", "minimum": least, "maximum": most})]
        }
        FieldType::Choice(words) => vec![
            json!({"enum": words()}),
            json!({"type": "string", "pattern": any_case(&words())}),
        ],
        FieldType::TextList => vec![array(json!({"type": ["string", "integer", "boolean"]}))],
        FieldType::CountList(least, most) => vec![array(
            json!({"type": "integer", "minimum": least, "maximum": most}),
        )],
        FieldType::Plans => {
            let with_overage = json!({"type": "object", "properties": {"size": amount(), "overage": amount()}, "additionalProperties": false});
            let size = json!({"anyOf": [amount(), with_overage]});
            let plan = json!({"type": ["object", "null"], "properties": {"renamed_from": {"type": "string"}}, "additionalProperties": size});
            vec![json!({"type": "object", "additionalProperties": plan})]
        }
        FieldType::Named(section) => {
            vec![json!({"type": "object", "additionalProperties": reference(section, definitions)})]
        }
        FieldType::Amount => vec![amount()],
        FieldType::FreeMapping => vec![json!({"type": "object"})],
        FieldType::One(section) => vec![reference(section, definitions)],
        FieldType::List(section) => vec![array(reference(section, definitions))],
        FieldType::ListOfLists(section) => vec![array(array(reference(section, definitions)))],
    };
    if !field.required {
        forms.push(json!({"type": "null"}));
    }
    json!({"description": field.help, "anyOf": forms})
}

fn amount() -> Value {
    json!({"anyOf": [{"type": "integer", "minimum": 0, "maximum": crate::algorithm::MAX_AMOUNT}, {"const": "unlimited"}]})
}

/// Builds a pattern that matches `words` in any letter case, since JSON Schema has no flag for
/// that.
fn any_case(words: &[&str]) -> String {
    let spell = |word: &&str| {
        word.chars()
            .map(|letter| format!("[{letter}{}]", letter.to_ascii_uppercase()))
            .collect()
    };
    format!(
        "^({})$",
        words.iter().map(spell).collect::<Vec<String>>().join("|")
    )
}
