//! The reply of `lua/general.lua`, which can apply any call. That file has the layout.

use std::sync::LazyLock;

use bytes::{Buf, Bytes};

use super::job::{Job, Keys};
use super::script::{Decoded, Script, Unusable};
use crate::algorithm::{Algorithm, RETRY_FOR_A_SLOT, Standing};
use crate::store::{Action, AnsweredBy, Check, Reading, Readings};
use crate::time::Micros;

pub static SCRIPT: LazyLock<Script> = LazyLock::new(|| {
    Script::new(concat!(
        include_str!("lua/common.lua"),
        include_str!("lua/checks.lua"),
        include_str!("lua/window.lua"),
        include_str!("lua/meter.lua"),
        include_str!("lua/fixed_window.lua"),
        include_str!("lua/sliding_window.lua"),
        include_str!("lua/token_bucket.lua"),
        include_str!("lua/sliding_log.lua"),
        include_str!("lua/settled_ids.lua"),
        include_str!("lua/reservation_head.lua"),
        include_str!("lua/reservation_hash.lua"),
        include_str!("lua/lone_reservation.lua"),
        include_str!("lua/in_flight.lua"),
        include_str!("lua/ledger.lua"),
        include_str!("lua/general.lua"),
    ))
});

const READING_BYTES: usize = 33;
const OVER: u8 = 1;
const OVER_AT_START: u8 = 2;
const CHARGED: u8 = 4;
const SKIPPED: u8 = 8;
const STANDING: u8 = 32;

/// The result of each job, or `None` if the reply is not this script's.
pub fn decode(jobs: &[Job], keys: &Keys, mut reply: Bytes) -> Option<Vec<Decoded>> {
    if reply.len() != size_of::<f64>() + keys.of_checks.len() * READING_BYTES {
        return None;
    }
    let at = reply.get_f64_le() as Micros;
    let mut results = Vec::with_capacity(jobs.len());
    for (job, positions) in keys.by_job(jobs) {
        let mut readings = Readings::with_capacity(positions.len());
        let mut unusable = None;
        for (check, &position) in job.checks.iter().zip(positions) {
            let flags = reply.get_u8();
            if let Some(reason) = Unusable::from_number((flags % STANDING / SKIPPED).into()) {
                unusable = Some((position, reason));
            }
            let mut reading = Reading {
                over: flags & OVER != 0,
                over_at_start: flags & OVER_AT_START != 0,
                charged: flags & CHARGED != 0,
                before: reply.get_f64_le() as u64,
                after: reply.get_f64_le() as u64,
                reset: reply.get_f64_le() as Micros,
                wait: reply.get_f64_le() as Micros,
                capacity: check.limit.capacity,
                at,
                answered_by: AnsweredBy::Store,
                ..Reading::default()
            };
            if check.limit.algorithm == Algorithm::InFlight {
                decode_reservation(check, flags / STANDING, &mut reading);
            }
            readings.push(reading);
        }
        results.push(unusable.map_or(Ok(readings), Err));
    }
    Some(results)
}

/// Calls in flight have fixed waits, so the script sends other things in the place of the two times.
fn decode_reservation(check: &Check, standing: u8, reading: &mut Reading) {
    let standings = [
        Standing::Unknown,
        Standing::Ended,
        Standing::Open,
        Standing::Forfeited,
    ];
    reading.standing = standings[usize::from(standing) % standings.len()];
    reading.timed_out = reading.reset as u32;
    if matches!(check.action, Action::Settle | Action::Renew) {
        reading.at = std::mem::take(&mut reading.wait);
    }
    reading.reset = if reading.over { RETRY_FOR_A_SLOT } else { 0 };
}
