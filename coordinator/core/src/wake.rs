//! What a request asks for, and what it gets.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use rouse_proto::{ActorId, Reason, TRACE_HEADERS, v1::Mode};
use tokio::time::Instant;

#[derive(Clone, Debug)]
pub struct Wake {
    pub actor: ActorId,
    pub mode: Mode,
    pub deadline: Instant,
    pub failed_address: Option<SocketAddr>,
    pub unreplayable: bool,
    pub forget_failures: bool,
    /// The host that named the actor.
    pub host: Option<Arc<str>>,
    pub trace: Trace,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// `valid` counts from the start of the call.
    Route {
        address: SocketAddr,
        valid: Duration,
        waited: bool,
    },
    Refused {
        reason: Reason,
        waited: bool,
    },
    Draining,
}

/// The values of `TRACE_HEADERS`, which tie a client's request to the work done for it.
#[derive(Clone, Debug, Default)]
pub struct Trace([Option<Arc<str>>; TRACE_HEADERS.len()]);

impl Trace {
    pub fn get(&self, header: &str) -> Option<&str> {
        self.0[position(header)?].as_deref()
    }

    /// Any other header is ignored.
    pub fn set(&mut self, header: &str, value: &str) {
        if let Some(index) = position(header) {
            self.0[index] = (!value.is_empty()).then(|| value.into());
        }
    }

    pub fn request_id(&self) -> Option<&str> {
        self.get("x-request-id")
    }
}

fn position(header: &str) -> Option<usize> {
    TRACE_HEADERS.iter().position(|name| *name == header)
}
