//! Every kind of generated config, on the oldest and the newest minor version that Rouse supports.

use std::fs;

use rouse_tests::{
    certs::{Authority, Secrets},
    envoy::Bootstrap,
    process::{run, tool},
    run::Folder,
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
        // Otherwise the config would use what only this machine's own Envoy may have.
        let portable = [flags, &["--skip-file-checks"]].concat();
        configs.push((format!("{flags:?}"), Bootstrap::generate(&[], &portable).await));
    }
    configs.push(("own-config.yaml".into(), Bootstrap::own(([127, 0, 0, 1], 7400).into())));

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

#[tokio::test]
async fn rouse_run_refuses_a_patch_release_with_known_holes_and_says_why() {
    for (name, version) in [("envoy-oldest", "1.37.0"), ("envoy-oldest-native", "1.38.2")] {
        let folder = Folder::default();
        let mut command = folder.rouse(&["run", "--listen=127.0.0.1:0", "--envoy"]);
        command.arg(tool(name).get_program()).args(["--", "true"]);
        let refused = run(command).await;
        let says_why = [version, "1.38.4", "CVE-2026-73548"]
            .iter()
            .all(|words| refused.stderr.contains(words));
        assert!(!refused.succeeded && says_why, "{}", refused.stderr);
    }
}
