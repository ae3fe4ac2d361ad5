//! Whether a backend keeps its side of the API.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use rouse_core::{
    RequestContext, Trace,
    backend::{Backend, Failure, Fault, Route},
    config::Policy,
    lease::{LeaseGuard, Notice},
    ready::{Prober, ReadyCheck},
    sleep::{Change, Token},
};
use rouse_proto::{ActorId, Reason};
use tokio::time::{Instant, sleep, timeout};

use super::{
    lease::{take_lease, unused_actor},
    report::{Report, require},
};
use crate::stores::Stores;

const READY_PATIENCE: Duration = Duration::from_secs(10);
const READY_INTERVAL: Duration = Duration::from_millis(100);

pub struct BackendExam {
    pub backend: Arc<dyn Backend>,
    pub stores: Stores,
    pub policy: Policy,
    pub prober: Arc<dyn Prober>,
    pub host: Option<Arc<str>>,
    pub context: Option<Arc<RequestContext>>,
    pub lookup_timeout: Duration,
    /// An actor may be at several at once, as a Service's pods are.
    pub has_many_addresses: bool,
}

impl BackendExam {
    pub async fn run(&self, actor: Option<&ActorId>, report: &mut Report) -> Option<()> {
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

        let before = report.check(
            &format!("{actor} can be looked up"),
            self.lookup(actor).await.map_err(advice),
        )?;
        if before.is_none() {
            let again = self.lookup(actor).await.map_err(advice);
            let fix = "the actor ran after a lookup; only /resume may start it";
            report.check(
                "a lookup wakes nothing",
                again.and_then(|route| require(route.is_none(), fix)),
            );
        }

        // Under its lease, like any resume, so that a live deployment's tokens stay in order.
        let lease = report.check("its lease is free", take_lease(&self.stores, actor).await)?;
        let resumed = self.examine_resume(actor, &lease, report).await;
        lease.release(Notice::Released).await.ok().and(resumed)?;
        if self.policy.idle.is_none() {
            report.note("add --idle to check /suspend and /list too");
            return Some(());
        }
        self.examine_sleep(actor, report).await
    }

    async fn examine_resume(
        &self,
        actor: &ActorId,
        lease: &LeaseGuard,
        report: &mut Report,
    ) -> Option<()> {
        let first = report.check("it can be resumed", self.resume(actor, lease).await)?;
        let stays = |route: Option<Route>, fix| {
            require(
                route.is_some_and(|r| self.has_many_addresses || r.address == first.address),
                fix,
            )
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
        report.check(
            "resuming is idempotent",
            self.resume(actor, lease).await.and_then(|route| stays(Some(route), fix)),
        );
        if first.ttl.is_zero() && !self.has_many_addresses {
            report.note("there is no route_ttl_ms, so every request costs a lookup");
        }
        Some(())
    }

    pub(super) async fn lookup(&self, actor: &ActorId) -> Result<Option<Route>, Failure> {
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
            let change = Change::Resume { token: Token(token) };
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
        let give_up = Instant::now() + READY_PATIENCE;
        while let Err(cause) = self.prober.probe(actor, check, address, self.host.as_slice()).await
        {
            if Instant::now() >= give_up {
                return Err(format!(
                    "{cause}. Give an address that Rouse can reach, or change --ready-check"
                ));
            }
            sleep(READY_INTERVAL).await;
        }
        Ok(())
    }
}

pub(super) fn advice(failure: Failure) -> String {
    // Then it has its own.
    if failure.cause.contains("--substrate-api") || failure.cause.starts_with("Rouse may not") {
        return failure.to_string();
    }
    let fix = match failure.reason() {
        Reason::ActorNotFound => "Name an actor that exists, and check the path in --backend",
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
        _ => "Compare the backend's reply with docs/backend.md",
    };
    format!("{failure}. {fix}")
}
