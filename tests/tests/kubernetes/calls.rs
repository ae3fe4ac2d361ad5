//! Calls from pods to intercepted Services.

use std::sync::atomic::Ordering::SeqCst;

use rouse_proto::{
    Reason,
    v1::{PeekRequest, PeekResponse},
};
use rouse_tests::{
    client::Call,
    docker::setting,
    grpc::GrpcClient,
    kubernetes::{Answer, App, Namespace},
    wait::{PATIENCE, ms, until},
};
use serde_json::json;
use tokio::{io::AsyncReadExt, net::TcpStream};

use crate::under_load;

#[tokio::test]
async fn a_call_wakes_a_chain_of_services_and_keeps_it_awake() {
    let space = Namespace::start().await;
    let tier = |name| App::new(name).key("idle", "2s").intercepted();
    // Port 9000 states no protocol, so the second call is carried as TCP.
    space.add([tier("api").variable("CALLS", "db:9000"), tier("db")]).await;
    let (rouse, caller) = (space.run_intercepting(&[&space], 4).await, space.caller().await);
    let (_, db) = (space.until_routed("api").await, space.until_routed("db").await);
    space.kubectl("annotate service/db rouse/callers=*").await;
    let first = Answer::from_actor(&caller.get("api").send().await, &space.actor("db"));
    for reply in under_load(|| caller.get("api"), tokio::time::sleep(ms(7000))).await {
        let answer = Answer::from_actor(&reply, &space.actor("db"));
        assert_eq!((&answer.pod, answer.port), (&first.pod, 9000));
    }
    assert_eq!(rouse.tap.scale_downs.load(SeqCst), 0);

    let mut open = TcpStream::connect(db).await.unwrap();
    space.until_field("deployment/api", ".spec.replicas", "0").await;
    tokio::time::sleep(ms(2000)).await;
    assert_eq!(space.replicas("deployment/db").await, "1");
    space.kubectl("annotate service/db rouse/quiet_connections=sleep").await;
    space.until_field("deployment/db", ".spec.replicas", "0").await;
    // The scale-down closes the connection, and that wakes nothing.
    let end = tokio::time::timeout(PATIENCE, open.read(&mut [0])).await.unwrap();
    assert!(!matches!(end, Ok(1)));
    assert_eq!(space.replicas("deployment/db").await, "0");
}

#[tokio::test]
async fn grpc_is_carried_and_a_callers_headers_arrive_as_they_were_sent() {
    let space = Namespace::start().await;
    let serve = json!(["rouse", "serve", "--backend=http://127.0.0.1:1", "--listen=0.0.0.0:8000"]);
    let grpc = App::new("grpc")
        .container("image", setting("ROUSE_IMAGE").into())
        .container("command", serve);
    let grpc = grpc.ports(json!([{"name": "grpc", "port": 50051, "targetPort": 8000}]));
    space.add([grpc, App::envoy("echo")].map(|app| app.intercepted().key("callers", "*"))).await;
    let _rouse = space.run_intercepting(&[&space], 4).await;
    let client = GrpcClient::connect(space.until_routed("grpc").await, "grpc").await;
    let peek =
        client.unary::<_, PeekResponse>("/rouse.v1.Coordinator/Peek", PeekRequest::default());
    assert_eq!(peek.await.unwrap().into_inner().reason, Reason::InvalidActor.name());

    let call = Call::new(space.until_routed("echo").await, "shop.example.com");
    let call = call.header("x-forwarded-for", "203.0.113.9").header("x-forwarded-proto", "https");
    assert_eq!(call.send().await.header("x-forwarded"), "203.0.113.9 https shop.example.com");
}

#[tokio::test]
async fn only_the_listed_namespaces_may_call_whatever_a_request_says() {
    let space = Namespace::start().await;
    let (other, unwatched) = (space.neighbour().await, space.neighbour().await);
    space.add([App::new("private").intercepted()]).await;
    other.add([App::new("own").intercepted()]).await;
    let watched = [&space, &other];
    let (rouse, friend, stranger, outsider) = tokio::join!(
        space.run_intercepting(&watched, 8),
        space.caller(),
        other.caller(),
        unwatched.caller()
    );
    let (actor, host) = (space.actor("private"), format!("private.{}", space.name));
    let node = space.until_routed("private").await;
    other.until_routed("own").await;
    let ports =
        space.field("endpointslice/private-rouse-ipv4", r#".ports[?(@.name=="http")].port"#).await;
    let (friend_ip, tcp) = (space.pod_address("caller").await.ip(), format!("{host}:9000"));
    let forging = |call: Call| {
        call.header("pass-x-rouse-target", format!("{ports} {friend_ip}"))
            .header("pass-x-forwarded-for", friend_ip.to_string())
            .header("pass-x-actor", &actor)
            .header("pass-host", format!("{host}.localhost"))
    };
    let all_are_refused = async || {
        let from_node = Call::get(node, "/").try_send();
        let (stranger_http, stranger_tcp, outsider, from_node) = tokio::join!(
            forging(stranger.get(&host)).send(),
            forging(stranger.get(&tcp)).send(),
            outsider.get(&host).send(),
            from_node
        );
        for reply in [stranger_http, outsider] {
            assert_eq!(reply.header("x-rouse-reason"), Reason::ActorDenied.name());
        }
        assert_eq!((stranger_tcp.status, from_node.is_err()), (599, true));
        Answer::from_actor(&forging(stranger.get("own")).send().await, &other.actor("own"));
        rouse.run.get(&actor).send().await.assert_refused(Reason::InvalidActor);
        rouse
            .run
            .at("any")
            .header("x-actor", &actor)
            .send()
            .await
            .assert_refused(Reason::InvalidActor);
    };
    all_are_refused().await;
    assert_eq!(space.replicas("deployment/private").await, "0");
    // The route is cached while a friend calls.
    for reply in under_load(|| friend.get("private"), all_are_refused()).await {
        Answer::from_actor(&reply, &actor);
    }

    space
        .kubectl(&format!(
            "annotate service/private rouse/callers={} rouse/hosts=private.test",
            other.name
        ))
        .await;
    until("the list has changed", async || friend.get("private").send().await.status == 403).await;
    Answer::from_actor(&stranger.get(&tcp).send().await, &actor);
    until("it has a host", async || rouse.run.at("private.test").send().await.status == 200).await;
    space
        .kubectl(&format!("annotate --overwrite service/private rouse/callers={}", unwatched.name))
        .await;
    space.until_event("private", "KeptAwake", "Rouse does not watch").await;
    Answer::from_actor(&stranger.get(&host).send().await, &actor);
}

#[tokio::test]
async fn a_service_that_cannot_be_intercepted_says_what_to_do_and_affects_no_other() {
    let space = Namespace::start().await;
    let one_port =
        |name, port| App::new(name).ports(json!([{"name": port, "port": 80, "targetPort": 8000}]));
    let mut with_udp = one_port("udp", "http");
    with_udp.service["spec"]["ports"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "dns", "port": 53, "protocol": "UDP"}));
    space.add([one_port("sound", "tcp"), with_udp].map(App::intercepted)).await;
    let (rouse, caller) = (space.run_intercepting(&[&space], 2).await, space.caller().await);
    space.until_routed("sound").await;
    space.until_routed("udp").await;
    let alias =
        App::new("alias").spec("type", "ExternalName".into()).spec("externalName", "a.test".into());
    let mut labelled_pods = App::new("labelled-pods");
    labelled_pods.workload["spec"]["template"]["metadata"]["labels"]["rouse/intercept"] =
        "true".into();
    let apps = [
        App::new("headless").headless(),
        alias.ports(json!([])),
        App::new("local").spec("internalTrafficPolicy", "Local".into()),
        one_port("late", "http"),
        App::new("unlabelled").unlabelled(),
        labelled_pods,
    ];
    space.add(apps.map(App::intercepted)).await;
    for (name, reason, words) in [
        ("headless", "CannotServe", "give it a cluster IP"),
        ("alias", "CannotServe", "an ExternalName has no address"),
        ("local", "CannotServe", "set it to Cluster"),
        ("labelled-pods", "CannotServe", "the pods have it as a label"),
        ("udp", "CannotIntercept", "port 53/UDP"),
        ("late", "CannotIntercept", "widen --intercept-ports"),
        ("unlabelled", "CannotIntercept", "rouse/enabled=true"),
    ] {
        space.until_event(name, reason, words).await;
        rouse.until_listed(&space.actor(name), words).await;
    }
    for name in ["sound", "udp"] {
        Answer::from_actor(&caller.get(name).send().await, &space.actor(name));
    }
}

#[tokio::test]
async fn calls_go_on_while_the_api_server_is_away_and_after_the_table_is_deleted() {
    let space = Namespace::start().await;
    let app = |name| App::new(name).intercepted().probed_every(1).replicas(1);
    space.add([app("second")]).await;
    let (rouse, caller) = (space.run_intercepting(&[&space], 8).await, space.caller().await);
    space.until_routed("second").await;
    space.add([app("first")]).await;
    space.until_routed("first").await;
    for name in ["first", "second"] {
        Answer::from_actor(&caller.get(name).send().await, &space.actor(name));
    }
    let table = async || {
        space.field("configmap/rouse-intercept-ports --ignore-not-found", ".data.v1").await
    };
    let before = table().await;
    let faults = async {
        space.kubectl("delete configmap/rouse-intercept-ports").await;
        until("the table is as it was", async || table().await == before).await;
        rouse.tap.is_cut.send_replace(true);
        tokio::time::sleep(ms(6000)).await;
        // This one has had no call since the cut.
        Answer::from_actor(
            &caller.get("first").header("pass-x-rouse-hold-ms", "3000").send().await,
            &space.actor("first"),
        );
        rouse.tap.is_cut.send_replace(false);
    };
    for reply in
        under_load(|| caller.get("second").header("pass-x-rouse-hold-ms", "3000"), faults).await
    {
        Answer::from_actor(&reply, &space.actor("second"));
    }
    space.kubectl("delete endpointslice/first-rouse-ipv4").await;
    space
        .until_field("endpointslice/first-rouse-ipv4 --ignore-not-found", ".addressType", "IPv4")
        .await;
}
