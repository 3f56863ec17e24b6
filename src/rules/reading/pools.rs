//! Reads `pools`.

use std::collections::BTreeMap;

use crate::rules::Unit;
use crate::rules::diagnosing::problem::Diagnostics;
use crate::rules::reading::fields::Section;
use crate::rules::reading::reader::Fields;
use crate::rules::reading::yaml::YamlNode;
use crate::time::SECOND;

pub type PoolSpecs = BTreeMap<Box<str>, PoolSpec>;

#[derive(Clone, Copy, PartialEq)]
pub struct PoolSpec {
    pub rate: u64,
    pub unit: Unit,
    pub unit_multiplier: Option<u32>,
    pub burst: u64,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    High,
    #[default]
    Normal,
    Low,
}

impl Priority {
    pub const ALL: [Self; 3] = [Self::High, Self::Normal, Self::Low];
}

pub fn read(node: &YamlNode, diagnostics: &mut Diagnostics) -> PoolSpecs {
    node.entries()
        .iter()
        .filter_map(|(name, pool)| Some((name.text().into(), read_one(pool, diagnostics)?)))
        .collect()
}

fn read_one(node: &YamlNode, diagnostics: &mut Diagnostics) -> Option<PoolSpec> {
    let fields = Fields::read(node, Section::Pool, diagnostics)?;
    let (rate, unit): (u64, _) = (
        fields.count("requests_per_unit")?,
        diagnostics.ok_or_report(fields.choice("unit", &Unit::ALL))??,
    );
    let unit_multiplier = fields.count::<u32>("unit_multiplier");
    let seconds = unit.length() / SECOND * u64::from(unit_multiplier.unwrap_or(1).max(1));
    let burst = fields
        .count("burst")
        .unwrap_or((2 * rate).div_ceil(seconds).min(u32::MAX.into()));
    Some(PoolSpec {
        rate,
        unit,
        unit_multiplier,
        burst,
    })
}
