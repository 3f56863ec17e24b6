//! The counting script, and its arguments. `lua/batch.lua` and `lua/count.lua` have their layout.

use std::sync::OnceLock;

use ahash::AHashMap;
use bytes::{BufMut, Bytes, BytesMut};

use super::job::{Job, Keys};
use super::script::Script;
use crate::algorithm::{Algorithm, Alignment, Limit};
use crate::store::{Action, Charge, Check, Role, Swap};
use crate::time::Micros;

/// The meters, in the order of their numbers from 1. Those are the numbers of the algorithms.
const METERS: [&str; 7] = [
    include_str!("lua/fixed_window.lua"),
    include_str!("lua/sliding_window.lua"),
    include_str!("lua/sliding_log.lua"),
    include_str!("lua/token_bucket.lua"),
    include_str!("lua/reference_window.lua"),
    include_str!("lua/slots.lua"),
    include_str!("lua/share.lua"),
];
/// The number of the meter for a fixed window that is stored as the reference stores it.
const REFERENCE_WINDOW: u8 = 5;
const CHECK_BYTES: usize = 17;
const SWAP: u8 = 12;

/// What the script is told of its store.
#[derive(Clone, Copy)]
pub struct Header {
    /// Replaces the store's own time.
    pub time: Option<Micros>,
    /// How long to keep a key after it has stopped mattering.
    pub expiry_margin: Micros,
    pub has_pxat: bool,
}

/// Returns the script for these jobs, and the two arguments that follow their keys.
pub fn encode(jobs: &[Job], keys: &Keys, header: Header) -> (&'static Script, [Bytes; 2]) {
    let mut input = BytesMut::with_capacity(keys.of_checks.len() * CHECK_BYTES);
    let mut limits = Limits::default();
    for (job, swap_position, positions) in keys.by_job(jobs) {
        if let Some((swap, position)) = job.swap.as_ref().zip(swap_position) {
            encode_swap(swap, position, positions.len(), &mut input);
        }
        for (index, (check, &position)) in job.checks.iter().zip(positions).enumerate() {
            input.put_u16_le(lua_index(position));
            input.put_u16_le(limits.number_of(check, job.timing.now));
            input.put_u16_le((positions.len() - 1 - index) as u16);
            encode_check(check, &mut input);
        }
    }
    let mut head = BytesMut::with_capacity(32 + limits.encoded.len());
    head.put_f64_le(header.time.unwrap_or(0) as f64);
    head.put_f64_le((header.expiry_margin / 1000) as f64);
    head.put_u8(header.has_pxat.into());
    head.put_u16_le(keys.names.len() as u16);
    head.put_u16_le(limits.numbers.len() as u16);
    head.put_slice(&limits.encoded);
    (script_with(limits.meters), [head.freeze(), input.freeze()])
}

/// The script with the meters whose bits are set. Valkey defines every function of a script each time that it
/// runs it, so a batch pays only for the algorithms that it uses.
fn script_with(meters: usize) -> &'static Script {
    static SCRIPTS: [OnceLock<Script>; 1 << METERS.len()] = [const { OnceLock::new() }; _];
    SCRIPTS[meters].get_or_init(|| {
        let mut source = include_str!("lua/batch.lua").to_owned();
        for (bit, meter) in METERS.iter().enumerate() {
            if meters & (1 << bit) != 0 {
                source += meter;
            }
        }
        Script::new(source + include_str!("lua/count.lua"))
    })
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
    /// A bit for each meter that they use.
    meters: usize,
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
            let meter = reference_end.map_or(check.limit.algorithm as u8, |_| REFERENCE_WINDOW);
            self.meters |= 1 << (meter - 1);
            self.encoded.put_u8(meter);
            encode_limit(&check.limit, reference_end, now, &mut self.encoded);
            next
        });
        self.last = Some((listed, number));
        number
    }
}

fn encode_limit(limit: &Limit, reference_end: Option<Micros>, now: Micros, header: &mut BytesMut) {
    let (alignment, change, times) = match (reference_end, &limit.alignment) {
        (Some(end), _) => (0, 0, [end - now, 0, 0, 0, 0]),
        _ if limit.algorithm == Algorithm::Share => (
            0,
            0,
            [
                limit.membership.weight.into(),
                limit.depth(),
                limit.refill_time(),
                0,
                0,
            ],
        ),
        (None, Alignment::Epoch) => (0, 0, [0; 5]),
        (None, Alignment::FirstCall) => (1, 0, [0; 5]),
        // Lua has no time zones, so it gets the boundaries of the periods around the replica's time.
        (None, Alignment::Calendar(calendar)) => {
            let [first, second, third] = [0, 1, 2].map(|ahead| calendar.period_start(now, ahead));
            let (change, changed) = match calendar.billing {
                Some(billing) if let Some(anchor) = billing.anchor => (3, anchor),
                Some(billing) if let Some(changed) = billing.changed => {
                    (1 + u8::from(billing.is_undone), changed)
                }
                _ => (0, 0),
            };
            (
                2,
                change,
                [first, second, third, changed, calendar.longest_run_on()],
            )
        }
    };
    header.put_slice(&[alignment, change]);
    let sizes = [
        limit.rate,
        limit.capacity,
        limit.ceiling(),
        limit.window,
        limit.credit,
        limit.pinned_end.unwrap_or(0),
    ];
    for number in sizes.into_iter().chain(times) {
        header.put_f64_le(number as f64);
    }
}

fn encode_check(check: &Check, input: &mut BytesMut) {
    let (action, more): (u8, &[u64]) = match &check.action {
        Action::Take(Charge::Always | Charge::UnlessCached) => (1, &[]),
        Action::Take(Charge::StopIncrement) => (2, &[]),
        Action::Take(Charge::IfAllowed) => (3, &[]),
        Action::Take(Charge::WithTheCall) => (4, &[]),
        Action::Take(Charge::Never) => (5, &[]),
        Action::Refund => (6, &[]),
        Action::Undo { taken_at } => (7, &[*taken_at]),
        Action::Clear => (8, &[]),
        Action::Raise {
            from_credit,
            credit_spent,
        } => (9, &[*from_credit, *credit_spent]),
        Action::ReturnCredit => (10, &[]),
        Action::SpendCredit => (13, &[]),
        Action::Add { taken_at } => (11, &[*taken_at]),
    };
    input.put_u8(action);
    input.put_u16_le(match check.role {
        Role::Enforced => 0,
        Role::Advisory => 1,
        Role::Quota(group) => 2 + group,
    });
    input.put_f64_le(check.hits as f64);
    for &number in more {
        input.put_f64_le(number as f64);
    }
}

fn encode_swap(swap: &Swap, position: usize, checks: usize, input: &mut BytesMut) {
    for number in [lua_index(position), 0, checks as u16] {
        input.put_u16_le(number);
    }
    input.put_u8(SWAP);
    input.put_u16_le(0);
    input.put_f64_le(swap.expires as f64);
    input.put_u32_le(swap.expected.len() as u32);
    input.put_u32_le(swap.new.len() as u32);
    input.put_slice(&swap.expected);
    input.put_slice(&swap.new);
}
