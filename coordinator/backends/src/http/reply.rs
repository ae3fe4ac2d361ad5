//! This module parses an HTTP backend's replies into routes, pages and failures, for `HttpBackend`.
//! It does no I/O.

use std::time::{Duration, SystemTime};

use http::{
    HeaderMap, StatusCode, Uri,
    header::{DATE, RETRY_AFTER, WWW_AUTHENTICATE},
    response::Parts,
};
use rouse_catalog::values;
use rouse_core::{Failure, Fault, Idle, Page, ReadyCheck, SuspendError};
use rouse_proto::PortName;
use rouse_system::HostPort;
use serde::Deserialize;
use serde_json::Value;
use tracing::warn;

/// The longest promise that Rouse accepts. A longer `route_ttl_ms` is cut to this.
const LONGEST_ROUTE_TTL: Duration = Duration::from_secs(86_400);

/// A call that failed. The backend's own message is kept apart from Rouse's words, since it may
/// quote a request's context, which must not reach the log.
pub struct CallError {
    /// The status, if the backend answered with one other than 200.
    pub status: Option<StatusCode>,
    failure: Failure,
    backend_message: String,
}

impl CallError {
    /// Returns the failure with the backend's message added to its cause.
    pub fn quoted(self) -> Failure {
        let words = Some(self.backend_message).filter(|words| !words.is_empty());
        words.iter().fold(self.failure, |failure, words| failure.followed_by(&format!(": {words}")))
    }

    /// Returns the failure without the backend's message.
    pub fn redacted(self) -> Failure {
        match self.backend_message.is_empty() {
            true => self.failure,
            false => {
                self.failure.followed_by(" (the rest is left out, since it may quote the context)")
            }
        }
    }
}

impl From<Failure> for CallError {
    fn from(failure: Failure) -> Self {
        Self { status: None, failure, backend_message: String::new() }
    }
}

/// Returns the error for a reply whose status is not 200. `sent_token` says whether the call
/// carried Rouse's bearer token, in which case a 401 with a challenge is Rouse's fault and not the
/// client's.
pub fn refusal(uri: &Uri, head: &Parts, body: &[u8], sent_token: bool) -> CallError {
    let (fault, hint) = match head.status.as_u16() {
        401 if sent_token && head.headers.contains_key(WWW_AUTHENTICATE) => {
            (Fault::Unavailable, " (it rejected Rouse's own token; check --backend-token-file)")
        }
        401 => (Fault::Denied, " (check --backend-token-file)"),
        403 => (Fault::Denied, ""),
        404 => (Fault::NotFound, ""),
        409 | 423 => (Fault::Locked, ""),
        429 | 503 => (Fault::Full, ""),
        408 | 500..=599 => (Fault::Unavailable, ""),
        _ => (Fault::Broken, ""),
    };
    let failure = Failure::new(fault, format!("{} answered {}{hint}", uri.path(), head.status));
    CallError {
        status: Some(head.status),
        failure: failure.retry_after(retry_after(&head.headers)),
        backend_message: String::from_utf8_lossy(body).trim().into(),
    }
}

/// Returns the wait that `Retry-After` asks for, in seconds or as a date. A date is measured
/// against the backend's own `Date` header, if the reply has one.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = |name| headers.get(name)?.to_str().ok();
    let date = |name| httpdate::parse_http_date(text(name)?).ok();
    let seconds = text(RETRY_AFTER)?.parse().ok().map(Duration::from_secs);
    seconds
        .or_else(|| date(RETRY_AFTER)?.duration_since(date(DATE).unwrap_or(SystemTime::now())).ok())
}

/// Returns the error for a 200 reply that breaks the API. `what` may quote the reply, so it is
/// treated as the backend's message.
pub fn invalid(uri: &Uri, what: &str) -> CallError {
    let failure = Failure::new(Fault::Broken, format!("the reply to {} is not valid", uri.path()));
    CallError { backend_message: what.into(), ..failure.into() }
}

/// Classifies a failed `/suspend` by its status. Only a 4xx other than 408 shows that the actor is
/// untouched, and after anything else its state is unknown.
pub fn suspend_error(status: Option<StatusCode>, cause: String) -> SuspendError {
    match status.map(|status| status.as_u16()) {
        Some(409 | 423) => SuspendError::Busy(cause),
        Some(404 | 405) => SuspendError::Refused(format!(
            "the backend seems to have no /suspend; add it, or remove --idle ({cause})"
        )),
        Some(400..=407 | 409..=499) => SuspendError::Refused(cause),
        _ => SuspendError::Unknown(cause),
    }
}

/// Parses a reply to `/list`. An entry that is not an actor's id is logged and left out.
pub fn parse_page(body: &[u8]) -> Result<Page, String> {
    #[derive(Deserialize)]
    struct Listed {
        actors: Vec<Value>,
        cursor: Option<String>,
    }
    let listed: Listed = serde_json::from_slice(body).map_err(|error| error.to_string())?;
    let read = |name: Value| {
        let skip = |error: &_| warn!(cause = %error, "left out an entry of the backend's /list");
        serde_json::from_value(name).inspect_err(skip).ok()
    };
    Ok(Page { actors: listed.actors.into_iter().filter_map(read).collect(), cursor: listed.cursor })
}

/// A reply to `/lookup` or `/resume` for a running actor, before its host names are resolved. The
/// optional parts each keep their own error, so that a bad one does not spoil the route.
pub struct RouteReply {
    /// The actor is at this host and port, whose name has yet to be resolved.
    pub peer: HostPort,
    /// How long the address is promised for, which is zero if the reply does not say.
    pub ttl: Duration,
    /// The actor's own idle time, if the reply has `idle_ms`.
    pub idle: Option<Result<Idle, String>>,
    /// The actor's own ready check, if the reply has `ready_check`.
    pub ready_check: Option<Result<ReadyCheck, &'static str>>,
    /// The actor's other addresses, by the name of each port.
    pub named_ports: Vec<(PortName, Result<HostPort, String>)>,
}

/// Parses a reply to `/lookup` or `/resume`. The result is `None` if the address is null, which
/// means that the actor is not running.
pub fn parse_route(body: &[u8]) -> Result<Option<RouteReply>, String> {
    let reply: Value =
        serde_json::from_slice(body).map_err(|error| format!("not JSON: {error}"))?;
    let peer = match reply.get("address") {
        Some(Value::Null) => return Ok(None),
        Some(Value::String(text)) => {
            text.parse().map_err(|fix| format!("`address` is {text:?}; {fix}"))?
        }
        _ => return Err("`address` must be a string or null".into()),
    };
    let given = |field: &str| reply.get(field).filter(|value| !value.is_null());
    let millis = |field: &str| {
        let millis =
            given(field)?.as_f64().filter(|millis| *millis >= 0.0 && millis.fract() == 0.0);
        let fix = format!("`{field}` must be a whole number, 0 or more");
        Some(millis.map(|millis| millis as u64).ok_or(fix))
    };
    let ttl =
        Duration::from_millis(millis("route_ttl_ms").unwrap_or(Ok(0))?).min(LONGEST_ROUTE_TTL);
    Ok(Some(RouteReply {
        peer,
        ttl,
        idle: millis("idle_ms").map(|millis| millis.map(Idle::from)),
        ready_check: given("ready_check")
            .map(|check| values::ready_check(check.as_str().unwrap_or_default())),
        named_ports: given("named_ports").map(parse_ports).unwrap_or_default(),
    }))
}

/// Parses `named_ports`. An entry whose name is not a DNS label is left out, since no request could
/// name it.
fn parse_ports(ports: &Value) -> Vec<(PortName, Result<HostPort, String>)> {
    let entry = |(name, address): (&String, &Value)| {
        let peer = address.as_str().unwrap_or_default().parse();
        let peer = peer.map_err(|fix| format!("`named_ports.{name}` is {address}; {fix}"));
        Some((name.parse().ok()?, peer))
    };
    let read: Vec<_> = ports.as_object().into_iter().flatten().filter_map(entry).collect();
    if ports.as_object().is_none_or(|all| all.len() > read.len()) {
        warn!("`named_ports` must be an object whose keys are DNS labels; the rest is left out");
    }
    read
}

#[cfg(test)]
mod tests {
    use rouse_core::Retry;
    use rouse_proto::Reason;
    use serde_json::json;

    use super::*;

    fn failure(status: u16, headers: &[(&str, &str)], sent_token: bool) -> Failure {
        let response = http::Response::builder().status(status);
        let response =
            headers.iter().fold(response, |all, (name, value)| all.header(*name, *value));
        refusal(&Uri::default(), &response.body(()).unwrap().into_parts().0, b"", sent_token)
            .quoted()
    }

    #[test]
    fn a_redacted_failure_has_none_of_the_backends_words() {
        let head = http::Response::builder().status(403).body(()).unwrap().into_parts().0;
        let errors = || {
            [refusal(&Uri::default(), &head, b"secret", false), invalid(&Uri::default(), "secret")]
        };
        assert!(errors().map(CallError::quoted).iter().all(|one| one.cause.ends_with(": secret")));
        assert!(errors().map(CallError::redacted).iter().all(|one| !one.cause.contains("secret")));
    }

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
                assert_eq!(failure(*status, &[], true).reason(), reason, "{status}");
            }
        }
    }

    #[test]
    fn a_challenge_blames_rouse_only_if_it_sent_a_token() {
        let reason =
            |sent_token| failure(401, &[("www-authenticate", "Bearer")], sent_token).reason();
        assert_eq!([true, false].map(reason), [Reason::BackendUnavailable, Reason::ActorDenied]);
    }

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let now = ("date", "Sun, 06 Nov 1994 08:49:37 GMT");
        let retry = |value| failure(429, &[("retry-after", value), now], false).retry();
        for value in ["3", "Sun, 06 Nov 1994 08:49:40 GMT"] {
            assert_eq!(retry(value), Retry::After(Duration::from_secs(3)));
        }
        for value in ["", "soon", "-1", "Sun, 06 Nov 1994 08:49:30 GMT"] {
            assert_eq!(retry(value), Retry::Soon, "{value}");
        }
    }

    #[test]
    fn valid_replies_are_read() {
        let read = |body: &str| {
            parse_route(body.as_bytes())
                .unwrap()
                .map(|RouteReply { peer, ttl, .. }| (peer.to_string(), ttl.as_millis()))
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
    fn an_idle_time_is_never_too_short_and_a_bad_one_spoils_no_route() {
        let idle = |value: Value| {
            let body = json!({"address": "a:9", "idle_ms": value}).to_string();
            parse_route(body.as_bytes()).unwrap().unwrap().idle.map(|idle| idle.ok().map(u64::from))
        };
        assert_eq!(
            [0, 1, 2500].map(|ms| idle(json!(ms))),
            [0, 2000, 2500].map(|ms| Some(Some(ms)))
        );
        assert_eq!([json!(null), json!(-1), json!("5m")].map(idle), [None, Some(None), Some(None)]);
    }

    #[test]
    fn only_a_4xx_other_than_408_refuses_a_suspend() {
        let error = |status| suspend_error(StatusCode::from_u16(status).ok(), String::new());
        assert!([409, 423].map(error).iter().all(|e| matches!(e, SuspendError::Busy(_))));
        assert!([400, 404, 429].map(error).iter().all(|e| matches!(e, SuspendError::Refused(_))));
        assert!(
            [0, 202, 408, 503].map(error).iter().all(|e| matches!(e, SuspendError::Unknown(_)))
        );
    }

    #[test]
    fn a_bad_name_in_a_list_costs_only_itself() {
        let page = parse_page(br#"{"actors": ["a/b", "no good", 7, "C"]}"#).unwrap();
        assert_eq!(page.actors, ["a/b", "c"].map(|id| id.parse().unwrap()));
        assert!(page.cursor.is_none() && parse_page(b"{}").is_err());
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
            assert!(parse_route(body.as_bytes()).is_err(), "{body}");
        }
    }
}
