//! When a container is given its first request, and by which way.

use std::sync::atomic::Ordering::SeqCst;

use rouse_proto::Reason;
use rouse_tests::{
    docker::{Project, SERVE, docker, setting},
    wait::until,
};

use crate::{assert_answers, until_noted};

#[tokio::test]
async fn rouse_runs_the_health_check_itself() {
    let project = Project::start().await;
    let flags =
        ["--health-cmd=test -e /tmp/healthy", "--health-interval=1h", "--label=rouse.sleep=pause"];
    project.enable("a", &flags, SERVE).await;
    let run = project.run("", &[]).await;
    run.get("a").hold(4000).send().await.assert_refused(Reason::ResumeInProgress);
    docker(&["exec", &project.container("a"), "sh", "-c", ": >healthy"]).await;
    assert_answers(&run, "a", "a").await;
    assert_eq!(project.inspect("a", "State.Health.Status").await, "starting");

    assert!(run.folder.finish(&["sleep", "a"]).await.succeeded);
    assert_answers(&run, "a", "a").await;
    assert_eq!(project.inspect("a", "State.Health.Status").await, "unhealthy");
}

#[tokio::test]
async fn with_no_shared_network_a_published_port_is_used_once_the_program_listens() {
    let project = Project::start().await;
    project.tap.hides_networks.store(true, SeqCst);
    project.enable("a", &["--publish=127.0.0.1::80"], &format!("sleep 1; {SERVE}")).await;
    project.enable("hidden", &[], SERVE).await;
    let run = project.run("", &[]).await;
    assert_answers(&run, "a", "a").await;
    assert!(run.folder.finish(&["wake", "a"]).await.stdout.contains("127.0.0.1"));
    run.get("hidden").send().await.assert_refused(Reason::ActorFailed);
    until_noted(&run, "hidden", "publish its port 80").await;
}

#[tokio::test]
async fn of_several_networks_the_one_that_it_listens_on_is_used() {
    let (project, other) = (Project::start().await, Project::start().await);
    let listen = "echo $NAME >index.html; exec python3 -m http.server 80 --bind $NAME-here";
    let run = project.run("", &[]).await;
    project.enable("a", &["--network-alias=a-here"], listen).await;
    project.enable("b", &[], listen).await;
    project.command(&format!("network connect {}", other.name), "a").await;
    project.command(&format!("network connect --alias=b-here {}", other.name), "b").await;
    for actor in ["a", "b"] {
        run.until_state(actor, "asleep").await;
        assert_answers(&run, actor, actor).await;
    }
    drop(project);
}

#[tokio::test]
async fn a_container_that_does_not_start_fails_its_requests_and_why_tells_the_cause() {
    let project = Project::start().await;
    project.enable("exits", &[], "echo no database; exit 3").await;
    project
        .enable("deaf", &["--label=rouse.start_timeout=1s"], "exec python3 -m http.server 81")
        .await;
    project.enable("loops", &["--restart=unless-stopped"], "exit 4").await;
    project.enable("broken", &["--entrypoint=no-such-program"], "").await;
    project.enable("vague", &["--expose=81"], SERVE).await;
    let run = project.run("", &[]).await;
    for (actor, causes) in [
        ("exits", &["exited with status 3", "no database"][..]),
        ("deaf", &["not ready within `start_timeout`", "refused"]),
        ("loops", &[]),
        ("broken", &["no-such-program"]),
        ("vague", &["[80, 81]", "rouse.port"]),
    ] {
        run.get(actor).send().await.assert_refused(Reason::ActorFailed);
        until("why has it", async || !run.why(actor).await["history"][0].is_null()).await;
        let why = run.folder.finish(&["why", actor]).await.stdout;
        assert!(causes.iter().all(|cause| why.contains(cause)), "{why}");
        let status = project.inspect(actor, "State.Status").await;
        assert!(status == "exited" || status == "created", "{actor} is {status}");
    }
}

#[tokio::test]
async fn behind_a_proxy_that_denies_exec_dockers_own_verdict_counts_and_why_says_so() {
    let project = Project::start().await;
    project.tap.denies_exec.store(true, SeqCst);
    project
        .enable("a", &["--health-cmd=test -e /tmp/healthy", "--health-interval=500ms"], SERVE)
        .await;
    let run = project.run("", &[]).await;
    let held = run.get("a").start();
    run.until_printed(&["why", "a"], &["has been starting for", "does not call it healthy", "403"])
        .await;
    assert!(!held.is_finished());
    docker(&["exec", &project.container("a"), "sh", "-c", ": >healthy"]).await;
    held.await.unwrap().assert_served();
}

#[tokio::test]
async fn one_that_uses_anothers_network_is_served_there_for_as_long_as_that_lasts() {
    let project = Project::start().await;
    project.create("vpn", &["--stop-timeout=0"], "exec sleep 600").await;
    project.command("start", "vpn").await;
    let flags = [
        format!("--name={}", project.container("a")),
        format!("--network=container:{}", project.container("vpn")),
        format!("--label=com.docker.compose.project={}", project.name),
    ];
    let usual = "create --label=rouse.enabled=true --label=rouse.name=a --label=rouse.port=80 --env=NAME=a --workdir=/tmp --stop-signal=INT";
    let program = [&setting("PYTHON_IMAGE"), "sh", "-c", SERVE];
    docker(
        &usual
            .split(' ')
            .chain(flags.iter().map(String::as_str))
            .chain(program)
            .collect::<Vec<_>>(),
    )
    .await;
    let run = project.run("", &[]).await;
    assert_answers(&run, "a", "a").await;

    project.command("restart", "vpn").await;
    run.get("a").send().await.assert_refused(Reason::ActorFailed);
    run.until_printed(&["why", "a"], &["whose network it uses"]).await;
    run.command(&["restart", "a"]).await;
    assert_answers(&run, "a", "a").await;
}

#[tokio::test]
async fn a_container_with_this_machines_host_name_is_not_taken_for_rouses_own() {
    let project = Project::start().await;
    project.tap.hides_networks.store(true, SeqCst);
    let name = format!("--hostname={}", rustix::system::uname().nodename().to_str().unwrap());
    project.enable("a", &["--publish=127.0.0.1::80", &name], SERVE).await;
    let run = project.run("", &[]).await;
    assert_answers(&run, "a", "a").await;
    run.command(&["sleep", "a"]).await;
}
