//! Reads all that must last, a page at a time: records and top-ups, then ledgers, then events.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use bytes::Bytes;
use prost::Message;
use serde::{Deserialize, Serialize};

use super::Admin;
use super::events::mask;
use crate::clients::Content;
use crate::events::Event;
use crate::ledger::{Book, Gap, GapCause, LedgerId, PARTITIONS, RowName};
use crate::limiter::Error;
use crate::rules::ClientId;
use crate::store::billing::{Row, RowId};
use crate::time::Micros;

/// The version of the form of a backup.
pub const BACKUP_VERSION: u32 = 1;
const RECORDS_PER_PAGE: usize = 1000;
const MAX_PAGE_BYTES: usize = 1 << 20;

/// One line of a backup. Its JSON is the stored form, in which the store's own forms are in base64.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum BackupEntry {
    /// It comes first, and names the domains that have records.
    HeadgateBackup {
        version: u32,
        time: Micros,
        domains: Vec<String>,
    },
    /// A client's record, or a top-up.
    Record {
        domain: String,
        id: String,
        stored: String,
    },
    /// It comes before the ledger's rows, which were all read after `time`.
    Ledger {
        stored: String,
        gaps: Vec<Gap>,
        time: Micros,
    },
    Row {
        domain: String,
        limit: String,
        stored: String,
    },
    Event {
        domain: String,
        event: Event,
    },
}

/// Where a backup goes on. Each place stands for the first domain or ledger from the one that it names.
#[derive(Serialize, Deserialize)]
enum Place {
    Records {
        domain: String,
        after: Option<[u8; 16]>,
    },
    Ledger {
        id: LedgerId,
    },
    Rows {
        id: LedgerId,
        partition: usize,
        cursor: Vec<u8>,
    },
    Events {
        domain: String,
        first: u64,
    },
}

type Page = (Vec<BackupEntry>, Option<Place>);

impl Admin<'_> {
    /// A page of entries and the token of the next, which is empty at first and after the last.
    pub async fn backup(&self, page_token: &str) -> Result<(Vec<BackupEntry>, String), Error> {
        let place = || serde_json::from_slice(&URL_SAFE_NO_PAD.decode(page_token).ok()?).ok();
        let (entries, next) = match place() {
            None if page_token.is_empty() => self.start_backup().await?,
            Some(Place::Records { domain, after }) => {
                self.records_page(domain, after.map(ClientId))?
            }
            Some(Place::Ledger { id }) => self.ledger_page(id).await?,
            Some(Place::Rows {
                id,
                partition: partition @ ..PARTITIONS,
                cursor,
            }) => self.rows_page(id, partition, cursor).await?,
            Some(Place::Events { domain, first }) => self.events_page(domain, first).await?,
            _ => {
                return Err(Error::BadRequest(
                    "`page_token` is not one that an answer gave".into(),
                ));
            }
        };
        let token = next
            .and_then(|place| serde_json::to_vec(&place).ok())
            .unwrap_or_default();
        Ok((entries, URL_SAFE_NO_PAD.encode(token)))
    }

    async fn start_backup(&self) -> Result<Page, Error> {
        let (time, mut domains) = (self.limiter.store.now(), Vec::new());
        for records in self.limiter.clients.all() {
            records.catch_up().await?;
            domains.push(records.domain().to_owned());
        }
        domains.sort();
        Ok((
            vec![BackupEntry::HeadgateBackup {
                version: BACKUP_VERSION,
                time,
                domains,
            }],
            Some(Place::Records {
                domain: String::new(),
                after: None,
            }),
        ))
    }

    fn records_page(&self, from: String, after: Option<ClientId>) -> Result<Page, Error> {
        let (all, active) = (self.limiter.clients.all(), self.limiter.active()?);
        let Some(records) = all
            .iter()
            .filter(|records| *records.domain() >= *from)
            .min_by_key(|records| records.domain())
        else {
            return Ok((
                Vec::new(),
                Some(Place::Ledger {
                    id: LedgerId::default(),
                }),
            ));
        };
        let (domain, mut entries, mut bytes) = (records.domain().to_owned(), Vec::new(), 0);
        let settings = active.rules.clients_or_secrets(domain.as_bytes());
        for mut item in records
            .items_after(after.filter(|_| domain == from))
            .filter(|item| !item.is_tombstone())
        {
            // Here, in rows and in events, a key may have become secret since its value was stored.
            if let Content::Client(name, _) = &mut item.content
                && settings.is_secret_key(name.key.as_bytes())
            {
                name.value = None;
            }
            let stored = STANDARD.encode(item.encode());
            bytes += stored.len();
            entries.push(BackupEntry::Record {
                domain: domain.clone(),
                id: item.id.to_string(),
                stored,
            });
            if entries.len() == RECORDS_PER_PAGE || bytes > MAX_PAGE_BYTES {
                return Ok((
                    entries,
                    Some(Place::Records {
                        domain,
                        after: Some(item.id.0),
                    }),
                ));
            }
        }
        Ok((
            entries,
            Some(Place::Records {
                domain: domain + "\0",
                after: None,
            }),
        ))
    }

    async fn ledger_page(&self, from: LedgerId) -> Result<Page, Error> {
        let (ledgers, time) = (&self.limiter.ledgers, self.limiter.store.now());
        ledgers.catch_up().await?;
        let next = Book::read_current(&self.limiter.store)
            .await?
            .into_iter()
            .find(|book| book.id() >= from);
        let Some(book) = (match next {
            Some(book) => ledgers.book(book.id()).await?,
            None => None,
        }) else {
            return Ok((
                Vec::new(),
                Some(Place::Events {
                    domain: String::new(),
                    first: 0,
                }),
            ));
        };
        let mut gaps = ledgers.coverage(&book).await?.gaps;
        gaps.retain(|gap| (gap.cause, gap.from) != (GapCause::Began, 0));
        let entry = BackupEntry::Ledger {
            stored: STANDARD.encode(book.encode_to_vec()),
            gaps,
            time,
        };
        Ok((
            vec![entry],
            Some(Place::Rows {
                id: book.id(),
                partition: 0,
                cursor: Vec::new(),
            }),
        ))
    }

    async fn rows_page(
        &self,
        id: LedgerId,
        partition: usize,
        cursor: Vec<u8>,
    ) -> Result<Page, Error> {
        let book = Book::read(&self.limiter.store, id).await?.ok_or_else(|| {
            Error::NotFound("a ledger has gone while it was being backed up".into())
        })?;
        let page = self
            .limiter
            .store
            .tables
            .scan(&book.table(partition), cursor.into())
            .await?;
        let rows = page
            .fields
            .into_iter()
            .filter(|(field, _)| field.len() == size_of::<RowId>());
        let entry = |(field, row): (Bytes, _)| BackupEntry::Row {
            domain: book.domain.clone(),
            limit: book.name.clone(),
            stored: STANDARD.encode([field, masked_row(&book, row)].concat()),
        };
        let next = match page.next {
            Some(cursor) => Place::Rows {
                id,
                partition,
                cursor: cursor.into(),
            },
            None if partition + 1 < PARTITIONS => Place::Rows {
                id,
                partition: partition + 1,
                cursor: Vec::new(),
            },
            None => Place::Ledger { id: following(id) },
        };
        Ok((rows.map(entry).collect(), Some(next)))
    }

    async fn events_page(&self, from: String, first: u64) -> Result<Page, Error> {
        let events = &self.limiter.events;
        let Some(domain) = events
            .domains()
            .await?
            .into_iter()
            .filter(|domain| *domain >= from)
            .min()
        else {
            return Ok((Vec::new(), None));
        };
        let span = events.span(&domain).await?;
        let (page, first) = events
            .read(&domain, if domain == from { first } else { 0 }, span)
            .await?;
        let active = self.limiter.active()?;
        let entries = page
            .into_iter()
            .map(|(_, mut event)| {
                mask(
                    &mut event,
                    active.rules.clients_or_secrets(domain.as_bytes()),
                );
                BackupEntry::Event {
                    domain: domain.clone(),
                    event,
                }
            })
            .collect();
        Ok((
            entries,
            Some(if first < span.next {
                Place::Events { domain, first }
            } else {
                Place::Events {
                    domain: domain + "\0",
                    first: 0,
                }
            }),
        ))
    }
}

fn masked_row(book: &Book, stored: Bytes) -> Bytes {
    let Some(mut row) = Row::decode(stored.clone()).filter(|_| !book.secret_keys.is_empty()) else {
        return stored;
    };
    let (name, _) = RowName::in_header(&row.header);
    let subject = &row.header[..row.header.len() - name.0.len()];
    row.header = [subject, &name.masked(|key| book.is_secret_key(key)).0]
        .concat()
        .into();
    row.encode()
}

/// The ID that comes next in their order.
fn following(mut id: LedgerId) -> LedgerId {
    for byte in id.iter_mut().rev() {
        *byte = byte.wrapping_add(1);
        if *byte != 0 {
            break;
        }
    }
    id
}
