//! Kubernetes: each labelled Service is an actor, and sleeps by scaling its workload to zero.

mod access;
mod api;
mod binding;
mod discovery;
mod events;
mod hazards;
mod mirror;
mod notes;
mod pod;
mod route;
mod service;
mod sleep;
mod wake;
mod workload;

use std::{collections::HashMap, sync::Arc};

use anyhow::Context;
use async_trait::async_trait;
use kube::{Client, Config};
use parking_lot::RwLock;
use rouse_core::{
    Trace,
    backend::{Backend, Failure, Fault, Page, Route, SuspendError},
    ready::ReadyCheck,
};
use rouse_proto::ActorId;
use tokio::sync::{Notify, watch};

pub use self::discovery::Discovery;
use self::{binding::Binding, mirror::Mirror};

pub struct Cluster {
    client: Client,
    /// `None` stands for all of them.
    namespaces: Vec<Option<String>>,
    /// For Services with no `rouse/ready`.
    usual_check: ReadyCheck,
    mirror: watch::Sender<Mirror>,
    /// Told when which actors there are, or their keys, may have changed.
    reshaped: Notify,
    bindings: RwLock<HashMap<ActorId, Result<Arc<Binding>, String>>>,
}

impl Cluster {
    /// Makes no call yet.
    pub async fn new(
        namespaces: Vec<String>,
        usual_check: ReadyCheck,
    ) -> anyhow::Result<Arc<Self>> {
        let unusable = "--backend kubernetes://: run Rouse in a pod that has a service account's token, or set KUBECONFIG";
        let mut config = Config::infer().await.context(unusable)?;
        // The core retries, within its limits.
        config.default_retry = false;
        let namespaces: Vec<_> = namespaces.into_iter().map(Some).collect();
        Ok(Arc::new(Self {
            client: config.try_into().context(unusable)?,
            namespaces: if namespaces.is_empty() { vec![None] } else { namespaces },
            usual_check,
            mirror: watch::Sender::default(),
            reshaped: Notify::new(),
            bindings: RwLock::default(),
        }))
    }

    fn is_scaled_up(&self, actor: &ActorId) -> bool {
        self.binding(actor).is_ok_and(|binding| {
            let all = self.mirror.borrow();
            match &binding.workload {
                Some(workload) => all.latest(workload).is_some_and(|now| now.replicas > 0),
                None => all.pods_for(&binding).iter().any(|pod| !pod.is_terminating),
            }
        })
    }

    fn binding(&self, actor: &ActorId) -> Result<Arc<Binding>, Failure> {
        let binding = self.bindings.read().get(actor).cloned().ok_or_else(|| {
            let absent = "no Service of that name has the label rouse/enabled=true";
            match actor.space().and_then(|space| self.mirror.borrow().outage(space).cloned()) {
                Some(outage) => Failure::unavailable(outage.describe()),
                None => Failure::new(Fault::NotFound, absent),
            }
        })?;
        binding.map_err(|problem| Failure::new(Fault::Broken, problem))
    }
}

#[async_trait]
impl Backend for Cluster {
    async fn lookup(&self, actor: &ActorId, _: &Trace) -> Result<Option<Route>, Failure> {
        self.route(&*self.binding(actor)?).await
    }

    async fn resume(&self, actor: &ActorId, token: u64, _: &Trace) -> Result<Route, Failure> {
        self.wake(actor, token).await
    }

    async fn suspend(&self, actor: &ActorId, token: u64) -> Result<(), SuspendError> {
        let binding =
            self.binding(actor).map_err(|failure| SuspendError::Refused(failure.cause))?;
        self.put_to_sleep(&binding, token).await
    }

    async fn list(&self, _: Option<&str>) -> Result<Option<Page>, Failure> {
        let mut actors: Vec<_> = self.bindings.read().keys().cloned().collect();
        actors.retain(|actor| self.is_scaled_up(actor));
        Ok(Some(Page { actors, cursor: None }))
    }

    fn stop_hazard(&self, actor: &ActorId) -> Option<String> {
        let binding = self.binding(actor).ok()?;
        let all = self.mirror.borrow();
        hazards::find(&binding, all.latest(binding.workload.as_ref()?)?, &all)
    }

    fn report_hazard(&self, actor: &ActorId, hazard: &str) {
        if let Some(workload) =
            self.binding(actor).ok().and_then(|binding| binding.workload.clone())
        {
            tokio::spawn(self.report(workload.reference(), "KeptAwake", hazard));
        }
    }

    fn is_half_started(&self, actor: &ActorId) -> bool {
        self.is_scaled_up(actor)
    }
}
