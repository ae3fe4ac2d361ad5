//! Nothing of one client reaches another, and no client can say where it comes from.

use std::collections::HashMap;

use axum::body::Body;
use base64::prelude::*;
use http::Response;
use parking_lot::Mutex;
use rouse_tests::{
    certs::Authority,
    client::Call,
    envoy::{Bootstrap, actors_cluster, connection_manager, edit_filter, first_listener, socket},
    platform::Platform,
    ports::Port,
    process::{rouse, run, tool},
    replica::Replica,
    server::{Peer, Server, header},
    stack::{Plan, Stack},
};
use serde_json::{Value, json};

use crate::A;

/// Starts a server that logs connections in by NTLM's three messages, as IIS does. It answers with
/// the user that the connection has.
fn start_ntlm_server(port: &Port) -> Server {
    let last_messages = Mutex::new(HashMap::new());
    Server::start(port.address, None, move |request| {
        let peer = request.extensions().get::<Peer>().unwrap().address;
        let token = header(request.headers(), "authorization").split(' ').nth(1);
        let message = token.map(|token| BASE64_STANDARD.decode(token).unwrap()[8]);
        let challenge =
            [&b"NTLMSSP\0\x02\0\0\0"[..], &[0; 8], &[1, 0x82, 0, 0], b"12345678"].concat();
        let mut last_messages = last_messages.lock();
        let last = last_messages.entry(peer).or_insert(0);
        let (status, offer, user) = match (*last, message) {
            (_, Some(1)) => (401, format!("NTLM {}", BASE64_STANDARD.encode(challenge)), ""),
            (1, Some(3)) | (3, None) => (200, "NTLM".into(), "ann"),
            _ => (401, "NTLM".into(), ""),
        };
        *last = if status == 200 { 3 } else { message.filter(|kind| *kind == 1).unwrap_or(0) };
        let response = Response::builder().status(status).header("www-authenticate", offer);
        std::future::ready(response.body(Body::from(user)).ok())
    })
}

#[tokio::test]
async fn a_login_that_binds_its_connection_works_and_stays_with_its_client() {
    let stack = Plan { envoy: &["--actor-keep-alive=1m"], ..Plan::default() }.start().await;
    let (dead, port) = (Port::free(), Port::free());
    let _server = start_ntlm_server(&port);
    let log_in = async || {
        let mut curl = tool("curl");
        curl.args(["--silent", "--show-error", "--ntlm", "--user", "ann:secret"]);
        curl.args([
            "--header",
            "host: a.demo.localhost",
            &format!("http://{}/", stack.envoy.address),
        ]);
        let logged_in = run(curl).await;
        assert_eq!(logged_in.stdout, "ann", "{}", logged_in.stderr);
    };
    let old = start_ntlm_server(&dead);
    stack.platform.place(A, dead.address, true);
    log_in().await;
    // The next login is replayed, since the cached address has closed by then.
    old.kill().await;
    stack.envoy.until_stat("cluster.actors_http1.upstream_cx_active", 0).await;
    stack.platform.place(A, port.address, true);

    for _ in 0..5 {
        log_in().await;
        let stranger = stack.get(A).send().await;
        assert_eq!((stranger.status, stranger.text().as_str()), (401, ""));
    }
    stack.envoy.until_stat("wasmcustom.rouse.filter.replays", 1).await;
}

#[tokio::test]
async fn only_logins_of_that_kind_leave_the_shared_pool() {
    let stack = Plan { envoy: &["--actor-keep-alive=1m"], ..Plan::default() }.start().await;
    let peer_for = async |name, value: &str| {
        stack.get(A).header(name, value).send().await.assert_served_by(A).peer
    };
    let shared = peer_for("accept", "*/*").await;
    assert_eq!(peer_for("authorization", "Bearer ntlm").await, shared);
    let mut peers = vec![shared];
    for (name, value) in [
        ("authorization", "Negotiate YQ=="),
        ("authorization", "negotiate YQ=="),
        ("proxy-authorization", "NTLM YQ=="),
    ] {
        let peer = peer_for(name, value).await;
        assert!(!peers.contains(&peer), "{name}: {value}");
        peers.push(peer);
    }
}

#[tokio::test]
async fn a_header_that_a_server_could_take_for_the_gateways_own_is_removed() {
    let stack = Plan { envoy: &["--actor-header=x-actor"], ..Plan::default() }.start().await;
    stack.platform.script(A, |script| script.route_ttl_ms = 60_000);
    let forged = [
        "x_real_ip",
        "x.real.ip",
        "x-forwarded_for",
        "x_forwarded_proto",
        "x_rouse_replay",
        "x_envoy_internal",
        "x_actor",
    ];
    for path in ["held", "cached", "replayed"] {
        if path == "replayed" {
            stack.platform.suspend(A).await;
        }
        let call = forged.iter().fold(stack.get(A), |call, name| call.header(name, "forged"));
        let headers = call.header("api_key", "kept").send().await.assert_served_by(A).headers;
        assert!(headers.values().all(|value| value != "forged"), "{path}: {headers:?}");
        assert_eq!(headers["api_key"], "kept");
    }
}

#[tokio::test]
async fn a_public_listener_believes_no_forwarding_header_unless_it_is_told_to() {
    let printed = async |flags: &[&str]| {
        let mut command = rouse("envoy-config");
        command.arg("--json").args(flags);
        serde_json::from_str::<Value>(&run(command).await.stdout).unwrap()
    };
    let hops = |config: &mut Value| {
        connection_manager(first_listener(config))["xff_num_trusted_hops"].take()
    };
    assert_eq!(hops(&mut printed(&["--listen=[::1]:80"]).await), Value::Null);
    assert_eq!(hops(&mut printed(&["--listen=[::]:80", "--trusted-hops=2"]).await), 2);
    let parts = printed(&["--listen=0.0.0.0:80", "--parts"]).await;
    assert!(parts["connection_manager"].get("use_remote_address").is_none());
    assert_eq!(parts["connection_manager"]["delayed_close_timeout"], "0s");

    // The config is the one for a public address, moved to loopback.
    let stack = Stack::start().await;
    let coordinator = format!("--coordinator={}", stack.replicas[0].listen);
    let (mut config, bootstrap) =
        (printed(&["--listen=0.0.0.0:80", &coordinator]).await, Bootstrap::empty());
    first_listener(&mut config)["address"] = socket(bootstrap.listen.address);
    config["admin"]["address"] = socket(bootstrap.admin.address);
    let envoy = Bootstrap { yaml: config.to_string(), ..bootstrap }.start().await;
    let names = rouse_proto::FORWARDING_HEADERS.into_iter().chain(["x-forwarded-proto"]);
    let call = names.fold(envoy.get(A), |call, name| call.header(name, "203.0.113.9"));
    let headers = call.send().await.assert_served_by(A).headers;
    assert!(headers.values().all(|value| !value.contains("203.0.113.9")), "{headers:?}");
}

#[tokio::test]
async fn two_configs_that_share_a_cache_each_name_the_server_their_own_way() {
    let authority = Authority::default();
    let platform = Platform::with_tls(None, Some(authority.issue().server_tls(&[])));
    platform.script(A, |script| script.route_ttl_ms = 60_000);
    let (replica, second) = (Replica::start(&["--backend", &platform.url()]).await, Port::free());
    let bootstrap = Bootstrap::own(replica.listen.address).edit(|config| {
        let context = "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext";
        let common = json!({"tls_params": {"tls_maximum_protocol_version": "TLSv1_3"}});
        actors_cluster(config)["transport_socket"] =
            json!({"name": "tls", "typed_config": {"@type": context, "sni": "own.test", "common_tls_context": common}});
        edit_filter(first_listener(config), |filter| filter["pool_key"] = Value::Null);
        let mut keeping = first_listener(config).clone();
        (keeping["name"], keeping["address"]) = ("keeping".into(), socket(second.address));
        edit_filter(&mut keeping, |filter| filter["keep_sni"] = true.into());
        config["static_resources"]["listeners"].as_array_mut().unwrap().push(keeping);
    });
    let envoy = bootstrap.start().await;
    for _ in 0..2 {
        for (address, name) in [(envoy.address, "a.demo"), (second.address, "own.test")] {
            let echo = Call::new(address, "a.demo.localhost").send().await.assert_served_by(A);
            assert_eq!(echo.server_name.unwrap(), name);
        }
    }
    envoy.until_sample(r#"{outcome="cached"} 3"#).await;
}
