//! When an actor is put to sleep, and when it is not.

use std::time::Duration;

use futures_util::{SinkExt, StreamExt, future::join_all, stream};
use rouse_proto::Reason;
use rouse_tests::{
    client::{Pending, host_of},
    envoy::Envoy,
    grpc::GrpcClient,
    platform::{Platform, Reply},
    stack::{Plan, Stack, envoy_for, start_replicas},
    valkey::start_cluster,
    wait::{ms, until},
};
use tokio::{
    net::TcpStream,
    time::{Instant, sleep},
};
use tokio_tungstenite::{client_async, tungstenite::Message};

use crate::{A, B, C};

pub const IDLE: Duration = ms(2000);

pub async fn sleeping_stack() -> Stack {
    let (serve, envoy) = (&["--idle=2s"], &["--no-wake-path=/healthz"]);
    let stack = Plan { serve, envoy, envoy_workers: 2, ..Plan::default() }.start().await;
    promise_a_second(&stack.platform);
    stack
}

fn promise_a_second(platform: &Platform) {
    platform.script_all(|script| (script.route_ttl_ms, script.is_unguarded) = (1000, true));
}

/// Returns once an actor that was used no earlier than now has gone to sleep.
pub async fn outlast_idle(stack: &Stack) {
    stack.get("demo/clock").send().await.assert_served();
    stack.platform.until_asleep("demo/clock").await;
}

/// Dropping it ends the stream.
pub async fn open_stream(envoy: &Envoy, platform: &Platform, actor: &str) -> Pending {
    let stream = envoy.get(actor).path("/events/1000/100").named(actor).start();
    until("the stream is open", async || !platform.acts.take(actor).is_empty()).await;
    stream
}

#[tokio::test]
async fn a_stream_of_any_kind_on_any_envoy_keeps_its_actor_awake_until_idle_after_it_ends() {
    let stack = sleeping_stack().await;
    let (other, platform) = (envoy_for(&stack.replicas, &[]).await, &stack.platform);
    let events = open_stream(&stack.envoy, platform, A).await;
    let url = format!("ws://{}/websocket", host_of(B, "localhost"));
    let (mut socket, _) =
        client_async(url, TcpStream::connect(other.address).await.unwrap()).await.unwrap();
    let (hang_up, silence) = tokio::sync::oneshot::channel::<String>();
    let silence = stream::once(silence).filter_map(async |message| message.ok());
    let client = GrpcClient::connect(other.address, &host_of(C, "localhost")).await;
    let grpc = client.echo_stream(silence).await.unwrap();

    outlast_idle(&stack).await;
    socket.send(Message::text("still there")).await.unwrap();
    assert_eq!(socket.next().await.unwrap().unwrap(), Message::text("still there"));
    assert!(!events.is_finished());
    let ended = Instant::now();
    drop((events, socket, grpc, hang_up));
    for actor in [A, B, C] {
        assert!(platform.until_asleep(actor).await >= ended + IDLE, "{actor}");
        assert_eq!((platform.resumes(actor).len(), platform.stops(actor).len()), (1, 1));
    }
}

#[tokio::test]
async fn cached_requests_keep_an_actor_awake_and_passive_ones_do_not() {
    let stack = sleeping_stack().await;
    stack.get(B).send().await.assert_served_by(B);
    let mut refusals = 0;
    while refusals < 50 {
        stack.get(A).send().await.assert_served_by(A);
        let polled = stack.get(B).path("/healthz").send().await;
        if polled.status != 200 {
            polled.assert_refused(Reason::ActorAsleep);
            refusals += 1;
        }
        sleep(ms(20)).await;
    }
    stack.platform.until_asleep(B).await;
    assert_eq!((stack.platform.stops(A).len(), stack.platform.resumes(B).len()), (0, 1));
    assert!(stack.envoy.stat("wasmcustom.rouse.filter.requests.cached").await > 50);
}

async fn post_around_the_stop(store: &[&str], replicas: usize) {
    let platform = Platform::start();
    promise_a_second(&platform);
    platform.script_all(|script| script.stop_time = ms(500));
    let flags = ["--backend", &platform.url(), "--idle=2s"];
    let replicas = start_replicas(replicas, &[&flags, store].concat()).await;
    let envoy = envoy_for(&replicas, &[]).await;
    let race = async |number: u64| {
        let actor = format!("demo/n{number}");
        envoy.get(&actor).send().await.assert_served_by(&actor);
        sleep(IDLE + ms(number * 80)).await;
        envoy.get(&actor).named(&actor).post("once").send().await.assert_served_by(&actor);
        assert_eq!(platform.acts.on(&actor), [actor.as_str()]);
        platform.until_asleep(&actor).await;
        platform.stops(&actor).len()
    };
    let stops = join_all((0..80).map(race)).await;
    assert!(stops.contains(&1) && stops.contains(&2), "some came before and some after: {stops:?}");
}

#[tokio::test]
async fn posts_at_every_moment_around_the_stop_are_each_served_once_with_no_valkey() {
    post_around_the_stop(&[], 1).await;
}

#[tokio::test]
async fn posts_at_every_moment_around_the_stop_are_each_served_once_on_a_cluster() {
    let nodes = start_cluster(0).await;
    post_around_the_stop(&["--valkey", &nodes[0].url(), "--valkey-cluster"], 2).await;
}

#[tokio::test]
async fn an_actor_that_starts_slowly_or_from_outside_gets_its_whole_idle_time() {
    let stack = sleeping_stack().await;
    let (platform, began) = (&stack.platform, Instant::now());
    platform.script(A, |script| script.listen_delay = 3 * IDLE);
    platform.run(B);
    stack.get(A).hold(0).send().await.assert_refused(Reason::ResumeInProgress);
    assert!(platform.until_asleep(A).await >= began + 4 * IDLE);
    assert!(platform.until_asleep(B).await >= began + IDLE);
    assert_eq!(platform.resumes(B).len(), 0);
}

#[tokio::test]
async fn the_backends_idle_time_wins_and_counts_only_with_sleep_on() {
    let (on, off) = (sleeping_stack().await, Stack::start().await);
    for stack in [&on, &off] {
        for (actor, idle_ms) in [(A, 0), (B, 1), (C, 3_600_000)] {
            stack.platform.script(actor, |script| script.idle_ms = Some(idle_ms));
        }
    }
    let began = Instant::now();
    for actor in [A, B, C] {
        off.get(actor).send().await.assert_served_by(actor);
        on.get(actor).send().await.assert_served_by(actor);
    }
    assert!(on.platform.until_asleep(B).await >= began + IDLE);
    outlast_idle(&on).await;
    assert_eq!([A, C].map(|actor| on.platform.suspend_calls(actor)), [0, 0]);
    assert_eq!(off.platform.suspend_calls(B), 0);
}

#[tokio::test]
async fn many_suspends_are_paced_and_a_wake_does_not_wait_for_them() {
    let serve = &["--idle=2s", "--max-concurrent-suspends=4"];
    let stack = Plan { replicas: 1, serve, ..Plan::default() }.start().await;
    let actors: Vec<_> = (0..64).map(|number| format!("demo/n{number}")).collect();
    stack.platform.script_all(|script| script.stop_time = ms(300));
    join_all(actors.iter().map(|actor| stack.get(actor).send())).await;
    until("suspends queue", async || stack.platform.most_stops_at_once() >= 4).await;
    stack.get(A).send().await.assert_served_by(A);
    assert!(actors.iter().any(|actor| stack.platform.host(actor).is_some()));
    join_all(actors.iter().map(|actor| stack.platform.until_asleep(actor))).await;
    assert_eq!(stack.platform.most_stops_at_once(), 4);
}

#[tokio::test]
async fn a_request_waits_out_a_slow_busy_and_never_uses_an_answer_from_before_the_stop() {
    let stack = sleeping_stack().await;
    let platform = &stack.platform;
    for actor in [A, B] {
        platform.on_suspend(actor, Reply::Stall);
        stack.get(actor).send().await.assert_served_by(actor);
    }
    platform.until_suspend_calls(A, 1).await;
    platform.until_suspend_calls(B, 1).await;
    let (old, lookups) = (platform.host(B).unwrap().address, platform.lookups(B));
    let late = format!(r#"{{"address": "{old}", "route_ttl_ms": 60000}}"#);
    platform.script(B, |script| script.lookup = Reply::Late(ms(3000), late));
    let [for_a, for_b] = [A, B].map(|actor| stack.get(actor).named(actor).post("once").start());
    stack.until_waiters(2).await;
    assert!(platform.acts.is_empty() && platform.lookups(B) > lookups);

    platform.on_suspend(A, Reply::LOCKED);
    platform.script(B, |script| (script.lookup, script.suspend) = Default::default());
    for_a.await.unwrap().assert_served_by(A);
    for_b.await.unwrap().assert_served_by(B);
    assert_eq!([A, B].map(|actor| platform.resumes(actor).len()), [1, 2]);
}

#[tokio::test]
async fn a_sleeping_actor_leaves_only_its_history_in_the_store() {
    let stack = sleeping_stack().await;
    outlast_idle(&stack).await;
    let keys = async || stack.valkey.ask::<Vec<String>>(&["KEYS", "*"]).await;
    until("the rest is gone", async || keys().await == ["rouse:v1:{demo/clock}:history"]).await;
    assert!(stack.valkey.ask::<i64>(&["TTL", "rouse:v1:{demo/clock}:history"]).await > 0);
}
