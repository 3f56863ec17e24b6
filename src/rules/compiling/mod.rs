//! Turns specs into a rule set, in the order `merge`, `overlay`, `lint`, `tree`.

pub mod clients;
mod limit;
pub mod lint;
pub mod merge;
pub mod overlay;
pub mod shorthand;
pub mod tree;
