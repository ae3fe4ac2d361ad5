//! The filter in an Envoy config that Rouse did not write.

use std::{fs, process::Command, sync::Arc};

use rouse_proto::Reason;
use rouse_tests::{
    certs::Authority,
    client::{Call, assert_all_served, connect_http2},
    envoy::{
        Bootstrap, Envoy, actors_cluster, connection_manager, edit_filter, endpoint,
        first_listener, named, socket,
    },
    platform::{Platform, Reply},
    ports::Port,
    process::{in_repository, run},
    replica::Replica,
    stack::bootstrap_for,
    wait::{ms, until},
};
use serde_json::{Value, json};

use crate::{A, B};

const SHOP: &str = "demo/shop";

async fn start_backend() -> (Arc<Platform>, Replica) {
    let platform = Platform::start();
    let replica = Replica::start(&["--backend", &platform.url()]).await;
    (platform, replica)
}

async fn start_example(replica: &Replica, change: impl FnOnce(&mut Value)) -> Envoy {
    let envoy = example(replica).edit(change).start().await;
    envoy.until_healthy_coordinators(1).await;
    envoy
}

fn example(replica: &Replica) -> Bootstrap {
    Bootstrap::own(replica.listen.address)
}

fn virtual_host<'a>(config: &'a mut Value, name: &str) -> &'a mut Value {
    named(&mut connection_manager(first_listener(config))["route_config"]["virtual_hosts"], name)
}

#[tokio::test]
async fn the_example_is_what_its_script_writes() {
    let written = run(Command::new(in_repository("scripts/own-config"))).await;
    let is_current = written.stdout == include_str!("../../../envoy/own-config.yaml");
    assert!(is_current, "run `make generate`\n{}", written.stderr);
}

#[tokio::test]
async fn the_example_caches_a_route_and_replays_a_request_of_its_own_routes() {
    let (platform, replica) = start_backend().await;
    let envoy = start_example(&replica, |_| {}).await;
    platform.script(SHOP, |script| (script.route_ttl_ms, script.is_unguarded) = (60_000, true));
    envoy.get_host("shop.localhost").send().await.assert_served_by(SHOP);
    platform.suspend(SHOP).await;
    envoy
        .get_host("shop.localhost")
        .named("order")
        .post("once")
        .send()
        .await
        .assert_served_by(SHOP);
    assert_eq!(platform.acts.on("order"), [SHOP]);
    envoy.until_stat("wasmcustom.rouse.filter.replays", 1).await;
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
}

#[tokio::test]
async fn the_example_takes_a_herd_and_a_websocket_and_labels_its_counters() {
    let (platform, replica) = start_backend().await;
    let envoy = start_example(&replica, |_| {}).await;
    platform.on_resume(A, Reply::Stall);
    let http2 = connect_http2(envoy.address).await;
    let herd: Vec<_> = (0..2500).map(|_| envoy.get(A).hold(60_000).over(&http2).start()).collect();
    replica.until_metric("rouse_waiters", 2500).await;
    platform.on_resume(A, Reply::Normal);
    assert_all_served(herd, A).await;

    assert_eq!(envoy.get(B).path("/websocket").websocket().send().await.status, 101);
    envoy.get_host("shop.localhost").path("/healthz").send().await;
    envoy.until_sample(r#"{reason="actor_asleep"} 1"#).await;
}

#[tokio::test]
async fn with_no_replay_nothing_is_cached_whatever_the_backend_promises() {
    let (platform, replica) = start_backend().await;
    let envoy = start_example(&replica, |config| remove_replay(config, json!({}))).await;
    platform.script(A, |script| script.route_ttl_ms = 60_000);
    envoy.get(A).send().await.assert_served_by(A);
    platform.suspend(A).await;
    envoy.get(A).send().await.assert_served_by(A);
}

fn remove_replay(config: &mut Value, new_keys: Value) {
    edit_filter(first_listener(config), |filter| {
        let keys = filter.as_object_mut().unwrap();
        keys.retain(|key, _| key != "replay" && key != "pool_key");
        keys.extend(new_keys.as_object().unwrap().clone());
    });
    virtual_host(config, "actors")["routes"] =
        json!([{"match": {"prefix": "/"}, "route": {"cluster": "actors_http1"}}]);
}

#[tokio::test]
async fn routing_existing_only_holds_and_gets_past_a_health_check_that_lags() {
    let (platform, replica) = start_backend().await;
    platform.script("the/service", |script| script.listen_delay = ms(3_600_000));
    let service = platform.run("the/service");
    let envoy = start_example(&replica, |config| {
        remove_replay(config, json!({"routing": "existing"}));
        let endpoints = json!([{"lb_endpoints": [endpoint(service.address)]}]);
        *actors_cluster(config) = json!({
            "name": "actors_http1",
            "load_assignment": {"cluster_name": "actors_http1", "endpoints": endpoints},
            "health_checks": [{
                "tcp_health_check": {}, "timeout": "1s", "interval": "60s",
                "healthy_threshold": 1, "unhealthy_threshold": 1,
            }],
            "common_lb_config": {"healthy_panic_threshold": {"value": 1}},
        });
    })
    .await;
    service.listen();
    let reply = envoy.get(A).send().await;
    reply.assert_served_by("the/service");
    assert!(reply.held().is_some() && platform.resumes(A).len() == 1);
    assert_eq!(envoy.stat("cluster.actors_http1.membership_healthy").await, 0);
}

#[tokio::test]
async fn a_request_that_envoy_answers_by_itself_wakes_nothing() {
    let (platform, replica) = start_backend().await;
    let envoy = start_example(&replica, |config| {
        virtual_host(config, "actors")["routes"] = json!([
            {"match": {"path": "/direct"}, "direct_response": {"status": 418}},
            {"match": {"path": "/moved"}, "redirect": {"path_redirect": "/"}},
        ]);
    })
    .await;
    for (path, status) in [("/direct", 418), ("/moved", 301), ("/no-route", 404)] {
        assert_eq!(envoy.get(A).path(path).send().await.status, status);
    }
    assert_eq!(platform.lookups(A), 0);
}

#[tokio::test]
async fn a_route_goes_by_the_header_that_the_filter_wrote_and_not_by_the_clients() {
    let (_platform, replica) = start_backend().await;
    let envoy = start_example(&replica, |config| {
        remove_replay(config, json!({"routing": "existing", "actor_id_headers": ["x-actor"]}));
        let route = |actor: &str| {
            let header = json!({"name": "x-actor", "string_match": {"exact": actor}});
            let answer = json!({"status": 200, "body": {"inline_string": actor}});
            json!({"match": {"prefix": "/", "headers": [header]}, "direct_response": answer})
        };
        virtual_host(config, "actors")["routes"] = json!([route(A), route("demo/b")]);
    })
    .await;
    assert_eq!(envoy.get(A).header("x-actor", "demo/b").send().await.text(), A);
}

#[tokio::test]
async fn a_route_that_is_not_enabled_is_left_alone() {
    let (platform, replica) = start_backend().await;
    let service = platform.run("the/service").address;
    let envoy = start_example(&replica, |config| {
        let (route, keys) = (json!({"cluster": "actors_http1"}), json!({"enabled": false}));
        virtual_host(config, "actors")["routes"] = json!([
            {"match": {"prefix": "/"}, "route": route, "metadata": {"filter_metadata": {"rouse": keys}}},
        ]);
        let endpoints = json!([{"lb_endpoints": [endpoint(service)]}]);
        let assignment = json!({"cluster_name": "actors_http1", "endpoints": endpoints});
        *actors_cluster(config) = json!({"name": "actors_http1", "load_assignment": assignment});
    })
    .await;
    envoy.get(A).send().await.assert_served_by("the/service");
    assert_eq!(platform.lookups(A), 0);
}

#[tokio::test]
async fn routes_inherit_from_their_virtual_host_and_cap_the_hold() {
    let (platform, replica) = start_backend().await;
    let bootstrap = example(&replica).edit(|config| {
        edit_filter(first_listener(config), |filter| filter["virtual_host_metadata"] = json!(true));
        let keys = json!({"actor": "not/this", "max_hold": "400ms"});
        virtual_host(config, "shop")["metadata"] = json!({"filter_metadata": {"rouse": keys}});
    });
    if rouse_tests::envoy::is_native() {
        let mut envoy = bootstrap.launch();
        assert!(!envoy.exit().await.success());
        envoy.logs(&["virtual_host_metadata", "use the Wasm filter"]).await;
        return;
    }
    let envoy = bootstrap.start().await;
    platform.on_resume(SHOP, Reply::LOCKED);
    let reply = envoy.get_host("shop.localhost").hold(60_000).send().await;
    reply.assert_refused(Reason::ActorLocked).assert_ended_at(400);
}

#[tokio::test]
async fn keep_sni_leaves_the_clusters_own_server_name() {
    let authority = Authority::default();
    let platform = Platform::with_tls(None, Some(authority.issue().server_tls(&[])));
    let replica = Replica::start(&["--backend", &platform.url()]).await;
    for (keeps, expected) in [(false, "a.demo"), (true, "own.test")] {
        let envoy = start_example(&replica, |config| {
            remove_replay(config, json!({"keep_sni": keeps}));
            let context =
                "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext";
            let common = json!({"tls_params": {"tls_maximum_protocol_version": "TLSv1_3"}});
            actors_cluster(config)["transport_socket"] =
                json!({"name": "tls", "typed_config": {"@type": context, "sni": "own.test", "common_tls_context": common}});
        })
        .await;
        assert_eq!(envoy.get(A).send().await.assert_served_by(A).server_name.unwrap(), expected);
    }
}

#[tokio::test]
async fn the_printed_parts_give_a_bare_config_the_cache_replay_and_tcp() {
    let (platform, replica) = start_backend().await;
    let tcp = Port::free();
    let flags = ["--parts", &format!("--tcp={tcp}={B}")];
    let parts = bootstrap_for(std::slice::from_ref(&replica), &flags).await;
    let (listen, admin) = (socket(parts.listen.address), socket(parts.admin.address));
    let merged = parts.edit(|config| {
        let api = "type.googleapis.com/envoy.extensions.filters";
        let mut manager = config.as_object_mut().unwrap().remove("connection_manager").unwrap();
        manager["@type"] = json!(format!("{api}.network.http_connection_manager.v3.HttpConnectionManager"));
        manager["stat_prefix"] = json!("mine");
        let router = json!({"name": "router", "typed_config": {"@type": format!("{api}.http.router.v3.Router")}});
        manager["http_filters"].as_array_mut().unwrap().push(router);
        let chain = json!({"filters": [{"name": "http", "typed_config": manager}]});
        let listeners = config["static_resources"]["listeners"].as_array_mut().unwrap();
        listeners.push(json!({"name": "mine", "address": listen, "filter_chains": [chain]}));
        config["admin"] = json!({"address": admin});
    });
    let envoy = merged.start().await;
    platform.script(A, |script| script.route_ttl_ms = 60_000);
    envoy.get(A).send().await.assert_served_by(A);
    platform.suspend(A).await;
    envoy.get(A).post("once").send().await.assert_served_by(A);
    envoy.until_sample(r#"{outcome="cached"} 1"#).await;
    Call::get(tcp.address, "/").send().await.assert_served_by(B);
}

#[tokio::test]
async fn bad_route_metadata_refuses_that_route_and_is_logged() {
    let (_platform, replica) = start_backend().await;
    let bootstrap = example(&replica).edit(|config| {
        virtual_host(config, "shop")["routes"][2]["metadata"]["filter_metadata"]["rouse"]["hold"] =
            json!(5);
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
            .edit(|config| edit_filter(first_listener(config), |filter| filter[key] = value));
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
