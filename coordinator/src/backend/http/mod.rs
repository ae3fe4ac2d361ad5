//! The HTTP backend API: `POST /lookup` and `POST /resume`.

mod names;
mod reply;

use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http::{HeaderValue, Method, Request, StatusCode, Uri, header::CONTENT_TYPE};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use rouse_core::{
    Trace,
    backend::{Backend, Failure, Route},
};
use rouse_proto::ActorId;
use serde_json::{Value, json};
use tokio::time::timeout;

use self::{
    names::Names,
    reply::{invalid, parse_route, refusal},
};
use super::{LARGEST_REPLY, credentials::Credentials};
use crate::net::{Connector, HostPort, describe};

/// An error's status says what to do. Its body is only for the log, and may never end.
const ERROR_BODY_TIME: Duration = Duration::from_millis(100);

pub struct HttpBackend {
    client: Client<Connector, Full<Bytes>>,
    credentials: Credentials,
    names: Names,
    lookup: Uri,
    resume: Uri,
}

impl HttpBackend {
    pub fn new(url: &url::Url, peer: HostPort, credentials: Credentials) -> anyhow::Result<Self> {
        let base = url.as_str().trim_end_matches('/');
        Ok(Self {
            client: credentials.dialer.http_client(peer, false),
            credentials,
            names: Names::default(),
            lookup: format!("{base}/lookup").parse()?,
            resume: format!("{base}/resume").parse()?,
        })
    }

    /// The body of a 200.
    async fn call(&self, uri: &Uri, body: Value, trace: &Trace) -> Result<Bytes, Failure> {
        let mut request = Request::new(Full::from(body.to_string()));
        (*request.method_mut(), *request.uri_mut()) = (Method::POST, uri.clone());
        *request.headers_mut() = self.credentials.call_headers(trace);
        request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));

        let response = self.client.request(request).await.map_err(|error| {
            Failure::unavailable(format!("cannot call --backend at {uri}: {}", describe(error)))
        })?;
        let (head, body) = response.into_parts();
        if head.status != StatusCode::OK {
            let text = start_of(body).await;
            return Err(refusal(uri, &head, &text, self.credentials.has_token()));
        }
        match Limited::new(body, LARGEST_REPLY).collect().await {
            Ok(body) => Ok(body.to_bytes()),
            Err(error) if error.is::<LengthLimitError>() => Err(invalid(uri, "it is over 64 KiB")),
            Err(error) => {
                Err(Failure::unavailable(format!("the reply from {uri} broke off: {error}")))
            }
        }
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
        let body = self.call(&self.lookup, json!({"actor": actor}), trace).await?;
        let route = parse_route(&body).map_err(|what| invalid(&self.lookup, &what))?;
        let Some((peer, ttl)) = route else {
            self.names.forget(actor);
            return Ok(None);
        };
        let address = self.names.address(actor, &peer).await?;
        Ok(Some(Route { address, ttl }))
    }

    async fn resume(&self, actor: &ActorId, token: u64, trace: &Trace) -> Result<Route, Failure> {
        let body = json!({"actor": actor, "fencing_token": token.to_string()});
        let body = self.call(&self.resume, body, trace).await?;
        let (peer, ttl) = parse_route(&body)
            .and_then(|route| Ok(route.ok_or("`address` is null; answer once the actor runs")?))
            .map_err(|what| invalid(&self.resume, &what))?;
        Ok(Route { address: self.names.address(actor, &peer).await?, ttl })
    }
}
