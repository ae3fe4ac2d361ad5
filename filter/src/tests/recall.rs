//! These tests cover the release of routes, both unasked and on a coordinator's recall.

use rouse_proto::{
    timing::REPORT_PERIOD,
    v1::{ReportResponse, Route, wake_response::Outcome},
};

use super::{mock::Envoy, *};

fn route(valid_ms: u64) -> Option<Outcome> {
    let address = "10.0.0.1:80".into();
    Some(Outcome::Route(Route {
        address,
        valid_ms,
        usable_ms: 30_000,
        is_recallable: true,
        ..Route::default()
    }))
}

fn envoy() -> Envoy {
    Envoy::with(json!({"replay": {"listener": "outer"}}))
}

/// Answers the next report, and returns the calls that it released.
fn next_releases(envoy: &mut Envoy, recalled: Option<Millis>) -> Vec<Millis> {
    while envoy.record().reports.is_empty() {
        assert!(envoy.record().is_ticking, "no report will come");
        envoy.pass(10);
    }
    let recalled = recalled.map(|call| ("demo/a".into(), call)).into_iter().collect();
    let reports = envoy.answer_reports_with(ReportResponse { stored: true, recalled });
    reports.into_iter().flat_map(|report| report.released.into_values()).collect()
}

#[test]
fn a_route_is_released_unasked_once_it_has_expired_and_the_reports_then_end() {
    let envoy = &mut envoy();
    let id = envoy.request(&[HOST]);
    let sent = envoy.answer(route(1200)).message.sent_ms;
    envoy.end(id);
    assert_eq!([(); 4].map(|()| next_releases(envoy, None)), [vec![], vec![], vec![], vec![sent]]);
    envoy.pass(REPORT_PERIOD);
    assert!(!envoy.record().is_ticking && envoy.record().reports.is_empty());
}

#[test]
fn a_recall_empties_the_cache_at_once_and_is_answered_only_when_nothing_is_open() {
    let envoy = &mut envoy();
    let stream = envoy.request(&[HOST]);
    let sent = envoy.answer(route(20_000)).message.sent_ms;
    let cached = envoy.request(&[HOST]);
    envoy.end(cached);
    for _ in 0..3 {
        assert!(next_releases(envoy, Some(sent)).is_empty());
    }
    let later = envoy.request(&[HOST]);
    assert!(envoy.stream(later).is_paused);
    envoy.end(stream);
    assert_eq!(next_releases(envoy, None), [sent]);
}

#[test]
fn a_reply_that_was_on_its_way_during_a_recall_is_neither_used_nor_cached() {
    let envoy = &mut envoy();
    let first = envoy.request(&[HOST]);
    envoy.pass(10);
    let slow = envoy.request(&[HOST]);
    envoy.answer(route(20_000));
    envoy.end(first);
    let sent = envoy.record().calls[0].message.sent_ms;
    next_releases(envoy, Some(sent));
    assert_eq!(next_releases(envoy, None), [sent]);

    envoy.answer(route(20_000));
    let another = envoy.request(&[HOST]);
    assert!(envoy.stream(slow).is_paused && envoy.stream(another).is_paused);
    assert!(envoy.answer(route(20_000)).message.sent_ms > sent);
    assert!(!envoy.stream(slow).is_paused);
}

#[test]
fn a_recall_is_awaited_and_is_answered_in_the_tick_after_the_last_request_has_ended() {
    for ends_last in [0, 1] {
        let envoy = &mut envoy();
        let looked_up = envoy.request(&[HOST]);
        let sent = envoy.answer(route(20_000)).message.sent_ms;
        let streams = [looked_up, envoy.request(&[HOST])];
        next_releases(envoy, None);
        envoy.answer_recall_wait(Some(sent));
        envoy.end(streams[1 - ends_last]);
        envoy.pass(10);
        let reports = envoy.answer_reports_with(ReportResponse::default());
        assert!(reports.iter().all(|report| report.released.is_empty()));

        envoy.end(streams[ends_last]);
        let ended = envoy.record().now;
        assert_eq!(next_releases(envoy, None), [sent]);
        assert_eq!(envoy.record().now, ended + 10);
    }
}

#[test]
fn a_wait_that_brings_no_recall_is_not_repeated_at_once() {
    let envoy = &mut envoy();
    envoy.request(&[HOST]);
    envoy.answer(route(20_000));
    envoy.pass(10);
    envoy.answer_recall_wait(None);
    envoy.pass(REPORT_PERIOD - 10);
    assert_eq!(envoy.record().recall_waits.len(), 0);
    envoy.pass(2 * REPORT_PERIOD);
    assert_eq!(envoy.record().recall_waits.len(), 1);
}
