use rouse_proto::{Reason, v1::Mode};

use super::*;
use crate::replay_header::ReplayHeader;

#[test]
fn the_first_way_to_name_the_actor_wins() {
    let mut keys = json!({"actor": "config", "actor_header": "X-Actor", "hosts": {"A.demo.localhost.": "hosts"}});
    let headers = [HOST, ("x-actor", "header")];
    let route = RouteMetadata { actor: "route".parse().ok(), ..Default::default() };
    assert_eq!(served(admit_on(&route, keys.clone(), &headers)).actor.as_str(), "route");
    for (key, actor) in [("actor", "config"), ("actor_header", "header"), ("hosts", "hosts")] {
        assert_eq!(served(admit(keys.clone(), &headers)).actor.as_str(), actor);
        keys.as_object_mut().unwrap().remove(key);
    }
    assert_eq!(served(admit(keys, &headers)).actor.as_str(), "demo/a");
}

#[test]
fn only_a_request_that_names_no_actor_may_pass() {
    let (keys, other) =
        (json!({"unmatched": "pass", "actor_header": "x-actor"}), (":authority", "x.test"));
    assert_eq!(admit(keys.clone(), &[other, ("x-rouse-hold-ms", "bad")]), Admission::Pass);
    assert_eq!(admit(json!({}), &[other]), Admission::Refuse(Reason::InvalidActor));
    for bad in [&[("x-actor", "a/b/c")][..], &[("x-actor", "a"), ("x-actor", "b")]] {
        assert_eq!(admit(keys.clone(), bad), Admission::Refuse(Reason::InvalidActor));
    }
}

#[test]
fn the_hold_is_the_requests_then_the_routes_then_the_configs() {
    let hold = |route: Option<Millis>, header: (&str, &str)| {
        let route = RouteMetadata { hold: route, ..Default::default() };
        served(admit_on(&route, json!({"hold": "3s", "max_hold": "9s"}), &[HOST, header])).deadline
            - NOW
    };
    assert_eq!(hold(None, ("x", "")), 3000);
    assert_eq!(hold(Some(5000), ("x", "")), 5000);
    assert_eq!(hold(Some(5000), ("x-rouse-hold-ms", "7")), 7);
    assert_eq!(hold(Some(50_000), ("x", "")), 9000);
    assert_eq!(hold(None, ("x-rouse-hold-ms", "99999999999999999999999")), 9000);
    assert_eq!(hold(None, ("grpc-timeout", "1500999u")), 1500);
    assert_eq!(hold(None, ("grpc-timeout", "1H")), 3000);
}

#[test]
fn a_hold_of_zero_nudges_and_a_no_wake_route_does_not() {
    assert_eq!((request_holding(0).mode, request_holding(0).deadline), (Mode::Nudge, NOW + 1000));
    let mode = |wake, path| {
        let (route, keys) =
            (RouteMetadata { wake, ..Default::default() }, json!({"no_wake_paths": ["/health"]}));
        served(admit_on(&route, keys, &[HOST, (":path", path), ("x-rouse-hold-ms", "0")])).mode
    };
    assert_eq!([mode(None, "/healthz"), mode(Some(false), "/")], [Mode::NoWake; 2]);
    assert_eq!([mode(None, "/"), mode(Some(true), "/healthz")], [Mode::Nudge; 2]);
}

#[test]
fn a_body_known_to_exceed_the_buffer_cannot_be_replayed() {
    let keys = json!({"replay": {"listener": "outer", "buffer_bytes": 10}});
    let replayable = |header| served(admit(keys.clone(), &[HOST, header])).replayable;
    assert!(replayable(("content-length", "10")) && replayable(("transfer-encoding", "chunked")));
    assert!(!replayable(("content-length", "11")) && !request_holding(1).replayable);
}

#[test]
fn an_upgrade_can_be_replayed_only_if_it_is_a_get() {
    for method in ["GET", "POST"] {
        let headers = [HOST, (":method", method), ("upgrade", "spdy/3.1")];
        let request = served(admit(json!({"replay": {"listener": "outer"}}), &headers));
        assert_eq!(request.replayable, method == "GET");
    }
}

#[test]
fn only_the_internal_listener_trusts_a_replay_header() {
    let sent =
        ActorRequest { actor: "other/b".parse().unwrap(), waited: true, ..request_holding(700) };
    let replay_header = ReplayHeader::write(&sent, "[::1]:9");
    let headers = [HOST, ("x-rouse-replay", &replay_header), ("x-rouse-hold-ms", "50000")];
    let on = |listener| json!({"replay": {"listener": listener}});

    assert_eq!(served(admit(on("outer"), &headers)).actor.as_str(), "demo/a");
    let failed_address = Some("[::1]:9".into());
    let expected = ActorRequest { replays: 1, replayable: true, failed_address, ..sent };
    assert_eq!(served(admit(on("internal"), &headers)), expected);
    assert_eq!(admit(on("internal"), &[HOST]), Admission::Refuse(Reason::StaleRoute));
}

#[test]
fn no_headers_panic_or_stretch_the_deadline() {
    let names = [
        ":authority",
        ":path",
        "x-actor",
        "x-rouse-hold-ms",
        "grpc-timeout",
        "content-length",
        "x-rouse-replay",
    ];
    let headers = prop::collection::vec((prop::sample::select(names.to_vec()), bytes()), 0..4);
    for_all((headers, any::<bool>()), |(mut headers, named)| {
        if named {
            headers.push((HOST.0, HOST.1.into()));
        }
        let keys = json!({"actor_header": "x-actor", "replay": {"listener": "outer"}});
        match admit_on(&RouteMetadata::default(), keys, &headers) {
            Admission::Serve(request) => {
                assert!((NOW..=NOW + 60_000).contains(&request.deadline));
                assert!(request.grpc_deadline.is_none_or(|end| request.deadline <= end));
            }
            Admission::Refuse(reason) => {
                assert!(matches!(reason, Reason::InvalidActor | Reason::InvalidDeadline));
            }
            Admission::Pass => panic!("nothing passes unless the config says so"),
        }
    });
}
