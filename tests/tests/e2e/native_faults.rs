//! The native filter must not harm Envoy, when it panics or when ECDS replaces its config.

use std::fs;

use rouse_tests::{
    client::assert_all_served,
    envoy::{Bootstrap, connection_manager, first_listener},
    platform::{Platform, Reply},
    process::in_repository,
    relay::Relay,
    replica::Replica,
    stack::Plan,
    wait::{ms, until},
};
use serde_json::{Value, json};

use crate::{A, B, sleep::open_stream};

#[tokio::test]
async fn a_panic_fails_its_own_request_and_no_other() {
    let module = in_repository("target/debug/librouse_filter.so");
    assert!(module.exists(), "`make panicking-filter` builds {}", module.display());
    let envoy = &["--filter=native", &format!("--module={}", module.display())];
    let mut stack = Plan { envoy, ..Plan::default() }.start().await;
    stack.platform.on_resume(B, Reply::Stall);
    let held = stack.hold_on_every_replica(B).await;
    for hook in ["request", "response", "request"] {
        assert_eq!(stack.get(A).header("x-panic-in", hook).send().await.status, 500, "{hook}");
        stack.get(A).send().await.assert_served_by(A);
    }
    let grpc = stack.envoy.grpc(A).await.with("x-panic-in", "request").echo("").await;
    assert_eq!(grpc.unwrap_err().code(), tonic::Code::Internal);
    // The held requests now need the worker's timers, to send their calls again.
    stack.replicas.iter_mut().for_each(|replica| replica.process.kill());
    stack.envoy.until_healthy_coordinators(0).await;
    stack.platform.on_resume(B, Reply::Normal);
    stack.replicas[0].restart().await;
    assert_all_served(held, B).await;
    stack.envoy.until_stat("http.clients.downstream_rq_active", 0).await;
}

#[tokio::test]
async fn a_config_that_ecds_has_replaced_ends_on_a_worker_while_its_calls_are_under_way() {
    let platform = Platform::start();
    platform.script_all(|script| script.route_ttl_ms = 60_000);
    let replica = Replica::start(&["--backend", &platform.url(), "--idle=1h"]).await;
    let relay = Relay::start(replica.listen.address).await;
    let bootstrap = Bootstrap::generate(&[relay.port.address], &["--filter=native"]).await;
    let (path, draft, mut filter) =
        (bootstrap.path("filter.json"), bootstrap.path("draft"), Value::Null);
    let bootstrap = bootstrap.edit(|config| {
        let slot = &mut connection_manager(first_listener(config))["http_filters"][0];
        filter = slot["typed_config"].take();
        let source = json!({"path_config_source": {"path": path}});
        *slot = json!({"name": "rouse", "config_discovery": {"config_source": source, "type_urls": [filter["@type"]]}});
    });
    let mut publish = |round: u64| {
        filter["filter_name"] = format!("round-{round}").into();
        let kind = "type.googleapis.com/envoy.config.core.v3.TypedExtensionConfig";
        let resource = json!({"@type": kind, "name": "rouse", "typed_config": filter});
        fs::write(
            &draft,
            json!({"version_info": round.to_string(), "resources": [resource]}).to_string(),
        )
        .unwrap();
        fs::rename(&draft, &path).unwrap();
    };
    publish(0);
    let mut envoy = bootstrap.start().await;
    envoy.until_healthy_coordinators(1).await;
    envoy.get(A).send().await.assert_served_by(A);
    // Reports go twice a second, so one is nearly always under way.
    relay.set_delay(ms(450));
    for round in 1..=6 {
        let stream = open_stream(&envoy, &platform, A).await;
        until("a report is under way", async || {
            envoy.stat("cluster.rouse.upstream_rq_active").await > 0
        })
        .await;
        publish(round);
        envoy
            .until_stat("extension_config_discovery.http_filter.rouse.config_reload", round + 1)
            .await;
        assert!(!stream.is_finished());
        drop(stream);
        envoy.until_stat("http.clients.downstream_rq_active", 0).await;
        envoy.get(A).send().await.assert_served_by(A);
    }
    // A call that a worker had cancelled would count as reset.
    assert_eq!(envoy.stat("cluster.rouse.upstream_rq_tx_reset").await, 0);
    assert!(envoy.process.is_running());
}
