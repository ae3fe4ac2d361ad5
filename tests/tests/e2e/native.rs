//! What is particular to the native filter. `make test-native` runs the other tests on it.

use std::{fs, process::Command};

use futures_util::future::join_all;
use rouse_proto::Reason;
use rouse_tests::{
    client::assert_all_served,
    envoy::Bootstrap,
    platform::Reply,
    process::{in_repository, rouse, run, tool},
    run::Folder,
    stack::Plan,
};

use crate::A;

#[tokio::test]
async fn all_of_envoys_workers_share_one_route() {
    let plan =
        Plan { replicas: 1, envoy: &["--filter=native"], envoy_workers: 4, ..Plan::default() };
    let stack = plan.start().await;
    stack.platform.script(A, |script| script.route_ttl_ms = 60_000);
    stack.get(A).send().await.assert_served_by(A);
    for reply in join_all((0..200).map(|_| stack.get(A).send())).await {
        reply.assert_served_by(A);
    }
    stack.envoy.until_sample(r#"rouse_filter_requests{outcome="cached"} 200"#).await;
    assert!(!stack.envoy.admin("/stats/prometheus").await.contains("wasmcustom"));
}

#[tokio::test]
async fn a_held_upload_may_end_anywhere_near_a_buffers_limit() {
    let stack = Plan { envoy: &["--filter=native"], ..Plan::default() }.start().await;
    stack.platform.on_resume(A, Reply::Stall);
    let near = |limit: usize| (0..12).map(move |step| limit - 8_000 + step * 8_001);
    let sizes: Vec<_> = [256 << 10, 1 << 20].into_iter().flat_map(near).collect();
    let calls: Vec<_> =
        sizes.iter().map(|size| stack.get(A).post(vec![0; *size]).start()).collect();
    stack.until_waiters(calls.len()).await;
    // One that has waited out its hold shows that the others' bodies have had time to come.
    stack.get(A).hold(500).send().await.assert_refused(Reason::ResumeInProgress);
    stack.platform.on_resume(A, Reply::Normal);
    assert_all_served(calls, A).await;
}

#[tokio::test]
async fn it_loads_in_the_oldest_envoy_for_it_and_in_the_newest() {
    let config = Bootstrap::generate(&[], &["--filter=native", "--tcp=127.0.0.1:1=db"]).await;
    fs::write(config.path("envoy.yaml"), &config.yaml).unwrap();
    for version in ["envoy-oldest-native", "envoy"] {
        let mut envoy = tool(version);
        envoy.args(["--mode", "validate", "--log-level", "warn", "--config-path"]);
        envoy.arg(config.path("envoy.yaml"));
        let finished = run(envoy).await;
        let is_harmless = |line: &str| version != "envoy" && line.contains("ABI version");
        assert!(
            finished.succeeded && finished.stderr.lines().all(is_harmless),
            "{}",
            finished.stderr
        );
    }
}

#[tokio::test]
async fn an_old_envoy_or_a_missing_module_is_named() {
    let (old, folder) = (tool("envoy-oldest").get_program().to_owned(), Folder::default());
    let config = |flags: &[&str]| {
        let mut command = rouse("envoy-config");
        command.arg("--filter=native").args(flags);
        command
    };
    let (mut for_old, mut run_on_old) = (config(&[]), folder.rouse(&["run", "--filter=native"]));
    for_old.env("ENVOY_BIN", &old);
    run_on_old.arg("--envoy").arg(&old).args(["--", "true"]);
    let mut copy = Command::new("cp");
    copy.arg(in_repository("dist/rouse")).arg(folder.path("rouse"));
    assert!(run(copy).await.succeeded);
    let mut alone = Command::new(folder.path("rouse"));
    alone.args(["envoy-config", "--filter=native"]);
    let wasm = format!("--module={}", in_repository("dist/rouse_filter.wasm").display());
    for (command, words) in [
        (for_old, "needs Envoy 1.38 or later"),
        (run_on_old, "is 1.37.0"),
        (alone, "librouse_filter.so is in neither"),
        (config(&["--module=/nowhere"]), "--module /nowhere"),
        (config(&[&wasm]), "is not a shared library"),
    ] {
        let finished = run(command).await;
        assert!(!finished.succeeded && finished.stderr.contains(words), "{}", finished.stderr);
    }
}
