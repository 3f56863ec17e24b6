//! A change to one client's record, and the checks that it must pass.

use std::fmt;
use std::sync::Arc;

use ahash::{AHashMap, AHashSet};

use super::Error;
use super::record::{Grant, Name, OwnSize, Record, Terms};
use super::table::Table;
use crate::algorithm::{BillingDay, MAX_WINDOW};
use crate::bounds::MAX_RECORD_ITEMS;
use crate::rules::{ClientId, ClientSettings, correction, show_descriptor};
use crate::time::{Micros, SECOND};

pub const MAX_VALUE_BYTES: usize = 512;
const MAX_NOTE_BYTES: usize = 512;
/// A time that is this little in the past was meant as now.
const JUST_NOW: Micros = 60 * SECOND;
/// The key under which Envoy sends a network as one client.
const MASKED_ADDRESS_KEY: &str = "masked_remote_address";

/// How a caller names a client: by its value, or by its ID.
#[derive(Clone, Debug, Default)]
pub struct ClientRef {
    pub key: String,
    pub value: Option<String>,
    pub id: Option<ClientId>,
}

/// The fields to set. The record keeps all others.
#[derive(Clone, Debug, Default)]
pub struct Change {
    pub client: ClientRef,
    pub plan: Option<String>,
    pub sizes: Vec<OwnSize>,
    pub blocked: Option<bool>,
    pub blocked_until: Option<Micros>,
    pub billing_day: Option<u32>,
    pub period_start: Option<Micros>,
    pub note: Option<String>,
    /// The fields to remove first, such as `plan` or `sizes.calls`.
    pub clear: Vec<String>,
    /// It is set for an exported record, which replaces the stored one whole.
    pub restores: Option<Restored>,
}

/// The parts of a record that only an import can set.
#[derive(Clone, Debug, Default)]
pub struct Restored {
    pub grants: Vec<Grant>,
    pub billing_day_changed: Option<Micros>,
}

impl ClientRef {
    /// The client as a message or a log may show it.
    pub fn shown(&self, settings: &ClientSettings) -> String {
        let key = self.key.as_bytes();
        // A misspelt key may be meant for a secret one.
        let is_secret = settings.is_secret_key(key)
            || !(settings.is_client_key(key) || settings.secret_keys.is_empty());
        let value = match (&self.value, self.id) {
            (Some(value), _) if !is_secret => value.clone(),
            (Some(value), _) => settings.id_of((key, value.as_bytes())).to_string(),
            (None, Some(id)) => id.to_string(),
            (None, None) => String::new(),
        };
        show_descriptor([(key, value.as_bytes())].into_iter())
    }

    pub fn invalid(
        &self,
        settings: &ClientSettings,
        field: &str,
        cause: impl fmt::Display,
    ) -> Error {
        Error::Invalid(format!(
            "client {}: `{field}`: {cause}",
            self.shown(settings)
        ))
    }

    /// The client's ID, and its name if this says enough to make a record.
    pub(super) fn resolve(
        &self,
        settings: &ClientSettings,
        table: &Table,
    ) -> Result<(ClientId, Option<Name>), Error> {
        let key = self.key.as_bytes();
        let is_id_alone = key.is_empty() && self.value.is_none() && self.id.is_some();
        if !settings.is_client_key(key) && !is_id_alone {
            let keys: Vec<_> = settings.client_keys.iter().map(|key| &**key).collect();
            let cause = format!(
                "it is not one of the domain's `client_keys`; {}",
                correction(&self.key, &keys)
            );
            return Err(self.invalid(settings, "key", cause));
        }
        let name = |value: Option<&String>| {
            let value = value.filter(|_| !settings.is_secret_key(key)).cloned();
            Some(Name {
                key: self.key.clone(),
                value,
            })
        };
        let Some(value) = &self.value else {
            let id = self
                .id
                .ok_or_else(|| self.invalid(settings, "value", "give it, or `id`"))?;
            return Ok((id, name(None).filter(|_| !key.is_empty())));
        };
        if let Some(id) = table.id_written_as(key, value.as_bytes()) {
            return Ok((id, None));
        }
        if value.len() > MAX_VALUE_BYTES && !settings.is_secret_key(key) {
            return Err(self.invalid(
                settings,
                "value",
                format_args!("it may have at most {MAX_VALUE_BYTES} bytes"),
            ));
        }
        // A record keeps the spelling that it was stored or exported with.
        let as_given = ClientId::of(key, value.as_bytes());
        if self.id == Some(as_given) || (self.id.is_none() && table.terms(as_given).is_some()) {
            return Ok((as_given, name(Some(value))));
        }
        let value = self.canonical_value(value, settings)?;
        let id = ClientId::of(key, value.as_bytes());
        if self.id.is_some_and(|given| given != id) {
            return Err(self.invalid(settings, "id", "it is not the ID of this key and value"));
        }
        Ok((id, name(Some(&value))))
    }

    /// The value as calls are matched against it. One that no call is likely to match is refused.
    fn canonical_value(&self, value: &str, settings: &ClientSettings) -> Result<String, Error> {
        let spelling = settings.spelling(self.key.as_bytes());
        let canonical = spelling.canonical(value.as_bytes());
        let text = String::from_utf8_lossy(&canonical);
        if text.is_empty() {
            return Err(self.invalid(settings, "value", "it is empty"));
        }
        if text.trim() != text {
            return Err(self.invalid(settings, "value", "it has a space at its start or its end"));
        }
        if self.key != MASKED_ADDRESS_KEY
            && let Some(network) = spelling.network_of_many(&canonical)
        {
            let cause = format!(
                "it is a network of many clients; write the rule `{{key: {}, cidr: \"{network}\", deny: true}}` \
             instead, or give that rule a limit",
                self.key
            );
            return Err(self.invalid(settings, "value", cause));
        }
        Ok(text.into_owned())
    }
}

impl Table {
    /// The ID that `value` spells, if a record of this key has it. An ID is accepted in the place of a value.
    pub fn id_written_as(&self, key: &[u8], value: &[u8]) -> Option<ClientId> {
        let id = ClientId::parse(value)?;
        self.get(id)
            .filter(|record| record.name.key.as_bytes() == key)
            .map(|_| id)
    }
}

impl Change {
    /// Checks the change against the rules and the client's `current` terms. An exported record may name a limit
    /// that the rules have since lost, and may have ended.
    pub(super) fn check(
        &self,
        settings: &ClientSettings,
        current: Option<&Terms>,
        now: Micros,
    ) -> Result<(), Error> {
        let invalid = |field: &str, cause: &str| Err(self.client.invalid(settings, field, cause));
        let is_restored = self.restores.is_some();
        let has_passed = |end: Option<Micros>| !is_restored && end.is_some_and(|end| end <= now);
        let keeps_plan = is_restored && current.is_some_and(|terms| terms.plan == self.plan);
        if let Some(plan) = &self.plan
            && settings.plan(plan).is_none()
            && !keeps_plan
        {
            return invalid(
                "plan",
                &unknown("plan", plan, settings.plans.keys().map(|name| &**name)),
            );
        }
        if self.sizes.len() > MAX_RECORD_ITEMS {
            return invalid(
                "sizes",
                &format!("a record may have at most {MAX_RECORD_ITEMS}"),
            );
        }
        if has_passed(self.blocked_until) {
            return invalid("blocked_until", "it is in the past");
        }
        for size in &self.sizes {
            let field = format!("sizes.{}", size.limit);
            if has_passed(size.until) {
                return invalid(&format!("{field}.until"), "it is in the past");
            }
            match settings.named_limits.get(&*size.limit) {
                Some(&limit) if let Err(cause) = size.allowance().check(limit) => {
                    return invalid(&field, &cause);
                }
                None if !is_restored => {
                    return invalid(
                        &field,
                        &unknown(
                            "limit",
                            &size.limit,
                            settings.named_limits.keys().map(|name| &**name),
                        ),
                    );
                }
                _ => {}
            }
        }
        if self.blocked == Some(false) && self.blocked_until.is_some() {
            return invalid("blocked_until", "it cannot go with `blocked: false`");
        }
        if has_passed(
            self.period_start
                .map(|start| start.saturating_add(JUST_NOW)),
        ) {
            return invalid("period_start", "it must be now or later");
        }
        if self
            .period_start
            .is_some_and(|start| start > now + MAX_WINDOW)
        {
            return invalid("period_start", "it is over 50 years away");
        }
        if self.period_start.is_some() && self.billing_day.is_some() && !is_restored {
            return invalid("period_start", "it cannot go with `billing_day`");
        }
        if self.billing_day.is_some_and(|day| !(1..=31).contains(&day)) {
            return invalid("billing_day", "it must be from 1 to 31");
        }
        if self
            .note
            .as_ref()
            .is_some_and(|note| note.len() > MAX_NOTE_BYTES)
        {
            return invalid(
                "note",
                &format!("it may have at most {MAX_NOTE_BYTES} bytes"),
            );
        }
        for field in &self.clear {
            if !clear(&mut Terms::default(), field) {
                let cause = format!(
                    "`{field}` is not one of plan, sizes, sizes.NAME, blocked, blocked_until, billing_day, period_start and note"
                );
                return invalid("clear", &cause);
            }
        }
        Ok(())
    }

    pub(super) fn apply(&self, record: &mut Record, now: Micros) {
        let terms = Arc::make_mut(&mut record.terms);
        let before = Terms {
            grants: Vec::new(),
            sizes: Vec::new(),
            plan: None,
            note: None,
            ..*terms
        };
        terms.remove_expired(now);
        if let Some(restored) = &self.restores {
            // A grant was paid for, so one that the export lacks stays.
            let known: AHashMap<_, _> = terms
                .grants
                .iter()
                .map(|grant| (grant.id.clone(), grant.clone()))
                .collect();
            // One that has been revoked since the export stays revoked.
            let as_made = |grant: Grant| match known.get(&grant.id) {
                Some(known) if known.revoked_hits > 0 => known.clone(),
                known => Grant {
                    made: known.map_or(now, |known| known.made),
                    ..grant
                },
            };
            let exported: AHashSet<_> = restored.grants.iter().map(|grant| &grant.id).collect();
            let since = terms
                .grants
                .drain(..)
                .filter(|grant| !exported.contains(&grant.id));
            *terms = Terms {
                grants: restored
                    .grants
                    .iter()
                    .cloned()
                    .map(as_made)
                    .chain(since)
                    .collect(),
                ..Terms::default()
            };
        }
        for field in &self.clear {
            clear(terms, field);
        }

        terms.plan = self.plan.clone().or(terms.plan.take());
        terms.note = self.note.clone().or(terms.note.take());
        terms.billing_day = self.billing_day.or(terms.billing_day);
        terms.add_sizes(&self.sizes);
        match (self.blocked, self.blocked_until) {
            (None, None) => {}
            (Some(false), _) => (terms.blocked, terms.blocked_until) = (false, None),
            (_, until) => terms.block(until),
        }

        self.change_periods(terms, &before, now);
        terms.remove_expired(now);
    }

    /// Notes how the client's periods have changed from those that it had `before`.
    fn change_periods(&self, terms: &mut Terms, before: &Terms, now: Micros) {
        match (self.period_start, self.billing_day) {
            (Some(start), _) if self.restores.is_some() => terms.period_start = Some(start),
            // A repeat must not start one more allowance.
            (Some(start), _)
                if before
                    .period_start
                    .is_some_and(|known| start <= known && known <= now) =>
            {
                terms.period_start = before.period_start
            }
            (Some(start), _) => terms.period_start = Some(start.max(now)),
            (None, Some(_)) => terms.period_start = None,
            (None, None) => {}
        }
        let (day, day_before) = (
            terms.billing_day.unwrap_or(1),
            before.billing_day.unwrap_or(1),
        );
        let has_changed =
            day != day_before || (before.period_start.is_some() && terms.period_start.is_none());
        let exported_change = self
            .restores
            .as_ref()
            .and_then(|restored| restored.billing_day_changed);
        let is_recent = before
            .billing_day_changed
            .is_some_and(|changed| now < changed + BillingDay::CHANGE_MATTERS_FOR);
        if has_changed {
            terms.is_billing_day_undone = is_recent
                && before.earlier_billing_day == Some(day)
                && !before.is_billing_day_undone;
            terms.earlier_billing_day = Some(day_before);
            terms.billing_day_changed = exported_change
                .filter(|_| !terms.is_billing_day_undone)
                .or(Some(now));
        } else {
            (terms.earlier_billing_day, terms.is_billing_day_undone) =
                (before.earlier_billing_day, before.is_billing_day_undone);
            terms.billing_day_changed = exported_change.or(before.billing_day_changed);
        }
    }
}

/// Returns whether a record has such a field.
fn clear(terms: &mut Terms, field: &str) -> bool {
    match field {
        "plan" => terms.plan = None,
        "sizes" => terms.sizes.clear(),
        "blocked" => (terms.blocked, terms.blocked_until) = (false, None),
        "blocked_until" => terms.blocked_until = None,
        "billing_day" => terms.billing_day = None,
        "note" => terms.note = None,
        "period_start" => terms.period_start = None,
        _ => match field.strip_prefix("sizes.") {
            Some(limit) => terms.sizes.retain(|size| size.limit != limit),
            None => return false,
        },
    }
    true
}

/// Says that the domain has no `kind` of thing by this name, and which may be meant.
pub fn unknown<'a>(kind: &str, name: &str, known: impl Iterator<Item = &'a str>) -> String {
    const MAX_SHOWN: usize = 20;
    let mut known: Vec<_> = known.collect();
    known.sort_unstable();
    let name: String = name.chars().take(200).collect();
    if known.is_empty() || known.len() > MAX_SHOWN {
        return format!("the domain has no {kind} named `{name}`");
    }
    format!(
        "the domain has no {kind} named `{name}`; {}",
        correction(&name, &known)
    )
}
