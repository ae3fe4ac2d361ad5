//! These tests cover probing after a wake, and the cache of "awake", under `routing: existing`.

use rouse_proto::v1::{Mode, ReportResponse};

use super::{mock::Envoy, *};

const OK: &[(&str, &str)] = &[(":status", "200")];

fn envoy() -> Envoy {
    Envoy::with(json!({"routing": "existing", "actor_id_headers": ["x-actor"]}))
}

fn woken() -> Option<Outcome> {
    Some(Outcome::Route(Route { waited: true, ready_path: "/up".into(), ..awake() }))
}

fn lately_woken() -> Option<Outcome> {
    Some(Outcome::Route(Route { woke_ms_ago: 1, ..awake() }))
}

fn pass_probes(envoy: &mut Envoy) {
    while !envoy.record().probes.is_empty() {
        envoy.answer_probe(OK);
    }
}

#[test]
fn waiters_share_one_probe_at_a_time_and_only_the_actors_own_answers_release_them() {
    let envoy = &mut envoy();
    let ids = [(); 3].map(|()| envoy.request(&[HOST, (":method", "POST"), ("cookie", "secret")]));
    ids.iter().for_each(|_| drop(envoy.answer(woken())));
    let stale = [(":status", "421"), ("x-rouse-stale", "1")];
    for failure in
        [&[][..], &[(":status", "502")], &[(":status", "503")], &[(":status", "504")], &stale]
    {
        envoy.pass(30);
        // One answer is not enough, since the next probe may meet an old endpoint.
        envoy.answer_probe(OK);
        assert_eq!(envoy.record().probes.len(), 1);
        let sent = envoy.answer_probe(failure);
        let expected = [
            (":method", "GET"),
            (":path", "/up"),
            HOST,
            ("user-agent", "rouse-probe"),
            ("x-actor", "demo/a"),
        ];
        assert_eq!(sent, mock::headers(&expected));
        assert!(envoy.record().calls.is_empty());
    }
    envoy.pass(20);
    (0..3).for_each(|_| drop(envoy.answer_probe(&[(":status", "404")])));
    for id in ids {
        assert!(envoy.stream(id).is_paused, "it needs a fresh route");
        envoy.answer(lately_woken());
        assert!(!envoy.stream(id).is_paused);
    }
    assert!(envoy.record().probes.is_empty());
}

#[test]
fn a_request_that_did_not_wait_needs_a_proof_of_its_own_cluster_after_a_recent_wake() {
    let envoy = &mut envoy();
    for cluster in ["stable", "canary"] {
        envoy.record().cluster = cluster.into();
        let first = envoy.request(&[HOST]);
        envoy.answer(lately_woken());
        envoy.pass(10);
        assert_eq!(envoy.record().probes[0].1, cluster);
        pass_probes(envoy);
        envoy.answer(Some(Outcome::Route(Route { woke_ms_ago: 11, ..awake() })));
        let second = envoy.request(&[HOST]);
        assert!(!envoy.stream(first).is_paused && !envoy.stream(second).is_paused);
    }
}

#[test]
fn waiters_keep_their_actor_awake_unless_they_are_passive_and_are_refused_at_the_deadline() {
    for (agent, nudges) in [("curl", true), ("rouse-probe", false)] {
        let envoy = &mut envoy();
        let id = envoy.request(&[HOST, ("user-agent", agent)]);
        assert_eq!(envoy.answer(lately_woken()).message.mode() == Mode::NoWake, !nudges);
        let mut seconds_with_use = 0;
        for _ in 0..15 {
            for _ in 0..100 {
                envoy.pass(10);
                if !envoy.record().probes.is_empty() {
                    envoy.answer_probe(&[]);
                }
            }
            let calls = std::mem::take(&mut envoy.record().calls);
            seconds_with_use +=
                i32::from(calls.iter().any(|call| call.message.mode() == Mode::Nudge));
        }
        assert_eq!(seconds_with_use, if nudges { 15 } else { 0 });
        assert_eq!(envoy.stream(id).refusal.as_deref(), Some("resume_in_progress"));
        assert!(envoy.record().warnings[0].contains("give the actor a ready path"));
        envoy.end(id);
        envoy.pass(1000);
        assert!(envoy.record().probes.is_empty() && !envoy.record().is_ticking);
    }
}

#[test]
fn no_probe_is_sent_with_no_cluster_or_with_probing_off() {
    for (cluster, probe) in [("", true), ("actors", false)] {
        let envoy = &mut Envoy::with(json!({"routing": "existing", "probe": probe}));
        envoy.record().cluster = cluster.into();
        let id = envoy.request(&[HOST]);
        envoy.answer(woken());
        assert!(!envoy.stream(id).is_paused);
    }
}

#[test]
fn awake_is_cached_only_for_a_managed_actor_until_a_failure_a_recall_or_the_promises_end() {
    let ends: [fn(&mut Envoy); 3] = [
        |envoy| {
            envoy.pass(10);
            let id = envoy.request(&[HOST]);
            envoy.respond(id, &[(":status", "503")]);
            assert_eq!(envoy.stream(id).refusal, None, "Envoy's own answer stands");
        },
        |envoy| {
            envoy.pass(10);
            let recalled = [("demo/a".into(), NOW)].into();
            envoy.answer_reports_with(ReportResponse { stored: true, recalled });
        },
        |envoy| envoy.pass(10_000),
    ];
    for end in ends {
        let envoy = &mut envoy();
        let is_cached = |envoy: &mut Envoy| {
            let id = envoy.request(&[HOST, (":method", "POST")]);
            !envoy.stream(id).is_paused
        };
        for route in [Route { usable_ms: 0, ..awake() }, Route { is_recallable: true, ..awake() }] {
            assert!(!is_cached(envoy));
            envoy.answer(Some(Outcome::Route(route)));
        }
        assert!(is_cached(envoy));
        end(envoy);
        assert!(!is_cached(envoy));
    }
}

#[test]
fn keys_that_do_not_go_together_are_refused() {
    for (keys, words) in [
        (json!({"name_by": "cluster"}), r#"name_by: needs "routing": "existing""#),
        (json!({"fail_open": true, "routing": "address"}), "fail_open: needs"),
        (json!({"probe": false}), "probe: needs"),
        (json!({"routing": "existing", "name_by": "route", "actor": "a"}), "actor: name_by"),
        (json!({"routing": "existing", "name_by": "Cluster"}), "`host`, `cluster`, `route`"),
    ] {
        let error = parse_config(keys).unwrap_err();
        assert!(error.contains(words), "{error}");
    }
}
