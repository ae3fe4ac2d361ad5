//! These tests cover what keeps one client's login and address from another.

use rouse_proto::v1::{Route, wake_response::Outcome};
use serde_json::json;

use super::{HOST, mock::Envoy, parse_config};
use crate::{lookalikes::is_lookalike, replay_header::ReplayHeader};

#[test]
fn a_connection_login_gets_its_clients_own_pool_also_from_the_cache_and_in_a_replay() {
    let mut envoy = Envoy::with(json!({"replay": {"listener": "outer"}}));
    envoy.request(&[HOST]);
    envoy.answer(Some(Outcome::Route(Route {
        address: "10.0.0.1:80".into(),
        valid_ms: 60_000,
        ..Route::default()
    })));
    // A login waits for Envoy to take note of a new address.
    envoy.pass(200);
    for (connection, credentials, is_private) in [
        (7, "NTLM TlRM", true),
        (8, "Basic YTpi", false),
        (9, "Basic YTpi, nEgOtIaTe YQ==", true),
        (9, "Bearer negotiate", false),
    ] {
        envoy.record().connection = connection;
        let id = envoy.request(&[HOST, ("authorization", credentials)]);
        let stream = envoy.stream(id);
        let own_pool = format!("http/1.1,rouse-client-{connection}");
        assert_eq!(stream.upstream_state[2..], [own_pool][..usize::from(is_private)]);
        let replay_header =
            ReplayHeader::parse(stream.request["x-rouse-replay"].as_bytes()).unwrap();
        assert_eq!(replay_header.into_replay(0).client, is_private.then_some(connection));
    }
}

#[test]
fn only_a_name_that_reads_as_one_of_the_gateways_own_is_a_lookalike() {
    let config =
        parse_config(json!({"actor_header": "x_sandbox", "pass_header": ["x-user"]})).unwrap();
    for name in [
        "x_real_ip",
        "x~real~ip",
        "x-forwarded_user",
        "x_rouse_replay",
        "transfer_encoding",
        "x_user",
        "x.sandbox",
    ] {
        assert!(is_lookalike(name, &config), "{name}");
    }
    for name in ["api_key", "x_sandbox", "x_real_ip_v2", "x_custom"] {
        assert!(!is_lookalike(name, &config), "{name}");
    }
}
