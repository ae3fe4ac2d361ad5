//! Named ports, context for a resume, and an actor's own ready check.

use rouse_proto::Reason;
use rouse_tests::{
    client::Call,
    envoy::{connection_manager, first_listener},
    platform::Reply,
    stack::{Plan, Stack, bootstrap_for},
    wait::{ms, until},
};
use serde_json::{Value, json};

use crate::{
    A, B,
    cli::run_rouse,
    sleep::{open_stream, outlast_idle},
};

/// The host that stands for a second port of `A`.
const IDE: &str = "port/ide";
const PATTERNS: &[&str] =
    &["--host-pattern={port}.{name}.{space}.localhost", "--host-pattern={name}.{space}.localhost"];

fn list_ports(stack: &Stack, ports: Value) {
    stack.platform.script(A, |script| script.extra = json!({"named_ports": ports}));
}

fn at_port(stack: &Stack, port: &str) -> Call {
    stack.envoy.get_host(&format!("{port}.a.demo.localhost"))
}

#[tokio::test]
async fn ports_share_one_resume_and_one_sleep_and_each_is_served_when_it_is_ready() {
    let stack = Plan { serve: &["--idle=2s"], envoy: PATTERNS, ..Plan::default() }.start().await;
    let platform = &stack.platform;
    platform.script(IDE, |script| (script.listen_delay, script.idle_ms) = (ms(3_600_000), Some(0)));
    let ide = platform.run(IDE);
    list_ports(&stack, json!({"ide": ide.address}));
    platform.on_resume(A, Reply::Stall);
    let (second, first) = (at_port(&stack, "ide").start(), stack.get(A).start());
    stack.until_waiters(2).await;
    platform.on_resume(A, Reply::Normal);
    first.await.unwrap().assert_served_by(A);
    assert!(!second.is_finished());
    ide.listen();
    second.await.unwrap().assert_served_by(IDE);

    // The host `ide.a.demo.localhost`.
    let terminal = open_stream(&stack.envoy, platform, "demo/ide.a").await;
    outlast_idle(&stack).await;
    assert_eq!((platform.resumes(A).len(), platform.stops(A).len()), (1, 0));
    drop(terminal);
    platform.until_asleep(A).await;
}

#[tokio::test]
async fn a_port_survives_a_replay_whether_the_host_or_the_route_named_it() {
    let stack = Plan { replicas: 1, ..Plan::default() }.start().await;
    let bootstrap = bootstrap_for(&stack.replicas, PATTERNS).await.edit(|config| {
        let host =
            &mut connection_manager(first_listener(config))["route_config"]["virtual_hosts"][0];
        let routes = host["routes"].as_array_mut().unwrap();
        let mut route = routes.last().unwrap().clone();
        route["match"] = json!({"prefix": "/ide"});
        route["metadata"] = json!({"filter_metadata": {"rouse": {"port": "ide"}}});
        routes.insert(0, route);
    });
    let (envoy, platform) = (bootstrap.start().await, &stack.platform);
    platform.script_all(|script| (script.route_ttl_ms, script.is_unguarded) = (60_000, true));
    for _ in 0..2 {
        for call in [envoy.get_host("ide.a.demo.localhost"), envoy.get(A).path("/ide")] {
            list_ports(&stack, json!({"ide": platform.run(IDE).address}));
            call.post("a body").send().await.assert_served_by(IDE);
            envoy.get(A).send().await.assert_served_by(A);
            platform.suspend(IDE).await;
        }
    }
    assert_eq!(envoy.stat("cluster.replay.upstream_rq_total").await, 3);
}

#[tokio::test]
async fn only_listed_ports_are_reached_and_a_bad_one_fails_alone() {
    let stack = Plan { envoy: PATTERNS, ..Plan::default() }.start().await;
    let ide = stack.platform.run(IDE).address;
    list_ports(&stack, json!({"3000": ide, "bad": "no port", "worse": 7, "Not a label": ide}));
    for port in ["other", &ide.port().to_string()] {
        at_port(&stack, port).send().await.assert_refused(Reason::ActorNotFound);
    }
    for port in ["bad", "worse"] {
        at_port(&stack, port).send().await.assert_refused(Reason::ActorFailed);
    }
    at_port(&stack, "3000").send().await.assert_served_by(IDE);
    stack.get(A).send().await.assert_served_by(A);
    assert_eq!(stack.platform.resumes(A).len(), 1);
}

#[tokio::test]
async fn a_resume_gets_the_chosen_headers_and_no_log_does() {
    let envoy = &["--pass-header=X-User", "--pass-header=authorization", "--pass-header=x-large"];
    let serve = &["--log-level=debug"];
    let stack = Plan { replicas: 1, serve, envoy, ..Plan::default() }.start().await;
    let call =
        |actor| stack.get(actor).header("x-user", "ann").header("authorization", "Bearer s3cr3t");
    call(A).header("x-large", "x".repeat(5000)).header("cookie", "no").send().await.assert_served();
    let context = &stack.platform.resumes(A)[0].context;
    assert_eq!(*context, json!({"x-user": "ann", "authorization": "Bearer s3cr3t"}));
    stack.envoy.process.logs(&["left a header out"]).await;

    stack.platform.on_resume(B, Reply::Status(400, "I do not know s3cr3t"));
    call(B).send().await.assert_refused(Reason::ActorFailed);
    let replica = &stack.replicas[0];
    replica.process.logs(&["answered 400"]).await;
    let why = replica.admin("/actors/demo/b").send().await.text();
    assert!(![replica.process.log(), stack.envoy.process.log(), why].concat().contains("s3cr3t"));
}

#[tokio::test]
async fn a_wake_by_another_port_does_not_pass_the_first_for_ready() {
    let plan =
        Plan { replicas: 1, serve: &["--ready-check=http"], envoy: PATTERNS, ..Plan::default() };
    let stack = plan.start().await;
    list_ports(&stack, json!({"ide": stack.platform.run(IDE).address}));
    stack.get(A).send().await.assert_served_by(A);
    stack.platform.vacate(A);
    let not_ready = json!({"named_ports": {"ide": stack.platform.run(IDE).address}, "ready_check": "http:/status/503"});
    stack.platform.script(A, |script| script.extra = not_ready);
    at_port(&stack, "ide").send().await.assert_served_by(IDE);
    stack.get(A).hold(500).send().await.assert_refused(Reason::ResumeInProgress);
}

#[tokio::test]
async fn the_backend_can_give_one_actor_its_own_ready_check() {
    let stack = Stack::start().await;
    stack.platform.script(A, |script| script.extra = json!({"ready_check": "http:/status/503"}));
    stack.platform.script(B, |script| script.extra = json!({"ready_check": 7}));
    stack.get(A).hold(1000).send().await.assert_refused(Reason::ResumeInProgress);
    stack.get(B).send().await.assert_served_by(B);
}

#[tokio::test]
async fn no_wait_starts_wakes_that_go_on_after_it() {
    let stack = Plan { replicas: 1, ..Plan::default() }.start().await;
    stack.platform.script_all(|script| script.resume = Reply::Stall);
    let coordinator = format!("--coordinator={}", stack.replicas[0].listen);
    let finished = run_rouse(&["wake", "--no-wait", &coordinator, A, B]).await;
    assert!(finished.succeeded && finished.stdout.lines().count() == 2, "{}", finished.stderr);
    stack.platform.script_all(|script| script.resume = Reply::Normal);
    until("both run", async || [A, B].iter().all(|one| stack.platform.host(one).is_some())).await;
}
