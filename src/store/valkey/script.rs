//! How a Lua script is run.

use bytes::Bytes;

use super::connection::{Asking, CommandError, Connection, Value};

pub struct Script {
    source: Bytes,
    /// The SHA-1 of the source in hexadecimal, by which the server knows the script.
    digest: Bytes,
}

impl Script {
    pub fn new(source: impl Into<Bytes>) -> Self {
        let source = source.into();
        let digest = ring::digest::digest(&ring::digest::SHA1_FOR_LEGACY_USE_ONLY, &source);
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
                    .call_with(asking, "EVAL", after(Value::Bytes(self.source.clone())))
                    .await
            }
            reply => reply,
        }
    }
}
