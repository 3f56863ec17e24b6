//! Generates code from `proto/`, without protoc.
//!
//! `OUT_DIR/wire.rs` is the server's own form of the messages. `OUT_DIR/stock/wire.rs` is what tonic
//! generates by default, for the tests' clients and the benchmark's baseline.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

use prost::Message;
use prost_types::field_descriptor_proto::Type;
use prost_types::{DescriptorProto, FileDescriptorSet};

const SERVED: [&str; 3] = [
    "envoy/service/ratelimit/v3/rls.proto",
    "headgate/v1/limiter.proto",
    "headgate/v1/clients.proto",
];
const XDS: [&str; 2] = [
    "envoy/service/discovery/v3/ads.proto",
    "ratelimit/config/ratelimit/v3/rls_conf.proto",
];

/// The JSON form of `headgate.v1`, and the bounds that its OpenAPI document states.
const JSON_FIELDS: &[(&str, &str)] = &[
    (
        "Descriptor.limit",
        "#[serde(default, skip_serializing_if = \"Option::is_none\")]",
    ),
    (
        "LimitOverride.requests_per_unit",
        "#[serde(alias = \"requestsPerUnit\")] #[schema(maximum = 1000000000000_u64)]",
    ),
    (
        "LimitOverride.unit_multiplier",
        "#[serde(alias = \"unitMultiplier\")] #[schema(format = Int64, maximum = 4294967295_u64)]",
    ),
    // The commands also read the answers of older servers.
    ("CheckResponse.unknown_domain", "#[serde(default)]"),
    ("UsageResponse.unknown_domain", "#[serde(default)]"),
    ("CheckResponse.reservation", OMIT_EMPTY),
    ("Limit.size_source", "#[serde(default)]"),
    ("Limit.locked", "#[serde(default)]"),
    ("CheckRequest.reserve", OMIT_FALSE),
    ("SettleRequest.cost", COST),
    ("WhyRequest.entries", ENTRIES),
    ("GrantRequest.entries", ENTRIES),
    (
        "SetClientsRequest.clients",
        "#[serde(deserialize_with = \"json::clients\")] #[schema(max_items = 1000)]",
    ),
    ("Client.id", OMIT_EMPTY),
    (
        "Client.sizes",
        "#[serde(deserialize_with = \"json::sizes\", skip_serializing_if = \"std::collections::BTreeMap::is_empty\")]",
    ),
    (
        "Client.clear",
        "#[serde(deserialize_with = \"json::entries\", skip_serializing_if = \"Vec::is_empty\")]",
    ),
    ("Client.replace", OMIT_FALSE),
    ("Client.grants", RECORD_ITEMS),
    ("ClientSize.then", RECORD_ITEMS),
    ("Client.value", NAME),
    ("Client.plan", NAME),
    ("Client.note", NAME),
    ("Client.billing_day", OPTIONAL_WHOLE),
    ("ClientSize.size", OPTIONAL_WHOLE),
    ("EndingSize.size", OPTIONAL_WHOLE),
    ("LastingSize.size", OPTIONAL_WHOLE),
    ("Grant.hits", WHOLE),
    ("GrantRequest.hits", WHOLE),
    ("EndingSize.unlimited", OMIT_FALSE),
    ("CheckResponse.secret_keys", "#[serde(default)]"),
    ("UsageResponse.secret_keys", OMIT_NONE),
    ("ResetResponse.secret_keys", OMIT_NONE),
    ("UsageResponse.may_be_id", OMIT_FALSE),
    ("ResetResponse.may_be_id", OMIT_FALSE),
    ("ResetRequest.limit", OMIT_EMPTY),
    (
        "SettleRequest.costs",
        "#[serde(default, deserialize_with = \"json::descriptors\", skip_serializing_if = \"Vec::is_empty\")]",
    ),
    ("Grant.revoked", OMIT_FALSE),
    ("GrantRequest.revoke", OMIT_FALSE),
    ("LedgerRequest.entries", ENTRIES),
    ("CreditRequest.entries", ENTRIES),
    ("ClientSize.overage", OPTIONAL_WHOLE),
    ("EndingSize.overage", OPTIONAL_WHOLE),
    ("LastingSize.overage", OPTIONAL_WHOLE),
    ("ClientSize.unlimited_overage", OMIT_FALSE),
    ("EndingSize.unlimited_overage", OMIT_FALSE),
    ("LastingSize.unlimited_overage", OMIT_FALSE),
    ("Event.before", OBJECT),
    (
        "RestoreRequest.entries",
        "#[serde(deserialize_with = \"json::descriptors\")] #[schema(max_items = 1024)]",
    ),
    ("Limit.weight", "#[serde(default)]"),
    ("Event.after", OBJECT),
    ("Event.limit", OMIT_EMPTY),
    ("Event.order", OMIT_EMPTY),
    ("Event.period_start", OMIT_EMPTY),
    ("Event.period_end", OMIT_EMPTY),
    ("ClientSize.unlimited", OMIT_FALSE),
    ("LastingSize.unlimited", OMIT_FALSE),
    ("Entry.value", "#[serde(default)]"),
    ("Descriptor.entries", ENTRIES),
    ("Descriptor.cost", COST),
    ("CheckRequest.cost", COST),
    (
        "CheckRequest.max_wait",
        r#"#[serde(default, with = "json::duration")]
        #[schema(value_type = Option<String>, pattern = "^[0-9]{1,9}(\\.[0-9]{1,9})?s$")]"#,
    ),
    ("Limit.descriptor", "#[schema(maximum = 1023)]"),
];
/// The messages that are read strictly, and in which any field may be left out.
const SPARSE_INPUTS: &[&str] = &[
    "EndingSize",
    "Client",
    "ClientSize",
    "LastingSize",
    "SetClientsRequest",
    "ClientRequest",
    "ListClientsRequest",
    "GrantRequest",
    "LedgerRequest",
    "CreditRequest",
    "EventsRequest",
    "TopRequest",
    "BackupRequest",
    "RestoreRequest",
    "OutlineRequest",
];
const OMITTED_IF_ABSENT: &[&str] = &[
    "EndingSize.size",
    "Client.value",
    "Client.plan",
    "Client.blocked",
    "Client.blocked_until",
    "Client.billing_day",
    "Client.note",
    "Client.billing_day_changed",
    "ClientSize.size",
    "ClientSize.until",
    "ClientSize.afterwards",
    "LastingSize.size",
    "ClientSize.overage",
    "EndingSize.overage",
    "LastingSize.overage",
    "Client.period_start",
    "Event.percent",
    "Event.used",
    "Event.size",
];
const OMIT_ABSENT: &str = "#[serde(skip_serializing_if = \"Option::is_none\")]";
const OMIT_EMPTY: &str = "#[serde(default, skip_serializing_if = \"String::is_empty\")]";
const OMIT_FALSE: &str = "#[serde(default, skip_serializing_if = \"std::ops::Not::not\")]";
const OMIT_NONE: &str = "#[serde(default, skip_serializing_if = \"Vec::is_empty\")]";
const RECORD_ITEMS: &str =
    "#[serde(deserialize_with = \"json::record_items\", skip_serializing_if = \"Vec::is_empty\")]";
const OBJECT: &str =
    "#[serde(default, with = \"json::object\")] #[schema(value_type = Option<Object>)]";
const NAME: &str = "#[serde(deserialize_with = \"json::name\")]";
const WHOLE: &str = "#[serde(deserialize_with = \"json::whole\")]";
const OPTIONAL_WHOLE: &str = "#[serde(deserialize_with = \"json::optional_whole\")]";
const ENTRIES: &str = "#[serde(deserialize_with = \"json::entries\")] #[schema(max_items = 64)]";
const COST: &str = "#[serde(default, deserialize_with = \"json::optional_whole\")] #[schema(maximum = 1000000000000_u64)]";
const DESCRIPTORS: &str =
    "#[serde(deserialize_with = \"json::descriptors\")] #[schema(min_items = 1, max_items = 1024)]";

pub fn generate() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(
        out.join("reflection.bin"),
        protox::compile(SERVED, ["proto"])?.encode_to_vec(),
    )?;

    let mut files = protox::compile(SERVED.iter().chain(&XDS), ["proto"])?;
    fs::create_dir_all(out.join("stock"))?;
    tonic_prost_build::configure()
        .out_dir(out.join("stock"))
        .include_file("wire.rs")
        .compile_fds(files.clone())?;

    retype_as_bytes(&mut files);
    let mut builder = tonic_prost_build::configure()
        .include_file("wire.rs")
        .build_transport(false)
        .bytes(".envoy.service.ratelimit")
        .bytes(".envoy.extensions")
        .btree_map(".headgate.v1")
        .message_attribute(
            ".headgate.v1",
            "#[derive(serde::Serialize, serde::Deserialize, utoipa::ToSchema)]",
        );
    let mut fields: Vec<_> = JSON_FIELDS
        .iter()
        .map(|&(field, attribute)| (field.to_owned(), attribute))
        .collect();
    fields.extend(
        OMITTED_IF_ABSENT
            .iter()
            .map(|&field| (field.to_owned(), OMIT_ABSENT)),
    );

    for request in ["CheckRequest", "UsageRequest", "ResetRequest"] {
        fields.push((format!("{request}.domain"), "#[schema(min_length = 1)]"));
        fields.push((format!("{request}.descriptors"), DESCRIPTORS));
    }
    for (field, attribute) in fields {
        let attribute = attribute.replace("json::", "crate::wire::json::");
        builder = builder.field_attribute(format!(".headgate.v1.{field}"), attribute);
    }
    for input in [
        "CheckRequest",
        "UsageRequest",
        "ResetRequest",
        "Descriptor",
        "LimitOverride",
        "Entry",
        "SettleRequest",
        "RenewRequest",
        "WhyRequest",
        "Grant",
    ] {
        builder = builder.message_attribute(
            format!(".headgate.v1.{input}"),
            "#[serde(deny_unknown_fields)]",
        );
    }
    for input in SPARSE_INPUTS {
        builder = builder.message_attribute(
            format!(".headgate.v1.{input}"),
            "#[serde(default, deny_unknown_fields)]",
        );
    }
    builder.compile_fds(files)?;
    Ok(())
}

/// Envoy forwards whatever bytes a client sent, and prost refuses a `string` that is not UTF-8.
/// Both types are the same on the wire.
fn retype_as_bytes(files: &mut FileDescriptorSet) {
    fn retype(message: &mut DescriptorProto) {
        if matches!(message.name(), "RateLimitRequest" | "Entry") {
            let strings = message
                .field
                .iter_mut()
                .filter(|field| field.r#type() == Type::String);
            strings.for_each(|field| field.set_type(Type::Bytes));
        }
        message.nested_type.iter_mut().for_each(retype);
    }
    let envoy = files
        .file
        .iter_mut()
        .filter(|file| file.package().starts_with("envoy."));
    envoy
        .flat_map(|file| &mut file.message_type)
        .for_each(retype);
}
