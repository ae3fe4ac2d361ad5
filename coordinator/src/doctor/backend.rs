//! The doctor's checks that a backend keeps its side of the API in `docs/reference/backend-api.md`. This module
//! checks lookups and resumes, and calls `sleep` for suspends and the list of actors.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use rouse_core::{
    Backend, Failure, Fault, NotReady, Policy, Prober, ReadyCheck, RequestContext, Route, Trace,
    lease::{LeaseGuard, Notice},
    record::{Change, Token},
    wait_until_ready,
};
use rouse_proto::{ActorId, Reason};
use tokio::time::timeout;

use super::{
    lease::{take_lease, unused_actor},
    report::{DoctorReport, require},
};
use crate::stores::Stores;

/// How long a resumed actor, or one of its named ports, may take to pass its ready check.
const READY_TIMEOUT: Duration = Duration::from_secs(10);
const READY_INTERVAL: Duration = Duration::from_millis(100);

/// A backend under test, with everything that is needed to call it as a coordinator would.
pub struct BackendChecker {
    pub backend: Arc<dyn Backend>,
    /// The stores in which the checks take the actor's lease and write its record.
    pub stores: Stores,
    pub policy: Policy,
    pub prober: Arc<dyn Prober>,
    /// The host name that an HTTP ready check sends, from `--host`.
    pub host: Option<Arc<str>>,
    /// The context that is sent with each resume, from `--context`.
    pub context: Option<Arc<RequestContext>>,
    pub lookup_timeout: Duration,
    /// Whether an actor may be at several addresses at once, as a Kubernetes Service's pods are.
    pub has_many_addresses: bool,
}

impl BackendChecker {
    /// Runs the checks and adds their results to `report`. A given `actor` is really resumed, and
    /// is then suspended if the policy has an idle time. Returns `None` if the checks ended early,
    /// because no actor was given or one failed that the rest depend on.
    pub async fn run(&self, actor: Option<&ActorId>, report: &mut DoctorReport) -> Option<()> {
        let unknown = match self.lookup(&unused_actor()).await {
            Ok(Some(_)) => {
                Err("it gave an address for a made-up actor; answer 404, or a null address".into())
            }
            Err(failure) if !matches!(failure.fault, Fault::NotFound | Fault::Denied) => {
                Err(advice(failure))
            }
            _ => Ok(()),
        };
        report.check("the backend answers for an unknown actor", unknown);
        let Some(actor) = actor else {
            report.note("name an actor with --actor to check resuming too");
            return None;
        };

        let found = self.lookup(actor).await.map_err(advice);
        let before = report.check(&format!("{actor} can be looked up"), found)?;
        if before.is_none() {
            let fix = "the actor ran after a lookup; only /resume may start it";
            report.check("a lookup wakes nothing", self.require_asleep(actor, fix).await);
        }

        // The resume runs under the actor's lease like any other, so that a live deployment's
        // fencing tokens stay in order.
        let lease = report.check("its lease is free", take_lease(&self.stores, actor).await)?;
        let resumed = self.check_resume(actor, &lease, report).await;
        lease.release(Notice::Released).await.ok().and(resumed)?;
        if self.policy.idle.is_none() {
            report.note("add --idle to check /suspend and /list too");
            return Some(());
        }
        self.check_sleep(actor, report).await
    }

    async fn check_resume(
        &self,
        actor: &ActorId,
        lease: &LeaseGuard,
        report: &mut DoctorReport,
    ) -> Option<()> {
        let first = report.check("it can be resumed", self.resume(actor, lease).await)?;
        let stays = |route: Option<Route>, fix| {
            let is_same = |route: Route| self.has_many_addresses || route.address == first.address;
            require(route.is_some_and(is_same), fix)
        };

        let found = self.lookup(actor).await.map_err(advice);
        let fix =
            "the lookup gave another address or none; record the actor before /resume answers";
        report.check("a lookup then finds it", found.and_then(|route| stays(route, fix)));
        let check = first.ready_check.as_ref().unwrap_or(&self.policy.ready_check);
        let is_ready = self.await_ready(actor, check, first.address).await;
        report.check("it passes the ready check", is_ready);
        for (port, address) in first.named_ports.iter().flat_map(|ports| ports.iter()) {
            let listens = match address {
                Ok(address) => self.await_ready(actor, &ReadyCheck::Tcp, *address).await,
                Err(failure) => Err(advice(failure.clone())),
            };
            report.check(&format!("its port `{port}` accepts connections"), listens);
        }

        let fix = "a second call gave another address; answer with the running actor's";
        let again = self.resume(actor, lease).await;
        report.check("resuming is idempotent", again.and_then(|route| stays(Some(route), fix)));
        if first.ttl.is_zero() && !self.has_many_addresses {
            report.note("the route has no promise (route_ttl_ms over HTTP), so every request costs a lookup");
        }
        Some(())
    }

    /// Looks the actor up, and fails with `fix` if it is running.
    pub(super) async fn require_asleep(&self, actor: &ActorId, fix: &str) -> Result<(), String> {
        require(self.lookup(actor).await.map_err(advice)?.is_none(), fix)
    }

    /// Looks the actor up within `--lookup-timeout`. Returns `Ok(None)` if it is asleep.
    async fn lookup(&self, actor: &ActorId) -> Result<Option<Route>, Failure> {
        let answer =
            timeout(self.lookup_timeout, self.backend.lookup(actor, &Trace::default())).await;
        answer.unwrap_or_else(|_| Err(Failure::unavailable("no answer within --lookup-timeout")))
    }

    async fn resume(&self, actor: &ActorId, lease: &LeaseGuard) -> Result<Route, String> {
        let token = lease.mint_token(0).await.map_err(|error| error.0)?;
        let token = token.ok_or("the lease was lost; try again")?;
        let mut trace = Trace::default();
        trace.context = self.context.clone();
        if self.policy.idle.is_some() {
            let change = Change::Resume { token: Token(token), is_brief: false };
            self.stores.records.change(actor, &change).await.map_err(|error| error.0)?;
        }
        let answer =
            timeout(self.policy.resume_timeout, self.backend.resume(actor, token, &trace)).await;
        answer
            .unwrap_or_else(|_| Err(Failure::unavailable("no answer within --resume-timeout")))
            .map_err(advice)
    }

    async fn await_ready(
        &self,
        actor: &ActorId,
        check: &ReadyCheck,
        address: SocketAddr,
    ) -> Result<(), String> {
        let look = |_| async {
            let probed = self.prober.probe(actor, check, address, self.host.as_slice()).await;
            probed.map_err(|cause| NotReady { cause, pause: READY_INTERVAL })
        };
        wait_until_ready(READY_TIMEOUT, look).await.map_err(|cause| {
            format!("{cause}. Give an address that Rouse can reach, or change --ready-check")
        })
    }
}

/// Describes a backend's failure, and adds what to change unless the failure already says so.
pub(super) fn advice(failure: Failure) -> String {
    if failure.has_advice {
        return failure.to_string();
    }
    let fix = match failure.reason() {
        Reason::ActorNotFound => "Name an actor that exists, and check the URL in --backend",
        Reason::ActorDenied => {
            "Check --backend-token-file and --backend-cert, and what the backend lets them do"
        }
        Reason::ActorLocked => {
            "Try again when its other operation ends; a running actor's resume must answer 200"
        }
        Reason::NoCapacity => "Free some room on the platform",
        Reason::BackendUnavailable => {
            "Check --backend, the --backend-* flags, and the backend's own log"
        }
        _ => "Compare the backend's reply with docs/reference/backend-api.md",
    };
    format!("{failure}. {fix}")
}
