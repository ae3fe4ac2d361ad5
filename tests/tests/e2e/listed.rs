//! The file's keys for actors that an HTTP backend runs, with several replicas.

use std::collections::BTreeSet;

use rouse_proto::Reason;
use rouse_tests::{
    client::Call,
    platform::{Platform, Reply},
    replica::Replica,
    run::Folder,
    stack::{Plan, Stack},
    wait::until,
};
use serde_json::Value;

use crate::{A, B, C};

async fn stack_for(folder: &Folder) -> Stack {
    let config = format!("--config={}", folder.path("rouse.yaml").display());
    Plan { serve: &[&config], envoy: &["--directory"], envoy_workers: 2, ..Plan::default() }
        .start()
        .await
}

#[tokio::test]
async fn a_listed_actor_has_its_own_backend_hosts_hold_and_sleep_and_others_are_as_before() {
    let own = Platform::start();
    let folder = Folder::with(&format!(
        "actors:
  demo/a: {{ backend: '{}', hosts: '*.shop.test', idle: 2s, busy: test -e working }}
  demo/b: {{ hold: 300ms }}",
        own.url()
    ));
    let stack = stack_for(&folder).await;
    folder.write("working", "");
    Call::new(stack.envoy.address, "www.shop.test").send().await.assert_served_by(A);
    stack.get(A).send().await.assert_refused(Reason::InvalidActor);
    stack.platform.on_resume(B, Reply::Stall);
    stack.get(B).send().await.assert_refused(Reason::ResumeInProgress).assert_ended_at(300);
    stack.get(C).send().await.assert_served_by(C);

    let why = async || stack.replicas[0].admin("/actors/demo/a").send().await.text();
    until("it has been kept awake", async || why().await.contains("kept_awake")).await;
    assert_eq!(own.suspend_calls(A), 0);
    std::fs::remove_file(folder.path("working")).unwrap();
    own.until_asleep(A).await;
    assert_eq!((stack.platform.lookups(A), stack.platform.suspend_calls(C)), (0, 0));
}

#[tokio::test]
async fn passive_requests_keep_nothing_awake_and_under_wake_on_navigation_others_do() {
    let folder = Folder::with(
        "defaults: { idle: 2s }
actors:
  demo/a: { passive: [{ path: /healthz, asleep: 200 }, { header: User-Agent, contains: BOT }] }
  demo/b: { wake_on: navigation }",
    );
    let stack = stack_for(&folder).await;
    let health = stack.get(A).path("/healthz").send().await;
    assert_eq!((health.status, health.header("x-rouse-reason")), (200, "actor_asleep"));
    stack.get(A).header("user-agent", "a-bot").send().await.assert_refused(Reason::ActorAsleep);
    stack.get(B).send().await.assert_refused(Reason::ActorAsleep);

    stack.get(B).header("sec-fetch-mode", "navigate").send().await.assert_served_by(B);
    stack.get(A).send().await.assert_served_by(A);
    until("the monitored one sleeps", async || {
        stack.get(A).path("/healthz").send().await;
        stack.get(B).send().await.assert_served_by(B);
        stack.platform.host(A).is_none()
    })
    .await;
    assert_eq!((stack.platform.resumes(A).len(), stack.platform.stops(B).len()), (1, 0));
}

#[tokio::test]
async fn a_known_host_is_served_from_the_cache_while_no_coordinator_answers() {
    let folder = Folder::with("actors: { demo/a: { hosts: shop.test } }");
    let config = format!("--config={}", folder.path("rouse.yaml").display());
    let mut stack =
        Plan { replicas: 1, serve: &[&config], envoy: &[&config], ..Plan::default() }.start().await;
    stack.platform.script_all(|script| (script.route_ttl_ms, script.is_unguarded) = (60_000, true));
    let at = |host| Call::new(stack.envoy.address, host);
    at("shop.test").send().await.assert_served_by(A);
    stack.replicas[0].process.freeze_every_thread().await;
    at("new.test").hold(1500).send().await.assert_refused(Reason::CoordinatorUnavailable);
    at("shop.test").send().await.assert_served_by(A);
}

#[tokio::test]
async fn ls_shows_every_actor_that_the_file_names() {
    let names: String = (0..450).map(|number| format!("  demo/n{number}:\n")).collect();
    let folder = Folder::with(&format!("actors:\n{names}"));
    let stack = stack_for(&folder).await;
    stack.get("demo/n7").send().await.assert_served();
    let admin = format!("--admin={}", stack.replicas[1].admin);
    let listed: Value =
        serde_json::from_str(&folder.finish(&["ls", "--json", &admin]).await.stdout).unwrap();
    let in_state = |state: &str| -> BTreeSet<_> {
        let all = listed["actors"].as_array().unwrap().iter();
        all.filter(|one| one["state"] == state).flat_map(|one| one["actor"].as_str()).collect()
    };
    assert_eq!((in_state("asleep").len(), in_state("awake")), (449, ["demo/n7"].into()));
}

#[tokio::test]
async fn a_backend_whose_lookups_hang_takes_no_lookup_from_another() {
    let (hanging, usual) = (Platform::start(), Platform::start());
    hanging.script_all(|script| script.lookup = Reply::Stall);
    let folder = Folder::with(&format!(
        "actors: {{ 'demo/{{name}}': {{ backend: '{}' }}, demo/a: {{}} }}",
        hanging.url()
    ));
    let config = format!("--config={}", folder.path("rouse.yaml").display());
    let state = format!("--state-dir={}", folder.path("state").display());
    let replica =
        Replica::start(&[&config, &state, "--backend", &usual.url(), "--lookup-timeout=10m"]).await;
    let _flood: Vec<_> =
        (0..200).map(|number| replica.wake(&format!("demo/x{number}"), 600_000)).collect();
    let is_full =
        async || replica.status().await["calls"]["lookups"]["queued"].as_u64() > Some(100);
    until("lookups queue for the backend that hangs", is_full).await;
    assert!(format!("{:?}", replica.wake(A, 10_000).await.unwrap()).starts_with("Route"));
}
