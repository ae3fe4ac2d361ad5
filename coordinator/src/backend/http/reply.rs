//! What a backend's replies mean.

use std::time::{Duration, SystemTime};

use http::{
    HeaderMap, StatusCode, Uri,
    header::{DATE, RETRY_AFTER, WWW_AUTHENTICATE},
    response::Parts,
};
use rouse_core::{
    backend::{Failure, Fault, Page, SuspendError},
    ready::ReadyCheck,
    sleep::Idle,
};
use rouse_proto::PortName;
use serde::Deserialize;
use serde_json::Value;
use tracing::warn;

use crate::{net::HostPort, values};

const LONGEST_ROUTE_TTL: Duration = Duration::from_secs(86_400);

pub fn refusal(uri: &Uri, head: &Parts, body: &[u8], sent_token: bool) -> Failure {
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
    let text = String::from_utf8_lossy(body);
    let cause = format!("{} answered {}{hint}: {}", uri.path(), head.status, text.trim());
    Failure::new(fault, cause.trim_end_matches([':', ' '])).retry_after(retry_after(&head.headers))
}

/// A date is measured by the backend's own clock, if it gives that.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = |name| headers.get(name)?.to_str().ok();
    let date = |name| httpdate::parse_http_date(text(name)?).ok();
    let seconds = text(RETRY_AFTER)?.parse().ok().map(Duration::from_secs);
    seconds
        .or_else(|| date(RETRY_AFTER)?.duration_since(date(DATE).unwrap_or(SystemTime::now())).ok())
}

pub fn invalid(uri: &Uri, what: &str) -> Failure {
    Failure::new(Fault::Broken, format!("the reply to {} is not valid: {what}", uri.path()))
}

/// Only a refusal shows that the actor is as it was.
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

pub struct Located {
    pub peer: HostPort,
    pub ttl: Duration,
    pub idle: Option<Result<Idle, String>>,
    pub ready_check: Option<Result<ReadyCheck, &'static str>>,
    pub named_ports: Vec<(PortName, Result<HostPort, String>)>,
}

pub fn parse_route(body: &[u8]) -> Result<Option<Located>, String> {
    let reply: Value =
        serde_json::from_slice(body).map_err(|error| format!("not JSON: {error}"))?;
    let peer = match reply.get("address") {
        Some(Value::Null) => return Ok(None),
        Some(Value::String(text)) => {
            text.parse().map_err(|fix| format!("`address` is {text:?}; {fix}"))?
        }
        _ => return Err("`address` must be a string or null".into()),
    };
    let millis = |field: &str| {
        let value = reply.get(field).filter(|value| !value.is_null())?;
        let millis = value.as_f64().filter(|millis| *millis >= 0.0 && millis.fract() == 0.0);
        Some(
            millis
                .map(|millis| millis as u64)
                .ok_or(format!("`{field}` must be a whole number, 0 or more")),
        )
    };
    let ttl =
        Duration::from_millis(millis("route_ttl_ms").unwrap_or(Ok(0))?).min(LONGEST_ROUTE_TTL);
    let given = |field| reply.get(field).filter(|value| !value.is_null());
    Ok(Some(Located {
        peer,
        ttl,
        idle: millis("idle_ms").map(|millis| millis.map(Idle::from)),
        ready_check: given("ready_check")
            .map(|check| values::ready_check(check.as_str().unwrap_or_default())),
        named_ports: given("named_ports").map(parse_ports).unwrap_or_default(),
    }))
}

/// No request could name what is left out.
fn parse_ports(ports: &Value) -> Vec<(PortName, Result<HostPort, String>)> {
    let entry = |(name, address): (&String, &Value)| {
        let peer = address.as_str().unwrap_or_default().parse();
        Some((
            name.parse().ok()?,
            peer.map_err(|fix| format!("`named_ports.{name}` is {address}; {fix}")),
        ))
    };
    let read: Vec<_> = ports.as_object().into_iter().flatten().filter_map(entry).collect();
    if ports.as_object().is_none_or(|all| all.len() > read.len()) {
        warn!("`named_ports` must be an object whose keys are DNS labels; the rest is left out");
    }
    read
}

#[cfg(test)]
mod tests {
    use rouse_core::backend::Retry;
    use rouse_proto::Reason;
    use serde_json::json;

    use super::*;

    fn failure(status: u16, headers: &[(&str, &str)], sent_token: bool) -> Failure {
        let response = http::Response::builder().status(status);
        let response =
            headers.iter().fold(response, |all, (name, value)| all.header(*name, *value));
        refusal(&Uri::default(), &response.body(()).unwrap().into_parts().0, b"", sent_token)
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
                .map(|Located { peer, ttl, .. }| (peer.to_string(), ttl.as_millis()))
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
