//! What an operator can see and change: counters, records, grants, credit, ledgers and events.
//!
//! Each change that succeeds makes an event.

mod backup;
mod counters;
mod events;
mod given;
mod ledger;
mod outline;
mod purchases;
mod records;
mod restore;

pub use self::backup::{BACKUP_VERSION, BackupEntry};
pub use self::events::{EventQuery, mask as mask_event, record_in};
pub use self::ledger::{LedgerLine, LedgerQuery};
pub use self::purchases::{CreditOrder, GrantOrder};
pub(super) use self::records::keep_erased;
use super::{ActiveRules, Error, Limiter};
use crate::clients::DomainRecords;
use crate::rules::ClientSettings;

pub struct Admin<'a> {
    pub(super) limiter: &'a Limiter,
    /// Who asks, as events name them.
    pub(super) caller: &'a str,
}

impl ActiveRules {
    pub fn settings_of(&self, domain: &str) -> Result<&ClientSettings, Error> {
        let cause = || Error::BadRequest("`domain`: no rules have this domain".into());
        self.client_settings(domain.as_bytes()).ok_or_else(cause)
    }

    pub(super) async fn clients_of(
        &self,
        domain: &str,
    ) -> Result<(&ClientSettings, &DomainRecords), Error> {
        let settings = self.settings_of(domain)?;
        let Some(records) = self
            .records(domain)
            .filter(|_| !settings.client_keys.is_empty())
        else {
            return Err(Error::BadRequest(
                "`domain`: its rules have no `client_keys`, so it has no records".into(),
            ));
        };
        records.first_read(None).await?;
        Ok((settings, records))
    }
}
