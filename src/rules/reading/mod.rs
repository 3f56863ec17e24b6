//! Parses YAML into specs: the domains, rules and limits as they were written.

pub mod fields;
pub mod limit;
pub mod plans;
pub mod pools;
pub mod reader;
pub mod scalar;
pub mod schema;
pub mod spec;
pub mod yaml;
