//! The example of three tiers, under two gateways and two coordinators from the chart.

use std::fs;

use rouse_tests::{
    client::Call,
    docker::setting,
    guide::blocks_in,
    kubernetes::{Chart, Namespace},
    process::in_repository,
    wait::until,
};
use serde_json::json;

use crate::under_load;

const GUIDE: &str = include_str!("../../../docs/kubernetes-calls.md");
const WORKLOADS: &str = "deployments,statefulsets";

/// Copies the example, with images that the cluster has, and gives the database a volume.
async fn prepare_example(chart: &Chart<'_>) {
    for (file, image, own) in [
        ("front.yaml", "nginx:1.29", "nginx"),
        ("api.yaml", "registry.example.com/preview-api:1", "api"),
        ("db.yaml", "postgres:18", "postgres"),
    ] {
        let text = fs::read_to_string(in_repository("examples/preview").join(file)).unwrap();
        let own = format!("{}-{own}\n        imagePullPolicy: Never", setting("TEST_NAME"));
        assert!(text.contains(image));
        chart.folder.write(&format!("preview/{file}"), &text.replace(image, &own));
    }
    let name = &chart.apps.name;
    let volume = json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": {
        "capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"],
        "hostPath": {"path": format!("/var/lib/{name}"), "type": "DirectoryOrCreate"},
    }});
    chart.apps.apply([volume]).await;
}

#[tokio::test]
async fn the_example_sleeps_and_wakes_as_one_through_an_upgrade_and_runs_on_without_rouse() {
    let home = Namespace::alone().await;
    let apps = home.neighbour().await;
    let chart = Chart::install(&home, &apps).await;
    prepare_example(&chart).await;
    let [turn_on, _build, install, take_back, emergency] =
        blocks_in(GUIDE, "sh").collect::<Vec<_>>()[..]
    else {
        panic!("the guide's commands have changed");
    };
    chart.follow(turn_on).await;
    chart.follow(install).await;
    let visitor = chart.visitor().await;
    let visit = || visitor("front").path("/api/visits");
    assert_eq!(visit().send().await.text(), "Visit number 1\n");

    apps.kubectl("annotate --overwrite service/front service/api service/db rouse/idle=2s").await;
    apps.until_field("deployments", "..spec.replicas", "0 0").await;
    apps.until_field("pods", "..metadata.name", "").await;
    apps.kubectl("annotate --overwrite service/front service/api service/db rouse/idle=10m").await;
    assert_eq!(visit().send().await.text(), "Visit number 2\n");
    assert_eq!(apps.field("pods", "..restartCount").await, "0 0 0");

    let upgrade = "helm upgrade rouse deploy/helm/rouse --namespace rouse --reuse-values \\
        --set gateway.filter=native,coordinator.podAnnotations.example=upgraded";
    let replies = under_load(visit, chart.roll("rouse-gateway,rouse-coordinator", upgrade)).await;
    replies.iter().for_each(|reply| reply.assert_served());
    assert_eq!(visit().send().await.text(), format!("Visit number {}\n", replies.len() + 3));

    let refusal = chart.follow("! helm uninstall rouse --namespace rouse 2>&1").await;
    assert!(refusal.contains(&format!("{}, {}", apps.actor("api"), apps.actor("db"))), "{refusal}");
    chart.follow("helm rollback rouse 3 --namespace rouse --wait").await;
    let sleep = "kubectl exec --namespace rouse deployment/rouse-coordinator -- rouse sleep";
    chart.follow(&format!("{sleep} shop/front; {sleep} shop/api")).await;
    chart.follow(take_back).await;
    visit().send().await.assert_served();
    chart.follow(emergency).await;
    chart.follow(&format!("{sleep} shop/front")).await;
    chart.follow("helm uninstall rouse --namespace rouse").await;
    assert_eq!(apps.field(WORKLOADS, "..spec.replicas").await, "1 1 1");
    assert_eq!(home.kubectl("get configmaps --output name").await, "configmap/kube-root-ca.crt");
    let front = apps.service_address("front", 80).await;
    until("it serves with no Rouse", async || {
        let reply = Call::get(front, "/api/visits").try_send().await;
        reply.is_ok_and(|reply| reply.status == 200)
    })
    .await;
    apps.kubectl(&format!("delete persistentvolume {} --wait=false", apps.name)).await;
}
