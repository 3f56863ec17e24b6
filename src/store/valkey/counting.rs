//! Chooses among the three counting scripts. All store the same forms and give the same answers, except that the
//! shorter two may charge a call's other limits when it fails on one unusable key.

use bytes::{Bytes, BytesMut};

use super::job::{Job, Keys};
use super::script::{Decoded, Script};
use super::{checks, general, stored_windows, sums, takes};

/// They are in the order of what they cost Valkey.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CountingScript {
    Sums,
    Takes,
    General,
}

impl CountingScript {
    pub fn cheapest_for(jobs: &[Job]) -> Self {
        let checks = || jobs.iter().flat_map(|job| job.checks.iter());
        if checks().all(sums::can_apply) {
            Self::Sums
        } else if checks().all(takes::can_apply) {
            Self::Takes
        } else {
            Self::General
        }
    }

    pub fn script(self) -> &'static Script {
        match self {
            Self::Sums => &sums::SCRIPT,
            Self::Takes => &takes::SCRIPT,
            Self::General => &general::SCRIPT,
        }
    }

    /// Returns the script's input, and may add to its header.
    pub fn encode(self, jobs: &[Job], keys: &Keys, header: &mut BytesMut) -> Bytes {
        match self {
            Self::Sums => sums::encode(jobs, keys),
            Self::Takes | Self::General => checks::encode(jobs, keys, header),
        }
    }

    /// The result of each job, or `None` if the reply is not this script's.
    pub fn decode(self, jobs: &[Job], keys: &Keys, reply: Bytes) -> Option<Vec<Decoded>> {
        match self {
            Self::Sums | Self::Takes => stored_windows::decode(jobs, keys, reply),
            Self::General => general::decode(jobs, keys, reply),
        }
    }
}
