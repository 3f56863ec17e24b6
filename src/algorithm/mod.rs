//! The ways to count, as pure functions of state, time and hits.
//!
//! Each has a twin in `store/valkey/lua/`, which property tests hold equal to it. Lua has only
//! doubles, so the bounds here keep every stored number below 2^53.

mod calendar;
mod fixed_window;
mod share;
mod sliding_log;
mod sliding_window;
mod slots;
mod stored_limit;
mod token_bucket;
mod wait;

use std::num::NonZeroU32;
use std::sync::Arc;

pub use calendar::{BillingDay, Calendar, Period};
pub use fixed_window::FixedWindow;
pub use share::{MAX_WEIGHT, Membership, Share};
pub use sliding_log::SlidingLog;
pub use sliding_window::SlidingWindow;
pub use slots::{MAX_IN_FLIGHT, RETRY_FOR_A_SLOT, Slots};
pub use stored_limit::StoredLimit;
pub use token_bucket::TokenBucket;
pub use wait::Room;

use crate::time::{Micros, SECOND};

/// Fifty years, which is under 2^51.
pub const MAX_WINDOW: Micros = 50 * 365 * 86_400 * SECOND;
/// The largest cost, and the largest size of a fixed window: a million dollars in millionths.
pub const MAX_AMOUNT: u64 = 1_000_000_000_000;
/// An unlimited size is shown as this.
pub const SHOWN_AS_UNLIMITED: u64 = u32::MAX as u64;
/// A ceiling that no count reaches.
pub const NO_CEILING: u64 = 1 << 52;
/// Counts saturate here, above the largest limit.
pub const MAX_COUNT: u64 = (1 << 40) - 1;
/// A log keeps an entry for each call that it admits.
pub const MAX_LOG_LIMIT: u64 = 100_000;

/// The numbers are part of counters' names, and of the script's input.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Algorithm {
    #[default]
    FixedWindow = 1,
    SlidingWindow = 2,
    SlidingLog = 3,
    TokenBucket = 4,
    InFlight = 6,
    /// A member's recent use of a pool. A rule asks for it with `pool`.
    Share = 7,
}

impl Algorithm {
    /// Those that a rule can name.
    pub const ALL: [Self; 5] = [
        Self::FixedWindow,
        Self::SlidingWindow,
        Self::SlidingLog,
        Self::TokenBucket,
        Self::InFlight,
    ];

    /// Those that count hits over time.
    #[cfg(test)]
    pub const RATES: [Self; 4] = [
        Self::FixedWindow,
        Self::SlidingWindow,
        Self::SlidingLog,
        Self::TokenBucket,
    ];

    pub fn numbered(number: u32) -> Option<Self> {
        Self::ALL
            .into_iter()
            .chain([Self::Share])
            .find(|known| *known as u32 == number)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::FixedWindow => "fixed_window",
            Self::SlidingWindow => "sliding_window",
            Self::SlidingLog => "sliding_log",
            Self::TokenBucket => "token_bucket",
            Self::InFlight => "in_flight",
            Self::Share => "pool",
        }
    }

    /// The largest size that a limit can have, since some algorithms store each call.
    pub fn max_size(self) -> u64 {
        match self {
            Self::SlidingLog => MAX_LOG_LIMIT,
            Self::InFlight => MAX_IN_FLIGHT,
            Self::Share => MAX_WEIGHT,
            Self::FixedWindow => MAX_AMOUNT,
            Self::SlidingWindow | Self::TokenBucket => u32::MAX.into(),
        }
    }
}

/// What a counter is measured against. A call of H hits fits if used + H ≤ capacity.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Limit {
    pub algorithm: Algorithm,
    /// Hits a window.
    pub rate: u64,
    /// A bucket's burst; for the others, the rate.
    pub capacity: u64,
    /// Hits are counted, but always fit.
    pub is_unlimited: bool,
    /// From one second to [`MAX_WINDOW`]. For calls in flight, it is the timeout of a reservation.
    pub window: Micros,
    pub alignment: Alignment,
    /// The hits that a quota allows beyond its size and its credit. [`NO_CEILING`] is any number.
    pub overage: u64,
    /// All the credit that the client has ever had for this quota, spent or not.
    pub credit: u64,
    /// Until this time, a window that opens ends at it. A grant pins its period in this way.
    pub pinned_end: Option<Micros>,
    /// For a member of a pool. The rate, the capacity and the window are then the pool's.
    pub membership: Membership,
    /// Each replica decides this fixed window by itself, and shares its count at this interval.
    pub sync: Option<Micros>,
}

/// Where a fixed window starts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub enum Alignment {
    /// At a multiple of its length since 1970.
    #[default]
    Epoch,
    /// At the first call after the last window has ended.
    FirstCall,
    Calendar(Arc<Calendar>),
}

impl Limit {
    /// A limit of `rate` hits in each `window`, with no burst or alignment of its own.
    pub fn new(algorithm: Algorithm, rate: u64, window: Micros) -> Self {
        Self {
            algorithm,
            rate,
            capacity: rate,
            is_unlimited: false,
            window,
            alignment: Alignment::Epoch,
            overage: 0,
            credit: 0,
            pinned_end: None,
            membership: Membership::default(),
            sync: None,
        }
    }

    /// The most that can be used after a call that fits, apart from credit.
    pub fn ceiling(&self) -> u64 {
        match self.algorithm {
            _ if !self.is_unlimited => (self.capacity + self.overage).min(NO_CEILING),
            Algorithm::InFlight => MAX_IN_FLIGHT,
            _ => NO_CEILING,
        }
    }

    pub fn calendar(&self) -> Option<&Calendar> {
        match &self.alignment {
            Alignment::Calendar(calendar) => Some(calendar),
            Alignment::Epoch | Alignment::FirstCall => None,
        }
    }

    /// Whether its counts are carried over when an edit gives it another counter. A shorter window soon ends anyway.
    pub fn is_carried(&self) -> bool {
        self.algorithm == Algorithm::FixedWindow
            && self.window >= 3600 * SECOND
            && self.alignment != Alignment::FirstCall
    }

    /// Lets every call fit. A sliding log and a pool's member cannot, and get their largest size.
    pub fn make_unlimited(&mut self) {
        if matches!(self.algorithm, Algorithm::SlidingLog | Algorithm::Share) {
            return self.resize(self.algorithm.max_size());
        }
        (self.rate, self.capacity, self.is_unlimited) =
            (SHOWN_AS_UNLIMITED, SHOWN_AS_UNLIMITED, true);
    }

    /// Changes the rate, or the weight of a pool's member. A bucket's burst scales with it.
    pub fn resize(&mut self, rate: u64) {
        let rate = rate.min(self.algorithm.max_size());
        if self.algorithm == Algorithm::Share {
            self.membership.weight = rate as u16;
            return;
        }
        self.capacity = if self.rate == 0 {
            rate
        } else {
            let (scaled, rest) = mul_div(self.capacity, rate, self.rate);
            (scaled + u64::from(rest > 0)).min(self.algorithm.max_size())
        };
        self.rate = rate;
        self.is_unlimited = false;
    }

    /// One of `shares` equal parts of this limit, rounded up. It has no credit, which only the store can spend.
    pub fn divided_by(&self, shares: NonZeroU32) -> Self {
        let share = |hits: u64| hits.div_ceil(shares.get().into());
        Self {
            rate: share(self.rate),
            capacity: share(self.capacity),
            overage: share(self.overage),
            credit: 0,
            ..self.clone()
        }
    }

    /// The time to give [`Meter::undo`] for the rest of a take, of which `kept` hits stand. A bucket's refill
    /// goes to those first.
    pub fn time_of_rest(&self, taken_at: Micros, kept: u64) -> Micros {
        if self.algorithm != Algorithm::TokenBucket {
            return taken_at;
        }
        let (refill_time, _) = mul_div(kept, self.window, self.rate.max(1));
        taken_at + refill_time.min(MAX_WINDOW)
    }

    /// The start of the fixed window that holds `time`.
    pub fn window_start(&self, time: Micros) -> Micros {
        match &self.alignment {
            Alignment::Epoch => time - time % self.window,
            Alignment::FirstCall => time,
            Alignment::Calendar(calendar) => calendar.period_start(time, 0),
        }
    }

    /// The end of the fixed window that holds `time`.
    pub fn window_end(&self, time: Micros) -> Micros {
        if let Some(end) = self.pinned_end.filter(|&end| time < end) {
            return end;
        }
        match &self.alignment {
            Alignment::Epoch => time - time % self.window + self.window,
            Alignment::FirstCall => time + self.window,
            Alignment::Calendar(calendar) => calendar.period_end(time),
        }
    }

    /// The end of a window in which hits were spent, as it stands at `now`. It is later than `end` if the
    /// client's billing day has changed.
    pub fn spent_window_end(&self, end: Micros, now: Micros) -> Micros {
        self.calendar()
            .and_then(|calendar| calendar.run_on(end, now))
            .unwrap_or(end)
    }
}

/// A counter's state. The default is an unspent counter.
///
/// Call [`Meter::advance`] first, then anything else with the same `now`. A clock that steps back
/// may delay an allowance, and never grants one twice.
pub trait Meter {
    /// Lets the time up to `now` pass.
    fn advance(&mut self, limit: &Limit, now: Micros);

    fn used(&self, limit: &Limit, now: Micros) -> u64;

    /// The most that can be used after a call that fits.
    fn ceiling(&self, limit: &Limit) -> u64 {
        limit.ceiling()
    }

    /// The part of [`Meter::used`] that a refund can lower.
    fn refundable(&self, limit: &Limit, now: Micros) -> u64 {
        self.used(limit, now)
    }

    /// Spends `hits`, whether or not they fit.
    fn take(&mut self, limit: &Limit, now: Micros, hits: u64);

    fn refund(&mut self, limit: &Limit, now: Micros, hits: u64);

    /// Reverses a take made at `taken_at`, never leaving more room than if it had not been made.
    fn undo(&mut self, limit: &Limit, now: Micros, hits: u64, taken_at: Micros);

    /// How long until at most `room` is used.
    fn until_used(&self, limit: &Limit, now: Micros, room: u64) -> Micros;

    /// The reset time to report. If `refused_hits` did not fit, it is the time until they would, or
    /// one window if they never can. Otherwise it is the time until nothing is used.
    fn reset(&self, limit: &Limit, now: Micros, refused_hits: Option<u64>) -> Micros {
        let capacity = limit.capacity;
        match refused_hits {
            None => self.until_used(limit, now, 0),
            Some(hits) if hits > capacity => limit.window,
            Some(hits) => self.until_used(limit, now, capacity - hits),
        }
    }
}

/// The state of a counter of any algorithm.
#[derive(Debug)]
pub enum Counter {
    FixedWindow(FixedWindow),
    SlidingWindow(SlidingWindow),
    SlidingLog(Box<SlidingLog>),
    TokenBucket(TokenBucket),
    InFlight(Box<Slots>),
    Share(Share),
}

impl Counter {
    pub fn unspent(algorithm: Algorithm) -> Self {
        match algorithm {
            Algorithm::FixedWindow => Self::FixedWindow(FixedWindow::default()),
            Algorithm::SlidingWindow => Self::SlidingWindow(SlidingWindow::default()),
            Algorithm::SlidingLog => Self::SlidingLog(Box::default()),
            Algorithm::TokenBucket => Self::TokenBucket(TokenBucket::default()),
            Algorithm::InFlight => Self::InFlight(Box::default()),
            Algorithm::Share => Self::Share(Share::default()),
        }
    }

    pub fn meter(&mut self) -> &mut dyn Meter {
        match self {
            Self::FixedWindow(meter) => meter,
            Self::SlidingWindow(meter) => meter,
            Self::SlidingLog(meter) => &mut **meter,
            Self::TokenBucket(meter) => meter,
            Self::InFlight(meter) => &mut **meter,
            Self::Share(meter) => meter,
        }
    }

    /// Makes the counter unspent. Credit that was spent stays spent.
    pub fn clear(&mut self, limit: &Limit, now: Micros) {
        let credit_spent = self.window().credit_spent;
        *self = Self::unspent(limit.algorithm);
        if let Self::FixedWindow(window) = self {
            window.credit_spent = credit_spent;
        }
        self.meter().advance(limit, now);
    }

    /// The state of a fixed window. It is all zeros for any other counter.
    pub fn window(&self) -> FixedWindow {
        match self {
            Self::FixedWindow(window) => *window,
            _ => FixedWindow::default(),
        }
    }

    /// How long until nothing about the counter matters any more.
    pub fn lifetime(&mut self, limit: &Limit, now: Micros) -> Micros {
        match self {
            Self::InFlight(slots) => return slots.lifetime(limit, now),
            Self::FixedWindow(window) if window.credit_spent > 0 => return MAX_WINDOW,
            _ => {}
        }
        if self.meter().used(limit, now) == 0 {
            return 0;
        }
        let margin = limit.calendar().map_or(0, Calendar::longest_run_on);
        self.meter().until_used(limit, now, 0) + margin
    }
}

/// `a × b ÷ divisor`, as quotient and remainder. The quotient saturates.
fn mul_div(a: u64, b: u64, divisor: u64) -> (u64, u64) {
    match a.checked_mul(b) {
        Some(product) => (product / divisor, product % divisor),
        None => {
            let (product, divisor) = (u128::from(a) * u128::from(b), u128::from(divisor));
            (
                u64::try_from(product / divisor).unwrap_or(u64::MAX),
                (product % divisor) as u64,
            )
        }
    }
}

#[cfg(test)]
mod tests;
