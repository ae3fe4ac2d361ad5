use prost::Message;
use rouse_proto::{
    Reason,
    v1::{Draining, Refusal, Route, WakeResponse, wake_response::Outcome},
};

use super::*;
use crate::{
    activity::RouteOrigin,
    obstacles::{Obstacles, peek_time},
    wait::{GrantedRoute, RouteReply, WaitStep, WakeReply, WakeWait},
};

fn decode(outcome: Outcome) -> WakeReply {
    WakeReply::decode(&WakeResponse { outcome: Some(outcome) }.encode_to_vec())
}

fn lent(address: &str, called: Millis, valid_until: Millis) -> GrantedRoute {
    GrantedRoute {
        last_wake: Default::default(),
        location: location(address),
        valid_until,
        origin: RouteOrigin { called, is_managed: false },
        is_recallable: false,
    }
}

#[test]
fn a_managed_route_that_comes_too_late_is_never_used() {
    let (mut wait, rng) =
        (WakeWait::start(request_holding(9000), NOW).0, &mut fastrand::Rng::with_seed(0));
    for (now, timeout) in [(3000, 6000), (6000, 3000)] {
        let route = WakeReply::Route(RouteReply {
            last_wake: Default::default(),
            location: location("a"),
            valid: 0,
            usable: 2000,
            waited: false,
            is_recallable: false,
        });
        let step = wait.on_answer(route, NOW + now, &mut Obstacles::default(), rng);
        assert_eq!(step, WaitStep::Call { timeout });
    }
}

#[test]
fn an_answer_that_makes_no_sense_is_a_lost_call() {
    let named = Route { address: "example.com:80".into(), ..Default::default() };
    assert_eq!(decode(Outcome::Route(named)), WakeReply::Lost);
    assert_eq!(decode(Outcome::Draining(Draining {})), WakeReply::Lost);
    assert_eq!(
        [WakeReply::decode(b""), WakeReply::decode(b"\xff")],
        [WakeReply::Lost, WakeReply::Lost]
    );
}

#[test]
fn a_reason_from_a_later_release_is_still_a_refusal() {
    let answer = decode(Outcome::Refusal(Refusal {
        reason: "new".into(),
        waited: true,
        ..Refusal::default()
    }));
    assert_eq!(
        answer,
        WakeReply::Refusal {
            reason: Reason::BackendUnavailable,
            waited: true,
            waiting_page: String::new(),
            has_moved: false
        }
    );
}

#[test]
fn the_first_lost_call_is_sent_again_at_once_and_the_promise_counts_from_then() {
    let ((mut wait, step), rng) =
        (WakeWait::start(request_holding(2000), NOW), &mut fastrand::Rng::with_seed(0));
    assert_eq!(step, WaitStep::Call { timeout: 2000 });
    assert_eq!(
        wait.on_answer(WakeReply::Lost, NOW + 500, &mut Obstacles::default(), rng),
        WaitStep::Call { timeout: 1500 }
    );

    let route = WakeReply::Route(RouteReply {
        last_wake: Default::default(),
        location: location("a"),
        valid: 300,
        usable: 0,
        waited: false,
        is_recallable: false,
    });
    let release = WaitStep::Release { route: lent("a", NOW + 500, NOW + 800), is_late: false };
    assert_eq!(wait.on_answer(route, NOW + 700, &mut Obstacles::default(), rng), release);
}

#[test]
fn a_route_that_outlived_its_promise_is_used_only_if_the_next_agrees() {
    let (mut wait, rng) =
        (WakeWait::start(request_holding(5000), NOW).0, &mut fastrand::Rng::with_seed(0));
    let route = |address: &str| {
        WakeReply::Route(RouteReply {
            last_wake: Default::default(),
            location: location(address),
            valid: 500,
            usable: 0,
            waited: false,
            is_recallable: false,
        })
    };
    assert_eq!(
        wait.on_answer(route("a"), NOW + 900, &mut Obstacles::default(), rng),
        WaitStep::Call { timeout: 4100 }
    );
    assert_eq!(
        wait.on_answer(route("b"), NOW + 1800, &mut Obstacles::default(), rng),
        WaitStep::Call { timeout: 3200 }
    );
    let uncached = WaitStep::Release { route: lent("b", NOW + 1800, 0), is_late: true };
    assert_eq!(wait.on_answer(route("b"), NOW + 2700, &mut Obstacles::default(), rng), uncached);
}

#[test]
fn lost_calls_are_retried_until_the_requests_own_deadline_and_no_longer() {
    for_all((102..5000u64, any::<u64>()), |(hold, seed)| {
        let (rng, deadline) = (&mut fastrand::Rng::with_seed(seed), NOW + hold);
        let ((mut wait, mut step), mut now, mut calls) =
            (WakeWait::start(request_holding(hold), NOW), NOW, 0);
        let reason = loop {
            step = match step {
                WaitStep::Call { timeout } => {
                    assert!(timeout >= 1 && now + timeout == deadline);
                    now += if rng.bool() { 0 } else { rng.u64(0..=timeout.min(100)) };
                    calls += 1;
                    wait.on_answer(WakeReply::Lost, now, &mut Obstacles::default(), rng)
                }
                WaitStep::Pause { until } => {
                    assert!(now < until && until <= deadline.min(now + 200));
                    now = until;
                    wait.on_time(now)
                }
                WaitStep::Refuse(reason) => break reason,
                WaitStep::Release { .. } => panic!("no route was given"),
            };
        };
        assert_eq!(reason, Reason::CoordinatorUnavailable);
        assert!(deadline - now <= 1 && calls <= 6 + hold / 100, "{calls} calls");
    });
}

#[test]
fn replays_slow_down_and_then_stop() {
    let first_step =
        |replays, hold| WakeWait::start(ActorRequest { replays, ..request_holding(hold) }, NOW).1;
    assert_eq!(first_step(1, 5000), WaitStep::Call { timeout: 5000 });
    assert_eq!(first_step(2, 5000), WaitStep::Pause { until: NOW + 50 });
    for (replays, hold) in [(2, 50), (15, 60_000), (u8::MAX, 60_000)] {
        assert_eq!(first_step(replays, hold), WaitStep::Refuse(Reason::StaleRoute));
    }
}

#[test]
fn a_call_that_runs_out_of_time_blames_the_coordinator_only_if_none_has_answered() {
    let ending = |hold, obstacles: &mut Obstacles| {
        let mut wait = WakeWait::start(request_holding(hold), NOW).0;
        wait.on_answer(WakeReply::Lost, NOW + hold, obstacles, &mut fastrand::Rng::with_seed(0))
    };
    let (obstacles, actor) = (&mut Obstacles::default(), request_holding(1).actor);
    obstacles.note_answer(NOW - 1);
    assert_eq!(ending(1000, obstacles), WaitStep::Refuse(Reason::CoordinatorUnavailable));
    assert_eq!(ending(5, obstacles), WaitStep::Refuse(Reason::ResumeInProgress));
    obstacles.note_answer(NOW + 500);
    assert_eq!(ending(1000, obstacles), WaitStep::Refuse(Reason::ResumeInProgress));
    obstacles.note(&actor, Reason::ActorLocked, NOW + 500);
    assert_eq!(ending(1000, obstacles), WaitStep::Refuse(Reason::ActorLocked));
}

#[test]
fn a_herd_asks_once_what_it_waits_on_and_in_time_for_the_answer() {
    assert_eq!([400, 15_000].map(|hold| peek_time(NOW, hold) - NOW), [200, 13_000]);
    let (mut obstacles, actor) = (Obstacles::default(), request_holding(1).actor);
    let asked = [0, 0, 249, 250].map(|time| obstacles.should_peek(&actor, NOW + time));
    assert_eq!(asked, [true, false, false, true]);
}
