//! Envoy or the coordinator, as a run keeps it going.

use std::{ffi::OsString, io::Write, path::PathBuf, process::Stdio, time::Duration};

use anyhow::Context;
use rustix::process::Signal;
use tokio::{
    process::Command,
    time::{Instant, sleep, timeout},
};
use tracing_appender::non_blocking::NonBlocking;

use crate::{output::printable, process::Detached};

/// One that ends sooner than this is started again only once this has passed.
const LEAST_LIFE: Duration = Duration::from_secs(1);

pub struct Child {
    /// Also that of its files, in the current folder.
    pub name: &'static str,
    pub program: PathBuf,
    pub arguments: Vec<OsString>,
    pub dir: PathBuf,
    /// For each line of its output.
    pub prefix: &'static str,
    pub console: NonBlocking,
    pub running: Option<(Detached, Instant)>,
}

impl Child {
    /// Takes over one that has outlived the last run.
    pub fn adopt(&mut self) -> bool {
        self.running =
            Detached::adopt(self.name.as_ref(), self.printer()).map(|it| (it, Instant::now()));
        self.running.is_some()
    }

    pub fn start(&mut self) -> anyhow::Result<()> {
        let mut command = Command::new(&self.program);
        // In a group of its own, so that Ctrl-C reaches only the run, which stops things in order.
        command.args(&self.arguments).current_dir(&self.dir).stdin(Stdio::null()).process_group(0);
        let started = Detached::spawn(self.name.as_ref(), command, self.printer());
        let (process, _) =
            started.with_context(|| format!("cannot run {}", self.program.display()))?;
        self.running = Some((process, Instant::now()));
        Ok(())
    }

    pub fn signal(&self, signal: Signal) {
        if let Some((process, _)) = &self.running {
            process.signal(signal);
        }
    }

    pub async fn until_ended(&self) -> String {
        match &self.running {
            Some((process, _)) => format!("{} {}", self.name, process.until_ended().await),
            None => format!("{} is not running", self.name),
        }
    }

    /// Returns when it has ended, and may be started again.
    pub async fn until_due(&self) -> String {
        let how = self.until_ended().await;
        let life = self.running.as_ref().map_or(Duration::ZERO, |(_, started)| started.elapsed());
        sleep(LEAST_LIFE.saturating_sub(life)).await;
        how
    }

    pub fn restart(&mut self, cause: &str) {
        self.say(&format!("rouse: {cause}; starting it again"));
        if let Err(error) = self.start() {
            self.running = None;
            self.say(&format!("rouse: {error:#}"));
        }
    }

    /// After `patience`, it is killed.
    pub async fn stop(&self, patience: Duration) {
        self.signal(Signal::TERM);
        if timeout(patience, self.until_ended()).await.is_err() {
            self.kill().await;
        }
    }

    pub async fn kill(&self) {
        self.signal(Signal::KILL);
        self.until_ended().await;
    }

    pub fn say(&self, text: &str) {
        let _ = self.console.clone().write_all(format!("{text}\n").as_bytes());
    }

    fn printer(&self) -> impl FnMut(&str) + use<> {
        let (mut console, prefix) = (self.console.clone(), self.prefix);
        move |line| _ = console.write_all(format!("{prefix}{}\n", printable(line)).as_bytes())
    }
}
