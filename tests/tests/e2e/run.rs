//! `rouse run` and `rouse check`.

use std::{fs, net::TcpListener};

use rouse_proto::Reason;
use rouse_tests::{
    client::Call,
    ports::Port,
    process::{Process, rouse, run},
    run::{Folder, Run, kill, process_state, until_ended},
    wait::until,
};
use rustix::process::{Signal, kill_process};
use serde_json::Value;

const TWO: &str = "actors:\n  a:\n    command: SERVER\n  b:\n    command: SERVER\n";

/// Keeps an actor in use until the work is done.
pub async fn under_load<T>(run: &Run, actor: &str, work: impl Future<Output = T>) -> T {
    let load = async {
        loop {
            run.get(actor).send().await.assert_served();
        }
    };
    tokio::select! {
        result = work => result,
        () = load => unreachable!(),
    }
}

#[tokio::test]
async fn one_command_serves_a_program_for_every_host_and_tells_what_happens() {
    let folder = Folder::default();
    folder.write("index.html", "hello");
    let program = ["python3", "-m", "http.server", "{port}", "--bind", "127.0.0.1"];
    let mut run = folder.run(&[&["--idle=2s", "--ready=http", "--"], &program[..]].concat()).await;
    run.process.logs(&[&format!("app is at http://{}/", run.listen)]).await;
    for call in [Call::get(run.listen.address, "/"), run.at("any.example.com")] {
        assert_eq!(call.send().await.text(), "hello");
    }
    run.process.logs(&["app: woke in", "for GET /"]).await;
    run.process.logs(&["app | ", "GET / HTTP/1.1"]).await;
    run.process.logs(&["app: went to sleep (idle)"]).await;

    for (words, said) in [
        (&["ls"][..], "app    asleep"),
        (&["wake", "app"], "app woke in"),
        (&["why", "app"], "rouse wake"),
        (&["status"], "memory store"),
        (&["sleep", "app"], "went to sleep"),
    ] {
        let finished = run.folder.finish(words).await;
        assert!(
            finished.stdout.contains(said),
            "{words:?}: {}{}",
            finished.stdout,
            finished.stderr
        );
    }
    run.process.signal(Signal::INT);
    assert!(run.process.exit().await.success());
}

#[tokio::test]
async fn at_shutdown_an_open_request_ends_first_and_then_nothing_is_left() {
    let mut run = Run::start(TWO).await;
    let download = run.open_download("a").await;
    let all = [run.child("envoy"), run.child("coordinator"), run.starts("a")[0]];
    run.process.terminate();
    until("it takes no new client", async || run.get("a").try_send().await.is_err()).await;
    download.assert_whole().await;
    assert!(run.process.exit().await.success());
    assert_eq!(all.map(process_state), [None; 3]);
}

#[tokio::test]
async fn a_killed_coordinator_fails_no_request_and_restarts_no_actor_even_if_the_file_is_bad() {
    let slow = "  slow:\n    command: touch began; until [ -e go ]; do sleep 0.1; done; SERVER\n";
    let run = Run::start(&format!("{TWO}{slow}")).await;
    let (download, held) = (run.open_download("a").await, run.get("slow").start());
    until("it is starting", async || run.folder.path("began").exists()).await;
    run.folder.save("actors: [");
    under_load(&run, "a", async {
        kill(run.child("coordinator"));
        run.get("b").send().await.assert_served();
        run.folder.write("go", "");
        held.await.unwrap().assert_served();
    })
    .await;
    download.assert_whole().await;
    assert_eq!(["a", "b", "slow"].map(|name| run.starts(name).len()), [1; 3]);
    assert!(run.folder.finish(&["sleep", "a"]).await.succeeded);
    assert_eq!(process_state(run.starts("a")[0]), None);
}

#[tokio::test]
async fn a_killed_run_fails_no_request_and_the_next_starts_no_duplicate() {
    let mut run = Run::start(TWO).await;
    let (download, envoy) = (run.open_download("a").await, run.child("envoy"));
    run.process.kill();
    run.get("b").send().await.assert_served();
    run.process.restart();
    under_load(&run, "b", run.until_serving(2)).await;
    download.assert_whole().await;
    assert_eq!(run.child("envoy"), envoy);

    kill(envoy);
    until("Envoy is back", async || run.get("a").try_send().await.is_ok_and(|r| r.status == 200))
        .await;
    let started = [run.starts("a"), run.starts("b")].concat();
    run.process.terminate();
    assert!(run.process.exit().await.success());
    assert_eq!(started.into_iter().map(process_state).collect::<Vec<_>>(), [None; 2]);
}

#[tokio::test]
async fn a_change_to_the_file_touches_no_other_actor_and_a_bad_one_changes_nothing() {
    let run = Run::start(TWO).await;
    let download = run.open_download("a").await;
    run.get("b").send().await.assert_served();
    run.get("c").send().await.assert_refused(Reason::InvalidActor);
    under_load(&run, "a", async {
        for (half_saved, cause) in [
            ("", "it is empty"),
            ("actors:\n  a:\n    comm", "rouse.yaml:3"),
            ("coordinator: { idel: 5m }", "`idle`"),
        ] {
            run.folder.save(half_saved);
            run.process.logs(&["the file was not applied", cause]).await;
            run.get("b").send().await.assert_served();
        }
        run.folder.save(&TWO.replace("b:", "c:").replace("SERVER", "touch changed; SERVER"));
        until("c is served", async || run.get("c").send().await.status == 200).await;
        // Each of Envoy's workers hears of the change by itself. One that has not heard yet asks for
        // b, and the coordinator says that there is no such actor.
        until("b's host names no actor", async || {
            let reply = run.get("b").send().await;
            assert!(reply.status == 200 || reply.status == 404, "{reply:?}");
            reply.header("x-rouse-reason") == Reason::InvalidActor.name()
        })
        .await;
        until_ended(run.starts("b")[0]).await;
    })
    .await;
    download.assert_whole().await;
    assert_eq!(run.starts("a").len(), 1);

    run.folder
        .save(&TWO.replace("a:\n", "a:\n    idle: 2s\n").replace("SERVER", "touch new; SERVER"));
    kill_process(run.process.pid(), Signal::HUP).unwrap();
    run.until_state("a", "asleep").await;
    run.get("a").send().await.assert_served();
    assert!(run.folder.path("new").exists());
}

#[tokio::test]
async fn what_keeps_a_run_from_starting_is_named_and_leaves_nothing_behind() {
    let (first, taken) = (Run::start(TWO).await, TcpListener::bind("127.0.0.1:0").unwrap());
    let listen = format!("--listen={}", taken.local_addr().unwrap());
    let (empty, valkey) =
        (Folder::default(), format!("coordinator:\n  valkey: valkey://127.0.0.1:1\n{TWO}"));
    for (folder, flags, cause) in [
        (&empty, &[][..], "there is no rouse.yaml here"),
        (&empty, &["--", "no-such-program"], "cannot find the program `no-such-program`"),
        (&empty, &["--envoy=no-envoy", "--", "true"], "needs Envoy 1.37.6 or later: install"),
        (
            &empty,
            &["--envoy=false", "--listen=127.0.0.1:0", "--", "true"],
            "envoy exited with status 1",
        ),
        (&empty, &[&listen, "--", "true"], "cannot listen there"),
        (&first.folder, &["--state-dir=state"], "another Rouse is running"),
        (
            &Folder::with(&valkey),
            &[],
            "rouse.yaml:5: actors.a.command: commands run on one replica",
        ),
    ] {
        let finished = folder.finish(&[&["run"], flags].concat()).await;
        assert!(!finished.succeeded && finished.stderr.contains(cause), "{}", finished.stderr);
    }
    assert!(empty.finish(&["ls", "--admin=127.0.0.1:1"]).await.stderr.contains("check --admin"));
    assert_eq!(fs::read_dir(empty.path("home/.local/state/rouse/runs")).unwrap().count(), 0);
    first.get("a").send().await.assert_served();
}

#[tokio::test]
async fn check_lists_each_actor_with_its_hosts_and_names_a_wrong_flag_by_its_line() {
    let folder = Folder::with("actors:\n  a: { command: [nope] }\n  lab/{name}: { command: x }\n");
    let checked = folder.finish(&["check"]).await;
    assert!(checked.succeeded && checked.stdout.contains("lab/{name}  {name}.lab.localhost"));
    assert!(
        checked.stderr.contains("rouse.yaml:2: actors.a.command: cannot find the program `nope`")
    );
    let json: Value =
        serde_json::from_str(&folder.finish(&["check", "--json"]).await.stdout).unwrap();
    assert_eq!(json["actors"][0]["hosts"][0], "a.localhost");

    for (file, said) in [
        (
            "gateway:\n  max-hold: 5s",
            ":2: gateway.max-hold: there is no key `max-hold`; the nearest is `max_hold`",
        ),
        ("gateway:\n  listen: 8080", ":2: gateway.listen: invalid value '8080'"),
        ("gateway:\n  waiting_page: maybe", ":2: gateway.waiting_page: write true or false"),
        ("gateway:\n  tls_key: key.pem", ":1: gateway: --tls-key needs --tls-cert"),
        ("\ncoordinator:\n  lease_ttl: [1s]", ":3: coordinator.lease_ttl: write one value"),
        ("actors:\n  a:", ":2: actors.a: give it a `command`"),
    ] {
        let checked = Folder::with(file).finish(&["check"]).await;
        assert!(!checked.succeeded && checked.stderr.contains(said), "{file}: {}", checked.stderr);
    }
}

#[tokio::test]
async fn check_warns_of_a_program_on_the_gateways_own_port() {
    let warning = "rouse.yaml:2: actors.a.port: Rouse itself listens at";
    for (gateway, clashes) in [
        ("{}", true),
        ("{ listen: '0.0.0.0:8080' }", true),
        ("{ listen: '127.0.0.1:8081' }", false),
        ("{ listen: '192.0.2.1:8080' }", false),
    ] {
        let file = format!("actors:\n  a: {{ command: 'true', port: 8080 }}\ngateway: {gateway}");
        let checked = Folder::with(&file).finish(&["check"]).await;
        assert!(checked.succeeded, "{gateway}: {}", checked.stderr);
        assert_eq!(checked.stderr.contains(warning), clashes, "{gateway}: {}", checked.stderr);
    }
}

#[tokio::test]
async fn a_flag_wins_over_a_variable_and_that_over_the_file_whose_paths_start_at_it() {
    let folder = Folder::default();
    folder.write(
        "conf/rouse.yaml",
        "gateway: { hold: 7s, max_hold: 9s, access_log: log }
coordinator: { node_id: file, listen: '127.0.0.1:0', admin_listen: '127.0.0.1:0' }",
    );
    let config =
        folder.finish(&["envoy-config", "--config=conf/rouse.yaml", "--hold=3s"]).await.stdout;
    for expected in
        [r#""hold": "3000ms""#, r#""max_hold": "9000ms""#, "/conf/log", r#""directory": true"#]
    {
        assert!(config.contains(expected), "{expected}");
    }
    for (variable, flags, node) in
        [(false, &[][..], "file"), (true, &[], "variable"), (true, &["--node-id=flag"], "flag")]
    {
        let mut serve = folder.rouse(&[&["serve", "--config=conf/rouse.yaml"], flags].concat());
        serve.envs(variable.then_some(("ROUSE_NODE_ID", "variable")));
        Process::start(serve).logs(&["serving", &format!("node=\"{node}\"")]).await;
    }
}

#[tokio::test]
async fn the_binary_alone_is_enough() {
    let folder = Folder::with(TWO);
    let mut copy = std::process::Command::new("cp");
    copy.arg(rouse("run").get_program()).arg(folder.path("rouse"));
    assert!(run(copy).await.succeeded);
    let lone = |words: &[&str]| {
        let (usual, mut command) =
            (folder.rouse(words), std::process::Command::new(folder.path("rouse")));
        command
            .args(words)
            .current_dir(folder.path(""))
            .envs(usual.get_envs().flat_map(|(k, v)| Some((k, v?))));
        command
    };
    folder.write("envoy.yaml", &run(lone(&["envoy-config"])).await.stdout);
    let mut validate = rouse_tests::process::tool("envoy");
    validate.args(["--mode", "validate", "--config-path"]).arg(folder.path("envoy.yaml"));
    assert!(folder.read("envoy.yaml").contains("inline_bytes") && run(validate).await.succeeded);

    let listen = rouse_tests::ports::Port::free();
    let process = Process::start(lone(&["run", &format!("--listen={listen}")]));
    let run = Run { process, listen, folder };
    run.until_serving(1).await;
    run.get("a").send().await.assert_served();
}

#[tokio::test]
async fn of_two_runs_that_start_together_on_one_port_one_serves_and_the_other_says_why() {
    let port = Port::free();
    let mut runs = ["a", "b"].map(|name| {
        let folder = Folder::with("actors: { app: { command: 'SERVER', hosts: '*' } }");
        folder.write("index.html", name);
        let process = Process::start(folder.rouse(&[
            "run",
            "--state-dir=state",
            &format!("--listen={port}"),
        ]));
        Run { process, listen: Port::free(), folder }
    });
    until("one has failed", async || runs.iter_mut().any(|run| !run.process.is_running())).await;
    runs.sort_by_key(|run| run.process.log().contains("cannot listen"));
    let [winner, loser] = &runs;
    assert!(
        loser.process.log().contains(&format!("{port}: cannot listen there")),
        "{}",
        loser.process.log()
    );
    winner.until_serving(1).await;
    for _ in 0..20 {
        assert_eq!(
            Call::get(port.address, "/").send().await.text(),
            winner.folder.read("index.html")
        );
    }
}

#[tokio::test]
async fn a_setting_and_the_one_that_it_needs_may_come_from_the_file_or_from_a_flag() {
    let folder = Folder::with("gateway: { tls_key: key.pem }");
    let print = ["envoy-config", "--config=rouse.yaml", "--skip-file-checks"];
    for words in [&["check"][..], &print] {
        let alone = folder.finish(words).await;
        assert!(
            !alone.succeeded && alone.stderr.contains("--tls-key needs --tls-cert"),
            "{}",
            alone.stderr
        );
    }
    assert!(folder.finish(&[&print[..], &["--tls-cert=cert.pem"]].concat()).await.succeeded);
    folder.save("gateway: { tls_cert: cert.pem }");
    assert!(folder.finish(&[&print[..], &["--tls-key=key.pem"]].concat()).await.succeeded);
}

#[tokio::test]
async fn a_save_that_changes_only_the_gateway_is_said_to_need_a_restart() {
    let run = Run::start("actors: {}").await;
    run.folder.save("gateway: { max_hold: 90s }\nactors: {}");
    run.process.logs(&["`gateway` and `coordinator` need a restart"]).await;
    assert!(run.folder.read("state/last-good.yaml").contains("90s"));
}
