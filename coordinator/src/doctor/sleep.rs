//! The doctor's checks that a backend can put an actor to sleep, and can list the actors that run.
//! [`BackendChecker::run`] ends with them when `--idle` is given.

use std::{sync::Arc, time::Duration};

use rouse_core::{
    Config, Coordinator, Dependencies,
    lease::{LeaseGuard, Notice},
};
use rouse_proto::ActorId;
use tokio::time::timeout;

use super::{
    backend::{BackendChecker, advice},
    lease::{NODE, TTL, spawner, take_lease},
    report::{DoctorReport, require},
};

/// How long reading all the pages of the backend's list may take.
const LIST_TIMEOUT: Duration = Duration::from_secs(60);

impl BackendChecker {
    /// Checks that a running actor is listed and can be suspended, which leaves it asleep. Returns
    /// `None` if a step failed that the rest depend on.
    pub(super) async fn check_sleep(
        &self,
        actor: &ActorId,
        report: &mut DoctorReport,
    ) -> Option<()> {
        let listed = timeout(LIST_TIMEOUT, self.is_listed(actor)).await;
        match listed.unwrap_or_else(|_| Err("its pages never end; give a null cursor on the last".into())) {
            Ok(None) => report.note("the backend cannot list its actors (/list over HTTP), so an actor that is started from outside sleeps only after a request"),
            listed => {
                let fix = "it is on no page; list every running actor";
                report.check("the backend lists it", listed.and_then(|listed| require(listed == Some(true), fix)));
            }
        }

        // The suspend goes through a coordinator, as that of `rouse sleep` does, so that a live
        // deployment's requests are safe.
        let slept = self.coordinator().sleep(actor.clone(), false, "rouse doctor".into()).await;
        report.check("it can be suspended", slept.map_err(|kept| kept.cause))?;
        let lease =
            report.check("its lease is free again", take_lease(&self.stores, actor).await)?;

        let fix = "the lookup gave an address; answer /suspend only once the actor is asleep";
        let is_asleep = self.require_asleep(actor, fix).await;
        if report.check("a lookup then finds it asleep", is_asleep).is_some() {
            report.check("suspending is idempotent", self.suspend_again(actor, &lease).await);
        }
        lease.release(Notice::Released).await.ok().map(drop)
    }

    /// Returns whether the backend's list names the actor, or `None` if the backend has no list.
    async fn is_listed(&self, actor: &ActorId) -> Result<Option<bool>, String> {
        let (mut cursor, mut is_listed) = (None, false);
        while let Some(page) = self.backend.list(cursor.as_deref()).await.map_err(advice)? {
            is_listed |= page.actors.contains(actor);
            cursor = page.cursor;
            if cursor.is_none() {
                return Ok(Some(is_listed));
            }
        }
        Ok(None)
    }

    async fn suspend_again(&self, actor: &ActorId, lease: &LeaseGuard) -> Result<(), String> {
        let token = lease.mint_token(0).await.map_err(|error| error.0)?;
        let call = self.backend.suspend(actor, token.ok_or("the lease was lost; try again")?);
        let answer = timeout(self.policy.suspend_timeout, call).await;
        answer
            .map_err(|_| "no answer within --suspend-timeout")?
            .map_err(|error| format!("{error}. Answer 200 for an actor that is asleep"))
    }

    /// Returns a minimal coordinator that shares the deployment's stores and serves no requests.
    fn coordinator(&self) -> Arc<Coordinator> {
        let config = Config {
            node: NODE.into(),
            is_only_replica: false,
            lease_ttl: TTL,
            lookup_timeout: self.lookup_timeout,
            max_waiters: 1,
            max_concurrent_resumes: 1,
            max_concurrent_suspends: 1,
            max_concurrent_checks: 2,
            defaults: Arc::new(self.policy.clone()),
            listed: None,
        };
        let dependencies = Dependencies {
            backend: self.backend.clone(),
            store: self.stores.leases.clone(),
            records: self.stores.records.clone(),
            history: self.stores.history.clone(),
            prober: self.prober.clone(),
            observer: Arc::new(()),
            spawn: spawner(),
            seed: fastrand::u64(..),
        };
        Coordinator::new(config, dependencies)
    }
}
