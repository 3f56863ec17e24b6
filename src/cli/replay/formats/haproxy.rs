//! HAProxy's HTTP log, as `option httplog` and `option httpslog` write it.

use anyhow::Context;
use jiff::civil::DateTime;
use jiff::tz::Offset;

use super::Record;
use super::text::{rsplit, split, words};
use crate::cli::replay::request::{Request, address};
use crate::cli::simulation;

pub fn recognises(line: &[u8]) -> bool {
    words(line)
        .nth(1)
        .is_some_and(|time| time.starts_with(b"[") && time.ends_with(b"]") && time.contains(&b'/'))
}

/// `CLIENT:PORT [TIME] FRONTEND BACKEND/SERVER TIMERS STATUS … "REQUEST"`. The time has no zone, and is read as UTC.
pub fn parse(line: &[u8]) -> anyhow::Result<Record> {
    let (time, request) = fields(line).context("not in the format of HAProxy's HTTP log")?;
    Record::of_text(
        simulation::instant(Offset::UTC.to_timestamp(time)?.as_microsecond())?,
        request,
    )
}

fn fields(line: &[u8]) -> Option<(DateTime, Request)> {
    let mut start = words(line);
    // An IPv6 address has no brackets here, so its port would pass for a part of it.
    let (client, _port) = rsplit(start.next()?, b":")?;
    let time = DateTime::strptime("[%d/%b/%Y:%H:%M:%S%.f]", start.next()?).ok()?;
    // HAProxy escapes the quotes in what a client sent. It cuts a long request short, closing quote and all.
    let request_line = line.split(|&byte| byte == b'"').nth(1)?;
    let mut request = Request::from_line(request_line);
    if let Some(uri) = request.uri.clone().filter(|uri| !uri.starts_with(b"/"))
        && let Some((_scheme, rest)) = split(&uri, b"://")
    {
        request.set_host(rest.split(|byte| b"/?".contains(byte)).next()?);
    }
    request.hops.extend(address(client));
    Some((time, request))
}
