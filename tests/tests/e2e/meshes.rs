//! The filter in a gateway that does its own routing, with the keys that the chart gives it.

use std::{net::SocketAddr, sync::Arc};

use parking_lot::Mutex;
use rouse_proto::Reason;
use rouse_tests::{
    client::{Pending, assert_all_served},
    mesh::{Mesh, MeshPlan, Shape},
    platform::{Platform, Reply},
    ports::Port,
    replica::Replica,
    server::{Server, header, respond},
    stack::start_replicas,
    valkey::Valkey,
    wait::{ms, until, until_some},
};
use tokio::time::sleep;

use crate::{A, B, C};

async fn start_backend(flags: &[&str]) -> (Arc<Platform>, Replica) {
    let platform = Platform::start();
    platform.script_all(|script| (script.route_ttl_ms, script.is_unguarded) = (60_000, true));
    let replica = Replica::start(&[&["--backend", &platform.url()], flags].concat()).await;
    (platform, replica)
}

/// The tests that are not about `fail_open` turn it off, since a starved coordinator would make
/// their requests pass.
async fn plan(shape: Shape, replica: &Replica) -> MeshPlan {
    let mut plan = MeshPlan::from_chart(shape, replica.listen.address).await;
    plan.keys["fail_open"] = false.into();
    plan
}

fn herd(mesh: &Mesh, actor: &str) -> Vec<Pending> {
    (0..10).map(|_| mesh.get(actor).post(vec![b'x'; 1000]).start()).collect()
}

async fn until_running(platform: &Platform, actor: &str) -> SocketAddr {
    until_some("it has been resumed", async || platform.host(actor)).await.address
}

async fn until_more_probes(mesh: &Mesh) {
    let probes = async || mesh.envoy.stat("wasmcustom.rouse.filter.probes").await;
    let before = probes().await;
    until("more probes have failed", async || probes().await > before + 5).await;
}

#[tokio::test]
async fn waiters_outlast_no_endpoint_an_old_one_and_a_sidecar_that_cannot_reach_its_pod() {
    let (platform, replica) = start_backend(&["--ready-check=http:/status/200"]).await;
    let (dead, sidecar, seen) = (Port::free(), Port::free(), Arc::new(Mutex::new(Vec::new())));
    let log = seen.clone();
    let _sidecar = Server::start(sidecar.address, None, move |request| {
        let agent = header(request.headers(), "user-agent");
        log.lock().push(format!("{} {} {agent}", request.method(), request.uri().path()));
        async { respond(503, "upstream connect error") }
    });
    for (shape, program, actor) in
        [(Shape::Istio, "envoy", A), (Shape::EnvoyGateway, "envoy-oldest", B)]
    {
        let mut plan = plan(shape, &replica).await.route(actor);
        (plan.workers, plan.program) = (2, program);
        let mesh = plan.start().await;
        let mut held = herd(&mesh, actor);
        let address = until_running(&platform, actor).await;
        until_more_probes(&mesh).await;
        // These come when the actor is ready, and so wait for no resume.
        held.extend(herd(&mesh, actor));
        for endpoint in [dead.address, sidecar.address] {
            mesh.list(actor, &[endpoint]).await;
            until_more_probes(&mesh).await;
        }
        mesh.list(actor, &[address]).await;
        assert_all_served(held, actor).await;
        assert_eq!(platform.resumes(actor).len(), 1);
    }
    let seen = seen.lock();
    assert!(
        !seen.is_empty() && seen.iter().all(|one| one == "GET /status/200 rouse-probe"),
        "{seen:?}"
    );
}

#[tokio::test]
async fn a_gateway_whose_replica_saw_nothing_of_the_wake_waits_for_its_endpoint_too() {
    let (platform, valkey) = (Platform::start(), Valkey::start(&[]).await);
    let flags = ["--backend", &platform.url(), "--valkey", &valkey.url(), "--idle=1h"];
    let replicas = start_replicas(2, &flags).await;
    let mesh = plan(Shape::Istio, &replicas[1]).await.route(A).start().await;
    replicas[0].wake(A, 20_000).await.unwrap();
    let held = herd(&mesh, A);
    until_more_probes(&mesh).await;
    mesh.list(A, &[until_running(&platform, A).await]).await;
    assert_all_served(held, A).await;
}

#[tokio::test]
async fn an_endpoint_that_is_later_than_the_idle_time_and_a_long_stream_both_keep_the_actor_awake()
{
    let (platform, replica) = start_backend(&["--idle=2s"]).await;
    let mesh = plan(Shape::Istio, &replica).await.route(A).start().await;
    let held = herd(&mesh, A);
    let address = until_running(&platform, A).await;
    sleep(ms(6000)).await;
    mesh.list(A, &[address]).await;
    assert_all_served(held, A).await;
    mesh.get(A).path("/events/6/1000").send().await.assert_served();
    assert!(platform.stops(A).is_empty());

    // A probe from a proxy further out neither keeps the actor awake nor wakes it.
    until("it sleeps under probes", async || {
        let reply = mesh.get(A).header("user-agent", "rouse-probe").send().await;
        reply.header("x-rouse-reason") == Reason::ActorAsleep.name()
    })
    .await;
    platform.until_asleep(A).await;
    let held = herd(&mesh, A);
    platform.until_resumes(A, 2).await;
    mesh.list(A, &[until_running(&platform, A).await]).await;
    assert_all_served(held, A).await;
}

#[tokio::test]
async fn an_awake_actor_costs_no_call_until_a_connection_fails_and_other_services_pass_untouched() {
    let (platform, replica) = start_backend(&["--idle=1h"]).await;
    platform.script(B, |script| script.lookup = Reply::Status(404, ""));
    let mesh = plan(Shape::Istio, &replica).await.route(A).route(B).start().await;
    mesh.list(A, &[platform.run(A).address]).await;
    mesh.list(B, &[platform.run("the/service").address]).await;
    mesh.get(A).send().await.assert_served_by(A);
    until("the other Service is known to be no actor", async || {
        mesh.get(B).send().await.assert_served();
        mesh.get(B).header("x-rouse-hold-ms", "not ours").send().await.status == 200
    })
    .await;
    let before = platform.lookups(A);
    for _ in 0..100 {
        mesh.get(A).send().await.assert_served_by(A);
        let reply = mesh.get(B).header("x-rouse-hold-ms", "not ours").send().await;
        assert_eq!(reply.assert_served_by("the/service").headers["x-rouse-hold-ms"], "not ours");
    }
    assert!(platform.lookups(A) - before < 5 && platform.lookups(B) < 25);

    platform.suspend(A).await;
    assert_eq!(mesh.get(A).send().await.status, 503);
    let held = herd(&mesh, A);
    mesh.list(A, &[until_running(&platform, A).await]).await;
    assert_all_served(held, A).await;

    platform.script(B, |script| script.lookup = Reply::Normal);
    until("the Service has become an actor", async || {
        mesh.get(B).send().await.assert_served();
        !platform.resumes(B).is_empty()
    })
    .await;
}

#[tokio::test]
async fn a_route_with_no_annotation_or_a_bad_one_wakes_nothing_and_is_logged_once() {
    let (platform, replica) = start_backend(&[]).await;
    let mut plan = plan(Shape::EnvoyGateway, &replica).await.annotated_route(A, None);
    plan.workers = 2;
    let plan =
        plan.annotated_route(B, Some("bank/vault")).annotated_route(C, Some("c\nforged line"));
    let mesh = plan.start().await;
    let service = platform.run("the/service").address;
    for route in [A, B, C] {
        mesh.list(route, &[service]).await;
        assert_all_served(herd(&mesh, route), "the/service").await;
    }
    mesh.envoy.process.logs(&["route demo/b", "bank/vault", "another namespace"]).await;
    mesh.envoy.process.logs(&["route demo/c", r"c\nforged line"]).await;
    assert_eq!(mesh.envoy.process.log().matches("rouse wakes nothing").count(), 2);
    assert_eq!([A, B, C, "bank/vault"].map(|actor| platform.lookups(actor)), [0; 4]);
}

#[tokio::test]
async fn with_fail_open_no_fault_of_rouses_stops_traffic_to_what_runs() {
    let (platform, mut replica) = start_backend(&[]).await;
    let plan = MeshPlan::from_chart(Shape::Istio, replica.listen.address).await;
    let mesh = plan.route(A).route(B).start().await;
    for actor in [A, B] {
        mesh.list(actor, &[platform.run(actor).address]).await;
    }
    mesh.get(A).send().await.assert_served_by(A);
    let all_are_served = async || {
        for actor in [A, B, A] {
            assert_all_served(herd(&mesh, actor), actor).await;
        }
    };
    for fault in [Reply::Status(500, ""), Reply::Silence] {
        platform.script_all(|script| script.lookup = fault);
        all_are_served().await;
    }
    replica.process.freeze();
    all_are_served().await;
    replica.process.kill();
    all_are_served().await;

    platform.script_all(|script| script.lookup = Reply::Normal);
    replica.restart().await;
    platform.suspend(A).await;
    until("it is woken again", async || {
        mesh.get(A).hold(0).send().await;
        platform.host(A).is_some()
    })
    .await;
}
