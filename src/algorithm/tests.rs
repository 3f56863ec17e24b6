use super::*;

const MINUTE: Micros = 60 * SECOND;
/// 2031-01-01T00:00:00Z, which starts a minute and an hour.
const START: Micros = 1_924_992_000 * SECOND;

struct Probe(Counter, Limit);

impl Probe {
    fn new(algorithm: Algorithm, rate: u32, capacity: u32, window: Micros) -> Self {
        Self(
            Counter::unspent(algorithm),
            Limit {
                capacity: capacity.into(),
                ..Limit::new(algorithm, rate.into(), window)
            },
        )
    }

    fn used(&mut self, now: Micros) -> u64 {
        self.0.meter().advance(&self.1, now);
        self.0.meter().used(&self.1, now)
    }

    fn call(&mut self, now: Micros, hits: u64) -> bool {
        let fits = self.used(now) + hits <= self.1.capacity;
        if fits {
            self.0.meter().take(&self.1, now, hits);
        }
        fits
    }
}

#[test]
fn a_sliding_window_weighs_the_previous_window_by_its_overlap() {
    let mut window = Probe::new(Algorithm::SlidingWindow, 10, 10, MINUTE);
    assert!(window.call(START, 10));
    assert_eq!(window.used(START + MINUTE), 10);
    assert_eq!(
        window.used(START + MINUTE + 15 * SECOND),
        8,
        "7.5 rounds up"
    );
    assert_eq!(window.used(START + MINUTE + 30 * SECOND), 5);
    assert_eq!(window.used(START + 2 * MINUTE), 0);
}

#[test]
fn a_bucket_does_not_drift_at_any_rate() {
    let year = 365 * 86_400 * SECOND;
    for (rate, window) in [
        (1, year),
        (7, MINUTE),
        (3, SECOND),
        (4_000_000_000, SECOND),
        (4_000_000_000, year),
    ] {
        let mut bucket = Probe::new(Algorithm::TokenBucket, rate, rate, window);
        assert!(bucket.call(START, rate.into()));
        for step in 1..=9973 {
            let elapsed = (u128::from(window) * step / 9973) as u64;
            let earned = (u128::from(elapsed) * u128::from(rate) / u128::from(window)) as u64;
            assert_eq!(
                bucket.used(START + elapsed),
                u64::from(rate) - earned,
                "{rate} per {window} at {elapsed}"
            );
        }
    }
}

#[test]
fn a_log_admits_exactly_what_a_list_of_times_would() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut log = Probe::new(Algorithm::SlidingLog, 50, 50, MINUTE);
    let (mut now, mut admitted) = (START, Vec::new());
    for _ in 0..5000 {
        now += random.u64(0..4) * SECOND;
        let hits = random.u64(1..6);
        admitted.retain(|&(at, _)| at + MINUTE > now);
        let fits = admitted.iter().map(|(_, hits)| hits).sum::<u64>() + hits <= 50;
        assert_eq!(log.call(now, hits), fits);
        admitted.extend(fits.then_some((now, hits)));
    }
}

#[test]
fn a_refused_call_passes_at_its_reset_and_no_sooner() {
    let mut random = fastrand::Rng::with_seed(2);
    for algorithm in Algorithm::RATES {
        let (mut probe, mut now, mut refusals) = (Probe::new(algorithm, 17, 17, MINUTE), START, 0);
        for _ in 0..3000 {
            now += random.u64(0..3 * SECOND);
            let hits = random.u64(1..=17);
            if !probe.call(now, hits) {
                now += probe.0.meter().reset(&probe.1, now, Some(hits));
                assert!(
                    !probe.call(now - 1, hits),
                    "{algorithm:?} passes before its reset"
                );
                assert!(probe.call(now, hits), "{algorithm:?} refuses at its reset");
                refusals += 1;
            }
        }
        assert!(refusals > 500);
    }
}

#[test]
fn an_undo_never_leaves_more_room_than_no_take_would() {
    let mut random = fastrand::Rng::with_seed(3);
    for algorithm in Algorithm::RATES {
        for _ in 0..2000 {
            let [mut undone, mut untouched] =
                [(); 2].map(|()| Probe::new(algorithm, 20, 20, MINUTE));
            let (taken_at, earlier, hits) = (
                START + random.u64(0..MINUTE),
                random.u64(1..10),
                random.u64(1..5),
            );
            assert!(
                undone.call(START, earlier)
                    && untouched.call(START, earlier)
                    && undone.call(taken_at, hits)
            );
            let now = taken_at + random.u64(0..2) * random.u64(0..MINUTE);
            assert!(undone.call(now, 3) && untouched.call(now, 3));
            undone.0.meter().undo(&undone.1, now, hits, taken_at);
            if now == taken_at {
                assert_eq!(undone.used(now), untouched.used(now), "{algorithm:?}");
            }
            for later in (now..now + MINUTE).step_by(1_700_000) {
                assert!(undone.used(later) >= untouched.used(later), "{algorithm:?}");
            }
        }
    }
}

#[test]
fn a_clock_that_steps_back_grants_nothing_twice() {
    for algorithm in Algorithm::RATES {
        let mut probe = Probe::new(algorithm, 5, 5, MINUTE);
        assert!(probe.call(START + 10 * MINUTE, 5));
        assert!(
            !probe.call(START, 1) && !probe.call(START + 10 * MINUTE, 1),
            "{algorithm:?}"
        );
    }
}

#[test]
fn calendar_periods_follow_the_zone() {
    let at = |text: &str| text.parse::<jiff::Timestamp>().unwrap().as_microsecond() as u64;
    for (zone, period, now, end) in [
        (
            "UTC",
            Period::Month,
            "2032-02-01T00:00:00Z",
            "2032-03-01T00:00:00Z",
        ),
        (
            "Europe/Paris",
            Period::Day,
            "2031-03-29T23:00:00Z",
            "2031-03-30T22:00:00Z",
        ),
        (
            "Europe/Paris",
            Period::Week,
            "2031-01-05T22:59:59Z",
            "2031-01-05T23:00:00Z",
        ),
        (
            "Asia/Kolkata",
            Period::Year,
            "2031-06-01T00:00:00Z",
            "2031-12-31T18:30:00Z",
        ),
        // This day has no midnight.
        (
            "America/Sao_Paulo",
            Period::Day,
            "2018-11-03T12:00:00Z",
            "2018-11-04T03:00:00Z",
        ),
    ] {
        let calendar = Calendar {
            billing: None,
            zone: jiff::tz::TimeZone::get(zone).unwrap(),
            period,
        };
        assert_eq!(calendar.period_end(at(now)), at(end), "{zone} {period:?}");
    }
}
