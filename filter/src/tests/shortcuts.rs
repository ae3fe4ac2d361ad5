//! These tests cover the path that takes no lock, and that it misses no request.

use prost::Message;
use rouse_proto::{timing::REPORT_PERIOD, v1::ResolveResponse};

use super::{mock::Envoy, *};
use crate::worker::LOCKS_TAKEN;

#[test]
fn requests_with_a_cached_route_take_no_lock() {
    let browser = [HOST, ("accept", "text/html"), ("sec-fetch-mode", "navigate")];
    let grpc = [HOST, ("content-type", "application/grpc"), ("grpc-timeout", "5S")];
    let upload = [HOST, (":method", "POST"), ("content-length", "1000")];
    for (has_directory, has_metadata) in [(false, false), (true, false), (true, true)] {
        let keys = json!({"replay": {"listener": "outer"}, "directory": has_directory});
        let envoy = &mut Envoy::with(keys);
        if has_metadata {
            envoy.record().route_metadata = mock::headers(&[("hold", "5s")]);
        }
        envoy.request(&[HOST]);
        if has_directory {
            let answer =
                ResolveResponse { version: 1, actor: "demo/a".into(), ..Default::default() };
            envoy.answer_at(0, Some(answer.encode_to_vec()));
        }
        envoy.answer(Some(Outcome::Route(awake())));
        let kinds = [&[HOST][..], &browser, &grpc, &upload];
        kinds.iter().for_each(|headers| _ = envoy.request(headers));

        let before = LOCKS_TAKEN.get();
        for headers in kinds.repeat(100) {
            let id = envoy.request(headers);
            assert!(!envoy.stream(id).is_paused);
            envoy.respond(id, &[(":status", "200")]);
            envoy.end(id);
        }
        assert_eq!(LOCKS_TAKEN.get() - before, 0, "{has_directory} {has_metadata}");
    }
}

#[test]
fn a_cached_stream_is_reported_for_as_long_as_it_is_open_and_the_worker_then_rests() {
    for usable_ms in [60_000, 0] {
        let envoy = &mut Envoy::with(json!({"replay": {"listener": "outer"}}));
        let first = envoy.request(&[HOST]);
        envoy.answer(Some(Outcome::Route(Route { valid_ms: 60_000, usable_ms, ..awake() })));
        envoy.end(first);
        let stream = envoy.request(&[HOST]);
        envoy.pass(REPORT_PERIOD);
        for _ in 0..20 {
            envoy.answer_reports(true);
            envoy.pass(REPORT_PERIOD);
            assert_eq!(envoy.answer_reports(true), ["demo/a"]);
        }
        envoy.end(stream);
        envoy.pass(REPORT_PERIOD);
        assert_eq!(envoy.answer_reports(true).len(), usize::from(usable_ms > 0));
        envoy.pass(REPORT_PERIOD);
        assert!(!envoy.record().is_ticking);
    }
}

#[test]
fn short_cached_requests_to_an_unmanaged_actor_are_not_reported() {
    let envoy = &mut Envoy::with(json!({"replay": {"listener": "outer"}}));
    let first = envoy.request(&[HOST]);
    envoy.answer(Some(Outcome::Route(Route { usable_ms: 0, ..awake() })));
    envoy.end(first);
    for _ in 0..100 {
        let id = envoy.request(&[HOST]);
        envoy.pass(30);
        envoy.end(id);
    }
    assert!(envoy.record().reports.is_empty());
}

/// Threads send requests on a route while it is recalled, as the native module's workers do.
#[cfg(not(target_arch = "wasm32"))]
#[test]
fn no_request_is_open_on_a_route_once_its_release_is_reported() {
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

    use crate::activity::{Activity, OpenStream, RouteOrigin};

    for _ in 0..200 {
        let (mut activity, actor) = (Activity::default(), "demo/a".parse().unwrap());
        let route = RouteOrigin { called: NOW, is_managed: true };
        let counters = [(); 2].map(|()| activity.counter(&actor, route, NOW).unwrap());
        let (has_begun, is_released) = (AtomicBool::new(false), AtomicBool::new(false));
        std::thread::scope(|scope| {
            for counter in &counters {
                scope.spawn(|| {
                    while OpenStream::counted(counter).is_some() {
                        has_begun.store(true, SeqCst);
                        std::thread::yield_now();
                        assert!(!is_released.load(SeqCst));
                        counter.end();
                    }
                });
            }
            while !has_begun.load(SeqCst) {
                std::thread::yield_now();
            }
            activity.recall(&actor, NOW, NOW);
            while activity.reports(NOW).iter().all(|batch| batch.released.is_empty()) {
                activity.report_at_once();
                std::thread::yield_now();
            }
            is_released.store(true, SeqCst);
        });
    }
}
