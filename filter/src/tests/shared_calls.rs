//! These tests cover the calls that the requests for a busy actor share when no route is promised.

use super::{mock::Envoy, *};

fn unpromised() -> Option<Outcome> {
    Some(Outcome::Route(Route { valid_ms: 0, ..awake() }))
}

/// Returns an Envoy with a call under way that later requests queue behind.
fn busy_envoy() -> Envoy {
    let mut envoy = Envoy::with(json!({"replay": {"listener": "outer"}, "no_wake_paths": ["/up"]}));
    envoy.request(&[HOST]);
    envoy.answer(unpromised());
    envoy.request(&[HOST]);
    envoy
}

fn paused(envoy: &Envoy, ids: &[u32]) -> Vec<bool> {
    ids.iter().map(|id| envoy.stream(*id).is_paused).collect()
}

#[test]
fn a_request_is_served_only_by_a_call_that_was_sent_after_it_arrived() {
    let envoy = &mut busy_envoy();
    let queued = [(); 3].map(|()| envoy.request(&[HOST]));
    assert_eq!(envoy.record().calls.len(), 1);
    envoy.answer(unpromised());
    assert_eq!((paused(envoy, &queued), envoy.record().calls.len()), (vec![true; 3], 1));

    let late = envoy.request(&[HOST]);
    envoy.answer(unpromised());
    assert_eq!((paused(envoy, &queued), paused(envoy, &[late])), (vec![false; 3], vec![true]));
    envoy.answer(unpromised());
    envoy.pass(100);
    assert_eq!((paused(envoy, &[late]), envoy.record().calls.len()), (vec![false], 0));
}

#[test]
fn each_request_makes_its_own_call_if_the_shared_one_fails_is_slow_or_is_given_up() {
    type Ending = fn(&mut Envoy, u32);
    let endings: [(Ending, usize); 4] = [
        (|envoy, _| _ = envoy.answer(refusal(Reason::ActorFailed)), 3),
        (|envoy, _| _ = envoy.answer(None), 4),
        (|envoy, _| envoy.pass(30), 4),
        (|envoy, caller| _ = (envoy.end(caller), envoy.pass(30)), 3),
    ];
    for (end, calls) in endings {
        let envoy = &mut busy_envoy();
        let [caller, ..] = [(); 3].map(|()| envoy.request(&[HOST]));
        envoy.answer(unpromised());
        envoy.request(&[HOST]);
        end(envoy, caller);
        assert_eq!(envoy.record().calls.len(), calls);
    }
}

#[test]
fn a_request_that_needs_more_than_a_route_or_has_little_time_does_not_queue() {
    for other in [
        &[HOST, (":path", "/up")][..],
        &[HOST, (":method", "POST"), ("content-length", "5000000")],
        &[HOST, ("x-rouse-hold-ms", "100")],
        &[(":authority", "b.demo.localhost")],
    ] {
        let envoy = &mut busy_envoy();
        envoy.request(other);
        assert_eq!(envoy.record().calls.len(), 2, "{other:?}");
    }
}
