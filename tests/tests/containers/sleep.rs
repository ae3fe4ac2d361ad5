//! The cycle of sleep and wake.

use futures_util::{SinkExt, StreamExt};
use rouse_proto::Reason;
use rouse_tests::{
    docker::{Project, SERVE},
    wait::PATIENCE,
};
use tokio_tungstenite::tungstenite::Message;

use crate::{assert_answers, until_noted};

#[tokio::test]
async fn one_label_puts_a_container_to_sleep_but_never_under_a_request() {
    let project = Project::start().await;
    project
        .enable("a", &[], &format!("python3 -c \"open('large', 'w').truncate(64 << 20)\"; {SERVE}"))
        .await;
    project.enable("paused", &["--label=rouse.sleep=pause"], SERVE).await;
    project.create("bystander", &[], SERVE).await;
    for name in ["paused", "bystander"] {
        project.command("start", name).await;
    }
    let run = project.run("", &["--idle=2s"]).await;
    let download = run.open_download("a").await;
    project.until_status("paused", "paused").await;
    let started = project.inspect("paused", "State.StartedAt").await;
    assert_answers(&run, "paused", "paused").await;
    project.until_status("paused", "paused").await;
    assert_eq!(project.inspect("paused", "State.StartedAt").await, started);

    download.assert_whole().await;
    project.until_status("a", "exited").await;
    assert_answers(&run, "a", "a").await;
    run.get(&project.container("bystander")).send().await.assert_refused(Reason::InvalidActor);
    drop(run);
    for name in ["a", "bystander"] {
        assert_eq!(project.inspect(name, "State.Status").await, "running");
    }
}

#[tokio::test]
async fn a_container_that_a_stop_would_delete_is_served_and_left_running() {
    let project = Project::start().await;
    project.enable("a", &["--rm"], SERVE).await;
    let run = project.run("", &["--idle=2s"]).await;
    assert_answers(&run, "a", "a").await;
    until_noted(&run, "a", "--rm").await;
    assert_answers(&run, "a", "a").await;
}

#[tokio::test]
async fn the_files_keys_work_as_for_commands() {
    let project = Project::start().await;
    for name in ["lab-a", "lab-b"] {
        project.create(name, &[], SERVE).await;
    }
    let file = "actors:
  lab/{name}:
    container: PROJECT-lab-{name}
    max_awake: 1
    busy: echo $ROUSE_ADDRESS >address; test -e {name}.busy
    passive: [{ path: /healthz, asleep: 204 }]
  lost: { container: PROJECT-lost }";
    let run = project.run(file, &[]).await;
    assert_eq!(run.get("lab/a").path("/healthz").send().await.status, 204);
    assert_answers(&run, "lab/a", "lab-a").await;
    run.folder.write("a.busy", "");
    run.get("lab/b").hold(3000).send().await.assert_refused(Reason::NoCapacity);
    assert_eq!(run.folder.read("address").trim(), project.ip("lab-a").await + ":80");
    let page = run.get("lab/b").header("sec-fetch-mode", "navigate").send().await;
    assert!(page.text().contains("Starting lab/b"), "{page:?}");

    std::fs::remove_file(run.folder.path("a.busy")).unwrap();
    assert_answers(&run, "lab/b", "lab-b").await;
    assert_eq!(project.inspect("lab-a", "State.Status").await, "exited");
    for actor in ["lab/c", "lost"] {
        run.get(actor).send().await.assert_refused(Reason::ActorNotFound);
    }
    until_noted(&run, "lost", &format!("no container `{}`", project.container("lost"))).await;
}

#[tokio::test]
async fn labels_keep_a_container_awake_or_let_it_pause_under_a_websocket() {
    let project = Project::start().await;
    let echo = format!(
        "PORT=80 exec python3 - a <<'END'\n{}END",
        include_str!("../../fixtures/programs/echo.py")
    );
    let quiet = ["--label=rouse.sleep=pause", "--label=rouse.quiet_connections=sleep"];
    project.enable("quiet", &quiet, &echo.replace("127.0.0.1", "0.0.0.0")).await;
    let asked = ["--label=rouse.busy=http:/", "--label=rouse.busy_if=working"];
    project.enable("working", &asked, SERVE).await;
    project.enable("done", &asked, SERVE).await;
    project.enable("always", &["--label=rouse.awake=always"], SERVE).await;
    let run = project.run("", &["--idle=2s"]).await;
    // Each of these answers with its own name.
    for actor in ["working", "done"] {
        assert_answers(&run, actor, actor).await;
    }
    let mut socket = run.get("quiet").websocket().open_websocket().await;
    project.until_status("quiet", "paused").await;
    socket.send(Message::text("hello")).await.unwrap();
    let echoed = tokio::time::timeout(PATIENCE, socket.next()).await.unwrap();
    assert_eq!(echoed.unwrap().unwrap(), Message::text("hello"));

    project.until_status("done", "exited").await;
    until_noted(&run, "working", "its `busy` check says so").await;
    until_noted(&run, "always", "awake: always").await;
    project.command("kill", "always").await;
    project.until_status("always", "running").await;
}
