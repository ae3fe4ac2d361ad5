//! Who may put an actor to sleep, and who may read its output and its requests' paths.

use std::net::{Ipv4Addr, SocketAddr};

use rouse_tests::{
    certs::{Authority, Secrets},
    client::Call,
    platform::Platform,
    relay::Relay,
    replica::Replica,
    run::Run,
};
use serde_json::Value;

use crate::{A, B, cli::run_rouse};

/// A service mesh's sidecar passes on other pods' connections from an address like this one.
async fn sidecar_for(address: SocketAddr) -> Relay {
    Relay::start_from(Ipv4Addr::new(127, 0, 0, 6), address).await
}

#[tokio::test]
async fn sleep_is_for_this_machine_and_for_whoever_has_the_token() {
    let (platform, files) = (Platform::start(), Secrets::default());
    let flag = |name, token| format!("--operator-token-file={}", files.put(name, token));
    let (right, wrong) = (flag("right", "s3cr3t\r\n"), flag("wrong", "s3cr3"));
    for has_token in [false, true] {
        let flags = ["--backend", &platform.url(), "--idle=1h", &right];
        let replica = Replica::start(&flags[..3 + usize::from(has_token)]).await;
        let sidecar = sidecar_for(replica.listen.address).await;
        let [direct, relayed] =
            [&replica.listen, &sidecar.port].map(|port| format!("--coordinator={port}"));
        assert!(run_rouse(&["wake", A, B, &relayed]).await.succeeded);
        for token in [&[][..], &[wrong.as_str()]] {
            let refused = run_rouse(&[&["sleep", "--force", A, &relayed], token].concat()).await;
            assert!(
                !refused.succeeded && refused.stderr.contains("only an operator"),
                "{}",
                refused.stderr
            );
        }
        assert!(platform.host(A).is_some());
        let (by_token, local) = (["sleep", A, &relayed, &right], ["sleep", B, &direct]);
        let (by_token, local) = tokio::join!(run_rouse(&by_token), run_rouse(&local));
        assert_eq!((by_token.succeeded, local.succeeded), (has_token, true), "{}", by_token.stderr);
        assert_eq!(platform.host(A).is_none(), has_token);
        assert!(!replica.process.log().contains("s3cr3t"));
    }
}

#[tokio::test]
async fn a_client_certificate_makes_an_operator_and_tls_alone_does_not() {
    let (platform, authority, files) =
        (Platform::start(), Authority::default(), Secrets::default());
    let (ca, own) =
        (files.put("ca", &authority.pem()), files.put("own", &authority.issue().bundle()));
    let flags =
        ["--backend", &platform.url(), "--idle=1h", "--tls-cert", &own, "--tls-client-ca", &ca];
    for checks_clients in [false, true] {
        let replica = Replica::start(&flags[..if checks_clients { 7 } else { 5 }]).await;
        let sidecar = sidecar_for(replica.listen.address).await;
        let relayed = format!("--coordinator={}", sidecar.port);
        let slept =
            run_rouse(&["sleep", A, &relayed, "--coordinator-ca", &ca, "--coordinator-cert", &own])
                .await;
        assert_eq!(slept.succeeded, checks_clients, "{}", slept.stderr);
        assert_eq!(slept.stderr.contains("only an operator"), !checks_clients);
    }
}

#[tokio::test]
async fn output_and_paths_are_kept_from_other_peers() {
    let run = Run::start("actors: { a: { command: 'echo password; SERVER' } }").await;
    run.get("a").path("/reset/token").send().await;
    let has_both = async || {
        let why = run.why("a").await.to_string();
        why.contains("password") && why.contains("GET /reset/token")
    };
    rouse_tests::wait::until("this machine sees both", has_both).await;
    let sidecar = sidecar_for(run.admin()).await;
    for path in ["/actors/a", "/actors?history"] {
        let shown = Call::get(sidecar.port.address, path).send().await.json::<Value>().to_string();
        assert!(
            shown.contains(r#""trigger":"GET""#)
                && !shown.contains("password")
                && !shown.contains("reset"),
            "{shown}"
        );
    }
}
