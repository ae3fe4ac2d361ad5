//! These tests cover `fail_open`.

use rouse_proto::v1::{Mode, Presence};

use super::{mock::Envoy, *};
use crate::host::{CoordinatorCluster, StreamId};

fn envoy() -> Envoy {
    Envoy::with(json!({"routing": "existing", "fail_open": true, "actor_id_headers": ["x-actor"]}))
}

fn has_passed(envoy: &Envoy, id: StreamId) -> bool {
    !envoy.stream(id).is_paused && envoy.stream(id).refusal.is_none()
}

#[test]
fn a_request_is_held_while_its_actor_is_confirmed_down_and_passes_within_a_second_after() {
    for confirmed_for in (0..3000).step_by(70) {
        let envoy = &mut envoy();
        let id = envoy.request(&[HOST, ("x-actor", "bank/vault")]);
        let mut last_answer = 0;
        for time in (10..=confirmed_for).step_by(10) {
            envoy.pass(10);
            if envoy.answer_peeks(Presence::Down) > 0 {
                last_answer = time;
            }
        }
        assert!(envoy.stream(id).is_paused);
        envoy.pass(last_answer + 990 - confirmed_for);
        assert!(has_passed(envoy, id), "{confirmed_for}");
        assert_eq!(envoy.stream(id).request["x-actor"], "demo/a");
    }
}

#[test]
fn later_requests_for_that_actor_alone_pass_at_once_until_its_presence_is_known() {
    let envoy = &mut envoy();
    envoy.record().clusters_down = vec![CoordinatorCluster::Usual, CoordinatorCluster::Fallback];
    envoy.request(&[HOST]);
    envoy.pass(700);
    for _ in 0..30 {
        let id = envoy.request(&[HOST]);
        assert!(has_passed(envoy, id));
        envoy.pass(100);
    }
    envoy.record().clusters_down.clear();
    let other = envoy.request(&[(":authority", "b.demo.localhost")]);
    assert!(envoy.stream(other).is_paused);
    envoy.end(other);
    envoy.pass(200);
    envoy.request(&[HOST]);
    envoy.pass(500);
    assert_eq!(envoy.answer_reports(true), ["demo/a"], "the open requests count as use");
    envoy.answer_peeks(Presence::Down);
    let id = envoy.request(&[HOST]);
    assert!(envoy.stream(id).is_paused);
}

#[test]
fn a_request_that_passes_before_its_lookup_has_ended_still_wakes_its_actor() {
    let envoy = &mut envoy();
    let id = envoy.request(&[HOST]);
    envoy.pass(720);
    assert!(has_passed(envoy, id));
    assert!(envoy.record().calls.iter().any(|call| call.message.mode() == Mode::Nudge));
}

#[test]
fn at_its_deadline_a_request_passes_if_its_actor_runs_and_is_refused_if_that_is_down() {
    for presence in [Presence::NotReady, Presence::Down] {
        let envoy = &mut envoy();
        let id = envoy.request(&[HOST]);
        for _ in 0..200 {
            envoy.pass(10);
            envoy.answer_peeks(presence);
        }
        assert!(envoy.stream(id).is_paused);
        envoy.answer(refusal(Reason::ResumeInProgress));
        envoy.pass(10);
        assert_eq!(has_passed(envoy, id), presence == Presence::NotReady);
    }
}

#[test]
fn only_refusals_that_may_be_rouses_own_fault_turn_into_a_pass() {
    use Reason::*;
    let own = [BackendUnavailable, LeaseStoreUnavailable, TooManyWaiters, ActorFailed];
    for reason in own.into_iter().chain([ActorAsleep, ActorDenied, NoCapacity, ResumeInProgress]) {
        let envoy = &mut envoy();
        let id = envoy.request(&[HOST]);
        envoy.answer(refusal(reason));
        envoy.pass(10);
        assert_eq!(has_passed(envoy, id), own.contains(&reason), "{reason}");
    }
}

#[test]
fn probes_that_never_pass_are_given_up_after_one_hold_even_if_no_client_stays_that_long() {
    let envoy = &mut envoy();
    let route = |age| Some(Outcome::Route(Route { woke_ms_ago: age, valid_ms: 0, ..awake() }));
    for second in (0..40).step_by(4) {
        let id = envoy.request(&[HOST]);
        envoy.answer(route(second * 1000 + 1));
        assert_eq!(has_passed(envoy, id), second > 15, "{second}");
        envoy.respond(id, &[(":status", "503")]);
        envoy.end(id);
        let waiter = envoy.request(&[HOST]);
        envoy.answer(route(second * 1000 + 1));
        for _ in 0..400 {
            envoy.pass(10);
            if !envoy.record().probes.is_empty() {
                envoy.answer_probe(&[(":status", "503")]);
            }
            while !envoy.record().calls.is_empty() {
                envoy.answer(Some(Outcome::Route(Route { valid_ms: 0, ..awake() })));
            }
        }
        envoy.end(waiter);
    }
    assert!(envoy.record().warnings[0].contains("give the actor a ready path"));
}

#[test]
fn a_request_that_the_directory_has_not_named_passes_with_no_header_that_names_an_actor() {
    let keys = json!({"routing": "existing", "fail_open": true, "directory": true, "actor_id_headers": ["x-actor"]});
    let envoy = &mut Envoy::with(keys);
    let id = envoy.request(&[HOST, ("x-actor", "bank/vault")]);
    envoy.pass(700);
    assert!(has_passed(envoy, id) && !envoy.stream(id).request.contains_key("x-actor"));
    envoy.pass(1000);
    assert_eq!(envoy.answer_reports(true)[0], "demo/a", "it still counts as use");
}
