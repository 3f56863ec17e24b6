//! A counter as a shard holds it, in 24 bytes beside its key.

use bytes::Bytes;

use super::priority::Priority;
use crate::algorithm::{
    Algorithm, Counter, FixedWindow, Limit, Share, SlidingLog, SlidingWindow, TokenBucket,
};
use crate::store::{Retention, Swap};
use crate::time::{Micros, SECOND};

/// Each variant repeats `expires` and `priority`, so that they share a word with the enum's tag.
#[derive(Debug)]
pub enum PackedCounter {
    /// A time of 53 bits, a count of 40, and a third number of 51: 35 bits in `low` and 16 in `high`.
    /// A sliding log of one entry is kept like this too, since most clients call once.
    Numbers {
        expires: u32,
        priority: Priority,
        high: u16,
        low: [u64; 2],
    },
    /// A counter that does not fit in those. It is `None` while a call has it.
    Boxed {
        expires: u32,
        priority: Priority,
        counter: Option<Box<Counter>>,
    },
    /// What a [`Swap`] wrote.
    Value {
        expires: u32,
        priority: Priority,
        value: Box<[u8]>,
    },
}

const _: () = assert!(size_of::<PackedCounter>() == 24);

impl PackedCounter {
    /// Returns `None` if nothing is spent, since there is then nothing to keep.
    pub fn pack(
        mut counter: Counter,
        limit: &Limit,
        retention: Retention,
        now: Micros,
    ) -> Option<Self> {
        let lifetime = counter.lifetime(limit, now);
        if lifetime == 0 {
            return None;
        }
        let expires = expiry(now + lifetime);
        let retention = if counter.window().credit_spent > 0 {
            Retention::Vital
        } else {
            retention
        };
        let priority = Priority::of(counter.meter().used(limit, now), limit, retention);
        Some(Self::of_counter(counter, expires, priority))
    }

    pub fn of_counter(counter: Counter, expires: u32, priority: Priority) -> Self {
        let (time, count, third) = match counter {
            Counter::FixedWindow(FixedWindow {
                end,
                count,
                credit_spent: 0,
                ..
            }) => (end, count, 0),
            Counter::SlidingWindow(SlidingWindow {
                start,
                current,
                previous,
            }) => (start, current, previous),
            Counter::TokenBucket(TokenBucket {
                at,
                spent,
                progress,
            }) => (at, spent, progress),
            Counter::Share(Share { at, recent_use, .. }) => (at, recent_use, 0),
            Counter::SlidingLog(ref log) if let Some((at, hits)) = log.only_entry() => {
                (at, hits, 0)
            }
            counter => {
                return Self::Boxed {
                    expires,
                    priority,
                    counter: Some(Box::new(counter)),
                };
            }
        };
        let low = [
            (time << 11) | (third & 0x7ff),
            (count << 24) | ((third >> 11) & 0xff_ffff),
        ];
        Self::Numbers {
            expires,
            priority,
            high: (third >> 35) as u16,
            low,
        }
    }

    pub fn of_value(swap: &Swap) -> Self {
        Self::Value {
            expires: expiry(swap.expires),
            priority: Priority::of_value(swap.retention),
            value: swap.new[..].into(),
        }
    }

    /// What a swap wrote, unless that has expired.
    pub fn value(&self, now: Micros) -> Bytes {
        match self {
            Self::Value { value, .. } if !self.priority(now).is_expired() => {
                Bytes::copy_from_slice(value)
            }
            _ => Bytes::new(),
        }
    }

    /// A boxed counter is moved out and not copied, so follow this with [`Self::restore`] or replace the value.
    pub fn unpack(&mut self, algorithm: Algorithm) -> Counter {
        let (high, [first, second]) = match self {
            Self::Numbers { high, low, .. } => (u64::from(*high), *low),
            Self::Boxed { counter, .. } => {
                return counter
                    .take()
                    .map_or_else(|| Counter::unspent(algorithm), |boxed| *boxed);
            }
            Self::Value { .. } => return Counter::unspent(algorithm),
        };
        let time = first >> 11;
        let count = second >> 24;
        let third = (high << 35) | ((second & 0xff_ffff) << 11) | (first & 0x7ff);
        match algorithm {
            Algorithm::FixedWindow => Counter::FixedWindow(FixedWindow::new(time, count)),
            Algorithm::SlidingWindow => Counter::SlidingWindow(SlidingWindow {
                start: time,
                current: count,
                previous: third,
            }),
            Algorithm::TokenBucket => Counter::TokenBucket(TokenBucket {
                at: time,
                spent: count,
                progress: third,
            }),
            Algorithm::SlidingLog => {
                Counter::SlidingLog(Box::new(SlidingLog::of_one_entry(time, count)))
            }
            Algorithm::Share => Counter::Share(Share::new(time, count)),
            Algorithm::InFlight => Counter::unspent(algorithm),
        }
    }

    /// Takes back a counter that the call did not change. One that refused it is evicted later, and lasts
    /// for the wait that the refusal named even if it was stored under a higher rate.
    pub fn restore(&mut self, mut unchanged: Counter, refused_under: Option<&Limit>, now: Micros) {
        if let Some(limit) = refused_under {
            let (expires, priority) = self.expiry_and_priority();
            *priority = priority.refused();
            *expires = expiry(now + unchanged.lifetime(limit, now)).max(*expires);
        }
        if let Self::Boxed { counter, .. } = self {
            *counter = Some(Box::new(unchanged));
        }
    }

    pub fn into_newcomer(mut self) -> Self {
        let (_, priority) = self.expiry_and_priority();
        *priority = priority.of_newcomer();
        self
    }

    /// The bytes that it holds outside its shard.
    pub fn log_bytes(&self) -> usize {
        match self {
            Self::Boxed {
                counter: Some(counter),
                ..
            } => {
                size_of::<Counter>()
                    + match &**counter {
                        Counter::SlidingLog(log) => log.bytes(),
                        Counter::InFlight(slots) => slots.bytes(),
                        _ => 0,
                    }
            }
            Self::Value { value, .. } => value.len(),
            _ => 0,
        }
    }

    pub fn priority(&self, now: Micros) -> Priority {
        let (Self::Numbers {
            expires, priority, ..
        }
        | Self::Boxed {
            expires, priority, ..
        }
        | Self::Value {
            expires, priority, ..
        }) = *self;
        let has_expired = expires != u32::MAX && u64::from(expires) * SECOND <= now;
        if has_expired {
            Priority::EXPIRED
        } else {
            priority
        }
    }

    pub fn expiry_and_priority(&mut self) -> (&mut u32, &mut Priority) {
        let (Self::Numbers {
            expires, priority, ..
        }
        | Self::Boxed {
            expires, priority, ..
        }
        | Self::Value {
            expires, priority, ..
        }) = self;
        (expires, priority)
    }
}

/// The first whole second from `time` on.
fn expiry(time: Micros) -> u32 {
    u32::try_from(time.div_ceil(SECOND)).unwrap_or(u32::MAX)
}
