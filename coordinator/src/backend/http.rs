//! The HTTP backend API: `POST /lookup` and `POST /resume`.

use std::{net::SocketAddr, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use http::{HeaderValue, Method, Request, StatusCode, Uri, header::CONTENT_TYPE};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper_util::client::legacy::Client;
use rouse_proto::{ActorId, Reason};
use serde_json::{Value, json};

use super::{Backend, Failure, LARGEST_REPLY, Route, credentials::Credentials};
use crate::{
    net::{Connector, HostPort, describe},
    telemetry::Trace,
};

const LONGEST_ROUTE_TTL: Duration = Duration::from_secs(86_400);

pub struct HttpBackend {
    client: Client<Connector, Full<Bytes>>,
    credentials: Credentials,
    lookup: Uri,
    resume: Uri,
}

impl HttpBackend {
    pub fn new(url: &url::Url, peer: HostPort, credentials: Credentials) -> anyhow::Result<Self> {
        let base = url.as_str().trim_end_matches('/');
        Ok(Self {
            client: credentials.dialer.http_client(peer, false),
            credentials,
            lookup: format!("{base}/lookup").parse()?,
            resume: format!("{base}/resume").parse()?,
        })
    }

    async fn call(&self, uri: &Uri, body: Value, trace: &Trace) -> Result<Option<Route>, Failure> {
        let mut request = Request::new(Full::from(body.to_string()));
        (*request.method_mut(), *request.uri_mut()) = (Method::POST, uri.clone());
        *request.headers_mut() = self.credentials.call_headers(trace);
        request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));

        let response = self.client.request(request).await.map_err(|error| {
            Failure::unavailable(format!("cannot call --backend at {uri}: {}", describe(error)))
        })?;
        let status = response.status();
        let body = Limited::new(response.into_body(), LARGEST_REPLY).collect().await;
        match body.map(|body| body.to_bytes()) {
            body if status != StatusCode::OK => {
                Err(refusal(uri, status, &body.unwrap_or_default()))
            }
            Ok(body) => resolve(parse_reply(&body).map_err(|what| invalid(uri, &what))?).await,
            Err(error) if error.is::<LengthLimitError>() => Err(invalid(uri, "it is over 64 KiB")),
            Err(error) => {
                Err(Failure::unavailable(format!("the reply from {uri} broke off: {error}")))
            }
        }
    }
}

#[async_trait]
impl Backend for HttpBackend {
    async fn lookup(&self, actor: &ActorId, trace: &Trace) -> Result<Option<Route>, Failure> {
        self.call(&self.lookup, json!({"actor": actor}), trace).await
    }

    async fn resume(&self, actor: &ActorId, token: u64, trace: &Trace) -> Result<Route, Failure> {
        let body = json!({"actor": actor, "fencing_token": token.to_string()});
        let route = self.call(&self.resume, body, trace).await?;
        route.ok_or_else(|| invalid(&self.resume, "`address` is null; answer once the actor runs"))
    }
}

fn refusal(uri: &Uri, status: StatusCode, body: &[u8]) -> Failure {
    let reason = match status.as_u16() {
        404 => Reason::ActorNotFound,
        401 | 403 => Reason::ActorDenied,
        409 | 423 => Reason::ActorLocked,
        429 | 503 => Reason::NoCapacity,
        408 | 500..=599 => Reason::BackendUnavailable,
        _ => Reason::ActorFailed,
    };
    let hint =
        if status == StatusCode::UNAUTHORIZED { " (check --backend-token-file)" } else { "" };
    let text = String::from_utf8_lossy(body);
    let cause = format!("{} answered {status}{hint}: {}", uri.path(), text.trim());
    Failure::new(reason, cause.trim_end_matches([':', ' ']))
}

fn invalid(uri: &Uri, what: &str) -> Failure {
    Failure::new(Reason::ActorFailed, format!("the reply to {} is not valid: {what}", uri.path()))
}

fn parse_reply(body: &[u8]) -> Result<Option<(HostPort, Duration)>, String> {
    let reply: Value =
        serde_json::from_slice(body).map_err(|error| format!("not JSON: {error}"))?;
    let address = match reply.get("address") {
        Some(Value::Null) => return Ok(None),
        Some(Value::String(text)) => {
            text.parse().map_err(|fix| format!("`address` is {text:?}; {fix}"))?
        }
        _ => return Err("`address` must be a string or null".into()),
    };
    let ttl = match reply.get("route_ttl_ms") {
        None | Some(Value::Null) => Some(0.0),
        Some(value) => value.as_f64().filter(|millis| *millis >= 0.0 && millis.fract() == 0.0),
    };
    let ttl = ttl.ok_or("`route_ttl_ms` must be a whole number, 0 or more")?;
    Ok(Some((address, Duration::from_millis(ttl as u64).min(LONGEST_ROUTE_TTL))))
}

/// A name that does not resolve is retried: DNS often learns of a new actor a little late.
async fn resolve(reply: Option<(HostPort, Duration)>) -> Result<Option<Route>, Failure> {
    let Some((peer, ttl)) = reply else { return Ok(None) };
    let addresses = peer.resolve().await.map_err(describe);
    let address: SocketAddr = addresses
        .and_then(|all| all.first().copied().ok_or_else(|| "it has no address".into()))
        .map_err(|cause| Failure::unavailable(format!("cannot resolve {peer}: {cause}")))?;
    Ok(Some(Route { address, ttl }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn statuses_map_as_the_api_says() {
        for (statuses, reason) in [
            (&[404][..], Reason::ActorNotFound),
            (&[401, 403], Reason::ActorDenied),
            (&[409, 423], Reason::ActorLocked),
            (&[429, 503], Reason::NoCapacity),
            (&[408, 500, 502, 504, 599], Reason::BackendUnavailable),
            (&[201, 202, 204, 302, 400, 410, 422], Reason::ActorFailed),
        ] {
            for status in statuses {
                let status = StatusCode::from_u16(*status).unwrap();
                assert_eq!(refusal(&Uri::default(), status, b"").reason, reason, "{status}");
            }
        }
    }

    #[test]
    fn valid_replies_are_read() {
        let read = |body: &str| {
            parse_reply(body.as_bytes())
                .unwrap()
                .map(|(peer, ttl)| (peer.to_string(), ttl.as_millis()))
        };
        assert_eq!(read(r#"{"address": null, "other": 1}"#), None);
        assert_eq!(read(r#"{"address": "[::1]:9"}"#), Some(("[::1]:9".into(), 0)));
        assert_eq!(
            read(r#"{"address": "a_b.local:9", "route_ttl_ms": 5000.0}"#),
            Some(("a_b.local:9".into(), 5000))
        );
        assert_eq!(
            read(r#"{"address": "a:9", "route_ttl_ms": 1e30}"#),
            Some(("a:9".into(), 86_400_000))
        );
    }

    #[test]
    fn other_replies_are_not_routes() {
        let addresses =
            ["", "a", "a:0", "a:65536", "a:+1", "::1:9", "1.2.3:9", "http://a:9", "a b:9"];
        let bodies = [
            "",
            "{}",
            "[]",
            "null",
            r#"{"address": 9}"#,
            r#"{"address": "a:9", "route_ttl_ms": -1}"#,
            r#"{"address": "a:9", "route_ttl_ms": "5"}"#,
        ];
        let addresses = addresses.map(|address| json!({"address": address}).to_string());
        for body in addresses.iter().map(String::as_str).chain(bodies) {
            assert!(parse_reply(body.as_bytes()).is_err(), "{body}");
        }
    }
}
