//! Rouse in place of Substrate's router. Each test runs on every version of the API.

use std::{process::Command, sync::Arc, time::Duration};

use rouse_proto::Reason;
use rouse_tests::{
    ateapi::{Api, Ateapi, REPLICAS, State, replica_ip},
    certs::{Authority, SERVICE_NAME, Secrets},
    client::{Call, assert_all_served, host_of},
    envoy::Envoy,
    host::Echo,
    ports::Port,
    process::{Finished, run, tool},
    replica::{Replica, rouse_with_hosts},
    server::Tls,
    stack::envoy_for,
    valkey::Valkey,
    wait::{ms, until},
};
use tokio::time::{Instant, sleep};
use tonic::Code;

use crate::{A, B, C, tls::under_load};

const DOMAIN: &str = "actors.resources.substrate.ate.dev";
/// A tenth of the real one.
const LOCK_TTL: Duration = ms(3000);

pub struct Cluster {
    pub envoy: Envoy,
    pub replicas: Vec<Replica>,
    pub ateapi: Arc<Ateapi>,
    pub authority: Authority,
    ateapi_tls: Tls,
    pub worker_tls: Tls,
    pub secrets: Secrets,
    /// Those of `rouse serve`.
    flags: Vec<String>,
    api: Api,
    _valkey: Valkey,
}

/// One name leads to every `ateapi`.
fn with_service_name(command: &str, secrets: &Secrets) -> Command {
    let hosts: String =
        (0..REPLICAS).map(|n| format!("{} {SERVICE_NAME}\n", replica_ip(n))).collect();
    rouse_with_hosts(command, &hosts, secrets)
}

impl Cluster {
    pub async fn start(api: Api, workers: u8) -> Self {
        Self::start_with(api, api, workers, &[]).await
    }

    /// Starts a cluster whose coordinators also get the flags in `serve`. In those flags, `{ca}` and
    /// `{bundle}` are replaced by the paths of the cluster's CA and of its client certificate.
    pub async fn start_with(api: Api, configured: Api, workers: u8, serve: &[&str]) -> Self {
        let (authority, secrets) = (Authority::default(), Secrets::default());
        let tls = || authority.issue().server_tls(&[&authority]);
        let (ateapi_tls, worker_tls) = (tls(), tls());
        let ateapi = Ateapi::start(api, workers, LOCK_TTL, ateapi_tls.clone(), worker_tls.clone());
        ateapi.store().tokens = vec!["first".into()];
        ateapi.store().is_global_viewer = true;
        [A, B, C].iter().for_each(|actor| ateapi.actor(actor, |_| ()));

        let ca = secrets.put("ca", &authority.pem());
        let bundle = secrets.put("bundle", &authority.issue().bundle());
        let (valkey, version) = (Valkey::start(&[]).await, format!("--substrate-api={configured}"));
        let mut flags = vec![
            format!("--backend=substrate://{SERVICE_NAME}:{}", ateapi.port.number()),
            format!("--backend-ca={ca}"),
            format!("--backend-cert={bundle}"),
            format!("--backend-token-file={}", secrets.put("token", "first\n")),
            format!("--substrate-worker-port={}", ateapi.worker_port.number()),
            format!("--valkey={}", valkey.url()),
            version.clone(),
        ];
        flags.extend(
            serve.iter().map(|flag| flag.replace("{ca}", &ca).replace("{bundle}", &bundle)),
        );
        let mut replicas = Vec::new();
        for _ in 0..2 {
            replicas.push(Replica::start_as(with_service_name("serve", &secrets), &flags).await);
        }
        let mut gateway = vec!["--preset=substrate", &version];
        gateway.extend((configured != Api::V1).then_some("--actor-header=x-actor"));
        if configured.workers_check_identity() {
            gateway.extend(["--upstream-ca", &ca, "--upstream-cert", &bundle]);
        }
        let envoy = envoy_for(&replicas, &gateway).await;
        let (api, _valkey) = (configured, valkey);
        Self {
            envoy,
            replicas,
            ateapi,
            authority,
            ateapi_tls,
            worker_tls,
            secrets,
            flags,
            api,
            _valkey,
        }
    }

    pub fn get(&self, actor: &str) -> Call {
        let call = self.envoy.get_host(&host_of(actor, DOMAIN));
        if self.api == Api::V1 { call.header("ate-target-actor", actor) } else { call }
    }

    pub async fn doctor(&self, flags: &[&str]) -> Finished {
        let mut doctor = with_service_name("doctor", &self.secrets);
        doctor.args(&self.flags).args(flags);
        run(doctor).await
    }

    async fn until_resume_calls(&self, actor: &str, count: usize) {
        let calls = async || self.ateapi.actor(actor, |actor| actor.resume_calls) >= count;
        until("ResumeActor is called", calls).await;
    }

    pub async fn logs(&self, word: &str) {
        let has = |replica: &Replica| replica.process.log().contains(word);
        until(&format!("a replica logs {word}"), async || self.replicas.iter().any(has)).await;
    }

    /// A warm request, and a cold one that takes the next free worker.
    async fn serve_warm_and_cold(&self) {
        self.get(A).send().await.assert_served_by(A);
        self.get(B).post("body").send().await.assert_served_by(B);
        self.ateapi.suspend(B);
    }
}

macro_rules! on_every_version {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            #[tokio::test]
            async fn v2026_07() {
                super::$name(super::Api::V2026_07).await;
            }

            #[tokio::test]
            async fn v2026_08() {
                super::$name(super::Api::V2026_08).await;
            }

            #[tokio::test]
            async fn v1() {
                super::$name(super::Api::V1).await;
            }
        }
    )*};
}

on_every_version!(
    requests_outlast_the_lock_of_a_crashed_ateapi,
    a_running_actor_is_served_while_its_lock_is_stuck,
    replicas_restart_and_close_connections_under_load,
    a_frozen_replica_is_given_no_resume,
    a_restore_that_outlasts_every_waiter_is_not_cancelled,
    a_full_pool_is_no_capacity_until_a_worker_is_free,
    states_and_errors_get_their_reasons,
    a_worker_that_changes_tenant_gets_no_request_for_the_old_one,
    certificates_and_the_token_rotate_under_load,
    a_wrong_version_or_token_is_named,
);

async fn requests_outlast_the_lock_of_a_crashed_ateapi(api: Api) {
    let cluster = Cluster::start(api, 1).await;
    cluster.ateapi.store().restore_time = Duration::MAX;
    let mut calls = vec![cluster.get(A).start()];
    cluster.until_resume_calls(A, 1).await;
    for replica in 0..REPLICAS {
        cluster.ateapi.crash_replica(replica).await;
    }
    let expiry = cluster.ateapi.actor(A, |actor| actor.locked_until).unwrap();
    sleep(ms(50)).await;
    cluster.ateapi.store().restore_time = Duration::ZERO;
    (0..REPLICAS).for_each(|replica| cluster.ateapi.start_replica(replica));

    let short = cluster.get(A).hold(2000).start();
    while Instant::now() + LOCK_TTL / 30 < expiry {
        calls.push(cluster.get(A).start());
        sleep(LOCK_TTL / 30).await;
    }
    assert_all_served(calls, A).await;
    assert!(Instant::now() >= expiry);
    println!("{api}: the last request was served {:?} after the lock expired", expiry.elapsed());
    short.await.unwrap().assert_refused(Reason::ActorLocked);
}

async fn a_running_actor_is_served_while_its_lock_is_stuck(api: Api) {
    let cluster = Cluster::start(api, 1).await;
    cluster.ateapi.workers[0].set_tenant(Some(A));
    cluster.ateapi.actor(A, |actor| {
        (actor.state, actor.worker) = (State::Running, Some(0));
        actor.locked_until = Some(Instant::now() + ms(600_000));
    });
    let reply = cluster.get(A).send().await;
    assert_eq!(reply.assert_served_by(A).authority, host_of(A, DOMAIN));
    assert_eq!((reply.held(), cluster.ateapi.actor(A, |actor| actor.resume_calls)), (None, 0));
}

async fn replicas_restart_and_close_connections_under_load(api: Api) {
    let cluster = Cluster::start(api, 2).await;
    cluster.ateapi.store().restore_time = ms(20);
    let restarts = async {
        for replica in 0..REPLICAS {
            let calls = || cluster.ateapi.store().calls_by_replica[usize::from(replica)];
            until("it has had calls", async || calls() > 0).await;
            cluster.ateapi.crash_replica(replica).await;
            sleep(ms(300)).await;
            let before = calls();
            cluster.ateapi.start_replica(replica);
            until("it has calls again", async || calls() > before).await;
            cluster.ateapi.close_connections();
        }
    };
    under_load(async || cluster.serve_warm_and_cold().await, restarts).await;
}

async fn a_frozen_replica_is_given_no_resume(api: Api) {
    let cluster = Cluster::start(api, 2).await;
    cluster.serve_warm_and_cold().await;
    for replica in 0..REPLICAS {
        cluster.ateapi.store().frozen_replica = Some(replica);
        for _ in 0..6 {
            cluster.serve_warm_and_cold().await;
        }
    }
}

async fn a_restore_that_outlasts_every_waiter_is_not_cancelled(api: Api) {
    let cluster = Cluster::start(api, 1).await;
    cluster.ateapi.store().restore_time = ms(1500);
    cluster.get(A).hold(400).send().await.assert_refused(Reason::ResumeInProgress);
    until("it runs", async || cluster.ateapi.actor(A, |actor| actor.state) == State::Running).await;
    cluster.get(A).send().await.assert_served_by(A);
    let calls = cluster.ateapi.actor(A, |actor| (actor.resume_calls, actor.cancelled_restores));
    assert_eq!(calls, (1, 0));
}

async fn a_full_pool_is_no_capacity_until_a_worker_is_free(api: Api) {
    let cluster = Cluster::start(api, 1).await;
    cluster.get(A).send().await.assert_served_by(A);
    let patient = cluster.get(B).start();
    cluster.get(B).hold(700).send().await.assert_refused(Reason::NoCapacity).assert_ended_at(700);
    cluster.ateapi.suspend(A);
    assert_all_served([patient], B).await;
}

async fn states_and_errors_get_their_reasons(api: Api) {
    let cluster = Cluster::start(api, 1).await;
    cluster.get("demo/unknown").send().await.assert_refused(Reason::ActorNotFound);
    let bad_snapshot = if api == Api::V2026_07 { Reason::NoCapacity } else { Reason::ActorFailed };
    let denied = if api == Api::V1 { Reason::BackendUnavailable } else { Reason::ActorDenied };
    // On v1 Rouse tries to finish the suspend, and has no grant for that here.
    let unfinished = if api == Api::V1 { Reason::BackendUnavailable } else { Reason::ActorLocked };
    let cases = [
        (State::Crashed, None, Reason::ActorFailed),
        (State::Suspending, None, unfinished),
        (State::Suspended, Some(Code::FailedPrecondition), bad_snapshot),
        (State::Suspended, Some(Code::PermissionDenied), denied),
        (State::Suspended, Some(Code::Internal), Reason::BackendUnavailable),
        (State::Suspended, Some(Code::DeadlineExceeded), Reason::BackendUnavailable),
        (State::Suspended, Some(Code::InvalidArgument), Reason::ActorFailed),
    ];
    for (number, (state, refusal, reason)) in cases.into_iter().enumerate() {
        let id = format!("case/n{number}");
        cluster.ateapi.actor(&id, |actor| (actor.state, actor.refusal) = (state, refusal));
        let hold = if reason.is_transient() { 500 } else { 20_000 };
        assert!(cluster.get(&id).hold(hold).send().await.assert_refused(reason).took < ms(10_000));
    }

    // ABORTED is also how ateapi says that the actor has just crashed.
    cluster.ateapi.actor(A, |actor| actor.refusal = Some(Code::Aborted));
    let held = cluster.get(A).start();
    cluster.until_resume_calls(A, 1).await;
    cluster.ateapi.actor(A, |actor| actor.state = State::Crashed);
    held.await.unwrap().assert_refused(Reason::ActorFailed);
}

async fn a_worker_that_changes_tenant_gets_no_request_for_the_old_one(api: Api) {
    let cluster = Cluster::start(api, 2).await;
    let victim = "other/tenant";
    cluster.ateapi.actor(victim, |_| ());
    let named = || match api {
        Api::V1 => cluster.envoy.get_host(&host_of(victim, DOMAIN)).header("ate-target-actor", A),
        _ => cluster.get(victim).header("x-actor", A).header("ate-target-actor", victim),
    };
    let calls = [
        cluster.get(A),
        cluster.get(A).header("x-ate-original-host", host_of(victim, DOMAIN)),
        cluster
            .get(A)
            .header("x-ate-original-host", "")
            .header("connection", "x-ate-original-host"),
        named().header("connection", "x-ate-original-host"),
        named().header("x-ate-target-port", "22"),
    ];
    for (number, call) in calls.into_iter().enumerate() {
        let first = cluster.get(A).send().await.assert_served_by(A);
        let reused = cluster.get(A).send().await.assert_served_by(A).peer == first.peer;
        assert_eq!(reused, api.workers_check_identity());
        cluster.ateapi.suspend(A);
        assert_eq!(
            cluster.get(victim).send().await.assert_served_by(victim).address,
            first.address
        );

        let id = number.to_string();
        let echo = call.named(&id).post("body").send().await.assert_served_by(A);
        assert_eq!(cluster.ateapi.acts.on(&id), [A]);
        assert!(api == Api::V1 || echo.headers["x-ate-original-host"] == host_of(A, DOMAIN));
        assert!(api == Api::V2026_07 || echo.headers["ate-target-actor"] == A);
        assert!(!echo.headers.contains_key("x-ate-target-port"));
        cluster.ateapi.suspend(A);
        cluster.ateapi.suspend(victim);
    }
}

async fn certificates_and_the_token_rotate_under_load(api: Api) {
    let cluster = Cluster::start(api, 2).await;
    let (old, new) = (&cluster.authority, Authority::default());
    let serve_as = |issuer: &Authority, clients: &[&Authority]| {
        for tls in [&cluster.ateapi_tls, &cluster.worker_tls] {
            *tls.lock() = issuer.issue().server_config(clients);
        }
        cluster.ateapi.close_connections();
    };
    let rotation = async {
        serve_as(old, &[old, &new]);
        cluster.ateapi.store().tokens.push("second".into());
        let identity = new.issue();
        cluster.secrets.put("ca", &(old.pem() + &new.pem()));
        cluster.secrets.put("bundle", &identity.bundle());
        cluster.secrets.put("token", "second");
        until("the new token is used", async || cluster.ateapi.store().last_token == "second")
            .await;
        if api.workers_check_identity() {
            let shown = async || cluster.get(A).send().await.assert_served_by(A).client_certificate;
            // Envoy keeps a busy connection, and with it the certificate that opened it.
            until("workers see the new certificate", async || {
                cluster.ateapi.workers.iter().for_each(|worker| worker.close_connections());
                shown().await == Some(identity.fingerprint())
            })
            .await;
        }
        serve_as(&new, &[&new]);
        cluster.ateapi.store().tokens.remove(0);
        cluster.ateapi.workers.iter().for_each(|worker| worker.close_connections());
    };
    under_load(async || cluster.serve_warm_and_cold().await, rotation).await;
}

async fn a_wrong_version_or_token_is_named(api: Api) {
    for other in [Api::V2026_07, Api::V2026_08, Api::V1].into_iter().filter(|other| *other != api) {
        let (cluster, fix) =
            (Cluster::start_with(api, other, 1, &[]).await, format!("use --substrate-api {api}"));
        cluster.get(A).named("lost").send().await.assert_refused(Reason::ActorFailed);
        cluster.logs(&fix).await;
        assert!(cluster.ateapi.acts.is_empty());
        let report = cluster.doctor(&["--actor", A]).await;
        assert!(!report.succeeded && report.stdout.contains(&fix), "{}", report.stdout);
    }

    let cluster = Cluster::start(api, 1).await;
    cluster.secrets.put("token", "revoked");
    cluster.get(B).hold(500).send().await.assert_refused(Reason::BackendUnavailable);
    cluster.logs("--backend-token-file").await;
}

#[tokio::test]
async fn a_worker_from_another_trust_domain_gets_no_request() {
    let cluster = Cluster::start(Api::V2026_08, 1).await;
    let stranger = cluster.authority.issue_for("spiffe://elsewhere.test/ns/x/sa/y");
    *cluster.worker_tls.lock() = stranger.server_config(&[&cluster.authority]);
    cluster.get(A).named("lost").hold(1500).send().await.assert_refused(Reason::StaleRoute);
    assert!(cluster.ateapi.acts.is_empty());
}

#[tokio::test]
async fn before_v1_each_request_in_a_tunnel_reaches_the_actor_and_port_that_the_tunnel_named() {
    let (cluster, tunnels) = (Cluster::start(Api::V2026_08, 2).await, Port::free());
    let ca = cluster.secrets.put("ca", &cluster.authority.pem());
    let own = cluster.secrets.put("own", &cluster.authority.issue().bundle());
    let listen = format!("--connect-listen={tunnels}");
    let flags = [
        "--preset=substrate",
        "--actor-header=x-actor",
        "--upstream-ca",
        &ca,
        "--upstream-cert",
        &own,
        &listen,
    ];
    let envoy = envoy_for(&cluster.replicas, &flags).await;
    let through = async |actor, port: u16, more: &[&str]| {
        let mut curl = tool("curl");
        curl.args(["--silent", "--proxytunnel", "--noproxy", "", "--proxy", &tunnels.to_string()]);
        curl.args(["--header", "x-ate-target-port: 22", "--header", "host: localhost"]).args(more);
        curl.arg(format!("http://{}:{port}/", host_of(actor, DOMAIN)));
        let printed = run(curl).await.stdout;
        let echo: Echo = serde_json::from_str(&printed).expect(&printed);
        (echo.actor, echo.headers["x-ate-target-port"].clone())
    };
    assert_eq!(through(A, 9000, &[]).await, (A.into(), "9000".into()));
    assert_eq!(
        through(A, 3000, &["--proxy-header", "x-actor: demo/b"]).await,
        (B.into(), "3000".into())
    );
    let direct = envoy.get_host(&host_of(A, DOMAIN)).header("x-ate-target-port", "22");
    assert!(!direct.send().await.assert_served_by(A).headers.contains_key("x-ate-target-port"));
    // The cached route is stale now, so the request is replayed.
    cluster.ateapi.suspend(A);
    assert_eq!(through(A, 9001, &[]).await, (A.into(), "9001".into()));
}
