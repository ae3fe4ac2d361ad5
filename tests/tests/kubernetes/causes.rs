//! What is said of a workload that cannot start.

use futures_util::future::join_all;
use rouse_proto::Reason;
use rouse_tests::{
    kubernetes::{App, Namespace, Rouse},
    process::run,
    wait::until,
};
use serde_json::json;

async fn assert_fails(rouse: &Rouse, actor: &str, reason: Reason, words: &str) {
    until(&format!("{actor} gets {}", reason.name()), async || {
        let reply = rouse.run.get(actor).hold(4000).send().await;
        assert_ne!(reply.status, 200);
        reply.header("x-rouse-reason") == reason.name()
    })
    .await;
    rouse.until_why(actor, words).await;
}

#[tokio::test]
async fn a_pod_that_cannot_start_gives_a_fitting_reason_and_kubernetes_words() {
    let space = Namespace::start().await;
    let apps = [
        App::new("no-image").container("image", "absent.invalid/image:1".into()),
        App::new("crash").container("command", json!(["sh", "-c", "exit 3"])),
        App::new("no-node").pod("nodeSelector", json!({"absent": "true"})),
    ];
    space.add(apps).await;
    let rouse = space.run(&[]).await;
    let cases = [
        ("no-image", Reason::ActorFailed, "ErrImageNeverPull"),
        ("crash", Reason::ActorFailed, "container `app`"),
        ("no-node", Reason::NoCapacity, "nodes are available"),
    ];
    let check = async |(name, reason, words)| {
        assert_fails(&rouse, &space.actor(name), reason, words).await;
    };
    join_all(cases.map(check)).await;
    space.kubectl("annotate service/no-image rouse/idle=2s").await;
    space.until_field("deployment/no-image", ".spec.replicas", "0").await;
}

#[tokio::test]
async fn a_full_quota_is_a_lack_of_capacity_that_can_pass() {
    let space = Namespace::start().await;
    space.kubectl("create quota full --hard pods=0").await;
    space.until_field("quota/full", ".status.hard.pods", "0").await;
    space.add([App::new("web"), App::new("set").stateful()]).await;
    let rouse = space.run(&[]).await;
    let actors = ["web", "set"].map(|name| space.actor(name));
    let check = |actor| assert_fails(&rouse, actor, Reason::NoCapacity, "exceeded quota");
    join_all(actors.iter().map(String::as_str).map(check)).await;
    space.kubectl("delete quota/full").await;
    join_all(actors.iter().map(|actor| rouse.ask(actor))).await;
}

#[tokio::test]
async fn a_verb_that_rbac_lacks_is_named() {
    let space = Namespace::start().await;
    space.add([App::new("web").probed_every(600).seconds("DELAY", 2), App::new("denied")]).await;
    let rouse = space.run(&[]).await;
    let backend = format!("--backend=kubernetes://{}", space.name);
    let doctor = async |flags: &[&str]| {
        let mut command = rouse.run.folder.rouse(&[&["doctor", &backend], flags].concat());
        command.env("KUBECONFIG", "kubeconfig");
        run(command).await
    };
    let sound = doctor(&["--actor", &space.actor("web"), "--idle=1m"]).await;
    assert!(sound.succeeded, "{}{}", sound.stdout, sound.stderr);

    let without_patch = json!([{"op": "replace", "path": "/rules/3/verbs", "value": ["get"]}]);
    let role = format!("role/rouse-actors-{}", space.name);
    space.kubectl(&format!("patch {role} --type json --patch '{without_patch}'")).await;
    until("doctor names it", async || {
        let found = doctor(&[]).await;
        !found.succeeded && found.stdout.contains("RBAC lacks: patch deployments/scale")
    })
    .await;
    assert_fails(&rouse, &space.actor("denied"), Reason::BackendUnavailable, "cannot patch").await;
}
