//! The header that carries a request's context to the internal listener, should Envoy replay it.
//! The outer listener always overwrites it. The actor sees it, so it holds nothing secret.

use std::fmt::Write;

use rouse_proto::v1::Mode;

use crate::{Millis, admit::Request};

/// A request as it was when it was sent to an address.
#[derive(Debug)]
pub struct Ticket(Request);

impl Ticket {
    pub fn write(request: &Request, address: &str) -> String {
        let mut text = String::with_capacity(96);
        for part in [request.actor.as_str(), " ", address] {
            text.push_str(part);
        }
        // Writing to a String cannot fail.
        let _ = write!(
            text,
            " {} {} {} {} {}",
            request.arrived,
            request.deadline - request.arrived,
            i32::from(request.mode),
            request.replays,
            u8::from(request.waited),
        );
        if let Some(grpc_deadline) = request.grpc_deadline {
            let _ = write!(text, " {grpc_deadline}");
        }
        text
    }

    pub fn parse(value: &[u8]) -> Option<Self> {
        let mut fields = str::from_utf8(value).ok()?.split(' ');
        let actor = fields.next()?.parse().ok()?;
        let address = fields.next()?.to_owned();
        let mut number = || fields.next()?.parse::<u64>().ok();
        let arrived = number()?;
        Some(Self(Request {
            actor,
            arrived,
            deadline: arrived.checked_add(number()?)?,
            mode: Mode::try_from(i32::try_from(number()?).ok()?).ok()?,
            replays: u8::try_from(number()?).ok()?,
            waited: number()? == 1,
            grpc_deadline: number(),
            failed_address: Some(address),
            replayable: true,
        }))
    }

    pub fn into_replay(self, now: Millis) -> Request {
        let sent = self.0;
        Request { replays: sent.replays.saturating_add(1), arrived: sent.arrived.min(now), ..sent }
    }
}
