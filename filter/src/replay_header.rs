//! This module writes and parses `x-rouse-replay`, the header that carries an admitted request to
//! the internal listener if Envoy replays it. The header also shows when a request has come back to
//! a gateway from its own actor.
//!
//! The outer listener always overwrites the header, so a client cannot forge a replay. The actor
//! sees it, so it holds nothing secret.

use rouse_proto::{ActorId, Endpoint, v1::Mode};

use crate::{Millis, hold, local_reply::ReplyForm, request::ActorRequest};

// The fields that most requests lack come last in the header, each after one of these marks.
const RETURNS: &str = " +";
const FORM: &str = " ~";
const ASLEEP: &str = " =";
const CLIENT: &str = " #";
/// Every form, at the index that the header gives it, which is its discriminant.
const FORMS: [ReplyForm; 5] =
    [ReplyForm::Json, ReplyForm::Grpc, ReplyForm::Page, ReplyForm::WaitingPage, ReplyForm::Poll];

/// A parsed replay header, which is a request as it was when it was sent to an address.
#[derive(Debug)]
pub struct ReplayHeader(ActorRequest);

impl ReplayHeader {
    /// Returns the header's value for a request that is about to be sent to `address`. The fields
    /// are separated by spaces.
    pub fn write(request: &ActorRequest, address: &str) -> String {
        let mut text = String::with_capacity(96);
        push(&mut text, "", request.actor.as_str());
        request.port.iter().for_each(|port| push(&mut text, ":", port.as_str()));
        push(&mut text, " ", address);
        let numbers = [
            request.arrived,
            request.deadline - request.arrived,
            request.mode as u64,
            request.replays.into(),
            request.waited.into(),
        ];
        for number in numbers.into_iter().chain(request.grpc_deadline) {
            push_number(&mut text, " ", number);
        }
        for (mark, number) in [
            (RETURNS, request.returns.into()),
            (FORM, request.form as u16),
            (ASLEEP, request.asleep_status.unwrap_or(0)),
        ] {
            if number > 0 {
                push_number(&mut text, mark, number.into());
            }
        }
        if let Some(client) = request.client {
            push_number(&mut text, CLIENT, client);
        }
        text
    }

    /// Parses the header's value. Returns `None` if it is malformed.
    pub fn parse(value: &[u8]) -> Option<Self> {
        let text = str::from_utf8(value).ok()?;
        let marked = |mark| text.split_once(mark)?.1.split(' ').next();
        let marked_number = |mark| marked(mark).unwrap_or("0").parse::<u16>().ok();
        let mut fields = text.split(' ');
        let Endpoint { actor, port } = fields.next()?.parse().ok()?;
        let address = fields.next()?.to_owned();
        let mut number = || hold::parse_number(fields.next()?.as_bytes());
        let arrived = number()?;
        Some(Self(ActorRequest {
            actor,
            port,
            arrived,
            deadline: arrived.checked_add(number()?)?,
            mode: Mode::try_from(i32::try_from(number()?).ok()?).ok()?,
            replays: u8::try_from(number()?).ok()?,
            waited: number()? == 1,
            grpc_deadline: number(),
            failed_address: Some(address),
            replayable: true,
            returns: marked_number(RETURNS)?.try_into().ok()?,
            form: *FORMS.get(usize::from(marked_number(FORM)?))?,
            asleep_status: Some(marked_number(ASLEEP)?).filter(|status| *status > 0),
            client: marked(CLIENT).map(str::parse).transpose().ok()?,
            caller: None,
            body_bytes: None,
            is_tunnel: false,
        }))
    }

    /// Returns the count of returns for a request to `actor` that arrived with this header on it.
    /// The count is one more than the header's if that names the same actor, and otherwise 0.
    pub fn returns_to(&self, actor: &ActorId) -> u8 {
        if self.0.actor == *actor { self.0.returns.saturating_add(1) } else { 0 }
    }

    /// Returns the request as its next replay, with the same deadline. Its `failed_address` is the
    /// address that it was sent to.
    pub fn into_replay(self, now: Millis) -> ActorRequest {
        let sent = self.0;
        ActorRequest {
            replays: sent.replays.saturating_add(1),
            arrived: sent.arrived.min(now),
            ..sent
        }
    }
}

#[inline(never)]
fn push(text: &mut String, mark: &str, field: &str) {
    text.push_str(mark);
    text.push_str(field);
}

#[inline(never)]
fn push_number(text: &mut String, mark: &str, number: u64) {
    push(text, mark, itoa::Buffer::new().format(number));
}
