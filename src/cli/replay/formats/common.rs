//! The common and combined formats of Apache and nginx, with a virtual host or forwarded addresses first.

use std::net::IpAddr;

use anyhow::Context;
use http::header::{REFERER, USER_AGENT};
use jiff::Timestamp;

use super::Record;
use super::text::{quoted, rsplit, split, words};
use crate::cli::replay::request::{FORWARDED_FOR, Request, address};
use crate::cli::simulation;
use crate::time::Micros;

/// `[HOST] ADDRESSES IDENTITY USER [TIME] "REQUEST" STATUS BYTES`, and perhaps `"REFERER" "USER_AGENT"`
/// and `"FORWARDED_FOR"`.
pub fn parse(line: &[u8]) -> anyhow::Result<Record> {
    let (time, request) = fields(line)
        .context("not JSON, nor in the format of Envoy, nginx, Apache, HAProxy or AWS ALB")?;
    Record::of_text(parse_time(time)?, request)
}

pub fn parse_time(text: &[u8]) -> anyhow::Result<Micros> {
    let time = Timestamp::strptime("%d/%b/%Y:%H:%M:%S %z", text)
        .ok()
        .context("expected a time such as 01/Mar/2025:12:00:00 +0000")?;
    simulation::instant(time.as_microsecond())
}

fn fields(line: &[u8]) -> Option<(&[u8], Request)> {
    let (before, _) = split(line, b"] \"")?;
    let (start, time) = rsplit(before, b"[")?;
    let (request_line, rest) = quoted(&line[before.len()..])?;
    let is_number = |word: &&[u8]| *word == b"-" || word.iter().all(u8::is_ascii_digit);
    if words(rest).take(2).filter(is_number).count() < 2 {
        return None;
    }
    let mut request = Request::from_line(&request_line);
    read_start(start, &mut request);
    if rest.contains(&b'"') {
        let (referer, rest) = quoted(rest)?;
        let (agent, rest) = quoted(rest)?;
        request.set_header(REFERER, &referer);
        request.set_header(USER_AGENT, &agent);
        // Traefik adds quoted fields of its own, but a number comes first.
        if rest.starts_with(b" \"") {
            let (forwarded, _) = quoted(rest)?;
            request.set_header(FORWARDED_FOR, &forwarded);
            request.add_hops(&forwarded);
        }
    }
    Some((time, request))
}

/// Reads the host and the addresses. However many addresses there are, the nearest comes last.
fn read_start(start: &[u8], request: &mut Request) {
    let start: Vec<_> = start.iter().copied().filter(|&byte| byte != b'"').collect();
    let mut words: Vec<_> = words(&start).collect();
    if let [first, second, ..] = words[..]
        && is_host(first)
        && is_in_list(second)
    {
        request.set_host(first);
        words.remove(0);
    }
    let length = words.iter().take_while(|word| is_in_list(word)).count();
    request.add_hops(&words[..length].join(&b' '));
}

/// An address with a port is a virtual host, since clients are logged without theirs.
fn is_host(word: &[u8]) -> bool {
    !word.contains(&b',') && String::from_utf8_lossy(word).parse::<IpAddr>().is_err()
}

/// A forwarded list may hold words such as `unknown`, which only their comma gives away.
fn is_in_list(word: &[u8]) -> bool {
    word.contains(&b',') || address(word).is_some()
}
