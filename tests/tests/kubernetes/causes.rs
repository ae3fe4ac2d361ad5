//! What is said of a workload that cannot start.

use std::sync::Arc;

use futures_util::future::join_all;
use parking_lot::Mutex;
use rouse_proto::Reason;
use rouse_tests::{
    docker::setting,
    kubernetes::{App, Namespace, Rouse},
    ports::Port,
    process::{rouse, run},
    wait::until,
};
use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, copy_bidirectional},
    net::{TcpListener, TcpStream},
};
use tokio_util::task::AbortOnDropHandle;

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
        ("crash", Reason::ResumeInProgress, "container `app`"),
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
    // Each failure doubles a controller's backoff, and these make that minutes long.
    for round in 0..16 {
        space
            .kubectl(&format!("annotate --overwrite --all replicasets,statefulsets round={round}"))
            .await;
    }
    space.kubectl("delete quota/full").await;
    join_all(actors.iter().map(|actor| rouse.ask(actor))).await;
    assert_eq!(space.replicas("deployment/web").await, "1");
}

#[tokio::test]
async fn a_request_is_held_through_a_fault_that_passes() {
    let space = Namespace::start().await;
    let crashes_twice = "if [ -e /tmp/state/second ]; then exec python3 -c \"$0\"; fi
        [ -e /tmp/state/first ] && : >/tmp/state/second; : >/tmp/state/first; exit 1";
    let mut crashing =
        App::new("crashing").pod("volumes", json!([{"name": "state", "emptyDir": {}}]));
    let program =
        crashing.workload["spec"]["template"]["spec"]["containers"][0]["command"][2].take();
    let crashing = crashing
        .container("command", json!(["sh", "-c", crashes_twice, program]))
        .container("volumeMounts", json!([{"name": "state", "mountPath": "/tmp/state"}]));
    let early = App::new("early").container("envFrom", json!([{"secretRef": {"name": "late"}}]));
    space.add([crashing, early]).await;
    let (rouse, early) = (space.run(&[]).await, space.actor("early"));
    tokio::join!(async { rouse.ask(&space.actor("crashing")).await }, rouse.ask(&early), async {
        rouse.until_why(&early, "secret \"late\" not found").await;
        space.kubectl("create secret generic late").await
    });
}

#[tokio::test]
async fn the_api_server_is_called_through_https_proxy_unless_no_proxy_covers_it() {
    let (_space, port) = (Namespace::start().await, Port::free());
    let proxy = TcpListener::bind(port.address).await.unwrap();
    let asked = Arc::new(Mutex::new(Vec::new()));
    let log = asked.clone();
    let _proxy = AbortOnDropHandle::new(tokio::spawn(async move {
        while let Ok((client, _)) = proxy.accept().await {
            let (mut client, mut head) = (BufReader::new(client), String::new());
            while !head.ends_with("\r\n\r\n") && client.read_line(&mut head).await.unwrap() > 0 {}
            let server = head.split(' ').nth(1).unwrap().to_owned();
            let mut upstream = TcpStream::connect(&server).await.unwrap();
            log.lock().push(server);
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
            tokio::spawn(async move { copy_bidirectional(&mut client, &mut upstream).await });
        }
    }));
    for (no_proxy, is_used) in [("example.com,0.0.0.0/0", false), ("example.com", true)] {
        let mut doctor = rouse("doctor");
        doctor.arg("--backend=kubernetes://default").env("KUBECONFIG", setting("TEST_KUBECONFIG"));
        doctor.env("HTTPS_PROXY", port.to_string()).env("NO_PROXY", no_proxy);
        let found = run(doctor).await;
        assert!(found.succeeded, "{}{}", found.stdout, found.stderr);
        assert_eq!(!asked.lock().is_empty(), is_used, "{no_proxy}");
    }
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
