//! Tables in SQLite. One thread has the connection, and commits together all the work that is waiting.

use std::sync::mpsc;

use ahash::AHashMap;
use bytes::Bytes;
use rusqlite::{Connection, OptionalExtension, params};
use tokio::sync::oneshot;

use crate::store::billing::MAX_ROWS;
use crate::store::local::{LocalTables, Transaction};
use crate::store::{Answer, Cause, Failure, Field};

/// It does its work, and returns what gives the answer once that is committed, or has failed to be.
type Job = Box<dyn FnOnce(&mut Database) -> Box<dyn FnOnce(Result<(), Failure>)> + Send>;

enum Order {
    Run(Job),
    /// Go on with this connection.
    Use(Connection),
    /// Empty the write-ahead log, which has older forms of pages.
    Scrub(oneshot::Sender<Result<(), Failure>>),
    /// Close the file, and then say so.
    Close(oneshot::Sender<()>),
}

/// Clones share the connection.
#[derive(Clone)]
pub struct SqliteTables(mpsc::Sender<Order>);

struct Database {
    connection: Connection,
    /// How many fields each table has that was asked for its room.
    lengths: AHashMap<String, usize>,
}

impl SqliteTables {
    pub fn start(connection: Connection) -> std::io::Result<Self> {
        let (sender, orders) = mpsc::channel();
        std::thread::Builder::new()
            .name("data-file".into())
            .spawn(move || serve(connection, &orders))?;
        Ok(Self(sender))
    }

    pub fn switch_to(&self, connection: Connection) {
        let _ = self.0.send(Order::Use(connection));
    }

    /// Closing moves all of the write-ahead log into the file, and removes the log.
    pub async fn close(&self) {
        let (closed, is_closed) = oneshot::channel();
        let _ = self.0.send(Order::Close(closed));
        let _ = is_closed.await;
    }
}

fn serve(connection: Connection, orders: &mpsc::Receiver<Order>) {
    let mut database = Database {
        connection,
        lengths: AHashMap::new(),
    };
    while let Ok(first) = orders.recv() {
        let mut jobs = Vec::new();
        for order in [first].into_iter().chain(orders.try_iter()) {
            match order {
                Order::Run(job) => jobs.push(job),
                Order::Use(connection) => {
                    database.commit(std::mem::take(&mut jobs));
                    database = Database {
                        connection,
                        lengths: AHashMap::new(),
                    };
                }
                Order::Scrub(done) => {
                    database.commit(std::mem::take(&mut jobs));
                    let _ = done.send(
                        database
                            .connection
                            .execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")
                            .map_err(failure),
                    );
                }
                Order::Close(closed) => {
                    database.commit(jobs);
                    drop(database);
                    return closed.send(()).unwrap_or_default();
                }
            }
        }
        database.commit(jobs);
    }
}

impl Database {
    /// All the jobs take effect, or none.
    fn commit(&mut self, jobs: Vec<Job>) {
        let mut outcome = self.connection.execute_batch("BEGIN").map_err(failure);
        let mut answers = Vec::with_capacity(jobs.len());
        for job in jobs {
            // After an error, SQLite may have rolled back, and the next write would then stand alone.
            if self.connection.is_autocommit() {
                outcome = outcome.and(Err(
                    Cause::Rejected.because("the data file could not be written")
                ));
                let _ = self.connection.execute_batch("BEGIN");
            }
            answers.push(job(self));
        }
        let outcome =
            outcome.and_then(|()| self.connection.execute_batch("COMMIT").map_err(failure));
        if outcome.is_err() {
            let _ = self.connection.execute_batch("ROLLBACK");
            self.lengths.clear();
        }
        for answer in answers {
            answer(outcome.clone());
        }
    }

    fn execute(&self, sql: &str, values: impl rusqlite::Params) -> Result<usize, Failure> {
        self.connection
            .prepare_cached(sql)
            .and_then(|mut statement| statement.execute(values))
            .map_err(failure)
    }
}

impl LocalTables for SqliteTables {
    fn scrub(&self) -> Answer<'_, ()> {
        let (done, is_done) = oneshot::channel();
        let _ = self.0.send(Order::Scrub(done));
        answer_of(is_done)
    }
    fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut dyn Transaction) -> Result<T, Failure> + Send + 'static,
    ) -> Answer<'_, T> {
        let (answer, answered) = oneshot::channel();
        let job: Job = Box::new(|database| {
            let result = work(database);
            if result.is_err() {
                let _ = database.connection.execute_batch("ROLLBACK");
            }
            Box::new(|committed| {
                drop(answer.send(result.and_then(|output| committed.map(|()| output))))
            })
        });
        let _ = self.0.send(Order::Run(job));
        answer_of(answered)
    }
}

fn answer_of<T: Send + 'static>(
    answered: oneshot::Receiver<Result<T, Failure>>,
) -> Answer<'static, T> {
    Box::pin(async {
        answered
            .await
            .unwrap_or_else(|_| Err(Cause::Down.because("the data file is closed")))
    })
}

impl Transaction for Database {
    fn get(&mut self, table: &str, field: &[u8]) -> Result<Bytes, Failure> {
        let mut select = self
            .connection
            .prepare_cached("SELECT value FROM fields WHERE table_name = ? AND field = ?")
            .map_err(failure)?;
        let value: Option<Vec<u8>> = select
            .query_row(params![table, field], |row| row.get(0))
            .optional()
            .map_err(failure)?;
        Ok(value.unwrap_or_default().into())
    }

    fn range(&mut self, table: &str, first: &[u8], count: usize) -> Result<Vec<Field>, Failure> {
        let mut select = self
            .connection
            .prepare_cached("SELECT field, value FROM fields WHERE table_name = ? AND field >= ? ORDER BY field")
            .map_err(failure)?;
        let fields = select.query_map(params![table, first], |row| {
            Ok((
                row.get::<_, Vec<u8>>(0)?.into(),
                row.get::<_, Vec<u8>>(1)?.into(),
            ))
        });
        fields
            .and_then(|fields| fields.take(count).collect())
            .map_err(failure)
    }

    fn put(&mut self, table: &str, field: &[u8], value: &[u8]) -> Result<(), Failure> {
        let growth = if value.is_empty() {
            -(self.execute(
                "DELETE FROM fields WHERE table_name = ? AND field = ?",
                params![table, field],
            )? as isize)
        } else if self.execute(
            "UPDATE fields SET value = ? WHERE table_name = ? AND field = ?",
            params![value, table, field],
        )? == 0
        {
            self.execute(
                "INSERT INTO fields VALUES (?, ?, ?)",
                params![table, field, value],
            )? as isize
        } else {
            return Ok(());
        };
        if let Some(length) = self.lengths.get_mut(table) {
            *length = length.saturating_add_signed(growth);
        }
        Ok(())
    }

    fn room(&mut self, table: &str) -> Result<usize, Failure> {
        if !self.lengths.contains_key(table) {
            let length: u32 = self
                .connection
                .query_row(
                    "SELECT count(*) FROM fields WHERE table_name = ?",
                    [table],
                    |row| row.get(0),
                )
                .map_err(failure)?;
            self.lengths.insert(table.into(), length as usize);
        }
        Ok(MAX_ROWS.saturating_sub(self.lengths[table]))
    }
}

fn failure(error: rusqlite::Error) -> Failure {
    Cause::Rejected.because(format_args!("the data file: {error}"))
}
