//! What callers send and are told, over every API.

mod answers;
mod api;
mod bad_input;
mod bounds;
mod connections;
mod exactness;
mod examples;
mod fields;
mod gate;
mod http_errors;
mod library;
mod waiting;
pub mod why;
