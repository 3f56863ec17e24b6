//! The JSON forms of protobuf's own types, and lists that stop at the limits on input.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;

use prost_types::value::Kind;
use prost_types::{ListValue, Struct};
use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use crate::bounds::{MAX_CHANGES, MAX_DESCRIPTORS, MAX_ENTRIES, MAX_RECORD_ITEMS};

/// A list that is refused as soon as it grows past `MAX`.
pub struct AtMost<T, const MAX: usize>(pub Vec<T>);

impl<'de, T: Deserialize<'de>, const MAX: usize> Deserialize<'de> for AtMost<T, MAX> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct Items<T, const MAX: usize>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>, const MAX: usize> Visitor<'de> for Items<T, MAX> {
            type Value = AtMost<T, MAX>;

            fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                out.write_str("a list")
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut input: A) -> Result<Self::Value, A::Error> {
                let mut items = Vec::new();
                while let Some(item) = input.next_element()? {
                    if items.len() == MAX {
                        return Err(A::Error::custom(format_args!("at most {MAX} are allowed")));
                    }
                    items.push(item);
                }
                Ok(AtMost(items))
            }
        }
        input.deserialize_seq(Items(PhantomData))
    }
}

pub fn descriptors<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    input: D,
) -> Result<Vec<T>, D::Error> {
    AtMost::<T, MAX_DESCRIPTORS>::deserialize(input).map(|list| list.0)
}

pub fn entries<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    input: D,
) -> Result<Vec<T>, D::Error> {
    AtMost::<T, MAX_ENTRIES>::deserialize(input).map(|list| list.0)
}

pub fn clients<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    input: D,
) -> Result<Vec<T>, D::Error> {
    AtMost::<T, MAX_CHANGES>::deserialize(input).map(|list| list.0)
}

/// A client's sizes by name, which are refused as soon as there are too many.
pub fn sizes<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    input: D,
) -> Result<BTreeMap<String, T>, D::Error> {
    struct Sizes<T>(PhantomData<T>);

    impl<'de, T: Deserialize<'de>> Visitor<'de> for Sizes<T> {
        type Value = BTreeMap<String, T>;

        fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
            out.write_str("sizes by the names of limits")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut input: A) -> Result<Self::Value, A::Error> {
            let mut sizes = BTreeMap::new();
            while let Some((name, size)) = input.next_entry()? {
                if sizes.len() == MAX_RECORD_ITEMS {
                    return Err(A::Error::custom(format_args!(
                        "at most {MAX_RECORD_ITEMS} are allowed"
                    )));
                }
                sizes.insert(name, size);
            }
            Ok(sizes)
        }
    }
    input.deserialize_map(Sizes(PhantomData))
}

pub fn record_items<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    input: D,
) -> Result<Vec<T>, D::Error> {
    AtMost::<T, MAX_RECORD_ITEMS>::deserialize(input).map(|list| list.0)
}

/// A number or a text, which the tools that export tables write in each other's place.
#[derive(serde::Deserialize)]
#[serde(untagged, expecting = "expected a number or a text")]
enum Scalar {
    Whole(u64),
    Negative(i64),
    Float(f64),
    Text(String),
}

impl Scalar {
    fn whole(&self) -> Option<u64> {
        // Beyond this, a float may not be the number that was written.
        const EXACT: f64 = (1_u64 << 53) as f64;
        let of_float = |number: f64| {
            (number.fract() == 0.0 && (0.0..EXACT).contains(&number)).then_some(number as u64)
        };
        match self {
            Self::Whole(number) => Some(*number),
            Self::Negative(_) => None,
            Self::Float(number) => of_float(*number),
            Self::Text(text) => of_float(text.trim().parse().ok()?),
        }
    }
}

/// A whole number, written as `15`, `15.0` or `"15"`.
pub fn optional_whole<'de, D: Deserializer<'de>, T: TryFrom<u64>>(
    input: D,
) -> Result<Option<T>, D::Error> {
    let convert = |given: Scalar| {
        let number = given
            .whole()
            .ok_or_else(|| D::Error::custom("expected a whole number from 0"))?;
        T::try_from(number).map_err(|_| D::Error::custom("the number is too large"))
    };
    Option::deserialize(input)?.map(convert).transpose()
}

pub fn whole<'de, D: Deserializer<'de>, T: TryFrom<u64> + Default>(
    input: D,
) -> Result<T, D::Error> {
    optional_whole(input).map(Option::unwrap_or_default)
}

/// A name, which may be written as a whole number.
pub fn name<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    let convert = |given: Scalar| match given {
        Scalar::Text(text) => Ok(text),
        Scalar::Negative(number) => Ok(number.to_string()),
        _ => match given.whole() {
            Some(number) => Ok(number.to_string()),
            None => Err(D::Error::custom(
                "this number may have lost digits; write it in quotes",
            )),
        },
    };
    Option::deserialize(input)?.map(convert).transpose()
}

/// Seconds with an `s`, as in `"2.5s"`.
pub mod duration {
    use std::sync::LazyLock;

    use prost_types::Duration;
    use regex::Regex;
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    static FORM: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"^[0-9]{1,9}(\.[0-9]{1,9})?s$").expect("valid"));

    pub fn serialize<S: Serializer>(
        duration: &Option<Duration>,
        output: S,
    ) -> Result<S::Ok, S::Error> {
        duration
            .map(|duration| duration.to_string())
            .serialize(output)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Duration>, D::Error> {
        let parse = |text: String| text.parse().ok().filter(|_| FORM.is_match(&text));
        let expected = || D::Error::custom("expected seconds, such as \"2.5s\"");
        Option::deserialize(input)?
            .map(|text| parse(text).ok_or_else(expected))
            .transpose()
    }
}

pub fn struct_to_json(message: &Struct) -> Map<String, Value> {
    fn convert(value: &prost_types::Value) -> Value {
        match &value.kind {
            None | Some(Kind::NullValue(_)) => Value::Null,
            Some(Kind::BoolValue(flag)) => (*flag).into(),
            Some(Kind::NumberValue(number)) if *number as i64 as f64 == *number => {
                (*number as i64).into()
            }
            Some(Kind::NumberValue(number)) => (*number).into(),
            Some(Kind::StringValue(text)) => text.as_str().into(),
            Some(Kind::ListValue(list)) => list.values.iter().map(convert).collect(),
            Some(Kind::StructValue(message)) => struct_to_json(message).into(),
        }
    }
    message
        .fields
        .iter()
        .map(|(name, value)| (name.clone(), convert(value)))
        .collect()
}

pub fn json_to_struct(object: Map<String, Value>) -> Struct {
    fn convert(value: Value) -> prost_types::Value {
        let kind = match value {
            Value::Null => Kind::NullValue(0),
            Value::Bool(flag) => Kind::BoolValue(flag),
            Value::Number(number) => Kind::NumberValue(number.as_f64().unwrap_or_default()),
            Value::String(text) => Kind::StringValue(text),
            Value::Array(values) => Kind::ListValue(ListValue {
                values: values.into_iter().map(convert).collect(),
            }),
            Value::Object(object) => Kind::StructValue(json_to_struct(object)),
        };
        kind.into()
    }
    Struct {
        fields: object
            .into_iter()
            .map(|(name, value)| (name, convert(value)))
            .collect(),
    }
}

/// A `Struct` as a plain JSON object. Its numbers are doubles, so whole ones are written without a fraction.
pub mod object {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};
    use serde_json::Value;

    use super::{Struct, json_to_struct, struct_to_json};

    pub fn serialize<S: Serializer>(object: &Option<Struct>, out: S) -> Result<S::Ok, S::Error> {
        object
            .as_ref()
            .map(|object| with_whole_numbers(struct_to_json(object).into()))
            .serialize(out)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Struct>, D::Error> {
        Ok(Option::deserialize(input)?.map(json_to_struct))
    }

    fn with_whole_numbers(value: Value) -> Value {
        match value {
            Value::Object(fields) => fields
                .into_iter()
                .map(|(name, value)| (name, with_whole_numbers(value)))
                .collect(),
            Value::Array(items) => items.into_iter().map(with_whole_numbers).collect(),
            Value::Number(number)
                if let Some(float) = number.as_f64()
                    && float.fract() == 0.0 =>
            {
                (float as i64).into()
            }
            other => other,
        }
    }
}
