//! A cached address that no longer serves its actor.

use rouse_proto::Reason;
use rouse_tests::{
    client::connect_http2,
    host::hash,
    platform::Reply,
    stack::{Plan, Stack},
    wait::ms,
};

use crate::{
    A, B,
    protocols::{assert_grpc_stream_echoes, assert_websocket_echoes, open_websocket, random_bytes},
};

#[derive(Clone, Copy, Debug)]
enum Change {
    Suspended,
    Moved,
    TakenOver,
}

const CHANGES: [Change; 3] = [Change::Suspended, Change::Moved, Change::TakenOver];

async fn start_caching(plan: Plan<'_>) -> Stack {
    let stack = plan.start().await;
    stack.platform.script_all(|script| script.route_ttl_ms = 60_000);
    stack
}

async fn cache_then(stack: &Stack, change: Change) {
    stack.get(A).send().await.assert_served_by(A);
    match change {
        Change::Suspended => stack.platform.suspend(A).await,
        Change::Moved => {
            stack.platform.suspend(A).await;
            stack.platform.run(A);
        }
        Change::TakenOver => {
            stack.platform.vacate(A);
            stack.platform.run(&format!("demo/newcomer{}", fastrand::u32(..)));
        }
    }
}

async fn replays(stack: &Stack) -> u64 {
    stack.envoy.stat("cluster.replay.upstream_rq_total").await
}

#[tokio::test]
async fn a_post_is_replayed_whole_and_acted_on_once() {
    let stack = start_caching(Plan::default()).await;
    let body = random_bytes(1 << 20);
    let http2 = connect_http2(stack.envoy.address).await;
    for change in CHANGES {
        for over_http2 in [false, true] {
            cache_then(&stack, change).await;
            let (id, before) = (format!("{change:?} {over_http2}"), replays(&stack).await);
            let call = stack.get(A).named(&id);
            let call = if over_http2 { call.over(&http2) } else { call };
            let reply = call.post(body.clone()).send().await;
            let echo = reply.assert_served_by(A);
            assert_eq!((&*echo.method, echo.body_hash), ("POST", hash(&body)));
            assert_eq!(stack.platform.acts.on(&id), [A]);
            assert_eq!(reply.held().is_some(), !matches!(change, Change::Moved), "{id}");

            let lookups = stack.platform.lookups(A);
            stack.get(A).send().await.assert_served_by(A);
            assert_eq!((replays(&stack).await, stack.platform.lookups(A)), (before + 1, lookups));
        }
    }
}

#[tokio::test]
async fn websockets_and_grpc_are_replayed() {
    let stack = start_caching(Plan::default()).await;
    for change in CHANGES {
        cache_then(&stack, change).await;
        assert_websocket_echoes(&mut open_websocket(&stack, A).await).await;
        cache_then(&stack, change).await;
        assert_grpc_stream_echoes(&stack, A, ms(0)).await;
        cache_then(&stack, change).await;
        assert_eq!(stack.envoy.grpc(A).await.echo("hi").await.unwrap().into_inner(), "hi");
    }
    assert_eq!(replays(&stack).await, 9);
}

#[tokio::test]
async fn a_replay_keeps_the_requests_deadline_and_wake_flag() {
    let envoy = &["--no-wake-path=/healthz"];
    let stack = start_caching(Plan { envoy, ..Plan::default() }).await;
    cache_then(&stack, Change::Suspended).await;
    stack.get(A).path("/healthz").send().await.assert_refused(Reason::ActorAsleep);
    assert_eq!(stack.platform.resumes(A).len(), 1);

    cache_then(&stack, Change::TakenOver).await;
    stack.platform.on_resume(A, Reply::LOCKED);
    stack.get(A).hold(700).send().await.assert_refused(Reason::ActorLocked).assert_ended_at(700);
    assert_eq!(replays(&stack).await, 2);
}

#[tokio::test]
async fn a_body_that_may_be_too_large_to_replay_skips_the_cache() {
    let stack = start_caching(Plan::default()).await;
    let (body, http2) = (random_bytes(3 << 20), connect_http2(stack.envoy.address).await);
    for change in CHANGES {
        for call in [
            stack.get(A).post(body.clone()),
            stack.get(A).post_chunked(&body),
            stack.get(A).post_chunked(&body).over(&http2),
        ] {
            cache_then(&stack, change).await;
            assert_eq!(call.named("once").send().await.assert_served_by(A).body_hash, hash(&body));
            assert_eq!(stack.platform.acts.take("once"), [A]);
        }
    }
    assert_eq!(replays(&stack).await, 0);
}

#[tokio::test]
async fn an_address_that_keeps_turning_a_large_body_away_costs_two_more_copies_at_most() {
    let stack = start_caching(Plan::default()).await;
    stack.platform.run(A).set_tenant(Some(B));
    let body = random_bytes(1_000_000);
    for call in [stack.get(A).post(body.clone()), stack.get(A).post_chunked(&body)] {
        let before = stack.platform.host(A).unwrap().turned_away();
        let reply = call.named("never").hold(3000).send().await;
        assert_eq!(reply.assert_refused(Reason::StaleRoute).header("x-rouse-stale"), "");
        assert_eq!(stack.platform.host(A).unwrap().turned_away() - before, 3);
    }
    assert!(stack.platform.acts.is_empty());
    stack.envoy.until_stat("wasmcustom.rouse.filter.held_body_bytes", 0).await;
}

#[tokio::test]
async fn what_an_actor_may_have_acted_on_is_never_replayed() {
    let stack = start_caching(Plan::default()).await;
    stack.get(A).send().await.assert_served_by(A);
    for (path, status) in
        [("/status/500", 500), ("/status/503", 503), ("/status/421", 421), ("/reset", 503)]
    {
        // A client may not ask for a replay either.
        let call = stack.get(A).path(path).named(path).post("pay once");
        let call = call.header("x-envoy-retry-on", "5xx,reset,retriable-status-codes");
        let call = call.header("x-envoy-retriable-status-codes", "421");
        let call = call.header("x-envoy-retriable-header-names", "date");
        let reply = call.header("x-envoy-max-retries", "3").send().await;
        assert_eq!((reply.status, reply.header("x-rouse-reason")), (status, ""), "{reply:?}");
        assert_eq!(stack.platform.acts.on(path), [A]);
    }
    let hedged = stack.get(A).path("/events/1/300").named("hedged");
    let hedged = hedged.header("x-envoy-hedge-on-per-try-timeout", "true");
    let hedged = hedged.header("x-envoy-upstream-rq-per-try-timeout-ms", "1");
    assert_eq!(hedged.send().await.status, 200);
    assert_eq!(replays(&stack).await, 0);
}

#[tokio::test]
async fn a_backend_that_is_slow_to_learn_of_a_move_is_asked_until_it_has() {
    let stack = start_caching(Plan::default()).await;
    stack.get(A).send().await.assert_served_by(A);
    let old = stack.platform.host(A).unwrap();
    old.set_tenant(Some(B));
    let held = stack.get(A).named("once").post("body").start();
    rouse_tests::wait::until("it is turned away often", async || old.turned_away() >= 7).await;

    stack.platform.suspend(A).await;
    held.await.unwrap().assert_served_by(A);
    assert_eq!(stack.platform.acts.on("once"), [A]);
}
