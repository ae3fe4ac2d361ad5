//! Actors that are programs.

use std::net::TcpListener;

use futures_util::future::join_all;
use rouse_proto::Reason;
use rouse_tests::{
    client::Call,
    run::{Folder, Run, kill, process_state, until_ended},
    wait::until,
};

use crate::run::under_load;

#[tokio::test]
async fn a_program_that_does_not_start_fails_its_requests_and_why_tells_the_cause() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    let run = Run::start(&format!(
        "actors:
  exits: {{ command: 'echo $$ >>exits.starts; printf \"no\\\\033[31m database\" >&2; exit 3' }}
  deaf: {{ command: 'echo $$ >deaf.starts; exec sleep 99', start_timeout: 1s }}
  missing: {{ command: [no-such-program] }}
  misspelt: {{ command: no-such-program }}
  homeless: {{ command: 'true', dir: nowhere }}
  squatted: {{ command: 'true', port: {port} }}"
    ))
    .await;
    for (actor, causes) in [
        ("exits", &["exited with status 3", "no database"][..]),
        ("deaf", &["not ready within `start_timeout`", "nothing listens"]),
        ("missing", &["cannot run `no-such-program`"]),
        ("misspelt", &["a program was not found", "no-such-program"]),
        ("homeless", &["nowhere, is not a folder"]),
        ("squatted", &["another program has its port"]),
    ] {
        let reply = run.get(actor).send().await;
        assert_eq!(
            reply.assert_refused(Reason::ActorFailed).text(),
            Reason::ActorFailed.problem_json()
        );
        until("why has it", async || !run.why(actor).await["history"][0].is_null()).await;
        let why = run.folder.finish(&["why", actor]).await.stdout;
        assert!(causes.iter().all(|cause| why.contains(cause)) && !why.contains('\x1b'), "{why}");
    }
    until_ended(run.starts("deaf")[0]).await;
    for _ in 0..30 {
        run.get("exits").send().await.assert_refused(Reason::ActorFailed);
    }
    assert!(run.starts("exits").len() < 10, "starts back off");

    let from_a_web_page = Call::new(run.admin(), "rebound.example").path("/actors/exits");
    for call in [from_a_web_page, Call::get(run.admin(), "/actors?history")] {
        let shown = call.send().await.text();
        assert!(shown.contains("status 3") && !shown.contains("database"), "{shown}");
    }
}

#[tokio::test]
async fn the_next_request_after_a_crash_starts_it_again() {
    let run = Run::start("actors:\n  a:\n    command: SERVER").await;
    for starts in 1..=3 {
        run.get("a").send().await.assert_served();
        assert_eq!(run.starts("a").len(), starts);
        let pid = run.starts("a")[starts - 1];
        kill(pid);
        until_ended(pid).await;
    }
    run.until_state("a", "asleep").await;
    let why = run.folder.finish(&["why", "a"]).await.stdout;
    assert!(why.contains("stopped by itself") && why.contains("killed by signal 9"), "{why}");
}

#[tokio::test]
async fn nothing_is_left_of_a_program_that_hides_ignores_term_and_writes_without_end() {
    let folder = Folder::with(
        "actors:
  a:
    stop_timeout: 500ms
    command: |
      trap '' TERM
      (setsid sh -c 'echo $$ >>a.starts; exec sleep 99' &)
      yes & echo $! >>a.starts
      tr -d '\\n' </dev/zero & echo $! >>a.starts
      SERVER
  daemon:
    command: (SERVER) & echo $! >daemon.pid",
    );
    let run = folder.run(&[]).await;
    for actor in ["a", "daemon"] {
        run.get(actor).send().await.assert_served();
    }
    assert!(run.why("a").await["output"].as_array().unwrap().len() <= 30);
    let all = [run.starts("a"), run.folder.pids("daemon.pid")].concat();
    assert_eq!(all.iter().flat_map(|pid| process_state(*pid)).count(), 5);
    for actor in ["a", "daemon"] {
        assert!(run.folder.finish(&["sleep", actor]).await.succeeded);
    }
    assert_eq!(all.iter().flat_map(|pid| process_state(*pid)).count(), 0);
    let left = std::fs::read_dir(run.folder.path("state/actors")).unwrap().flatten();
    let left: Vec<_> = left.map(|entry| entry.file_name()).filter(|name| name != "spare").collect();
    assert_eq!(left, ["lock"]);
}

#[tokio::test]
async fn a_paused_program_keeps_its_memory_through_a_crash_of_the_coordinator() {
    let run =
        Run::start("actors:\n  a:\n    command: SERVER\n    sleep: pause\n    idle: 2s").await;
    for crashes in [false, true] {
        run.get("a").send().await.assert_served();
        run.until_state("a", "asleep").await;
        until("it is frozen", async || process_state(run.starts("a")[0]) == Some('T')).await;
        if crashes {
            kill(run.child("coordinator"));
        }
    }
    run.get("a").send().await.assert_served();
    assert_eq!(run.starts("a").len(), 1);
}

#[tokio::test]
async fn a_family_has_an_actor_for_each_name_that_has_a_folder() {
    let folder = Folder::with(
        "actors:
  lab/{name}:
    command: env >env; SERVER
    dir: labs/{name}
    env: { OWN: '{name}:{port}' }
    ready: exec:test -e env
  few/{name}: { command: 'SERVER', names: [one] }",
    );
    ["ann", "bo"].iter().for_each(|name| folder.write(&format!("labs/{name}/index.html"), name));
    let run = folder.run(&[]).await;
    for name in ["ann", "bo"] {
        assert_eq!(run.get(&format!("lab/{name}")).send().await.text(), name);
        let env = run.folder.read(&format!("labs/{name}/env"));
        let port = env.lines().find_map(|line| line.strip_prefix("PORT=")).unwrap();
        assert!(env.contains(&format!("OWN={name}:{port}\n")));
        let ours: Vec<_> = env.lines().filter(|line| line.starts_with("ROUSE_")).collect();
        assert_eq!(ours, [format!("ROUSE_ACTOR=lab/{name}")]);
    }
    run.get("few/one").send().await.assert_served();
    for actor in ["lab/cy", "few/two"] {
        run.get(actor).send().await.assert_refused(Reason::ActorNotFound);
    }
    for name in ["a_b", "$(id)", "..", "-rf", "a;b"] {
        assert!([400, 404].contains(&run.at(&format!("{name}.lab.localhost")).send().await.status));
    }
}

#[tokio::test]
async fn two_busy_actors_that_share_one_place_take_turns_and_never_run_together() {
    let run = Run::start(
        "defaults:
  group: gpu
  max_awake: 1
  command: exec flock --nonblock gpu sh -c 'SERVER'
actors: { a: {}, b: {} }",
    )
    .await;
    let turns = until("each has had two turns", async || {
        ["a", "b"].iter().all(|name| run.starts(name).len() >= 2)
    });
    under_load(&run, "a", under_load(&run, "b", turns)).await;
}

#[tokio::test]
async fn room_is_made_by_the_longest_idle_and_never_by_one_that_is_busy_or_in_use() {
    let run = Run::start(
        "actors:\n  x/{name}:\n    command: SERVER\n    max_awake: 3\n    busy: test -e {name}.busy",
    )
    .await;
    for actor in ["x/a", "x/b", "x/c"] {
        run.get(actor).send().await.assert_served();
        run.until_unused(actor).await;
    }
    run.folder.write("a.busy", "");
    run.get("x/d").send().await.assert_served();
    let is_running = |name| process_state(run.starts(name)[0]).is_some();
    assert_eq!(["a", "b", "c"].map(is_running), [true, false, true]);

    let downloads = join_all(["x/c", "x/d"].map(|actor| run.open_download(actor))).await;
    run.get("x/e").hold(3000).send().await.assert_refused(Reason::NoCapacity);
    join_all(downloads.into_iter().map(|download| download.assert_whole())).await;
    run.get("x/e").send().await.assert_served();
    assert!(is_running("a"));
}

#[tokio::test]
async fn busy_keeps_an_actor_awake_and_a_request_during_a_slow_one_is_not_stopped_under() {
    let run = Run::start(
        "defaults: { idle: 2s, command: 'SERVER' }
actors:
  busy: { busy: test -e working }
  broken: { busy: no-such-program }
  slow: { busy: 'echo $$ >>asked; until [ -e answer ]; do sleep 0.1; done; false' }",
    )
    .await;
    run.folder.write("working", "");
    for actor in ["busy", "broken", "slow"] {
        run.get(actor).send().await.assert_served();
    }
    until("it is being asked", async || !run.folder.pids("asked").is_empty()).await;
    let download = run.open_download("slow").await;
    run.folder.write("answer", "");
    run.process.logs(&["busy: kept awake", "says so"]).await;
    run.process.logs(&["broken: kept awake", "counts as busy", "not found"]).await;
    assert!(run.folder.finish(&["sleep", "busy"]).await.stderr.contains("says so"));

    std::fs::remove_file(run.folder.path("working")).unwrap();
    run.until_state("busy", "asleep").await;
    download.assert_whole().await;
    run.until_state("slow", "asleep").await;
    assert_eq!((run.starts("slow").len(), &run.why("broken").await["state"]), (1, &"awake".into()));
}

#[tokio::test]
async fn a_program_that_could_not_start_again_is_not_stopped() {
    tokio::join!(
        is_kept_awake_while_it_is_gone("[./serve, '{port}']"),
        is_kept_awake_while_it_is_gone("'./serve {port}'")
    );
}

async fn is_kept_awake_while_it_is_gone(command: &str) {
    let folder =
        Folder::with(&format!("actors: {{ a: {{ command: {command}, dir: site, idle: 2s }} }}"));
    let install = |folder: &Folder| {
        folder.write_script(
            "site/serve",
            "exec python3 -m http.server $1 --bind 127.0.0.1 --directory /",
        );
    };
    install(&folder);
    let run = folder.run(&[]).await;
    run.get("a").send().await.assert_served();
    for (gone, cause) in [("site/serve", "cannot find the program"), ("site", "is gone")] {
        std::fs::rename(run.folder.path(gone), run.folder.path(format!("moved-{}", gone.len())))
            .unwrap();
        let refused = run.folder.finish(&["sleep", "--force", "a"]).await;
        assert!(!refused.succeeded && refused.stderr.contains(cause), "{}", refused.stderr);
    }
    run.process.logs(&["a: kept awake", "could not be started again"]).await;
    run.get("a").send().await.assert_served();
    install(&run.folder);
    run.until_state("a", "asleep").await;
}
