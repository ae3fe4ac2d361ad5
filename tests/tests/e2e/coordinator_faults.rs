//! Coordinators that are killed, frozen and restarted.

use std::process::Command;

use rouse_proto::Reason;
use rouse_tests::{
    client::assert_all_served,
    envoy::Bootstrap,
    platform::{Platform, Reply},
    process::rouse,
    relay::Relay,
    replica::Replica,
    stack::{Plan, Stack, envoy_for},
    wait::{ms, until},
};
use tokio::time::sleep;

use crate::{A, B};

/// So long that only presence can explain a takeover within it.
const LONG_LEASE: &[&str] = &["--lease-ttl=10s"];

fn takeovers(how: &str) -> String {
    format!("rouse_lease_takeovers_total{{how=\"{how}\"}}")
}

#[tokio::test]
async fn a_killed_holder_is_passed_by_its_absence() {
    let mut stack = Plan { serve: LONG_LEASE, ..Plan::default() }.start().await;
    stack.platform.on_resume(A, Reply::Stall);
    let calls = stack.hold_on_every_replica(A).await;
    stack.platform.until_resumes(A, 1).await;
    let holder = stack.holder(A).await.unwrap();
    stack.replicas[holder].process.kill();

    stack.platform.until_resumes(A, 2).await;
    stack.platform.on_resume(A, Reply::Normal);
    assert_all_served(calls, A).await;
    let resumes = stack.platform.resumes(A);
    assert!(resumes.len() == 2 && resumes[0].token < resumes[1].token, "{resumes:?}");
    let survivor = &stack.replicas[1 - holder];
    assert_eq!(survivor.metric(&takeovers("presence")).await, 1.0);
    survivor.process.logs(&["took over", A, &format!("node-{holder}")]).await;
}

#[tokio::test]
async fn a_restarted_replica_frees_its_old_leases_and_held_requests_succeed() {
    let mut stack = Plan { replicas: 1, serve: LONG_LEASE, ..Plan::default() }.start().await;
    stack.platform.script_all(|script| script.resume = Reply::Stall);
    let held = stack.get(A).start();
    stack.get(B).hold(0).send().await.assert_refused(Reason::ResumeInProgress);
    stack.platform.until_resumes(A, 1).await;
    stack.platform.until_resumes(B, 1).await;

    stack.replicas[0].restart().await;
    stack.replicas[0].process.logs(&["reclaimed", B]).await;
    assert_eq!(stack.holder(B).await, None);
    stack.platform.until_resumes(A, 2).await;
    stack.platform.on_resume(A, Reply::Normal);
    assert_all_served([held], A).await;
    assert_eq!(stack.replicas[0].metric(&takeovers("expiry")).await, 0.0);
}

#[tokio::test]
async fn a_starting_replica_with_the_same_node_id_leaves_a_live_lease_alone() {
    let stack = Plan { replicas: 1, ..Plan::default() }.start().await;
    stack.platform.on_resume(A, Reply::Stall);
    let held = stack.get(A).start();
    stack.platform.until_resumes(A, 1).await;
    let owner = stack.valkey.lease(A).await.unwrap()["owner"].clone();

    let (backend, valkey) = (stack.platform.url(), stack.valkey.url());
    let twin =
        Replica::start(&["--node-id=node-0", "--backend", &backend, "--valkey", &valkey]).await;
    let follower = twin.wake(A, 20_000);
    stack.valkey.until_says(&["INFO", "commandstats"], "cmdstat_scan:calls=2").await;
    // Past the TTL too, so it is being renewed.
    sleep(ms(2500)).await;
    assert_eq!(stack.valkey.lease(A).await.unwrap()["owner"], owner);

    stack.platform.on_resume(A, Reply::Normal);
    assert_all_served([held], A).await;
    follower.await.unwrap();
    assert_eq!(stack.platform.resumes(A).len(), 1);
}

#[tokio::test]
async fn a_frozen_holder_is_passed_at_expiry_and_cannot_touch_the_new_lease() {
    let mut stack = Stack::start().await;
    stack.platform.on_resume(A, Reply::Stall);
    let calls = stack.hold_on_every_replica(A).await;
    stack.platform.until_resumes(A, 1).await;
    let frozen = stack.holder(A).await.unwrap();
    stack.replicas[frozen].process.freeze_every_thread().await;
    // When it thaws it finds that its call has failed, and tries to release the lease.
    stack.platform.on_resume(A, Reply::Status(400, ""));
    until("the first call ends", async || stack.platform.resumes(A)[0].answered).await;
    stack.platform.on_resume(A, Reply::Stall);

    stack.platform.until_resumes(A, 2).await;
    let lease = stack.valkey.lease(A).await.unwrap();
    assert_eq!(stack.replicas[1 - frozen].metric(&takeovers("expiry")).await, 1.0);
    stack.replicas[1 - frozen].until_metric("rouse_waiters", calls.len()).await;
    stack.replicas[frozen].process.thaw();
    stack.replicas[frozen].process.logs(&["resume failed", A]).await;
    stack.envoy.until_healthy_coordinators(2).await;
    let after = stack.valkey.lease(A).await.unwrap();
    assert_eq!((&after["owner"], &after["token"]), (&lease["owner"], &lease["token"]));

    stack.platform.on_resume(A, Reply::Normal);
    assert_all_served(calls, A).await;
    let resumes = stack.platform.resumes(A);
    assert!(resumes.len() == 2 && resumes[0].token < resumes[1].token, "{resumes:?}");
}

#[tokio::test]
async fn a_request_ends_by_its_deadline_when_every_replica_is_frozen() {
    let mut stack = Stack::start().await;
    for replica in &mut stack.replicas {
        replica.process.freeze_every_thread().await;
    }
    for hold in [400, 2500] {
        let reply = stack.get(A).hold(hold).send().await;
        reply.assert_refused(Reason::CoordinatorUnavailable).assert_ended_at(hold);
    }
}

#[tokio::test]
async fn a_rolling_restart_fails_no_request_and_cuts_off_no_resume() {
    let Stack { envoy, mut replicas, platform, valkey: _valkey } =
        Plan { replicas: 3, ..Plan::default() }.start().await;
    platform.script_all(|script| script.resume_time = ms(400));
    let mut calls = Vec::new();
    let load = async {
        for number in 0..1000 {
            // Two each, so that round robin gives every replica some first requests.
            let actor = format!("demo/a{}", number / 2);
            calls.push((envoy.get(&actor).start(), actor));
            sleep(ms(20)).await;
        }
    };
    let restarts = async {
        for replica in &mut replicas {
            until("it holds a lease", async || {
                replica.metric("rouse_resumes_under_way{role=\"holder\"").await > 0.0
            })
            .await;
            replica.drain_and_restart().await;
        }
    };
    tokio::select! {
        () = load => panic!("the restarts outlasted the load"),
        () = restarts => {}
    }
    for (call, actor) in calls {
        call.await.unwrap().assert_served_by(&actor);
        let resumes = platform.resumes(&actor);
        assert!(resumes.len() == 1 && resumes[0].answered, "{actor}: {resumes:?}");
    }
}

#[tokio::test]
async fn a_draining_replica_is_unready_keeps_its_call_and_sends_other_waiters_away() {
    let mut stack = Plan { serve: &["--lease-ttl=500ms"], ..Plan::default() }.start().await;
    stack.platform.script_all(|script| script.resume = Reply::Stall);
    let holding = stack.replicas[0].wake(A, 20_000);
    stack.platform.until_resumes(A, 1).await;
    stack.platform.on_resume(B, Reply::LOCKED);
    let retrying = stack.replicas[0].wake(B, 20_000);
    stack.platform.until_resumes(B, 1).await;

    stack.replicas[0].process.terminate();
    assert!(format!("{:?}", retrying.await.unwrap()).starts_with("Draining"));
    assert_eq!(stack.replicas[0].admin("/readyz").send().await.status, 503);
    assert_eq!(stack.replicas[0].admin("/healthz").send().await.status, 200);
    let follower = stack.get(A).start();
    sleep(ms(1000)).await;
    assert_eq!(stack.holder(A).await, Some(0));

    stack.platform.on_resume(A, Reply::Normal);
    assert!(format!("{:?}", holding.await.unwrap()).starts_with("Route"));
    assert_all_served([follower], A).await;
    assert!(stack.replicas[0].process.exit().await.success());
    assert_eq!((stack.holder(A).await, stack.holder(B).await), (None, None));
    assert_eq!(stack.platform.resumes(A).len(), 1);
}

#[tokio::test]
async fn the_drain_timeout_cuts_off_a_hung_call_and_another_replica_takes_over() {
    let mut stack = Plan { serve: &["--drain-timeout=300ms"], ..Plan::default() }.start().await;
    stack.platform.on_resume(A, Reply::Silence);
    let held = stack.get(A).start();
    stack.platform.until_resumes(A, 1).await;
    let holder = stack.holder(A).await.unwrap();
    stack.platform.on_resume(A, Reply::Normal);

    stack.replicas[holder].process.terminate();
    stack.replicas[holder].process.exit().await;
    stack.replicas[holder].process.logs(&["--drain-timeout"]).await;
    assert_all_served([held], A).await;
}

#[tokio::test]
async fn coordinators_that_all_answer_over_a_second_late_still_serve() {
    let stack = Plan { replicas: 1, ..Plan::default() }.start().await;
    let relay = Relay::start(stack.replicas[0].listen.address).await;
    let envoy = Bootstrap::generate(&[relay.port.address], &[] as &[&str]).await.start().await;
    envoy.until_healthy_coordinators(1).await;
    stack.platform.script(A, |script| script.route_ttl_ms = 8000);
    relay.set_delay(ms(1300));
    envoy.get(A).send().await.assert_served_by(A);
    envoy.until_healthy_coordinators(0).await;
    envoy.get(B).send().await.assert_served_by(B);

    envoy.get(A).send().await.assert_served_by(A);
    let looked_up = async || envoy.stat("wasmcustom.rouse.filter.requests.looked_up").await;
    let (before, lookups) = (stack.platform.lookups(A), looked_up().await);
    until("its route has been refreshed twice", async || {
        envoy.get(A).send().await.assert_served_by(A);
        stack.platform.lookups(A) >= before + 3
    })
    .await;
    assert!(looked_up().await <= lookups + 1, "a route lapsed");
}

#[tokio::test]
async fn a_replica_whose_log_nobody_reads_goes_on_serving_and_exits() {
    let (platform, mut serve) = (Platform::start(), Command::new("sh"));
    // A pipe that is open for reading too, and never read.
    let folder = tempfile::tempdir().unwrap();
    serve.args(["-c", r#"mkfifo "$0" && exec "$@" 1<>"$0" 2>&1"#]).arg(folder.path().join("log"));
    serve.arg(rouse("serve").get_program()).arg("serve");
    let mut replica = Replica::start_as(serve, &["--backend", &platform.url()]).await;
    let envoy = envoy_for(std::slice::from_ref(&replica), &[]).await;
    let long_id = "x".repeat(500);
    for number in 0..200 {
        let actor = format!("demo/n{number}");
        envoy.get(&actor).header("x-request-id", &long_id).send().await.assert_served_by(&actor);
    }
    replica.process.terminate();
    assert!(replica.process.exit().await.success());
}
