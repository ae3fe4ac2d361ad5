//! This module ends a program's processes in an order that lets a server wind its workers down.
//!
//! The top processes get the stop signal first. Every other one gets it when its parent has exited,
//! or after half of the stop timeout if that comes first, and none gets it twice. Those that
//! outlast the timeout are killed.

use std::{collections::HashSet, net::Ipv4Addr, time::Duration};

use rustix::process::{Pid, getpid};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{Orders, output::Output, processes::ProgramProcesses};
use crate::{
    Invocation, SignalName, describe_exit,
    freezer::Freezer,
    sockets::Socket,
    tree::{self, Process},
};

/// The keeper hears only of its own children's ends, so it looks this often for deeper processes
/// whose parent has exited.
const LOOK_INTERVAL: Duration = Duration::from_millis(100);
/// The placeholders in a `stop` command that stand for the id of the top process.
const PID_PLACEHOLDERS: [&str; 2] = ["${pid}", "{pid}"];
/// The variables that hold that id too, under the names that systemd and llama-swap give it.
const PID_VARIABLES: [&str; 2] = ["MAINPID", "PID"];

/// How a program is asked to stop.
#[derive(Default, Serialize, Deserialize)]
pub struct StopOrders {
    /// The signal that asks a process to end.
    pub signal: SignalName,
    /// The command that is run in place of the signal. `{pid}` is still to be filled in.
    pub command: Option<Invocation>,

    /// The command line of the shell that Rouse starts, if the program's command is a string.
    pub shell: Option<Vec<String>>,
}

/// Ends all of the program's processes, and returns when none is left. The `stop` command is run
/// only if the stop `is_asked` for, and not if the program has ended by itself.
pub async fn stop(
    processes: &mut ProgramProcesses,
    orders: &Orders,
    is_asked: bool,
    output: &Output,
) {
    let (began, membership, stop) = (Instant::now(), processes.membership, &orders.stop);
    let freezer = Freezer::of(getpid(), orders.tag);
    let mut all = if processes.is_any_left() { membership.processes() } else { Vec::new() };
    freezer.thaw(&all);

    let is_shell = |one: &&Process| stop.shell.as_ref() == Some(&tree::command_line(one.pid));
    let shell = orphans(&all).find(is_shell).map(|shell| shell.pid);
    let under_shell = all.iter().filter(|one| shell.is_some() && one.parent == shell);
    let tops: Vec<_> = orphans(&all).chain(under_shell).copied().collect();
    if let Some(command) = stop.command.as_ref().filter(|_| is_asked) {
        let pid = top_process(&tops, processes.main, shell, orders.port);
        processes.stopper = run_stop_command(command, pid, output);
    }

    // The `stop` command stands in for the signal to the top processes, and for the one at half
    // time. If it fails, the stop goes on as if there were none.
    let mut has_command = processes.stopper.is_some();
    let (mut signalled, mut is_past_half) = (HashSet::new(), false);
    while processes.is_any_left() && began.elapsed() < orders.stop_timeout {
        if let Some(status) = processes.stopper_failure.take() {
            output.say(&format!(
                "rouse: the `stop` command {}, so the signal is sent",
                describe_exit(status)
            ));
            has_command = false;
        }
        let is_half_time =
            !has_command && !is_past_half && began.elapsed() >= orders.stop_timeout / 2;
        is_past_half |= is_half_time;
        let is_top = |one: &Process| tops.iter().any(|top| top.identity() == one.identity());
        let due: Vec<_> = match is_half_time {
            true => all.iter().collect(),
            false => orphans(&all).chain(all.iter().filter(|one| is_top(one))).collect(),
        };
        let is_spared =
            |one: &Process| (has_command && is_top(one)) || processes.stopper == Some(one.pid);
        let due = due.into_iter().filter(|one| !is_spared(one) && signalled.insert(one.identity()));
        tree::signal(due, stop.signal.signal());

        let next =
            if is_past_half || has_command { orders.stop_timeout } else { orders.stop_timeout / 2 };
        processes.until_changed(next.saturating_sub(began.elapsed()).min(LOOK_INTERVAL)).await;
        all = if processes.is_any_left() { membership.processes() } else { Vec::new() };
    }
    if processes.is_any_left() {
        output.say(&format!(
            "rouse: it has not ended within `stop_timeout` ({:?}), and is killed",
            orders.stop_timeout
        ));
    }
    while processes.is_any_left() {
        tree::kill_all(|| membership.processes());
        processes.until_changed(LOOK_INTERVAL).await;
    }
    freezer.remove();
}

/// Returns the processes whose parent is not one of the program's: the main process, and those
/// whose parent has exited.
fn orphans(all: &[Process]) -> impl Iterator<Item = &Process> {
    let ids: HashSet<_> = all.iter().map(|process| Some(process.pid)).collect();
    all.iter().filter(move |process| !ids.contains(&process.parent))
}

/// Returns the process that `{pid}` stands for. That is the main process, unless that is Rouse's
/// shell or has exited. Of several others, the one that has the port is chosen, or else the oldest.
fn top_process(tops: &[Process], main: Option<Pid>, shell: Option<Pid>, port: u16) -> Option<Pid> {
    let mut candidates: Vec<_> = tops.iter().filter(|one| Some(one.pid) != shell).collect();
    candidates.sort_by_key(|one| (one.parent != shell, one.started, one.pid.as_raw_pid()));
    let ids = || candidates.iter().map(|one| one.pid);
    let with_port = || {
        let holder =
            Socket::listening_at((Ipv4Addr::LOCALHOST, port).into())?.holders(getpid()).next()?;
        [holder].into_iter().chain(tree::ancestors(holder)).find(|pid| ids().any(|own| own == *pid))
    };
    ids().find(|pid| Some(*pid) == main).or_else(with_port).or_else(|| ids().next()).or(shell)
}

/// Starts the `stop` command, and returns its process. A command that needs `{pid}` is not run if
/// the program has no process left.
fn run_stop_command(command: &Invocation, pid: Option<Pid>, output: &Output) -> Option<Pid> {
    let (mut invocation, pid) = (command.clone(), pid.map(|pid| pid.as_raw_pid().to_string()));
    for word in invocation.words.iter_mut().filter(|word| word.contains("{pid}")) {
        for placeholder in PID_PLACEHOLDERS {
            *word = word.replace(placeholder, pid.as_ref()?);
        }
    }
    invocation
        .env
        .extend(PID_VARIABLES.iter().filter_map(|name| Some((name.to_string(), pid.clone()?))));
    let mut command = invocation.command();
    output.connect_too(&mut command);
    let child = command.spawn().inspect_err(|error| {
        output.say(&format!(
            "rouse: cannot run the `stop` command `{}`: {error}",
            invocation.program()
        ));
    });
    Some(Pid::from_child(&child.ok()?))
}
