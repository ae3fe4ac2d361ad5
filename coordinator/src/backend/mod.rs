//! The platform that runs the actors.

pub(crate) mod credentials;
pub(crate) mod http;
pub mod substrate;

use std::{net::SocketAddr, time::Duration};

use async_trait::async_trait;
use rouse_proto::{ActorId, Reason};

use crate::telemetry::Trace;

/// A reply above this fails its actor instead of filling memory.
const LARGEST_REPLY: usize = 64 * 1024;
const LONGEST_CAUSE: usize = 400;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub address: SocketAddr,
    /// For this long the address serves this actor or turns requests away unread.
    pub ttl: Duration,
}

/// Clients see the reason. The cause is for operators alone.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{reason}: {cause}")]
pub struct Failure {
    pub reason: Reason,
    pub cause: String,
}

impl Failure {
    pub fn new(reason: Reason, cause: impl AsRef<str>) -> Self {
        Self { reason, cause: cause.as_ref().chars().take(LONGEST_CAUSE).collect() }
    }

    pub fn unavailable(cause: impl AsRef<str>) -> Self {
        Self::new(Reason::BackendUnavailable, cause)
    }
}

/// The caller bounds each call's time.
#[async_trait]
pub trait Backend: Send + Sync {
    /// Takes no lock and wakes nothing. `None` if the actor is not running.
    async fn lookup(&self, actor: &ActorId, trace: &Trace) -> Result<Option<Route>, Failure>;

    /// Returns once the actor runs. Idempotent.
    async fn resume(&self, actor: &ActorId, token: u64, trace: &Trace) -> Result<Route, Failure>;
}
