//! A request that names an actor.

use rouse_proto::{ActorId, Endpoint, PortName, v1::Mode};

use crate::{Millis, refusal::Form};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    pub actor: ActorId,
    pub port: Option<PortName>,
    pub mode: Mode,
    pub arrived: Millis,
    pub deadline: Millis,
    pub form: Form,
    /// The answer in place of `actor_asleep`.
    pub asleep_status: Option<u16>,
    /// When the client's `grpc-timeout` ends.
    pub grpc_deadline: Option<Millis>,
    /// `None` while it is not known.
    pub body_bytes: Option<u64>,
    /// A CONNECT.
    pub is_tunnel: bool,
    pub replayable: bool,
    /// How many addresses have turned it away, and the last of them.
    pub replays: u8,
    pub failed_address: Option<String>,
    pub waited: bool,
    /// How often it has come back to a gateway from an address of this same actor.
    pub returns: u8,
    /// The number of the client's connection, if the request logs that connection in. It is then
    /// sent only on connections to the actor that no other client uses.
    pub client: Option<u64>,
}

impl Request {
    pub fn endpoint(&self) -> Endpoint {
        Endpoint { actor: self.actor.clone(), port: self.port.clone() }
    }

    /// `None` unless it waited for a resume.
    pub fn time_held(&self, now: Millis) -> Option<Millis> {
        self.waited.then(|| now.saturating_sub(self.arrived))
    }
}
