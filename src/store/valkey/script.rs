//! How a Lua script is run, and the arguments that the counting scripts start with.

use bytes::{BufMut, Bytes, BytesMut};

use super::connection::{Asking, CommandError, Connection, Value};
use crate::store::Readings;
use crate::time::Micros;

pub struct Script {
    source: &'static str,
    /// The SHA-1 of the source in hexadecimal, by which the server knows the script.
    digest: Bytes,
}

/// What the counting scripts are told of their store. `lua/common.lua` reads it.
#[derive(Clone, Copy)]
pub struct Header {
    /// Replaces the store's own time.
    pub time: Option<Micros>,
    /// How long to keep a key after it has stopped mattering.
    pub expiry_margin: Micros,
    pub has_pxat: bool,
    /// How many of the keys are counters.
    pub counters: usize,
}

/// A job's readings, or the position of a key that the script would not use, and why.
pub type Decoded = Result<Readings, (usize, Unusable)>;

/// Why a script would not use a key. The numbers are those of `lua/common.lua` and `lua/checks.lua`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unusable {
    Malformed = 1,
    /// The key's slot has left this primary, or is leaving it.
    NotLocal = 2,
    /// The store refuses the commands for a hash, which ledgers and reservations are.
    Refused = 3,
}

impl Script {
    pub fn new(source: &'static str) -> Self {
        let digest =
            ring::digest::digest(&ring::digest::SHA1_FOR_LEGACY_USE_ONLY, source.as_bytes());
        let hexadecimal: String = digest
            .as_ref()
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect();
        Self {
            source,
            digest: hexadecimal.into(),
        }
    }

    /// Runs the script. The first `declared` of `arguments` are its declared keys.
    pub async fn run(
        &self,
        connection: &Connection,
        declared: usize,
        arguments: &[Bytes],
        asking: Asking,
    ) -> Result<Value, CommandError> {
        let after = |script: Value| {
            let arguments = arguments.iter().cloned().map(Value::Bytes);
            [script, Value::Integer(declared as i64)]
                .into_iter()
                .chain(arguments)
                .collect()
        };
        match connection
            .call_with(asking, "EVALSHA", after(Value::Bytes(self.digest.clone())))
            .await
        {
            // The script did not run, so it is safe to send again. The server keeps it for next time.
            Err(error) if error.code() == "NOSCRIPT" => {
                connection
                    .call_with(asking, "EVAL", after(Value::from_static_str(self.source)))
                    .await
            }
            reply => reply,
        }
    }
}

impl Header {
    pub fn encode(self) -> BytesMut {
        let mut header = BytesMut::with_capacity(128);
        header.put_f64_le(self.time.unwrap_or(0) as f64);
        header.put_f64_le((self.expiry_margin / 1000) as f64);
        header.put_u8(self.has_pxat.into());
        header.put_u16_le(self.counters as u16);
        header
    }
}

impl Unusable {
    pub fn from_number(number: u64) -> Option<Self> {
        [Self::Malformed, Self::NotLocal, Self::Refused]
            .into_iter()
            .find(|reason| *reason as u64 == number)
    }
}
