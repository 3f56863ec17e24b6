//! Days, weeks, months and years as a time zone has them.

use std::hash::{Hash, Hasher};

use std::sync::LazyLock;

use ahash::AHashMap;
use jiff::civil::Date;
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};

use crate::time::{Micros, SECOND};

/// A period never runs on for longer than this.
const LONGEST_RUN_ON: Micros = 32 * 86_400 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Period {
    Day,
    /// From Monday.
    Week,
    Month,
    Year,
}

impl Period {
    pub const ALL: [Self; 4] = [Self::Day, Self::Week, Self::Month, Self::Year];
    pub fn name(self) -> &'static str {
        match self {
            Self::Day => "day",
            Self::Week => "week",
            Self::Month => "month",
            Self::Year => "year",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Calendar {
    pub zone: TimeZone,
    pub period: Period,
    /// It is set for months and years wherever clients can have a billing day.
    pub billing: Option<BillingDay>,
}

/// The day on which a client's months start. A shorter month starts on its last day.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BillingDay {
    /// From 1 to 31.
    pub day: i8,
    /// When the client got this day, if that can still matter.
    pub changed: Option<Micros>,
    /// That change took back the one before it, so a period that had run on gets its old end again.
    pub is_undone: bool,
    /// From this instant on, periods are counted from it, as a subscription's are. It cuts the period before it short.
    pub anchor: Option<Micros>,
}

impl BillingDay {
    pub const FIRST: Self = Self {
        day: 1,
        changed: None,
        is_undone: false,
        anchor: None,
    };

    /// After this long, no period that was open at a change of day is still running.
    pub const CHANGE_MATTERS_FOR: Micros = 3 * LONGEST_RUN_ON;
}

impl Calendar {
    pub fn new(zone: TimeZone, period: Period) -> Self {
        Self {
            zone,
            period,
            billing: None,
        }
    }

    /// The end of a period that was to end at `end`, if the client's billing has changed that. A period that was
    /// open when the billing day changed runs on to the first such day from its `end`.
    pub fn run_on(&self, end: Micros, now: Micros) -> Option<Micros> {
        let billing = self.billing?;
        if let Some(anchor) = billing.anchor {
            // From the anchor on, a period with any other end than the current one's began before it.
            let is_current = now >= anchor
                && [1, 2]
                    .map(|ahead| self.period_start(now, ahead))
                    .contains(&end);
            return (!is_current).then_some(end.min(anchor));
        }
        let changed = billing.changed?;
        if billing.is_undone && end > self.period_end(now) && end < self.period_start(now, 2) {
            return Some(self.period_end(now));
        }
        let is_running = end > now || (end > changed && end > self.period_start(now, 0));
        // Without this bound, a day that keeps changing would make a period last for ever.
        let is_within_reach = end <= self.period_start(now, 2);
        (is_running && is_within_reach).then(|| self.period_end(now.max(end - 1)))
    }

    /// How long a count must be kept after its period, in case that turns out to run on.
    pub fn longest_run_on(&self) -> Micros {
        if self.billing.is_some() {
            LONGEST_RUN_ON
        } else {
            0
        }
    }

    pub fn zone_name(&self) -> &str {
        self.zone.iana_name().unwrap_or("UTC")
    }

    /// The one name that stands for all of its zone's names.
    pub fn primary_zone_name(&self) -> &str {
        self.zone.primary_iana_name().unwrap_or("UTC")
    }

    /// Its zone under each of its other names.
    pub fn aliases(&self) -> impl Iterator<Item = &'static TimeZone> {
        static ZONES: LazyLock<Vec<TimeZone>> = LazyLock::new(|| {
            jiff::tz::db()
                .available()
                .filter_map(|name| TimeZone::get(name.as_str()).ok())
                .collect()
        });
        static BY_PRIMARY_NAME: LazyLock<AHashMap<&str, Vec<&TimeZone>>> = LazyLock::new(|| {
            let mut zones = AHashMap::<_, Vec<_>>::new();
            for zone in ZONES.iter() {
                zones
                    .entry(zone.primary_iana_name().unwrap_or_default())
                    .or_default()
                    .push(zone);
            }
            zones
        });
        let all = BY_PRIMARY_NAME
            .get(self.primary_zone_name())
            .into_iter()
            .flatten()
            .copied();
        all.filter(|zone| zone.iana_name() != Some(self.zone_name()))
    }

    /// Whether a calendar's periods are those of a window without one.
    pub fn is_plain_day(primary_zone_name: &str, window: Micros) -> bool {
        matches!(primary_zone_name, "UTC" | "Etc/UTC") && window == 86_400 * SECOND
    }

    /// The end of the period that holds `time`.
    pub fn period_end(&self, time: Micros) -> Micros {
        // Where clocks go back across midnight, a time can show yesterday's date after today began.
        let end = self.period_start(time, 1);
        if end > time {
            end
        } else {
            self.period_start(time, 2)
        }
    }

    /// The start of the period `ahead` periods after the one that holds `time`.
    pub fn period_start(&self, time: Micros, ahead: i32) -> Micros {
        match self.billing.and_then(|billing| billing.anchor) {
            Some(anchor) if time >= anchor => self.start_from_anchor(anchor, time, ahead),
            Some(anchor) => {
                let usual = |ahead| self.usual_start(time, ahead);
                match (1..=ahead).find(|&ahead| usual(ahead) >= anchor) {
                    Some(cut) => self.start_from_anchor(anchor, anchor, ahead - cut),
                    None => usual(ahead),
                }
            }
            None => self.usual_start(time, ahead),
        }
    }

    fn start_from_anchor(&self, anchor: Micros, time: Micros, ahead: i32) -> Micros {
        let local = |time: Micros| {
            Timestamp::from_microsecond(time as i64)
                .unwrap_or(Timestamp::MAX)
                .to_zoned_datetime(self.zone.clone())
        };
        let (first, now) = (local(anchor), local(time));
        let months = if self.period == Period::Year { 12 } else { 1 };
        let start = |periods: i32| {
            first
                .saturating_add((periods * months).months())
                .timestamp()
                .as_microsecond() as u64
        };
        let elapsed = (i32::from(now.year() - first.year()) * 12
            + i32::from(now.month() - first.month()))
            / months;
        let current = if start(elapsed) > time {
            elapsed - 1
        } else {
            elapsed
        };
        start(current + ahead)
    }

    fn usual_start(&self, time: Micros, ahead: i32) -> Micros {
        let today = Timestamp::from_microsecond(time as i64)
            .map_or(Date::MAX, |at| self.zone.to_datetime(at).date());
        let first_day = match self.period {
            Period::Day => today.saturating_add(ahead.days()),
            Period::Week => today.saturating_add(
                (7 * ahead - i32::from(today.weekday().to_monday_zero_offset())).days(),
            ),
            Period::Month => self.first_day_of_month(today, ahead),
            Period::Year => {
                let day = self.billing.map_or(1, |billing| billing.day);
                let first = today.first_of_year().saturating_add((day - 1).days());
                first.saturating_add((ahead - i32::from(today < first)).years())
            }
        };
        let start = self
            .zone
            .to_timestamp(first_day.into())
            .unwrap_or(Timestamp::MAX);
        start.as_microsecond().max(0) as u64
    }

    fn first_day_of_month(&self, today: Date, ahead: i32) -> Date {
        let day = self.billing.map_or(1, |billing| billing.day);
        let has_started = today.day() >= day.min(today.days_in_month());
        let months = if has_started { ahead } else { ahead - 1 };
        let month = today.first_of_month().saturating_add(months.months());
        month.saturating_add((day.min(month.days_in_month()) - 1).days())
    }
}

impl Hash for Calendar {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.zone_name(), self.period, self.billing).hash(state);
    }
}
