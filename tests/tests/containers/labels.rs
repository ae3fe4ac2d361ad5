//! Labels, which anyone who can make a container or an image can write.

use rouse_proto::Reason;
use rouse_tests::{
    docker::{Project, SERVE},
    process::run,
    run::Folder,
};

use crate::{assert_answers, until_noted};

#[tokio::test]
async fn a_bad_label_fails_only_its_actor_and_none_runs_a_command_or_takes_a_host() {
    let (project, other) = (Project::start().await, Project::start().await);
    let flags = [
        "--label=rouse.enabled=true",
        "--label=rouse.hosts=shop.apps.test",
        "--label=rouse.stop=touch ran",
    ];
    project.create("My_Shop.1", &flags, SERVE).await;
    other.enable("db", &[], SERVE).await;
    let mistakes = [
        ("thief", "hosts=shop.apps.test", "has it"),
        ("greedy", "hosts=bank.test", "--allow-hosts"),
        ("runner", "ready=exec:touch ran", "cannot run a command"),
        ("asker", "busy=touch ran", "cannot run a command"),
        ("prober", "busy=http://other.test/", "http:/"),
        ("hasty", "idle=1", "rouse.idle"),
        ("stranger", "needs=db", "Compose project"),
    ];
    for (name, label, _) in mistakes {
        project.enable(name, &[&format!("--label=rouse.{label}")], SERVE).await;
    }
    let run = project.run("coordinator: { allow_hosts: apps.test }", &[]).await;
    for (name, label, cause) in mistakes {
        // A mistake in `hosts` must not open the default host.
        let reason =
            if label.starts_with("hosts") { Reason::InvalidActor } else { Reason::ActorFailed };
        run.get(name).send().await.assert_refused(reason);
        until_noted(&run, name, cause).await;
    }
    assert_eq!(run.at("shop.apps.test").send().await.text(), "My_Shop.1\n");
    assert!(run.folder.finish(&["sleep", &project.container("my-shop-1")]).await.succeeded);
    run.process.logs(&["ignoring a label", "rouse.stop"]).await;
    assert!(!run.folder.path("ran").exists());
}

#[tokio::test]
async fn a_missing_socket_is_named() {
    let folder = Folder::default();
    let socket = format!("unix://{}", folder.path("no.sock").display());
    for words in [&["run", "--listen=127.0.0.1:0"][..], &["doctor"]] {
        let mut command = folder.rouse(&[words, &["--backend=docker://"]].concat());
        command.env("DOCKER_HOST", &socket);
        let finished = run(command).await;
        let said = finished.stdout + &finished.stderr;
        assert!(
            !finished.succeeded && said.contains(&format!("cannot use Docker at {socket}")),
            "{said}"
        );
    }
}

#[tokio::test]
async fn a_container_that_runs_with_a_bad_label_is_served_kept_awake_and_reached_no_further() {
    let project = Project::start().await;
    project.enable("hasty", &["--label=rouse.idle=5M", "--label=rouse.needs=nobody"], SERVE).await;
    project.enable("private", &["--label=rouse.hosts=secret.test,http://typo"], SERVE).await;
    project.enable("clock", &[], SERVE).await;
    for name in ["hasty", "private"] {
        project.command("start", name).await;
    }
    let run = project.run("", &["--idle=2s"]).await;
    assert_answers(&run, "hasty", "hasty").await;
    assert_eq!(run.at("secret.test").send().await.text(), "private\n");
    run.get("private").send().await.assert_refused(Reason::InvalidActor);
    assert_answers(&run, "clock", "clock").await;
    project.until_status("clock", "exited").await;
    for name in ["hasty", "private"] {
        until_noted(&run, name, "kept awake until that is mended").await;
        assert_eq!(run.why(name).await["state"], "awake");
        assert!(!run.folder.finish(&["sleep", "--force", name]).await.succeeded);
        assert_eq!(project.inspect(name, "State.Status").await, "running");
    }
}

#[tokio::test]
async fn a_group_holds_within_its_project_and_a_near_miss_is_named() {
    let (project, other) = (Project::start().await, Project::start().await);
    project.enable("a", &["--label=rouse.group=gpu", "--label=rouse.max_awake=1"], SERVE).await;
    project.enable("b", &["--label=rouse.group=gpu", "--label=rouse.idel=5m"], SERVE).await;
    other.enable("c", &["--label=rouse.group=gpu", "--label=rouse.max_awake=1"], SERVE).await;
    project.enable("lone", &["--label=rouse.max_awake=1"], SERVE).await;
    project.enable("boundless", &["--label=rouse.group=cpu"], SERVE).await;
    project.create("typo", &["--label=rouse.enable=true"], SERVE).await;
    let both = format!("--backend=docker://{},{}", project.name, other.name);
    let run = Folder::default().run(&[&both]).await;
    for actor in ["c", "a", "b"] {
        assert_answers(&run, actor, actor).await;
    }
    assert_eq!(project.inspect("a", "State.Status").await, "exited");
    assert_eq!(other.inspect("c", "State.Status").await, "running");

    until_noted(&run, "lone", "the same rouse.group").await;
    until_noted(&run, "boundless", "rouse.max_awake").await;
    until_noted(&run, "b", "rouse.idel; write rouse.idle").await;
    until_noted(&run, &project.container("typo"), "rouse.enable; write rouse.enabled").await;
    run.process.logs(&["typo", "rouse.enable; write rouse.enabled"]).await;
    run.get(&project.container("typo")).send().await.assert_refused(Reason::InvalidActor);
}
