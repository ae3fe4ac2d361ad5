//! When requests are let through, and where they go.

use std::collections::HashSet;

use futures_util::future::join_all;
use rouse_proto::Reason;
use rouse_tests::{
    client::Call,
    kubernetes::{Answer, App, Namespace},
    wait::until,
};
use serde_json::json;

use crate::under_load;

#[tokio::test]
async fn a_request_is_served_once_the_pod_can_serve_whatever_kubernetes_says() {
    let space = Namespace::start().await;
    let late = |name| App::new(name).seconds("DELAY", 3);
    space.add([late("unprobed"), late("probed").seconds("WARM_UP", 1).probed_every(600)]).await;
    let rouse = {
        space.grant(&[&space]).await;
        let file =
            "gateway: { host_pattern: ['{name}.{space}.localhost', '{port}.{name}.{space}.test'] }";
        space.run_for(&[&space], file, &[]).await
    };
    let actors = ["unprobed", "probed"].map(|name| space.actor(name));
    for answer in join_all(actors.iter().map(|actor| rouse.ask(actor))).await {
        assert_eq!(answer.port, 8000);
    }
    assert_eq!(space.field("pods -l app=probed", "..containerStatuses[0].ready").await, "false");
    space.until_event("probed", "Woke", "from 0 to 1").await;
    for (port, own) in [("other", 9000), ("9000", 9000), ("80", 8000)] {
        for (name, actor) in ["unprobed", "probed"].iter().zip(&actors) {
            let reply = rouse.run.at(&format!("{port}.{name}.{}.test", space.name)).send().await;
            assert_eq!(Answer::from_actor(&reply, actor).port, own);
        }
    }
}

#[tokio::test]
async fn no_check_that_rouse_cannot_run_is_bypassed() {
    let space = Namespace::start().await;
    let fails = json!({"exec": {"command": ["sh", "-c", "exit 1"]}, "failureThreshold": 1000});
    // Other tests' pods listen on the node's port 8000, but only over IPv4.
    let elsewhere = json!({"tcpSocket": {"port": 8000, "host": "::1"}});
    let apps = [
        App::new("exec").container("readinessProbe", fails.clone()),
        App::new("start-up").probed_every(1).container("startupProbe", fails),
        App::new("host").container("readinessProbe", elsewhere),
        App::new("gate").pod("readinessGates", json!([{"conditionType": "example.com/open"}])),
    ];
    space.add(apps.map(|app| app.replicas(1))).await;
    let rouse = space.run(&[]).await;
    for name in ["exec", "start-up", "host", "gate"] {
        until("its pod answers", async || {
            let ip = space.field(&format!("pods -l app={name}"), "..status.podIP").await;
            let Ok(address) = format!("{ip}:8000").parse() else { return false };
            Call::get(address, "/").try_send().await.is_ok()
        })
        .await;
        let reply = rouse.run.get(&space.actor(name)).hold(1000).send().await;
        reply.assert_refused(Reason::ResumeInProgress);
    }
    let pod = space.kubectl("get pods -l app=gate --output name").await;
    let open = json!({"status": {"conditions": [{"type": "example.com/open", "status": "True"}]}});
    space.kubectl(&format!("patch {pod} --subresource status --patch '{open}'")).await;
    rouse.ask(&space.actor("gate")).await;
}

#[tokio::test]
async fn a_workload_gets_its_replicas_back_from_another_rouse_and_all_of_them_serve() {
    let space = Namespace::start().await;
    space.add([App::new("web").probed_every(1).replicas(1)]).await;
    let (rouse, actor) = (space.run(&[]).await, space.actor("web"));
    rouse.ask(&actor).await;
    space.kubectl("autoscale deployment/web --min 3 --max 5").await;
    space.until_field("deployment/web", ".spec.replicas", "3").await;
    rouse.sleep(&actor).await;
    assert_eq!(space.replicas("deployment/web").await, "0");
    space.until_event("web", "Slept", "from 3 to 0").await;

    drop(rouse);
    let (rouse, mut pods) = (space.run(&[]).await, HashSet::new());
    rouse.ask(&actor).await;
    space.until_event("web", "Woke", "from 0 to 3").await;
    space.kubectl("scale deployment/web --replicas 4").await;
    until("every pod has answered", async || {
        pods.insert(rouse.ask(&actor).await.pod);
        pods.len() == 4
    })
    .await;
    assert_eq!(space.replicas("deployment/web").await, "4");
}

#[tokio::test]
async fn a_rolling_update_fails_no_request() {
    let space = Namespace::start().await;
    let app = |name| App::new(name).probed_every(1).seconds("LINGER", 2).replicas(2);
    space.add([app("web"), app("headless").headless()]).await;
    let rouse = space.run(&[]).await;
    let update = async |name| {
        let (actor, workload) = (space.actor(name), format!("deployment/{name}"));
        space.kubectl(&format!("rollout status {workload}")).await;
        let old = space.kubectl(&format!("get pods -l app={name} --output name")).await;
        let work = async {
            space.kubectl(&format!("rollout restart {workload}")).await;
            let old = old.replace('\n', " ");
            space.kubectl(&format!("wait --for delete --timeout 90s {old}")).await;
        };
        let replies = under_load(|| rouse.run.get(&actor), work).await;
        let pods: Vec<_> = replies.iter().map(|one| Answer::from_actor(one, &actor).pod).collect();
        assert!(pods.iter().any(|pod| !old.contains(pod)), "no new pod has served");
    };
    tokio::join!(update("web"), update("headless"));
}

/// Pods on the node's own network all have the same address.
#[tokio::test]
async fn a_pods_address_is_not_used_once_it_is_anothers() {
    let space = Namespace::start().await;
    let on_node = |name| App::new(name).headless().pod("hostNetwork", true.into());
    space.add([on_node("first"), on_node("second")]).await;
    let (rouse, first) = (space.run(&[]).await, space.actor("first"));
    rouse.ask(&first).await;
    space.kubectl("scale deployment/first --replicas 0").await;
    rouse.ask(&space.actor("second")).await;
    rouse.run.get(&first).hold(5000).send().await.assert_refused(Reason::NoCapacity);
}

#[tokio::test]
async fn a_probes_initial_delay_is_kept() {
    let space = Namespace::start().await;
    let probe =
        json!({"tcpSocket": {"port": "web"}, "initialDelaySeconds": 8, "periodSeconds": 600});
    // Until it has warmed up, the program accepts connections and answers 500.
    space.add([App::new("web").seconds("WARM_UP", 3).container("readinessProbe", probe)]).await;
    space.run(&[]).await.ask(&space.actor("web")).await;
}
