//! A cycle of sleep and wake behind a gateway that does its own routing, with the chart's
//! coordinators and none of Rouse's own gateways.

use std::net::SocketAddr;

use rouse_tests::{
    kubernetes::{Answer, App, Chart, Namespace},
    mesh::{EndpointFiles, MeshPlan, Shape},
    wait::ms,
};
use serde_json::Value;
use tokio::time::sleep;

use crate::under_load;

/// Gives Envoy a Service's ready endpoints, a second after its EndpointSlices had them.
async fn follow_endpoints(space: &Namespace, name: &str, files: &EndpointFiles) -> ! {
    let list = format!("get endpointslices -l kubernetes.io/service-name={name} --output json");
    let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
    loop {
        let slices: Value = serde_json::from_str(&space.kubectl(&list).await).unwrap();
        let endpoints =
            items(&slices["items"]).into_iter().flat_map(|slice| items(&slice["endpoints"]));
        let ready = endpoints.filter(|endpoint| endpoint["conditions"]["ready"] == true);
        let ips = ready.map(|endpoint| endpoint["addresses"][0].as_str().unwrap().parse().unwrap());
        let addresses: Vec<_> = ips.map(|ip| SocketAddr::new(ip, 8000)).collect();
        sleep(ms(1000)).await;
        files.set(&space.actor(name), &addresses);
    }
}

#[tokio::test]
async fn a_service_sleeps_and_wakes_behind_istios_routes_and_behind_envoy_gateways() {
    let home = Namespace::start().await;
    let apps = home.neighbour().await;
    let actor = |name| App::new(name).key("idle", "2s").probed_every(2);
    let plain = App::new("plain").unlabelled().probed_every(1).replicas(1);
    apps.add([actor("istio"), actor("gateway"), plain]).await;
    let _chart =
        Chart::install_with(&home, &apps, |values| values["gateway"]["enabled"] = false.into())
            .await;
    assert_eq!(
        home.field("deployments", "..metadata.name").await,
        "rouse-coordinator rouse-valkey"
    );
    apps.kubectl("rollout status deployment/plain").await;
    let coordinator = home.service_address("rouse-coordinator-any", 7400).await;

    let cycles = async |shape, name: &str| {
        let (actor, plain) = (apps.actor(name), apps.actor("plain"));
        let mut plan = MeshPlan::from_chart(shape, coordinator).await.route(&actor).route(&plain);
        // A coordinator that is starved while pods start would make requests fail open.
        (plan.workers, plan.keys["fail_open"]) = (2, false.into());
        let mesh = plan.start().await;
        mesh.list(&plain, &[apps.pod_address("plain").await]).await;
        let endpoints = async {
            match shape {
                Shape::Istio => follow_endpoints(&apps, name, &mesh.endpoints).await,
                // With `routingType: Service` the endpoint is the Service's address, and kube-proxy is late.
                Shape::EnvoyGateway => {
                    mesh.list(&actor, &[apps.service_address(name, 80).await]).await;
                    std::future::pending().await
                }
            }
        };
        let traffic = async {
            for _ in 0..2 {
                let first =
                    async { drop(Answer::from_actor(&mesh.get(&actor).send().await, &actor)) };
                for reply in under_load(|| mesh.get(&actor), first).await {
                    assert!(!Answer::from_actor(&reply, &actor).is_ending);
                }
                Answer::from_actor(&mesh.get(&plain).send().await, &plain);
                apps.until_field(&format!("deployment/{name}"), ".spec.replicas", "0").await;
            }
        };
        tokio::select! { () = endpoints => {}, () = traffic => {} }
    };
    tokio::join!(cycles(Shape::Istio, "istio"), cycles(Shape::EnvoyGateway, "gateway"));
}
