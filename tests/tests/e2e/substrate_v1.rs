//! What only Substrate 1.0 has.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use rouse_proto::Reason;
use rouse_tests::{
    ateapi::{Api, REPLICAS, State},
    certs::Authority,
    client::{Call, assert_all_served, connect, connect_http2_over_tls},
    envoy::Envoy,
    grpc::GrpcClient,
    ports::Port,
    stack::envoy_for,
    wait::{ms, until},
};
use rustls::ClientConfig;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use crate::{A, B, C, substrate::Cluster};

const CLIENT: &str = "spiffe://cluster.local/ns/ate-system/sa/atenet-client";

async fn sleeping_cluster(flags: &[&str]) -> Cluster {
    let cluster = Cluster::start_with(Api::V1, Api::V1, 3, &[&["--idle=2s"], flags].concat()).await;
    cluster.ateapi.store().editor_in.push("demo".into());
    cluster
}

async fn until_state(cluster: &Cluster, actor: &str, state: State) {
    let is_reached = async || cluster.ateapi.actor(actor, |actor| actor.state == state);
    until(&format!("{actor} is {state:?}"), is_reached).await;
}

/// As the overlay sets it up.
struct Router {
    envoy: Envoy,
    tunnels: Port,
    metrics: Port,
    client: Arc<ClientConfig>,
}

impl Router {
    async fn start(cluster: &Cluster) -> Self {
        Self::start_with(cluster, &[]).await
    }

    async fn start_with(cluster: &Cluster, more: &[&str]) -> Self {
        let (authority, tunnels, metrics) = (&cluster.authority, Port::free(), Port::free());
        let ca = cluster.secrets.put("ca", &authority.pem());
        let own = cluster.secrets.put("own", &authority.issue().bundle());
        let flags = format!(
            "--preset=substrate --substrate-api=v1 --upstream-ca={ca} --upstream-cert={own} --tls-cert={own} \
             --tls-client-ca={ca} --tls-client-uri=spiffe://cluster.local/other --tls-client-uri={CLIENT} \
             --connect-listen={tunnels} --metrics-listen={metrics} --substrate-connect-port={}",
            cluster.ateapi.connect_port.number()
        );
        let flags: Vec<_> = flags.split(' ').chain(more.iter().copied()).collect();
        let envoy = envoy_for(&cluster.replicas, &flags).await;
        Self {
            envoy,
            tunnels,
            metrics,
            client: authority.issue_for(CLIENT).client_config(authority),
        }
    }

    /// As `kubectl ate proxy` opens one. Returns the head of the response too.
    async fn tunnel(
        &self,
        client: &Arc<ClientConfig>,
        headers: &str,
    ) -> anyhow::Result<(String, impl AsyncBufRead + AsyncWrite + Unpin + use<>)> {
        let mut tunnel = BufReader::new(connect(self.tunnels.address, Some(client.clone())).await?);
        tunnel
            .write_all(
                format!("CONNECT a:5432 HTTP/1.1\r\nhost: a:5432\r\n{headers}\r\n\r\n").as_bytes(),
            )
            .await?;
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            anyhow::ensure!(tunnel.read_line(&mut head).await? > 0, "it closed");
        }
        Ok((head, tunnel))
    }
}

async fn next_line(tunnel: &mut (impl AsyncBufRead + Unpin)) -> String {
    tunnel.lines().next_line().await.unwrap().unwrap()
}

#[tokio::test]
async fn a_herd_causes_one_resume_and_grpc_reaches_a_sleeping_actor() {
    let cluster = Cluster::start(Api::V1, 2).await;
    cluster.ateapi.store().restore_time = ms(500);
    assert_all_served((0..200).map(|_| cluster.get(A).start()).collect::<Vec<_>>(), A).await;
    assert_eq!(cluster.ateapi.actor(A, |actor| actor.resume_calls), 1);

    let router = Router::start(&cluster).await;
    let http2 = connect_http2_over_tls(router.envoy.address, &router.client).await;
    let client = GrpcClient::over(http2, "any").with("ate-target-actor", B);
    let reply = client.echo_stream(stream::iter(["one", "two"].map(String::from))).await.unwrap();
    assert_eq!(reply.metadata().get("x-actor").unwrap(), B);
    assert_eq!(reply.into_inner().map(Result::unwrap).collect::<Vec<_>>().await, ["one", "two"]);
}

#[tokio::test]
async fn no_repeated_or_forged_header_reaches_another_actor_on_the_same_worker() {
    let cluster = Cluster::start(Api::V1, 1).await;
    cluster.get(A).send().await.assert_served_by(A);
    cluster.ateapi.workers[0].add_guest(B);
    let unnamed =
        || cluster.envoy.get_host("b.demo.actors.resources.substrate.ate.dev").named("refused");
    for call in [
        unnamed(),
        unnamed().header("ate-target-actor", A).header("ate-target-actor", B),
        unnamed().header("ate-target-actor", format!("{A}, {B}")),
        unnamed().header("ate-target-actor", format!("{A}/../b")),
        unnamed().header("ate-target-actor", "a"),
    ] {
        call.send().await.assert_refused(Reason::InvalidActor);
    }
    assert!(cluster.ateapi.acts.is_empty());
    let worker = cluster.ateapi.workers[0].address;
    for (name, value) in [
        ("x-ate-original-host", "b.demo.actors.resources.substrate.ate.dev".into()),
        ("x-rouse-replay", format!("{B} {worker} 0 15000 0 0 0")),
        ("ate_target_actor", B.into()),
        ("x-envoy-original-dst-host", worker.to_string()),
    ] {
        cluster.get(A).header(name, value).send().await.assert_served_by(A);
    }
    let shouted = unnamed().header("ate-target-actor", "DEMO/A").send().await.assert_served_by(A);
    assert_eq!(shouted.headers["ate-target-actor"], A);
    let dropped = cluster.get(A).header("connection", "ate-target-actor").send().await;
    assert!(dropped.status == 404 || dropped.assert_served_by(A).actor == A);
}

#[tokio::test]
async fn a_worker_with_another_identity_than_ateapi_gave_gets_no_request() {
    let cluster = Cluster::start(Api::V1, 1).await;
    let neighbour = cluster.authority.issue_for("spiffe://cluster.local/ns/other/sa/worker");
    *cluster.worker_tls.lock() = neighbour.server_config(&[&cluster.authority]);
    cluster.get(A).named("lost").hold(1500).send().await.assert_refused(Reason::StaleRoute);
    assert!(cluster.ateapi.acts.is_empty());
}

#[tokio::test]
async fn a_client_that_is_turned_away_wakes_nothing_and_the_admin_interface_is_closed() {
    let cluster = Cluster::start(Api::V1, 1).await;
    let (router, ours) = (Router::start(&cluster).await, &cluster.authority);
    let get = |client| router.envoy.get_host("any").header("ate-target-actor", A).tls(client);
    for client in &[
        Authority::client_config(&[ours]),
        Authority::default().issue_for(CLIENT).client_config(ours),
        ours.issue_for(&format!("{CLIENT}-not")).client_config(ours),
    ] {
        let call = router.envoy.get_host("any").header("ate-target-actor", A).tls(client);
        assert!(call.try_send().await.is_err());
        assert!(router.tunnel(client, "ate-target-actor: demo/a").await.is_err());
    }
    assert_eq!(cluster.ateapi.store().calls_by_replica, [0; REPLICAS as usize]);
    get(&router.client).send().await.assert_served_by(A);

    for (path, status) in [
        ("/ready", 200),
        ("/stats/prometheus", 200),
        ("/config_dump", 404),
        ("/ready/../clusters", 404),
    ] {
        assert_eq!(Call::get(router.metrics.address, path).send().await.status, status, "{path}");
    }
}

#[tokio::test]
async fn a_tunnel_wakes_its_actor_and_keeps_it_awake() {
    let cluster = sleeping_cluster(&[]).await;
    let router = Router::start(&cluster).await;
    let (head, mut tunnel) =
        router.tunnel(&router.client, "ate-target-actor: demo/a").await.unwrap();
    assert!(head.starts_with("HTTP/1.1 200") && head.contains("x-rouse-held-ms"), "{head}");
    assert_eq!(next_line(&mut tunnel).await, "demo/a:5432");

    cluster.get(B).send().await.assert_served_by(B);
    until_state(&cluster, B, State::Suspended).await;
    tunnel.write_all(b"still there\n").await.unwrap();
    assert_eq!(next_line(&mut tunnel).await, "still there");
    drop(tunnel);
    until_state(&cluster, A, State::Suspended).await;
    assert_eq!(cluster.ateapi.actor(A, |actor| actor.suspend_calls.len()), 1);

    for (headers, reason) in [
        ("ate-target-actor: demo/none", "actor_not_found"),
        ("ate-target-actor: demo/a\r\nate-target-actor: demo/b", "invalid_actor"),
    ] {
        let (head, _) = router.tunnel(&router.client, headers).await.unwrap();
        assert!(head.starts_with("HTTP/1.1 404") && head.contains(reason), "{head}");
    }
}

#[tokio::test]
async fn a_tunnel_that_is_quiet_lets_its_actor_sleep_and_its_next_bytes_cause_a_resume() {
    let cluster = sleeping_cluster(&["--quiet-connections=sleep"]).await;
    let router = Router::start_with(&cluster, &["--watch-tunnels"]).await;
    let (_, mut tunnel) = router.tunnel(&router.client, "ate-target-actor: demo/a").await.unwrap();
    assert_eq!(next_line(&mut tunnel).await, "demo/a:5432");
    cluster.get(B).send().await.assert_served_by(B);
    while cluster.ateapi.actor(B, |actor| actor.suspend_calls.is_empty()) {
        tunnel.write_all(b"still there\n").await.unwrap();
        assert_eq!(next_line(&mut tunnel).await, "still there");
        tokio::time::sleep(ms(200)).await;
    }
    assert!(cluster.ateapi.actor(A, |actor| actor.suspend_calls.is_empty()));
    until_state(&cluster, A, State::Suspended).await;
    tunnel.write_all(b"back again\n").await.unwrap();
    until_state(&cluster, A, State::Running).await;
}

#[tokio::test]
async fn each_actor_is_asked_over_mtls_whether_it_is_busy() {
    // A worker answers with a description of the request, which names the actor that it reached.
    let check = ["--busy=http:/state", r#"--busy-if="actor":"demo/a""#];
    let cluster =
        sleeping_cluster(&[&check[..], &["--busy-ca={ca}", "--busy-cert={bundle}"]].concat()).await;
    for actor in [A, B] {
        cluster.get(actor).send().await.assert_served_by(actor);
    }
    until_state(&cluster, B, State::Suspended).await;
    let why = async || cluster.replicas[0].admin("/actors/demo/a").send().await.text();
    until("it says why", async || why().await.contains("its `busy` check says so")).await;
    assert!(cluster.ateapi.actor(A, |actor| actor.suspend_calls.is_empty()));
}

#[tokio::test]
async fn a_tunnel_to_a_stale_worker_is_replayed_and_can_then_be_quiet() {
    let cluster = sleeping_cluster(&["--quiet-connections=sleep"]).await;
    let router = Router::start_with(&cluster, &["--watch-tunnels"]).await;
    cluster.get(A).send().await.assert_served_by(A);
    cluster.ateapi.workers[0].set_tenant(Some(B));
    let moves = async {
        until("it is turned away", async || cluster.ateapi.workers[0].turned_away() > 0).await;
        cluster.ateapi.workers[1].set_tenant(Some(A));
        cluster.ateapi.actor(A, |actor| actor.worker = Some(1));
    };
    let (opened, ()) =
        tokio::join!(router.tunnel(&router.client, "ate-target-actor: demo/a"), moves);
    let (head, mut tunnel) = opened.unwrap();
    assert!(head.starts_with("HTTP/1.1 200"), "{head}");
    assert_eq!(next_line(&mut tunnel).await, "demo/a:5432");
    until_state(&cluster, A, State::Suspended).await;
}

#[tokio::test]
async fn a_request_that_races_an_idle_suspend_is_served_once_and_the_mode_follows_the_flag() {
    for (flags, mode) in [(&[][..], 1), (&["--substrate-suspend-mode=asynchronous"], 2)] {
        let cluster = sleeping_cluster(flags).await;
        cluster.ateapi.store().suspend_time = ms(700);
        cluster.get(A).send().await.assert_served_by(A);
        until_state(&cluster, A, State::Suspending).await;
        cluster.get(A).named("racer").post("body").send().await.assert_served_by(A);
        assert_eq!(cluster.ateapi.acts.on("racer"), [A]);
        assert_eq!(cluster.ateapi.actor(A, |actor| actor.suspend_calls.clone()), [mode]);
    }
}

#[tokio::test]
async fn a_suspend_that_is_cut_off_is_repeated_even_if_rouse_has_no_record_of_it() {
    let cluster = sleeping_cluster(&[]).await;
    cluster.ateapi.store().suspend_time = ms(600_000);
    cluster.get(A).send().await.assert_served_by(A);
    until_state(&cluster, A, State::Suspending).await;
    for replica in 0..REPLICAS {
        cluster.ateapi.crash_replica(replica).await;
    }
    cluster.ateapi.store().suspend_time = ms(0);
    (0..REPLICAS).for_each(|replica| cluster.ateapi.start_replica(replica));
    cluster.get(A).send().await.assert_served_by(A);

    cluster.ateapi.actor(B, |actor| (actor.state, actor.worker) = (State::Suspending, Some(2)));
    cluster.get(B).send().await.assert_served_by(B);
}

#[tokio::test]
async fn a_running_actor_on_the_last_of_several_full_pages_is_adopted() {
    let cluster = sleeping_cluster(&["--substrate-route-ttl=1s"]).await;
    (0..3200).for_each(|number| cluster.ateapi.actor(&format!("bulk/n{number}"), |_| ()));
    cluster.ateapi.actor(C, |actor| (actor.state, actor.worker) = (State::Running, Some(0)));
    until_state(&cluster, C, State::Suspended).await;
    let store = cluster.ateapi.store();
    assert!(store.pages_listed >= 5);
    assert_eq!(store.actors.values().filter(|actor| !actor.suspend_calls.is_empty()).count(), 1);
}

#[tokio::test]
async fn a_missing_grant_is_named_and_a_crash_is_told_in_substrates_words() {
    let cluster = Cluster::start_with(Api::V1, Api::V1, 1, &["--idle=2s"]).await;
    cluster.ateapi.store().is_global_viewer = false;
    cluster.get(A).hold(500).send().await.assert_refused(Reason::BackendUnavailable);
    let fix = "may not call GetActor; grant its identity the global role `viewer`";
    cluster.logs(fix).await;
    assert!(cluster.doctor(&[]).await.stdout.contains(fix));

    cluster.ateapi.store().is_global_viewer = true;
    cluster.get(A).send().await.assert_served_by(A);
    cluster.logs("may not call SuspendActor; grant its identity `editor` in the atespace").await;
    assert_eq!(cluster.get(A).send().await.held(), None);

    cluster.ateapi.actor(B, |actor| {
        (actor.state, actor.crash_message) = (State::Crashed, "out of memory".into())
    });
    cluster.get(B).send().await.assert_refused(Reason::ActorFailed);
    for replica in &cluster.replicas {
        let why = async || replica.admin("/actors/demo/b").send().await.text();
        until("why has it", async || why().await.contains("CRASHED: out of memory")).await;
    }
}

#[tokio::test]
async fn a_late_release_whose_workers_want_the_new_header_works_as_2026_08() {
    let cluster = Cluster::start(Api::V2026_08, 1).await;
    let echo = cluster.get(A).header("ate-target-actor", B).send().await.assert_served_by(A);
    assert_eq!(echo.headers["ate-target-actor"], A);
}
