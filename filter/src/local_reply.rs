//! This module builds the responses that the filter sends by itself, which Envoy calls local
//! replies. Most are refusals, in the form that the client expects. `worker::replying` chooses and
//! sends them.

use rouse_proto::{ActorId, Reason};

use crate::{Millis, headers, page};

const HTML: &str = "text/html; charset=utf-8";

/// The form in which a client expects the filter's own reply. The replay header carries a variant
/// by its index, so the order must stay as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplyForm {
    /// The client gets an HTTP status with a body of `application/problem+json`.
    Json,
    /// The client gets a gRPC status and message.
    Grpc,
    /// The client is a browser that is loading a page, and gets HTML.
    Page,
    /// The request is a page load whose hold has been cut short, so that it gets the waiting page.
    WaitingPage,
    /// The client is the waiting page's script, which only wants to know when the actor is ready.
    /// Its request is never sent to the actor.
    Poll,
}

/// A whole response that the filter sends in place of the actor's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LocalReply {
    /// The HTTP status, which is 200 for a gRPC refusal.
    pub status: u16,
    /// The gRPC status, if there is one. With this set, Envoy sends the body as the gRPC message.
    pub grpc_status: Option<u8>,
    /// The response's headers, with their names in lower case.
    pub headers: Vec<(&'static str, String)>,
    /// The response's body, which may be empty.
    pub body: String,
}

impl LocalReply {
    /// Builds the refusal for a reason. `actor` is shown only on a page, and `held` is the time
    /// that the request waited for a resume, if it did.
    pub fn new(
        reason: Reason,
        form: ReplyForm,
        actor: Option<&ActorId>,
        held: Option<Millis>,
    ) -> Self {
        let status = reason.http_status();
        match form {
            ReplyForm::Grpc => Self {
                status: 200,
                grpc_status: Some(reason.grpc_status()),
                headers: reason_headers(reason, held),
                body: format!("{reason}: {}", reason.text()),
            },
            ReplyForm::Page | ReplyForm::WaitingPage => {
                Self::http(reason, status, HTML, page::refusal(reason, actor), held)
            }
            ReplyForm::Json | ReplyForm::Poll => {
                Self::http(reason, status, "application/problem+json", reason.problem_json(), held)
            }
        }
    }

    /// Builds the 503 that carries the waiting page. `own` is the HTML of the actor's own page, or
    /// empty for Rouse's.
    pub fn waiting_page(actor: &ActorId, held: Millis, own: &str) -> Self {
        Self::http(Reason::ResumeInProgress, 503, HTML, page::waiting(actor, held, own), Some(held))
    }

    /// Builds a reply that has no body and no reason, and that may not be cached.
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
