//! Each client's most hits in one second, minute and day, and the limits that follow from them.
//!
//! The windows are those of a fixed window, so a limit refuses a client exactly if its peak is above the limit.

use ahash::AHashMap;

use crate::algorithm::MAX_AMOUNT;
use crate::cli::replay::ranked::MAX_RANKED_CLIENTS;
use crate::cli::replay::trial::Entries;
use crate::ranking::Ranking;
use crate::rules::Unit;
use crate::time::Micros;

pub const UNITS: [Unit; 3] = [Unit::Second, Unit::Minute, Unit::Day];
/// The seeds are fixed, so that a log gives the same sample on every run.
const HASHER: ahash::RandomState = ahash::RandomState::with_seeds(1, 2, 3, 4);

pub struct Peaks {
    /// The clients by a hash of their entries.
    clients: AHashMap<u64, Client>,
    /// Only the clients whose hash ends in this many zero bits are followed.
    sample_bits: u32,
    heaviest: Ranking<u64, String>,
}

#[derive(Default)]
struct Client {
    last_call: Micros,
    hits: u64,
    /// The hits in the windows of the last call.
    current: [u64; 3],
    peaks: [u64; 3],
}

pub struct HeavyClient {
    pub name: String,
    pub hits: u64,
    /// When this is false, `hits` is a lower bound.
    pub is_exact: bool,
    /// They are unknown for a client outside the sample.
    pub peaks: Option<[u64; 3]>,
}

pub struct Suggestion {
    /// There is none for a unit that is longer than the log.
    pub limits: [Option<u64>; 3],
    refused: usize,
    clients: usize,
    is_sampled: bool,
}

impl Default for Peaks {
    fn default() -> Self {
        Self {
            clients: AHashMap::new(),
            sample_bits: 0,
            heaviest: Ranking::new(MAX_RANKED_CLIENTS),
        }
    }
}

impl Peaks {
    /// Times must not go back.
    pub fn add(
        &mut self,
        entries: &Entries,
        name: String,
        hits: u64,
        now: Micros,
        max_clients: usize,
    ) {
        let hash = HASHER.hash_one(entries);
        self.heaviest.add(hash, hits, name);
        if hash.trailing_zeros() < self.sample_bits {
            return;
        }
        let client = self.clients.entry(hash).or_default();
        for (index, unit) in UNITS.into_iter().enumerate() {
            if now / unit.length() != client.last_call / unit.length() {
                client.current[index] = 0;
            }
            client.current[index] += hits;
            client.peaks[index] = client.peaks[index].max(client.current[index]);
        }
        client.last_call = now;
        client.hits += hits;
        if self.clients.len() > max_clients {
            self.sample_bits += 1;
            self.clients
                .retain(|hash, _| hash.trailing_zeros() >= self.sample_bits);
            self.clients.shrink_to(max_clients);
        }
    }

    pub fn clients_in_words(&self) -> String {
        match (self.sample_bits, self.clients.len()) {
            (0, 1) => "1 client".into(),
            (0, count) => format!("{count} clients"),
            (bits, count) => format!(
                "about {} clients, of which one in {} was followed",
                count << bits,
                1_u64 << bits
            ),
        }
    }

    /// The clients' peaks in one of `UNITS`, the lowest first.
    pub fn sorted(&self, unit: usize) -> Vec<u64> {
        let mut peaks: Vec<_> = self
            .clients
            .values()
            .map(|client| client.peaks[unit])
            .collect();
        peaks.sort_unstable();
        peaks
    }

    pub fn heaviest(&self, count: usize) -> Vec<HeavyClient> {
        let top = self.heaviest.top(count).into_iter();
        top.map(|(hash, count)| {
            let client = self.clients.get(hash);
            HeavyClient {
                name: count.note.clone(),
                hits: client.map_or(count.seen, |client| client.hits),
                is_exact: client.is_some() || count.error == 0,
                peaks: client.map(|client| client.peaks),
            }
        })
        .collect()
    }

    /// The lowest limits that together refuse at most `percent` of the clients of a log that lasts `span`.
    pub fn suggest(&self, percent: f64, span: Micros) -> Suggestion {
        let mut allowed = self.clients.len() as f64 * percent / 100.0;
        if self.sample_bits > 0 {
            // Four standard deviations keep the whole log within the share too.
            allowed -= 4.0 * allowed.sqrt();
        }
        let allowed = (allowed + 1e-9) as usize;
        let sorted = [0, 1, 2].map(|unit| self.sorted(unit));
        // The limits that all but so many clients keep within, taken one unit at a time.
        let limits_passing_over = |count: usize| {
            [0, 1, 2].map(|unit| {
                let is_covered = unit == 0 || span >= UNITS[unit].length() / 10 * 9;
                let peak = sorted[unit].iter().rev().nth(count).copied().unwrap_or(0);
                is_covered.then(|| round_up(peak.max(1)))
            })
        };
        let refused_by = |limits: [Option<u64>; 3]| {
            let is_over = |client: &&Client| {
                limits
                    .iter()
                    .zip(client.peaks)
                    .any(|(limit, peak)| limit.is_some_and(|limit| peak > limit))
            };
            self.clients.values().filter(is_over).count()
        };
        let counts: Vec<_> = (1..=allowed).collect();
        let limits = limits_passing_over(
            counts.partition_point(|&count| refused_by(limits_passing_over(count)) <= allowed),
        );
        Suggestion {
            limits,
            refused: refused_by(limits),
            clients: self.clients.len(),
            is_sampled: self.sample_bits > 0,
        }
    }
}

impl Suggestion {
    pub fn in_words(&self) -> String {
        let percent = self.refused as f64 * 100.0 / self.clients.max(1) as f64;
        if self.is_sampled {
            format!("These limits would have refused about {percent:.2}% of clients.")
        } else {
            format!(
                "These limits would have refused {} of {} clients ({percent:.2}%).",
                self.refused, self.clients
            )
        }
    }
}

/// To two significant digits, as people write limits.
fn round_up(size: u64) -> u64 {
    size.next_multiple_of(10_u64.pow(size.ilog10().saturating_sub(1)))
        .min(MAX_AMOUNT)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::SECOND;

    #[test]
    fn a_sample_keeps_memory_bounded_and_all_clients_within_the_share() {
        let (mut sample, mut all) = (Peaks::default(), Peaks::default());
        let mut random = fastrand::Rng::with_seed(1);
        for client in 0..100_000_u64 {
            let entries = vec![(b"user".to_vec(), client.to_be_bytes().to_vec())];
            let hits = (1.0 / (random.f64() + 1e-6)) as u64;
            sample.add(&entries, String::new(), hits, client * SECOND, 20_000);
            all.add(&entries, String::new(), hits, client * SECOND, usize::MAX);
        }
        assert!(sample.clients.len() <= 20_000);
        let limit = sample.suggest(5.0, SECOND).limits[0].unwrap();
        let refused = all.sorted(0).iter().filter(|&&peak| peak > limit).count();
        assert!((3000..=5000).contains(&refused), "{refused}");
    }
}
