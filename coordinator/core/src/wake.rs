//! What a request asks for, and what it gets.

use std::{collections::BTreeMap, fmt, net::SocketAddr, sync::Arc, time::Duration};

use rouse_proto::{ActorId, Endpoint, PortName, Reason, TRACE_HEADERS, v1::Mode};
use tokio::time::Instant;

use crate::sleep::Usage;

#[derive(Clone, Debug)]
pub struct Wake {
    pub actor: ActorId,
    pub port: Option<PortName>,
    pub mode: Mode,
    pub deadline: Instant,
    pub failed_address: Option<SocketAddr>,
    pub unreplayable: bool,
    pub forget_failures: bool,
    /// The caller will report what use it makes of the route.
    pub reports_use: bool,
    /// The caller will ask again, so the wake should go on after its deadline.
    pub comes_back: bool,
    pub trace: Trace,
}

impl Wake {
    pub(crate) fn endpoint(&self) -> Endpoint {
        Endpoint { actor: self.actor.clone(), port: self.port.clone() }
    }

    pub(crate) fn usage(&self) -> Usage {
        match self.mode {
            _ if !self.reports_use => Usage::Unreported,
            Mode::NoWake => Usage::Passive,
            Mode::Wait | Mode::Nudge | Mode::IfAwake => Usage::Ordinary,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Both times count from the start of the call. Only a managed actor has `usable`, after which
    /// not even this request may be sent.
    Route {
        address: SocketAddr,
        identity: Option<Arc<str>>,
        valid: Duration,
        usable: Option<Duration>,
        waited: bool,
    },
    Refused {
        reason: Reason,
        waited: bool,
    },
    Draining,
}

/// What ties a client's request to the work done for it.
#[derive(Clone, Debug, Default)]
pub struct Trace {
    headers: [Option<Arc<str>>; TRACE_HEADERS.len()],
    /// For people, like `GET /notes`.
    pub origin: Option<Arc<str>>,
    /// The host that named the actor.
    pub host: Option<Arc<str>>,
    pub context: Option<Arc<RequestContext>>,
}

/// Headers for the backend's resume. They may hold secrets, so they cannot be printed.
pub struct RequestContext(pub BTreeMap<String, String>);

impl fmt::Debug for RequestContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

impl Trace {
    pub fn get(&self, header: &str) -> Option<&str> {
        self.headers[position(header)?].as_deref()
    }

    /// Any other header is ignored.
    pub fn set(&mut self, header: &str, value: &str) {
        if let Some(index) = position(header) {
            self.headers[index] = (!value.is_empty()).then(|| value.into());
        }
    }

    pub fn request_id(&self) -> Option<&str> {
        self.get("x-request-id")
    }
}

fn position(header: &str) -> Option<usize> {
    TRACE_HEADERS.iter().position(|name| *name == header)
}
