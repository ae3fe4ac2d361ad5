//! An address at which one actor at a time is served. Unless its path asks for something else,
//! a request is answered with a description of itself.

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    hash::{DefaultHasher, Hasher},
    net::SocketAddr,
    sync::Arc,
};

use axum::body::Body;
use futures_util::{SinkExt, StreamExt, stream};
use http::{HeaderMap, Method, Request, Response};
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{handshake::derive_accept_key, protocol::Role},
};

use crate::{
    server::{Answer, Peer, Server, Tls, header, respond},
    wait::ms,
};

/// Names a request, so that a test can tell how often it was acted on.
pub const ACT_ID: &str = "x-act-id";

#[derive(Debug, Serialize, Deserialize)]
pub struct Echo {
    /// The actor that answered, whichever was asked for.
    pub actor: String,
    pub address: SocketAddr,
    pub peer: SocketAddr,
    pub client_certificate: Option<u64>,
    pub server_name: Option<String>,
    pub version: String,
    pub method: String,
    pub authority: String,
    pub path: String,
    pub headers: BTreeMap<String, String>,
    pub body_hash: u64,
    pub trailers: BTreeMap<String, String>,
}

pub fn hash(bytes: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(bytes);
    hasher.finish()
}

/// The actors that acted on each named request.
#[derive(Clone, Default)]
pub struct Acts(Arc<Mutex<HashMap<String, Vec<String>>>>);

impl Acts {
    pub fn on(&self, id: &str) -> Vec<String> {
        self.0.lock().get(id).cloned().unwrap_or_default()
    }

    pub fn take(&self, id: &str) -> Vec<String> {
        self.0.lock().remove(id).unwrap_or_default()
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }
}

/// How a host treats a request that is meant for another actor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guard {
    /// It serves it.
    None,
    /// 421 with `x-rouse-stale`.
    Rouse,
    /// 421 with `x-ate-assignment-stale`, going by `x-ate-original-host` before the authority.
    Substrate,
    /// The same, going by exactly one `ate-target-actor`. It may host several actors.
    SubstrateV1,
}

pub struct Host {
    pub address: SocketAddr,
    guard: Guard,
    acts: Acts,
    tls: Option<Tls>,
    tenant: Mutex<Option<String>>,
    /// Beside the tenant.
    guests: Mutex<Vec<String>>,
    turned_away: Mutex<usize>,
    is_stopping: Mutex<bool>,
    keeps_no_connection: Mutex<bool>,
    server: Mutex<Option<Server>>,
}

impl Host {
    pub fn new(address: SocketAddr, guard: Guard, acts: Acts, tls: Option<Tls>) -> Arc<Self> {
        let (tenant, guests, turned_away, is_stopping, keeps_no_connection, server) =
            Default::default();
        Arc::new(Self {
            address,
            guard,
            acts,
            tls,
            tenant,
            guests,
            turned_away,
            is_stopping,
            keeps_no_connection,
            server,
        })
    }

    pub fn listen(self: &Arc<Self>) {
        let weak = Arc::downgrade(self);
        self.server.lock().get_or_insert_with(|| {
            Server::start(self.address, self.tls.clone(), move |request| {
                let host = weak.upgrade();
                async move {
                    match *request.method() {
                        Method::CONNECT => respond(405, ""),
                        _ => host?.answer(request).await,
                    }
                }
            })
        });
    }

    /// The same host at another port, where it takes only tunnels.
    pub fn listen_for_tunnels(self: &Arc<Self>, port: u16) -> Server {
        let weak = Arc::downgrade(self);
        Server::start((self.address.ip(), port).into(), self.tls.clone(), move |request| {
            let host = weak.upgrade();
            async move {
                match *request.method() {
                    Method::CONNECT => host?.answer(request).await,
                    _ => respond(405, ""),
                }
            }
        })
    }

    pub async fn close(&self) {
        let server = self.server.lock().take();
        if let Some(server) = server {
            server.kill().await;
        }
    }

    /// From now on, each with its next response: closing an idle one would race with a request.
    pub fn close_connections(&self) {
        *self.keeps_no_connection.lock() = true;
    }

    pub fn set_tenant(&self, actor: Option<&str>) {
        *self.tenant.lock() = actor.map(str::to_owned);
    }

    pub fn add_guest(&self, actor: &str) {
        self.guests.lock().push(actor.to_owned());
    }

    pub fn tenant(&self) -> Option<String> {
        self.tenant.lock().clone()
    }

    pub fn set_stopping(&self, is_stopping: bool) {
        *self.is_stopping.lock() = is_stopping;
    }

    pub fn turned_away(&self) -> usize {
        *self.turned_away.lock()
    }

    async fn answer(&self, request: Request<Body>) -> Answer {
        if *self.is_stopping.lock() {
            return respond(500, "half stopped");
        }
        let tenants: Vec<_> = self.tenant().into_iter().chain(self.guests.lock().clone()).collect();
        let is_grpc = header(request.headers(), "content-type").starts_with("application/grpc");
        let Some(actor) = tenants.into_iter().find(|actor| self.admits(actor, &request)) else {
            return self.turn_away(request, is_grpc).await;
        };
        if let id @ [_, ..] = header(request.headers(), ACT_ID).as_bytes() {
            let id = String::from_utf8_lossy(id).into_owned();
            self.acts.0.lock().entry(id).or_default().push(actor.clone());
        }
        let path = request.uri().path().to_owned();
        match path.split('/').skip(1).collect::<Vec<_>>()[..] {
            _ if request.method() == Method::CONNECT => echo_tunnel(request, &actor),
            _ if is_grpc => Some(echo_grpc(request, &actor)),
            ["websocket"] => echo_websocket(request),
            ["events", count, gap] => respond(200, events(count.parse().ok()?, gap.parse().ok()?)),
            ["status", status] => respond(status.parse().ok()?, "the actor's own"),
            ["headers", count, size] => with_headers(count.parse().ok()?, size.parse().ok()?),
            ["bytes", size] => respond(200, vec![b'x'; size.parse().ok()?]),
            ["reset"] => self.describe(request, actor).await.and(None),
            _ => {
                let mut response = self.describe(request, actor).await?;
                if *self.keeps_no_connection.lock() {
                    response.headers_mut().insert("connection", "close".parse().ok()?);
                }
                Some(response)
            }
        }
    }

    fn admits(&self, actor: &str, request: &Request<Body>) -> bool {
        let original = header(request.headers(), "x-ate-original-host");
        let host = match self.guard {
            Guard::None => return true,
            Guard::SubstrateV1 => {
                return request.headers().get_all("ate-target-actor").iter().eq([actor]);
            }
            Guard::Substrate if !original.is_empty() => original,
            Guard::Substrate | Guard::Rouse => authority(request),
        };
        let labels: Vec<_> = actor.rsplit('/').collect();
        host.to_lowercase().starts_with(&(labels.join(".") + "."))
    }

    async fn turn_away(&self, request: Request<Body>, is_grpc: bool) -> Answer {
        *self.turned_away.lock() += 1;
        // Closing on an unread body would reset the connection, and lose the answer with it.
        if !is_grpc {
            let _ = request.into_body().collect().await;
        }
        let stale =
            if self.guard == Guard::Rouse { "x-rouse-stale" } else { "x-ate-assignment-stale" };
        Response::builder().status(421).header(stale, "true").body(Body::empty()).ok()
    }

    async fn describe(&self, request: Request<Body>, actor: String) -> Answer {
        let authority = authority(&request).to_owned();
        let (head, body) = request.into_parts();
        let body = body.collect().await.ok()?;
        let peer = head.extensions.get::<Peer>()?;
        let echo = Echo {
            actor,
            address: self.address,
            peer: peer.address,
            client_certificate: peer.certificate.as_deref().map(hash),
            server_name: peer.server_name.clone(),
            version: format!("{:?}", head.version),
            method: head.method.to_string(),
            authority,
            path: head.uri.path_and_query()?.to_string(),
            headers: texts(&head.headers),
            trailers: body.trailers().map(texts).unwrap_or_default(),
            body_hash: hash(&body.to_bytes()),
        };
        respond(200, serde_json::to_vec(&echo).ok()?)
    }
}

fn authority(request: &Request<Body>) -> &str {
    request.uri().authority().map_or(header(request.headers(), "host"), |given| given.as_str())
}

fn texts(headers: &HeaderMap) -> BTreeMap<String, String> {
    let text = |name| {
        let values = headers.get_all(name).iter().map(|v| v.as_bytes().escape_ascii().to_string());
        values.collect::<Vec<_>>().join(",")
    };
    headers.keys().map(|name| (name.to_string(), text(name))).collect()
}

fn echo_grpc(request: Request<Body>, actor: &str) -> Response<Body> {
    let response = Response::builder()
        .header("content-type", "application/grpc")
        .header("x-actor", actor)
        .header("x-grpc-timeout", header(request.headers(), "grpc-timeout"));
    let ok = HeaderMap::from_iter([(http::HeaderName::from_static("grpc-status"), 0.into())]);
    let body = request.into_body().with_trailers(async { Some(Ok(ok)) });
    response.body(Body::new(body)).expect("valid headers")
}

/// Says who it is and which port was asked for, and then echoes.
fn echo_tunnel(request: Request<Body>, actor: &str) -> Answer {
    let greeting = format!("{actor}:{}\n", request.uri().port_u16()?);
    tokio::spawn(async move {
        let tunnel = TokioIo::new(hyper::upgrade::on(request).await.ok()?);
        let (mut reader, mut writer) = tokio::io::split(tunnel);
        tokio::io::copy(&mut AsyncReadExt::chain(greeting.as_bytes(), &mut reader), &mut writer)
            .await
            .ok()
    });
    respond(200, Body::empty())
}

fn with_headers(count: usize, size: usize) -> Answer {
    let names = (0..count).map(|number| format!("x-{number}"));
    let response = names.fold(Response::builder(), |all, name| all.header(name, "v".repeat(size)));
    response.body(Body::empty()).ok()
}

/// `None` without a key, which any HTTP/1 server demands.
fn echo_websocket(request: Request<Body>) -> Answer {
    let accept = derive_accept_key(request.headers().get("sec-websocket-key")?.as_bytes());
    tokio::spawn(async move {
        let io = TokioIo::new(hyper::upgrade::on(request).await.ok()?);
        let mut socket = WebSocketStream::from_raw_socket(io, Role::Server, None).await;
        while let Some(Ok(message)) = socket.next().await {
            socket.send(message).await.ok()?;
        }
        Some(())
    });
    let response = Response::builder()
        .status(101)
        .header("connection", "upgrade")
        .header("upgrade", "websocket")
        .header("sec-websocket-accept", accept);
    response.body(Body::empty()).ok()
}

fn events(count: u64, gap_ms: u64) -> Body {
    Body::from_stream(stream::iter(0..count).then(move |number| async move {
        tokio::time::sleep(ms(gap_ms)).await;
        Ok::<_, Infallible>(format!("data: {number}\n\n"))
    }))
}
