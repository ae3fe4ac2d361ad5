//! `needs` and `max_awake` together, under contention and faults. The simulation tries many more orders.

use std::time::Instant;

use futures_util::future::join_all;
use rouse_proto::Reason;
use rouse_tests::{
    run::{Folder, Run, process_state},
    wait::{ms, until},
};
use rustix::process::{Signal, kill_process};

/// Returns the state of each of the actor's programs that is still there, like `S`, or `T` if paused.
fn states(run: &Run, name: &str) -> String {
    run.starts(name)
        .into_iter()
        .filter_map(process_state)
        .map(|state| if state == 'T' { 'T' } else { 'S' })
        .collect()
}

#[tokio::test]
async fn an_idle_app_gives_way_together_with_its_need() {
    let run = Run::start(
        "defaults: { max_awake: 2, command: 'SERVER' }
actors:
  app/{name}: { needs: ['db/{name}'] }
  db/{name}: {}",
    )
    .await;
    for app in ["app/a", "app/b"] {
        run.get(app).send().await.assert_served();
        run.until_unused(app).await;
    }
    run.get("app/c").send().await.assert_served();
    // An app and its database write to the same file of starts.
    assert_eq!(["a", "b", "c"].map(|user| states(&run, user)), ["", "SS", "SS"]);
}

#[tokio::test]
async fn a_burst_of_users_is_served_in_turn_and_never_passes_the_limit() {
    let run = Run::start(
        "defaults:
  group: all
  max_awake: 4
  command: for n in 1 2 3 4; do exec 9>slot$n; flock --nonblock 9 && { SERVER; }; done; touch passed
actors:
  app/{name}: { needs: ['db/{name}'] }
  db/{name}: {}",
    )
    .await;
    let calls = ["a", "b", "c", "d"].map(|user| run.get(&format!("app/{user}")).send());
    join_all(calls).await.iter().for_each(|reply| reply.assert_served());
    assert!(!run.folder.path("passed").exists());
}

#[tokio::test]
async fn a_stall_of_envoy_costs_no_stream_while_another_actor_waits_for_room() {
    let run = Run::start("actors: { 'x/{name}': { command: 'SERVER', max_awake: 1 } }").await;
    let download = run.open_download("x/a").await;
    let waiting = run.get("x/b").start();
    run.until_state("x/b", "waking").await;
    // By the time that this is refused, the download has been reported.
    run.get("x/b").hold(2000).send().await.assert_refused(Reason::NoCapacity);

    kill_process(run.child("envoy"), Signal::STOP).unwrap();
    let stalled = Instant::now();
    until("the stall has outlasted the time fence", async || stalled.elapsed() > ms(6000)).await;
    let during_the_stall = states(&run, "a");
    kill_process(run.child("envoy"), Signal::CONT).unwrap();
    assert_eq!(during_the_stall, "S");
    download.assert_whole().await;
    waiting.await.unwrap().assert_served();
}

#[tokio::test]
async fn a_start_that_nobody_waits_for_gives_its_room_up_and_one_that_is_awaited_keeps_it() {
    let run = Run::start(
        "actors:
  x/{name}:
    command: test {name} = real || { echo $$ >>{name}.starts; exec sleep 1000; }; SERVER
    max_awake: 2",
    )
    .await;
    let awaited = run.get("x/awaited").start();
    until("it has started", async || states(&run, "awaited") == "S").await;
    run.get("x/left").hold(500).send().await.assert_refused(Reason::ResumeInProgress);
    run.get("x/real").send().await.assert_served();
    assert_eq!([states(&run, "left"), states(&run, "awaited")], ["", "S"]);
    assert_eq!(run.starts("awaited").len(), 1);
    awaited.abort();
}

#[tokio::test]
async fn a_need_takes_no_place_among_the_waiters_and_no_resume_slot() {
    let run = Run::start(
        "coordinator: { max_waiters: 1, max_concurrent_resumes: 1 }
defaults: { command: 'SERVER' }
actors: { app: { needs: [api] }, api: { needs: [db] }, db: {} }",
    )
    .await;
    run.get("app").send().await.assert_served();
    assert_eq!(["app", "api", "db"].map(|actor| states(&run, actor)), ["S"; 3]);
}

#[tokio::test]
async fn check_warns_of_a_paused_app_whose_need_is_stopped() {
    let file = |db| {
        format!(
            "defaults: {{ command: 'true' }}\nactors:\n  db: {db}\n  app: {{ sleep: pause, needs: [db] }}"
        )
    };
    let mixed = Folder::with(&file("{}")).finish(&["check"]).await;
    assert!(mixed.succeeded);
    for words in ["rouse.yaml:4", "app.needs", "give `db` `sleep: pause` too"] {
        assert!(mixed.stderr.contains(words), "{}", mixed.stderr);
    }
    for db in ["{ sleep: pause }", "{ idle: never }"] {
        assert_eq!(Folder::with(&file(db)).finish(&["check"]).await.stderr, "");
    }
}

#[tokio::test]
async fn max_paused_stops_the_program_that_has_been_paused_the_longest() {
    let run = Run::start(
        "actors: { 'x/{name}': { command: 'SERVER', sleep: pause, max_awake: 1, max_paused: 1 } }",
    )
    .await;
    for name in ["a", "b", "c"] {
        run.get(&format!("x/{name}")).send().await.assert_served();
    }
    assert_eq!(["a", "b", "c"].map(|name| states(&run, name)), ["", "T", "S"]);
}

#[tokio::test]
async fn an_actor_in_maintenance_is_woken_only_by_hand_and_keeps_what_needs_it_down() {
    let run = Run::start(
        "actors:
  db: { command: python3 server.py db, wake_on: never }
  api: { command: python3 server.py api, needs: [db] }
  app: { command: python3 server.py app, needs: [api] }",
    )
    .await;
    let assert_down = async || {
        for actor in ["db", "api", "app"] {
            run.get(actor).send().await.assert_refused(Reason::ActorAsleep);
            run.get(actor).hold(0).send().await.assert_refused(Reason::ActorAsleep);
        }
    };
    assert_down().await;
    assert!(!run.folder.finish(&["wake", "app"]).await.succeeded);
    assert!(["db", "api", "app"].iter().all(|actor| run.starts(actor).is_empty()));

    run.command(&["wake", "db"]).await;
    run.get("app").send().await.assert_served();
    run.command(&["restart", "--force", "db"]).await;
    run.get("db").send().await.assert_served();
    run.command(&["sleep", "--force", "db"]).await;
    until("no cached route is left", async || {
        run.get("app").send().await.status == 503 && run.get("api").send().await.status == 503
    })
    .await;
    assert_down().await;
    assert_eq!(run.starts("db").len(), 2);
}

#[tokio::test]
async fn an_actor_that_a_browser_has_waited_for_keeps_its_room_until_the_page_can_be_loaded() {
    let file = "actors: { '{name}': { command: 'python3 server.py {name}', max_awake: 1 } }";
    let run = Run::start(file).await;
    let asked = std::time::Instant::now();
    assert_eq!(run.get("page").header("x-rouse-wait", "1").send().await.status, 204);
    run.get("rival").send().await.assert_served();
    assert!(asked.elapsed() >= ms(rouse_proto::timing::LONGEST_TURN));
}
