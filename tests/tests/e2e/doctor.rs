//! `rouse doctor`.

use rouse_tests::{
    platform::{Platform, Reply},
    ports::Port,
    valkey::{Valkey, start_cluster},
    wait::until,
};
use serde_json::json;

use crate::{A, cli::run_rouse, store_faults::add_user};

pub async fn assert_finds(flags: &[&str], advice: &[&str]) {
    let finished = run_rouse(&[&["doctor"], flags].concat()).await;
    let is_it =
        |line: &str| line.starts_with("FAIL") && advice.iter().all(|word| line.contains(word));
    assert!(
        !finished.succeeded && finished.stdout.lines().any(is_it),
        "{advice:?}: {}",
        finished.stdout
    );
    assert!(!finished.stdout.contains("s3cr3t"));
}

#[tokio::test]
async fn a_sound_deployment_passes_and_is_left_clean() {
    let (platform, valkey) = (Platform::start(), Valkey::start(&[]).await);
    let url = add_user(&valkey, &[]).await;
    let finished =
        run_rouse(&["doctor", "--valkey", &url, "--backend", &platform.url(), "--actor", A]).await;
    assert!(finished.succeeded && finished.stdout.contains("idempotent"), "{}", finished.stdout);
    assert_eq!(platform.resumes(A).len(), 2);
    let keys: Vec<String> = valkey.ask(&["KEYS", "*"]).await;
    assert!(keys.iter().all(|key| key.ends_with(":ended")), "{keys:?}");
    until("the marks of ended leases expire", async || valkey.ask::<u32>(&["DBSIZE"]).await == 0)
        .await;
}

#[tokio::test]
async fn each_missing_permission_is_named() {
    let valkey = Valkey::start(&[]).await;
    for command in [
        "evalsha",
        "get",
        "set",
        "del",
        "pttl",
        "time",
        "scan",
        "info",
        "ssubscribe",
        "spublish",
        "pubsub",
    ] {
        let url = add_user(&valkey, &[&format!("-{command}")]).await;
        assert_finds(&["--valkey", &url], &["ACL", command]).await;
    }
    for (rule, advice) in [
        ("resetchannels", "channel"),
        ("resetkeys", "key"),
        ("-sunsubscribe", "SUNSUBSCRIBE"),
        ("off", "password"),
    ] {
        assert_finds(&["--valkey", &add_user(&valkey, &[rule]).await], &[advice]).await;
    }
}

#[tokio::test]
async fn a_valkey_that_is_missing_or_of_the_other_kind_is_named() {
    let (nobody, single, cluster) =
        (Port::free(), Valkey::start(&[]).await, start_cluster(0).await);
    assert_finds(&["--valkey", &format!("valkey://{nobody}")], &["refused", "--valkey"]).await;
    assert_finds(&["--valkey", &cluster[0].url()], &["add --valkey-cluster"]).await;
    assert_finds(&["--valkey", &single.url(), "--valkey-cluster"], &["remove --valkey-cluster"])
        .await;
    for node in &cluster {
        add_user(node, &[]).await;
    }
    let sound =
        run_rouse(&["doctor", "--valkey", &add_user(&cluster[0], &[]).await, "--valkey-cluster"])
            .await;
    assert!(sound.succeeded, "{}", sound.stdout);
}

#[tokio::test]
async fn a_backend_that_breaks_the_api_is_told_what_to_change() {
    let platform = Platform::start();
    let flags = ["--backend", &platform.url(), "--actor", A];
    platform.on_resume(A, Reply::Body(r#"{"addr": "127.0.0.1:1"}"#.into()));
    assert_finds(&flags, &["`address`", "docs/reference/backend-api.md"]).await;

    let elsewhere = platform.run("demo/elsewhere").address;
    platform.on_resume(A, Reply::Body(format!(r#"{{"address": "{elsewhere}"}}"#)));
    assert_finds(&flags, &["record the actor before /resume answers"]).await;

    platform.kill().await;
    assert_finds(&flags, &["refused", "--backend"]).await;
}

#[tokio::test]
async fn the_findings_come_as_json_too() {
    let platform = Platform::start();
    let flags = ["doctor", "--json", "--backend", &platform.url()];
    for is_sound in [true, false] {
        let finished = run_rouse(&flags).await;
        let report: serde_json::Value = serde_json::from_str(&finished.stdout).unwrap();
        assert_eq!((finished.succeeded, &report["ok"]), (is_sound, &is_sound.into()));
        assert_eq!(report["checks"][0]["problem"].is_null(), is_sound, "{report}");
        platform.script_all(|script| script.lookup = Reply::Status(500, ""));
    }
}

#[tokio::test]
async fn ports_context_and_an_actors_own_ready_check_are_examined() {
    let platform = Platform::start();
    let ports = json!({"ide": platform.run("the/ide").address, "bad": "nowhere"});
    platform
        .script(A, |script| script.extra = json!({"named_ports": ports, "ready_check": "ping"}));
    let flags = ["--backend", &platform.url(), "--actor", A, "--context=X-User=ann"];
    let finished = run_rouse(&[&["doctor"], &flags[..]].concat()).await;
    let failed: Vec<_> = finished.stdout.lines().filter(|line| line.starts_with("FAIL")).collect();
    assert!(matches!(failed[..], [line] if line.contains("named_ports.bad")), "{failed:?}");
    assert!(finished.stdout.contains("port `ide`") && finished.stderr.contains("`ready_check`"));
    assert_eq!(platform.resumes(A)[0].context, json!({"x-user": "ann"}));
}
