//! `needs`, across commands and containers.

use rouse_proto::Reason;
use rouse_tests::{
    docker::{Project, SERVE},
    run::Run,
    wait::until,
};

use crate::{assert_answers, until_noted};

#[tokio::test]
async fn a_database_that_two_need_starts_once_first_and_sleeps_last() {
    let project = Project::start().await;
    project.create("db", &[], &format!("sleep 1; {SERVE}")).await;
    project.create("app", &[], SERVE).await;
    let file = "defaults: { idle: 2s, needs: [db] }
coordinator: { max_concurrent_resumes: 1 }
actors:
  db: { container: PROJECT-db, hosts: [] }
  app: { container: PROJECT-app }
  tool: { command: 'SERVER', busy: test -e working }";
    let run = project.run(file, &[]).await;
    run.folder.write("working", "");
    tokio::join!(assert_answers(&run, "app", "app"), run.get("tool").send()).1.assert_served();
    run.process.logs(&["db: kept awake", "needs it"]).await;
    project.until_status("app", "exited").await;
    std::fs::remove_file(run.folder.path("working")).unwrap();
    run.process.logs(&["db: went to sleep"]).await;

    let log = run.process.log();
    let story: Vec<_> =
        log.lines().filter(|line| line.contains(": woke") || line.contains(": went")).collect();
    assert!(
        story.len() == 6 && story[0].starts_with("db: woke") && story[5].starts_with("db: went"),
        "{story:#?}"
    );
}

#[tokio::test]
async fn a_need_that_crashes_comes_back_and_one_that_cannot_start_is_named() {
    let project = Project::start().await;
    project.enable("db", &[], SERVE).await;
    project
        .enable(
            "worker",
            &["--label=rouse.hosts=", "--expose=81", "--label=rouse.ready=none"],
            "exec sleep 99",
        )
        .await;
    project.enable("app", &["--label=rouse.needs=db, worker"], SERVE).await;
    project.enable("corrupt", &[], "exit 1").await;
    project.enable("orphan", &["--label=rouse.needs=corrupt"], SERVE).await;
    let run = project.run("", &[]).await;
    assert_answers(&run, "app", "app").await;
    project.command("kill", "db").await;
    until("it is back", async || {
        assert_answers(&run, "app", "app").await;
        project.inspect("db", "State.Status").await == "running"
    })
    .await;
    assert_eq!(project.inspect("worker", "State.Status").await, "running");

    run.get("orphan").send().await.assert_refused(Reason::ActorFailed);
    until_noted(&run, "orphan", "it needs `corrupt`").await;
    assert_eq!(project.inspect("orphan", "State.Status").await, "created");
}

#[tokio::test]
async fn each_member_of_a_family_has_its_own_need_which_outlives_it_at_shutdown() {
    let mut run = Run::start(
        "defaults:
  command: (SERVER) & trap 'sleep $DELAY; echo $ROUSE_ACTOR >>ended; exit' TERM; wait
actors:
  db/{name}: { env: { DELAY: 0 } }
  app/{name}: { env: { DELAY: 0.5 }, needs: 'db/{name}' }",
    )
    .await;
    run.get("app/ann").send().await.assert_served();
    run.process.terminate();
    run.process.exit().await;
    assert_eq!(run.folder.read("ended"), "app/ann\ndb/ann\n");
}

#[tokio::test]
async fn an_app_waits_for_a_need_with_two_ports_and_for_a_job_that_runs_once() {
    let project = Project::start().await;
    let fetch = "python3 -c 'import socket; socket.create_connection((\"db\", 80))'";
    project
        .enable(
            "db",
            &["--expose=33060", "--label=rouse.hosts=", "--network-alias=db"],
            &format!("sleep 2; {SERVE}"),
        )
        .await;
    project
        .enable(
            "migrate",
            &["--label=rouse.ready=exit", "--label=rouse.needs=db"],
            &format!("{fetch} && echo migrated"),
        )
        .await;
    project.enable("app", &["--label=rouse.needs=migrate"], SERVE).await;
    project.enable("broken", &["--label=rouse.ready=exit"], "exit 3").await;
    project.enable("doomed", &["--label=rouse.needs=broken"], SERVE).await;
    let run = project.run("", &[]).await;
    let runs = async || project.command("logs", "migrate").await.matches("migrated").count();
    assert_answers(&run, "app", "app").await;
    rouse_tests::run::kill(run.child("coordinator"));
    run.get("doomed").send().await.assert_refused(Reason::ActorFailed);
    run.until_printed(&["why", "broken"], &["status 3"]).await;
    run.command(&["restart", "app"]).await;
    assert_eq!(runs().await, 1);
    for actor in ["app", "migrate"] {
        run.command(&["sleep", actor]).await;
    }
    assert_answers(&run, "app", "app").await;
    assert_eq!(runs().await, 2);
}
