//! A replica's settings, and each actor's.

use std::{collections::HashMap, time::Duration};

use rouse_proto::ActorId;

use crate::{ready::ReadyCheck, sleep::Idle};

#[derive(Clone, Debug)]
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
    /// For every actor that `actors` does not list.
    pub defaults: Policy,
    pub actors: HashMap<ActorId, Policy>,
}

/// What may differ between actors.
#[derive(Clone, Debug)]
pub struct Policy {
    pub ready_check: ReadyCheck,
    pub resume_timeout: Duration,
    /// `None` if Rouse does not manage its sleep.
    pub idle: Option<Idle>,
    pub suspend_timeout: Duration,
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
        self.actors.values().chain([&self.defaults]).any(|policy| policy.idle.is_some())
    }

    pub fn policy(&self, actor: &ActorId) -> &Policy {
        self.actors.get(actor).unwrap_or(&self.defaults)
    }
}
