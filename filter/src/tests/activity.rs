use rouse_proto::{
    timing::REPORT_PERIOD,
    v1::{Route, wake_response::Outcome},
};

use super::{mock::Envoy, *};
use crate::activity::{Activity, RouteOrigin};

const NONE: [&str; 0] = [];

fn with_a_request(usable_ms: u64, headers: &[(&str, &str)]) -> (Envoy, u32) {
    let mut envoy = Envoy::with(json!({"replay": {"listener": "outer"}, "no_wake_paths": ["/up"]}));
    let id = envoy.request(headers);
    let route =
        Route { address: "10.0.0.1:80".into(), valid_ms: 60_000, usable_ms, ..Route::default() };
    envoy.answer(Some(Outcome::Route(route)));
    (envoy, id)
}

fn next_reports(envoy: &mut Envoy) -> Vec<String> {
    envoy.pass(REPORT_PERIOD);
    envoy.answer_reports(true)
}

#[test]
fn an_open_stream_is_reported_until_just_after_it_ends() {
    let (envoy, id) = &mut with_a_request(60_000, &[HOST]);
    for _ in 0..5 {
        assert_eq!(next_reports(envoy), ["demo/a"]);
    }
    envoy.end(*id);
    assert_eq!(next_reports(envoy), ["demo/a"]);
    assert_eq!(next_reports(envoy), NONE);
    assert!(!envoy.record().is_ticking);
}

#[test]
fn any_number_of_cached_requests_make_one_report_which_is_repeated_until_it_is_stored() {
    let (envoy, id) = &mut with_a_request(60_000, &[HOST]);
    envoy.end(*id);
    next_reports(envoy);
    for _ in 0..100 {
        let id = envoy.request(&[HOST]);
        envoy.end(id);
    }
    envoy.pass(REPORT_PERIOD);
    assert_eq!(envoy.answer_reports(false), ["demo/a"]);
    envoy.pass(40);
    assert_eq!(envoy.answer_reports(true), ["demo/a"]);
    assert_eq!((next_reports(envoy).len(), envoy.record().calls.len()), (0, 0));
}

#[test]
fn passive_requests_are_not_reported() {
    let (envoy, _) = &mut with_a_request(60_000, &[HOST, (":path", "/up")]);
    assert_eq!([next_reports(envoy), next_reports(envoy)], [NONE, NONE]);
}

#[test]
fn short_requests_to_unmanaged_actors_are_not_reported() {
    let (envoy, id) = &mut with_a_request(0, &[HOST]);
    envoy.end(*id);
    assert_eq!(next_reports(envoy), NONE);
}

#[test]
fn a_stream_from_before_sleep_was_turned_on_is_reported() {
    let (envoy, _) = &mut with_a_request(0, &[HOST]);
    next_reports(envoy);
    assert_eq!(next_reports(envoy), ["demo/a"]);
}

#[test]
fn many_actors_are_split_into_batches_that_a_coordinator_takes() {
    let mut activity = Activity::default();
    for number in 0..5000 {
        activity.send(
            &format!("demo/actor-{number}").parse().unwrap(),
            false,
            RouteOrigin { called: NOW, is_managed: true },
            NOW,
        );
    }
    let batches = activity.reports(NOW);
    assert_eq!(batches.iter().map(|batch| batch.actors.len()).sum::<usize>(), 5000);
    for batch in batches {
        assert!(batch.actors.iter().map(|actor| actor.as_str().len() + 2).sum::<usize>() <= 12_000);
    }
}
