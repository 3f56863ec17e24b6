//! Opens a data file, and refuses one that must not be written.

use std::fs;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use rusqlite::{Connection, ErrorCode};

/// It marks a SQLite file as Headgate's. The bytes spell `HDGT`.
const APPLICATION_ID: i32 = 0x4844_4754;
/// The version of the stored form.
const VERSION: i32 = 1;
/// A process that is stopping may hold the file for this much longer.
const LOCK_WAIT: Duration = Duration::from_secs(2);
const SCHEMA: &str = "CREATE TABLE fields (table_name TEXT NOT NULL, field BLOB NOT NULL, value BLOB NOT NULL, PRIMARY KEY (table_name, field)) WITHOUT ROWID";

/// A database that stands in until the file is needed.
pub fn in_memory() -> rusqlite::Result<Connection> {
    let connection = Connection::open_in_memory()?;
    connection.execute_batch(SCHEMA)?;
    Ok(connection)
}

/// Opens the file, or makes it, and keeps every other process out of it.
pub fn open(path: &Path) -> anyhow::Result<Connection> {
    const ELSEWHERE: &str =
        "Give --data-dir a folder that can be written, or name another store with --store";
    let created = path
        .parent()
        .map_or(Ok(()), fs::create_dir_all)
        .and_then(|()| {
            // It holds clients' values, so only its owner may read it.
            fs::OpenOptions::new()
                .append(true)
                .create(true)
                .mode(0o600)
                .open(path)
                .map(drop)
        });
    created.map_err(|error| anyhow!("cannot write {}: {error}. {ELSEWHERE}", path.display()))?;
    prepare(path).map_err(|error| {
        let remedy = match error
            .downcast_ref()
            .and_then(rusqlite::Error::sqlite_error_code)
        {
            Some(ErrorCode::DatabaseBusy) => {
                "Another process has it. Give each server its own --data-dir, or share a Valkey with --store"
            }
            Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt) => DAMAGED,
            Some(ErrorCode::DiskFull) => "Free some space on its disk",
            Some(_) => ELSEWHERE,
            None => "It was left as it is",
        };
        // SQLite's own errors repeat themselves in their sources.
        let causes: Vec<_> = error
            .chain()
            .filter(|cause| !cause.is::<rusqlite::ffi::Error>())
            .map(ToString::to_string)
            .collect();
        anyhow!(
            "cannot use {}: {}. {remedy}",
            path.display(),
            causes.join(": ")
        )
    })
}

const DAMAGED: &str = "It is damaged, and was left as it is. Move it away, and restore a backup";

fn prepare(path: &Path) -> anyhow::Result<Connection> {
    let connection = Connection::open(path)?;
    connection.busy_timeout(LOCK_WAIT)?;
    connection.pragma_update(None, "locking_mode", "EXCLUSIVE")?;
    let number = |pragma| connection.pragma_query_value(None, pragma, |row| row.get::<_, i32>(0));
    let is_new = number("schema_version")? == 0;
    ensure!(
        is_new || number("application_id")? == APPLICATION_ID,
        "it is the database of another program"
    );
    let version = number("user_version")?;
    ensure!(
        version <= VERSION,
        "it has format {version}, from a newer Headgate, and this one reads format {VERSION}"
    );
    let verdict: String = connection.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
    if verdict != "ok" {
        return Err(rusqlite::Error::SqliteFailure(
            rusqlite::ffi::Error::new(rusqlite::ffi::SQLITE_CORRUPT),
            Some(verdict),
        )
        .into());
    }
    // What is deleted is overwritten, so that an erased value does not stay in a free page.
    connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON; PRAGMA cache_size = -32000;
        PRAGMA wal_autocheckpoint = 8000; PRAGMA journal_size_limit = 67108864")?;
    let schema = if is_new { SCHEMA } else { "" };
    connection
        .execute_batch(&format!(
            "BEGIN IMMEDIATE; {schema}; PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {VERSION}; COMMIT"
        ))
        .context("cannot write to it")?;
    Ok(connection)
}
