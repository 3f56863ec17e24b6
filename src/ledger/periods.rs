//! Finds which of a row's periods a listing means.

use crate::algorithm::{Alignment, Limit};
use crate::store::billing::Period;
use crate::time::Micros;

/// The client's period that is `ago` periods before the one that holds `now`, if it has one. `periods` has the newest
/// first.
pub fn period_before<'a>(
    periods: &'a [Period],
    limit: &Limit,
    ago: u32,
    now: Micros,
) -> Option<&'a Period> {
    if limit.alignment == Alignment::FirstCall {
        let has_current = periods.first()?.end > now;
        return periods.get(ago.checked_sub((!has_current).into())? as usize);
    }
    let holding = |time: Micros| {
        periods
            .iter()
            .find(|period| (period.start..period.end).contains(&time))
    };
    let mut time = now;
    for _ in 0..ago {
        // A period without usage began no sooner than the one before it ended.
        let earlier_end = periods
            .iter()
            .map(|period| period.end)
            .find(|&end| end <= time)
            .unwrap_or(0);
        let start = holding(time).map_or_else(
            || limit.window_start(time).max(earlier_end),
            |period| period.start,
        );
        time = start.checked_sub(1)?;
    }
    holding(time)
}

/// The start and the end of a period, for a client without a billing day.
pub fn usual_period(limit: &Limit, ago: u32, now: Micros) -> (Micros, Micros) {
    if limit.alignment == Alignment::FirstCall {
        return (
            now.saturating_sub((u64::from(ago) + 1) * limit.window),
            now.saturating_sub(u64::from(ago.saturating_sub(1)) * limit.window),
        );
    }
    let time = (0..ago).fold(now, |time, _| limit.window_start(time).saturating_sub(1));
    (limit.window_start(time), limit.window_end(time))
}
