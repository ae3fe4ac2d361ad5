//! A backend that dies or hangs, and a system that has sat idle.

use rouse_proto::Reason;
use rouse_tests::{
    certs::Secrets,
    client::assert_all_served,
    platform::Reply,
    stack::{Plan, Stack},
    wait::{ms, until},
};
use serde_json::Value;
use tokio::time::sleep;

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
    until("the call is cut off", async || {
        let is_leased = stack.holder(A).await.is_some();
        let has_ended = stack.platform.resumes(A)[0].ended.is_some();
        // The platform hears of the cut a moment after Valkey may hear of the release.
        assert!(
            is_leased || has_ended || {
                sleep(ms(500)).await;
                stack.platform.resumes(A)[0].ended.is_some()
            }
        );
        has_ended
    })
    .await;
}

#[tokio::test]
async fn a_short_hold_is_served_beside_a_hung_call_and_no_resume_overlaps_that_call() {
    let stack = Plan { replicas: 1, ..Plan::default() }.start().await;
    stack.platform.on_resume(A, Reply::Silence);
    stack.get(A).hold(0).send().await.assert_refused(Reason::ResumeInProgress);
    stack.platform.until_resumes(A, 1).await;
    stack.platform.run(A);
    stack.get(A).hold(700).send().await.assert_served_by(A);
    assert_eq!(stack.replicas[0].status().await["resumes"][0]["actor"], A);

    stack.platform.suspend(A).await;
    stack.platform.on_resume(A, Reply::Normal);
    stack.get(A).send().await.assert_served_by(A);
    let [hung, next] = &stack.platform.resumes(A)[..] else { panic!("two calls") };
    assert!(hung.ended.is_some_and(|ended| ended <= next.started), "{hung:?} {next:?}");
}

#[tokio::test]
async fn an_error_counts_at_once_although_its_body_never_ends() {
    let stack = Plan { replicas: 1, ..Plan::default() }.start().await;
    stack.platform.on_resume(A, Reply::Endless(409));
    let held = stack.get(A).start();
    stack.replicas[0].process.logs(&["resume failed", "409", "it goes on"]).await;
    stack.platform.on_resume(A, Reply::Normal);
    assert_all_served([held], A).await;

    stack.platform.script(B, |script| script.lookup = Reply::Endless(404));
    stack.get(B).send().await.assert_refused(Reason::ActorNotFound);
}

#[tokio::test]
async fn a_challenge_to_rouses_own_token_is_not_blamed_on_the_actor() {
    let files = Secrets::default();
    let token = format!("--backend-token-file={}", files.put("token", "expired"));
    let stack = Plan { replicas: 1, serve: &[&token], ..Plan::default() }.start().await;
    stack
        .platform
        .script(A, |script| script.lookup = Reply::With(401, "www-authenticate", "Bearer"));
    stack.get(A).hold(500).send().await.assert_refused(Reason::BackendUnavailable);
    stack.replicas[0].process.logs(&["Rouse's own token", "--backend-token-file"]).await;

    stack.platform.script(B, |script| script.lookup = Reply::Status(401, ""));
    stack.get(B).send().await.assert_refused(Reason::ActorDenied);
}

#[tokio::test]
async fn the_time_until_ready_is_logged_and_measured_apart_from_the_call() {
    let stack =
        Plan { replicas: 1, serve: &["--log-format=json"], ..Plan::default() }.start().await;
    stack
        .platform
        .script(A, |script| (script.resume_time, script.listen_delay) = (ms(200), ms(1500)));
    stack.get(A).send().await.assert_served_by(A);

    let replica = &stack.replicas[0];
    let line: Value =
        serde_json::from_str(&replica.process.logs(&[r#""ready""#, A]).await).unwrap();
    assert!(line["took_ms"].as_u64() >= Some(1700), "{line}");
    let ready = replica.metric("rouse_ready_seconds_sum").await;
    assert!(ready >= replica.metric("rouse_resume_seconds_sum").await + 1.0, "{ready}");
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
