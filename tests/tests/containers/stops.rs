//! Stops that are under way when a request comes, and `rouse restart` and `rouse logs`.

use rouse_tests::{
    docker::{Project, SERVE},
    process::Process,
    run::{Run, kill},
    wait::until,
};

use crate::assert_answers;

/// Says whether it has been told to stop, and serves on until it is killed.
const SLOW_TO_STOP: &str = "echo fresh >index.html; trap 'echo dying >index.html; echo dying' INT
    python3 -m http.server 80 & while :; do wait; done";

async fn until_dying(project: &Project, count: usize) {
    until("it has been told to stop", async || {
        project.command("logs", "a").await.matches("dying").count() == count
    })
    .await;
}

#[tokio::test]
async fn no_request_reaches_a_dying_container_whoever_stops_it_and_whatever_breaks() {
    let project = Project::start().await;
    project.enable("a", &["--stop-timeout=5"], SLOW_TO_STOP).await;
    let run = project.run("", &[]).await;
    let faults: [&dyn Fn(&Run); 2] = [&|run| kill(run.child("coordinator")), &|_| {
        project.tap.cut();
        project.tap.mend();
    }];
    for (round, fault) in faults.into_iter().enumerate() {
        assert_answers(&run, "a", "fresh").await;
        let _sleep = Process::start(run.folder.rouse(&["sleep", "--force", "a"]));
        until_dying(&project, round + 1).await;
        fault(&run);
        assert_answers(&run, "a", "fresh").await;
    }
    let request = async {
        until_dying(&project, 3).await;
        // The last route has run out once the stop has been seen.
        until("it is seen to stop", async || run.get("a").hold(0).send().await.status != 200).await;
        assert_answers(&run, "a", "fresh").await;
    };
    tokio::join!(project.command("stop", "a"), request);
}

#[tokio::test]
async fn a_container_is_restarted_and_its_output_is_followed_through_that() {
    let project = Project::start().await;
    let script = format!("printf 'began\\033[2J\\n'; {SERVE}");
    project.enable("a", &["--label=rouse.sleep=pause"], &script).await;
    project.enable("terminal", &["--tty"], &script).await;
    let run = project.run("", &[]).await;
    for actor in ["a", "terminal"] {
        let follower = Process::start(run.folder.rouse(&["logs", "-f", actor]));
        assert_answers(&run, actor, actor).await;
        run.command(&["restart", actor]).await;
        run.get(actor).path("/last").send().await;
        follower.logs(&["GET /last"]).await;
        assert_eq!(follower.log(), run.command(&["logs", actor]).await);
        assert_eq!(follower.log().matches("began\n").count(), 2, "{}", follower.log());
        let last = run.command(&["logs", actor, "-n", "1"]).await;
        assert!(last.lines().count() == 1 && last.contains("GET /last"), "{last}");
        assert!(run.command(&["logs", actor, "--raw"]).await.starts_with("began\x1b[2J"));
    }
}
