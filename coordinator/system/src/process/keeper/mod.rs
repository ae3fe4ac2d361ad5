//! The keeper, which is the parent of one actor's program. The command backend starts one as
//! `rouse keep` for each program. It ends only once the program and all that it started have ended.
//!
//! A keeper that is killed leaves its program running, and the backend then starts another that
//! takes the program over. This file follows the program's life, `processes` keeps track of its
//! processes, `stop` ends them in order, and `output` passes on what they write.

mod output;
mod processes;
mod stop;

use std::{
    fs, io,
    net::TcpStream,
    path::{Path, PathBuf},
    process::ExitStatus,
    time::Duration,
};

use anyhow::Context;
use rustix::process::{Pid, setsid};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{
    signal::unix::{SignalKind, signal},
    time::sleep,
};

use self::{output::Output, processes::ProgramProcesses};
pub use self::{processes::Membership, stop::StopOrders};
use super::{Invocation, ProcessTag, describe_exit};
use crate::state;

/// The file in the keeper's folder to which the keeper writes how the program ended.
pub const EXIT_FILE: &str = "exit";
/// The file in the keeper's folder that shows that the program is being stopped. If the program has
/// ended by itself and has left processes behind, the file says how it ended.
pub const ENDING_FILE: &str = "ending";
/// The file in the keeper's folder that shows that the program has exited with status 0, and counts
/// as running with no process, as a job does.
pub const DONE_FILE: &str = "done";
/// The file in the keeper's folder that the coordinator creates once the program has been ready.
pub const READY_FILE: &str = "ready";
/// The file in the keeper's folder that has the [`StopOrders`] as JSON, if they have changed since
/// the start.
pub const STOP_FILE: &str = "stop.json";
/// The file in the keeper's folder that has the stop timeout as JSON, if that has changed.
pub const STOP_TIMEOUT_FILE: &str = "stop-timeout.json";
/// The environment variable that must be set to 0 for a keeper. The keeper's allocator would
/// otherwise clear huge pages, which delays each start.
pub const HUGE_PAGES: &str = "MIMALLOC_ALLOW_THP";
/// The keeper writes [`ENDING_FILE`] only if a stop takes this long.
const QUICK_STOP: Duration = Duration::from_millis(100);

/// The instructions that a keeper gets from its parent, as JSON. The keeper reads them from its
/// standard input, and so starts nothing if its parent dies first.
///
/// A coordinator of the last release starts this keeper once the binary has been replaced under it,
/// so each field that it does not send has a default.
#[derive(Serialize, Deserialize)]
pub struct Orders {
    /// The program's folder, if it is not the one that the keeper was started with. A keeper that is
    /// started ahead of its program learns of it here.
    pub folder: Option<PathBuf>,
    /// The program to run, or `None` to take over the one whose keeper has died.
    pub invocation: Option<Invocation>,
    /// Whether the program is a job, which counts as running after it has exited with status 0.
    #[serde(default)]
    pub is_job: bool,
    /// Whether the program may have something else run its server and then exit, as `docker start`
    /// does. It then counts as running until it is stopped.
    #[serde(default)]
    pub may_delegate: bool,
    /// Whether the program that is taken over is to be stopped at once.
    #[serde(default)]
    pub is_stopping: bool,
    /// The port on which the program listens, or 0 if it need not. The keeper connects to it to
    /// tell whether a program that has exited has left a daemon behind.
    pub port: u16,
    /// The mark of the program's processes.
    #[serde(default)]
    pub tag: ProcessTag,
    /// The file that the program's output is added to.
    pub log: Option<PathBuf>,
    /// The time from the start of a stop until every process is killed.
    pub stop_timeout: Duration,
    /// How the program is asked to stop.
    #[serde(default)]
    pub stop: StopOrders,
}

/// Runs this process as a keeper, and returns when the program and its descendants have ended.
/// SIGTERM stops them. How the program ended, or why it could not start, is written to
/// [`EXIT_FILE`] in its folder. A keeper that gets no orders writes nothing.
pub fn run(folder: &Path) -> anyhow::Result<()> {
    setsid()?;
    #[cfg(target_os = "linux")]
    {
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        // The keeper's allocator has turned huge pages off, and the program would inherit that.
        let _ = rustix::thread::disable_transparent_huge_pages(false);
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    // Until it has its orders, the keeper has nothing to see to, and any signal may end it.
    let orders: Orders = serde_json::from_reader(io::stdin().lock()).context("no orders")?;
    let folder = &orders.folder.clone().unwrap_or(folder.into());
    let how = runtime.block_on(keep(folder, orders)).unwrap_or_else(|error| format!("{error:#}"));
    runtime.shutdown_background();
    // A folder that has been deleted is not made again, since nobody might be left to remove it.
    let _ = fs::write(folder.join(EXIT_FILE), how);
    Ok(())
}

async fn keep(folder: &Path, mut orders: Orders) -> anyhow::Result<String> {
    let mut terminate = signal(SignalKind::terminate())?;
    // The keeper ignores SIGHUP and SIGINT, since a program may signal its whole process group.
    let _ignored = [SignalKind::hangup(), SignalKind::interrupt()].map(signal);
    orders.tag.mark_this_process();

    let mut processes = ProgramProcesses::new(orders.tag, orders.invocation.is_none())?;
    let output = match &orders.invocation {
        Some(invocation) => launch(folder, invocation, &orders, &mut processes)?,
        None => Output::take_over(folder, orders.log.clone()),
    };
    // A program whose pipe has gone with its folder would block once it had filled the pipe, so it
    // is stopped too.
    let stops_at_once = orders.is_stopping || !output.is_read();
    let is_asked = stops_at_once
        || tokio::select! {
            () = until_it_ends(folder, &orders, &mut processes) => false,
            _ = terminate.recv() => true,
        };
    orders.stop = read_json(&folder.join(STOP_FILE)).unwrap_or(orders.stop);
    orders.stop_timeout = read_json(&folder.join(STOP_TIMEOUT_FILE)).unwrap_or(orders.stop_timeout);
    let how = describe(processes.status);
    let announce = async {
        sleep(QUICK_STOP).await;
        let _ = state::replace(&folder.join(ENDING_FILE), &how);
        std::future::pending().await
    };
    tokio::select! {
        () = stop::stop(&mut processes, &orders, is_asked, &output) => {}
        () = announce => {}
    }
    output.finish().await;
    Ok(describe(processes.status))
}

fn launch(
    folder: &Path,
    invocation: &Invocation,
    orders: &Orders,
    processes: &mut ProgramProcesses,
) -> anyhow::Result<Output> {
    let mut command = invocation.command();
    let pipes = output::connect(folder, invocation.account.as_ref(), &mut command);
    let pipes = pipes.with_context(|| format!("cannot write in {}", folder.display()))?;
    let child = command.spawn().with_context(|| match &invocation.account {
        Some(account) => {
            let (program, dir) = (invocation.program(), invocation.dir.display());
            format!("cannot run `{program}` as `{}` in {dir}", account.name)
        }
        None => format!("cannot run `{}`", invocation.program()),
    })?;
    processes.main = Some(Pid::from_child(&child));
    Ok(Output::start(pipes, orders.log.clone()))
}

/// Returns once the program has ended by itself. Processes that it has left may still run.
async fn until_it_ends(folder: &Path, orders: &Orders, processes: &mut ProgramProcesses) {
    processes.until_main_has_exited().await;
    let has_succeeded = processes.status.is_some_and(|status| status.success());
    // A program that exits with success may have left a daemon, whose end is then awaited.
    let may_be_daemon = || {
        let is_listening = || TcpStream::connect(("localhost", orders.port)).is_ok();
        orders.port == 0 || !folder.join(READY_FILE).exists() || is_listening()
    };
    let goes_on = has_succeeded && (orders.is_job || may_be_daemon());
    let is_done = goes_on && (orders.is_job || (orders.may_delegate && !processes.is_any_left()));
    if is_done || folder.join(DONE_FILE).exists() {
        // The file is what makes a job ready, so a deleted folder or a full disk only delays it.
        while state::make_private(folder)
            .and_then(|()| fs::write(folder.join(DONE_FILE), ""))
            .is_err()
        {
            sleep(QUICK_STOP).await;
        }
        processes.until_none_is_left().await;
        std::future::pending::<()>().await;
    }
    if goes_on {
        processes.until_none_is_left().await;
    }
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

fn describe(status: Option<ExitStatus>) -> String {
    format!("the program {}", status.map_or("ended".into(), describe_exit))
}
