//! HTTP calls, and what came of them.

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Context;
use axum::body::Body;
use bytes::Bytes;
use futures_util::{SinkExt, StreamExt, future::try_join_all, stream};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Response};
use http_body_util::BodyExt;
use hyper::upgrade::Upgraded;
use hyper::{
    body::Incoming,
    client::conn::{http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rouse_proto::Reason;
use rustls::ClientConfig;
use serde::de::DeserializeOwned;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::{Instant, sleep_until, timeout},
};
use tokio_rustls::{TlsConnector, client::TlsStream};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{Message, protocol::Role},
};
use tokio_util::{either::Either, task::AbortOnDropHandle};

use crate::{
    host::{ACT_ID, Echo},
    server::{MOST_HEADER_BYTES, MOST_HEADERS, header},
};

/// Above the longest hold.
const LONGEST_CALL: Duration = Duration::from_secs(70);

pub type Http2 = http2::SendRequest<Body>;

/// A call that is under way. Dropping it is how a client leaves.
pub type Pending = AbortOnDropHandle<Reply>;

/// `demo/a` is at `a.demo.localhost`.
pub fn host_of(actor: &str, domain: &str) -> String {
    actor.rsplit('/').chain([domain]).collect::<Vec<_>>().join(".")
}

pub async fn connect_http2(address: SocketAddr) -> Http2 {
    connect_breakable_http2(address).await.0
}

pub async fn connect_breakable_http2(address: SocketAddr) -> (Http2, Breaker) {
    let tcp =
        TcpStream::connect(address).await.and_then(TcpStream::into_std).expect("a connection");
    let breaker = Breaker(tcp.try_clone().expect("a descriptor"));
    let tcp = tcp.set_nodelay(true).and_then(|()| TcpStream::from_std(tcp)).expect("a socket");
    (shake_hands(tcp).await, breaker)
}

/// As a browser does.
pub async fn connect_http2_over_tls(address: SocketAddr, tls: &ClientConfig) -> Http2 {
    let mut tls = tls.clone();
    tls.alpn_protocols = vec![b"h2".to_vec()];
    shake_hands(connect(address, Some(tls.into())).await.expect("a connection")).await
}

async fn shake_hands(io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> Http2 {
    let mut builder = http2::Builder::new(TokioExecutor::new());
    builder.max_concurrent_reset_streams(100_000).max_header_list_size(MOST_HEADER_BYTES);
    let (sender, connection) = builder.handshake(TokioIo::new(io)).await.expect("a handshake");
    tokio::spawn(connection);
    sender
}

pub struct Breaker(std::net::TcpStream);

impl Breaker {
    /// Closes the socket, with no word about the streams on it.
    pub fn abort(self) {
        let _ = self.0.shutdown(std::net::Shutdown::Both);
    }
}

pub async fn connect(
    address: SocketAddr,
    tls: Option<Arc<ClientConfig>>,
) -> anyhow::Result<Either<TcpStream, TlsStream<TcpStream>>> {
    let tcp = TcpStream::connect(address).await?;
    tcp.set_nodelay(true)?;
    Ok(match tls {
        None => Either::Left(tcp),
        Some(tls) => {
            Either::Right(TlsConnector::from(tls).connect("localhost".try_into()?, tcp).await?)
        }
    })
}

/// In HTTP/1.1 on a connection of its own, unless told otherwise.
pub struct Call {
    address: SocketAddr,
    authority: String,
    request: Request<Body>,
    http2: Option<Http2>,
    tls: Option<Arc<ClientConfig>>,
    is_websocket: bool,
}

impl Call {
    pub fn new(address: SocketAddr, authority: &str) -> Self {
        let (authority, request) = (authority.to_owned(), Request::default());
        Self { address, authority, request, http2: None, tls: None, is_websocket: false }
    }

    pub fn get(address: SocketAddr, path: &str) -> Self {
        Self::new(address, &address.to_string()).path(path)
    }

    pub fn path(mut self, path: &str) -> Self {
        *self.request.uri_mut() = path.parse().expect("a path");
        self
    }

    pub fn method(mut self, method: Method) -> Self {
        *self.request.method_mut() = method;
        self
    }

    pub fn header(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        let value = HeaderValue::from_bytes(value.as_ref()).expect("a header value");
        self.request
            .headers_mut()
            .append(name.parse::<HeaderName>().expect("a header name"), value);
        self
    }

    pub fn hold(self, millis: u64) -> Self {
        self.header("x-rouse-hold-ms", millis.to_string())
    }

    pub fn named(self, id: &str) -> Self {
        self.header(ACT_ID, id)
    }

    pub fn post(mut self, body: impl Into<Body>) -> Self {
        *self.request.body_mut() = body.into();
        self.method(Method::POST)
    }

    /// With no `content-length`.
    pub fn post_chunked(self, body: &[u8]) -> Self {
        let chunks: Vec<_> = body.chunks(1 << 16).map(Bytes::copy_from_slice).collect();
        self.post(Body::from_stream(stream::iter(chunks.into_iter().map(Ok::<_, Infallible>))))
    }

    /// Its reply's body is then what came back for one message.
    pub fn websocket(self) -> Self {
        Self { is_websocket: true, ..self }.path("/websocket").header("sec-websocket-version", "13")
    }

    pub fn over(self, connection: &Http2) -> Self {
        Self { http2: Some(connection.clone()), ..self }
    }

    pub fn tls(self, config: &Arc<ClientConfig>) -> Self {
        Self { tls: Some(config.clone()), ..self }
    }

    pub fn start(self) -> Pending {
        AbortOnDropHandle::new(tokio::spawn(self.send()))
    }

    pub async fn send(self) -> Reply {
        self.try_send().await.expect("a reply")
    }

    pub async fn try_send(self) -> anyhow::Result<Reply> {
        let started = Instant::now();
        let exchange = async {
            let (is_websocket, mut response) = (self.is_websocket, self.open().await?);
            let is_open = is_websocket && response.status().as_u16() < 300;
            let upgrade = is_open.then(|| hyper::upgrade::on(&mut response));
            let (head, body) = response.into_parts();
            let body = match upgrade {
                Some(upgrade) => exchange_message(upgrade.await?).await?,
                None => body.collect().await?.to_bytes(),
            };
            let (status, headers) = (head.status.as_u16(), head.headers);
            Ok(Reply { status, headers, body, took: started.elapsed() })
        };
        timeout(LONGEST_CALL, exchange).await.context("it hung")?
    }

    /// Opens the WebSocket that [`Self::websocket`] has asked for, and leaves it to the caller.
    pub async fn open_websocket(self) -> WebSocket {
        let response = timeout(LONGEST_CALL, self.open()).await.expect("a reply").expect("a reply");
        assert!(response.status().as_u16() < 300, "{response:?}");
        as_websocket(hyper::upgrade::on(response).await.expect("an upgrade")).await
    }

    async fn open(self) -> anyhow::Result<Response<Incoming>> {
        let Self { address, authority, mut request, http2, tls, is_websocket } = self;
        if let Some(mut sender) = http2 {
            *request.uri_mut() = format!("http://{authority}{}", request.uri()).parse()?;
            if is_websocket {
                *request.method_mut() = Method::CONNECT;
                request.extensions_mut().insert(hyper::ext::Protocol::from_static("websocket"));
            }
            return Ok(sender.send_request(request).await?);
        }
        if is_websocket {
            for (name, value) in [
                ("connection", "upgrade"),
                ("upgrade", "websocket"),
                ("sec-websocket-key", "AAAAAAAAAAAAAAAAAAAAAA=="),
            ] {
                request.headers_mut().insert(name, value.parse()?);
            }
        }
        request.headers_mut().insert("host", authority.parse()?);
        let io = TokioIo::new(connect(address, tls).await?);
        let (mut sender, connection) =
            http1::Builder::new().max_headers(MOST_HEADERS).handshake(io).await?;
        tokio::spawn(connection.with_upgrades());
        Ok(sender.send_request(request).await?)
    }
}

pub type WebSocket = WebSocketStream<TokioIo<Upgraded>>;

async fn as_websocket(upgraded: Upgraded) -> WebSocket {
    WebSocketStream::from_raw_socket(TokioIo::new(upgraded), Role::Client, None).await
}

async fn exchange_message(upgraded: Upgraded) -> anyhow::Result<Bytes> {
    let mut socket = as_websocket(upgraded).await;
    socket.send(Message::text("ping")).await?;
    Ok(socket.next().await.context("it closed")??.into_data())
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub took: Duration,
}

impl Reply {
    pub fn header(&self, name: &str) -> &str {
        header(&self.headers, name)
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    #[track_caller]
    pub fn json<T: DeserializeOwned>(&self) -> T {
        serde_json::from_slice(&self.body).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }

    /// `None` unless it waited for a resume.
    pub fn held(&self) -> Option<Duration> {
        self.header("x-rouse-held-ms").parse().ok().map(Duration::from_millis)
    }

    #[track_caller]
    pub fn assert_served(&self) {
        assert_eq!(self.status, 200, "{self:?}");
    }

    #[track_caller]
    pub fn assert_served_by(&self, actor: &str) -> Echo {
        self.assert_served();
        let echo: Echo = self.json();
        assert_eq!(echo.actor, actor, "the wrong actor answered");
        echo
    }

    #[track_caller]
    pub fn assert_refused(&self, reason: Reason) -> &Self {
        let got = (self.status, self.header("x-rouse-reason"));
        assert_eq!(got, (reason.http_status(), reason.name()), "{self:?}");
        self
    }

    /// The coordinator answers up to 100 ms early. The slack after it is for a busy machine.
    #[track_caller]
    pub fn assert_ended_at(&self, hold_ms: u64) {
        let allowed = hold_ms.saturating_sub(110)..hold_ms + 250;
        assert!(allowed.contains(&(self.took.as_millis() as u64)), "hold {hold_ms} ms: {self:?}");
    }
}

pub async fn assert_all_served(calls: impl IntoIterator<Item = Pending>, actor: &str) {
    for call in calls {
        call.await.expect("the call ends").assert_served_by(actor);
    }
}

/// The sum of a metric's samples in a text from Prometheus or Envoy; `None` if it has none.
/// `series` is a whole name, which may go on with the start of its labels.
pub fn sum_samples(text: &str, series: &str) -> Option<f64> {
    let is_its = |line: &&str| {
        let rest = line.strip_prefix(series);
        rest.is_some_and(|rest| series.contains('{') || rest.starts_with([' ', '{', ':']))
    };
    let value = |line: &str| line.rsplit(' ').next()?.parse::<f64>().ok();
    text.lines().filter(is_its).filter_map(value).reduce(|sum, value| sum + value)
}

/// Starts calls at a steady rate, however long each takes, and returns all their replies.
pub async fn send_paced(rate: u32, time: Duration, call: impl Fn(u32) -> Call) -> Vec<Reply> {
    let (start, gap, mut calls) = (Instant::now(), Duration::from_secs(1) / rate, Vec::new());
    for number in 0..rate * time.as_millis() as u32 / 1000 {
        sleep_until(start + gap * number).await;
        calls.push(call(number).start());
    }
    try_join_all(calls).await.expect("every call gets a reply")
}
