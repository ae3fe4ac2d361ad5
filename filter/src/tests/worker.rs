use prost::Message;
use rouse_proto::v1::{Mode, PeekResponse, Refusal, Route, wake_response::Outcome};

use super::{mock::Envoy, *};
use crate::{
    budget::BodyLedger,
    host::{BodyProgress, CoordinatorCluster},
};

const THERE: &str = "10.0.0.1:80";
const ELSEWHERE: &str = "10.0.0.2:80";
const POST: (&str, &str) = (":method", "POST");
const MEGABYTE: (&str, &str) = ("content-length", "1000000");

fn caching(mut keys: Value) -> Envoy {
    keys.as_object_mut().unwrap().entry("replay").or_insert(json!({"listener": "outer"}));
    Envoy::with(keys)
}

pub fn route(address: &str, valid_ms: u64, waited: bool) -> Option<Outcome> {
    Some(Outcome::Route(Route { address: address.into(), valid_ms, waited, ..Route::default() }))
}

fn refusal(reason: &str) -> Option<Outcome> {
    Some(Outcome::Refusal(Refusal { reason: reason.into(), ..Refusal::default() }))
}

fn cache_a_route(envoy: &mut Envoy, valid_ms: u64) -> u32 {
    let id = envoy.request(&[HOST]);
    envoy.answer(route(THERE, valid_ms, false));
    id
}

/// The address that it has gone on to, or the reason that it was given, or "held".
fn fate(envoy: &Envoy, id: u32) -> String {
    let stream = envoy.stream(id);
    let sent = stream.upstream.filter(|_| !stream.is_paused).map(|(address, _)| address);
    stream.refusal.or(sent).unwrap_or("held".into())
}

fn fate_of_new(envoy: &mut Envoy, headers: &[(&str, &str)]) -> String {
    let id = envoy.request(headers);
    fate(envoy, id)
}

#[test]
fn a_request_is_held_on_its_own_deadline_and_its_response_says_for_how_long() {
    let envoy = &mut caching(json!({}));
    let id = envoy.request(&[HOST, ("x-rouse-hold-ms", "5000")]);
    envoy.pass(700);
    assert_eq!(fate(envoy, id), "held");
    let call = envoy.answer(route(THERE, 0, true));
    assert_eq!((&*call.message.actor, &*call.message.host, call.timeout), ("demo/a", HOST.1, 5000));
    assert_eq!(fate(envoy, id), THERE);
    assert!(!envoy.stream(id).request.contains_key("x-rouse-hold-ms"));

    envoy.respond(id, &[(":status", "200")]);
    assert_eq!(envoy.stream(id).response["x-rouse-held-ms"], "700");
    envoy.end(id);
    envoy.pass(1000);
    envoy.answer_reports(true);
    envoy.pass(20);
    assert_eq!((envoy.metric("requests.woken"), envoy.record().is_ticking), (1, false));
}

#[test]
fn a_lost_call_is_retried_and_goes_to_the_fallback_when_no_replica_is_healthy() {
    let envoy = &mut caching(json!({}));
    let id = envoy.request(&[HOST]);
    envoy.pass(1000);
    envoy.record().clusters_down = vec![CoordinatorCluster::Usual, CoordinatorCluster::Fallback];
    envoy.answer(None);
    envoy.pass(1000);
    assert!(envoy.record().calls.is_empty() && envoy.record().warnings.len() == 1);

    envoy.record().clusters_down.pop();
    envoy.pass(210);
    let call = envoy.answer(route(THERE, 0, false));
    assert!(
        call.cluster == CoordinatorCluster::Fallback && (12_790..=13_000).contains(&call.timeout)
    );
    assert_eq!(fate(envoy, id), THERE);
}

#[test]
fn a_call_that_runs_out_of_time_gets_the_obstacle_that_was_asked_for_ahead() {
    let envoy = &mut caching(json!({}));
    let ids = [(); 2].map(|()| envoy.request(&[HOST, ("x-rouse-hold-ms", "1000")]));
    envoy.pass(600);
    let answer =
        PeekResponse { reason: "no_capacity".into(), ..PeekResponse::default() }.encode_to_vec();
    let peek = envoy.answer_at(2, Some(answer));
    assert_eq!((peek.method, peek.stream, envoy.record().calls.len()), ("Peek", None, 2));

    // The first one's timer fires early, so it calls once more.
    envoy.pass(380);
    envoy.answer(None);
    envoy.pass(20);
    (0..2).for_each(|_| drop(envoy.answer(None)));
    assert_eq!(ids.map(|id| fate(envoy, id)), ["no_capacity"; 2]);
}

#[test]
fn a_busy_route_is_refreshed_apart_from_any_request_and_dropped_when_its_actor_sleeps() {
    let envoy = &mut caching(json!({}));
    cache_a_route(envoy, 4000);
    for (answer, expected) in [
        (route(ELSEWHERE, 4000, false), ELSEWHERE),
        (refusal("too_many_waiters"), ELSEWHERE),
        (refusal("actor_asleep"), "held"),
    ] {
        let expiry = envoy.record().now + 4000;
        while envoy.record().calls.is_empty() && envoy.record().now < expiry {
            fate_of_new(envoy, &[HOST]);
            envoy.pass(10);
        }
        let call = envoy.answer(answer);
        if expected == ELSEWHERE {
            assert_eq!((call.message.mode(), call.stream), (Mode::NoWake, None));
        }
        assert_eq!(fate_of_new(envoy, &[HOST]), expected);
    }
}

#[test]
fn only_what_a_replay_can_save_uses_the_cache() {
    let envoy = &mut caching(json!({}));
    cache_a_route(envoy, 60_000);
    for (headers, expected) in [
        (&[POST, MEGABYTE][..], THERE),
        (&[POST, ("content-type", "application/grpc")], THERE),
        (&[(":method", "GET"), ("upgrade", "websocket")], THERE),
        (&[POST], "held"),
        (&[POST, ("content-length", "2000000")], "held"),
        (&[POST, MEGABYTE, ("expect", "100-continue")], "held"),
    ] {
        assert_eq!(fate_of_new(envoy, &[headers, &[HOST]].concat()), expected, "{headers:?}");
    }
}

#[test]
fn a_stale_response_that_was_not_replayed_is_refused_and_its_route_dropped() {
    let envoy = &mut caching(json!({}));
    let id = cache_a_route(envoy, 60_000);
    envoy.respond(id, &[(":status", "421"), ("x-rouse-stale", "1")]);
    assert_eq!([fate(envoy, id), fate_of_new(envoy, &[HOST])], ["stale_route", "held"]);
}

#[test]
fn only_the_listeners_of_one_deployment_share_routes() {
    let of = |authority| json!({"coordinator": {"cluster": "rouse", "authority": authority}});
    let [first, twin, other] = &mut ["one", "one", "two"].map(|authority| caching(of(authority)));
    cache_a_route(first, 60_000);
    assert_eq!([fate_of_new(twin, &[HOST]), fate_of_new(other, &[HOST])], [THERE, "held"]);
}

#[test]
fn requests_after_a_wake_share_no_pool_with_those_before_it() {
    for pool_key in ["server_name", "filter_state"] {
        let envoy = &mut caching(json!({"pool_key": pool_key}));
        let before = cache_a_route(envoy, 0);
        envoy.pass(100);
        let [first, second] = [(); 2].map(|()| envoy.request(&[HOST]));
        envoy.pass(100);
        (0..2).for_each(|_| drop(envoy.answer(route(THERE, 60_000, true))));
        let cached = envoy.request(&[HOST]);

        let pool = |id| (envoy.stream(id).upstream.unwrap().1, envoy.stream(id).state);
        assert!(
            pool(before) != pool(first)
                && pool(first) == pool(second)
                && pool(first) == pool(cached)
        );
        assert_eq!(pool(before).0 == pool(first).0, pool_key == "filter_state");
    }
}

#[test]
fn a_request_that_keeps_coming_back_is_a_loop() {
    let (envoy, mut replay_header) = (&mut caching(json!({})), String::new());
    cache_a_route(envoy, 60_000);
    let fates = [(); 5].map(|()| {
        let id = envoy.request(&[HOST, ("x-rouse-replay", &replay_header)]);
        replay_header = envoy.stream(id).request["x-rouse-replay"].clone();
        fate(envoy, id)
    });
    assert_eq!(fates, [THERE, THERE, THERE, THERE, "loop_detected"]);
    let other = [(":authority", "b.demo.localhost"), ("x-rouse-replay", &replay_header)];
    assert_eq!(fate_of_new(envoy, &other), "held");
}

#[test]
fn held_uploads_leave_room_for_other_actors_and_spaces() {
    let envoy = &mut caching(json!({"max_held_bytes": 100_000_000}));
    let held = ["a.one", "b.one", "c.one", "a.two"].map(|name| {
        let headers = [(":authority", &*format!("{name}.localhost")), POST, MEGABYTE];
        let fates: Vec<_> = (0..100).map(|_| fate_of_new(envoy, &headers)).collect();
        assert_eq!(fates[99], "gateway_full");
        fates.iter().filter(|fate| *fate == "held").count()
    });
    assert_eq!(held, [50, 25, 0, 12]);
    assert_eq!(fate_of_new(envoy, &[HOST, POST, ("content-length", "100")]), "held");
}

#[test]
fn an_actor_that_uploads_through_many_workers_still_leaves_room() {
    let (ledgers, actor) =
        (&mut [(); 64].map(|()| BodyLedger::default()), request_holding(1).actor);
    let mut in_use = 0;
    for worker in (0..64).cycle().take(10_000) {
        if ledgers[worker].has_room(&actor, 1, 1000, in_use) {
            ledgers[worker].add(&actor, 1);
            in_use += 1;
        }
    }
    assert_eq!(in_use, 875);
    assert!(ledgers[0].has_room(&"demo/other".parse().unwrap(), 1, 1000, in_use));
}

#[test]
fn a_refresh_that_is_overtaken_changes_nothing() {
    let envoy = &mut caching(json!({}));
    cache_a_route(envoy, 10_000);
    for time in [7600, 1100] {
        envoy.pass(time);
        fate_of_new(envoy, &[HOST]);
    }
    envoy.pass(10);
    envoy.record().calls.reverse();
    envoy.answer(route(ELSEWHERE, 10_000, false));
    envoy.answer(route(THERE, 10_000, false));
    assert_eq!(fate_of_new(envoy, &[HOST]), ELSEWHERE);
}

#[test]
fn a_body_of_no_stated_length_counts_as_large_unless_it_has_ended_or_is_grpc() {
    let grpc = ("content-type", "application/grpc");
    for (kind, bytes, is_complete, cost) in [
        (POST, 100, true, 0),
        (POST, 50_000, true, 50_000),
        (POST, 100, false, 1280 << 10),
        (grpc, 100, false, 0),
        (grpc, 500_000, false, 500_000),
    ] {
        let envoy = &mut caching(json!({}));
        let id = envoy.request(&[HOST, POST, kind]);
        envoy.record().streams.get_mut(&id).unwrap().body = BodyProgress { bytes, is_complete };
        envoy.pass(500);
        assert_eq!(envoy.metric("held_body_bytes"), cost, "{kind:?} {bytes}");
    }
}

#[test]
fn a_large_body_is_replayed_twice_and_the_second_time_waits_for_a_new_address() {
    let envoy = &mut caching(json!({"replay": {"listener": "internal"}}));
    let mut replay = |earlier_replays, addresses: &[&str]| {
        let now = envoy.record().now;
        let sent = ActorRequest {
            replays: earlier_replays,
            arrived: now,
            deadline: now + 15_000,
            ..request_holding(1)
        };
        let replay_header = crate::replay_header::ReplayHeader::write(&sent, THERE);
        let id = envoy.request(&[HOST, POST, MEGABYTE, ("x-rouse-replay", &replay_header)]);
        for address in addresses {
            envoy.pass(250);
            envoy.answer(route(address, 0, false));
        }
        (fate(envoy, id), envoy.metric("held_body_bytes"))
    };
    assert_eq!(replay(0, &[THERE]), (THERE.into(), 1_000_000));
    assert_eq!(replay(1, &[THERE, THERE, ELSEWHERE]), (ELSEWHERE.into(), 2_000_000));
    assert_eq!(replay(2, &[]), ("stale_route".into(), 2_000_000));
}

#[test]
fn whatever_happens_each_request_is_counted_once_and_leaves_nothing_behind() {
    for_all(prop::collection::vec(0..9u8, 0..60), |steps| {
        let (envoy, mut open, mut arrived) =
            (&mut caching(json!({"max_held_bytes": 6_000_000})), Vec::new(), 0);
        for step in steps {
            let has_call = !envoy.record().calls.is_empty();
            match step {
                0..3 => {
                    let body = [&[][..], &[POST], &[POST, MEGABYTE]][usize::from(step)];
                    open.push(envoy.request(&[body, &[HOST, ("x-rouse-hold-ms", "600")]].concat()));
                    arrived += 1;
                }
                3 if has_call => drop(envoy.answer(None)),
                4 if has_call => drop(envoy.answer(route(THERE, 300, true))),
                5 if has_call => drop(envoy.answer(refusal("actor_locked"))),
                6 if !open.is_empty() => envoy.end(open.remove(0)),
                _ => envoy.pass(150),
            }
        }
        open.into_iter().for_each(|id| envoy.end(id));
        envoy.pass(30);
        assert_eq!(envoy.metric("held_body_bytes"), 0);
        // The counter of a cached route is kept for 5 s after the report that finds its last use.
        envoy.pass(5000 + 2 * rouse_proto::timing::REPORT_PERIOD);
        let record = envoy.record();
        assert!(!record.is_ticking && record.calls.iter().all(|call| call.stream.is_none()));
        let ends = record
            .metrics
            .iter()
            .filter(|(name, _)| name.contains(".requests.") || name.contains(".refusals."));
        assert_eq!(ends.map(|(_, count)| count).sum::<i64>(), arrived);
    });
}

#[test]
fn steady_traffic_leaves_a_route_once_it_is_replaced_withdrawn_or_over() {
    let fates = |envoy: &mut Envoy| {
        let ids = [(); 3].map(|()| envoy.request(&[HOST]));
        ids.map(|id| fate(envoy, id))
    };
    let changes = [(route(ELSEWHERE, 10_000, false), ELSEWHERE), (refusal("actor_asleep"), "held")];
    for (answer, next) in changes {
        let mut envoy = caching(json!({}));
        cache_a_route(&mut envoy, 10_000);
        assert_eq!(fates(&mut envoy), [THERE; 3]);
        envoy.pass(8000);
        assert_eq!(fates(&mut envoy), [THERE; 3]);
        envoy.pass(10);
        assert_eq!(envoy.answer(answer).message.mode(), Mode::NoWake);
        assert_eq!(fates(&mut envoy), [next; 3]);
    }
    let mut envoy = caching(json!({}));
    cache_a_route(&mut envoy, 10_000);
    envoy.pass(9890);
    assert_eq!(fates(&mut envoy), [THERE; 3]);
    envoy.pass(10);
    assert_eq!(fates(&mut envoy), ["held"; 3]);
}
