//! A real Valkey or Redis server.

use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use super::process::{Process, free_port, output};

pub const VALKEY: &str = "valkey-server";
pub const REDIS: &str = "redis-server";

/// One server, which saves nothing unless its arguments say so.
pub struct Valkey {
    pub process: Process,
    pub port: u16,
    command: Command,
    folder: TempDir,
}

impl Valkey {
    pub async fn start() -> Self {
        Self::start_with(VALKEY, &[]).await
    }

    pub async fn start_with(program: &str, args: &[&str]) -> Self {
        Self::start_on(free_port(), program, args).await
    }

    /// `args` come last, so they replace the defaults. Something must end up listening on `port`.
    pub async fn start_on(port: u16, program: &str, args: &[&str]) -> Self {
        let folder = TempDir::new().unwrap();
        let mut command = Command::new(program);
        command.current_dir(&folder).args(["--bind", "127.0.0.1", "--port", &port.to_string(), "--save", ""]);
        let process = Process::spawn(command.args(args));
        process.listening(port).await;
        Self { process, port, command, folder }
    }

    /// Kills the server if it is running, and starts it again on the same port and folder.
    pub async fn restart(&mut self) {
        self.process.kill();
        self.process = Process::spawn(&mut self.command);
        self.process.listening(self.port).await;
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.address())
    }

    /// Runs valkey-cli against this server. `args` may start with its options.
    pub fn cli(&self, args: &[&str]) -> String {
        cli(self.port, args)
    }
}

/// Runs valkey-cli against a loopback port, and returns what it prints, error replies included.
pub fn cli(port: u16, args: &[&str]) -> String {
    output(Command::new("valkey-cli").args(["-h", "127.0.0.1", "-p", &port.to_string()]).args(args))
}
