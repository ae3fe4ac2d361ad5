//! Scaling to zero.

use std::sync::atomic::Ordering::SeqCst;

use rouse_tests::{
    client::Call,
    kubernetes::{Answer, App, Namespace},
    valkey::Valkey,
    wait::until,
};
use rustix::process::{Signal, kill_process};

use crate::under_load;

#[tokio::test]
async fn only_a_labelled_workload_sleeps_when_it_is_idle_even_if_it_was_never_asked() {
    let space = Namespace::start().await;
    let apps = [App::new("web"), App::new("set").stateful(), App::new("bystander").unlabelled()];
    space.add(apps.map(|app| app.replicas(1))).await;
    space.kubectl("rollout status deployment/web statefulset/set").await;
    let rouse = space.run(&["--idle=2s"]).await;
    for (name, workload) in [("web", "deployment/web"), ("set", "statefulset/set")] {
        space.until_field(workload, ".spec.replicas", "0").await;
        rouse.ask(&space.actor(name)).await;
    }
    let reply = rouse.run.get(&space.actor("bystander")).send().await;
    reply.assert_refused(rouse_proto::Reason::ActorNotFound);
    space.until_field("statefulset/set", ".spec.replicas", "0").await;
    assert_eq!(space.replicas("deployment/bystander").await, "1");

    space.kubectl("delete deployment/web statefulset/set").await;
    space.until_field("configmaps -l app.kubernetes.io/managed-by=rouse", "..data.v1", "").await;
}

#[tokio::test]
async fn a_request_for_a_terminating_pod_waits_for_a_new_one() {
    let space = Namespace::start().await;
    let lingering = |name| App::new(name).seconds("LINGER", 5);
    space.add([lingering("web"), lingering("set").stateful()]).await;
    let rouse = space.run(&[]).await;
    let cycle = async |name| {
        let actor = space.actor(name);
        let old = rouse.ask(&actor).await;
        rouse.sleep(&actor).await;
        let new = rouse.ask(&actor).await;
        assert!(new.listening_since > old.listening_since, "{new:?}");

        let replies = under_load(|| rouse.run.get(&actor).hold(60_000), rouse.sleep(&actor)).await;
        assert!(replies.iter().all(|reply| !Answer::from_actor(reply, &actor).is_ending));
    };
    tokio::join!(cycle("web"), cycle("set"));
}

#[tokio::test]
async fn a_frozen_holders_late_scale_down_is_refused() {
    let (space, valkey) = (Namespace::start().await, Valkey::start(&[]).await);
    space.add([App::new("web")]).await;
    space.grant(&[&space]).await;
    let (file, actor) =
        (format!("coordinator: {{ valkey: '{}' }}", valkey.url()), space.actor("web"));
    let frozen = space.run_for(&[&space], &file, &[]).await;
    let other = space.run_for(&[&space], &file, &[]).await;
    frozen.ask(&actor).await;
    frozen.tap.holds_scale_downs.send_replace(true);
    tokio::select! {
        () = frozen.sleep(&actor) => panic!("it has slept"),
        () = until("it scales down", async || frozen.tap.scale_downs.load(SeqCst) == 1) => {}
    }
    let signal = |signal| kill_process(frozen.run.child("coordinator"), signal).unwrap();
    signal(Signal::STOP);
    let (woken, conflicts) = (other.ask(&actor).await, frozen.tap.conflicts.load(SeqCst));
    frozen.tap.holds_scale_downs.send_replace(false);
    until("it is refused", async || frozen.tap.conflicts.load(SeqCst) > conflicts).await;
    signal(Signal::CONT);

    assert_eq!(frozen.ask(&actor).await.pod, woken.pod);
    assert_eq!(space.replicas("deployment/web").await, "1");
    assert_eq!(frozen.tap.scale_downs.load(SeqCst), 1);
}

#[tokio::test]
async fn rouse_backs_off_from_a_tool_that_keeps_undoing_the_scale_down() {
    let space = Namespace::start().await;
    space.add([App::new("web").key("idle", "2s")]).await;
    let (rouse, actor) = (space.run(&[]).await, space.actor("web"));
    rouse.ask(&actor).await;
    for _ in 0..2 {
        rouse.run.until_state(&actor, "asleep").await;
        space.kubectl("scale deployment/web --replicas 1").await;
        rouse.ask(&actor).await;
    }
    space.until_event("web", "ScaleConflict", "undone 2 scale-downs").await;
    rouse.until_why(&actor, "undone 2 scale-downs").await;
    rouse.ask(&actor).await;
    assert_eq!(rouse.tap.scale_downs.load(SeqCst), 2);
}

#[tokio::test]
async fn one_busy_pod_keeps_a_workload_awake_and_an_annotation_wakes_another() {
    let space = Namespace::start().await;
    let window = r#"[{"cron": "* * * * *", "for": "2m"}]"#;
    let agents = App::new("agents").key("busy", "http:/busy").probed_every(1).replicas(3);
    space.add([agents, App::new("office").key("awake", window)]).await;
    space.kubectl("rollout status deployment/agents").await;
    let pod = space.pod_address("agents").await;
    Call::get(pod, "/work").send().await.assert_served();
    let rouse = space.run(&["--idle=2s"]).await;
    rouse.until_why(&space.actor("agents"), "its `busy` check says so").await;
    space.until_field("deployment/office", ".status.readyReplicas", "1").await;
    assert_eq!(rouse.tap.scale_downs.load(SeqCst), 0);

    Call::get(pod, "/rest").send().await.assert_served();
    space.until_field("deployment/agents", ".spec.replicas", "0").await;
    assert_eq!(space.replicas("deployment/office").await, "1");
    space.kubectl("annotate service/office rouse/awake-").await;
    space.until_field("deployment/office", ".spec.replicas", "0").await;
}
