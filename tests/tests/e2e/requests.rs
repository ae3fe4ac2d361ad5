//! How a request names its actor, and what reaches that actor.

use http::Method;
use rouse_proto::Reason;
use rouse_tests::{
    host::hash,
    stack::{Plan, Stack},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::{A, B};

async fn send_raw(stack: &Stack, request: &[u8]) -> String {
    let mut tcp = TcpStream::connect(stack.envoy.address).await.unwrap();
    tcp.write_all(request).await.unwrap();
    let mut reply = Vec::new();
    tcp.read_to_end(&mut reply).await.unwrap();
    String::from_utf8_lossy(&reply).into_owned()
}

#[tokio::test]
async fn case_port_and_trailing_dot_name_the_same_actor() {
    let stack = Stack::start().await;
    for authority in ["A.Demo.localhost:8080", "a.demo.localhost.", "a.demo.LOCALHOST.:1"] {
        let reply = stack.envoy.get_host(authority).send().await;
        assert_eq!(reply.assert_served_by(A).authority, authority);
    }
    assert_eq!(stack.platform.resumes(A).len(), 1);
}

#[tokio::test]
async fn the_header_wins_over_custom_domains_and_they_over_the_pattern() {
    let envoy =
        &["--actor-header=X-Actor", "--host=Shop.test=demo/a", "--host-pattern={name}.test"];
    let stack = Plan { envoy, ..Plan::default() }.start().await;
    let get = |host| stack.envoy.get_host(host);
    get("solo.test").send().await.assert_served_by("solo");
    get("shop.test:443").send().await.assert_served_by(A);
    get("shop.test").header("x-actor", "Demo/B").send().await.assert_served_by(B);
    for bad in [get("shop.test").header("x-actor", "a/b/c"), get("a.b.test")] {
        bad.send().await.assert_refused(Reason::InvalidActor);
    }
}

#[tokio::test]
async fn the_actor_gets_the_request_unchanged_cold_or_cached() {
    let stack = Stack::start().await;
    stack.platform.script_all(|script| script.route_ttl_ms = 60_000);
    for _ in 0..2 {
        let call = stack.get(A).post("body").method(Method::PATCH).path("//a/../b%2Fc?x=1&x=2");
        let call = call.header("authorization", "Bearer x").header("x-list", "1");
        let call = call.header("x-list", "2").hold(5000).header("x-rouse-other", "1");
        let mut echo = call.send().await.assert_served_by(A);

        assert_eq!((&*echo.method, &*echo.path), ("PATCH", "//a/../b%2Fc?x=1&x=2"));
        assert_eq!(echo.body_hash, hash(b"body"));
        for added in ["x-rouse-replay", "x-forwarded-proto"] {
            echo.headers.remove(added);
        }
        let headers: Vec<_> = echo.headers.iter().map(|(k, v)| format!("{k}: {v}")).collect();
        let sent = [
            "authorization: Bearer x",
            "content-length: 4",
            "host: a.demo.localhost",
            "x-list: 1,2",
        ];
        assert_eq!(headers, sent);
    }
}

#[tokio::test]
async fn trailers_reach_the_actor() {
    let stack = Stack::start().await;
    let request = b"POST / HTTP/1.1\r\nhost: a.demo.localhost\r\nconnection: close\r\n\
        transfer-encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\nx-sum: 7\r\n\r\n";
    let reply = send_raw(&stack, request).await;
    assert!(reply.contains(r#""trailers":{"x-sum":"7"}"#), "{reply}");
}

#[tokio::test]
async fn odd_input_is_forwarded_or_refused_and_the_next_request_works() {
    let stack = Stack::start().await;
    let not_utf8 = b"\xff\xfe".as_slice();
    for name in ["x-odd", "x-request-id", "traceparent", "content-type", "x-rouse-odd"] {
        stack.get(A).header(name, not_utf8).send().await.assert_served_by(A);
    }
    stack.get(A).header("x-rouse-hold-ms", "9".repeat(40)).send().await.assert_served_by(A);
    for hold in [b"-1".as_slice(), b"", b"1.5", b"1s", not_utf8] {
        let reply = stack.get(A).header("x-rouse-hold-ms", hold).send().await;
        reply.assert_refused(Reason::InvalidDeadline);
    }
    stack.get(A).hold(1).hold(2).send().await.assert_refused(Reason::InvalidDeadline);
    let long = format!("{}.demo.localhost", "a".repeat(64));
    for host in ["127.0.0.1:80", "[::1]", "localhost", "-a.demo.localhost", "..localhost", &long] {
        stack.envoy.get_host(host).send().await.assert_refused(Reason::InvalidActor);
    }
    for head in ["GET / HTTP/1.1\r\nhost:\r\nconnection: close\r\n\r\n", "GET / HTTP/1.0\r\n\r\n"] {
        let reply = send_raw(&stack, head.as_bytes()).await;
        assert!(reply.contains("x-rouse-reason: invalid_actor"), "{head}: {reply}");
    }
    stack.get(B).send().await.assert_served_by(B);
}

#[tokio::test]
async fn no_header_chooses_the_address() {
    let stack = Stack::start().await;
    let other = stack.platform.run(B).address.to_string();
    let forged = stack.get(B).send().await.assert_served_by(B).headers["x-rouse-replay"].clone();
    for round in 0..2 {
        let call = stack.get(A).header("x-envoy-original-dst-host", &other);
        let call = call.header("x-rouse-replay", &forged).header("x-rouse-replay", &forged);
        let call = call.header("x-rouse-address", &other);
        let echo = call.header("x-rouse-actor", B).send().await.assert_served_by(A);
        assert!(!echo.headers["x-rouse-replay"].contains(B), "round {round}");
        // The second round is replayed, and so reaches the listener that trusts the header.
        stack.platform.suspend(A).await;
        stack.platform.script(A, |script| script.route_ttl_ms = 60_000);
        stack.get(A).send().await.assert_served_by(A);
        stack.platform.suspend(A).await;
    }
    assert!(stack.envoy.stat("cluster.replay.upstream_rq_total").await > 0);
}
