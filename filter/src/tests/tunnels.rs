//! These tests cover when an open tunnel counts as use, wakes its actor, or is closed.

use rouse_proto::v1::{
    Mode, ReportResponse,
    TunnelRule::{self, Asleep, Close, KeepAwake, MayBeQuiet},
};

use super::{frames::frame, mock::Envoy, *};
use crate::{
    host::StreamId,
    tunnels::Sender::{self, Actor, Client},
};

const DATA: u8 = 0x81;
const CLOSE: u8 = 0x88;
const PING: u8 = 0x89;

fn open_websocket(envoy: &mut Envoy, status: &str) -> StreamId {
    let id = envoy.request(&[HOST, (":method", "GET"), ("upgrade", "websocket")]);
    envoy.answer(Some(Outcome::Route(awake())));
    envoy.respond(id, &[(":status", status)]);
    id
}

/// Lets three seconds pass under a rule, and returns whether the actor was reported in use in the last.
fn is_in_use_under(envoy: &mut Envoy, rule: Option<TunnelRule>) -> bool {
    let mut step = || {
        envoy.pass(100);
        envoy.answer_reviews(rule);
        !envoy.answer_reports(true).is_empty()
    };
    Vec::from_iter((0..30).map(|_| step()))[20..].contains(&true)
}

/// Returns a WebSocket to an actor that has been paused under it.
fn paused() -> (Envoy, StreamId) {
    let mut envoy = Envoy::with(json!({"watch_tunnels": true}));
    let id = open_websocket(&mut envoy, "101");
    assert!(!is_in_use_under(&mut envoy, Some(MayBeQuiet)));
    assert!(!is_in_use_under(&mut envoy, Some(Asleep)));
    assert!(!envoy.record().is_ticking, "a paused actor's tunnel costs nothing");
    (envoy, id)
}

/// Sends a frame, and returns the modes of the calls that are then under way.
fn send(envoy: &mut Envoy, id: StreamId, sender: Sender, first_byte: u8) -> Vec<Mode> {
    envoy.send(id, sender, &frame(sender, first_byte, 3));
    modes(envoy)
}

fn modes(envoy: &Envoy) -> Vec<Mode> {
    envoy.record().calls.iter().map(|call| call.message.mode()).collect()
}

#[test]
fn a_tunnel_counts_as_use_unless_the_latest_rule_lets_it_be_quiet() {
    let envoy = &mut Envoy::with(json!({"watch_tunnels": true}));
    let id = open_websocket(envoy, "101");
    for (rule, is_in_use) in [
        (None, true),
        (Some(KeepAwake), true),
        (Some(MayBeQuiet), false),
        (None, false),
        (Some(KeepAwake), true),
    ] {
        assert_eq!(is_in_use_under(envoy, rule), is_in_use, "{rule:?}");
    }
    envoy.end(id);
    assert!(!is_in_use_under(envoy, None) && !envoy.record().is_ticking);
}

#[test]
fn a_tunnel_that_is_not_watched_or_not_accepted_counts_as_use_under_any_rule() {
    for (watches, status) in [(false, "101"), (true, "200")] {
        let envoy = &mut Envoy::with(json!({"watch_tunnels": watches}));
        let id = open_websocket(envoy, status);
        assert!(is_in_use_under(envoy, Some(Close)), "{watches} {status}");
        assert_eq!(envoy.stream(id).refusal, None);
    }
}

#[test]
fn a_clients_data_wakes_at_once_and_needs_no_other_call_while_its_route_lasts() {
    let (envoy, id) = &mut paused();
    assert_eq!(send(envoy, *id, Client, DATA), [Mode::TunnelData]);
    envoy.pass(200);
    assert_eq!(send(envoy, *id, Client, DATA), [Mode::TunnelData], "one call at a time");
    envoy.answer(Some(Outcome::Route(awake())));
    envoy.pass(9000);
    assert_eq!([DATA, PING].map(|kind| send(envoy, *id, Client, kind)), [[], []]);
    assert!(envoy.answer_reports(true).contains(&"demo/a".into()));
    envoy.pass(1000);
    assert_eq!(send(envoy, *id, Client, DATA), [Mode::TunnelData]);
}

#[test]
fn the_actors_data_is_use_and_nothing_that_it_sends_is_a_wake() {
    let (envoy, id) = &mut paused();
    for (first_byte, is_use) in [(PING, false), (DATA, true)] {
        assert_eq!(send(envoy, *id, Actor, first_byte), []);
        envoy.pass(600);
        assert_eq!(!envoy.answer_reports(true).is_empty(), is_use);
    }
    send(envoy, *id, Actor, CLOSE);
    assert_eq!(send(envoy, *id, Client, CLOSE), [], "the reply to a server's close");
}

#[test]
fn every_control_frame_is_followed_by_a_call_unless_a_cached_route_covers_it() {
    let (envoy, id) = &mut paused();
    for _ in 0..2 {
        assert_eq!(send(envoy, *id, Client, PING), [Mode::TunnelControl]);
    }
    envoy.answer(Some(Outcome::Route(Route { valid_ms: 0, ..awake() })));
    envoy.pass(10);
    assert_eq!(modes(envoy), [Mode::TunnelControl], "the second came after the first call");
    envoy.answer(Some(Outcome::Route(awake())));
    assert_eq!(send(envoy, *id, Client, PING), []);
    envoy.pass(600);
    assert_eq!(envoy.answer_reports(true), [""; 0]);
}

#[test]
fn a_wake_that_fails_or_loses_its_tunnel_is_sent_again_until_it_has_a_route() {
    let (envoy, first) = &mut paused();
    let second = open_websocket(envoy, "101");
    send(envoy, *first, Client, DATA);
    envoy.end(*first);
    for answer in [None, refusal(Reason::NoCapacity), None] {
        is_in_use_under(envoy, Some(Asleep));
        assert_eq!(envoy.answer(answer).message.mode(), Mode::TunnelData);
    }
    envoy.end(second);
    is_in_use_under(envoy, Some(Asleep));
    assert_eq!(envoy.answer(Some(Outcome::Route(awake()))).message.mode(), Mode::TunnelData);
    is_in_use_under(envoy, Some(Asleep));
    assert!(modes(envoy).is_empty() && !envoy.record().is_ticking);
}

#[test]
fn the_wake_of_a_client_that_has_gone_ends_when_the_actor_is_stopped_or_after_many_failures() {
    for (rule, expected_calls) in [(Close, 1), (Asleep, 35)] {
        let (envoy, id) = &mut paused();
        send(envoy, *id, Client, DATA);
        envoy.end(*id);
        let mut calls = 0;
        for _ in 0..40 {
            is_in_use_under(envoy, Some(rule));
            calls += modes(envoy).iter().map(|_| envoy.answer(None)).count();
        }
        assert!(calls == expected_calls && !envoy.record().is_ticking, "{rule:?}: {calls}");
    }
}

#[test]
fn a_recall_ends_a_tunnels_route_and_is_answered_only_once_its_data_has_stopped() {
    let (envoy, id) = &mut paused();
    send(envoy, *id, Client, DATA);
    let call = envoy.answer(Some(Outcome::Route(Route { is_recallable: true, ..awake() })));
    let is_released_within = |envoy: &mut Envoy, time| {
        envoy.pass(time);
        let recalled = [("demo/a".into(), call.message.sent_ms)].into();
        let reports = envoy.answer_reports_with(ReportResponse { stored: true, recalled });
        reports.iter().any(|report| !report.released.is_empty())
    };
    for _ in 0..4 {
        assert!(!is_released_within(envoy, 1000));
        send(envoy, *id, Actor, DATA);
    }
    assert!(is_released_within(envoy, 3100));
    assert_eq!(send(envoy, *id, Client, PING), [Mode::TunnelControl]);
}

#[test]
fn a_close_spares_a_tunnel_that_was_opened_after_the_review_was_sent() {
    let envoy = &mut Envoy::with(json!({"watch_tunnels": true}));
    let old = open_websocket(envoy, "101");
    envoy.pass(20);
    let new = open_websocket(envoy, "101");
    envoy.answer_reviews(Some(Close));
    envoy.pass(500);
    assert_eq!([old, new].map(|id| envoy.stream(id).refusal), [Some("actor_slept".into()), None]);
}
