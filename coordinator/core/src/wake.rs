//! The input and the result of `Coordinator::wake`. The server converts these types from and to the
//! gRPC messages that it exchanges with Envoy's filter.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use rouse_proto::{ActorId, Endpoint, PortName, Reason, v1::Mode};
use tokio::time::Instant;

use crate::{backend::AddressPool, recall::WorkerCall, trace::Trace};

/// One request's call for a route to its actor.
#[derive(Clone, Debug)]
pub struct Wake {
    /// The actor that the request names.
    pub actor: ActorId,
    /// The named port that the request is for, or `None` for the actor's own address.
    pub port: Option<PortName>,
    /// Whether the request may wake the actor, and whether it waits for a wake.
    pub mode: Mode,
    /// The end of the request's hold. The core answers a little earlier, so that the reply reaches
    /// Envoy in time.
    pub deadline: Instant,
    /// An address that has just turned this request away. If there is one, the actor has to pass
    /// the ready check before the request gets a route.
    pub failed_address: Option<SocketAddr>,
    /// Whether Envoy cannot replay the request, so that it gets only one try at an address.
    pub unreplayable: bool,
    /// Whether an operator asks. A resume is then tried even if the actor's last starts failed only
    /// a moment ago, or if it has `wake_on: never`.
    pub is_by_hand: bool,
    /// Whether the client will ask again, as a browser on the waiting page does. The wake then goes
    /// on for a while after the deadline.
    pub comes_back: bool,
    /// The Envoy worker that asks, which is noted so that its route can be recalled.
    pub caller: WorkerCall,
    /// The request's trace headers and origin, which are passed on to the backend and the history.
    pub trace: Trace,
}

impl Wake {
    /// Returns the actor together with the port, which is the key of a flight.
    pub(crate) fn endpoint(&self) -> Endpoint {
        Endpoint { actor: self.actor.clone(), port: self.port.clone() }
    }
}

/// The core's answer to a [`Wake`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The actor is awake, and the request may be sent to it. Both times count from the start of
    /// the call.
    Route {
        /// The address to send the request to.
        address: SocketAddr,
        /// The pool that the address belongs to, if the actor runs in several places.
        pool: Option<Arc<AddressPool>>,
        /// A name that the TLS certificate at the address must have, if the backend gave one.
        identity: Option<Arc<str>>,
        /// How long the route may be cached. Zero means that it is for this request only.
        cache_for: Duration,
        /// The time after which not even this request may be sent, because the actor may be
        /// stopping. Only an actor whose sleep Rouse manages has one.
        send_within: Option<Duration>,
        /// Whether the worker is expected to release the route.
        is_recallable: bool,
        /// Whether the request waited for a resume.
        waited: bool,
        /// How long ago the actor woke, if that was recent and is known.
        since_wake: Option<Duration>,
        /// The path of the actor's HTTP ready check, if it has one.
        ready_path: Option<String>,
    },
    /// The request gets no route.
    Refused {
        /// The reason that the client is given.
        reason: Reason,
        /// Whether the request waited for a resume.
        waited: bool,
    },
    /// This replica is shutting down, so the caller should ask another.
    Draining,
}
