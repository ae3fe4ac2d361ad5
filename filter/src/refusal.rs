//! A reason, put the way its client expects.

use rouse_proto::{ActorId, Reason};

use crate::{Millis, headers, page};

const HTML: &str = "text/html; charset=utf-8";

/// How a client is to be answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Json,
    Grpc,
    Page,
    /// A page load whose hold has been cut short for the waiting page.
    WaitingPage,
    /// That page's script, which only wants to know when the actor is ready.
    Poll,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub status: u16,
    /// With this set, Envoy sends the body as the gRPC message.
    pub grpc_status: Option<u8>,
    pub headers: Vec<(&'static str, String)>,
    pub body: String,
}

impl Refusal {
    pub fn new(reason: Reason, form: Form, actor: Option<&ActorId>, held: Option<Millis>) -> Self {
        let status = reason.http_status();
        match form {
            Form::Grpc => Self {
                status: 200,
                grpc_status: Some(reason.grpc_status()),
                headers: reason_headers(reason, held),
                body: format!("{reason}: {}", reason.text()),
            },
            Form::Page | Form::WaitingPage => {
                Self::http(reason, status, HTML, page::refusal(reason, actor), held)
            }
            Form::Json | Form::Poll => {
                Self::http(reason, status, "application/problem+json", reason.problem_json(), held)
            }
        }
    }

    pub fn waiting_page(actor: &ActorId, held: Millis, own: &str) -> Self {
        Self::http(Reason::ResumeInProgress, 503, HTML, page::waiting(actor, held, own), Some(held))
    }

    pub fn empty(status: u16) -> Self {
        let headers = vec![("cache-control", "no-store".into())];
        Self { status, grpc_status: None, headers, body: String::new() }
    }

    fn http(reason: Reason, status: u16, kind: &str, body: String, held: Option<Millis>) -> Self {
        let mut headers = reason_headers(reason, held);
        headers.extend([("content-type", kind.into()), ("cache-control", "no-store".into())]);
        if matches!(status, 503 | 504) {
            headers.push(("retry-after", "1".into()));
        }
        Self { status, grpc_status: None, headers, body }
    }
}

fn reason_headers(reason: Reason, held: Option<Millis>) -> Vec<(&'static str, String)> {
    let held = held.map(|held| (headers::HELD, held.to_string()));
    [(headers::REASON, reason.name().to_owned())].into_iter().chain(held).collect()
}
