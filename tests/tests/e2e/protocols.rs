//! Uploads, streams and upgrades, to an actor that is asleep.

use std::time::Duration;

use futures_util::{SinkExt, StreamExt, stream};
use rouse_tests::{
    client::{connect_http2, host_of},
    host::hash,
    platform::Reply,
    stack::{Plan, Stack},
    wait::ms,
};
use tokio::{net::TcpStream, sync::mpsc, time::sleep};
use tokio_tungstenite::{WebSocketStream, client_async, tungstenite::Message};

use crate::{A, B, C};

pub fn random_bytes(size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

pub async fn open_websocket(stack: &Stack, actor: &str) -> WebSocketStream<TcpStream> {
    let tcp = TcpStream::connect(stack.envoy.address).await.unwrap();
    client_async(format!("ws://{}/websocket", host_of(actor, "localhost")), tcp).await.unwrap().0
}

pub async fn assert_websocket_echoes(socket: &mut WebSocketStream<TcpStream>) {
    socket.send(Message::text("ping")).await.unwrap();
    assert_eq!(socket.next().await.unwrap().unwrap(), Message::text("ping"));
}

/// Two messages, a pause apart. The second is sent only when the first has come back.
pub async fn assert_grpc_stream_echoes(stack: &Stack, actor: &str, pause: Duration) {
    let (sender, mut receiver) = mpsc::unbounded_channel();
    sender.send("first".to_owned()).unwrap();
    let messages = stream::poll_fn(move |context| receiver.poll_recv(context));
    let response = stack.envoy.grpc(actor).await.echo_stream(messages).await.unwrap();
    assert_eq!(response.metadata().get("x-actor").unwrap(), actor);
    let mut echoes = response.into_inner();
    assert_eq!(echoes.message().await.unwrap().unwrap(), "first");
    sleep(pause).await;
    sender.send("second".to_owned()).unwrap();
    drop(sender);
    assert_eq!(echoes.message().await.unwrap().unwrap(), "second");
    assert_eq!(echoes.message().await.unwrap(), None);
}

#[tokio::test]
async fn a_large_upload_is_held_and_arrives_whole() {
    let stack = Stack::start().await;
    stack.platform.script_all(|script| script.resume_time = ms(300));
    let (body, http2) = (random_bytes(10 << 20), connect_http2(stack.envoy.address).await);
    let uploads = [
        stack.get(A).post(body.clone()),
        stack.get(A).post_chunked(&body),
        stack.get(A).post(body.clone()).header("expect", "100-continue"),
        stack.get(A).post(body.clone()).over(&http2),
        stack.get(A).post_chunked(&body).over(&http2),
    ];
    for upload in uploads {
        let reply = upload.send().await;
        assert_eq!(reply.assert_served_by(A).body_hash, hash(&body));
        assert!(reply.held().is_some());
        stack.platform.suspend(A).await;
    }
}

#[tokio::test]
async fn held_uploads_do_not_starve_another_stream_on_their_connection() {
    let stack = Stack::start().await;
    stack.platform.on_resume(A, Reply::Stall);
    let (body, http2) = (random_bytes(2 << 20), connect_http2(stack.envoy.address).await);
    let _held: Vec<_> =
        (0..20).map(|_| stack.get(A).post(body.clone()).over(&http2).start()).collect();
    stack.until_waiters(20).await;

    let reply = stack.get(B).post(body.clone()).over(&http2).send().await;
    assert_eq!(reply.assert_served_by(B).body_hash, hash(&body));
}

#[tokio::test]
async fn streams_outlive_the_hold_and_envoys_default_route_timeout() {
    let stack = Plan { envoy: &["--hold=2s", "--max-hold=2s"], ..Plan::default() }.start().await;
    let pause = ms(16_000);
    let websocket = async {
        let mut socket = open_websocket(&stack, A).await;
        assert_websocket_echoes(&mut socket).await;
        sleep(pause).await;
        assert_websocket_echoes(&mut socket).await;
    };
    let events = stack.get(B).path("/events/2/8000").send();
    let ((), events, ()) =
        tokio::join!(websocket, events, assert_grpc_stream_echoes(&stack, C, pause));
    assert_eq!(events.text(), "data: 0\n\ndata: 1\n\n");
}

#[tokio::test]
async fn an_http2_client_reaches_an_http1_actor() {
    let stack = Stack::start().await;
    let reply = stack.get(A).over(&connect_http2(stack.envoy.address).await).send().await;
    assert_eq!(reply.assert_served_by(A).version, "HTTP/1.1");
}

#[tokio::test]
async fn unary_grpc_has_the_time_held_deducted_from_its_timeout() {
    let stack = Stack::start().await;
    stack.platform.script(A, |script| script.resume_time = ms(500));
    let response = stack.envoy.grpc(A).await.with("grpc-timeout", "20S").echo("hi").await.unwrap();

    let metadata = |name| response.metadata().get(name).unwrap().to_str().unwrap();
    let left = rouse_proto::parse_grpc_timeout(metadata("x-grpc-timeout").as_bytes()).unwrap();
    let held = ms(metadata("x-rouse-held-ms").parse().unwrap());
    assert!(held >= ms(499) && held + left == ms(20_000), "{held:?} and {left:?}");
    assert_eq!(response.into_inner(), "hi");
}
