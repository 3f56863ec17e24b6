//! What the replicas tell each other: how far each has written, and what was lost. The gaps follow from it.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::LedgerId;
use super::partition::KEPT_FOR;
use crate::store::{Failure, Field, Store};
use crate::time::{Micros, SECOND};

const TABLE: &str = "fleet";
/// The name of the report of the last restore.
pub const RESTORED: &[u8] = b"restored";
/// A replica that has not reported for this long is taken to be lost.
pub const SILENCE: Micros = 15 * SECOND;
/// After this long, nobody waits for it any more.
pub const LONG_SILENCE: Micros = 7200 * SECOND;
/// Within this long of a loss, each running replica has noticed it and sent its batches again.
const TIME_TO_RESEND: Micros = 5 * SECOND;
/// Beyond this many gaps, the oldest two become one.
const MAX_GAPS: usize = 1000;

/// A time in which a ledger may have missed calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Gap {
    pub from: Micros,
    pub to: Micros,
    pub cause: GapCause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GapCause {
    /// The ledger did not exist yet.
    Began,
    ReplicaLost,
    StoreLost,
    /// A replica or the store had no room.
    Overflow,
}

/// One field of the fleet's table. Its JSON is the stored form.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Report {
    /// The store has all of a replica's usage up to `through`.
    Replica {
        started: Micros,
        through: Micros,
        has_signed_off: bool,
    },
    /// A gap of one ledger, or of all.
    Gap { ledger: Option<LedgerId>, gap: Gap },
    /// The store lost a ledger's writes. Those of replicas that are still running come back.
    Loss {
        ledger: LedgerId,
        from: Micros,
        to: Micros,
        found_at: Micros,
    },
    /// Counters may have fallen behind the ledgers before this time.
    WentBack { at: Micros },
    /// A backup was restored, so nothing that was known before still holds.
    Restored { at: Micros },
}

/// What is known of how complete a ledger is.
#[derive(Debug, Default)]
pub struct Coverage {
    pub gaps: Vec<Gap>,
    /// Every replica has reported up to this time, or has long been silent.
    pub through: Micros,
}

/// The fleet's table as it was last read.
#[derive(Clone, Default)]
pub struct Fleet(BTreeMap<Bytes, Report>);

impl GapCause {
    pub const ALL: [Self; 4] = [
        Self::Began,
        Self::ReplicaLost,
        Self::StoreLost,
        Self::Overflow,
    ];

    pub fn name(self) -> &'static str {
        ["began", "replica_lost", "store_lost", "overflow"][self as usize]
    }
}

impl Gap {
    pub fn overlaps(&self, start: Micros, end: Micros) -> bool {
        self.from < end && (self.to > start || self.from >= start)
    }
}

impl Report {
    /// Of two reports under one name, the one with the later time holds.
    fn time(&self) -> Micros {
        match *self {
            Self::Replica { through: time, .. }
            | Self::Loss { found_at: time, .. }
            | Self::WentBack { at: time }
            | Self::Restored { at: time } => time,
            Self::Gap { gap, .. } => gap.to,
        }
    }

    /// A name that no other report has.
    pub fn new_name() -> Bytes {
        format!("{:016x}", fastrand::u64(..)).into()
    }
}

impl Fleet {
    pub async fn read(store: &Store) -> Result<Self, Failure> {
        let mut reports = BTreeMap::new();
        store
            .tables
            .visit(TABLE, |(name, stored)| {
                reports.extend(
                    serde_json::from_slice(&stored)
                        .ok()
                        .map(|report| (name, report)),
                )
            })
            .await?;
        Ok(Self(reports))
    }

    /// Sets or removes reports, here and in the store.
    pub async fn write(
        &mut self,
        store: &Store,
        changes: Vec<(Bytes, Option<Report>)>,
    ) -> Result<(), Failure> {
        let encode = |(name, report): &(Bytes, Option<Report>)| -> Field {
            let json = report.and_then(|report| serde_json::to_vec(&report).ok());
            (name.clone(), json.unwrap_or_default().into())
        };
        store
            .tables
            .write(TABLE, Vec::new(), changes.iter().map(encode).collect())
            .await?;
        for (name, report) in changes {
            match report {
                Some(report) => self.0.insert(name, report),
                None => self.0.remove(&name),
            };
        }
        Ok(())
    }

    pub fn reports(&self) -> impl Iterator<Item = (&Bytes, Report)> {
        self.0.iter().map(|(name, report)| (name, *report))
    }

    pub fn time_of(&self, name: &[u8]) -> Micros {
        self.0.get(name).map_or(0, Report::time)
    }

    /// The reports that `stored` lacks, or has an older form of.
    pub fn missing_from(&self, stored: &Self) -> Vec<(Bytes, Option<Report>)> {
        let missing = self
            .reports()
            .filter(|(name, report)| stored.time_of(name) < report.time());
        missing
            .map(|(name, report)| (name.clone(), Some(report)))
            .collect()
    }

    /// The report of a gap. One that goes on from a known gap replaces that.
    pub fn with_gap(&self, ledger: Option<LedgerId>, gap: Gap) -> (Bytes, Option<Report>) {
        let longer = self.reports().find_map(|(name, report)| match report {
            Report::Gap {
                ledger: of,
                gap: known,
            } if of == ledger
                && known.cause == gap.cause
                && (known.from..=known.to + SILENCE).contains(&gap.from) =>
            {
                Some((
                    name.clone(),
                    Gap {
                        to: known.to.max(gap.to),
                        ..known
                    },
                ))
            }
            _ => None,
        });
        let (name, gap) = longer.unwrap_or_else(|| (Report::new_name(), gap));
        (name, Some(Report::Gap { ledger, gap }))
    }

    /// On one node, any other replica is an earlier run. One that did not sign off was killed before this one `started`.
    pub fn end_earlier_runs(&self, own: &Bytes, started: Micros) -> Vec<(Bytes, Option<Report>)> {
        let end = |(name, report): (&Bytes, Report)| match report {
            Report::Replica {
                through,
                has_signed_off: false,
                ..
            } if name != own => {
                let gap = Gap {
                    from: through,
                    to: started.min(through + SILENCE),
                    cause: GapCause::ReplicaLost,
                };
                Some((name.clone(), Some(Report::Gap { ledger: None, gap })))
            }
            _ => None,
        };
        self.reports().filter_map(end).collect()
    }

    /// Forgets that a replica was silent, since it has caught up. Returns the change for the gap that it may have got.
    pub fn withdraw_silence(&mut self, name: &Bytes) -> Option<(Bytes, Option<Report>)> {
        self.0.remove(name);
        self.0
            .remove_entry(&name_of_gap(name, 0))
            .map(|(gap, _)| (gap, None))
    }

    /// Whether a replica other than `own` may hold usage that it has not written.
    pub fn has_others_running(&self, own: &Bytes, now: Micros) -> bool {
        self.reports().any(|(name, report)| name != own && matches!(report, Report::Replica { through, has_signed_off: false, .. } if through + SILENCE > now))
    }

    /// Every replica has reported up to this time, or has been silent for longer than `patience`.
    pub fn through(&self, now: Micros, patience: Micros) -> Micros {
        let running = self.reports().filter_map(|(_, report)| match report {
            Report::Replica {
                through,
                has_signed_off: false,
                ..
            } if through + patience > now => Some(through),
            _ => None,
        });
        running.fold(now, Micros::min)
    }

    pub fn coverage(&self, ledger: LedgerId, now: Micros) -> Coverage {
        let mut coverage = Coverage {
            gaps: Vec::new(),
            through: self.through(now, LONG_SILENCE),
        };
        for (_, report) in self.reports() {
            let gaps = self.gaps_of(report, now).into_iter();
            coverage.gaps.extend(
                gaps.filter(|(of, _)| of.is_none_or(|of| of == ledger))
                    .map(|(_, gap)| gap),
            );
        }
        coverage.gaps.sort_by_key(|gap| (gap.cause, gap.from));
        coverage.gaps.dedup_by(|later, earlier| {
            let is_joined = later.cause == earlier.cause && later.from <= earlier.to;
            if is_joined {
                earlier.to = earlier.to.max(later.to);
            }
            is_joined
        });
        coverage.gaps.sort();
        coverage
    }

    /// The cause and the start of each gap that no replica reported, but that follows from their reports.
    pub fn inferred_gaps(&self, now: Micros) -> BTreeSet<(GapCause, Micros)> {
        let others = self
            .reports()
            .filter(|(_, report)| !matches!(report, Report::Gap { .. }));
        others
            .flat_map(|(_, report)| self.gaps_of(report, now))
            .map(|(_, gap)| (gap.cause, gap.from))
            .collect()
    }

    /// The gaps that follow from one report, each with its ledger if it has only one.
    fn gaps_of(&self, report: Report, now: Micros) -> Vec<(Option<LedgerId>, Gap)> {
        match report {
            Report::Gap { ledger, gap } => vec![(ledger, gap)],
            Report::Replica {
                through,
                has_signed_off: false,
                ..
            } if through + SILENCE <= now => {
                vec![(
                    None,
                    Gap {
                        from: through,
                        to: now.min(through + LONG_SILENCE),
                        cause: GapCause::ReplicaLost,
                    },
                )]
            }
            Report::Loss {
                ledger,
                from,
                to,
                found_at,
            } => {
                // No replica has the rows that a restore wrote.
                let too_old = (
                    from,
                    found_at
                        .saturating_sub(KEPT_FOR - TIME_TO_RESEND)
                        .max(self.time_of(RESTORED)),
                );
                let of_gone_replica = |(_, report)| match report {
                    Report::Replica {
                        started,
                        through,
                        has_signed_off,
                    } if through < found_at + TIME_TO_RESEND
                        && (has_signed_off || through + SILENCE <= now) =>
                    {
                        Some((started, through + SECOND))
                    }
                    _ => None,
                };
                let spans = self.reports().filter_map(of_gone_replica).chain([too_old]);
                let gaps = spans.map(|(start, end)| Gap {
                    from: start.max(from),
                    to: end.min(to),
                    cause: GapCause::StoreLost,
                });
                gaps.filter(|gap| gap.from < gap.to)
                    .map(|gap| (Some(ledger), gap))
                    .collect()
            }
            _ => Vec::new(),
        }
    }

    /// The changes that replace old reports by the gaps that they have left, and keep the number of those in bounds.
    pub fn tidying(&self, now: Micros) -> Vec<(Bytes, Option<Report>)> {
        let mut changes = Vec::new();
        for (name, report) in self.reports() {
            // A loss goes first, since its gaps depend on the replicas' reports.
            let age = match report {
                Report::Loss { .. } => LONG_SILENCE / 2,
                Report::Replica { .. } => LONG_SILENCE,
                _ => continue,
            };
            if report.time() + age < now {
                changes.push((name.clone(), None));
                for (number, (ledger, gap)) in self.gaps_of(report, now).into_iter().enumerate() {
                    changes.push((name_of_gap(name, number), Some(Report::Gap { ledger, gap })));
                }
            }
        }
        let gap_in = |(name, report)| match report {
            Report::Gap { gap, .. } => Some((gap, name)),
            _ => None,
        };
        let mut gaps: Vec<(Gap, &Bytes)> = self.reports().filter_map(gap_in).collect();
        gaps.sort();
        if let Some([(first, name), others @ ..]) = gaps.get(..=gaps.len().saturating_sub(MAX_GAPS))
            && !others.is_empty()
        {
            let to = others
                .iter()
                .map(|(gap, _)| gap.to)
                .fold(first.to, Micros::max);
            changes.push((
                (*name).clone(),
                Some(Report::Gap {
                    ledger: None,
                    gap: Gap { to, ..*first },
                }),
            ));
            changes.extend(others.iter().map(|(_, name)| ((*name).clone(), None)));
        }
        changes
    }
}

/// The name of one of the gaps that take the place of a report.
fn name_of_gap(report: &Bytes, number: usize) -> Bytes {
    [&report[..], format!(" {number}").as_bytes()]
        .concat()
        .into()
}
