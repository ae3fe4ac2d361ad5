//! Clients that read slowly, stop reading, or write all of an upload before they read.

use std::net::SocketAddr;

use http_body_util::BodyExt;
use rouse_tests::{
    envoy::{Envoy, first_listener},
    ports::Port,
    server::{Server, respond},
    stack::{Stack, bootstrap_for},
    wait::{PATIENCE, ms},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpSocket, TcpStream},
    time::{sleep, timeout},
};

use crate::A;

/// More than the kernel's buffers hold, so that the end of a download waits in Envoy.
const SIZE: usize = 12 << 20;

async fn ask_for_download(address: SocketAddr, version: &str) -> TcpStream {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(64 << 10).unwrap();
    let mut tcp = socket.connect(address).await.unwrap();
    let head = format!("GET /bytes/{SIZE} HTTP/{version}\r\nhost: a.demo.localhost\r\n\r\n");
    tcp.write_all(head.as_bytes()).await.unwrap();
    tcp
}

/// Reads only until Envoy has the whole response, pauses, and then reads the rest.
async fn assert_whole_after_a_pause(mut tcp: TcpStream, envoy: &Envoy) {
    let (mut got, open) = (Vec::new(), "http.clients.downstream_rq_active");
    while (&mut tcp).take(64 << 10).read_to_end(&mut got).await.unwrap() > 0
        && envoy.stat(open).await > 0
    {}
    // Envoy's default is to give up after a second.
    sleep(ms(2200)).await;
    timeout(PATIENCE, tcp.read_to_end(&mut got)).await.expect("it is closed").unwrap();
    let head = got.windows(4).position(|bytes| bytes == b"\r\n\r\n").unwrap() + 4;
    assert_eq!(got.len() - head, SIZE);
}

#[tokio::test]
async fn a_download_that_ends_its_connection_is_whole_when_held_or_replayed() {
    let stack = Stack::start().await;
    stack.platform.script(A, |script| script.route_ttl_ms = 60_000);
    let (envoy, closing) = (&stack.envoy, "1.1\r\nconnection: close");
    assert_whole_after_a_pause(ask_for_download(envoy.address, closing).await, envoy).await;
    stack.platform.suspend(A).await;
    assert_whole_after_a_pause(ask_for_download(envoy.address, "1.0").await, envoy).await;
    envoy.until_stat("wasmcustom.rouse.filter.replays", 1).await;
}

#[tokio::test]
async fn a_client_that_stops_reading_for_good_is_closed() {
    let stack = Stack::start().await;
    let shortened = bootstrap_for(&stack.replicas, &[]).await.edit(|config| {
        let limit = &mut first_listener(config)["socket_options"][0]["int_value"];
        assert_eq!(*limit, 3_600_000, "the manual says an hour");
        *limit = 1000.into();
    });
    let envoy = shortened.start().await;
    let mut tcp = ask_for_download(envoy.address, "1.0").await;
    tcp.read_u8().await.unwrap();
    envoy.until_stat("http.clients.downstream_cx_active", 0).await;
}

#[tokio::test]
async fn a_client_that_writes_its_whole_upload_first_gets_an_early_answer() {
    let (stack, port) = (Stack::start().await, Port::free());
    // Like most servers, it answers at once and then reads what is left.
    let _server = Server::start(port.address, None, async |request| {
        tokio::spawn(request.into_body().collect());
        respond(401, "log in first")
    });
    stack.platform.place(A, port.address, true);
    for (host, status, words) in
        [("a.demo.localhost", "401", "log in first"), ("no.such.test", "404", "invalid_actor")]
    {
        let mut tcp = TcpStream::connect(stack.envoy.address).await.unwrap();
        let head = format!(
            "PUT / HTTP/1.1\r\nhost: {host}\r\nconnection: close\r\ncontent-length: {SIZE}\r\n\r\n"
        );
        tcp.write_all(&[head.as_bytes(), &vec![0; SIZE]].concat()).await.expect(host);
        let mut answer = String::new();
        timeout(PATIENCE, tcp.read_to_string(&mut answer))
            .await
            .expect("it is closed")
            .expect(host);
        assert!(
            answer.starts_with(&format!("HTTP/1.1 {status}")) && answer.contains(words),
            "{answer}"
        );
    }
}

#[tokio::test]
async fn an_early_answer_comes_even_if_the_upload_never_does() {
    let stack = Stack::start().await;
    for (host, status) in [("a.demo.localhost", b"HTTP/1.1 401"), ("no.such.test", b"HTTP/1.1 404")]
    {
        let mut tcp = TcpStream::connect(stack.envoy.address).await.unwrap();
        let head = format!(
            "PUT /status/401 HTTP/1.1\r\nhost: {host}\r\ncontent-length: {SIZE}\r\n\r\nstart"
        );
        tcp.write_all(head.as_bytes()).await.unwrap();
        let mut answer = Vec::new();
        timeout(PATIENCE, tcp.read_to_end(&mut answer)).await.expect("it is closed").unwrap();
        assert!(answer.starts_with(status), "{}", answer.escape_ascii());
    }
}
