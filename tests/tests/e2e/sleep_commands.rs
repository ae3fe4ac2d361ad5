//! `rouse ls`, `why` and `sleep`, the page's list of actors, and `rouse doctor` with sleep on.

use rouse_proto::Reason;
use rouse_tests::{
    browser::Browser,
    platform::{Platform, Reply},
    process::Finished,
    stack::{Plan, Stack},
    wait::until,
};
use serde_json::Value;

use crate::{A, B, C, cli::run_rouse, doctor::assert_finds, sleep::open_stream};

async fn patient_stack() -> Stack {
    Plan { serve: &["--idle=10m"], ..Plan::default() }.start().await
}

async fn ask(stack: &Stack, replica: usize, words: &[&str]) -> String {
    let admin = format!("--admin={}", stack.replicas[replica].admin);
    let finished = run_rouse(&[words, &[&admin]].concat()).await;
    assert!(finished.succeeded, "{}", finished.stderr);
    finished.stdout
}

async fn put_to_sleep(stack: &Stack, words: &[&str]) -> Finished {
    let coordinator = format!("--coordinator={}", stack.replicas[1].listen);
    run_rouse(&[&["sleep", &coordinator], words].concat()).await
}

#[tokio::test]
async fn every_replica_lists_each_state_and_remembers_a_failed_wake() {
    let stack = patient_stack().await;
    stack.platform.on_resume(B, Reply::Status(422, "no such\x1b[2J image"));
    stack.platform.on_resume(C, Reply::Stall);
    let _calls = (open_stream(&stack.envoy, &stack.platform, A).await, stack.get(C).start());
    stack.get(B).path("/notes?key=secret").send().await.assert_refused(Reason::ActorFailed);

    for replica in 0..2 {
        let is_listed = async || {
            let listed = ask(&stack, replica, &["ls"]).await;
            let has = |actor, words: &[&str]| {
                listed
                    .lines()
                    .any(|row| row.starts_with(actor) && words.iter().all(|w| row.contains(w)))
            };
            has(A, &["awake", "in use", "in 10m"]) && has(B, &["failed"]) && has(C, &["waking"])
        };
        until("all three are listed", is_listed).await;
        let why = ask(&stack, replica, &["why", B]).await;
        assert!(["wake failed", "GET /notes", "image"].iter().all(|w| why.contains(w)), "{why}");
        assert!(!why.contains('\x1b') && !why.contains("secret"), "{why}");
    }
    assert!(ask(&stack, 0, &["why", "demo/unheard-of"]).await.contains("asleep"));
}

#[tokio::test]
async fn a_history_is_bounded_and_kept_with_sleep_off() {
    let stack = Plan { replicas: 1, ..Plan::default() }.start().await;
    for _ in 0..15 {
        stack.get(A).send().await.assert_served_by(A);
        stack.platform.suspend(A).await;
    }
    let why: Value = serde_json::from_str(&ask(&stack, 0, &["why", A, "--json"]).await).unwrap();
    assert_eq!(why["history"].as_array().unwrap().len(), 10);
    assert!(ask(&stack, 0, &["ls"]).await.contains("Sleep is off"));
    let refused =
        run_rouse(&["sleep", A, &format!("--coordinator={}", stack.replicas[0].listen)]).await;
    assert!(!refused.succeeded && refused.stderr.contains("--idle"), "{}", refused.stderr);
}

#[tokio::test]
async fn a_long_list_comes_in_pages() {
    let stack = patient_stack().await;
    stack.platform.run_together((0..1500).map(|number| format!("demo/n{number}")));
    stack.replicas[0].until_metric("rouse_actors_awake", 1501).await;
    let first: Value = stack.replicas[0].admin("/actors").send().await.json();
    assert!(first["cursor"].is_string() && first["actors"].as_array().unwrap().len() < 1500);
    assert_eq!(ask(&stack, 1, &["ls"]).await.lines().count(), 1502);
    assert_eq!(stack.replicas[0].admin("/actors?cursor=x").send().await.status, 400);
}

#[tokio::test]
async fn sleep_lets_open_requests_finish_unless_it_is_forced() {
    let stack = patient_stack().await;
    let platform = &stack.platform;
    let finite = stack.get(A).path("/events/60/100").named("finite").start();
    let endless = tokio::spawn(stack.get(B).path("/events/1000/100").named("endless").try_send());
    until("both are open", async || {
        ["finite", "endless"].iter().all(|id| !platform.acts.on(id).is_empty())
    })
    .await;

    let (gentle, refused) = tokio::join!(put_to_sleep(&stack, &[A]), put_to_sleep(&stack, &[B]));
    assert!(gentle.succeeded && platform.host(A).is_none(), "{}", gentle.stderr);
    assert!(finite.await.unwrap().text().ends_with("data: 59\n\n"));
    assert!(!refused.succeeded && refused.stderr.contains("still in use"), "{}", refused.stderr);
    assert!(!endless.is_finished());

    assert!(put_to_sleep(&stack, &[B, "--force"]).await.succeeded);
    assert!(endless.await.unwrap().is_err());
    assert!(put_to_sleep(&stack, &[A]).await.stdout.contains("already"));
    stack.get(A).send().await.assert_served_by(A);
    assert_eq!(stack.replicas[1].metric(r#"rouse_suspends_total{outcome="slept"}"#).await, 2.0);
}

#[tokio::test]
async fn the_page_lists_actors_with_their_wakes_and_sleeps_as_text() {
    let (stack, browser) = (patient_stack().await, Browser::start().await);
    let markup = "<img src=x>";
    stack.platform.on_suspend(B, Reply::Status(409, markup));
    for actor in [A, B] {
        stack.get(actor).path("/notes").send().await.assert_served_by(actor);
    }
    tokio::join!(put_to_sleep(&stack, &[A]), put_to_sleep(&stack, &[B]));
    browser.resize(1280, 800).await;
    browser.open(&format!("http://{}/#actor={A}", stack.replicas[1].admin)).await;
    for text in ["demo/a\tasleep", "demo/b\tawake", "Woke in", "(GET)", "Went to sleep in"] {
        browser.until_shows(text).await;
    }
    browser.click(&format!("a[href='#actor={B}']")).await;
    browser.until_shows(markup).await;
    assert_eq!(browser.evaluate("document.images.length").await, 0);
}

#[tokio::test]
async fn an_idle_time_that_is_too_short_and_a_backend_that_cannot_suspend_are_named() {
    let platform = Platform::start();
    let refused = run_rouse(&["serve", "--backend", &platform.url(), "--idle=1s"]).await;
    assert!(!refused.succeeded && refused.stderr.contains("2s"), "{}", refused.stderr);

    let flags = ["--backend", &platform.url(), "--actor", A, "--idle=10m"];
    let sound = run_rouse(&[&["doctor"], &flags[..]].concat()).await;
    assert!(sound.succeeded && sound.stdout.contains("the backend lists it"), "{}", sound.stdout);
    assert_eq!(platform.stops(A).len(), 1);
    platform.on_suspend(A, Reply::Status(404, ""));
    assert_finds(&flags, &["/suspend"]).await;
}
