//! Clients and servers as they come.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU16, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use rouse_proto::Reason;
use rouse_tests::{
    browser::Browser,
    certs::{Authority, Secrets},
    platform::{Platform, Reply},
    ports::Port,
    process::{Process, tool},
    replica::Replica,
    server::{Peer, Server, header, respond},
    stack::{Plan, Stack, envoy_for},
    wait::{ms, until},
};
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::sleep,
};

use crate::{A, B};

#[tokio::test]
async fn a_browser_opens_a_websocket_through_tls_held_cached_and_replayed() {
    let (authority, files) = (Authority::default(), Secrets::default());
    let certificate = format!("--tls-cert={}", files.put("bundle", &authority.issue().bundle()));
    let envoy = &[&certificate, "--no-wake-path=/passive", "--access-log=access.log"];
    let (stack, browser) =
        (Plan { envoy, ..Plan::default() }.start().await, Browser::start().await);
    stack.platform.script(A, |script| script.route_ttl_ms = 60_000);
    let origin = format!("a.demo.localhost:{}", stack.envoy.address.port());
    browser.open(&format!("https://{origin}/status/200")).await;
    let echo = format!(
        "new Promise(end => {{ const socket = new WebSocket('wss://{origin}/websocket');
         socket.onopen = () => socket.send('ping');
         socket.onmessage = event => {{ end(event.data); socket.close() }};
         socket.onclose = event => end(event.code) }})"
    );

    assert_eq!(browser.evaluate(&echo).await, "ping", "cached");
    stack.platform.suspend(A).await;
    assert_eq!(browser.evaluate(&echo).await, "ping", "replayed");
    stack.platform.suspend(A).await;
    assert_eq!(browser.evaluate("fetch('/passive').then(reply => reply.status)").await, 503);
    assert_eq!(browser.evaluate(&echo).await, "ping", "held");
    assert_eq!(
        stack.envoy.stat("http.clients.downstream_cx_http1_total").await,
        0,
        "all in HTTP/2"
    );
}

#[tokio::test]
async fn envoy_closes_an_idle_connection_before_a_server_that_waits_two_seconds() {
    let (stack, port) = (Stack::start().await, Port::free());
    let mut node = tool("node");
    // It takes a while to close, so a request that is sent meanwhile is lost.
    node.arg("--eval").arg(format!(
        "require('net').createServer(socket => {{ let idle;
           socket.on('error', () => {{}}).on('data', () => {{
             if (idle === null) return socket.destroy();
             clearTimeout(idle); idle = setTimeout(() => idle = null, 2000);
             socket.write('HTTP/1.1 200 OK\\r\\ncontent-length: 0\\r\\n\\r\\n') }}) }}).listen({}, '127.0.0.1')",
        port.number()
    ));
    let mut node = Process::start(node);
    node.until_listening(&port).await;
    stack.platform.place(A, port.address, true);
    for _ in 0..2 {
        stack.get(A).send().await.assert_served();
        sleep(ms(2100)).await;
    }

    let patient = envoy_for(&stack.replicas, &["--actor-keep-alive=1m"]).await;
    let first = patient.get(B).send().await.assert_served_by(B).peer;
    sleep(ms(1500)).await;
    assert_eq!(patient.get(B).send().await.assert_served_by(B).peer, first);
}

#[tokio::test]
async fn forwarding_headers_follow_the_trusted_hops_on_every_path() {
    let mut stack = Stack::start().await;
    stack.platform.script(A, |script| script.route_ttl_ms = 60_000);
    for (flags, kept, appended) in [
        (&[][..], true, false),
        (&["--trusted-hops=1"], true, true),
        (&["--trusted-hops=0"], false, true),
    ] {
        stack.envoy = envoy_for(&stack.replicas, flags).await;
        for path in ["held", "cached", "replayed"] {
            if path != "cached" && stack.platform.host(A).is_some() {
                stack.platform.vacate(A);
            }
            let call = stack
                .get(A)
                .header("x-forwarded-for", "203.0.113.9")
                .header("x-forwarded-proto", "https");
            let headers =
                call.header("x-real-ip", "203.0.113.9").send().await.assert_served_by(A).headers;
            let hops: Vec<_> = headers["x-forwarded-for"].split(',').collect();
            assert_eq!(
                (
                    hops[0] == "203.0.113.9",
                    headers["x-forwarded-proto"] == "https",
                    headers.contains_key("x-real-ip"),
                    hops.len()
                ),
                (kept, kept, kept, usize::from(kept) + usize::from(appended)),
                "{flags:?} {path}: {headers:?}"
            );
            assert!(!headers.keys().any(|name| name.starts_with("x-envoy")), "{headers:?}");
        }
    }
}

async fn start_checking(check: &str) -> (Stack, Port) {
    let flag = format!("--ready-check={check}");
    let (stack, port) = (Plan { serve: &[&flag], ..Plan::default() }.start().await, Port::free());
    stack.platform.place(A, port.address, false);
    (stack, port)
}

fn start_checking_host(port: &Port) -> Server {
    Server::start(port.address, None, async |request| {
        respond(if header(request.headers(), "host") == "a.demo.localhost" { 200 } else { 400 }, "")
    })
}

/// It answers every request with whatever status is stored.
fn start_answering(port: &Port, status: u16) -> (Server, Arc<AtomicU16>) {
    let status = Arc::new(AtomicU16::new(status));
    let answer = status.clone();
    (
        Server::start(port.address, None, move |_| {
            std::future::ready(respond(answer.load(Relaxed), ""))
        }),
        status,
    )
}

#[tokio::test]
async fn a_program_that_checks_its_host_is_ready() {
    let (stack, port) = start_checking("http:/healthz").await;
    let _picky = start_checking_host(&port);
    stack.get(A).hold(5000).send().await.assert_served();
}

#[tokio::test]
async fn a_caller_with_another_host_does_not_fail_the_ready_check() {
    let envoy = &["--host=monitor.test=demo/a"];
    let serve = &["--ready-check=http:/"];
    let (stack, port) =
        (Plan { replicas: 1, serve, envoy, ..Plan::default() }.start().await, Port::free());
    stack.platform.place(A, port.address, false);
    let held = stack.get(A).start();
    stack.until_waiters(1).await;
    let _stray = stack.envoy.get_host("monitor.test").start();
    stack.until_waiters(2).await;
    let _picky = start_checking_host(&port);
    held.await.unwrap().assert_served();
}

#[tokio::test]
async fn a_login_page_counts_as_ready_and_a_proxys_error_does_not() {
    let (stack, port) = start_checking("http").await;
    let (_server, status) = start_answering(&port, 502);
    stack.get(A).hold(500).send().await.assert_refused(Reason::ResumeInProgress);
    status.store(302, Relaxed);
    assert_eq!(stack.get(A).send().await.status, 302);
}

#[tokio::test]
async fn a_slow_health_path_passes_and_then_keeps_no_request_waiting() {
    let (stack, port) = start_checking("http:/healthz").await;
    let _slow = Server::start(port.address, None, async |request| {
        sleep(ms(if request.uri().path() == "/healthz" { 2500 } else { 0 })).await;
        respond(200, "")
    });
    for replica in &stack.replicas {
        assert!(format!("{:?}", replica.wake(A, 10_000).await.unwrap()).starts_with("Route"));
    }
    for _ in 0..6 {
        sleep(ms(400)).await;
        stack.get(A).hold(1500).send().await.assert_served();
    }
}

#[tokio::test]
async fn an_actor_that_was_ready_is_probed_first_while_another_replica_wakes_it() {
    let (stack, port) = start_checking("http:/").await;
    let (_server, status) = start_answering(&port, 200);
    stack.replicas[0].wake(A, 5000).await.unwrap();

    status.store(503, Relaxed);
    let route = json!({"address": port.address}).to_string();
    stack
        .platform
        .script(A, |script| (script.lookup, script.resume) = (Reply::Normal, Reply::Body(route)));
    let _waking = stack.replicas[1].wake(A, 20_000);
    stack.platform.until_resumes(A, 1).await;
    stack.platform.place(A, port.address, false);
    sleep(ms(600)).await;
    let outcome = format!("{:?}", stack.replicas[0].wake(A, 500).await.unwrap());
    assert!(outcome.contains("resume_in_progress"), "{outcome}");
}

#[tokio::test]
async fn an_actor_restored_at_its_old_address_gets_no_connection_from_before() {
    let (authority, files) = (Authority::default(), Secrets::default());
    let ca = format!("--upstream-ca={}", files.put("ca", &authority.pem()));
    for tls in [None, Some(authority.issue().server_tls(&[]))] {
        let (platform, port, life) = (Platform::start(), Port::free(), Arc::new(AtomicU16::new(0)));
        let replicas = [Replica::start(&["--backend", &platform.url()]).await];
        let flags = ["--actor-keep-alive=1m", &ca];
        let envoy = envoy_for(&replicas, &flags[..1 + usize::from(tls.is_some())]).await;
        let (born, now) = (Mutex::new(HashMap::new()), life.clone());
        let _restored = Server::start(port.address, tls, move |request| {
            let (peer, now) =
                (request.extensions().get::<Peer>().unwrap().address, now.load(Relaxed));
            std::future::ready(
                respond(200, "").filter(|_| *born.lock().entry(peer).or_insert(now) == now),
            )
        });
        let route = json!({"address": port.address}).to_string();
        platform.script(A, |script| script.resume = Reply::Body(route));
        for _ in 0..5 {
            platform.script(A, |script| script.lookup = Reply::Normal);
            envoy.get(A).post("once").send().await.assert_served();
            platform.place(A, port.address, false);
            envoy.get(A).post("once").send().await.assert_served();
            life.fetch_add(1, Relaxed);
        }
        assert_eq!(envoy.stat("cluster.actors_http1.upstream_cx_total").await, 5);
    }
}

#[tokio::test]
async fn a_client_that_asks_before_it_uploads_gets_the_actors_early_answer() {
    let stack = Stack::start().await;
    stack.platform.script(A, |script| script.route_ttl_ms = 60_000);
    for round in 0..6 {
        if round == 3 {
            stack.platform.suspend(A).await;
        }
        let mut tcp = TcpStream::connect(stack.envoy.address).await.unwrap();
        let head = "PUT /status/401 HTTP/1.1\r\nhost: a.demo.localhost\r\nexpect: 100-continue\r\ncontent-length: 3000000\r\n\r\n";
        tcp.write_all(head.as_bytes()).await.unwrap();
        let mut start = [0; 12];
        tcp.read_exact(&mut start).await.unwrap();
        assert_eq!(&start, b"HTTP/1.1 401");
    }
    until("nothing is left", async || {
        stack.envoy.stat("http.clients.downstream_rq_active").await == 0
    })
    .await;
}
