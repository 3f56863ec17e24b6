//! Reads `plans`.

use std::collections::BTreeMap;

use crate::algorithm::MAX_AMOUNT;
use crate::rules::Allowance;
use crate::rules::diagnosing::problem::{Diagnostic, Diagnostics, Location};
use crate::rules::reading::reader::{amount, describe};
use crate::rules::reading::yaml::{NodeContent, YamlNode};

pub type PlanSpecs = BTreeMap<Box<str>, PlanSpec>;

#[derive(Clone, Default, PartialEq)]
pub struct PlanSpec {
    pub sizes: Vec<SizeSpec>,
    pub renamed_from: Option<Box<str>>,
}

#[derive(Clone)]
pub struct SizeSpec {
    pub at: Location,
    pub limit: Box<str>,
    pub allowance: Allowance,
}

impl PartialEq for SizeSpec {
    fn eq(&self, other: &Self) -> bool {
        self.limit == other.limit && self.allowance == other.allowance
    }
}

pub fn read(node: &YamlNode, diagnostics: &mut Diagnostics) -> PlanSpecs {
    let mut plans = PlanSpecs::new();
    for (name, plan) in pairs(node) {
        if !plan.is_null() && !matches!(plan.content, NodeContent::Mapping(_)) {
            let message = format!("a plan must be a mapping, not {}", describe(plan));
            let fix = "write limits' names with their sizes, as in `{calls: 1000}`";
            diagnostics.error(name.at.diagnostic(message, fix));
        }
        let mut spec = PlanSpec::default();
        for (limit, given) in pairs(plan) {
            if limit.text() == "renamed_from" {
                spec.renamed_from = Some(given.text().into());
            } else if let Some(allowance) = diagnostics.ok_or_report(allowance(limit.at, given)) {
                spec.sizes.push(SizeSpec {
                    at: limit.at,
                    limit: limit.text().into(),
                    allowance,
                });
            }
        }
        spec.sizes.sort_by(|one, other| one.limit.cmp(&other.limit));
        plans.insert(name.text().into(), spec);
    }
    plans
}

/// Reads a size, or `{size: …, overage: …}`.
fn allowance(at: Location, given: &YamlNode) -> Result<Allowance, Diagnostic> {
    let size = |node: &YamlNode| {
        let fix = format!("write a whole number from 0 to {MAX_AMOUNT}, or `unlimited`");
        amount(node)
            .ok_or_else(|| at.diagnostic(format!("a size cannot be {}", describe(node)), fix))
    };
    if pairs(given).is_empty() {
        return Ok(size(given)?.into());
    }
    let mut allowance = Allowance::default();
    for (field, value) in pairs(given) {
        match field.text() {
            "size" => allowance.size = Some(size(value)?),
            "overage" => allowance.overage = Some(size(value)?),
            other => {
                return Err(field.at.diagnostic(
                    format!("a plan's limit has no field `{other}`"),
                    "give `size`, `overage` or both",
                ));
            }
        }
    }
    Ok(allowance)
}

fn pairs<'n, 't>(node: &'n YamlNode<'t>) -> &'n [(YamlNode<'t>, YamlNode<'t>)] {
    match &node.content {
        NodeContent::Mapping(pairs) => pairs,
        NodeContent::Scalar(..) | NodeContent::List(_) => &[],
    }
}
