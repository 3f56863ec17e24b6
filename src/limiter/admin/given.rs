//! Reads a descriptor as an operator gives it, who may write a record's ID in the place of its value.

use crate::clients::{DomainRecords, Record};
use crate::limiter::Descriptor;
use crate::limiter::call::{Entry, MaskedIdentity};
use crate::rules::ClientSettings;

/// A descriptor as an operator gave it, with the value of each record in the place of its ID.
pub struct GivenEntries<'a> {
    entries: Vec<(&'a [u8], Vec<u8>)>,
    /// A secret value was given by its ID, so all secret values are IDs here.
    pub lacks_a_secret: bool,
}

impl<'a> GivenEntries<'a> {
    pub fn new(
        given: impl Iterator<Item = Entry<'a>>,
        settings: &ClientSettings,
        records: &DomainRecords,
    ) -> Self {
        let found: Vec<_> = given
            .map(|(key, value)| (key, value, records.written_as_id(key, value)))
            .collect();
        let lacks_a_secret = found.iter().any(|(_, _, record)| {
            record
                .as_ref()
                .is_some_and(|record| record.name.value.is_none())
        });
        let spell = |(key, value, record): (&'a [u8], &[u8], Option<Record>)| {
            let value = match record.map(|record| record.name.value) {
                Some(None) => return (key, value.to_vec()),
                Some(Some(known)) => known.into_bytes(),
                None => value.to_vec(),
            };
            let is_masked = lacks_a_secret && settings.is_secret_key(key);
            (
                key,
                if is_masked {
                    settings.id_of((key, &value)).to_string().into()
                } else {
                    value
                },
            )
        };
        Self {
            entries: found.into_iter().map(spell).collect(),
            lacks_a_secret,
        }
    }

    pub fn descriptor(&self) -> Descriptor<'_> {
        Descriptor {
            masked_identity: self.lacks_a_secret.then_some(MaskedIdentity::NOTHING),
            ..Descriptor::new(self.entries.iter().map(|(key, value)| (*key, value)), 0)
        }
    }
}
