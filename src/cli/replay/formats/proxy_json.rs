//! The JSON access logs of Envoy Gateway, Istio, Caddy and Traefik, and any other whose fields are named.

use anyhow::{bail, ensure};
use http::HeaderName;
use serde_json::Value;

use super::{NOT_HTTP, Record, json};
use crate::cli::replay::fields::NamedFields;
use crate::cli::replay::request::{FORWARDED_FOR, REQUEST_ID, Request};
use crate::rules::GateSource;

/// Where a proxy writes each part of a request. The first field that a line has is the one that counts.
struct Layout {
    time: &'static [&'static str],
    client: &'static [&'static str],
    method: &'static [&'static str],
    path: &'static [&'static str],
    host: &'static [&'static str],
    header: for<'a> fn(&'a Value, &HeaderName) -> Option<&'a Value>,
}

/// Envoy Gateway's names, then Istio's.
const ENVOY: Layout = Layout {
    time: &["start_time"],
    client: &["downstream_remote_address"],
    method: &["method"],
    path: &["x-envoy-origin-path", "path"],
    host: &[":authority", "authority"],
    header: header_as_field,
};

/// Caddy added `client_ip` in 2.7, and older versions have one of the other two.
const CADDY: Layout = Layout {
    time: &["ts"],
    client: &[
        "request.client_ip",
        "request.remote_ip",
        "request.remote_addr",
    ],
    method: &["request.method"],
    path: &["request.uri"],
    host: &["request.host"],
    header: |line, name| ignoring_case(&line["request"]["headers"], name.as_str()),
};

/// `ClientHost` is the whole of `X-Forwarded-For`, if Traefik trusted the peer that sent it.
const TRAEFIK: Layout = Layout {
    time: &["StartUTC", "StartLocal", "time"],
    client: &["ClientHost", "ClientAddr"],
    method: &["RequestMethod"],
    path: &["RequestPath"],
    host: &["RequestHost", "RequestAddr"],
    header: |line, name| ignoring_case(line, &format!("request_{name}")),
};

const UNKNOWN: Layout = Layout {
    time: &["time"],
    client: &[],
    method: &[],
    path: &[],
    host: &[],
    header: header_as_field,
};

pub fn parse(line: &Value, fields: &NamedFields, headers: &[HeaderName]) -> anyhow::Result<Record> {
    let layout = recognise(line, fields)?;
    let usual_time = layout.time.iter().find(|name| line.get(name).is_some());
    let time_field = fields
        .time
        .as_deref()
        .unwrap_or(usual_time.unwrap_or(&layout.time[0]));
    let time = json::time(line, time_field)?;

    let read = |source: GateSource, usual: &[&str]| match fields.of_source(&source) {
        Some(name) => json::text(line, name),
        None => usual.iter().find_map(|name| json::text(line, name)),
    };
    let header = |name: &HeaderName| match fields.of_source(&GateSource::Header(name.clone())) {
        Some(field) => json::find(line, field),
        None => (layout.header)(line, name),
    };
    let mut request = Request {
        method: read(GateSource::Method, layout.method).map(String::into_bytes),
        uri: read(GateSource::Path, layout.path).map(String::into_bytes),
        host: read(GateSource::Host, layout.host).map(String::into_bytes),
        ..Request::default()
    };
    for name in headers {
        if let Some(value) = header(name).and_then(json::as_text) {
            request.set_header(name.clone(), value.as_bytes());
        }
    }
    let nearest = match fields.of_source(&GateSource::ClientIp) {
        Some(name) => json::find(line, name).and_then(json::as_list),
        None => layout.client.iter().find_map(|name| json::text(line, name)),
    };
    let forwarded = header(&FORWARDED_FOR).and_then(json::as_list);
    for addresses in [nearest, forwarded].into_iter().flatten() {
        request.add_hops(addresses.as_bytes());
    }

    let mut record = Record::of_request(time, request);
    if let Some(name) = &fields.cost {
        record.cost = json::named_cost(line, name)?;
    }
    Ok(record)
}

/// Whether the line is from one of the proxies whose fields are known.
pub fn is_known(line: &Value) -> bool {
    recognise(line, &NamedFields::default()).is_ok()
}

fn recognise(line: &Value, fields: &NamedFields) -> anyhow::Result<&'static Layout> {
    let has_any = |names: &[&str]| names.iter().any(|name| line.get(name).is_some());
    if has_any(ENVOY.time) || has_any(ENVOY.client) {
        // A format of the operator's own may leave the method out, but only TCP leaves it empty.
        let is_tcp = has_any(ENVOY.method) && json::text(line, "method").is_none();
        ensure!(!is_tcp, NOT_HTTP);
        Ok(&ENVOY)
    } else if has_any(CADDY.time) && line["request"].is_object() {
        // Caddy's error and debug messages repeat the request, which would then count twice.
        let logger = line["logger"].as_str().unwrap_or_default();
        ensure!(
            !logger.starts_with("http.") || logger.starts_with("http.log.access"),
            "a message of Caddy's that is not from its access log"
        );
        Ok(&CADDY)
    } else if has_any(TRAEFIK.client) || has_any(TRAEFIK.path) {
        Ok(&TRAEFIK)
    } else if fields.is_empty() {
        bail!(
            "missing field `descriptors`, and not an access log of Envoy Gateway, Istio, Caddy or Traefik: \
             name its fields with --field"
        )
    } else {
        Ok(&UNKNOWN)
    }
}

/// Envoy Gateway names a field as the header is named, and Istio writes `_` for `-`.
fn header_as_field<'a>(line: &'a Value, name: &HeaderName) -> Option<&'a Value> {
    if name == REQUEST_ID
        && let Some(id) = line.get("request_id")
    {
        return Some(id);
    }
    let name = name.as_str();
    ignoring_case(line, name).or_else(|| ignoring_case(line, &name.replace('-', "_")))
}

fn ignoring_case<'a>(object: &'a Value, name: &str) -> Option<&'a Value> {
    let mut fields = object.as_object()?.iter();
    let (_, value) = fields.find(|(key, _)| key.eq_ignore_ascii_case(name))?;
    Some(value)
}
