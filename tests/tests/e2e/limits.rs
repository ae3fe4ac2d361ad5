//! Full tables, and clients that leave.

use rouse_proto::Reason;
use rouse_tests::{
    client::{Call, assert_all_served, connect_breakable_http2, connect_http2},
    platform::Reply,
    stack::Plan,
    wait::{ms, until},
};
use tokio::time::sleep;

use crate::{A, B, C};

const ROOM_FOR_A_CROWD: &[&str] = &["--max-waiters-per-actor=10000"];

#[tokio::test]
async fn one_actors_overflow_is_refused_and_others_are_unaffected() {
    let serve = &["--max-waiters-per-actor=10", "--max-waiters=11"];
    let stack = Plan { replicas: 1, serve, ..Plan::default() }.start().await;
    stack.platform.on_resume(A, Reply::Stall);
    let herd: Vec<_> = (0..10).map(|_| stack.get(A).start()).collect();
    stack.until_waiters(10).await;
    stack.get(A).send().await.assert_refused(Reason::TooManyWaiters);
    stack.get(B).send().await.assert_served_by(B);

    stack.platform.on_resume(C, Reply::Stall);
    let _last_place = stack.get(C).start();
    stack.until_waiters(11).await;
    stack.get("demo/d").send().await.assert_refused(Reason::TooManyWaiters);
    stack.get(B).send().await.assert_served_by(B);

    stack.platform.on_resume(A, Reply::Normal);
    assert_all_served(herd, A).await;
}

#[tokio::test]
async fn actors_beyond_the_resume_limit_queue_in_order() {
    let serve = &["--max-concurrent-resumes=1"];
    let stack = Plan { replicas: 1, serve, ..Plan::default() }.start().await;
    stack.platform.on_resume(A, Reply::Stall);
    let mut calls = vec![stack.get(A).start()];
    stack.platform.until_resumes(A, 1).await;
    stack.get("demo/d").hold(400).send().await.assert_refused(Reason::NoCapacity);
    for actor in [B, C] {
        calls.push(stack.get(actor).start());
        stack.until_waiters(calls.len()).await;
    }

    stack.platform.on_resume(A, Reply::Normal);
    for (call, actor) in calls.into_iter().zip([A, B, C]) {
        call.await.unwrap().assert_served_by(actor);
    }
    assert!([A, B, C].map(|actor| stack.platform.resumes(actor)[0].started).is_sorted());
    assert!(stack.platform.resumes("demo/d").is_empty());
}

#[tokio::test]
async fn a_locked_actor_gives_its_slot_up_between_attempts() {
    let serve = &["--max-concurrent-resumes=1"];
    let stack = Plan { replicas: 1, serve, ..Plan::default() }.start().await;
    stack.platform.on_resume(A, Reply::LOCKED);
    let _stuck = stack.get(A).start();
    stack.platform.until_resumes(A, 2).await;
    stack.get(B).send().await.assert_served_by(B);
}

#[tokio::test]
async fn clients_that_leave_take_only_their_own_place_with_them() {
    let stack = Plan { serve: ROOM_FOR_A_CROWD, ..Plan::default() }.start().await;
    stack.platform.on_resume(A, Reply::Stall);
    let patient: Vec<_> = (0..10).map(|_| stack.get(A).hold(60_000).start()).collect();
    stack.until_waiters(10).await;

    for _ in 0..20 {
        let _impatient: Vec<_> = (0..20).map(|_| stack.get(A).start()).collect();
        sleep(ms(100)).await;
    }
    stack.until_waiters(10).await;
    let crowd: Vec<_> = (0..3000).map(|_| stack.get(A).hold(60_000).start()).collect();
    stack.until_waiters(3010).await;
    drop(crowd);
    stack.until_waiters(10).await;

    // When one connection breaks, Envoy cancels all of its calls in a single turn.
    let (http2, connection) = connect_breakable_http2(stack.envoy.address).await;
    let crowd: Vec<_> = (0..6000).map(|_| stack.get(A).hold(60_000).over(&http2)).collect();
    let _crowd: Vec<_> = crowd.into_iter().map(|call| tokio::spawn(call.try_send())).collect();
    stack.until_waiters(6010).await;
    connection.abort();
    stack.until_waiters(10).await;
    stack.envoy.until_stat("cluster.rouse.upstream_rq_active", 10).await;
    // On a starved machine a ping can time out. Nothing else may cost the others their connection.
    let closed = stack.envoy.stat("cluster.rouse.upstream_cx_destroy").await;
    let timed_out = stack.envoy.stat("cluster.rouse.http2.keepalive_timeout").await;
    assert!(closed <= timed_out, "{}", stack.envoy.admin("/stats?filter=cluster.rouse").await);

    stack.platform.on_resume(A, Reply::Normal);
    assert_all_served(patient, A).await;
    stack.until_waiters(0).await;
}

#[tokio::test]
async fn thousands_of_streams_on_one_connection_can_be_answered_at_once() {
    let stack = Plan { serve: ROOM_FOR_A_CROWD, ..Plan::default() }.start().await;
    stack.platform.on_resume(A, Reply::Stall);
    let http2 = connect_http2(stack.envoy.address).await;
    let crowd: Vec<_> = (0..9000).map(|_| stack.get(A).hold(60_000).over(&http2).start()).collect();
    stack.until_waiters(9000).await;

    stack.platform.on_resume(A, Reply::Status(403, ""));
    for call in crowd {
        call.await.unwrap().assert_refused(Reason::ActorDenied);
    }
}

#[tokio::test]
async fn envoy_sheds_new_requests_near_max_memory_and_then_recovers() {
    let stack = Plan { envoy: &["--max-memory=64MiB"], ..Plan::default() }.start().await;
    stack.platform.on_resume(A, Reply::Stall);
    let first = stack.get(A).hold(60_000).start();
    stack.until_waiters(1).await;

    let http2 = connect_http2(stack.envoy.address).await;
    let (large, mut calls) = ("x".repeat(60_000), Vec::new());
    let shedding = "overload.envoy.overload_actions.stop_accepting_requests.active";
    until("Envoy sheds load", async || {
        assert!(calls.len() < 2000, "Envoy took on far more than it has memory for");
        calls.extend((0..10).map(|_| stack.get(A).header("x-large", &large).over(&http2).start()));
        sleep(ms(20)).await;
        stack.envoy.stat(shedding).await == 1
    })
    .await;
    stack.get(B).send().await.assert_refused(Reason::GatewayFull);

    stack.platform.on_resume(A, Reply::Normal);
    assert_all_served([first], A).await;
    until("it serves again", async || stack.get(B).send().await.status == 200).await;
}

#[tokio::test]
async fn a_running_actor_is_served_while_its_own_flight_is_stuck_in_the_queue() {
    let serve = &["--max-concurrent-resumes=1"];
    let stack = Plan { replicas: 1, serve, ..Plan::default() }.start().await;
    stack.platform.on_resume(A, Reply::Stall);
    let _slot = stack.get(A).start();
    stack.platform.until_resumes(A, 1).await;
    let _queued = stack.get(B).start();
    let queued = "rouse_resumes_under_way{role=\"pending\",obstacle=\"no_capacity\"}";
    stack.replicas[0].until_metric(queued, 1).await;

    stack.platform.run(B);
    let reply = stack.get(B).send().await;
    reply.assert_served_by(B);
    assert_eq!(reply.held(), None);
}

#[tokio::test]
async fn uploads_past_the_budget_get_a_reason_and_other_actors_are_served() {
    let body = bytes::Bytes::from(vec![0; 1_000_000]);
    for is_chunked in [false, true] {
        let envoy = &["--max-memory=64MiB"];
        let stack = Plan { envoy, envoy_workers: 2, ..Plan::default() }.start().await;
        stack.platform.on_resume(A, Reply::Stall);
        let http2 = connect_http2(stack.envoy.address).await;
        let large = vec![0; 2_000_000];
        let upload = |call: Call| {
            if is_chunked { call.post_chunked(&large) } else { call.post(body.clone()) }
        };
        let mut uploads = Vec::new();
        for _ in 0..60 {
            uploads.push(upload(stack.get(A).over(&http2)).start());
            sleep(ms(10)).await;
        }
        until("most are refused", async || {
            uploads.iter().filter(|call| call.is_finished()).count() >= 43
        })
        .await;
        assert!(stack.envoy.stat("wasmcustom.rouse.filter.held_body_bytes").await <= 18_000_000);
        stack.get(B).post(body.clone()).send().await.assert_served_by(B);

        stack.platform.on_resume(A, Reply::Normal);
        let replies = futures_util::future::try_join_all(uploads).await.unwrap();
        let (served, refused): (Vec<_>, Vec<_>) =
            replies.iter().partition(|reply| reply.status == 200);
        assert!(served.len() >= 10, "{}", served.len());
        refused.iter().for_each(|reply| _ = reply.assert_refused(Reason::GatewayFull));
        stack.envoy.until_stat("wasmcustom.rouse.filter.held_body_bytes", 0).await;
    }
}

#[tokio::test]
async fn requests_that_a_front_proxy_cancels_or_mangles_end_no_other_on_their_connection() {
    let stack = Plan { serve: ROOM_FOR_A_CROWD, ..Plan::default() }.start().await;
    stack.platform.on_resume(A, Reply::Stall);
    let http2 = connect_http2(stack.envoy.address).await;
    let hold = |count| {
        (0..count).map(|_| stack.get(A).hold(60_000).over(&http2).start()).collect::<Vec<_>>()
    };
    let patient = hold(20);
    for crowd in [600, 3000] {
        let impatient = hold(crowd);
        stack.until_waiters(20 + crowd).await;
        drop(impatient);
        stack.until_waiters(20).await;
    }
    for mangled in [
        stack.get(A).header("content-length", "5, 6"),
        stack.get(A).header("x-large", "x".repeat(100_000)),
        stack.get(A).header("x-large", "x".repeat(200_000)),
    ] {
        let reply = mangled.over(&http2).try_send().await;
        assert!(!reply.is_ok_and(|reply| reply.status < 400));
    }
    stack.platform.on_resume(A, Reply::Normal);
    assert_all_served(patient, A).await;
}
