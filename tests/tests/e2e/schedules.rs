//! `awake`, which keeps an actor running with no request. The catalog's tests cover the calendar, and
//! the simulation covers windows that open and close as time passes.

use rouse_proto::Reason;
use rouse_tests::{
    certs::Secrets,
    run::{Folder, Run, kill, process_state},
    stack::Plan,
    wait::{ms, until},
};

use crate::{A, sleep::outlast_idle};

/// This window is open whenever the test runs, and opens anew only on the first of January.
const OPEN: &str = "[{ cron: '0 0 1 1 *', for: 366d, zone: Europe/Berlin }]";
/// This window is open for one second in four years.
const CLOSED: &str = "[{ cron: '17 3 29 2 *', for: 1s }]";

fn file_with(awake: &str) -> String {
    format!(
        "defaults: {{ idle: 2s }}
actors:
  a: {{ command: exec python3 server.py a, awake: {awake}, needs: db, group: one, max_awake: 1 }}
  rival: {{ command: exec python3 server.py rival, group: one, max_awake: 1 }}
  db: {{ command: exec python3 server.py db }}
  clock: {{ command: exec python3 server.py clock }}"
    )
}

#[tokio::test]
async fn an_always_actor_starts_unasked_is_started_again_and_yields_only_to_an_operator() {
    let run = Run::start(&file_with("always")).await;
    run.until_state("a", "awake").await;
    run.get("rival").hold(2500).send().await.assert_refused(Reason::NoCapacity);
    run.outlast_idle("clock").await;
    run.until_printed(&["ls"], &["it has `awake: always`", "`a` needs it"]).await;

    kill(run.child("coordinator"));
    run.outlast_idle("clock").await;
    assert_eq!(run.starts("a").len(), 1);
    kill(run.starts("a")[0]);
    until("it is started again", async || run.starts("a").len() == 2).await;
    run.until_state("a", "awake").await;
    kill(run.starts("db")[0]);
    until("its need is started again", async || run.starts("db").len() == 2).await;

    run.command(&["sleep", "a"]).await;
    run.outlast_idle("clock").await;
    run.until_printed(&["why", "a"], &["asleep", "`rouse sleep` has overridden"]).await;
    assert_eq!(run.starts("a").len(), 2);
    run.get("a").send().await.assert_served();
    run.outlast_idle("clock").await;
    assert!(process_state(run.starts("a")[2]).is_some());
    assert_eq!(run.folder.read("a.twice"), "");
}

#[tokio::test]
async fn a_window_wakes_its_actor_and_idle_time_counts_once_it_is_over() {
    let run = Run::start(&file_with(CLOSED)).await;
    run.until_printed(&["why", "a"], &["asleep", "its next `awake` window is", "03:17 UTC"]).await;
    assert!(run.starts("a").is_empty());
    run.folder.save(&file_with(OPEN));
    run.until_printed(&["why", "a"], &["its `awake` window"]).await;
    run.until_state("a", "awake").await;
    run.outlast_idle("clock").await;
    assert_eq!((run.why("a").await["state"].as_str(), run.wakes("a")), (Some("awake"), 1));
    run.folder.save(&file_with(CLOSED));
    run.until_state("a", "asleep").await;
}

#[tokio::test]
async fn replicas_and_restarts_resume_each_of_a_thousand_actors_once_and_requests_go_first() {
    let names: Vec<_> = (0..1000).map(|number| format!("n{number}")).collect();
    let file = format!("actors: {{ 'team/{{name}}': {{ awake: always, names: {names:?} }} }}");
    let files = Secrets::default();
    let config =
        format!("--config={}", files.put("rouse.yaml", &file.replace("awake: always, ", "")));
    let mut stack = Plan { serve: &["--idle=2s", &config], ..Plan::default() }.start().await;
    let platform = stack.platform.clone();
    let resumes = || names.iter().map(|name| platform.resumes(&format!("team/{name}")).len());
    platform.script_group("team", |script| script.resume_time = ms(3000));
    files.put("rouse.yaml", &file);
    until("the windows are open", async || resumes().any(|count| count > 0)).await;
    stack.get(A).send().await.assert_served_by(A);
    assert!(resumes().any(|count| count == 0), "the request has waited for every window");

    platform.script_group("team", |script| script.resume_time = ms(0));
    until("all are resumed", async || resumes().all(|count| count > 0)).await;
    for replica in &mut stack.replicas {
        replica.drain_and_restart().await;
    }
    outlast_idle(&stack).await;
    assert!(resumes().all(|count| count == 1));
    assert!(names.iter().all(|name| platform.suspend_calls(&format!("team/{name}")) == 0));
}

#[tokio::test]
async fn check_prints_the_next_window_and_names_a_bad_one() {
    let checked = Folder::with(&file_with(CLOSED)).finish(&["check"]).await;
    assert!(checked.stdout.contains("-02-29 03:17 UTC to"), "{}{}", checked.stdout, checked.stderr);
    let window = |keys| file_with(&format!("[{{ {keys} }}]"));
    for (file, words) in [
        (window("cron: '0 25 * * *', for: 1h"), r#"like "0 8 * * 1-5""#),
        (window("cron: '0 8 * * *', for: 1h, zone: Berlin"), "like Europe/Berlin"),
        (window("cron: '0 8 * * *', for: long"), "like 30m"),
        (window("cron: '0 8 * * *', for: 1h, timezone: UTC"), "`zone`"),
        (window("cron: */5 * * * *, for: 1m"), "put quotes"),
        (file_with("true"), "write always"),
        (file_with("always").replace("py rival,", "py rival, awake: always,"), "`max_awake`"),
        ("actors: { '{name}': { command: 'true', awake: always } }".into(), "`names`"),
    ] {
        let checked = Folder::with(&file).finish(&["check"]).await;
        assert!(!checked.succeeded && checked.stderr.contains(words), "{file}: {}", checked.stderr);
    }
}
