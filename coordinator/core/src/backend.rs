//! The platform that runs the actors.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, time::Duration};

use async_trait::async_trait;
use rouse_proto::{ActorId, PortName, Reason};

use crate::{
    config::Policy,
    ready::ReadyCheck,
    sleep::{Idle, Sighting, millis},
    wake::Trace,
};

pub(crate) const LONGEST_CAUSE: usize = 400;
/// So that a slip in a backend cannot shut an actor out for days.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(300);

/// The caller bounds each call's time.
#[async_trait]
pub trait Backend: Send + Sync {
    /// Takes no lock and wakes nothing. `None` if the actor is not running.
    async fn lookup(&self, actor: &ActorId, trace: &Trace) -> Result<Option<Route>, Failure>;

    /// Returns once the actor runs. Idempotent.
    async fn resume(&self, actor: &ActorId, token: u64, trace: &Trace) -> Result<Route, Failure>;

    /// Returns once the actor is asleep. Idempotent.
    async fn suspend(&self, actor: &ActorId, token: u64) -> Result<(), SuspendError>;

    /// Some of the running actors. `None` if this backend cannot list them.
    async fn list(&self, cursor: Option<&str>) -> Result<Option<Page>, Failure>;

    /// Why an actor that no request uses must stay awake, if it must. Ends by itself.
    async fn busy(&self, _actor: &ActorId) -> Option<String> {
        None
    }

    /// Says why the actor must not be put to sleep, even by force: that would destroy data, or it
    /// could not be started again. It answers at once, from what the backend already knows.
    fn stop_hazard(&self, _actor: &ActorId) -> Option<String> {
        None
    }

    /// Tells the platform's own users that a hazard has kept the actor awake.
    fn report_hazard(&self, _actor: &ActorId, _hazard: &str) {}

    /// Whether an actor that does not run still takes up what `suspend` would free.
    fn is_half_started(&self, _actor: &ActorId) -> bool {
        false
    }

    /// Whether another actor's resume is waiting for this one's.
    fn is_awaited(&self, _actor: &ActorId) -> bool {
        false
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Page {
    pub actors: Vec<ActorId>,
    /// `None` on the last.
    pub cursor: Option<String>,
}

/// Each with its cause. After the first two, this call has left the actor as it was.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SuspendError {
    #[error("{0}")]
    Busy(String),
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Unknown(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    pub address: SocketAddr,
    /// For this long the address serves this actor or turns requests away unread.
    pub ttl: Duration,
    /// The actor's own.
    pub idle: Option<Idle>,
    /// A name that the certificate at the address must have.
    pub identity: Option<Arc<str>>,
    /// In place of the policy's.
    pub ready_check: Option<ReadyCheck>,
    pub named_ports: Option<Arc<NamedPorts>>,
}

/// More addresses of the same actor, under the same promise. A bad one fails only its own requests.
pub type NamedPorts = BTreeMap<PortName, Result<SocketAddr, Failure>>;

impl Route {
    pub fn new(address: SocketAddr, ttl: Duration) -> Self {
        Self { address, ttl, idle: None, identity: None, ready_check: None, named_ports: None }
    }

    pub fn address_of(&self, port: &PortName) -> Result<SocketAddr, Failure> {
        let listed = self.named_ports.as_ref().and_then(|ports| ports.get(port)).cloned();
        listed.unwrap_or_else(|| {
            Err(Failure::new(Fault::NotFound, format!("it has no port `{port}`")))
        })
    }

    /// Makes it the route to that port, if there is one. An HTTP check is for the actor's own address.
    pub(crate) fn turn_to(&mut self, port: &PortName, usual_check: &ReadyCheck) {
        if let Ok(address) = self.address_of(port) {
            let is_checked = *self.ready_check.as_ref().unwrap_or(usual_check) != ReadyCheck::None;
            self.address = address;
            self.ready_check = Some(if is_checked { ReadyCheck::Tcp } else { ReadyCheck::None });
        }
    }

    pub fn sighting(&self, policy: &Policy) -> Sighting {
        let longest_stop = if policy.may_stop_unseen { millis(policy.suspend_timeout) } else { 0 };
        Sighting { promise: millis(self.ttl), idle: self.idle, longest_stop }
    }
}

/// The kinds of thing that can go wrong with a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// No actor of this backend could have such a name.
    BadName,
    NotFound,
    Denied,
    /// The actor cannot start, or the reply makes no sense.
    Broken,
    /// The call returned before the actor ran.
    Starting,
    Locked,
    Full,
    Unavailable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retry {
    Never,
    /// With backoff.
    Soon,
    After(Duration),
}

/// Clients see only the reason. The cause is for operators.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}: {cause}", self.reason())]
pub struct Failure {
    pub fault: Fault,
    pub cause: String,
    retry_after: Option<Duration>,
}

impl Failure {
    pub fn new(fault: Fault, cause: impl AsRef<str>) -> Self {
        let cause = cause.as_ref().chars().take(LONGEST_CAUSE).collect();
        Self { fault, cause, retry_after: None }
    }

    pub fn unavailable(cause: impl AsRef<str>) -> Self {
        Self::new(Fault::Unavailable, cause)
    }

    /// With the time that the backend asked to be left alone for.
    pub fn retry_after(self, time: Option<Duration>) -> Self {
        Self { retry_after: time.map(|time| time.min(LONGEST_RETRY_AFTER)), ..self }
    }

    pub fn retry(&self) -> Retry {
        match self.fault {
            Fault::BadName | Fault::NotFound | Fault::Denied | Fault::Broken => Retry::Never,
            Fault::Locked | Fault::Full => self.retry_after.map_or(Retry::Soon, Retry::After),
            Fault::Starting | Fault::Unavailable => Retry::Soon,
        }
    }

    pub fn reason(&self) -> Reason {
        match self.fault {
            Fault::BadName => Reason::InvalidActor,
            Fault::NotFound => Reason::ActorNotFound,
            Fault::Denied => Reason::ActorDenied,
            Fault::Broken => Reason::ActorFailed,
            Fault::Starting => Reason::ResumeInProgress,
            Fault::Locked => Reason::ActorLocked,
            Fault::Full => Reason::NoCapacity,
            Fault::Unavailable => Reason::BackendUnavailable,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Fault::*, *};

    #[test]
    fn only_what_is_retried_is_told_to_clients_at_their_deadline() {
        for fault in [BadName, NotFound, Denied, Broken, Starting, Locked, Full, Unavailable] {
            let failure = Failure::new(fault, "");
            assert_eq!(failure.retry() != Retry::Never, failure.reason().is_transient());
        }
    }

    #[test]
    fn only_a_locked_or_full_backend_sets_the_time_of_a_retry_and_within_a_bound() {
        let retry = |fault, seconds| {
            Failure::new(fault, "").retry_after(Some(Duration::from_secs(seconds))).retry()
        };
        assert_eq!(retry(Locked, 7), Retry::After(Duration::from_secs(7)));
        assert_eq!(retry(Full, u64::MAX), Retry::After(Duration::from_secs(300)));
        assert_eq!([retry(Unavailable, 7), retry(Broken, 7)], [Retry::Soon, Retry::Never]);
    }
}
