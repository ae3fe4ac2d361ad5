//! Containers that others change.

use std::sync::atomic::Ordering::SeqCst;

use rouse_proto::Reason;
use rouse_tests::{
    client::Call,
    docker::{Project, SERVE, docker},
    wait::until,
};

use crate::assert_answers;

#[tokio::test]
async fn rouse_follows_what_is_done_from_outside() {
    let project = Project::start().await;
    let run = project.run("actors: { named: { container: PROJECT-named } }", &[]).await;
    project.enable("a", &[], SERVE).await;
    project.command("start", "a").await;
    run.until_state("a", "awake").await;
    for words in ["pause", "stop", "kill"] {
        project.command(words, "a").await;
        run.until_state("a", "asleep").await;
        assert_answers(&run, "a", "a").await;
    }
    assert!(run.folder.finish(&["why", "a"]).await.stdout.contains("exited with status 137"));

    project.command("rm --force", "a").await;
    until("it is gone", async || {
        run.get("a").send().await.header("x-rouse-reason") == "invalid_actor"
    })
    .await;
    project.enable("a", &["--env=NAME=again"], SERVE).await;
    until("the new one answers", async || run.get("a").send().await.text() == "again\n").await;

    project.create("other", &[], SERVE).await;
    docker(&["rename", &project.container("other"), &project.container("named")]).await;
    assert_answers(&run, "named", "other").await;
    docker(&["rename", &project.container("named"), &project.container("other")]).await;
    until("it is gone", async || run.get("named").send().await.status == 404).await;
}

#[tokio::test]
async fn no_request_reaches_a_container_that_took_the_address_even_with_events_cut_or_silent() {
    for (is_cut, is_silent) in [(false, false), (true, false), (false, true)] {
        let project = Project::start().await;
        project.enable("a", &[], SERVE).await;
        project.create("thief", &[], SERVE).await;
        let run = project.run("", &[]).await;
        assert_answers(&run, "a", "a").await;
        let address = project.ip("a").await;
        if is_cut {
            project.tap.cut();
        }
        project.tap.mutes_events.store(is_silent, SeqCst);
        project.command("kill", "a").await;
        project.command("start", "thief").await;
        assert_eq!(project.ip("thief").await, address);
        let thief = format!("{address}:80").parse().unwrap();
        until("the thief listens", async || Call::get(thief, "/").try_send().await.is_ok()).await;
        if is_cut {
            run.get("a").hold(1000).send().await.assert_refused(Reason::BackendUnavailable);
            project.tap.mend();
        }
        assert_answers(&run, "a", "a").await;
    }
}

#[tokio::test]
async fn requests_share_inspections_and_unknown_names_cost_the_daemon_nothing() {
    let project = Project::start().await;
    project.enable("a", &[], SERVE).await;
    let run = project.run("", &[]).await;
    assert_answers(&run, "a", "a").await;
    // Other tests' containers cause calls too, so any one quiet spell will do.
    until("fifty unknown names cause no call", async || {
        let before = project.tap.calls.load(SeqCst);
        for _ in 0..50 {
            run.get("no/body").send().await.assert_refused(Reason::ActorNotFound);
        }
        project.tap.calls.load(SeqCst) == before
    })
    .await;
    until("requests cause at most one call in 20 ms", async || {
        let (before, started) = (project.tap.calls.load(SeqCst), std::time::Instant::now());
        for _ in 0..50 {
            assert_answers(&run, "a", "a").await;
        }
        (project.tap.calls.load(SeqCst) - before) as u128 <= 1 + started.elapsed().as_millis() / 20
    })
    .await;
}
