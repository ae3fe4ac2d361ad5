//! The adapter against bytes that come from upstream's own definitions.

use std::{fs, sync::Arc};

use http_body_util::BodyExt;
use parking_lot::Mutex;
use rouse_tests::{
    ateapi::{Api, grpc_response},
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

        assert!(
            outcome.contains(&format!("10.0.0.7:{}", if api == Api::V2026_07 { 80 } else { 443 })),
            "{outcome}"
        );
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
