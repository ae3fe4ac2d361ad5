//! This module sees each program to its end, whatever happens to its keeper or its state folder.
//!
//! A keeper that has died is replaced, and one that is frozen is thawed or killed. Processes that
//! have outlived all record of them are stopped. So an actor never runs twice, and a stop always
//! ends.

use std::{
    convert::Infallible, fs, os::unix::fs::MetadataExt, path::PathBuf, process::Stdio,
    time::Duration,
};

use rouse_system::{
    ProcessTag,
    keeper::{DONE_FILE, EXIT_FILE, Orders},
    tree::{self, Process},
};
use rustix::process::{Signal, geteuid, kill_process_group};
use tokio::{
    io::AsyncWriteExt,
    time::{Instant, sleep},
};
use tracing::warn;

use super::{
    orders::orders,
    program::{Program, ProgramPhase},
    table::Programs,
    waiting_keeper::keeper_command,
};

/// The pause between two looks at processes that are being stopped, and after a keeper's start.
const PAUSE: Duration = Duration::from_millis(200);
/// A keeper that has not ended this long after its stop timeout is killed, with its program.
const KEEPER_GRACE: Duration = Duration::from_secs(2);

/// Waits until the program has no process left, and returns how it ended.
pub async fn until_ended(programs: &Programs, program: &Program) -> String {
    tokio::select! {
        how = follow_keepers(programs, program) => how,
        never = enforce_stop(programs, program) => match never {},
    }
}

async fn follow_keepers(programs: &Programs, program: &Program) -> String {
    loop {
        let (keeper, began) = (program.keeper(), Instant::now());
        if let Some(keeper) = &keeper {
            keeper.until_ended().await;
            match fs::read_to_string(program.folder.join(EXIT_FILE)) {
                // On a full disk, the file is made and stays empty.
                Ok(how) if how.is_empty() => return "the program ended".into(),
                Ok(how) => return how,
                Err(_) => program.forget_keeper(),
            }
        }
        let runs_with_no_process = matches!(program.phase(), ProgramPhase::Running(_))
            && program.folder.join(DONE_FILE).exists();
        if !runs_with_no_process && program.tag.processes().is_empty() {
            // The program of a keeper from the last release has no tag.
            keeper.map(|keeper| kill_process_group(keeper.pid, Signal::KILL));
            return "the program ended".into();
        }
        if keeper.is_some() {
            warn!(actor = %program.actor, "its keeper has died, so another takes the program over");
            sleep(PAUSE.saturating_sub(began.elapsed())).await;
        }
        if let Err(cause) = program.replace_keeper(&programs.binary, programs.orders_for(program)) {
            warn!(actor = %program.actor, %cause, "cannot start a keeper");
            sleep(PAUSE).await;
        }
    }
}

/// Once the program is being stopped, keeps telling its keeper so. If the stop outlasts its time,
/// the keeper and the program are killed.
async fn enforce_stop(programs: &Programs, program: &Program) -> Infallible {
    program.until(|phase| matches!(phase, ProgramPhase::Stopping(_))).await;
    let began = Instant::now();
    sleep(PAUSE).await;
    let stop_timeout =
        program.keepers_stop_timeout().max(programs.orders_for(program).stop_timeout);
    while began.elapsed() < stop_timeout + KEEPER_GRACE {
        // The keeper may have been frozen or replaced since it was told.
        program.signal_keeper(Signal::TERM);
        program.signal_keeper(Signal::CONT);
        sleep(PAUSE).await;
    }
    loop {
        let membership = program.membership();
        tree::kill_all(|| membership.processes());
        program.signal_keeper(Signal::KILL);
        sleep(KEEPER_GRACE).await;
    }
}

/// Stops the processes that have this tag, of which there is no record because the state folder was
/// deleted or could not be written. Their own keeper does that if it still runs, since only it knows
/// their settings.
pub async fn stop_strays(binary: PathBuf, folder: PathBuf, tag: ProcessTag) {
    warn!("stopping a program of which the state folder has no record");
    // Another user could copy the tag and the command line, and would then be waited for without end.
    let is_keeper = |process: &&Process| {
        let owner = fs::metadata(tree::proc_path(process.pid, "")).map(|folder| folder.uid());
        owner.is_ok_and(|owner| owner == geteuid().as_raw())
            && matches!(&tree::command_line(process.pid)[..], [_, word, _] if word == "keep")
    };
    let run_keeper = async || {
        let json =
            serde_json::to_vec(&Orders { is_stopping: true, ..orders(tag, 0, None) }).ok()?;
        let mut keeper =
            keeper_command(&binary, &folder.join("none")).stdout(Stdio::null()).spawn().ok()?;
        keeper.stdin.take()?.write_all(&json).await.ok()?;
        keeper.wait().await.ok()
    };
    while let all @ [_, ..] = &tag.processes()[..] {
        match all.iter().find(is_keeper) {
            Some(keeper) => {
                while keeper.is_alive() {
                    [Signal::TERM, Signal::CONT]
                        .into_iter()
                        .for_each(|signal| tree::signal([keeper], signal));
                    sleep(PAUSE / 4).await;
                }
            }
            None if run_keeper().await.is_some_and(|status| status.success()) => {}
            None => {
                tree::kill_all(|| tag.processes());
                sleep(PAUSE).await;
            }
        }
    }
}
