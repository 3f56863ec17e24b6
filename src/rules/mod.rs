//! Reads, checks and compiles rules, and matches descriptors against them.
//!
//! The types that every folder shares are in `rule`, `gate`, `clients`, `spelling`, `address` and `descriptor`. Each folder imports
//! only from those and from the folders listed before it:
//!
//! - `matching` holds the compiled rules and finds the rule for a descriptor. It is the hot path.
//! - `diagnosing` collects errors and warnings, suggests spellings, and explains why a descriptor
//!   did or did not match.
//! - `reading` parses YAML into specs, which are domains, rules and limits as they were written.
//! - `compiling` merges the specs, applies the overlay, lints the result and builds a [`RuleSet`].
//!
//! `load` runs these steps in order, and is the place to start reading.

pub mod address;
mod clients;
mod compiling;
mod descriptor;
mod diagnosing;
mod gate;
mod held_back;
mod load;
mod matching;
mod reading;
mod rule;
mod spelling;

pub use clients::{Allowance, ClientId, ClientSettings, Masked, NamedLimit, Size};
pub use descriptor::{
    DescriptorEntry, parse_descriptor, parse_descriptor_bytes, show_descriptor,
    show_whole_descriptor,
};
pub use diagnosing::changes::Edit;
pub use diagnosing::explain::Explanation;
pub use diagnosing::outline::{ClientCounts, Outline};
pub use diagnosing::problem::{Problem, Problems};
pub use diagnosing::suggest::correction;
pub use gate::*;
pub use held_back::{HeldBack, matches_pattern};
pub use load::{Document, LoadOptions, Loaded, MAX_BYTES};
pub use matching::pattern::Wildcard;
pub use matching::set::{Domain, RuleSet};
pub use reading::schema::{overlay_schema, rules_schema};
pub use rule::*;
pub use spelling::fold;
#[cfg(feature = "server")]
pub(crate) use {
    diagnosing::problem::{Diagnostics, Placement},
    reading::yaml,
};

#[cfg(test)]
mod tests;
