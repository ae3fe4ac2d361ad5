//! The command line: bad input, and the small commands.

use std::net::TcpListener;

use rouse_tests::{
    certs::Secrets,
    platform::{Platform, Reply},
    ports::Port,
    process::{Finished, filter_module, rouse, run},
    replica::Replica,
};

use serde_json::Value;

use crate::{A, B, C};

fn json_of(finished: &Finished) -> Value {
    serde_json::from_str(&finished.stdout).unwrap()
}

pub async fn run_rouse(words: &[&str]) -> Finished {
    let mut command = rouse(words[0]);
    command.args(&words[1..]);
    run(command).await
}

pub async fn assert_stops(words: &[&str], named: &[&str]) {
    let finished = run_rouse(words).await;
    assert!(!finished.succeeded && finished.stdout.is_empty(), "{words:?}: {}", finished.stdout);
    for word in named {
        assert!(finished.stderr.contains(word), "{words:?} lacks {word:?}: {}", finished.stderr);
    }
    assert!(!finished.stderr.contains("s3cr3t"), "{}", finished.stderr);
}

#[tokio::test]
async fn a_bad_serve_flag_stops_start_up_and_is_named() {
    let (nobody, secrets) = (Port::free(), Secrets::default());
    let (http, substrate) = (format!("http://{nobody}"), format!("substrate://{nobody}"));
    let (junk, taken) = (secrets.put("junk", "junk"), TcpListener::bind("127.0.0.1:0").unwrap());
    let taken = taken.local_addr().unwrap().to_string();
    assert_stops(&["serve"], &["--backend"]).await;
    for (backend, flags, named) in [
        ("ftp://127.0.0.1", &[][..], &["--backend", "http://"][..]),
        ("http://me:s3cr3t@127.0.0.1", &[], &["--backend", "--backend-token-file"]),
        (&http, &["--lease-ttl=11s"], &["--lease-ttl", "10s"]),
        (&http, &["--lease-ttl=2"], &["--lease-ttl"]),
        (&http, &["--max-waiters=0"], &["--max-waiters"]),
        (&http, &["--ready-check=ping"], &["--ready-check", "http:/healthz"]),
        (&http, &["--valkey=mysql://:s3cr3t@127.0.0.1"], &["--valkey", "valkey://"]),
        (&http, &["--valkey-cluster"], &["--valkey-cluster", "seed"]),
        (&http, &["--listen", &taken], &["--listen", "in use"]),
        (&http, &["--listen=127.0.0.1:0", "--admin-listen", &taken], &["--admin-listen", "in use"]),
        (&http, &["--tls-cert", &junk], &["--tls-cert"]),
        (&http, &["--backend-token-file=/nowhere"], &["--backend-token-file", "/nowhere"]),
        (&http, &["--substrate-api=2026-07"], &["--substrate-api", "substrate://"]),
        (&substrate, &["--substrate-api=2026-09"], &["--substrate-api", "2026-08"]),
        (&substrate, &["--backend-ca", &junk], &["--backend-ca"]),
        (&substrate, &["--backend-cert=/nowhere"], &["--backend-cert", "/nowhere"]),
    ] {
        assert_stops(&[&["serve", "--backend", backend], flags].concat(), named).await;
    }
}

#[tokio::test]
async fn a_bad_envoy_config_flag_is_named() {
    let secrets = Secrets::default();
    let (junk, module) = (secrets.put("junk", "junk"), filter_module().display().to_string());
    assert_stops(&["envoy-config", "--wasm=/nowhere"], &["--wasm", "/nowhere"]).await;
    assert_stops(&["envoy-config", "--wasm", &junk], &["--wasm", "not a Wasm module"]).await;
    for (flags, named) in [
        (&["--hold=2m"][..], &["--hold", "--max-hold"][..]),
        (&["--host-pattern=example.com"], &["--host-pattern", "{name}"]),
        (&["--host=example.com"], &["--host", "HOST=ACTOR"]),
        (&["--coordinator=rouse"], &["--coordinator"]),
        (&["--no-wake-path=healthz"], &["--no-wake-path", "/healthz"]),
        (&["--actor-header=Host"], &["--actor-header", "other than host"]),
        (&["--listen=0.0.0.0:9901"], &["--listen", "different ports"]),
        (&["--preset=substrate", "--host=a.test=a"], &["--host", "atespace"]),
        (&["--max-memory=lots"], &["--max-memory"]),
        (&["--tls-cert", &junk, "--tls-key=/nowhere"], &["--tls-"]),
        (&["--preset=substrate"], &["--upstream-ca", "--upstream-cert"]),
    ] {
        assert_stops(&[&["envoy-config", "--wasm", &module], flags].concat(), named).await;
    }
}

#[tokio::test]
async fn every_serve_flag_has_a_variable_and_help_hides_their_secrets() {
    let mut help = rouse("serve");
    help.arg("--help").env("ROUSE_VALKEY", "valkey://:s3cr3t@127.0.0.1");
    let help = run(help).await.stdout;
    assert!(!help.contains("s3cr3t"));
    for flag in flags_in(&help) {
        let variable = format!("env: ROUSE_{}", flag[2..].to_uppercase().replace('-', "_"));
        assert!(help.contains(&variable), "{flag}");
    }

    let (platform, mut serve) = (Platform::start(), rouse("serve"));
    serve.env("ROUSE_BACKEND", platform.url()).env("ROUSE_NODE_ID", "from-the-environment");
    let replica = Replica::start_as(serve, &[] as &[&str]).await;
    assert_eq!(replica.status().await["node"], "from-the-environment");
}

fn flags_in(help: &str) -> Vec<&str> {
    let first_words = help.lines().filter_map(|line| line.split_whitespace().next());
    let flags: Vec<_> = first_words.filter(|word| word.starts_with("--")).collect();
    assert!(!flags.is_empty(), "{help}");
    flags
}

#[tokio::test]
async fn the_manual_has_every_reason() {
    for reason in rouse_proto::Reason::ALL {
        let row = format!("| `{reason}` | {} |", reason.http_status());
        assert!(include_str!("../../../docs/reference/refusals.md").contains(&row), "{row}");
        assert!(include_str!("../../../docs/runbook.md").contains(&format!("## {reason}\n")));
    }
}

#[tokio::test]
async fn the_envoy_config_is_the_same_as_json() {
    let words = ["envoy-config", "--wasm=/filter.wasm", "--skip-file-checks", "--access-log=/log"];
    let yaml: Value = serde_norway::from_str(&run_rouse(&words).await.stdout).unwrap();
    assert_eq!(json_of(&run_rouse(&[&words[..], &["--json"]].concat()).await), yaml);
}

#[tokio::test]
async fn a_command_that_is_typed_from_habit_gets_the_one_that_was_meant() {
    assert_stops(&["stop", "notes"], &["rouse sleep"]).await;
    assert_stops(&["start"], &["rouse run", "rouse wake"]).await;
    assert_stops(&["reload"], &["save"]).await;
}

#[tokio::test]
async fn version_and_completions() {
    let version = run_rouse(&["--version"]).await.stdout;
    assert_eq!(version.trim(), concat!("rouse ", env!("CARGO_PKG_VERSION")));
    for shell in ["bash", "zsh", "fish"] {
        assert!(run_rouse(&["completions", shell]).await.stdout.contains("lease-ttl"));
    }
}

#[tokio::test]
async fn wake_wakes_an_actor_or_says_why_not() {
    let platform = Platform::start();
    let replica = Replica::start(&["--backend", &platform.url()]).await;
    let coordinator = format!("--coordinator={}", replica.listen);
    let woke = run_rouse(&["wake", A, &coordinator]).await;
    assert!(
        woke.stdout.contains(&platform.host(A).unwrap().address.to_string()),
        "{}",
        woke.stderr
    );

    platform.on_resume(B, Reply::LOCKED);
    assert_stops(&["wake", B, &coordinator, "--hold=500ms"], &["actor_locked"]).await;
    let refused = run_rouse(&["wake", B, &coordinator, "--hold=500ms", "--json"]).await;
    assert_eq!((refused.succeeded, &json_of(&refused)["reason"]), (false, &"actor_locked".into()));
    let running = json_of(&run_rouse(&["wake", A, &coordinator, "--json"]).await);
    assert_eq!(running["address"], platform.host(A).unwrap().address.to_string());

    platform.on_resume(C, Reply::Stall);
    assert_stops(&["wake", C, &coordinator, "--hold=1ms"], &["resume_in_progress"]).await;
    platform.until_resumes(C, 1).await;
    assert_stops(&["wake", "a/b/c", &coordinator], &["space/name"]).await;
    let nobody = Port::free().to_string();
    assert_stops(&["wake", A, "--coordinator", &nobody], &["--coordinator", "refused"]).await;
    assert_stops(&["status", "--admin", &nobody], &["--admin", "refused"]).await;
}

#[tokio::test]
async fn grpc_reflection_lists_the_service() {
    use tonic_reflection::pb::v1::{
        ServerReflectionRequest, ServerReflectionResponse,
        server_reflection_request::MessageRequest,
    };
    let replica = Replica::start(&["--backend", &Platform::start().url()]).await;
    let client = rouse_tests::grpc::GrpcClient::connect(replica.listen.address, "rouse").await;
    let message_request = Some(MessageRequest::ListServices(String::new()));
    let request = ServerReflectionRequest { message_request, ..Default::default() };
    let path = "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo";
    let listed = client.unary::<_, ServerReflectionResponse>(path, request).await.unwrap();
    assert!(format!("{listed:?}").contains("rouse.v1.Coordinator"));
}
