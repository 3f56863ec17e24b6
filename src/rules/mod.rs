//! Reads, checks and compiles rules, and matches descriptors against them.
//!
//! A load runs `yaml` → `spec` → `overlay` → `lint` → `compile`; `set` and `level` are the hot path.

mod compile;
mod descriptor;
mod explain;
mod fields;
mod gate;
mod level;
mod limit;
mod lint;
mod load;
mod miss;
mod networks;
mod overlay;
mod pattern;
mod problem;
mod reader;
mod rule;
mod scalar;
mod schema;
mod set;
mod spec;
mod suggest;
mod yaml;

pub use descriptor::{parse_descriptor, show_descriptor};
pub use explain::Explanation;
pub use gate::*;
pub use load::{Document, Loaded, MAX_BYTES};
pub use problem::{Origin, Problem, Problems};
pub use rule::*;
pub use schema::{overlay_schema, rules_schema};
pub use set::{Domain, RuleSet};

#[cfg(test)]
mod tests;
