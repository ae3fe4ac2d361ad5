use std::{cell::Cell, sync::Arc};

use rouse_proto::v1::{PassiveRule, ResolveResponse};

use super::{
    directory::{entry, resolve},
    mock::Envoy,
    worker::route,
    *,
};
use crate::{admission_cache::AdmissionCache, host::Pairs};

/// Each of these headers changes a request's admission under some config below.
const HEADERS: [(&str, &str); 27] = [
    (":authority", "A.demo.localhost:1"),
    (":authority", "b.demo.localhost"),
    (":authority", "/to/demo/c"),
    (":authority", "d"),
    (":method", "POST"),
    (":method", "CONNECT"),
    (":path", "/health"),
    (":path", "/to/demo/c"),
    (":path", "/to/demo/c/health"),
    (":path", "/to/demo/c/x/../../d"),
    (":path", "/to/demo/cc?x"),
    ("accept", "text/html"),
    ("sec-fetch-mode", "navigate"),
    ("content-type", "application/grpc"),
    ("content-length", "5"),
    ("content-length", "2000000"),
    ("expect", "100-continue"),
    ("upgrade", "websocket"),
    ("grpc-timeout", "1S"),
    ("user-agent", "a bot"),
    ("x-actor", "demo/d"),
    ("x-actor", "d"),
    ("x-actor", HOST.1),
    ("x-rouse-hold-ms", "0"),
    ("x-rouse-hold-ms", "junk"),
    ("x-rouse-wait", "1"),
    ("x-rouse-replay", "demo/a 10.0.0.1:80 5 5 0 0 0"),
];

fn configs() -> impl Strategy<Value = Value> {
    let keys = vec![
        ("replay", json!({"listener": "outer"})),
        ("actor", json!("demo/only")),
        ("actor_header", json!("x-actor")),
        ("path_pattern", json!("/to/{space}/{name}")),
        ("no_wake_paths", json!(["/health"])),
        ("waiting_page", json!(true)),
        ("max_headers", json!(3)),
        ("max_header_bytes", json!(60)),
        ("hold", json!("3s")),
    ];
    prop::sample::subsequence(keys, 0..5).prop_map(Value::from_iter)
}

fn entries() -> impl Strategy<Value = Option<ResolveResponse>> {
    let plain = ResolveResponse { actor: "demo/e".into(), ..ResolveResponse::default() };
    let bots = PassiveRule { header: "user-agent".into(), ..PassiveRule::default() };
    let probes = PassiveRule { path: "/health".into(), ..PassiveRule::default() };
    prop::option::of(prop::sample::select(vec![
        ResolveResponse { hold_ms: Some(7000), ..plain.clone() },
        ResolveResponse { waiting_page: Some(true), ..plain.clone() },
        ResolveResponse { wakes_only_on_navigation: true, ..plain.clone() },
        ResolveResponse { passive: vec![bots, probes], ..plain },
    ]))
}

#[test]
fn a_cached_admission_gives_what_admission_would() {
    let followed = Cell::new(0);
    for_all((configs(), entries()), |(keys, answer)| {
        let config = parse_config(keys).unwrap();
        let entry = answer.map(|answer| Arc::new(ResolvedActor::from(answer)));
        // Each request is tried before and after a plain one of each way to name an actor.
        let plain = [("x-other", "1"), (":path", "/to/demo/c/x"), ("x-actor", "d")];
        let pairs = plain.into_iter().flat_map(|plain| HEADERS.map(|other| [plain, other]));
        for pair in pairs.flat_map(|[plain, other]| [[plain, other], [other, plain]]) {
            let mut admissions = AdmissionCache::default();
            for (header, time) in pair.into_iter().zip([NOW, NOW + 70]) {
                let headers = &mock::headers(&[HOST, (":method", "GET"), (":path", "/"), header]);
                let mut head = RequestHead::read(headers.pairs(), config.actor_header.as_deref());
                head.has_body = head.method == b"POST" || head.content_length.is_some();
                let route = &RouteMetadata::default();
                let arrival =
                    ArrivingRequest { config: &config, route, head: &head, headers, time };
                let Ok(naming) = arrival.name() else {
                    assert!(admissions.find(&config, &head, headers).is_none());
                    continue;
                };
                let named =
                    ResolvedActor { actor: naming.query.actor.clone(), ..ResolvedActor::default() };
                let admission = arrival.admit(&naming, entry.as_deref().unwrap_or(&named));
                if let Some(admission_cache) = admissions.find(&config, &head, headers) {
                    assert_eq!(
                        Admission::Serve(admission_cache.to_request(&head, time)),
                        admission
                    );
                    followed.set(followed.get() + 1);
                }
                if let Admission::Serve(request) = admission {
                    admissions.note(&config, &head, headers, &request, entry.clone());
                }
            }
        }
    });
    assert!(followed.get() > 1000, "{followed:?}");
}

#[test]
fn each_way_to_name_an_actor_is_cached_beside_rules_that_do_not_apply() {
    let keys = json!({"actor_header": "x-actor", "path_pattern": "/to/{name}", "no_wake_paths": ["/health"]});
    let (config, request) = (parse_config(keys).unwrap(), served(admit(json!({}), &[HOST])));
    let bots = PassiveRule { header: "user-agent".into(), ..PassiveRule::default() };
    let entry = Arc::new(ResolvedActor { passive: vec![bots.into()], ..ResolvedActor::default() });
    for name in [HOST, (":path", "/to/a/x"), ("x-actor", "a")] {
        let headers = &mock::headers(&[HOST, name]);
        let head = RequestHead::read(headers.pairs(), config.actor_header.as_deref());
        let mut admissions = AdmissionCache::default();
        admissions.note(&config, &head, headers, &request, Some(entry.clone()));
        assert!(admissions.find(&config, &head, headers).is_some(), "{name:?}");
    }
}

fn woken(envoy: &mut Envoy) -> String {
    envoy.request(&[HOST]);
    envoy.record().calls.pop().unwrap().message.actor
}

#[test]
fn a_route_with_metadata_neither_reads_nor_fills_the_admission_cache() {
    let mut envoy = Envoy::with(json!({}));
    for (metadata, actor) in [(&[][..], "demo/a"), (&[("actor", "shop")], "shop")].repeat(2) {
        envoy.record().route_metadata = mock::headers(metadata);
        assert_eq!(woken(&mut envoy), actor);
    }
}

#[test]
fn a_cached_admission_ends_with_the_directorys_answer() {
    let mut envoy = Envoy::with(json!({"directory": true}));
    envoy.request(&[HOST]);
    resolve(&mut envoy, Some(entry(1, "old")));
    envoy.record().calls.clear();
    envoy.pass(400);
    assert_eq!(woken(&mut envoy), "old");
    envoy.pass(10);
    resolve(&mut envoy, Some(entry(2, "new")));
    assert_eq!(woken(&mut envoy), "new");
}

#[test]
fn the_admission_cache_has_a_bound() {
    let (config, request) = (parse_config(json!({})).unwrap(), served(admit(json!({}), &[HOST])));
    let mut admissions = AdmissionCache::default();
    let long = format!("a.demo.localhost:{}", "0".repeat(1000));
    let hosts: Vec<_> = (0..30_000).map(|port| format!("a.demo.localhost:{port}")).collect();
    fn head(host: &str) -> RequestHead<'_> {
        RequestHead::read([(&b":authority"[..], host.as_bytes())].into_iter(), None)
    }
    let headers = &mock::headers(&[]);
    for host in hosts.iter().chain([&long]) {
        admissions.note(&config, &head(host), headers, &request, None);
    }
    let is_kept = |host: &&String| admissions.find(&config, &head(host), headers).is_some();
    let kept = hosts.iter().filter(is_kept).count();
    assert!((1..=14_000).contains(&kept), "{kept}");
    assert!(!is_kept(&&long));
}

#[test]
fn a_cached_admission_takes_no_other_actors_route_from_its_host() {
    let mut envoy =
        Envoy::with(json!({"actor_header": "x-actor", "replay": {"listener": "outer"}}));
    let visits = [
        (&[HOST][..], &[][..], "10.0.0.1:80"),
        (&[HOST, ("x-actor", "b")], &[], "10.0.0.2:80"),
        (&[HOST], &[("actor", "c")], "10.0.0.3:80"),
    ];
    for (headers, metadata, address) in visits {
        envoy.record().route_metadata = mock::headers(metadata);
        envoy.request(headers);
        envoy.answer(route(address, 10_000, false));
    }
    for (headers, metadata, address) in visits.repeat(3) {
        envoy.record().route_metadata = mock::headers(metadata);
        let id = envoy.request(headers);
        assert_eq!(envoy.stream(id).upstream.unwrap().0, address);
    }
}

#[test]
fn a_full_cache_keeps_a_route_that_is_used_through_its_cached_admission() {
    let mut envoy = Envoy::with(json!({"replay": {"listener": "outer", "cached_routes": 2}}));
    let mut looks_up = |host: &str| {
        let id = envoy.request(&[(":authority", host)]);
        let is_held = envoy.stream(id).upstream.is_none();
        if is_held {
            envoy.answer(route("10.0.0.1:80", 10_000, false));
        }
        is_held
    };
    assert!(looks_up("busy.demo.localhost"));
    for number in 0..10 {
        assert!(looks_up(&format!("n{number}.demo.localhost")));
        assert!(!looks_up("busy.demo.localhost"), "{number}");
    }
}
