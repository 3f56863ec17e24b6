//! Why the store gave no answer.

use std::fmt::Display;
use std::sync::Arc;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{detail}")]
pub struct Failure {
    pub cause: Cause,
    detail: Arc<str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// There is no working connection.
    Down,
    Timeout,
    /// Too many calls are waiting for it already.
    Overloaded,
    /// It answered with an error.
    Rejected,
}

impl Failure {
    pub fn late() -> Self {
        Cause::Timeout.because("the store did not answer in time")
    }
}

impl Cause {
    pub const ALL: [Self; 4] = [Self::Down, Self::Timeout, Self::Overloaded, Self::Rejected];

    pub fn name(self) -> &'static str {
        ["down", "timeout", "overloaded", "rejected"][self as usize]
    }

    pub fn because(self, detail: impl Display) -> Failure {
        Failure {
            cause: self,
            detail: detail.to_string().into(),
        }
    }
}
