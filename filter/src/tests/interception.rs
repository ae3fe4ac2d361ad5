//! These tests cover intercepted calls, whose actor comes from their port and whose caller is checked.

use rouse_proto::v1::{ResolveResponse, Route, wake_response::Outcome};
use serde_json::json;

use super::{
    directory::{entry, resolve},
    mock::Envoy,
    parse_config,
};

fn call(envoy: &mut Envoy, target: &str) -> u32 {
    envoy.request(&[(":authority", "other.demo.localhost"), ("x-rouse-target", target)])
}

/// Returns a gateway that has a cached route, and has admitted one caller to it.
fn gateway() -> Envoy {
    let config = json!({"directory": true, "target_header": "intercepted_call", "replay": {"listener": "outer"}});
    let mut envoy = Envoy::with(config);
    call(&mut envoy, "20000 10.0.0.7");
    resolve(&mut envoy, Some(ResolveResponse { port: "9000".into(), ..entry(1, "shop/api") }));
    let route = Route { address: "10.0.0.1:80".into(), valid_ms: 60_000, ..Route::default() };
    let wake = envoy.answer(Some(Outcome::Route(route))).message;
    assert_eq!((&*wake.actor, &*wake.port), ("shop/api", "9000"));
    envoy
}

#[test]
fn a_cached_route_serves_only_a_caller_that_has_been_admitted() {
    let mut envoy = gateway();
    let known = call(&mut envoy, "20000 10.0.0.7");
    assert!(envoy.stream(known).upstream.is_some());
    assert!(!envoy.stream(known).request.contains_key("x-rouse-target"));
    let stranger = call(&mut envoy, "20000 10.0.0.8");
    resolve(&mut envoy, Some(ResolveResponse { is_denied: true, ..entry(1, "") }));
    for (stream, reason) in [
        (stranger, "actor_denied"),
        (call(&mut envoy, "20000 10.0.0.8"), "actor_denied"),
        (call(&mut envoy, "20000"), "invalid_actor"),
        (call(&mut envoy, ""), "invalid_actor"),
    ] {
        assert_eq!(envoy.stream(stream).refusal.as_deref(), Some(reason));
    }
    assert!(envoy.record().calls.is_empty());
}

#[test]
fn an_admission_is_renewed_beside_the_calls_and_is_never_used_once_it_is_stale() {
    let mut envoy = gateway();
    for _ in 0..4 {
        envoy.pass(500);
        let stream = call(&mut envoy, "20000 10.0.0.7");
        assert!(!envoy.stream(stream).is_paused);
        envoy.pass(10);
        resolve(&mut envoy, Some(ResolveResponse { port: "9000".into(), ..entry(1, "shop/api") }));
    }
    envoy.pass(1000);
    let stream = call(&mut envoy, "20000 10.0.0.7");
    for _ in 0..3 {
        resolve(&mut envoy, None);
        envoy.pass(300);
    }
    assert!(envoy.stream(stream).is_paused && envoy.stream(stream).upstream.is_none());
}

#[test]
fn the_header_means_nothing_to_any_other_listener() {
    let mut envoy = Envoy::with(json!({}));
    call(&mut envoy, "20000 10.0.0.7");
    assert_eq!(envoy.record().calls[0].message.actor, "demo/other");
    assert!(
        parse_config(json!({"target_header": "intercepted_call"}))
            .unwrap_err()
            .contains("directory")
    );
}
