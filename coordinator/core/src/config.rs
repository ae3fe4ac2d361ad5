//! A replica's settings, and each actor's.

use std::{sync::Arc, time::Duration};

use rouse_proto::ActorId;

use crate::{ready::ReadyCheck, sleep::Idle};

#[derive(Clone)]
pub struct Config {
    pub node: String,
    pub lease_ttl: Duration,
    /// After this a lookup is overdue, and another may be sent beside it.
    pub lookup_timeout: Duration,
    pub max_waiters: usize,
    pub max_concurrent_resumes: usize,
    pub max_concurrent_suspends: usize,
    /// The most lookups at once, and the most probes.
    pub max_concurrent_checks: usize,
    /// For every actor that is not listed.
    pub defaults: Arc<Policy>,
    pub listed: Option<Arc<dyn Listed>>,
}

/// Actors with settings of their own, which may change at any time. Rouse manages their sleep.
pub trait Listed: Send + Sync {
    fn policy(&self, actor: &ActorId) -> Option<Arc<Policy>>;
}

/// What may differ between actors.
#[derive(Clone, Debug)]
pub struct Policy {
    pub ready_check: ReadyCheck,
    pub resume_timeout: Duration,
    /// `None` if Rouse does not manage its sleep.
    pub idle: Option<Idle>,
    pub suspend_timeout: Duration,
    /// Whether a stop can go on at the backend, unseen by lookups, after its record has been lost.
    pub may_stop_unseen: bool,
    pub on_store_loss: OnStoreLoss,
    pub max_waiters: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnStoreLoss {
    /// Keep requests for a sleeping actor waiting.
    Wait,
    /// Resume anyway, once for each replica.
    Proceed,
}

impl Config {
    pub fn manages_sleep(&self) -> bool {
        self.listed.is_some() || self.defaults.idle.is_some()
    }

    pub fn policy(&self, actor: &ActorId) -> Arc<Policy> {
        let own = self.listed.as_ref().and_then(|listed| listed.policy(actor));
        own.unwrap_or_else(|| self.defaults.clone())
    }
}
