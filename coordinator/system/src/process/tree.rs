//! This module lists and signals processes through `/proc`. The keeper uses it to stop a program,
//! and the command backend to pause one and to see who has its port.

use std::{collections::HashMap, fs, path::PathBuf};

use rustix::process::{Pid, Signal, kill_process};

/// One live process, as `/proc` showed it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process {
    /// The process's id, which another process may get once this one has ended.
    pub pid: Pid,
    /// The id of the process's parent, or `None` for the first process.
    pub parent: Option<Pid>,
    /// The time of the process's start in clock ticks, which tells it from a later one with its id.
    pub started: u64,
}

impl Process {
    /// Reads a process. The result is `None` if it has ended, even if it has not been reaped yet.
    pub fn read(pid: Pid) -> Option<Self> {
        let stat = fs::read(proc_path(pid, "stat")).ok()?;
        // The program's name comes first, in brackets, and may hold anything.
        let after_name = str::from_utf8(stat.rsplit(|byte| *byte == b')').next()?).ok()?;
        let fields: Vec<_> = after_name.split_whitespace().collect();
        // A process whose first thread has ended reads as a zombie while its other threads run.
        let has_ended = *fields.first()? == "Z" && *fields.get(17)? == "1";
        let parent = Pid::from_raw(fields.get(1)?.parse().ok()?);
        (!has_ended).then_some(Self { pid, parent, started: fields.get(19)?.parse().ok()? })
    }

    /// Returns what identifies the process for all time, whoever its parent becomes.
    pub fn identity(&self) -> (Pid, u64) {
        (self.pid, self.started)
    }

    /// Returns whether the process has not ended yet.
    pub fn is_alive(&self) -> bool {
        Self::read(self.pid).is_some_and(|now| now.started == self.started)
    }
}

/// Returns the path of one of a process's files under `/proc`.
pub fn proc_path(pid: Pid, name: &str) -> PathBuf {
    format!("/proc/{}/{name}", pid.as_raw_pid()).into()
}

/// Returns the id of every process that this one can see, in rising order.
pub fn all_ids() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
}

/// Returns the last few ids that the kernel has given out, newest first. Some may be threads', or
/// have ended. This is far quicker than a list of all processes.
pub fn newest_ids() -> impl Iterator<Item = Pid> {
    let load = fs::read_to_string("/proc/loadavg").unwrap_or_default();
    let last: i32 = load.split_whitespace().last().and_then(|id| id.parse().ok()).unwrap_or(0);
    (1..=last).rev().take(8).filter_map(Pid::from_raw)
}

/// Returns a process's program and arguments, which are empty if it has ended.
pub fn command_line(pid: Pid) -> Vec<String> {
    let bytes = fs::read(proc_path(pid, "cmdline")).unwrap_or_default();
    String::from_utf8_lossy(&bytes).split_terminator('\0').map(str::to_owned).collect()
}

/// Returns those of the candidates that `is_root` accepts, and all those below them, parents first.
pub fn trees(candidates: Vec<Pid>, is_root: impl Fn(&Process) -> bool) -> Vec<Process> {
    let (mut found, others): (Vec<_>, Vec<_>) =
        candidates.into_iter().filter_map(Process::read).partition(is_root);
    found.sort_by_key(|process| process.started);
    let mut children = HashMap::<_, Vec<_>>::new();
    others.into_iter().for_each(|one| children.entry(one.parent).or_default().push(one));
    let mut next = 0;
    while let Some(parent) = found.get(next) {
        found.extend(children.remove(&Some(parent.pid)).unwrap_or_default());
        next += 1;
    }
    found
}

/// Returns a process's parent, then that one's parent, and so on.
pub fn ancestors(pid: Pid) -> impl Iterator<Item = Pid> {
    let parent_of = |pid: &Pid| Process::read(*pid)?.parent;
    std::iter::successors(parent_of(&pid), parent_of)
}

/// Sends a signal to each process, and ignores failures, since a process may have ended.
pub fn signal<'a>(processes: impl IntoIterator<Item = &'a Process>, signal: Signal) {
    for process in processes {
        let _ = kill_process(process.pid, signal);
    }
}

/// Calls `act` once on each process that `list` returns, and returns them all. It lists them again
/// until there is no new one, since a process may fork before `act` has taken effect.
pub fn for_each_until_settled(
    list: impl Fn() -> Vec<Process>,
    mut act: impl FnMut(&Process),
) -> Vec<Process> {
    let (mut all, mut seen) = (Vec::new(), std::collections::HashSet::new());
    loop {
        let new: Vec<_> = list().into_iter().filter(|one| seen.insert(one.identity())).collect();
        if new.is_empty() {
            return all;
        }
        new.iter().for_each(&mut act);
        all.extend(new);
    }
}

/// Kills every process that `list` returns. All are stopped first, so that none can fork away.
pub fn kill_all(list: impl Fn() -> Vec<Process>) {
    let stopped = for_each_until_settled(list, |process| signal([process], Signal::STOP));
    signal(&stopped, Signal::KILL);
}
