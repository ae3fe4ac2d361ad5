//! This module says which processes are a program's, and lets its keeper wait for them to end.

use std::{io, os::unix::process::ExitStatusExt, process::ExitStatus, time::Duration};

use rustix::{
    io::Errno,
    process::{Pid, WaitOptions, getpid, wait},
};
use tokio::{
    signal::unix::{self, SignalKind, signal},
    time::{sleep, timeout},
};

use crate::{
    ProcessTag,
    process::census,
    tree::{self, Process},
};

/// A keeper that is not its program's parent gets no signal when a process ends, and so looks this
/// often.
const POLL: Duration = Duration::from_millis(50);

/// What makes a process one of a program's.
#[derive(Clone, Copy)]
pub struct Membership {
    /// The id of the program's keeper, which is not a member itself.
    pub keeper: Pid,
    /// The mark of the program's processes.
    pub tag: ProcessTag,
    /// Whether the keeper has taken the program over from one that died. If it has not, it is the
    /// subreaper of its descendants, so none of them can leave its tree.
    pub is_taken_over: bool,
}

impl Membership {
    /// Returns the program's processes, parents first.
    pub fn processes(self) -> Vec<Process> {
        if !self.is_taken_over {
            return tree::trees(census::candidates(self.tag), |process| {
                process.parent == Some(self.keeper)
            });
        }
        self.tag.processes().into_iter().filter(|process| process.pid != self.keeper).collect()
    }

    /// Returns whether a process is one of the program's.
    pub fn includes(self, pid: Pid) -> bool {
        match self.is_taken_over {
            false => tree::ancestors(pid).any(|ancestor| ancestor == self.keeper),
            true => self.processes().iter().any(|process| process.pid == pid),
        }
    }
}

/// A keeper's view of its program's processes.
pub struct ProgramProcesses {
    pub membership: Membership,
    /// The process that the keeper has started, or `None` if it has taken the program over.
    pub main: Option<Pid>,
    /// The exit status of the main process, once the keeper has reaped it.
    pub status: Option<ExitStatus>,
    /// The process of the `stop` command, while it runs.
    pub stopper: Option<Pid>,
    /// The exit status of the `stop` command, if it has failed.
    pub stopper_failure: Option<ExitStatus>,
    /// The keeper's SIGCHLD signals.
    changes: unix::Signal,
}

impl ProgramProcesses {
    /// Returns the view of a keeper that has no child yet.
    pub fn new(tag: ProcessTag, is_taken_over: bool) -> io::Result<Self> {
        Ok(Self {
            membership: Membership { keeper: getpid(), tag, is_taken_over },
            main: None,
            status: None,
            stopper: None,
            stopper_failure: None,
            changes: signal(SignalKind::child())?,
        })
    }

    /// Reaps the children that have ended, and returns whether any child is left.
    fn reap(&mut self) -> bool {
        loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) => {
                    let status = ExitStatus::from_raw(status.as_raw());
                    if self.stopper.take_if(|stopper| *stopper == pid).is_some() {
                        self.stopper_failure = Some(status).filter(|status| !status.success());
                    } else if self.main == Some(pid) {
                        self.status.get_or_insert(status);
                    }
                }
                Err(Errno::INTR) => {}
                Ok(None) => return true,
                Err(_) => return false,
            }
        }
    }

    /// Returns whether the program has any process left.
    pub fn is_any_left(&mut self) -> bool {
        self.reap() || (self.membership.is_taken_over && !self.membership.processes().is_empty())
    }

    /// Waits until one of the keeper's children has ended, or `limit` has passed.
    pub async fn until_changed(&mut self, limit: Duration) {
        let _ = timeout(limit, self.changes.recv()).await;
    }

    /// Waits for the main process to exit. A program that has been taken over has no main process,
    /// so all of its processes are waited for.
    pub async fn until_main_has_exited(&mut self) {
        if self.main.is_none() {
            return self.until_none_is_left().await;
        }
        while self.reap() && self.status.is_none() {
            self.changes.recv().await;
        }
    }

    /// Waits until all of the program's processes have ended.
    pub async fn until_none_is_left(&mut self) {
        while self.reap() {
            self.changes.recv().await;
        }
        while self.membership.is_taken_over
            && let Some(oldest) = self.membership.processes().first()
        {
            while oldest.is_alive() {
                sleep(POLL).await;
            }
        }
    }
}
