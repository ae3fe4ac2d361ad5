//! One child process of `rouse run`, which is either Envoy or the coordinator. The supervisor
//! starts, restarts and stops both through this module, which runs each as a [`Detached`] process.

use std::{ffi::OsString, io::Write, path::PathBuf, process::Stdio, time::Duration};

use anyhow::Context;
use rouse_system::{Detached, printable};
use rustix::process::Signal;
use tokio::{
    process::Command,
    time::{Instant, sleep_until, timeout},
};
use tracing_appender::non_blocking::NonBlocking;

/// The least time between two starts, so that a process that fails at once is not restarted in a
/// tight loop.
const LEAST_LIFE: Duration = Duration::from_secs(1);

/// A program that the supervisor keeps running, with its current process if it has one.
pub struct SupervisedProcess {
    /// The name in messages, which is also the stem of the process's `.pid` and `.out` files in the
    /// current folder.
    pub name: &'static str,
    pub program: PathBuf,
    pub arguments: Vec<OsString>,
    /// The process's working directory.
    pub dir: PathBuf,
    /// The text that is put before each line of the process's output.
    pub prefix: &'static str,
    /// The run's standard output, which drops lines instead of blocking.
    pub console: NonBlocking,
    /// The last process. It stays set after the process has ended, and is `None` before the first
    /// start and after a failed restart.
    pub running: Option<Detached>,
    /// When a start was last tried.
    pub started: Instant,
}

impl SupervisedProcess {
    /// Takes over a process that has outlived the last run, and returns whether there was one.
    pub fn adopt(&mut self) -> bool {
        self.running = Detached::adopt(self.name.as_ref(), self.printer());
        self.running.is_some()
    }

    /// Starts a new process, whose output is copied to the console.
    pub fn start(&mut self) -> anyhow::Result<()> {
        self.started = Instant::now();
        let mut command = Command::new(&self.program);
        // The process gets a group of its own, so that Ctrl-C reaches only the supervisor, which
        // stops things in order.
        command.args(&self.arguments).current_dir(&self.dir).stdin(Stdio::null()).process_group(0);
        // A program that inherited this variable would report its own state as the whole service's.
        command.env_remove("NOTIFY_SOCKET");
        let started = Detached::spawn(self.name.as_ref(), command, self.printer());
        let (process, _) =
            started.with_context(|| format!("cannot run {}", self.program.display()))?;
        self.running = Some(process);
        Ok(())
    }

    /// Sends a signal to the process, if it is running.
    pub fn signal(&self, signal: Signal) {
        if let Some(process) = &self.running {
            process.signal(signal);
        }
    }

    /// Waits until no process is running, and returns a message that says how the last one ended.
    pub async fn until_ended(&self) -> String {
        match &self.running {
            Some(process) => format!("{} {}", self.name, process.until_ended().await),
            None => format!("{} is not running", self.name),
        }
    }

    /// Waits until the process has ended and may be started again, and returns how it ended.
    pub async fn until_due(&self) -> String {
        let how = self.until_ended().await;
        sleep_until(self.started + LEAST_LIFE).await;
        how
    }

    /// Prints `cause`, and starts the process again. A failure is only printed, and
    /// [`Self::until_due`] then lets the caller try again after a pause.
    pub fn restart(&mut self, cause: &str) {
        self.say(&format!("rouse: {cause}; starting it again"));
        if let Err(error) = self.start() {
            self.running = None;
            self.say(&format!("rouse: {error:#}"));
        }
    }

    /// Sends SIGTERM and waits for the process to end. After `grace_period`, it is killed.
    pub async fn stop(&self, grace_period: Duration) {
        self.signal(Signal::TERM);
        if timeout(grace_period, self.until_ended()).await.is_err() {
            self.kill().await;
        }
    }

    /// Sends SIGKILL and waits for the process to end.
    pub async fn kill(&self) {
        self.signal(Signal::KILL);
        self.until_ended().await;
    }

    /// Prints a line of the supervisor's own to the console, with no prefix.
    pub fn say(&self, text: &str) {
        let _ = self.console.clone().write_all(format!("{text}\n").as_bytes());
    }

    fn printer(&self) -> impl FnMut(&str) + use<> {
        let (mut console, prefix) = (self.console.clone(), self.prefix);
        move |line| _ = console.write_all(format!("{prefix}{}\n", printable(line)).as_bytes())
    }
}
