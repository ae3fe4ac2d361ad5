//! This module pauses a program's processes, and lets them go on. The command backend does both,
//! and a keeper thaws its program before it stops it.
//!
//! Where Rouse may make a cgroup beneath its own, the processes are moved there and the cgroup v2
//! freezer holds them, which no process can notice. Any others get SIGSTOP, which a parent that
//! watches its children can see.

use std::{fs, io, path::PathBuf};

use rustix::process::{Pid, Signal};

use super::{
    ProcessTag,
    tree::{self, Process},
};

/// The places at which Linux systems mount cgroup v2: alone, or beside cgroup v1.
const MOUNTS: [&str; 2] = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"];

/// The freezer of one program.
pub struct Freezer {
    /// The keeper's cgroup, from which the program's processes are moved.
    home: Option<PathBuf>,
    /// The cgroup that holds the program's processes. It is made at the first pause, so that a
    /// start does not wait for it.
    cgroup: Option<PathBuf>,
}

impl Freezer {
    /// Returns the freezer of the program that has this keeper and this tag.
    pub fn of(keeper: Pid, tag: ProcessTag) -> Self {
        let home = cgroup_of(keeper);
        Self { cgroup: home.as_ref().map(|home| home.join(format!("rouse-{tag}"))), home }
    }

    /// Freezes every process that `list` returns, and returns those that had to get SIGSTOP.
    pub fn freeze(&self, list: impl Fn() -> Vec<Process>) -> Vec<Process> {
        let _ = self.cgroup.as_ref().map(fs::create_dir);
        let has_cgroup = self.write("cgroup.freeze", "1").is_ok();
        let mut stopped = Vec::new();
        tree::for_each_until_settled(list, |process| {
            if !(has_cgroup && self.take_in(process.pid)) {
                tree::signal([process], Signal::STOP);
                stopped.push(*process);
            }
        });
        stopped
    }

    /// Moves a process into the cgroup, and returns whether it is there. A process that the program
    /// has put in a cgroup of its own is left there, since that may hold its limits.
    fn take_in(&self, pid: Pid) -> bool {
        let Some((now, own)) = cgroup_of(pid).zip(self.cgroup.as_ref()) else { return false };
        let moves = || self.write("cgroup.procs", &pid.as_raw_pid().to_string()).is_ok();
        now.starts_with(own) || (Some(now) == self.home && moves())
    }

    /// Lets the program go on. `stopped` has the processes that may have got SIGSTOP, parents
    /// first. Children are continued first, so that a shell does not find its job stopped.
    pub fn thaw(&self, stopped: &[Process]) {
        let _ = self.write("cgroup.freeze", "0");
        tree::signal(stopped.iter().rev().filter(|process| process.is_alive()), Signal::CONT);
    }

    /// Removes the cgroup, once the program has ended.
    pub fn remove(&self) {
        let _ = self.cgroup.as_ref().map(fs::remove_dir);
    }

    fn write(&self, file: &str, text: &str) -> io::Result<()> {
        fs::write(self.cgroup.as_ref().ok_or(io::ErrorKind::NotFound)?.join(file), text)
    }
}

/// Returns the folder of a process's cgroup, if cgroup v2 is mounted.
fn cgroup_of(pid: Pid) -> Option<PathBuf> {
    let mut mounts = MOUNTS.iter().map(PathBuf::from);
    let mount = mounts.find(|mount| mount.join("cgroup.procs").exists())?;
    let lines = fs::read_to_string(tree::proc_path(pid, "cgroup")).ok()?;
    Some(mount.join(lines.lines().find_map(|line| line.strip_prefix("0::/"))?))
}
