//! These tests cover the choice among a route's addresses.

use std::collections::BTreeMap;

use rouse_proto::v1::{Route, wake_response::Outcome};
use serde_json::json;

use super::{HOST, mock::Envoy};

const PODS: [&str; 3] = ["10.0.0.1:80", "10.0.0.2:80", "10.0.0.3:80"];

fn route(pods: &[&str], is_sticky: bool) -> Option<Outcome> {
    let other_addresses = pods[1..].iter().map(ToString::to_string).collect();
    let address = pods[0].into();
    Some(Outcome::Route(Route {
        address,
        other_addresses,
        is_sticky,
        valid_ms: 60_000,
        ..Route::default()
    }))
}

fn with_route(pods: &[&str], is_sticky: bool) -> Envoy {
    let mut envoy = Envoy::with(json!({"replay": {"listener": "outer"}}));
    envoy.request(&[HOST]);
    envoy.answer(route(pods, is_sticky));
    envoy
}

fn send(envoy: &mut Envoy, headers: &[(&str, &str)]) -> String {
    let id = envoy.request(&[&[HOST], headers].concat());
    envoy.stream(id).upstream.unwrap().0
}

#[test]
fn cached_requests_are_spread_evenly_but_a_connections_login_stays_in_one_place() {
    let (mut envoy, mut counts) = (with_route(&PODS, false), BTreeMap::<_, u32>::new());
    (0..900).for_each(|_| *counts.entry(send(&mut envoy, &[])).or_default() += 1);
    assert!(
        counts.len() == 3 && counts.values().all(|count| (250..350).contains(count)),
        "{counts:?}"
    );
    // A login waits for Envoy to take note of new addresses.
    envoy.pass(200);
    let logins: Vec<_> =
        (0..20).map(|_| send(&mut envoy, &[("authorization", "NTLM TlRM")])).collect();
    assert!(logins.iter().all(|address| *address == logins[0]));
}

#[test]
fn a_sticky_client_moves_only_when_its_own_pod_goes_whatever_the_routes_order() {
    let pods_of_clients = |pods: &[&str]| {
        let mut envoy = with_route(pods, true);
        let from = |client: u16| {
            envoy.record().client_address = format!("[fd00::{client}]:{}", 1000 * pods.len());
            send(&mut envoy, &[])
        };
        (0..60).map(from).collect::<Vec<_>>()
    };
    let (before, after) = (pods_of_clients(&PODS), pods_of_clients(&[PODS[1], PODS[0]]));
    assert!(PODS.iter().all(|pod| before.iter().any(|chosen| chosen == pod)));
    assert!(before.iter().zip(&after).all(|(before, after)| before == after || before == PODS[2]));
}

#[test]
fn a_replay_avoids_the_address_that_turned_it_away() {
    let mut outer = with_route(&PODS[..2], false);
    let mut internal = Envoy::with(json!({"replay": {"listener": "internal"}}));
    for _ in 0..20 {
        let first = outer.request(&[HOST]);
        let sent = outer.stream(first);
        let replay = internal.request(&[HOST, ("x-rouse-replay", &sent.request["x-rouse-replay"])]);
        internal.answer(route(&PODS[..2], false));
        assert_ne!(internal.stream(replay).upstream.unwrap().0, sent.upstream.unwrap().0);
    }
}
