//! Child processes by name, each with a log file.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::{Context, anyhow};
use futures_util::future::select_all;
use tempfile::TempDir;
use tokio::process::{Child, Command};

const LOG_LINES_SHOWN: usize = 10;

pub struct Servers {
    running: BTreeMap<&'static str, Child>,
    folder: TempDir,
}

impl Servers {
    pub fn new() -> anyhow::Result<Self> {
        Ok(Self { running: BTreeMap::new(), folder: TempDir::with_prefix("rouse-demo-")? })
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn start(&mut self, name: &'static str, command: &mut Command) -> anyhow::Result<()> {
        let log = File::options().create(true).append(true).open(self.log(name))?;
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).kill_on_drop(true);
        let child = command.spawn().with_context(|| {
            format!(
                "cannot run {}; `make demo` installs it",
                command.as_std().get_program().display()
            )
        })?;
        self.running.insert(name, child);
        Ok(())
    }

    pub fn pid(&self, name: &str) -> Option<u32> {
        self.running.get(name)?.id()
    }

    /// With SIGKILL.
    pub async fn kill(&mut self, name: &str) -> anyhow::Result<()> {
        Ok(self.running.get_mut(name).context("no such server")?.kill().await?)
    }

    pub async fn kill_all(&mut self) {
        for child in self.running.values_mut() {
            let _ = child.kill().await;
        }
    }

    /// Waits for the first exit, and says whose it was.
    pub async fn next_exit(&mut self) -> (&'static str, anyhow::Error) {
        let exits = self.running.iter_mut();
        let exits = exits.map(|(name, child)| Box::pin(async { (*name, child.wait().await) }));
        match select_all(exits).await.0 {
            (name, Ok(status)) => (name, anyhow!("{name} stopped ({status})")),
            (name, Err(error)) => (name, error.into()),
        }
    }

    pub fn forget(&mut self, name: &str) {
        self.running.remove(name);
    }

    pub fn print_logs(&self) {
        for name in self.running.keys() {
            let log = fs::read_to_string(self.log(name)).unwrap_or_default();
            for line in log.lines().skip(log.lines().count().saturating_sub(LOG_LINES_SHOWN)) {
                eprintln!("{name} | {line}");
            }
        }
    }

    fn log(&self, name: &str) -> PathBuf {
        self.folder().join(name).with_extension("log")
    }
}
