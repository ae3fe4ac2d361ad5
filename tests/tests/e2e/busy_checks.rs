//! `busy: http:/PATH` and `busy_if`, by which an actor says that it has work in the background.

use futures_util::future::join_all;
use rouse_tests::{
    run::{Folder, Run},
    stack::Plan,
    wait::until,
};

use crate::{A, B, cli::run_rouse};

#[tokio::test]
async fn only_a_clear_answer_that_it_is_idle_lets_a_program_sleep() {
    let run = Run::start(
        "actors:
  '{name}': { command: 'exec python3 echo.py {name}', idle: 2s, busy: 'http:/busy', busy_if: working }",
    )
    .await;
    let too_large = format!("200 {}", "x".repeat((1 << 20) + 1));
    let cases = [
        ("conflict", "409", "its `busy` check says so"),
        ("locked", "423", "its `busy` check says so"),
        ("text", "200 still working on it", "its `busy` check says so"),
        ("broken", "500 a secret", "it answered 500"),
        ("moved", "302", "it answered 302"),
        ("large", &too_large, "its answer is over 1 MiB"),
        ("silent", "never", "no answer within 10s"),
    ];
    let check = async |(actor, answer, note): (&str, &str, &str)| {
        run.folder.write(&format!("{actor}.answer"), answer);
        run.get(actor).send().await.assert_served();
        let is_noted = async || run.why(actor).await["note"].to_string().contains(note);
        until(&format!("{actor} has the note: {note}"), is_noted).await;
        run.folder.write(&format!("{actor}.answer"), "200 all done");
        run.until_state(actor, "asleep").await;
        assert_eq!(run.starts(actor).len(), 1, "{actor}");
    };
    join_all(cases.map(check)).await;
    assert!(!run.process.log().contains("a secret"));
}

#[tokio::test]
async fn the_flag_asks_every_actor_of_a_backend_before_its_suspend() {
    // A host answers with a description of the request, which names the actor.
    let serve = &["--idle=2s", "--busy=http:/state", r#"--busy-if="actor":"demo/a""#];
    let stack = Plan { serve, ..Plan::default() }.start().await;
    for actor in [A, B] {
        stack.get(actor).send().await.assert_served_by(actor);
    }
    stack.platform.until_asleep(B).await;
    for replica in &stack.replicas {
        let why = async || replica.admin("/actors/demo/a").send().await.text();
        until("it says why", async || why().await.contains("its `busy` check says so")).await;
    }
    let coordinator = format!("--coordinator={}", stack.replicas[0].listen);
    let refused = run_rouse(&["sleep", &coordinator, A]).await;
    assert!(!refused.succeeded && refused.stderr.contains("--force"), "{}", refused.stderr);
    assert_eq!(stack.platform.suspend_calls(A), 0);
    assert!(run_rouse(&["sleep", "--force", &coordinator, A]).await.succeeded);
    stack.platform.until_asleep(A).await;
}

#[tokio::test]
async fn a_check_that_cannot_work_is_named() {
    for (keys, words) in [
        ("busy: 'http://other.test/busy'", "http:/"),
        ("busy: 'http:busy'", "http:/"),
        ("busy: http", "http:/"),
        ("busy: 'HTTP:/busy'", "http:/"),
        ("busy: 'exec:true'", "without exec:"),
        ("busy_if: working", "it needs `busy`"),
        ("busy: 'true', busy_if: working", "it needs `busy`"),
        ("quiet_connections: close", "keep_awake"),
    ] {
        let folder = Folder::with(&format!("actors: {{ a: {{ command: 'true', {keys} }} }}"));
        let checked = folder.finish(&["check"]).await;
        assert!(!checked.succeeded && checked.stderr.contains(words), "{keys}: {}", checked.stderr);
    }
    let folder = Folder::with("actors: { a: { command: 'true', busy: /status } }");
    let warned = folder.finish(&["check"]).await.stderr;
    assert!(warned.contains("`/status`") && warned.contains("http:/PATH"), "{warned}");
}
