//! These tests cover `name_by`, and the destinations that are no actors.

use rouse_proto::v1::Presence;

use super::{mock::Envoy, *};
use crate::destination::{DestinationLookup, Destinations, actor_of_cluster, actor_of_route};

fn envoy() -> Envoy {
    let envoy = Envoy::with(json!({"routing": "existing", "name_by": "cluster"}));
    envoy.record().cluster = "outbound|80||web.shop.svc.cluster.local".into();
    envoy
}

fn resource(annotation: &[u8]) -> Vec<u8> {
    let annotations = wire::serialize_pairs(&[("other", &b"x"[..]), ("rouse-actor", annotation)]);
    wire::serialize_pairs(&[
        ("annotations", &annotations[..]),
        ("name", b"front"),
        ("namespace", b"shop"),
    ])
}

#[test]
fn only_a_cluster_for_a_service_names_an_actor() {
    for (cluster, actor) in [
        ("outbound|80||web.shop.svc.cluster.local", Some("shop/web")),
        ("outbound|8080|v2|web.shop.svc.corp.example", Some("shop/web")),
        ("inbound-vip|80|http/v1|web.shop.svc.cluster.local", Some("shop/web")),
        ("inbound|8080||", None),
        ("outbound|443||api.example.com", None),
        ("outbound|80||web.shop", None),
        ("PassthroughCluster", None),
        ("", None),
    ] {
        assert_eq!(actor_of_cluster(cluster.as_bytes()), actor.map(|id| id.parse().unwrap()));
    }
}

#[test]
fn an_annotation_names_an_actor_only_in_its_routes_namespace() {
    for named in ["web", " Web\n", "shop/web"] {
        assert_eq!(actor_of_route(&resource(named.as_bytes())), Ok("shop/web".parse().ok()));
    }
    for (named, words) in
        [("bank/web", "another namespace"), ("web.bank", "no Service"), ("", "no Service")]
    {
        assert!(actor_of_route(&resource(named.as_bytes())).unwrap_err().contains(words));
    }
    assert_eq!(actor_of_route(&[]), Ok(None));
    for_all(bytes(), |named| match actor_of_route(&resource(&named)) {
        Ok(actor) => assert_eq!(actor.unwrap().space(), Some("shop")),
        Err(warning) => assert!(!warning.contains(char::is_control), "{warning:?}"),
    });
    for_all(bytes(), |malformed| assert_eq!(actor_of_route(&malformed), Ok(None)));
}

#[test]
fn a_destination_that_is_no_actor_passes_untouched_until_it_becomes_one() {
    let envoy = &mut envoy();
    let sent = [("x-rouse-hold-ms", "soon"), (":authority", "a.demo.localhost")];
    let first = envoy.request(&sent);
    assert_eq!(envoy.answer_peeks(Presence::NoActor), 1);
    assert!(!envoy.stream(first).is_paused);
    let mut checks = 0;
    for _ in 0..100 {
        let id = envoy.request(&sent);
        assert!(!envoy.stream(id).is_paused && envoy.stream(id).request == mock::headers(&sent));
        envoy.pass(100);
        checks += envoy.answer_peeks(Presence::NoActor);
    }
    assert!((8..=10).contains(&checks), "{checks}");

    envoy.pass(2100);
    envoy.request(&[(":authority", "web")]);
    envoy.answer_peeks(Presence::Down);
    assert_eq!(envoy.record().calls[0].message.actor, "shop/web");
}

#[test]
fn an_actor_that_has_gone_passes_and_needs_no_coordinator_from_then_on() {
    let envoy = &mut envoy();
    let first = envoy.request(&[]);
    envoy.answer_peeks(Presence::Unknown);
    envoy.answer(refusal(Reason::ActorNotFound));
    envoy.pass(5000);
    assert!(!envoy.stream(first).is_paused && envoy.stream(first).refusal.is_none());

    let stale = envoy.request(&[]);
    assert_eq!(envoy.answer(None).timeout, 250);
    assert!(!envoy.stream(stale).is_paused);
    for _ in 0..50 {
        let id = envoy.request(&[]);
        assert!(!envoy.stream(id).is_paused);
        envoy.pass(100);
        envoy.answer_peeks(Presence::Unknown);
    }
}

#[test]
fn a_routes_annotation_is_remembered_briefly_and_only_under_a_name_that_identifies_the_route() {
    for (route_name, is_remembered) in
        [("httproute/shop/front/rule/0/match/0/*", true), ("", false)]
    {
        let envoy = &mut Envoy::with(json!({"routing": "existing", "name_by": "route"}));
        envoy.record().route_name = route_name.into();
        let passes = |envoy: &mut Envoy| {
            let id = envoy.request(&[]);
            !envoy.stream(id).is_paused
        };
        assert!(passes(envoy));
        envoy.record().route_resource = resource(b"web");
        assert_eq!(passes(envoy), is_remembered);
        envoy.pass(100);
        assert!(!passes(envoy));
    }
}

#[test]
fn a_stream_counts_as_use_from_when_its_destination_becomes_an_actor() {
    let envoy = &mut envoy();
    let id = envoy.request(&[]);
    for (presence, is_used) in [(Presence::NoActor, false), (Presence::Running, true)] {
        for _ in 0..30 {
            envoy.answer_peeks(presence);
            envoy.pass(100);
        }
        assert_eq!(envoy.answer_reports(true).contains(&"shop/web".into()), is_used);
    }
    envoy.end(id);
    envoy.pass(1000);
    assert!(!envoy.record().is_ticking);
}

#[test]
fn a_backend_too_slow_for_a_request_to_wait_for_is_asked_in_the_background() {
    let envoy = &mut envoy();
    for answer in [Presence::NoActor, Presence::Unknown] {
        envoy.pass(3000);
        let id = envoy.request(&[]);
        envoy.answer_peeks(answer);
        envoy.end(id);
    }
    envoy.pass(10);
    assert_eq!(envoy.answer_peeks(Presence::Down), 1);
    envoy.request(&[]);
    assert_eq!(envoy.record().calls[0].method, "Wake");
}

#[test]
fn a_request_that_ends_unsorted_leaves_no_call() {
    let envoy = &mut envoy();
    let id = envoy.request(&[]);
    envoy.end(id);
    assert!(envoy.record().calls.is_empty());
}

#[test]
fn the_table_of_destinations_is_bounded() {
    let (mut table, name) =
        (Destinations::default(), |number| format!("a/n{number}").parse().unwrap());
    (0..=20_000).for_each(|number| _ = table.learn(&name(number), Presence::NoActor, NOW, NOW));
    assert_eq!(table.find(&name(0), NOW), DestinationLookup::Miss);
    assert_eq!(table.find(&name(1), NOW), DestinationLookup::NoActor { wants_check: false });
}
