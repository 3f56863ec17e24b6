//! The input of `lua/sums.lua`, which only adds up the hits of plain fixed windows.
//!
//! That spares Valkey most of the work for the reference's kind of rule.

use std::sync::LazyLock;

use bytes::{BufMut, Bytes, BytesMut};

use super::job::{Job, Keys};
use super::script::Script;
use crate::algorithm::{Algorithm, Alignment, MAX_COUNT};
use crate::store::{Action, Charge, Check};

pub static SCRIPT: LazyLock<Script> = LazyLock::new(|| {
    Script::new(concat!(
        include_str!("lua/common.lua"),
        include_str!("lua/sums.lua")
    ))
});

/// Whether the check only adds to a count, whatever the verdict.
pub fn can_apply(check: &Check) -> bool {
    matches!(
        check.action,
        Action::Take(Charge::Always | Charge::UnlessCached)
    ) && check.hits > 0
        && check.limit.algorithm == Algorithm::FixedWindow
        && check.limit.alignment == Alignment::Epoch
        && check.ledger.is_none()
        && check.envoy_key.is_none()
}

pub fn encode(jobs: &[Job], keys: &Keys) -> Bytes {
    let mut windows_and_hits = vec![(0, 0); keys.names.len()];
    for (check, &position) in jobs
        .iter()
        .flat_map(|job| job.checks.iter())
        .zip(&keys.of_checks)
    {
        let (_, hits) = windows_and_hits[position];
        windows_and_hits[position] = (check.limit.window, (hits + check.hits).min(MAX_COUNT));
    }
    let mut input = BytesMut::with_capacity(windows_and_hits.len() * 2 * size_of::<f64>());
    for (window, hits) in windows_and_hits {
        input.put_f64_le(window as f64);
        input.put_f64_le(hits as f64);
    }
    input.freeze()
}
