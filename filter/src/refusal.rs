//! A reason, put the way its client expects.

use rouse_proto::Reason;

use crate::{Millis, headers};

#[derive(Debug, PartialEq, Eq)]
pub struct Refusal {
    pub status: u16,
    /// With this set, Envoy sends the body as the gRPC message.
    pub grpc_status: Option<u8>,
    pub headers: Vec<(&'static str, String)>,
    pub body: String,
}

impl Refusal {
    pub fn new(reason: Reason, is_grpc: bool, held: Option<Millis>) -> Self {
        let (name, text, status) = (reason.name(), reason.text(), reason.http_status());
        let mut headers = vec![(headers::REASON, name.to_owned())];
        headers.extend(held.map(|held| (headers::HELD, held.to_string())));
        if is_grpc {
            let body = format!("{name}: {text}");
            return Self { status: 200, grpc_status: Some(reason.grpc_status()), headers, body };
        }

        headers.push(("content-type", "application/problem+json".into()));
        headers.push(("cache-control", "no-store".into()));
        if matches!(status, 503 | 504) {
            headers.push(("retry-after", "1".into()));
        }
        Self { status, grpc_status: None, headers, body: reason.problem_json() }
    }
}
