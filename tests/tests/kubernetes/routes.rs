//! How requests are spread over a workload's pods, and in which protocol.

use std::collections::BTreeSet;

use rouse_tests::{
    client::{Call, connect_http2, host_of},
    kubernetes::{Answer, App, Namespace},
    wait::until,
};
use serde_json::json;
use tokio::net::TcpStream;

/// Returns the pods that answer forty requests, by the header `x-pod` or by the test's own program.
async fn pods_for(call: impl Fn() -> Call) -> BTreeSet<String> {
    let mut pods = BTreeSet::new();
    for _ in 0..40 {
        let reply = call().send().await;
        reply.assert_served();
        pods.insert(reply.text().split(' ').nth(1).unwrap_or(reply.header("x-pod")).to_owned());
    }
    pods
}

#[tokio::test]
async fn one_connections_requests_reach_every_ready_pod_and_no_other() {
    let space = Namespace::start().await;
    let probe = json!({"httpGet": {"port": "web", "path": "/ready"}, "periodSeconds": 1, "failureThreshold": 1});
    let local = App::new("web").spec("internalTrafficPolicy", "Local".into());
    space.add([local.container("readinessProbe", probe).replicas(1)]).await;
    let (rouse, actor) = (space.run(&[]).await, space.actor("web"));
    let first = rouse.ask(&actor).await.pod;
    let (address, connection) =
        (space.pod_address("web").await, connect_http2(rouse.run.listen.address).await);
    let call = || rouse.run.get(&actor).over(&connection);
    space.kubectl("scale deployment/web --replicas 3").await;
    until("all three answer", async || pods_for(call).await.len() == 3).await;
    let upload = || call().header("expect", "100-continue");
    assert_eq!(pods_for(upload).await.len(), 3, "requests that get one try are spread too");

    Call::get(address, "/turn-unready").send().await.assert_served();
    until("the unready pod gets no request", async || {
        let pods = pods_for(call).await;
        pods.len() == 2 && !pods.contains(&first)
    })
    .await;
}

#[tokio::test]
async fn a_port_is_spoken_to_in_the_protocol_that_it_states_and_a_sticky_client_keeps_its_pod() {
    let space = Namespace::start().await;
    let h2c = json!([{"port": 80, "targetPort": 8000, "appProtocol": "kubernetes.io/h2c"}]);
    let sticky = App::envoy("sticky").spec("sessionAffinity", "ClientIP".into());
    space.add([App::envoy("h2c").ports(h2c).replicas(2), sticky.replicas(2)]).await;
    space.grant(&[&space]).await;
    // A worker that had cached a route to the first pod alone would send a client elsewhere than
    // the workers that know of both.
    space.kubectl("rollout status deployment/sticky").await;
    for ip in space.field("pods -l app=sticky", ".items[*].status.podIP").await.split(' ') {
        until("the pod listens", async || TcpStream::connect((ip, 8000)).await.is_ok()).await;
    }
    for host in ["wasm", "native"] {
        let file = format!("gateway: {{ trusted_hops: 1, filter: {host} }}");
        let rouse = space.run_for(&[&space], &file, &[]).await;
        let get = |name| rouse.run.get(&space.actor(name));
        let connection = connect_http2(rouse.run.listen.address).await;
        let grpc =
            || get("h2c").post("").header("content-type", "application/grpc").over(&connection);
        until("both pods get gRPC calls", async || pods_for(grpc).await.len() == 2).await;
        assert_eq!(get("h2c").send().await.header("x-protocol"), "HTTP/2");
        let forged = get("sticky").header("x-rouse-http2", "true").send().await;
        assert_eq!(forged.header("x-protocol"), "HTTP/1.1");

        let from =
            |client: u8| get("sticky").header("x-forwarded-for", format!("203.0.113.{client}"));
        until("the clients are spread over both pods", async || {
            let mut pods = BTreeSet::new();
            for client in 0..24 {
                pods.insert(from(client).send().await.header("x-pod").to_owned());
            }
            pods.len() == 2
        })
        .await;
        for client in 0..4 {
            assert_eq!(pods_for(|| from(client)).await.len(), 1, "{host}");
        }
    }
}

#[tokio::test]
async fn ipv6_and_dual_stack_services_are_served_and_intercepted() {
    let space = Namespace::start().await;
    let only_ipv6 =
        |name| App::new(name).spec("ipFamilies", json!(["IPv6"])).variable("ONLY_IPV6", "1");
    let both = App::new("both").spec("ipFamilyPolicy", "RequireDualStack".into()).intercepted();
    space.add([only_ipv6("public"), only_ipv6("six").intercepted(), both]).await;
    let (rouse, caller) = (space.run_intercepting(&[&space], 8).await, space.caller().await);
    let public = Call::new(rouse.run.listen.address, &host_of(&space.actor("public"), "localhost"));
    Answer::from_actor(&public.send().await, &space.actor("public"));
    space.until_routed("six").await;
    space.until_routed("both").await;
    let second = space.field("service/both", ".spec.clusterIPs[1]").await;
    for (host, name) in
        [("six", "six"), ("six:9000", "six"), ("both", "both"), (&format!("[{second}]"), "both")]
    {
        Answer::from_actor(&caller.get(host).send().await, &space.actor(name));
    }
}
