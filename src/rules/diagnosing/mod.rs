//! Tells people what is wrong with a rule file, and why a descriptor did or did not match.

pub mod changes;
pub mod explain;
mod miss;
pub mod outline;
pub mod problem;
pub mod suggest;
