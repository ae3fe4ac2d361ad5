//! When a container is given its first request, and by which way.

use std::sync::atomic::Ordering::SeqCst;

use rouse_proto::Reason;
use rouse_tests::{
    docker::{Project, SERVE, docker},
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
