//! Every kind of generated config, on the oldest and the newest Envoy that Rouse supports.

use std::fs;

use rouse_tests::{
    certs::{Authority, Secrets},
    envoy::Bootstrap,
    process::{run, tool},
};

#[tokio::test]
async fn every_config_is_valid_with_no_warning() {
    let (authority, files) = (Authority::default(), Secrets::default());
    let (ca, own) =
        (files.put("ca", &authority.pem()), files.put("own", &authority.issue().bundle()));
    let upstream = ["--upstream-ca", &ca, "--upstream-cert", &own];
    let mut configs = Vec::new();
    for flags in [
        &[][..],
        &["--json", "--trusted-hops=0", "--access-log=access.log", "--actor-header=x-actor"],
        &["--coordinator=localhost:7400", "--trusted-hops=2", "--cached-routes=0"],
        &[
            &["--tls-cert", &own, "--coordinator-ca", &ca, "--coordinator-cert", &own],
            &upstream[..],
        ]
        .concat(),
        &[&["--preset=substrate"], &upstream[..]].concat(),
        &["--preset=substrate", "--substrate-api=2026-07"],
        &[
            &[
                "--preset=substrate",
                "--substrate-api=v1",
                "--connect-listen=127.0.0.1:1",
                "--metrics-listen=[::]:2",
            ],
            &["--tls-cert", &own, "--tls-client-ca", &ca, "--tls-client-uri=spiffe://a/b"][..],
            &upstream,
        ]
        .concat(),
        &["--directory", "--waiting-page", "--cors-origin=*"],
        &["--tcp=127.0.0.1:1=db:sql", "--path-pattern=/s/{name}", "--pass-header=x-user"],
    ] {
        configs.push((format!("{flags:?}"), Bootstrap::generate(&[], flags).await));
    }
    configs.push(("own-config.yaml".into(), Bootstrap::own(&[([127, 0, 0, 1], 7400).into()])));

    for (name, config) in &configs {
        fs::write(config.path("envoy.yaml"), &config.yaml).unwrap();
        for version in ["envoy-oldest", "envoy"] {
            let mut envoy = tool(version);
            envoy.current_dir(config.folder.path());
            envoy.args([
                "--mode",
                "validate",
                "--log-level",
                "warn",
                "--config-path",
                "envoy.yaml",
            ]);
            let finished = run(envoy).await;
            assert!(
                finished.succeeded && finished.stderr.is_empty(),
                "{version} {name}: {}",
                finished.stderr
            );
        }
    }
}
