//! `rouse keep`: the parent of one actor's program. It passes the program's output on, and ends
//! only once the program and all that it started have ended.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, PipeReader, Read},
    net::TcpStream,
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::{Command, ExitStatus, Stdio},
    thread,
    time::Duration,
};

use anyhow::Context;
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
    process::{Pid, Signal, WaitOptions, getpid, setsid, wait},
    stdio::stdout,
};
use serde::{Deserialize, Serialize};
use tokio::{
    signal::unix::{self, SignalKind, signal},
    time::timeout,
};

use super::{describe_exit, tree};

/// In the keeper's folder: how the program ended, and a mark that it has been ready.
pub const EXIT_FILE: &str = "exit";
pub const READY_FILE: &str = "ready";
/// Set to 0 for a keeper. Its allocator would otherwise clear huge pages, which delays each start.
pub const HUGE_PAGES: &str = "MIMALLOC_ALLOW_THP";
/// For what a program that has ended by itself leaves behind.
const LEFTOVERS_TIME: Duration = Duration::from_millis(500);
/// Output is slowed to 10,000 lines a second, so that a program cannot swamp the coordinator.
const TIME_PER_LINE: Duration = Duration::from_micros(100);
const BYTES_PER_LINE: usize = 200;
/// After this, output that nobody reads is dropped.
const READER_PATIENCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

/// A program, ready to run.
#[derive(Debug, Hash, Serialize, Deserialize)]
pub struct Invocation {
    pub words: Vec<String>,
    pub dir: PathBuf,
    pub env: BTreeMap<String, String>,
}

/// A keeper reads it from its standard input, and so starts nothing if its parent dies first.
#[derive(Serialize, Deserialize)]
pub struct Orders {
    pub invocation: Invocation,
    pub port: u16,
    pub stop_timeout: Duration,
}

impl Invocation {
    pub fn program(&self) -> &str {
        self.words.first().map_or("", String::as_str)
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(self.program());
        // They may hold Rouse's own passwords.
        for (name, _) in std::env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"ROUSE_") || name == HUGE_PAGES {
                command.env_remove(name);
            }
        }
        command.args(self.words.iter().skip(1)).current_dir(&self.dir);
        command.env("PWD", &self.dir).envs(&self.env).stdin(Stdio::null());
        command
    }
}

pub fn run(folder: &Path) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let how = runtime.block_on(keep(folder)).unwrap_or_else(|error| format!("{error:#}"));
    runtime.shutdown_background();
    Ok(fs::write(folder.join(EXIT_FILE), how)?)
}

async fn keep(folder: &Path) -> anyhow::Result<String> {
    setsid()?;
    #[cfg(target_os = "linux")]
    {
        rustix::process::set_child_subreaper(Some(getpid()))?;
        // The program would inherit that.
        let _ = rustix::thread::disable_transparent_huge_pages(false);
    }
    let mut terminate = signal(SignalKind::terminate())?;
    // A program may signal its whole process group.
    let _ignored = [SignalKind::hangup(), SignalKind::interrupt()].map(signal);
    let changes = signal(SignalKind::child())?;
    let Orders { invocation, port, stop_timeout } = serde_json::from_reader(io::stdin().lock())?;

    let (output, writer) = io::pipe()?;
    let child = invocation.command().stdout(writer.try_clone()?).stderr(writer).spawn();
    let main = child.with_context(|| format!("cannot run `{}`", invocation.program()))?;
    let mut family = Family { main: Pid::from_child(&main), status: None, changes };
    let (stopping, is_stopping) = std::sync::mpsc::channel::<()>();
    let copying = thread::spawn(move || pass_on(output, |time| _ = is_stopping.recv_timeout(time)));

    let ends_by_itself = async {
        family.reap_until(|status| status.is_some()).await;
        let may_be_daemon =
            || !folder.join(READY_FILE).exists() || TcpStream::connect(("localhost", port)).is_ok();
        if family.status.is_some_and(|status| status.success()) && may_be_daemon() {
            family.reap_until(|_| false).await;
        }
    };
    let time = tokio::select! {
        () = ends_by_itself => LEFTOVERS_TIME,
        _ = terminate.recv() => stop_timeout,
    };
    family.end(time).await;
    drop(stopping);
    let copied = tokio::task::spawn_blocking(move || copying.join());
    let _ = timeout(LEFTOVERS_TIME, copied).await;
    Ok(format!("the program {}", family.status.map_or("ended".into(), describe_exit)))
}

/// The program and all of its descendants.
struct Family {
    main: Pid,
    status: Option<ExitStatus>,
    changes: unix::Signal,
}

impl Family {
    /// Or until none is left.
    async fn reap_until(&mut self, is_enough: fn(Option<ExitStatus>) -> bool) {
        while !is_enough(self.status) {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if pid == self.main => {
                    self.status = Some(ExitStatus::from_raw(status.as_raw()));
                }
                Ok(Some(_)) | Err(Errno::INTR) => {}
                Ok(None) => _ = self.changes.recv().await,
                Err(_) => return,
            }
        }
    }

    async fn end(&mut self, mut patience: Duration) {
        let all = tree::descendants(getpid());
        tree::signal(&all, Signal::TERM);
        tree::signal(&all, Signal::CONT);
        while timeout(patience, self.reap_until(|_| false)).await.is_err() {
            tree::signal(&tree::freeze(getpid()), Signal::KILL);
            patience = Duration::from_millis(50);
        }
    }
}

fn pass_on(mut output: PipeReader, pause: impl Fn(Duration)) {
    let mut buffer = [0; 4096];
    while let Ok(size @ 1..) = output.read(&mut buffer) {
        let chunk = &buffer[..size];
        let _ = poll(&mut [PollFd::new(&stdout(), PollFlags::OUT)], Some(&READER_PATIENCE));
        let _ = rustix::io::write(stdout(), chunk);
        let lines = chunk.iter().filter(|byte| **byte == b'\n').count().max(size / BYTES_PER_LINE);
        pause(TIME_PER_LINE * lines as u32);
    }
}
