//! The adapter against bytes that come from upstream's own definitions.

use std::{fs, sync::Arc};

use http_body_util::BodyExt;
use parking_lot::Mutex;
use rouse::backend::substrate::{Api, State};
use rouse_proto::Reason;
use rouse_tests::{
    ateapi::grpc_response,
    ports::Port,
    process::in_repository,
    replica::Replica,
    server::{Server, respond},
};

use crate::A;

const APIS: [Api; 3] = [Api::V2026_07, Api::V2026_08, Api::V1];

fn fixture(api: Api, name: &str) -> Vec<u8> {
    fs::read(in_repository(&format!("tests/fixtures/substrate/{api}/{name}.bin"))).unwrap()
}

#[test]
fn every_state_is_decoded() {
    let broken = |state: &str| State::Broken(state.into());
    let identity = "spiffe://cluster.local/ns/pool/sa/worker";
    for api in APIS {
        let running =
            State::Running([10, 0, 0, 7].into(), (api == Api::V1).then(|| identity.into()));
        assert_eq!(api.decode_response(&fixture(api, "resume-response")), Ok(running.clone()));
        let mut states = vec![
            ("running", running),
            ("resuming", State::Stopped),
            ("suspended", State::Stopped),
            ("suspending", State::Suspending),
        ];
        states.extend(match api {
            Api::V1 => [
                ("crashed", broken("CRASHED: out of memory")),
                ("reverting", State::Changing),
                ("running-ipv6", State::Running("fd00::7".parse().unwrap(), None)),
            ],
            _ => [
                ("crashed", broken("CRASHED")),
                ("paused", State::Stopped),
                ("pausing", State::Changing),
            ],
        });
        states.extend((api != Api::V2026_07).then(|| ("deleting", broken("DELETING"))));
        for (name, state) in states {
            assert_eq!(api.decode_actor(&fixture(api, name)), Ok(state), "{api} {name}");
        }
    }
    let page = Api::V1.decode_page(&fixture(Api::V1, "list-response")).unwrap();
    assert_eq!((page.actors, page.cursor), (vec![A.parse().unwrap()], Some("next".into())));
}

#[tokio::test]
async fn suspending_and_listing_send_the_bytes_that_upstream_would_encode() {
    let (port, received) = (Port::free(), Arc::new(Mutex::new(Vec::new())));
    let log = received.clone();
    let _ateapi = Server::start(port.address, None, move |request| {
        let log = log.clone();
        async move {
            let reply = match request.uri().path().strip_prefix("/substrate.ateapi.v1.Control/")? {
                "GetActor" => "running",
                "ListActors" => "list-response",
                _ => "suspend-response",
            };
            let frame = request.into_body().collect().await.ok()?.to_bytes();
            log.lock().push(frame[5..].to_vec());
            grpc_response(Ok(fixture(Api::V1, reply)))
        }
    });
    let backend = format!("--backend=substrate://{port}");
    let flags = [
        &backend,
        "--backend-plaintext",
        "--substrate-api=v1",
        "--idle=2s",
        "--substrate-route-ttl=0s",
    ];
    Replica::start(&flags).await.process.logs(&["asleep", A]).await;
    for name in ["list-request", "suspend-request"] {
        assert!(received.lock().contains(&fixture(Api::V1, name)), "{name}");
    }
}

#[test]
fn the_other_versions_reply_is_never_a_route() {
    for (api, other) in
        APIS.into_iter().flat_map(|api| APIS.map(|other| (api, other))).filter(|(a, b)| a != b)
    {
        for name in ["running", "suspended", "crashed"] {
            let failure = api.decode_actor(&fixture(other, name)).unwrap_err();
            assert_eq!(failure.reason(), Reason::ActorFailed);
            assert!(failure.cause.contains("--substrate-api"), "{failure}");
        }
    }
}

#[tokio::test]
async fn requests_are_the_bytes_that_upstream_would_encode() {
    for api in APIS {
        let (port, received) = (Port::free(), Arc::new(Mutex::new(Vec::new())));
        let log = received.clone();
        let _ateapi = Server::start(port.address, None, move |request| {
            let log = log.clone();
            async move {
                let service = if api == Api::V1 {
                    "/substrate.ateapi.v1.Control/"
                } else {
                    "/ateapi.Control/"
                };
                let method = request.uri().path().strip_prefix(service)?.to_owned();
                let reply = if method == "GetActor" { "suspended" } else { "resume-response" };
                let frame = request.into_body().collect().await.ok()?.to_bytes();
                log.lock().push((method, frame[5..].to_vec()));
                grpc_response(Ok(fixture(api, reply)))
            }
        });
        let (backend, version) = (format!("substrate://{port}"), api.to_string());
        let flags = ["--backend", &backend, "--backend-plaintext", "--substrate-api", &version];
        let outcome = format!("{:?}", Replica::start(&flags).await.wake(A, 5000).await.unwrap());

        assert!(outcome.contains(&format!("10.0.0.7:{}", api.worker_port())), "{outcome}");
        let mut received = received.lock().clone();
        received.dedup();
        let expected = [("GetActor", "get-request"), ("ResumeActor", "resume-request")];
        assert_eq!(
            received,
            expected.map(|(method, name)| (method.to_owned(), fixture(api, name)))
        );
    }
}

#[tokio::test]
async fn a_reply_with_no_grpc_status_is_a_broken_call() {
    for status in [200, 404, 500] {
        let port = Port::free();
        let _proxy = Server::start(port.address, None, move |_| async move { respond(status, "") });
        let flags = ["--backend", &format!("substrate://{port}"), "--backend-plaintext"];
        let outcome = format!("{:?}", Replica::start(&flags).await.wake(A, 300).await.unwrap());
        assert!(outcome.contains("backend_unavailable"), "{status}: {outcome}");
    }
}
