//! The HTTP backend API.

mod names;
mod reply;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::join_all;
use http::{HeaderValue, Method, Request, StatusCode, Uri, header::CONTENT_TYPE};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use rouse_core::{
    Trace,
    backend::{Backend, Failure, Fault, Page, Route, SuspendError},
    sleep::Idle,
};
use rouse_proto::{ActorId, PortName};
use serde_json::{Value, json};
use tokio::time::timeout;
use tracing::warn;

use self::{
    names::Names,
    reply::{Located, invalid, parse_page, parse_route, refusal, suspend_error},
};
use super::{LARGEST_REPLY, credentials::Credentials};
use crate::net::{Connector, HostPort, describe};

/// An error's status says what to do. Its body is only for the log, and may never end.
const ERROR_BODY_TIME: Duration = Duration::from_millis(100);
const LARGEST_PAGE: usize = 16 << 20;

pub struct HttpBackend {
    client: Client<Connector, Full<Bytes>>,
    credentials: Credentials,
    names: Names,
    lookup: Uri,
    resume: Uri,
    suspend: Uri,
    list: Uri,
    /// With sleep off, `idle_ms` is a field like any unknown one.
    reads_idle: bool,
}

/// With the status, if the backend gave one other than 200.
type CallError = (Option<StatusCode>, Failure);

impl HttpBackend {
    pub fn new(
        url: &url::Url,
        peer: HostPort,
        credentials: Credentials,
        reads_idle: bool,
    ) -> anyhow::Result<Self> {
        let base = url.as_str().trim_end_matches('/');
        Ok(Self {
            client: credentials.dialer.http_client(peer, false),
            credentials,
            names: Names::default(),
            lookup: format!("{base}/lookup").parse()?,
            resume: format!("{base}/resume").parse()?,
            suspend: format!("{base}/suspend").parse()?,
            list: format!("{base}/list").parse()?,
            reads_idle,
        })
    }

    /// The body of a 200.
    async fn call(&self, uri: &Uri, body: Value, trace: &Trace) -> Result<Bytes, CallError> {
        let mut request = Request::new(Full::from(body.to_string()));
        (*request.method_mut(), *request.uri_mut()) = (Method::POST, uri.clone());
        *request.headers_mut() = self.credentials.call_headers(trace);
        request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));

        let response = self.client.request(request).await.map_err(|error| {
            (
                None,
                Failure::unavailable(format!(
                    "cannot call --backend at {uri}: {}",
                    describe(error)
                )),
            )
        })?;
        let (head, body) = response.into_parts();
        if head.status != StatusCode::OK {
            let text = start_of(body).await;
            return Err((
                Some(head.status),
                refusal(uri, &head, &text, self.credentials.has_token()),
            ));
        }
        let most = if *uri == self.list { LARGEST_PAGE } else { LARGEST_REPLY };
        let failure = match Limited::new(body, most).collect().await {
            Ok(body) => return Ok(body.to_bytes()),
            Err(error) if error.is::<LengthLimitError>() => {
                invalid(uri, &format!("it is over {} KiB", most >> 10))
            }
            Err(error) => Failure::unavailable(format!("the reply from {uri} broke off: {error}")),
        };
        Err((None, failure))
    }

    async fn locate(
        &self,
        uri: &Uri,
        body: Value,
        trace: &Trace,
    ) -> Result<Option<Located>, Failure> {
        let body = self.call(uri, body, trace).await.map_err(|(_, failure)| failure)?;
        parse_route(&body).map_err(|what| invalid(uri, &what))
    }

    async fn route(&self, actor: &ActorId, located: Located) -> Result<Route, Failure> {
        let idle = located.idle.filter(|_| self.reads_idle).map(|idle| {
            idle.unwrap_or_else(|cause| {
                warn!(%actor, cause, "an actor is kept awake, since its idle time cannot be read");
                Idle::Never
            })
        });
        let ready_check = located.ready_check.and_then(|check| {
            check.inspect_err(|cause| warn!(%actor, cause, "ignoring its `ready_check`")).ok()
        });
        let address = self.names.address(actor, &located.peer).await?;
        let resolve = async |(name, peer): (PortName, Result<HostPort, String>)| match peer {
            Ok(peer) if peer.host == located.peer.host => {
                (name, Ok(SocketAddr::new(address.ip(), peer.port)))
            }
            Ok(peer) => (name, self.names.address(actor, &peer).await),
            Err(what) => (name, Err(Failure::new(Fault::Broken, what))),
        };
        let ports = join_all(located.named_ports.into_iter().map(resolve)).await;
        let named_ports = (!ports.is_empty()).then(|| Arc::new(ports.into_iter().collect()));
        Ok(Route { idle, ready_check, named_ports, ..Route::new(address, located.ttl) })
    }
}

async fn start_of(mut body: Incoming) -> Vec<u8> {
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
        let Some(located) = self.locate(&self.lookup, json!({"actor": actor}), trace).await? else {
            self.names.forget(actor);
            return Ok(None);
        };
        self.route(actor, located).await.map(Some)
    }

    async fn resume(&self, actor: &ActorId, token: u64, trace: &Trace) -> Result<Route, Failure> {
        let mut body = fenced(actor, token);
        if let Some(context) = &trace.context {
            body["context"] = json!(context.0);
        }
        let located = self.locate(&self.resume, body, trace).await;
        let located = located.map_err(|failure| without_context(failure, trace))?;
        let no_address = || invalid(&self.resume, "`address` is null; answer once the actor runs");
        self.route(actor, located.ok_or_else(no_address)?).await
    }

    async fn suspend(&self, actor: &ActorId, token: u64) -> Result<(), SuspendError> {
        let reply = self.call(&self.suspend, fenced(actor, token), &Trace::default()).await;
        self.names.forget(actor);
        let body = reply.map_err(|(status, failure)| suspend_error(status, failure.cause))?;
        if !body.trim_ascii().is_empty() && serde_json::from_slice::<Value>(&body).is_err() {
            let failure = invalid(&self.suspend, "it must be empty or JSON");
            return Err(SuspendError::Unknown(failure.cause));
        }
        Ok(())
    }

    async fn list(&self, cursor: Option<&str>) -> Result<Option<Page>, Failure> {
        match self.call(&self.list, json!({"cursor": cursor}), &Trace::default()).await {
            Ok(body) => parse_page(&body).map(Some).map_err(|what| invalid(&self.list, &what)),
            Err((Some(StatusCode::NOT_FOUND), _)) => Ok(None),
            Err((_, failure)) => Err(failure),
        }
    }
}

/// A backend's error may quote the request, and is logged.
fn without_context(mut failure: Failure, trace: &Trace) -> Failure {
    let has_its_words =
        [" answered ", " is not valid"].iter().any(|mark| failure.cause.contains(mark));
    if let Some(at) = failure.cause.find(": ").filter(|_| has_its_words && trace.context.is_some())
    {
        failure
            .cause
            .replace_range(at.., " (the rest is left out, since it may quote the context)");
    }
    failure
}

fn fenced(actor: &ActorId, token: u64) -> Value {
    json!({"actor": actor, "fencing_token": token.to_string()})
}
