//! This module defines what the filter keeps of a request once it has been admitted.
//! [`crate::admit`] makes that record, the worker holds and routes the request by it, and
//! [`crate::replay_header`] carries it to a replay.

use std::net::IpAddr;

use rouse_proto::{ActorId, Endpoint, PortName, v1::Mode};

use crate::{Millis, local_reply::ReplyForm};

/// An admitted request for an actor. Its times are on the host's monotonic clock.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ActorRequest {
    /// The actor that the request is for.
    pub actor: ActorId,
    /// The named port that the request is for, or `None` for the actor's own address.
    pub port: Option<PortName>,
    /// Whether the request may wake the actor, and whether it waits for that.
    pub mode: Mode,
    /// The time when the request reached the outer listener.
    pub arrived: Millis,
    /// The time when the request's hold ends.
    pub deadline: Millis,
    /// The form in which the filter answers the client, if it has to.
    pub form: ReplyForm,
    /// The HTTP status that a passive rule gives in place of the `actor_asleep` refusal.
    pub asleep_status: Option<u16>,
    /// The time when the client's `grpc-timeout` ends, if it sent one.
    pub grpc_deadline: Option<Millis>,
    /// The stated or estimated size of the body, or `None` while that is not known.
    pub body_bytes: Option<u64>,
    /// Whether the request is a `CONNECT`.
    pub is_tunnel: bool,
    /// Whether Envoy can send the request again if its address is stale. Only such a request may
    /// use a cached route.
    pub replayable: bool,
    /// The number of times that an address has turned the request away.
    pub replays: u8,
    /// The last address that turned the request away, if any has.
    pub failed_address: Option<String>,
    /// Whether the request has waited for a resume.
    pub waited: bool,
    /// The number of times that the request has come back to a gateway from an address of this same
    /// actor.
    pub returns: u8,
    /// The number of the client's connection, if the request logs that connection in. It is then
    /// sent only on connections to the actor that no other client uses.
    pub client: Option<u64>,
    /// The address that the request comes from, if it is an intercepted call.
    pub caller: Option<IpAddr>,
}

impl ActorRequest {
    /// Returns the actor with the port, which is the key of the request's route in the cache.
    pub fn endpoint(&self) -> Endpoint {
        Endpoint { actor: self.actor.clone(), port: self.port.clone() }
    }

    /// Returns the time since the request arrived, or `None` if it has not waited for a resume.
    pub fn time_held(&self, now: Millis) -> Option<Millis> {
        self.waited.then(|| now.saturating_sub(self.arrived))
    }
}
