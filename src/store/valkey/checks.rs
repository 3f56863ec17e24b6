//! Writes a batch's checks for `lua/takes.lua` and `lua/general.lua`. `lua/checks.lua` has the layout.

use std::collections::BTreeMap;

use ahash::AHashMap;
use bytes::{BufMut, Bytes, BytesMut};

use super::job::{Job, Keys};
use crate::algorithm::{Alignment, Limit, ReservationId};
use crate::store::ledger::retention;
use crate::store::{Action, Charge, Check, LedgerEntry, Role};
use crate::time::Micros;

/// The scripts' number for a fixed window that is stored as the reference stores it.
const REFERENCE_WINDOW: u8 = 5;
/// Room for a check with its reservation, or with the ledger of a client that has a short name.
const USUAL_CHECK_BYTES: usize = 64;
/// These are added to the action of a check that is followed by its reservation or its ledger.
const HAS_RESERVATION: u8 = 16;
const HAS_LEDGER: u8 = 32;

/// Adds the jobs' limits and reservation IDs to `header`, and returns the script's input.
pub fn encode(jobs: &[Job], keys: &Keys, header: &mut BytesMut) -> Bytes {
    let mut input = BytesMut::with_capacity(keys.of_checks.len() * USUAL_CHECK_BYTES);
    let mut limits = Limits::default();
    let mut ids = Ids::default();
    let mut ledger_positions = keys.of_ledgers.iter();
    for (job, positions) in keys.by_job(jobs) {
        for (index, (check, &position)) in job.checks.iter().zip(positions).enumerate() {
            input.put_u16_le(lua_index(position));
            input.put_u16_le(limits.number_of(check, job.timing.now));
            input.put_u16_le((job.checks.len() - 1 - index) as u16);
            encode_check(check, &mut input);
            if let Some(given) = &check.reservation {
                input.put_u16_le(ids.number_of(position, given.id, keys));
                input.put_f64_le(given.estimate as f64);
                input.put_u8(given.presenter as u8);
            } else if let Some(entry) = &check.ledger
                && let Some(&position) = ledger_positions.next()
            {
                encode_ledger(entry, position, &check.limit, &mut input);
            }
        }
    }
    header.put_u16_le(limits.numbers.len() as u16);
    header.put_slice(&limits.encoded);
    for (position, encoded) in ids.encoded {
        header.put_u16_le(lua_index(position));
        header.put_u16_le((encoded.len() / size_of::<ReservationId>()) as u16);
        header.put_slice(&encoded);
    }
    input.freeze()
}

/// Lua counts from 1.
fn lua_index(position: usize) -> u16 {
    position as u16 + 1
}

/// The reference's keys name their window, so each window of such a limit is listed apart, by its end.
type ListedLimit<'a> = (&'a Limit, Option<Micros>);

/// The distinct limits of a batch.
#[derive(Default)]
struct Limits<'a> {
    numbers: AHashMap<ListedLimit<'a>, u16>,
    encoded: BytesMut,
    /// Most checks have the limit of the one before, which is quicker to compare than to look up.
    last: Option<(ListedLimit<'a>, u16)>,
}

impl<'a> Limits<'a> {
    fn number_of(&mut self, check: &'a Check, now: Micros) -> u16 {
        let reference_end = check
            .envoy_key
            .as_ref()
            .map(|_| check.limit.window_end(now));
        let listed = (&check.limit, reference_end);
        if let Some((last, number)) = self.last
            && last == listed
        {
            return number;
        }
        let next = lua_index(self.numbers.len());
        let number = *self.numbers.entry(listed).or_insert_with(|| {
            encode_limit(&check.limit, reference_end, now, &mut self.encoded);
            next
        });
        self.last = Some((listed, number));
        number
    }
}

/// The distinct reservation IDs of a batch. They are listed by key, so that one command reads all of a key's.
#[derive(Default)]
struct Ids {
    numbers: AHashMap<(usize, ReservationId), u16>,
    encoded: BTreeMap<usize, Vec<u8>>,
}

impl Ids {
    fn number_of(&mut self, position: usize, id: ReservationId, keys: &Keys) -> u16 {
        if self.numbers.is_empty() {
            self.numbers.reserve(keys.of_checks.len());
        }
        *self.numbers.entry((position, id)).or_insert_with(|| {
            let encoded = self.encoded.entry(position).or_default();
            let next = lua_index(encoded.len() / size_of::<ReservationId>());
            encoded.extend_from_slice(&id.0);
            next
        })
    }
}

fn encode_ledger(entry: &LedgerEntry, position: usize, limit: &Limit, input: &mut BytesMut) {
    input.put_u16_le(lua_index(position));
    input.put_u16_le(entry.name.len() as u16);
    input.put_u8(entry.keep);
    input.put_f64_le(retention(entry.keep, limit) as f64);
    input.put_slice(&entry.name);
}

fn encode_limit(limit: &Limit, reference_end: Option<Micros>, now: Micros, header: &mut BytesMut) {
    let (alignment, times) = match (reference_end, &limit.alignment) {
        (Some(end), _) => (0, [end - now, 0, 0, 0, 0]),
        (None, Alignment::Epoch) => (0, [0; 5]),
        (None, Alignment::FirstCall) => (1, [0; 5]),
        // Lua has no time zones, so it gets the boundaries of the periods around the replica's time.
        (None, Alignment::Calendar(calendar)) => {
            let [first, second, third] = [0, 1, 2].map(|ahead| calendar.period_start(now, ahead));
            let changed = calendar.billing.and_then(|billing| billing.changed);
            (
                2,
                [
                    first,
                    second,
                    third,
                    changed.unwrap_or(0),
                    calendar.longest_run_on(),
                ],
            )
        }
    };
    header.put_u8(reference_end.map_or(limit.algorithm as u8, |_| REFERENCE_WINDOW));
    header.put_u8(alignment);
    let sizes = [
        limit.rate.into(),
        limit.capacity.into(),
        limit.ceiling(),
        limit.window,
    ];
    for number in sizes.into_iter().chain(times) {
        header.put_f64_le(number as f64);
    }
}

fn encode_check(check: &Check, input: &mut BytesMut) {
    let mut action = match check.action {
        Action::Take(Charge::Always | Charge::UnlessCached) => 1,
        Action::Take(Charge::StopIncrement) => 2,
        Action::Take(Charge::IfAllowed) => 3,
        Action::Take(Charge::WithTheCall) => 4,
        Action::Take(Charge::Never) => 5,
        Action::Refund => 6,
        Action::Undo { .. } => 7,
        Action::Clear => 8,
        Action::Refuse => 9,
        Action::Settle => 10,
        Action::Renew => 11,
    };
    if check.reservation.is_some() {
        action += HAS_RESERVATION;
    } else if check.ledger.is_some() {
        action += HAS_LEDGER;
    }
    input.put_u8(action);
    input.put_u16_le(match check.role {
        Role::Enforced => 0,
        Role::Advisory => 1,
        Role::Quota(group) => 2 + group,
    });
    input.put_f64_le(check.hits as f64);
    if let Action::Undo { taken_at } = check.action {
        input.put_f64_le(taken_at as f64);
    }
}
