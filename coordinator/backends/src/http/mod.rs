//! This module is the backend for a platform that implements Rouse's HTTP API, which
//! docs/reference/backend-api.md describes. Each of the core's calls becomes a POST with a JSON body. An
//! `http://` or `https://` URL chooses it, in `--backend` or in an actor's `backend` key.
//!
//! This file makes the calls. `reply` parses the replies and classifies the errors, and `resolver`
//! turns the host names in them into addresses.

mod reply;
mod resolver;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::ensure;
use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::join_all;
use http::{HeaderValue, Method, Request, StatusCode, Uri, header::CONTENT_TYPE};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use rouse_core::{Backend, Failure, Fault, Idle, Page, Route, SuspendError, Trace};
use rouse_proto::{ActorId, PortName};
use rouse_system::{Connector, HostPort, describe};
use serde_json::{Value, json};
use tokio::time::timeout;
use tracing::warn;
use url::Url;

use self::{
    reply::{CallError, RouteReply, invalid, parse_page, parse_route, refusal, suspend_error},
    resolver::HostResolver,
};
use crate::{
    BackendConfig, BackendContext, BackendKind, LARGEST_REPLY, OpenedBackend, config::unusable_url,
    credentials::Credentials,
};

/// How long the body of an error is read for. The status says what to do, and the body is only for
/// the log and may never end.
const ERROR_BODY_TIME: Duration = Duration::from_millis(100);
/// The largest reply to `/list`, in bytes.
const LARGEST_PAGE: usize = 16 << 20;

/// The kind of backend that an `http://` or `https://` URL chooses.
pub struct HttpKind;

#[async_trait]
impl BackendKind for HttpKind {
    fn schemes(&self) -> &[&str] {
        &["http", "https"]
    }

    fn url_form(&self) -> &str {
        "http://HOST:PORT[/PATH], https://…"
    }

    async fn open(&self, url: &Url, context: &BackendContext) -> anyhow::Result<OpenedBackend> {
        Ok(OpenedBackend::plain(HttpBackend::new(url, &context.config)?))
    }
}

/// A client of one server that implements the HTTP backend API.
pub struct HttpBackend {
    client: Client<Connector, Full<Bytes>>,
    credentials: Credentials,
    resolver: HostResolver,
    lookup: Uri,
    resume: Uri,
    suspend: Uri,
    list: Uri,
    /// Whether `idle_ms` in a reply counts. Without `--idle`, it is ignored like any unknown field.
    reads_idle: bool,
}

impl HttpBackend {
    /// Creates a client for the API under `url`. It loads the credentials, and makes no call yet.
    pub fn new(url: &Url, config: &BackendConfig) -> anyhow::Result<Self> {
        let uses_tls = url.scheme() == "https";
        ensure!(
            !uses_tls || !config.backend_plaintext,
            "--backend-plaintext: remove it, or use an http:// URL"
        );
        let peer =
            HostPort::of_url(url, if uses_tls { 443 } else { 80 }).ok_or_else(unusable_url)?;
        let (credentials, reads_idle) =
            (config.credentials(uses_tls, None)?, config.idle.is_some());
        let base = url.as_str().trim_end_matches('/');
        Ok(Self {
            client: credentials.dialer.http_client(peer, false),
            credentials,
            resolver: HostResolver::default(),
            lookup: format!("{base}/lookup").parse()?,
            resume: format!("{base}/resume").parse()?,
            suspend: format!("{base}/suspend").parse()?,
            list: format!("{base}/list").parse()?,
            reads_idle,
        })
    }

    /// Posts `body` to `uri`, and returns the body of a 200 reply. Any other status is an error.
    async fn call(&self, uri: &Uri, body: Value, trace: &Trace) -> Result<Bytes, CallError> {
        let mut request = Request::new(Full::from(body.to_string()));
        (*request.method_mut(), *request.uri_mut()) = (Method::POST, uri.clone());
        *request.headers_mut() = self.credentials.call_headers(trace);
        request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));

        let response = self.client.request(request).await.map_err(|error| {
            Failure::unavailable(format!("cannot call --backend at {uri}: {}", describe(error)))
        })?;
        let (head, body) = response.into_parts();
        if head.status != StatusCode::OK {
            let text = read_error_body(body).await;
            return Err(refusal(uri, &head, &text, self.credentials.has_token()));
        }
        let most = if *uri == self.list { LARGEST_PAGE } else { LARGEST_REPLY };
        Err(match Limited::new(body, most).collect().await {
            Ok(body) => return Ok(body.to_bytes()),
            Err(error) if error.is::<LengthLimitError>() => {
                invalid(uri, &format!("it is over {} KiB", most >> 10))
            }
            Err(error) => {
                Failure::unavailable(format!("the reply from {uri} broke off: {error}")).into()
            }
        })
    }

    /// Calls `/lookup` or `/resume`, and parses the reply. A null address gives `None`.
    async fn call_for_route(
        &self,
        uri: &Uri,
        body: Value,
        trace: &Trace,
    ) -> Result<Option<RouteReply>, CallError> {
        let body = self.call(uri, body, trace).await?;
        parse_route(&body).map_err(|what| invalid(uri, &what))
    }

    /// Turns a parsed reply into a route, by resolving the host names in it.
    async fn route(&self, actor: &ActorId, reply: RouteReply) -> Result<Route, Failure> {
        let idle = reply.idle.filter(|_| self.reads_idle).map(|idle| {
            idle.unwrap_or_else(|cause| {
                warn!(%actor, cause, "an actor is kept awake, since its idle time cannot be read");
                Idle::Never
            })
        });
        let ready_check = reply.ready_check.and_then(|check| {
            check.inspect_err(|cause| warn!(%actor, cause, "ignoring its `ready_check`")).ok()
        });
        let address = self.resolver.address(actor, &reply.peer).await?;
        let resolve = async |(name, peer): (PortName, Result<HostPort, String>)| match peer {
            Ok(peer) if peer.host == reply.peer.host => {
                (name, Ok(SocketAddr::new(address.ip(), peer.port)))
            }
            Ok(peer) => (name, self.resolver.address(actor, &peer).await),
            Err(what) => (name, Err(Failure::new(Fault::Broken, what))),
        };
        let ports = join_all(reply.named_ports.into_iter().map(resolve)).await;
        let named_ports = (!ports.is_empty()).then(|| Arc::new(ports.into_iter().collect()));
        Ok(Route { idle, ready_check, named_ports, ..Route::new(address, reply.ttl) })
    }
}

/// Returns as much of an error's body as arrives within `ERROR_BODY_TIME`, up to about
/// `LARGEST_REPLY` bytes.
async fn read_error_body(mut body: Incoming) -> Vec<u8> {
    let mut start = Vec::new();
    let read = async {
        while start.len() < LARGEST_REPLY
            && let Some(Ok(frame)) = body.frame().await
        {
            start.extend(frame.into_data().unwrap_or_default());
        }
    };
    let _ = timeout(ERROR_BODY_TIME, read).await;
    start
}

#[async_trait]
impl Backend for HttpBackend {
    async fn lookup(&self, actor: &ActorId, trace: &Trace) -> Result<Option<Route>, Failure> {
        let reply = self.call_for_route(&self.lookup, json!({"actor": actor}), trace).await;
        let Some(reply) = reply.map_err(CallError::quoted)? else {
            self.resolver.forget(actor);
            return Ok(None);
        };
        self.route(actor, reply).await.map(Some)
    }

    async fn resume(&self, actor: &ActorId, token: u64, trace: &Trace) -> Result<Route, Failure> {
        let mut body = fenced_body(actor, token);
        if let Some(context) = &trace.context {
            body["context"] = json!(context.0);
        }
        let reply = self.call_for_route(&self.resume, body, trace).await;
        let to_failure =
            if trace.context.is_some() { CallError::redacted } else { CallError::quoted };
        let reply = reply.map_err(to_failure)?;
        let no_address =
            || invalid(&self.resume, "`address` is null; answer once the actor runs").quoted();
        self.route(actor, reply.ok_or_else(no_address)?).await
    }

    async fn suspend(&self, actor: &ActorId, token: u64) -> Result<(), SuspendError> {
        let reply = self.call(&self.suspend, fenced_body(actor, token), &Trace::default()).await;
        self.resolver.forget(actor);
        let body = reply.map_err(|error| suspend_error(error.status, error.quoted().cause))?;
        if !body.trim_ascii().is_empty() && serde_json::from_slice::<Value>(&body).is_err() {
            let failure = invalid(&self.suspend, "it must be empty or JSON").quoted();
            return Err(SuspendError::Unknown(failure.cause));
        }
        Ok(())
    }

    async fn list(&self, cursor: Option<&str>) -> Result<Option<Page>, Failure> {
        match self.call(&self.list, json!({"cursor": cursor}), &Trace::default()).await {
            Ok(body) => {
                parse_page(&body).map(Some).map_err(|what| invalid(&self.list, &what).quoted())
            }
            Err(error) if error.status == Some(StatusCode::NOT_FOUND) => Ok(None),
            Err(error) => Err(error.quoted()),
        }
    }
}

/// Returns the body of a call that carries a fencing token.
fn fenced_body(actor: &ActorId, token: u64) -> Value {
    json!({"actor": actor, "fencing_token": token.to_string()})
}
