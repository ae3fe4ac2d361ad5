//! Programs whose keeper, coordinator, state folder or disk fails.

use std::{fs, process::Command};

use rouse_proto::Reason;
use rouse_tests::{
    process,
    run::{Folder, Run, kill, process_state, until_ended},
    wait::{until, until_some},
};
use rustix::process::{Signal, kill_process};

use crate::run::under_load;

const THREE: &str = "defaults: { command: 'python3 server.py {name}' }
actors:
  a: {}
  paused: { sleep: pause }
  daemon: { command: 'setsid env -i PORT=$PORT $(command -v python3) server.py daemon >/dev/null 2>&1 &' }";
const ALL: [&str; 3] = ["a", "paused", "daemon"];

async fn start_three(folder: Folder) -> Run {
    let run = folder.run(&[]).await;
    for actor in ALL {
        run.get(actor).send().await.assert_served();
    }
    run.command(&["sleep", "paused"]).await;
    run
}

/// Ends the run, and checks that each actor was started this often, and never ran twice.
async fn assert_ends_cleanly(mut run: Run, starts: usize) {
    run.process.terminate();
    assert!(run.process.exit().await.success());
    for actor in ALL {
        assert_eq!(
            run.starts(actor).into_iter().map(process_state).collect::<Vec<_>>(),
            vec![None; starts],
            "{actor}"
        );
        assert_eq!(run.folder.read(&format!("{actor}.twice")), "");
    }
}

#[tokio::test]
async fn programs_go_on_serving_when_their_keepers_are_killed_with_or_without_the_rest_of_rouse() {
    let mut run = start_three(Folder::with(THREE)).await;
    for (round, kills_all) in [false, true, false].into_iter().enumerate() {
        let open = run.get("a").path("/wait/1").start();
        until("the request is open", async || run.folder.pids("a.waits").len() > round).await;
        let keepers = ALL.map(|actor| run.keeper(actor).unwrap());
        if kills_all {
            run.process.kill();
            kill(run.child("coordinator"));
        }
        keepers.into_iter().for_each(kill);
        if kills_all {
            run.process.restart();
            run.until_serving(2).await;
        }
        open.await.unwrap().assert_served();
        for (actor, old) in ALL.into_iter().zip(keepers) {
            until("it has another keeper", async || {
                run.keeper(actor).is_some_and(|new| new != old)
            })
            .await;
            run.get(actor).path(&format!("/round-{round}")).send().await.assert_served();
        }
        run.until_printed(&["logs", "a"], &[&format!("/round-{round}")]).await;
        run.command(&["sleep", "--force", "paused"]).await;
    }
    assert_ends_cleanly(run, 1).await;
}

#[tokio::test]
async fn a_program_that_an_earlier_coordinator_paused_with_a_signal_is_woken() {
    let run = start_three(Folder::with(THREE)).await;
    let coordinator = run.child("coordinator");
    kill_process(run.starts("paused")[0], Signal::STOP).unwrap();
    kill(coordinator);
    run.get("paused").send().await.assert_served();
    assert_ends_cleanly(run, 1).await;
}

#[tokio::test]
async fn a_frozen_keeper_holds_up_no_request_no_stop_and_no_start_after_a_crash() {
    let run = start_three(Folder::with(THREE)).await;
    for actor in ALL {
        kill_process(run.keeper(actor).unwrap(), Signal::STOP).unwrap();
    }
    // This is more output than the pipe to the keeper holds.
    for _ in 0..40 {
        run.get("a").path(&format!("/{}", "x".repeat(4000))).send().await.assert_served();
    }
    run.command(&["restart", "daemon"]).await;
    run.command(&["restart", "paused"]).await;
    kill_process(run.keeper("a").unwrap(), Signal::STOP).unwrap();
    kill(run.starts("a")[0]);
    until_ended(run.starts("a")[0]).await;
    run.get("a").send().await.assert_served();
    kill_process(run.keeper("a").unwrap(), Signal::STOP).unwrap();
    assert_ends_cleanly(run, 2).await;
}

#[tokio::test]
async fn a_coordinator_that_gets_sigterm_comes_back_and_adopts_even_with_a_page_and_docker_gone() {
    let file = format!(
        "{THREE}\n  fancy: {{ waiting_page: page.html, command: 'touch began; until [ -e go ]; do sleep 0.1; done; SERVER' }}"
    );
    let folder = Folder::with(&file);
    folder.write("page.html", "Wait");
    let socket = format!("DOCKER_HOST=unix://{}", folder.path("no.sock").display());
    let run = folder.run_under(&[&socket], &[]).await;
    for actor in ALL {
        run.get(actor).send().await.assert_served();
    }
    run.folder.save(&format!("{file}\n  box: {{ container: box }}"));
    run.process.logs(&["containers cannot be run"]).await;
    fs::remove_file(run.folder.path("page.html")).unwrap();
    let held = run.get("fancy").start();
    until("it is starting", async || run.folder.path("began").exists()).await;

    let old = run.child("coordinator");
    under_load(&run, "a", async {
        kill_process(old, Signal::TERM).unwrap();
        until_ended(old).await;
        run.folder.write("go", "");
        held.await.unwrap().assert_served();
    })
    .await;
    run.get("box").hold(500).send().await.assert_refused(Reason::BackendUnavailable);
    assert_ends_cleanly(run, 1).await;
}

#[tokio::test]
async fn a_deleted_state_folder_is_made_again_and_no_program_runs_twice() {
    let run = start_three(Folder::with(THREE)).await;
    let keeper = run.keeper("daemon").unwrap();
    let (coordinator, envoy) = (run.child("coordinator"), run.child("envoy"));
    // The folder may be made again while it is being removed.
    while fs::remove_dir_all(run.folder.path("state")).is_err() {}
    for actor in ALL {
        run.get(actor).send().await.assert_served();
    }
    run.command(&["restart", "a"]).await;
    run.process.logs(&["state folder was deleted"]).await;
    let second = run.folder.finish(&["run", "--state-dir=state", "--listen=127.0.0.1:0"]).await;
    assert!(second.stderr.contains("another Rouse is running"), "{}", second.stderr);
    run.get("a").path("/after").send().await.assert_served();
    run.until_printed(&["logs", "a"], &["/after"]).await;

    // The next coordinator has no record of two of them, and one of those has no keeper either.
    [coordinator, keeper, envoy].into_iter().for_each(kill);
    until_ended(envoy).await;
    for actor in ALL {
        until("it is served", async || {
            run.get(actor).try_send().await.is_ok_and(|reply| reply.status == 200)
        })
        .await;
    }
    assert_ends_cleanly(run, 2).await;
}

#[tokio::test]
async fn on_a_full_disk_programs_are_served_and_stopped_and_a_start_names_the_cause() {
    let folder = Folder::with(THREE);
    fs::create_dir(folder.path("state")).unwrap();
    let mount = "mount -t tmpfs -o size=2m none state && exec \"$@\"";
    let run = folder
        .run_under(&["unshare", "--mount", "--map-root-user", "sh", "-c", mount, "-"], &[])
        .await;
    let filler = format!("/proc/{}/cwd/filler", run.process.pid());
    let fill = async || {
        let mut command = Command::new("sh");
        command.args(["-c", "cat /dev/zero >>$0", &filler]);
        assert!(process::run(command).await.stderr.contains("No space"));
    };
    for actor in ALL {
        run.get(actor).send().await.assert_served();
    }
    fill().await;
    for actor in ALL {
        for _ in 0..100 {
            run.get(actor).send().await.assert_served();
        }
        run.command(&["sleep", actor]).await;
    }
    run.get("paused").send().await.assert_served();
    // The stops have made a little room.
    fill().await;
    run.get("a").send().await.assert_refused(Reason::ActorFailed);
    run.until_printed(&["why", "a"], &["No space left on device"]).await;

    fs::remove_file(&filler).unwrap();
    for actor in ["paused", "a", "daemon"] {
        run.command(&["restart", actor]).await;
    }
    assert_ends_cleanly(run, 2).await;
}

#[tokio::test]
async fn a_start_takes_the_spare_keeper_and_needs_none_that_is_dead_frozen_or_deleted() {
    let mut run = Run::start("actors: { '{name}': { command: 'python3 server.py {name}' } }").await;
    let next_spare = async |last| {
        let find = async || {
            run.folder.pids("state/actors/spare/keeper.pid").pop().filter(|pid| Some(*pid) != last)
        };
        until_some("a keeper waits", find).await
    };
    run.get("first").send().await.assert_served();
    let mut spare = next_spare(None).await;
    for (actor, is_taken) in
        [("plain", true), ("frozen", true), ("killed", false), ("deleted", false)]
    {
        match actor {
            "frozen" => kill_process(spare, Signal::STOP).unwrap(),
            "killed" => {
                kill(spare);
                until_ended(spare).await;
            }
            "deleted" => fs::remove_dir_all(run.folder.path("state/actors/spare")).unwrap(),
            _ => {}
        }
        run.get(actor).send().await.assert_served();
        assert_eq!(
            (run.keeper(actor) == Some(spare), run.starts(actor).len()),
            (is_taken, 1),
            "{actor}"
        );
        if !is_taken {
            until_ended(spare).await;
        }
        spare = next_spare(Some(spare)).await;
    }

    kill(run.child("coordinator"));
    until_ended(spare).await;
    run.get("after").send().await.assert_served();
    let spare = next_spare(Some(spare)).await;
    run.process.terminate();
    assert!(run.process.exit().await.success());
    until_ended(spare).await;
}
