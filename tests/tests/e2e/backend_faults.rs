//! A backend that dies or hangs, and a system that has sat idle.

use rouse_proto::Reason;
use rouse_tests::{
    client::assert_all_served,
    platform::Reply,
    stack::{Plan, Stack},
    wait::{ms, until},
};
use serde_json::json;

use crate::{A, B};

#[tokio::test]
async fn a_backend_killed_mid_resume_costs_no_request() {
    let stack = Stack::start().await;
    stack.platform.on_resume(A, Reply::Stall);
    let calls = stack.hold_on_every_replica(A).await;
    stack.platform.until_resumes(A, 1).await;
    stack.platform.kill().await;
    stack.get(A).hold(700).send().await.assert_refused(Reason::BackendUnavailable);
    assert_eq!(stack.replicas[0].admin("/readyz").send().await.status, 200);

    stack.platform.on_resume(A, Reply::Normal);
    stack.platform.listen();
    assert_all_served(calls, A).await;
}

#[tokio::test]
async fn a_lookup_that_is_never_answered_is_sent_again() {
    let stack = Plan { replicas: 1, ..Plan::default() }.start().await;
    stack.platform.script(A, |script| script.lookup = Reply::Silence);
    let held = stack.get(A).start();
    let short = stack.get(A).hold(500).send().await;
    short.assert_refused(Reason::BackendUnavailable).assert_ended_at(500);
    stack.get(B).send().await.assert_served_by(B);

    stack.platform.script(A, |script| script.lookup = Reply::Normal);
    assert_all_served([held], A).await;
}

#[tokio::test]
async fn a_resume_that_is_never_answered_does_not_block_an_actor_that_runs() {
    let stack = Stack::start().await;
    stack.platform.on_resume(A, Reply::Silence);
    let calls = stack.hold_on_every_replica(A).await;
    stack.platform.until_resumes(A, 1).await;
    stack.get(B).send().await.assert_served_by(B);

    stack.platform.run(A);
    assert_all_served(calls, A).await;
    assert_eq!(stack.platform.resumes(A)[0].ended, None, "the call was cancelled");
}

#[tokio::test]
async fn a_resume_that_is_never_answered_is_tried_again_after_the_resume_timeout() {
    let stack = Plan { serve: &["--resume-timeout=500ms"], ..Plan::default() }.start().await;
    stack.platform.on_resume(A, Reply::Silence);
    let held = stack.get(A).start();
    stack.platform.until_resumes(A, 1).await;
    stack.platform.on_resume(A, Reply::Normal);
    assert_all_served([held], A).await;
}

#[tokio::test]
async fn a_host_name_from_the_backend_is_resolved() {
    let stack = Stack::start().await;
    let address = format!("localhost:{}", stack.platform.run(A).address.port());
    let reply = Reply::Body(json!({"address": address, "unknown": []}).to_string());
    stack.platform.script(A, |script| script.lookup = reply);
    stack.get(A).send().await.assert_served_by(A);
}

#[tokio::test]
async fn one_request_wakes_an_actor_after_every_connection_and_route_has_expired() {
    let stack = Stack::start().await;
    stack.platform.script(A, |script| script.route_ttl_ms = 500);
    stack.get(A).send().await.assert_served_by(A);
    stack.envoy.until_stat("cluster.actors_http1.upstream_cx_active", 0).await;
    stack.platform.suspend(A).await;
    stack.platform.kill().await;
    stack.platform.listen();
    stack.valkey.ask::<()>(&["SCRIPT", "FLUSH"]).await;
    let closed: u32 = stack.valkey.ask(&["CLIENT", "KILL", "MAXAGE", "1"]).await;
    assert_eq!(closed, 4);
    until("the route has expired", async || {
        stack.platform.resumes(A)[0].started.elapsed() > ms(500)
    })
    .await;

    stack.get(A).send().await.assert_served_by(A);
    assert_eq!(stack.platform.resumes(A).len(), 2);
}
