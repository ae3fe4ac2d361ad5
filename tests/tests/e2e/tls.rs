//! TLS on every hop, with files that rotate.

use std::cell::Cell;

use rouse_proto::Reason;
use rouse_tests::{
    certs::{Authority, Secrets},
    host::hash,
    platform::Platform,
    ports::Port,
    replica::Replica,
    stack::{bootstrap_for, envoy_for},
    valkey::Valkey,
    wait::until,
};

use crate::{A, B, cli::run_rouse};

/// Repeats `load` while `change` runs, and some more afterwards.
pub async fn under_load(load: impl AsyncFn(), change: impl Future<Output = ()>) {
    let rounds_left = Cell::new(10_000);
    let repeat = async {
        while rounds_left.get() > 0 {
            load().await;
            rounds_left.set(rounds_left.get() - 1);
        }
    };
    tokio::join!(repeat, async {
        change.await;
        assert!(rounds_left.replace(10) > 0, "the change outlasted the load");
    });
}

#[tokio::test]
async fn every_hop_uses_tls_and_moves_to_a_new_authority_under_load() {
    let (old, new, secrets) = (Authority::default(), Authority::default(), Secrets::default());
    let ca = secrets.put("ca", &(old.pem() + &new.pem()));
    let own = secrets.put("own", &old.issue().bundle());
    let peer = secrets.put("peer", &old.issue().bundle());
    let (backend_tls, actor_tls) =
        (old.issue().server_tls(&[&old, &new]), old.issue().server_tls(&[&old, &new]));
    let platform = Platform::with_tls(Some(backend_tls.clone()), Some(actor_tls.clone()));
    let tls_port = Port::free();
    let port = tls_port.number().to_string();
    let files = ["--tls-cert-file", &peer, "--tls-key-file", &peer, "--tls-ca-cert-file", &ca];
    let valkey = Valkey::start(&[&["--tls-port", &port], &files[..]].concat()).await;

    let mut flags =
        vec![format!("--backend={}", platform.url()), format!("--valkey=valkeys://{tls_port}")];
    flags.push(format!("--backend-token-file={}", secrets.put("token", "s3cr3t\n")));
    flags.extend(["backend", "valkey", "tls-client"].map(|hop| format!("--{hop}-ca={ca}")));
    flags.extend(["backend", "valkey", "tls"].map(|hop| format!("--{hop}-cert={own}")));
    let replicas = [Replica::start(&flags).await];
    let mut flags = ["upstream", "coordinator"].map(|hop| format!("--{hop}-ca={ca}")).to_vec();
    flags.extend(["upstream", "coordinator", "tls"].map(|hop| format!("--{hop}-cert={own}")));
    let envoy = envoy_for(&replicas, &flags.iter().map(String::as_str).collect::<Vec<_>>()).await;

    let (both, only_new) =
        (Authority::client_config(&[&old, &new]), Authority::client_config(&[&new]));
    assert!(envoy.get(A).tls(&only_new).try_send().await.is_err());
    let (identity, served) = (new.issue(), Cell::new(0));
    let fresh_actor = || format!("demo/n{}", served.replace(served.get() + 1));
    let wake_another = async |trusted| {
        let actor = fresh_actor();
        let reply = envoy.get(&actor).tls(trusted).try_send().await.ok()?;
        let shown = reply.assert_served_by(&actor).client_certificate;
        platform.vacate(&actor);
        Some((shown, platform.resumes(&actor).remove(0)))
    };
    let rotation = async {
        secrets.put("own", &identity.bundle());
        until("clients and actors see the new certificate", async || {
            wake_another(&only_new)
                .await
                .is_some_and(|(shown, _)| shown == Some(identity.fingerprint()))
        })
        .await;
        secrets.put("peer", &new.issue().bundle());
        secrets.put("ca", &new.pem());
        valkey.ask::<()>(&["CONFIG", "SET", "tls-cert-file", &peer]).await;
        valkey.ask::<()>(&["CLIENT", "KILL", "LADDR", &tls_port.to_string()]).await;
    };
    for tls in [backend_tls, actor_tls] {
        *tls.lock() = new.issue().server_config(&[&old, &new]);
    }
    under_load(async || drop(wake_another(&both).await.unwrap()), rotation).await;

    platform.kill().await;
    platform.listen();
    let (_, call) = wake_another(&only_new).await.unwrap();
    assert_eq!(call.peer.certificate.as_deref().map(hash), Some(identity.fingerprint()));
    assert_eq!(call.headers["authorization"], "Bearer s3cr3t");
    let coordinator = format!("--coordinator={}", replicas[0].listen);
    let woke =
        run_rouse(&["wake", B, &coordinator, "--coordinator-ca", &ca, "--coordinator-cert", &own])
            .await;
    assert!(woke.succeeded, "{}", woke.stderr);
    assert!(!replicas[0].process.log().contains("s3cr3t"));
}

#[tokio::test]
async fn the_coordinator_admits_only_callers_with_a_certificate_from_its_authority() {
    let (authority, secrets, platform) =
        (Authority::default(), Secrets::default(), Platform::start());
    let (ca, own) =
        (secrets.put("ca", &authority.pem()), secrets.put("own", &authority.issue().bundle()));
    let stranger = secrets.put("stranger", &Authority::default().issue().bundle());
    let flags = ["--backend", &platform.url(), "--tls-cert", &own, "--tls-client-ca", &ca];
    let replicas = [Replica::start(&flags).await];

    let trusting = ["--coordinator-ca", &ca];
    for flags in [
        vec![],
        trusting.to_vec(),
        [&trusting[..], &["--coordinator-cert", &stranger]].concat(),
        [&trusting[..], &["--coordinator-cert", &own, "--coordinator-server-name=other.test"]]
            .concat(),
    ] {
        let envoy = bootstrap_for(&replicas, &flags).await.start().await;
        envoy.get(A).hold(300).send().await.assert_refused(Reason::CoordinatorUnavailable);
    }
    assert_eq!(platform.lookups(A), 0);
}

#[tokio::test]
async fn a_backend_from_another_authority_is_not_trusted() {
    let secrets = Secrets::default();
    let platform = Platform::with_tls(Some(Authority::default().issue().server_tls(&[])), None);
    let ca = secrets.put("ca", &Authority::default().pem());
    let replica = Replica::start(&["--backend", &platform.url(), "--backend-ca", &ca]).await;
    assert!(format!("{:?}", replica.wake(A, 300).await.unwrap()).contains("backend_unavailable"));
    replica.process.logs(&["--backend", "certificate"]).await;
    assert_eq!(platform.lookups(A), 0);
}
