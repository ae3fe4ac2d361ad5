//! Replies that arrive after the promise in them has ended.

use rouse_tests::{
    envoy::Bootstrap,
    platform::{Reply, Script},
    relay::Relay,
    stack::{Plan, Stack},
    wait::{ms, until},
};
use serde_json::json;
use tokio::time::sleep;

use crate::{A, B};

/// Says, 900 ms late, that the actor is at this one's address for 500 ms.
fn late_route_to(stack: &Stack, actor: &str) -> Reply {
    let address = stack.platform.run(actor).address;
    Reply::Late(ms(900), json!({"address": address, "route_ttl_ms": 500}).to_string())
}

#[tokio::test]
async fn a_late_lookup_or_resume_sends_nothing_to_the_next_tenant() {
    let stack = Plan { replicas: 1, ..Plan::default() }.start().await;
    let late = late_route_to(&stack, B);

    stack.platform.script(A, |script| script.lookup = late.clone());
    let call = stack.get(A).named("looked up").post("pay").start();
    until("it is asked", async || stack.platform.lookups(A) == 1).await;
    stack.platform.script(A, |script| *script = Script::default());
    call.await.unwrap().assert_served_by(A);

    stack.platform.suspend(A).await;
    stack.platform.on_resume(A, late);
    let call = stack.get(A).named("resumed").post("pay").start();
    stack.platform.until_resumes(A, 2).await;
    stack.platform.on_resume(A, Reply::Normal);
    call.await.unwrap().assert_served_by(A);
    assert_eq!(["looked up", "resumed"].map(|id| stack.platform.acts.on(id)), [[A], [A]]);
}

#[tokio::test]
async fn a_reply_that_is_late_on_its_way_to_envoy_is_asked_for_again() {
    let stack = Plan { replicas: 1, ..Plan::default() }.start().await;
    let relay = Relay::start(stack.replicas[0].listen.address).await;
    let envoy = Bootstrap::generate(&[relay.port.address], &[] as &[&str]).await.start().await;
    envoy.until_healthy_coordinators(1).await;
    let address = stack.platform.run(B).address;
    let route = json!({"address": address, "route_ttl_ms": 400}).to_string();
    stack.platform.script(A, |script| script.lookup = Reply::Late(ms(150), route));

    let call = envoy.get(A).named("once").post("pay").start();
    until("it is asked", async || stack.platform.lookups(A) == 1).await;
    relay.set_cut(true);
    stack.platform.script(A, |script| *script = Script::default());
    sleep(ms(500)).await;
    relay.set_cut(false);
    call.await.unwrap().assert_served_by(A);
    assert_eq!(stack.platform.acts.on("once"), [A]);
}

#[tokio::test]
async fn lookups_that_always_outlast_the_promise_serve_when_two_agree() {
    let stack = Plan { replicas: 1, ..Plan::default() }.start().await;
    let late = late_route_to(&stack, A);
    stack.platform.script(A, |script| script.lookup = late);
    for lookups in [2, 4] {
        stack.get(A).send().await.assert_served_by(A);
        assert_eq!(stack.platform.lookups(A), lookups);
    }
    stack.replicas[0].process.logs(&["outlast", A]).await;
}
