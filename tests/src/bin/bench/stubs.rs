//! Servers that cost as little as they can, so that the figures are Envoy's and Rouse's.

use std::{
    collections::HashMap,
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
};

use axum::body::Body;
use bytes::Bytes;
use futures_util::TryStreamExt;
use http::{HeaderMap, HeaderName, Response};
use http_body_util::BodyExt;
use parking_lot::Mutex;
use rouse_tests::{
    ports::Port,
    server::{Answer, Server, respond},
};
use serde::Deserialize;
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpSocket, TcpStream},
    sync::oneshot,
    time::Instant,
};
use tokio_util::task::AbortOnDropHandle;

/// Answers each request that has no body. One for `/once` also closes the connection.
pub struct Actor {
    pub port: Port,
    _accepting: AbortOnDropHandle<()>,
}

impl Actor {
    pub fn start() -> Self {
        let (port, socket) = (Port::free(), TcpSocket::new_v4().expect("a socket"));
        // Every loopback address, and no other.
        socket.bind_device(Some(b"lo")).expect("the loopback device");
        socket.bind((Ipv4Addr::UNSPECIFIED, port.number()).into()).expect("a free port");
        let listener = socket.listen(16_384).expect("a listener");
        let accepting = tokio::spawn(async move {
            while let Ok((tcp, _)) = listener.accept().await {
                tokio::spawn(answer_requests(tcp));
            }
        });
        Self { port, _accepting: AbortOnDropHandle::new(accepting) }
    }
}

async fn answer_requests(mut tcp: TcpStream) -> std::io::Result<()> {
    let mut head = Vec::with_capacity(512);
    while tcp.read_buf(&mut head).await? > 0 {
        // The load's bodies end so.
        let end: &[u8] = if head.starts_with(b"POST") { b".!" } else { b"\r\n\r\n" };
        if !head.ends_with(end) {
            continue;
        }
        if head.starts_with(b"GET /once ") {
            return tcp
                .write_all(b"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: 2\r\n\r\nok")
                .await;
        }
        tcp.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok").await?;
        head.clear();
    }
    Ok(())
}

/// An actor's space decides what it is: `cached` and `uncached` ones run, `spread` ones run at
/// an address each, `cold` ones resume at once,
/// `held` ones resume when they are released, and no others exist.
pub struct Backend {
    pub port: Port,
    actors: Arc<Mutex<HashMap<String, Progress>>>,
    _server: Server,
}

enum Progress {
    Held(oneshot::Sender<()>),
    Released,
    RunningSince(Instant),
}

impl Backend {
    pub fn start(address: SocketAddr) -> Self {
        let (port, actors) = (Port::free(), Arc::<Mutex<_>>::default());
        let shared = actors.clone();
        let server = Server::start(port.address, None, move |request| {
            answer(request, address, shared.clone())
        });
        Self { port, actors, _server: server }
    }

    pub fn is_resuming(&self, actor: &str) -> bool {
        matches!(self.actors.lock().get(actor), Some(Progress::Held(_)))
    }

    pub fn release(&self, actor: &str) {
        if let Some(Progress::Held(resume)) =
            self.actors.lock().insert(actor.into(), Progress::Released)
        {
            let _ = resume.send(());
        }
    }

    pub fn answered_at(&self, actor: &str) -> Instant {
        let Some(Progress::RunningSince(at)) = self.actors.lock().remove(actor) else {
            panic!("{actor} was not resumed")
        };
        at
    }
}

async fn answer(
    request: http::Request<Body>,
    address: SocketAddr,
    actors: Arc<Mutex<HashMap<String, Progress>>>,
) -> Answer {
    #[derive(Deserialize)]
    struct Call {
        actor: String,
    }
    if request.uri().path() == "/list" {
        return respond(404, "");
    }
    let is_resume = request.uri().path() == "/resume";
    let Call { actor } =
        serde_json::from_slice(&request.into_body().collect().await.ok()?.to_bytes()).ok()?;
    let running =
        |ttl: u32| respond(200, format!(r#"{{"address":"{address}","route_ttl_ms":{ttl}}}"#));
    match actor.split_once('/')?.0 {
        "cached" => {
            let route = json!({"address": address, "route_ttl_ms": 60_000, "named_ports": {"ide": address}});
            return respond(200, route.to_string());
        }
        "uncached" => return running(0),
        "spread" => {
            let number: u32 = actor.strip_prefix("spread/n")?.parse().ok()?;
            let own = SocketAddr::from((Ipv4Addr::from(0x7f01_0001 + number), address.port()));
            return respond(200, format!(r#"{{"address":"{own}","route_ttl_ms":60000}}"#));
        }
        "cold" | "held" => {}
        _ => return respond(404, ""),
    }
    if !is_resume {
        let runs = matches!(actors.lock().get(&actor), Some(Progress::RunningSince(_)));
        return if runs { running(0) } else { respond(200, r#"{"address":null}"#) };
    }
    if actor.starts_with("held/") && !actors.lock().contains_key(&actor) {
        let (resume, released) = oneshot::channel();
        actors.lock().insert(actor.clone(), Progress::Held(resume));
        released.await.ok()?;
    }
    actors.lock().insert(actor, Progress::RunningSince(Instant::now()));
    running(0)
}

/// Lets every request go on unchanged. Envoy sends one small message for each.
pub fn ext_proc(address: SocketAddr) -> Server {
    const HEADERS_CONTINUE: Bytes = Bytes::from_static(&[0, 0, 0, 0, 2, 0x0a, 0]);
    Server::start(address, None, async |request| {
        let messages = request.into_body().into_data_stream();
        let replies = messages
            .try_filter(|bytes| std::future::ready(!bytes.is_empty()))
            .map_ok(|_| HEADERS_CONTINUE);
        let ok = HeaderMap::from_iter([(HeaderName::from_static("grpc-status"), 0.into())]);
        let body = Body::new(Body::from_stream(replies).with_trailers(async { Some(Ok(ok)) }));
        Response::builder().header("content-type", "application/grpc").body(body).ok()
    })
}

/// Serves as an actor's program until it is ended. A response to `/large` never ends.
pub fn program(port: u16) -> std::io::Result<()> {
    use std::io::{Read, Write};

    for tcp in std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, port))?.incoming() {
        let (mut tcp, mut head) = (tcp?, [0; 2048]);
        if tcp.read(&mut head).unwrap_or(0) == 0 {
            continue;
        }
        let is_endless = head.starts_with(b"GET /large ");
        let length = if is_endless { "" } else { "content-length: 0\r\n" };
        let _ = tcp
            .write_all(format!("HTTP/1.1 200 OK\r\nconnection: close\r\n{length}\r\n").as_bytes());
        if is_endless {
            std::thread::spawn(move || tcp.read(&mut head));
        }
    }
    Ok(())
}
