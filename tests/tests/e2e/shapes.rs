//! One table of requests, each sent in every protocol down every path. What the client and the
//! actor see must be what they see with no gateway between them.

use std::{collections::BTreeMap, sync::Arc};

use http::Method;
use rouse_proto::Reason;
use rouse_tests::{
    certs::{Authority, Secrets},
    client::{Call, Reply, connect_http2, connect_http2_over_tls, host_of},
    host::Echo,
    stack::{Plan, Stack},
};
use rustls::ClientConfig;
use serde_json::{Value, json};

use crate::{A, protocols::random_bytes};

#[derive(Clone, Copy, PartialEq)]
enum Expect {
    Same,
    /// HTTP/2 has no way to say it.
    SameInHttp1,
    /// The manual says that Envoy refuses it in HTTP/1.
    SameInHttp2,
    Refused(Reason),
}
use Expect::{Refused, Same, SameInHttp1, SameInHttp2};

type Shape = (&'static str, Expect, fn(Call) -> Call);

#[rustfmt::skip]
const SHAPES: &[Shape] = &[
    ("GET", Same, |call| call),
    ("odd path", Same, |call| call.path("//a/../b%2Fc;d=%20?x=1&x=%zz")),
    ("long path", Same, |call| call.path(&format!("/{}", "p".repeat(30_000)))),
    ("HEAD", Same, |call| call.method(Method::HEAD).path("/bytes/10")),
    ("OPTIONS", Same, |call| call.method(Method::OPTIONS).header("origin", "https://a.test")),
    ("DELETE", Same, |call| call.method(Method::DELETE)),
    ("PROPFIND", Same, |call| call.post("<a/>").method(method("PROPFIND"))),
    ("LIST", SameInHttp2, |call| call.method(method("LIST"))),
    ("VERSION-CONTROL", SameInHttp2, |call| call.method(method("VERSION-CONTROL"))),
    ("GET with a body", Same, |call| call.post("query").method(Method::GET)),
    ("empty POST", Same, |call| call.post("")),
    ("POST of 1 MiB", Same, |call| call.post(random_bytes(1 << 20))),
    ("PUT of 3 MiB", Same, |call| call.post(random_bytes(3 << 20)).method(Method::PUT)),
    ("small chunked POST", Same, |call| call.post_chunked(b"hello")),
    ("chunked POST of 1.1 MB", Same, |call| call.post_chunked(&random_bytes(1_100_000))),
    ("POST that expects a 100", Same, |call| call.post(random_bytes(50_000)).header("expect", "100-continue")),
    ("repeated header", Same, |call| call.header("accept", "a/b").header("accept", "c/d")),
    ("odd headers", Same, |call| call.header("x_under", "1").header("x-empty", "").header("x-bytes", b"\xff")),
    ("cookies", Same, |call| call.header("cookie", (0..180).map(|n| format!("c{n}={n}")).collect::<Vec<_>>().join("; "))),
    ("forwarding headers", Same, |call| call.header("x-forwarded-for", "203.0.113.9").header("forwarded", "for=x")),
    ("a header of 63 KiB", Same, |call| call.header("authorization", "t".repeat(63 << 10))),
    ("990 headers", Same, |call| with_headers(call, 990, 50)),
    ("a header of 65 KiB", Refused(Reason::HeadersTooLarge), |call| call.header("x-large", "t".repeat(65 << 10))),
    ("1,001 headers", Refused(Reason::HeadersTooLarge), |call| with_headers(call, 1001, 1)),
    ("a response with a header of 63 KiB", Same, |call| call.path("/headers/1/64512")),
    ("a response with 990 headers", Same, |call| call.path("/headers/990/50")),
    ("a response with a header of 65 KiB", Refused(Reason::BadResponse), |call| call.path("/headers/1/66560")),
    ("a response with 1,001 headers", Refused(Reason::BadResponse), |call| call.path("/headers/1001/1")),
    ("a response of 5 MB", Same, |call| call.path("/bytes/5000000")),
    ("an event stream", Same, |call| call.path("/events/3/5")),
    ("204", Same, |call| call.path("/status/204")),
    ("the actor's own 431", Same, |call| call.path("/status/431")),
    ("the actor's own 503", Same, |call| call.path("/status/503").post("once")),
    ("WebSocket", Same, |call| call.websocket()),
    ("an offer of TLS", SameInHttp1, |call| call.header("connection", "upgrade").header("upgrade", "TLS/1.2")),
    ("an offer of h2c", SameInHttp1, |call| call.post("body").header("connection", "upgrade").header("upgrade", "h2c")),
    ("an offer of something new", SameInHttp1, |call| call.header("connection", "upgrade").header("upgrade", "HTTP/3.0, SHTTP/1.3")),
];

fn method(name: &str) -> Method {
    name.parse().unwrap()
}

fn with_headers(call: Call, count: usize, size: usize) -> Call {
    (0..count).fold(call, |call, number| call.header(&format!("x-{number}"), "v".repeat(size)))
}

#[derive(Clone, Copy, Debug)]
enum Path {
    Held,
    Cached,
    Replayed,
}

/// About one hop, or added by the gateway as the manual says.
const UNCOMPARED: &[&str] = &[
    "connection",
    "content-length",
    "date",
    "host",
    "sec-websocket-accept",
    "transfer-encoding",
    "upgrade",
    "x-forwarded-proto",
    "x-rouse-held-ms",
    "x-rouse-replay",
];

/// What the client got, and what the actor says that it got.
fn seen(reply: &Reply) -> BTreeMap<String, Value> {
    // A WebSocket opens with 101 in HTTP/1, and with 200 in HTTP/2.
    let status = if reply.status == 101 { 200 } else { reply.status };
    let mut seen = BTreeMap::from([("status".into(), json!(status))]);
    let names =
        reply.headers.keys().map(|name| name.as_str()).filter(|name| !UNCOMPARED.contains(name));
    seen.extend(names.map(|name| (format!("response {name}"), json!(reply.header(name)))));
    match serde_json::from_slice::<Echo>(&reply.body) {
        Ok(Echo { actor, method, authority, path, headers, body_hash, trailers, .. }) => {
            seen.insert(
                "request".into(),
                json!([actor, method, authority, path, body_hash, trailers]),
            );
            let headers =
                headers.into_iter().filter(|(name, _)| !UNCOMPARED.contains(&name.as_str()));
            seen.extend(headers.map(|(name, value)| (format!("request {name}"), json!(value))));
        }
        Err(_) => _ = seen.insert("body".into(), json!(reply.text())),
    }
    seen
}

async fn set_up(stack: &Stack, call: impl Fn() -> Call, path: Path) {
    // A sleep that Envoy knows of leaves it with no route.
    stack.platform.vacate(A);
    call().path("/passive").send().await.assert_refused(Reason::ActorAsleep);
    if !matches!(path, Path::Held) {
        call().send().await.assert_served_by(A);
    }
    if matches!(path, Path::Replayed) {
        stack.platform.vacate(A);
    }
}

async fn compare_all(is_http2: bool, uses_tls: bool) {
    let (authority, files) = (Authority::default(), Secrets::default());
    let certificate = format!("--tls-cert={}", files.put("bundle", &authority.issue().bundle()));
    let envoy = ["--no-wake-path=/passive", &certificate];
    let stack = Plan { replicas: 1, envoy: &envoy[..1 + usize::from(uses_tls)], ..Plan::default() }
        .start()
        .await;
    stack.platform.script(A, |script| script.route_ttl_ms = 60_000);
    let tls: Option<Arc<ClientConfig>> = uses_tls.then(|| Authority::client_config(&[&authority]));
    let http2 = match &tls {
        _ if !is_http2 => None,
        Some(tls) => Some(connect_http2_over_tls(stack.envoy.address, tls).await),
        None => Some(connect_http2(stack.envoy.address).await),
    };
    let call = || match (&http2, &tls) {
        (Some(http2), _) => stack.get(A).over(http2),
        (None, Some(tls)) => stack.get(A).tls(tls),
        (None, None) => stack.get(A),
    };

    let (mut differences, left_out) =
        (Vec::new(), if is_http2 { SameInHttp1 } else { SameInHttp2 });
    for (name, expect, shape) in SHAPES.iter().filter(|(_, expect, _)| *expect != left_out) {
        let direct = Call::new(stack.platform.run(A).address, &host_of(A, "localhost"));
        let control = shape(direct).named("shape").send().await;
        assert_eq!(stack.platform.acts.take("shape"), [A], "{name}");
        let expected = match expect {
            Refused(reason) => {
                BTreeMap::from([("reason".to_owned(), json!([reason.http_status(), reason]))])
            }
            Same | SameInHttp1 | SameInHttp2 => seen(&control),
        };
        for path in [Path::Held, Path::Cached, Path::Replayed] {
            set_up(&stack, call, path).await;
            let got = match (shape(call()).named("shape").try_send().await, expect) {
                (Err(error), _) => {
                    BTreeMap::from([("error".to_owned(), json!(format!("{error:#}")))])
                }
                (Ok(reply), Refused(_)) => BTreeMap::from([(
                    "reason".to_owned(),
                    json!([reply.status, reply.header("x-rouse-reason")]),
                )]),
                (Ok(reply), Same | SameInHttp1 | SameInHttp2) => seen(&reply),
            };
            let mut keys = got.keys().chain(expected.keys());
            if let Some(key) = keys.find(|key| got.get(*key) != expected.get(*key)) {
                let [got, expected] = [&got, &expected].map(|seen| format!("{:?}", seen.get(key)));
                differences
                    .push(format!("{name}, {path:?}: {key} is {got:.200}, not {expected:.200}"));
            }
            let acts = stack.platform.acts.take("shape").len();
            if acts != usize::from(*expect != Refused(Reason::HeadersTooLarge)) {
                differences.push(format!("{name}, {path:?}: acted on {acts} times"));
            }
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[tokio::test]
async fn in_http1() {
    compare_all(false, false).await;
}

#[tokio::test]
async fn in_http1_over_tls() {
    compare_all(false, true).await;
}

#[tokio::test]
async fn in_http2() {
    compare_all(true, false).await;
}

#[tokio::test]
async fn in_http2_over_tls() {
    compare_all(true, true).await;
}
