//! Takes off what Docker, Kubernetes, syslog and log shippers put round a line.

use std::sync::LazyLock;

use regex::bytes::Regex;
use serde_json::Value;

/// The fields in which Docker, journald and the common shippers keep the line.
const LINE_FIELDS: [&str; 5] = ["log", "message", "MESSAGE", "textPayload", "body"];

static PREFIXES: LazyLock<Regex> = LazyLock::new(|| {
    let prefixes = [
        // `kubectl logs --prefix`.
        r"\[pod/[^\] ]+\] ",
        // `docker compose logs`, with or without colours.
        r"(?:\x1b\[[0-9;]*m)?[\w.-]+ +\|(?:\x1b\[0m | \x1b\[0m| )",
        // Syslog by RFC 5424.
        r"<\d+>1 (?:[^ ]+ ){5}(?:-|(?:\[[^\]]*\])+) ",
        // The time and the host of older syslogs.
        r"(?:<\d+>)?[A-Z][a-z]{2} +\d+ \d\d:\d\d:\d\d (?:[\w.-]+ )?[\w./-]+(?:\[\d+\])?: ",
        // `--timestamps`. Then may come a node's own marks, or the host and the tag of rsyslog.
        r"\d{4}-\d\d-\d\d[^ ]* (?:std(?:out|err) F |[\w.-]+ [\w./-]+(?:\[\d+\])?: )?",
        r"haproxy\[\d+\]: ",
        // Ambassador.
        "ACCESS ",
    ];
    Regex::new(&format!("(?-u)^(?:{})+", prefixes.join("|"))).expect("the pattern is valid")
});

pub fn without_prefixes(line: &[u8]) -> &[u8] {
    &line[PREFIXES.find(line).map_or(0, |prefixes| prefixes.end())..]
}

pub fn inner_line(wrapper: &Value) -> Option<&[u8]> {
    let line = LINE_FIELDS.iter().find_map(|name| wrapper[name].as_str())?;
    Some(line.trim().as_bytes())
}
