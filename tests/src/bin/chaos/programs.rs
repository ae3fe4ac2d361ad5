//! `rouse run` under load, while its coordinator, its keepers and its programs are killed and
//! frozen, and its file is changed.
//!
//! No program may run twice at once, no process may be left at the end, and a request may fail only
//! if its program was killed while the request was open.

use std::{cell::RefCell, collections::BTreeMap, fs, ops::Range, time::Duration};

use rouse_tests::{
    ports::Port,
    run::{Run, process_state},
    wait::ms,
};
use rustix::process::{Pid, Signal, kill_process};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep},
};

/// The programs, by the host that each keeps through any rename.
const PROGRAMS: [&str; 7] = ["plain", "wrapped", "paused", "renamed", "left", "right", "db"];
/// A killed process keeps its sockets for a moment, and can take one more connection.
const DYING_TIME: Duration = ms(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    KillCoordinator,
    TerminateCoordinator,
    FreezeCoordinator,
    KillKeeper,
    FreezeKeeper,
    KillProgram,
    FreezeProgram,
    ChangeFile,
}

const FAULTS: [Fault; 8] = [
    Fault::KillCoordinator,
    Fault::TerminateCoordinator,
    Fault::FreezeCoordinator,
    Fault::KillKeeper,
    Fault::FreezeKeeper,
    Fault::KillProgram,
    Fault::FreezeProgram,
    Fault::ChangeFile,
];

/// A request that was not served.
struct Failure {
    program: &'static str,
    open: Range<Instant>,
    reply: String,
}

/// Each version of the file renames one actor that has a fixed port, and changes every command.
fn file(version: usize, port: &Port) -> String {
    format!(
        "defaults: {{ command: 'exec python3 server.py {{name}}', idle: 2s, env: {{ VERSION: {version} }} }}
actors:
  plain: {{ needs: [db] }}
  db: {{}}
  wrapped: {{ command: 'sleep 9999 & python3 server.py wrapped; wait' }}
  paused: {{ sleep: pause }}
  renamed{version}: {{ command: python3 server.py renamed, hosts: renamed.localhost, port: {} }}
  left: {{ group: slot, max_awake: 1 }}
  right: {{ group: slot }}",
        port.number()
    )
}

/// Returns the number of problems.
pub async fn run(duration: Duration, rng: &mut fastrand::Rng) -> usize {
    println!("## `rouse run` under faults, for {}\n", humantime::format_duration(duration));
    let port = Port::free();
    let mut run = Run::start(&file(0, &port)).await;
    let (began, requests) = (Instant::now(), RefCell::new(JoinSet::new()));
    let end = began + duration;
    let loads = PROGRAMS.map(|program| send_bursts(&run, program, end, rng.fork(), &requests));
    let (_, (counts, kills)) =
        tokio::join!(futures_util::future::join_all(loads), inject(&run, &port, end, rng));
    let results = requests.into_inner().join_all().await;
    run.process.terminate();
    let has_ended_well = run.process.exit().await.success();

    let was_killed = |failure: &&Failure| {
        let Failure { program, open, .. } = failure;
        // A request for an app waits for the start of its need too.
        let is_its = |killed: &str| killed == *program || (killed, *program) == ("db", "plain");
        kills
            .iter()
            .any(|(killed, at)| is_its(killed) && open.start < *at + DYING_TIME && *at < open.end)
    };
    let (excused, failed): (Vec<_>, Vec<_>) = results.iter().flatten().partition(was_killed);
    let count = |kind| {
        PROGRAMS.map(|one| run.folder.pids(&format!("{one}.{kind}")).len()).iter().sum::<usize>()
    };
    let left = processes_in(&run).len();
    println!("Faults: {counts:?}\n");
    println!(
        "| Requests | Starts | Failed in a killed program | Failed otherwise | Second copies | Processes left |\n|---|---|---|---|---|---|"
    );
    println!(
        "| {} | {} | {} | {} | {} | {left} |\n",
        results.len(),
        count("starts"),
        excused.len(),
        failed.len(),
        count("twice")
    );
    for Failure { program, open, reply } in failed.iter().take(20) {
        println!(
            "- {program}, from {:.2?} to {:.2?}: {reply}",
            open.start - began,
            open.end - began
        );
    }
    let problems = failed.len() + count("twice") + left + usize::from(!has_ended_well);
    if problems > 0 {
        let log = run.process.log();
        log.lines().filter(|line| !line.contains(" | ")).for_each(|line| eprintln!("{line}"));
    }
    problems
}

/// Sends bursts of requests, with pauses between them in which the program may go to sleep.
async fn send_bursts(
    run: &Run,
    program: &'static str,
    end: Instant,
    mut rng: fastrand::Rng,
    requests: &RefCell<JoinSet<Option<Failure>>>,
) {
    while Instant::now() < end {
        for _ in 0..rng.usize(5..100) {
            let call = run.get(program).path(&format!("/wait/0.{:02}", rng.u8(..30)));
            requests.borrow_mut().spawn(async move {
                let start = Instant::now();
                let reply = match call.try_send().await {
                    Ok(reply) if reply.status == 200 => return None,
                    Ok(reply) => format!("{} {}", reply.status, reply.text()),
                    Err(error) => format!("{error:#}"),
                };
                Some(Failure { program, open: start..Instant::now(), reply })
            });
            sleep(ms(rng.u64(10..100))).await;
        }
        sleep(ms(rng.u64(..12_000))).await;
    }
}

/// Causes one fault after another. Returns how many there were of each kind, and when each program
/// was killed.
async fn inject(
    run: &Run,
    port: &Port,
    end: Instant,
    rng: &mut fastrand::Rng,
) -> (BTreeMap<Fault, usize>, Vec<(&'static str, Instant)>) {
    let (mut counts, mut kills, mut version, began) =
        (BTreeMap::new(), Vec::new(), 0, Instant::now());
    while Instant::now() < end {
        sleep(ms(rng.u64(500..4000))).await;
        let (fault, program) =
            (FAULTS[rng.usize(..FAULTS.len())], PROGRAMS[rng.usize(..PROGRAMS.len())]);
        let actor = if program == "renamed" { format!("renamed{version}") } else { program.into() };
        let (target, signal) = match fault {
            Fault::KillCoordinator => {
                (run.folder.pids("state/coordinator.pid").pop(), Signal::KILL)
            }
            Fault::TerminateCoordinator => {
                (run.folder.pids("state/coordinator.pid").pop(), Signal::TERM)
            }
            Fault::FreezeCoordinator => {
                (run.folder.pids("state/coordinator.pid").pop(), Signal::STOP)
            }
            Fault::KillKeeper => (run.keeper(&actor), Signal::KILL),
            Fault::FreezeKeeper => (run.keeper(&actor), Signal::STOP),
            Fault::KillProgram => (run.starts(program).pop(), Signal::KILL),
            Fault::FreezeProgram => (run.starts(program).pop(), Signal::STOP),
            Fault::ChangeFile => {
                version += 1;
                run.folder.save(&file(version, port));
                *counts.entry(fault).or_default() += 1;
                continue;
            }
        };
        // An id that has been written down may be another process's by now.
        let is_ours = |pid: &Pid| processes_in(run).contains(pid);
        let Some(target) = target.filter(is_ours) else { continue };
        eprintln!("{:.2?}: {fault:?} ({program})", began.elapsed());
        kills.extend((fault == Fault::KillProgram).then(|| (program, Instant::now())));
        let _ = kill_process(target, signal);
        *counts.entry(fault).or_default() += 1;
        let time = ms(rng.u64(500..5000));
        // A keeper is left frozen, for Rouse to deal with.
        if signal == Signal::STOP && fault != Fault::FreezeKeeper {
            sleep(time).await;
            is_ours(&target).then(|| kill_process(target, Signal::CONT));
        }
    }
    (counts, kills)
}

/// Returns the live processes whose working folder is the run's, or is beneath it.
fn processes_in(run: &Run) -> Vec<Pid> {
    let folder = run.folder.path("").canonicalize().expect("its folder");
    let own = |entry: fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let is_here = fs::read_link(entry.path().join("cwd")).ok()?.starts_with(&folder);
        (is_here && process_state(pid).is_some()).then_some(pid)
    };
    fs::read_dir("/proc").expect("Linux").flatten().filter_map(own).collect()
}
