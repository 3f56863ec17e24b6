//! What to answer when the store does not. Rule files name it and the store applies it.

/// What becomes of the limits that the store gave no answer for. A real refusal always wins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FailurePolicy {
    /// The call fails, so the caller's own failure mode decides.
    #[default]
    Error,
    /// They pass.
    Allow,
    /// They refuse.
    Deny,
    /// They are counted in this process's memory.
    Local,
}

impl FailurePolicy {
    pub(crate) const ALL: [Self; 4] = [Self::Error, Self::Allow, Self::Deny, Self::Local];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Error => "error",
            Self::Allow => "allow",
            Self::Deny => "deny",
            Self::Local => "local",
        }
    }
}
