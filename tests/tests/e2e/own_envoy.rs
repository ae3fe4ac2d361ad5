//! The filter in an Envoy config that Rouse did not write.

use std::{fs, sync::Arc};

use rouse_proto::Reason;
use rouse_tests::{
    client::assert_all_served,
    envoy::{Bootstrap, connection_manager, edit_filter},
    platform::{Platform, Reply},
    process::filter_module,
    replica::Replica,
    stack::bootstrap_for,
    wait::until,
};
use serde_json::{Value, json};

use crate::A;

const SHOP: &str = "demo/shop";

async fn start_backend() -> (Arc<Platform>, Replica) {
    let platform = Platform::start();
    let replica = Replica::start(&["--backend", &platform.url()]).await;
    (platform, replica)
}

/// With only its ports and the module's path changed.
fn example(replica: &Replica) -> Bootstrap {
    let bootstrap = Bootstrap::empty();
    let yaml = include_str!("../../../envoy/own-config.yaml")
        .replace("value: 8080", &format!("value: {}", bootstrap.listen.number()))
        .replace("value: 9901", &format!("value: {}", bootstrap.admin.number()))
        .replace("value: 7400", &format!("value: {}", replica.listen.number()))
        .replace("dist/rouse_filter.wasm", filter_module().to_str().unwrap());
    Bootstrap { yaml, ..bootstrap }
}

fn listener(config: &mut Value) -> &mut Value {
    &mut config["static_resources"]["listeners"][0]
}

#[tokio::test]
async fn the_example_holds_actors_obeys_route_metadata_and_passes_the_rest() {
    let (platform, replica) = start_backend().await;
    let envoy = example(&replica).start().await;
    envoy.get(A).send().await.assert_served_by(A);
    let other = envoy.get_host("example.test").header("x-rouse-hold-ms", "nonsense");
    assert_eq!(other.send().await.text(), "not an actor\n");

    let shop = |path| envoy.get_host("shop.localhost:8080").path(path).send();
    assert_eq!(shop("/static").await.text(), "no actor needed\n");
    shop("/healthz").await.assert_refused(Reason::ActorAsleep);
    assert!(platform.resumes(SHOP).is_empty());
    platform.on_resume(SHOP, Reply::LOCKED);
    shop("/").await.assert_refused(Reason::ActorLocked).assert_ended_at(1000);
    platform.on_resume(SHOP, Reply::Normal);
    shop("/").await.assert_served_by(SHOP);

    // With no replay nothing is cached, whatever the backend promises.
    platform.script(A, |script| script.route_ttl_ms = 60_000);
    envoy.get(A).send().await.assert_served_by(A);
    platform.suspend(A).await;
    envoy.get(A).send().await.assert_served_by(A);
}

#[tokio::test]
async fn routing_existing_only_holds() {
    let (platform, replica) = start_backend().await;
    let service = platform.run("the/service").address;
    let bootstrap = example(&replica).edit(|config| {
        edit_filter(listener(config), |filter| filter["routing"] = json!("existing"));
        let address =
            json!({"socket_address": {"address": "127.0.0.1", "port_value": service.port()}});
        let endpoints = json!([{"lb_endpoints": [{"endpoint": {"address": address}}]}]);
        config["static_resources"]["clusters"][0] = json!({
            "name": "actors", "load_assignment": {"cluster_name": "actors", "endpoints": endpoints},
        });
    });
    let reply = bootstrap.start().await.get(A).send().await;
    reply.assert_served_by("the/service");
    assert!(reply.held().is_some() && platform.resumes(A).len() == 1);
}

#[tokio::test]
async fn bad_route_metadata_refuses_that_route_and_is_logged() {
    let (_platform, replica) = start_backend().await;
    let bootstrap = example(&replica).edit(|config| {
        let routes = &mut connection_manager(listener(config))["route_config"]["virtual_hosts"][0];
        routes["routes"][2]["metadata"]["filter_metadata"]["rouse"]["hold"] = json!(5);
    });
    let envoy = bootstrap.start().await;
    envoy.get_host("shop.localhost").send().await.assert_refused(Reason::InvalidDeadline);
    envoy.process.logs(&["route metadata", "hold: write a duration"]).await;
    envoy.get(A).send().await.assert_served_by(A);
}

#[tokio::test]
async fn envoy_rejects_a_bad_filter_config_and_names_the_key() {
    let (_platform, replica) = start_backend().await;
    for (key, value) in [("holds", json!("1s")), ("hold", json!(15)), ("routing", json!("dns"))] {
        let bootstrap = example(&replica)
            .edit(|config| edit_filter(listener(config), |filter| filter[key] = value));
        let mut envoy = bootstrap.launch();
        assert!(!envoy.exit().await.success());
        envoy.logs(&["bad rouse filter configuration", key]).await;
    }
}

#[tokio::test]
async fn requests_held_across_a_reload_complete() {
    let (platform, mut replica) = start_backend().await;
    let mut listeners = Value::Null;
    let bootstrap = bootstrap_for(std::slice::from_ref(&replica), &[]).await;
    let (path, draft) = (bootstrap.path("listeners.json"), bootstrap.path("draft"));
    let bootstrap = bootstrap.edit(|config| {
        listeners =
            config["static_resources"].as_object_mut().unwrap().remove("listeners").unwrap();
        config["dynamic_resources"] = json!({"lds_config": {"path_config_source": {"path": path}}});
    });
    let publish = |listeners: &mut Value| {
        for listener in listeners.as_array_mut().unwrap() {
            listener["@type"] = json!("type.googleapis.com/envoy.config.listener.v3.Listener");
        }
        fs::write(&draft, json!({"resources": listeners}).to_string()).unwrap();
        fs::rename(&draft, &path).unwrap();
    };
    publish(&mut listeners);
    let envoy = bootstrap.start().await;
    platform.on_resume(A, Reply::Stall);
    let mut calls: Vec<_> = (0..5).map(|_| envoy.get(A).start()).collect();
    replica.until_metric("rouse_waiters", 5).await;

    edit_filter(&mut listeners[0], |filter| filter["hosts"] = json!({"new.test": A}));
    publish(&mut listeners);
    let is_new = async || envoy.get_host("new.test").hold(0).send().await.status == 504;
    until("the new config serves", is_new).await;
    calls.push(envoy.get_host("new.test").start());
    replica.until_metric("rouse_waiters", 6).await;
    // The old configuration's tick has to send its calls again.
    replica.process.kill();
    envoy.until_healthy_coordinators(0).await;
    platform.on_resume(A, Reply::Normal);
    replica.restart().await;
    assert_all_served(calls, A).await;
}
