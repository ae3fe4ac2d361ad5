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

const APIS: [Api; 2] = [Api::V2026_07, Api::V2026_08];

fn fixture(api: Api, name: &str) -> Vec<u8> {
    fs::read(in_repository(&format!("tests/fixtures/substrate/{api}/{name}.bin"))).unwrap()
}

#[test]
fn every_state_is_decoded() {
    let running = State::Running([10, 0, 0, 7].into());
    for api in APIS {
        for (name, state) in [
            ("running", running),
            ("resuming", State::Stopped),
            ("suspended", State::Stopped),
            ("paused", State::Stopped),
            ("suspending", State::Stopping),
            ("pausing", State::Stopping),
            ("crashed", State::Broken("CRASHED")),
        ] {
            assert_eq!(api.decode_actor(&fixture(api, name)), Ok(state), "{api} {name}");
        }
        assert_eq!(api.decode_resumed(&fixture(api, "resume-response")), Ok(running));
    }
    let deleting = fixture(Api::V2026_08, "deleting");
    assert_eq!(Api::V2026_08.decode_actor(&deleting), Ok(State::Broken("DELETING")));
}

#[test]
fn the_other_versions_reply_is_never_a_route() {
    for (api, other) in [(APIS[0], APIS[1]), (APIS[1], APIS[0])] {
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
                let method = request.uri().path().strip_prefix("/ateapi.Control/")?.to_owned();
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
