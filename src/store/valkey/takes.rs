//! Says which checks `lua/takes.lua` can apply. It only finds what each call takes from its fixed windows.

use std::sync::LazyLock;

use super::script::Script;
use crate::algorithm::Algorithm;
use crate::store::{Action, Charge, Check, Role};

pub static SCRIPT: LazyLock<Script> = LazyLock::new(|| {
    Script::new(concat!(
        include_str!("lua/common.lua"),
        include_str!("lua/checks.lua"),
        include_str!("lua/window.lua"),
        include_str!("lua/ledger.lua"),
        include_str!("lua/takes.lua"),
    ))
});

pub fn can_apply(check: &Check) -> bool {
    matches!(
        check.action,
        Action::Take(Charge::Always | Charge::UnlessCached | Charge::IfAllowed | Charge::Never)
    ) && matches!(check.role, Role::Enforced | Role::Advisory)
        && check.limit.algorithm == Algorithm::FixedWindow
        && check.envoy_key.is_none()
}
