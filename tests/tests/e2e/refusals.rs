//! Each reason, as an HTTP client and a gRPC client see it.

use rouse_proto::Reason;
use rouse_tests::{
    envoy::{Envoy, edit_filter},
    platform::Reply,
    stack::{Plan, Stack, bootstrap_for},
    wait::{ms, until},
};
use serde_json::{Value, json};
use tokio::time::Instant;
use tonic::Code;

use crate::{A, B};

const SECRET: &str = "disk 7 at 10.1.2.3 is on fire";
const SHORT_HOLD: u64 = 600;

/// Written out here, so that a slip in the product's own table shows.
fn promised(reason: Reason) -> (&'static str, u16, Code) {
    match reason {
        Reason::InvalidActor => ("invalid_actor", 404, Code::NotFound),
        Reason::InvalidDeadline => ("invalid_deadline", 400, Code::InvalidArgument),
        Reason::ActorNotFound => ("actor_not_found", 404, Code::NotFound),
        Reason::ActorDenied => ("actor_denied", 403, Code::PermissionDenied),
        Reason::ActorFailed => ("actor_failed", 502, Code::FailedPrecondition),
        Reason::ActorAsleep => ("actor_asleep", 503, Code::Unavailable),
        Reason::TooManyWaiters => ("too_many_waiters", 503, Code::ResourceExhausted),
        Reason::StaleRoute => ("stale_route", 503, Code::Unavailable),
        Reason::ResumeInProgress => ("resume_in_progress", 504, Code::DeadlineExceeded),
        Reason::ActorLocked => ("actor_locked", 503, Code::Unavailable),
        Reason::NoCapacity => ("no_capacity", 503, Code::Unavailable),
        Reason::BackendUnavailable => ("backend_unavailable", 503, Code::Unavailable),
        Reason::LeaseStoreUnavailable => ("lease_store_unavailable", 503, Code::Unavailable),
        Reason::CoordinatorUnavailable => ("coordinator_unavailable", 503, Code::Unavailable),
        Reason::LoopDetected => ("loop_detected", 508, Code::FailedPrecondition),
        Reason::HeadersTooLarge => ("headers_too_large", 431, Code::ResourceExhausted),
        Reason::GatewayFull => ("gateway_full", 503, Code::ResourceExhausted),
        Reason::BadResponse => ("bad_response", 502, Code::Internal),
    }
}

async fn assert_both_refused(envoy: &Envoy, actor: &str, reason: Reason) {
    let at_deadline = reason.is_transient();
    let hold = match reason {
        Reason::InvalidDeadline => "soon".into(),
        Reason::StaleRoute => "1500".into(),
        _ => if at_deadline { SHORT_HOLD } else { 20_000 }.to_string(),
    };
    let (client, started) =
        (envoy.grpc(actor).await.with("x-rouse-hold-ms", &hold), Instant::now());
    let grpc = async { (client.echo("hi").await.unwrap_err(), started.elapsed()) };
    let (http, (grpc, grpc_took)) =
        tokio::join!(envoy.get(actor).header("x-rouse-hold-ms", &hold).send(), grpc);

    let (name, status, code) = promised(reason);
    assert_eq!((http.status, http.header("x-rouse-reason")), (status, name), "{http:?}");
    assert_eq!(http.header("content-type"), "application/problem+json");
    assert_eq!(http.headers.contains_key("retry-after"), matches!(status, 503 | 504));
    let problem: Value = http.json();
    assert_eq!((&problem["status"], &problem["reason"]), (&json!(status), &json!(name)));

    assert_eq!(grpc.code(), code, "{grpc:?}");
    assert!(grpc.message().contains(name), "{grpc:?}");
    assert_eq!(grpc.metadata().get("x-rouse-reason").unwrap(), name);

    let shown = format!("{http:?}{grpc:?}");
    assert!(
        !["on fire", "127.0.0.1", "x-rouse-stale"].iter().any(|s| shown.contains(s)),
        "{shown}"
    );
    if at_deadline {
        http.assert_ended_at(SHORT_HOLD);
        assert!(grpc_took > ms(SHORT_HOLD - 110));
    } else {
        assert!(http.took.max(grpc_took) < ms(10_000), "{name} waited for the deadline");
    }
}

#[tokio::test]
async fn bad_requests() {
    let stack = Stack::start().await;
    assert_both_refused(&stack.envoy, "one/too/many", Reason::InvalidActor).await;
    assert_both_refused(&stack.envoy, A, Reason::InvalidDeadline).await;
    let status = stack.envoy.grpc(A).await.with("grpc-timeout", "1x").echo("").await.unwrap_err();
    assert_eq!(status.code(), Code::InvalidArgument);
    assert_eq!(stack.platform.lookups(A), 0);
}

#[tokio::test]
async fn what_the_backend_says_reaches_clients_on_both_replicas_and_its_text_only_the_log() {
    let stack = Stack::start().await;
    for (status, reason) in [
        (404, Reason::ActorNotFound),
        (403, Reason::ActorDenied),
        (400, Reason::ActorFailed),
        (423, Reason::ActorLocked),
        (429, Reason::NoCapacity),
        (500, Reason::BackendUnavailable),
    ] {
        let (resumed, looked_up) = (format!("resume/{status}"), format!("lookup/{status}"));
        stack.platform.on_resume(&resumed, Reply::Status(status, SECRET));
        stack.platform.script(&looked_up, |script| script.lookup = Reply::Status(status, SECRET));
        assert_both_refused(&stack.envoy, &resumed, reason).await;
        assert_both_refused(&stack.envoy, &looked_up, reason).await;

        assert_eq!(stack.platform.resumes(&resumed).len() > 2, reason.is_transient());
        let has_text = |line: &str| line.contains(&resumed) && line.contains(SECRET);
        let logs =
            async || stack.replicas.iter().any(|one| one.process.log().lines().any(has_text));
        until("a replica logs the backend's text", logs).await;
    }
}

#[tokio::test]
async fn a_malformed_or_huge_reply_fails_that_actor_only() {
    let stack = Stack::start().await;
    let address = stack.platform.run(B).address;
    let huge = json!({"address": address, "padding": "x".repeat(65 << 10)}).to_string();
    for body in [huge.as_str(), "<html>", "{}", r#"{"address": "nowhere"}"#, r#"{"address": null}"#]
    {
        stack.platform.on_resume(A, Reply::Body(body.into()));
        assert_both_refused(&stack.envoy, A, Reason::ActorFailed).await;
        stack.get(B).send().await.assert_served_by(B);
    }
}

#[tokio::test]
async fn actor_asleep() {
    let stack = Plan { envoy: &["--no-wake-path=/"], ..Plan::default() }.start().await;
    assert_both_refused(&stack.envoy, A, Reason::ActorAsleep).await;
}

#[tokio::test]
async fn resume_in_progress_and_too_many_waiters() {
    let stack = Plan { replicas: 1, serve: &["--max-waiters=2"], ..Plan::default() }.start().await;
    stack.platform.on_resume(A, Reply::Stall);
    assert_both_refused(&stack.envoy, A, Reason::ResumeInProgress).await;
    let _held = [stack.get(A).start(), stack.get(A).start()];
    stack.until_waiters(2).await;
    assert_both_refused(&stack.envoy, B, Reason::TooManyWaiters).await;
}

#[tokio::test]
async fn stale_route() {
    let stack = Stack::start().await;
    stack.platform.script(A, |script| script.route_ttl_ms = 60_000);
    // The backend goes on naming an address that turns the actor's requests away.
    stack.platform.run(A).set_tenant(Some(B));
    assert_both_refused(&stack.envoy, A, Reason::StaleRoute).await;
}

#[tokio::test]
async fn loop_detected() {
    let stack = Stack::start().await;
    for (actor, is_cached) in [(A, false), (B, true)] {
        stack.platform.place(actor, stack.envoy.address, is_cached);
        assert_both_refused(&stack.envoy, actor, Reason::LoopDetected).await;
    }
    assert!(stack.envoy.stat("http.clients.downstream_rq_total").await <= 20);
}

#[tokio::test]
async fn each_lost_part_is_named() {
    let mut stack = Stack::start().await;
    stack.valkey.process.kill();
    assert_both_refused(&stack.envoy, A, Reason::LeaseStoreUnavailable).await;
    stack.platform.kill().await;
    assert_both_refused(&stack.envoy, A, Reason::BackendUnavailable).await;
    stack.replicas.iter_mut().for_each(|replica| replica.process.kill());
    assert_both_refused(&stack.envoy, A, Reason::CoordinatorUnavailable).await;

    let held = stack.get(A).start();
    stack.platform.listen();
    stack.valkey.restart().await;
    stack.replicas[0].restart().await;
    held.await.unwrap().assert_served_by(A);
}

#[tokio::test]
async fn a_cluster_that_is_empty_or_misnamed_is_coordinator_unavailable() {
    // The first two parse by accident as the message that Envoy tries first.
    for cluster in ["activator", "empty", "outbound|7400||rouse", "rouse"] {
        let bootstrap = bootstrap_for(&[], &[]).await.edit(|config| {
            let resources = &mut config["static_resources"];
            resources["clusters"][0]["load_assignment"]["endpoints"] = json!([]);
            resources["clusters"].as_array_mut().unwrap().retain(|c| c["name"] != "rouse_patient");
            edit_filter(&mut resources["listeners"][0], |filter| {
                filter["coordinator"] = json!({"cluster": cluster});
            });
        });
        let envoy = bootstrap.start().await;
        assert_both_refused(&envoy, A, Reason::CoordinatorUnavailable).await;
        envoy.process.logs(&["no coordinator", cluster]).await;
    }
}
