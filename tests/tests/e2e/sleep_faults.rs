//! Sleep while the backend, a coordinator, Valkey or an Envoy fails.

use futures_util::future::join_all;
use rouse_tests::{
    client::send_paced,
    envoy::Envoy,
    platform::{Platform, Reply},
    replica::Replica,
    stack::{Plan, Stack, envoy_for},
    wait::{ms, until},
};
use serde_json::Value;
use tokio::time::{Instant, sleep, sleep_until};

use crate::{
    A, B, C,
    sleep::{IDLE, open_stream, outlast_idle, sleeping_stack},
};

async fn why(stack: &Stack, actor: &str) -> String {
    stack.replicas[1].admin(&format!("/actors/{actor}")).send().await.json::<Value>().to_string()
}

#[tokio::test]
async fn whatever_a_suspend_answers_the_actor_is_served_and_rouse_says_why_and_tries_again() {
    let stack = sleeping_stack().await;
    let check = async |(actor, reply, cause, is_unknown): (&str, _, &str, bool)| {
        let platform = &stack.platform;
        platform.on_suspend(actor, reply);
        stack.get(actor).send().await.assert_served_by(actor);
        platform.until_suspend_calls(actor, 1).await;
        stack.get(actor).send().await.assert_served_by(actor);
        until(cause, async || why(&stack, actor).await.contains(cause)).await;
        assert_eq!(platform.resumes(actor).len(), 1 + usize::from(is_unknown), "{actor}");
        platform.on_suspend(actor, Reply::Normal);
        platform.until_asleep(actor).await;
    };
    let cases = [
        ("demo/busy", Reply::Status(423, "a job runs"), "a job runs", false),
        ("demo/absent", Reply::Status(404, ""), "/suspend", false),
        ("demo/failing", Reply::Status(500, "disk full"), "disk full", true),
        ("demo/hung", Reply::Silence, "no answer", true),
        ("demo/malformed", Reply::Body("<html>".into()), "JSON", true),
        ("demo/large", Reply::Body(format!("\"{}\"", "x".repeat(2 << 20))), "sleep_failed", true),
    ];
    tokio::join!(join_all(cases.map(check)), outlast_idle(&stack));
}

#[tokio::test]
async fn a_request_is_served_past_a_holder_that_is_killed_or_frozen_in_mid_suspend() {
    let past = async |is_frozen| {
        let mut stack = sleeping_stack().await;
        stack.platform.script(A, |script| script.stop_time = ms(4000));
        stack.get(A).send().await.assert_served_by(A);
        until("the stop has begun", async || !stack.platform.stops(A).is_empty()).await;
        let holder = stack.holder(A).await.unwrap();
        let calls = stack.hold_on_every_replica(A).await;
        let process = &mut stack.replicas[holder].process;
        if is_frozen {
            process.freeze()
        } else {
            process.kill()
        }
        for call in calls {
            call.await.unwrap().assert_served_by(A);
        }
        if is_frozen {
            stack.replicas[holder].process.thaw();
        }
        stack.get(A).send().await.assert_served_by(A);
        stack.platform.until_asleep(A).await;
    };
    tokio::join!(past(false), past(true));
}

#[tokio::test]
async fn a_stream_survives_the_loss_of_every_coordinator_and_then_of_valkeys_data() {
    let mut stack = sleeping_stack().await;
    let stream = open_stream(&stack.envoy, &stack.platform, A).await;
    stack.get(B).send().await.assert_served_by(B);
    stack.replicas.iter_mut().for_each(|replica| replica.process.kill());
    // Nothing is left that could show this time to have passed.
    sleep(3 * IDLE).await;
    join_all(stack.replicas.iter_mut().map(|replica| replica.restart())).await;
    stack.platform.until_asleep(B).await;

    stack.get(C).send().await.assert_served_by(C);
    stack.valkey.restart().await;
    stack.platform.until_asleep(C).await;
    assert!(!stream.is_finished() && stack.platform.suspend_calls(A) == 0);
    drop(stream);
    stack.platform.until_asleep(A).await;
}

#[tokio::test]
async fn the_streams_of_an_envoy_that_is_killed_keep_nothing_awake() {
    let stack = sleeping_stack().await;
    stack.platform.remove_list();
    let (mut other, opened) = (envoy_for(&stack.replicas, &[]).await, Instant::now());
    let _stream = tokio::spawn(other.get(A).path("/events/1000/100").named(A).try_send());
    until("the stream is open", async || !stack.platform.acts.is_empty()).await;
    other.process.kill();
    assert!(stack.platform.until_asleep(A).await >= opened + IDLE);
}

/// Starts a stop of 5 s during which lookups still find the actor, and every request to it fails.
async fn begin_a_slow_stop(platform: &Platform, envoy: &Envoy) {
    platform.script(A, |script| script.stop_time = ms(5000));
    envoy.get(A).send().await.assert_served_by(A);
    until("the stop has begun", async || !platform.stops(A).is_empty()).await;
}

async fn assert_all_are_served(envoy: &Envoy) {
    for reply in send_paced(5, ms(6000), |_| envoy.get(A)).await {
        reply.assert_served_by(A);
    }
}

#[tokio::test]
async fn requests_are_served_when_valkey_restarts_empty_in_mid_stop_with_or_without_the_holder() {
    let lose = async |loses_holder| {
        let mut stack = sleeping_stack().await;
        begin_a_slow_stop(&stack.platform, &stack.envoy).await;
        if loses_holder {
            let holder = stack.holder(A).await.unwrap();
            stack.replicas[holder].process.kill();
        }
        stack.valkey.restart().await;
        assert_all_are_served(&stack.envoy).await;
    };
    tokio::join!(lose(false), lose(true));
}

#[tokio::test]
async fn requests_are_served_when_a_lone_coordinator_restarts_in_mid_stop() {
    let platform = Platform::start();
    let mut replicas = [Replica::start(&["--backend", &platform.url(), "--idle=2s"]).await];
    let envoy = envoy_for(&replicas, &[]).await;
    begin_a_slow_stop(&platform, &envoy).await;
    replicas[0].restart().await;
    assert_all_are_served(&envoy).await;
}

#[tokio::test]
async fn a_holder_writes_its_mark_again_when_it_has_been_deleted() {
    let stack = sleeping_stack().await;
    begin_a_slow_stop(&stack.platform, &stack.envoy).await;
    stack.valkey.ask::<()>(&["FLUSHALL"]).await;
    stack.valkey.until_says(&["GET", "rouse:v1:{demo/a}:awake"], "stopping_since").await;
}

#[tokio::test]
async fn only_a_request_that_may_wait_adopts_by_a_resume_and_only_while_the_store_is_new() {
    let (serve, envoy) = (&["--idle=1h", "--suspend-timeout=8s"], &["--no-wake-path=/healthz"]);
    let stack = Plan { serve, envoy, ..Plan::default() }.start().await;
    let (platform, started) = (&stack.platform, Instant::now());
    platform.remove_list();
    platform.on_resume(B, Reply::Status(403, "never by Rouse"));
    for actor in [A, B, C] {
        platform.run(actor);
    }
    stack.get(A).path("/healthz").send().await.assert_served_by(A);
    stack.get(A).hold(0).send().await.assert_served_by(A);
    assert!(platform.resumes(A).is_empty());
    for actor in [A, A, A, B, B] {
        stack.get(actor).send().await.assert_served_by(actor);
    }
    sleep_until(started + ms(8000)).await;
    stack.get(C).send().await.assert_served_by(C);
    assert_eq!([A, B, C].map(|actor| platform.resumes(actor).len()), [1, 1, 0]);
}
