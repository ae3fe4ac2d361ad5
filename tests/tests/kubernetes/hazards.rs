//! Workloads that a sleep would harm, and mistakes in Services that run.

use rouse_proto::Reason;
use rouse_tests::{
    kubernetes::{Answer, App, Namespace, Rouse},
    wait::until,
};
use serde_json::json;

use crate::under_load;

/// Checks that the actor is served, that nothing scales it down, and that users are told why.
async fn assert_kept_awake(space: &Namespace, rouse: &Rouse, workload: &str, words: &str) {
    let name = workload.rsplit('/').next().unwrap();
    let actor = space.actor(name);
    space.until_event(name, "KeptAwake", words).await;
    until(&format!("ls says of {name}: {words}"), async || {
        let listed = rouse.run.folder.finish(&["ls"]).await.stdout;
        listed.lines().any(|line| {
            line.starts_with(&format!("{actor} "))
                && line.contains(" never ")
                && line.contains(words)
        })
    })
    .await;
    let refused = rouse.run.folder.finish(&["sleep", "--force", &actor]).await;
    assert!(!refused.succeeded && refused.stderr.contains(words), "{}", refused.stderr);
    assert_eq!(space.replicas(workload).await, "1");
    rouse.ask(&actor).await;
}

#[tokio::test]
async fn a_sleep_deletes_no_volume() {
    let space = Namespace::start().await;
    let mut set = App::new("set").stateful();
    set.workload["spec"]["persistentVolumeClaimRetentionPolicy"] = json!({"whenScaled": "Delete"});
    let mounting = |name, path| {
        let app = App::new(name).pod("volumes", json!([{"name": "space", "emptyDir": {}}]));
        app.container("volumeMounts", json!([{"name": "space", "mountPath": path}]))
    };
    let apps = [set, mounting("data", "/data"), mounting("scratch", "/var/cache/app")];
    space.add(apps.map(|app| app.replicas(1))).await;
    space.kubectl("rollout status statefulset/set deployment/data deployment/scratch").await;
    let rouse = space.run(&["--idle=2s"]).await;
    assert_kept_awake(&space, &rouse, "statefulset/set", "whenScaled").await;
    assert_kept_awake(&space, &rouse, "deployment/data", "volume at /data").await;
    space.until_field("deployment/scratch", ".spec.replicas", "0").await;

    let retain =
        json!({"spec": {"persistentVolumeClaimRetentionPolicy": {"whenScaled": "Retain"}}});
    space.kubectl(&format!("patch statefulset/set --patch '{retain}'")).await;
    space.kubectl("annotate service/data rouse/sleep=stop").await;
    for workload in ["statefulset/set", "deployment/data"] {
        space.until_field(workload, ".spec.replicas", "0").await;
    }
}

#[tokio::test]
async fn a_stuck_rollout_keeps_its_old_pods_until_it_is_undone() {
    let space = Namespace::start().await;
    space.add([App::new("web").replicas(1)]).await;
    space.kubectl("rollout status deployment/web").await;
    space.kubectl("set image deployment/web app=absent.invalid/image:1").await;
    let rouse = space.run(&["--idle=2s"]).await;
    assert_kept_awake(&space, &rouse, "deployment/web", "rollout").await;
    space.kubectl("rollout undo deployment/web").await;
    space.until_field("deployment/web", ".spec.replicas", "0").await;
    rouse.ask(&space.actor("web")).await;
}

#[tokio::test]
async fn only_pods_that_the_service_selects_get_requests() {
    let space = Namespace::start().await;
    let [mut worker, _] = App::new("web-worker").replicas(1).objects(&space.name);
    worker["kind"] = "ReplicaSet".into();
    space.apply([worker]).await;
    space.add([App::new("web").headless().replicas(1)]).await;
    space.until_field("replicaset/web-worker", ".status.readyReplicas", "1").await;
    let rouse = space.run(&[]).await;
    for _ in 0..40 {
        rouse.ask(&space.actor("web")).await;
    }
}

#[tokio::test]
async fn a_bad_annotation_or_a_canary_takes_nothing_down_and_opens_no_host() {
    let space = Namespace::start().await;
    let mut web =
        App::new("web").key("hosts", "shop.test").key("port", "other").probed_every(1).replicas(1);
    web.workload["spec"]["template"]["metadata"]["labels"]["track"] = "stable".into();
    web.workload["spec"]["selector"]["matchLabels"]["track"] = "stable".into();
    let [mut canary, _] = App::new("web").probed_every(1).replicas(1).objects(&space.name);
    canary["metadata"]["name"] = "canary".into();
    space.add([web]).await;
    let (rouse, actor) = (space.run(&[]).await, space.actor("web"));
    let call = || rouse.run.at("shop.test").hold(60_000);
    Answer::from_actor(&call().send().await, &actor);
    let slips = async {
        for (key, value, words) in [
            ("idle", "600", "rouse/idle"),
            ("hosts", "http://x", "rouse/hosts"),
            ("port", "nope", "rouse/port"),
        ] {
            space.kubectl(&format!("annotate --overwrite service/web rouse/{key}={value}")).await;
            space.until_event("web", "KeptAwake", words).await;
        }
        space.apply([canary]).await;
        space.until_event("web", "KeptAwake", "selects both").await;
        space.kubectl("rollout status deployment/canary").await;
    };
    for reply in under_load(call, slips).await {
        assert_eq!(Answer::from_actor(&reply, &actor).port, 9000);
    }
    rouse.run.get(&actor).send().await.assert_refused(Reason::InvalidActor);
    assert!(!rouse.run.folder.finish(&["sleep", "--force", &actor]).await.succeeded);
    assert_eq!(space.replicas("deployment/web").await, "1");
}
