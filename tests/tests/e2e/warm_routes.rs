//! The route cache, and what it may never do.

use std::net::Ipv4Addr;

use futures_util::{StreamExt, stream};
use rouse_proto::Reason;
use rouse_tests::{
    client::connect_http2,
    platform::Reply,
    stack::{Plan, Stack},
    wait::{ms, until},
};
use tokio::time::{Instant, sleep, sleep_until};

use crate::{A, B, C};

#[tokio::test]
async fn a_route_is_cached_only_with_a_promise() {
    let stack = Stack::start().await;
    stack.platform.script(A, |script| script.route_ttl_ms = 60_000);
    for (actor, lookups) in [(A, 1), (B, 10)] {
        stack.platform.run(actor);
        for _ in 0..10 {
            stack.get(actor).send().await.assert_served_by(actor);
        }
        assert_eq!(stack.platform.lookups(actor), lookups);
    }
    stack.envoy.until_stat("wasmcustom.rouse.filter.requests.cached", 9).await;
}

#[tokio::test]
async fn a_busy_route_is_refreshed_before_it_expires() {
    let stack = Stack::start().await;
    stack.platform.script(A, |script| script.route_ttl_ms = 8000);
    stack.platform.run(A);
    let (start, mut sent) = (Instant::now(), 0);
    until("it has been refreshed twice", async || {
        stack.get(A).send().await.assert_served_by(A);
        sent += 1;
        stack.platform.lookups(A) == 3
    })
    .await;
    stack.envoy.until_stat("wasmcustom.rouse.filter.requests.cached", sent - 1).await;
    assert!(start.elapsed() > ms(7000), "each refresh comes in the later half of a life");
}

#[tokio::test]
async fn a_refresh_wakes_nothing() {
    let stack = Plan { replicas: 1, ..Plan::default() }.start().await;
    stack.platform.script(A, |script| script.route_ttl_ms = 8000);
    stack.platform.run(A);
    stack.get(A).send().await.assert_served_by(A);
    stack.platform.script(A, |script| script.lookup = Reply::Body(r#"{"address":null}"#.into()));
    stack.get(A).send().await.assert_served_by(A);
    // Three quarters of its life, by when the next use asks for a refresh.
    sleep(ms(6000)).await;
    stack.get(A).send().await.assert_served_by(A);

    let asleep = "rouse_wakes_total{outcome=\"refused\",reason=\"actor_asleep\"}";
    stack.replicas[0].until_metric(asleep, 1).await;
    assert!(stack.platform.resumes(A).is_empty());
}

#[tokio::test]
async fn cached_routes_outlast_the_coordinators_but_not_the_promise() {
    let mut stack = Stack::start().await;
    stack.platform.script(A, |script| script.route_ttl_ms = 8000);
    stack.platform.run(A);
    stack.get(A).send().await.assert_served_by(A);
    let promise_ends = Instant::now() + ms(8000);
    stack.replicas.iter_mut().for_each(|replica| replica.process.kill());

    for early in [8000, 2000] {
        sleep_until(promise_ends - ms(early)).await;
        stack.get(A).hold(200).send().await.assert_served_by(A);
    }
    sleep_until(promise_ends).await;
    stack.get(A).hold(200).send().await.assert_refused(Reason::CoordinatorUnavailable);
}

#[tokio::test]
async fn a_slow_answer_uses_up_its_own_promise() {
    let serve = &["--lookup-timeout=10s"];
    let stack = Plan { replicas: 1, serve, ..Plan::default() }.start().await;
    stack.platform.script(A, |script| (script.route_ttl_ms, script.lookup_time) = (5000, ms(3000)));
    stack.platform.run(A);
    let slow = stack.get(A).start();
    until("it is asked", async || stack.platform.lookups(A) == 1).await;
    let promise_ends = Instant::now() + ms(5000);
    slow.await.unwrap().assert_served_by(A);

    stack.platform.script(A, |script| script.lookup_time = ms(0));
    sleep_until(promise_ends).await;
    stack.get(A).send().await.assert_served_by(A);
    stack.envoy.until_stat("wasmcustom.rouse.filter.requests.looked_up", 2).await;
}

#[tokio::test]
async fn with_no_promise_an_address_that_changes_hands_shares_no_connection() {
    let stack = Stack::start().await;
    let first = stack.get(A).send().await.assert_served_by(A);
    assert_eq!(stack.get(A).send().await.assert_served_by(A).peer, first.peer, "it is pooled");
    let grpc = stack.envoy.grpc(A).await.echo("").await;
    assert!(grpc.is_ok());

    stack.platform.vacate(A);
    let second = stack.get(B).send().await.assert_served_by(B);
    assert_eq!(second.address, first.address);
    assert_ne!(second.peer, first.peer);
    stack.envoy.grpc(B).await.echo("").await.unwrap();
    assert_eq!(stack.envoy.stat("cluster.actors_http2.upstream_cx_total").await, 2);
    assert_ne!(stack.get(A).send().await.assert_served_by(A).address, first.address);
}

#[tokio::test]
async fn the_cache_is_bounded_and_unknown_names_leave_nothing_behind() {
    let stack = Plan { envoy: &["--cached-routes=2"], ..Plan::default() }.start().await;
    stack.platform.script_all(|script| script.route_ttl_ms = 60_000);
    for actor in [A, B, C, C, B, A] {
        stack.platform.run(actor);
        stack.get(actor).send().await.assert_served_by(actor);
    }
    assert_eq!([A, B, C].map(|actor| stack.platform.lookups(actor)), [2, 1, 1]);

    stack.platform.script_all(|script| script.lookup = Reply::Status(404, ""));
    for number in 0..1000 {
        stack.get(&format!("walk/n{number}")).send().await.assert_refused(Reason::ActorNotFound);
    }
    stack.get(A).send().await.assert_served_by(A);
    for replica in &stack.replicas {
        assert_eq!(replica.status().await["resumes"], serde_json::json!([]));
        assert!(replica.process.log().lines().count() < 250, "each name was logged");
    }
}

#[tokio::test]
async fn past_a_thousand_addresses_further_ones_are_served_and_replayed_through_shards() {
    let (serve, envoy) = (&["--ready-check=none"], &["--waiting-page"]);
    let stack = Plan { serve, envoy, ..Plan::default() }.start().await;
    // A waiting page's poll gets a route, and sends nothing to its address.
    let http2 = connect_http2(stack.envoy.address).await;
    let poll = async |number: u32| {
        let actor = format!("many/n{number}");
        stack.platform.place(&actor, (Ipv4Addr::from(0x7f01_0000 + number), 1).into(), true);
        let reply = stack.get(&actor).header("x-rouse-wait", "1").over(&http2).send().await;
        assert_eq!(reply.status, 204);
    };
    stream::iter(0..1000).for_each_concurrent(16, poll).await;

    stack.platform.script(A, |script| script.route_ttl_ms = 60_000);
    for path in ["held", "cached", "replayed"] {
        if path == "replayed" {
            stack.platform.suspend(A).await;
        }
        let echo = stack.get(A).header("x-rouse-shard", "99").send().await.assert_served_by(A);
        assert!(!echo.headers.contains_key("x-rouse-shard"), "{path}");
        stack.envoy.grpc(A).await.echo("").await.unwrap();
    }
    stack.envoy.until_stat("wasmcustom.rouse.filter.replays", 1).await;
    for unsharded in ["actors_http1", "actors_http2"] {
        assert_eq!(stack.envoy.stat(&format!("cluster.{unsharded}.upstream_cx_total")).await, 0);
    }
}

#[tokio::test]
async fn with_no_promise_requests_that_share_calls_each_reach_their_own_actor() {
    let stack = Stack::start().await;
    let http2 = connect_http2(stack.envoy.address).await;
    for _ in 0..5 {
        let visit =
            async |actor| _ = stack.get(actor).over(&http2).send().await.assert_served_by(actor);
        stream::iter([A, B].repeat(100)).for_each_concurrent(32, visit).await;
        // The two addresses may now change hands, and their hosts do not check who is asked for.
        [A, B].into_iter().for_each(|actor| stack.platform.vacate(actor));
    }
}
