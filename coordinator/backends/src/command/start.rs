//! This module probes a program for `CommandBackend` until it is ready, and afterwards checks at
//! each lookup that it still has its port. It also says what a start is waiting for.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use rouse_catalog::{ActorSpec, Listener};
use rouse_core::{BackendEvent, NotReady, Prober, ReadyCheck, StartProgress, wait_until_ready};
use rouse_proto::timing::millis;
use rouse_system::{
    keeper::DONE_FILE,
    sockets::{self, Socket},
    tree::Process,
};
use rustix::process::geteuid;
use tokio::task::spawn_blocking;

use super::{
    CommandBackend, Program, ProgramPhase,
    listener::{ListenerOwner, owner_of},
};
use crate::probe::stays_open;

/// A program that has stopped listening gets this long, plus twice what its first start took, to
/// listen again before it is restarted. A wrapper or a watch mode may be restarting it already.
const TIME_TO_RETURN: Duration = Duration::from_secs(10);

/// Why a probe has not found a program ready.
enum ProbeFailure {
    /// Nothing listens on the program's port yet.
    NoListener,
    /// The program is not ready yet, for this reason.
    NotYet(String),
    /// The start has failed, for this reason.
    Fatal(String),
}

fn is_starting(phase: &ProgramPhase) -> bool {
    *phase == ProgramPhase::Starting
}

/// Returns whether the program has to listen on its port before it counts as ready.
pub fn must_listen(spec: &ActorSpec) -> bool {
    !matches!(spec.ready(), Some(ReadyCheck::None | ReadyCheck::Exit))
}

impl CommandBackend {
    /// Spawns a task that marks a starting program as ready, or stops it when its time is up. So the
    /// start ends one way or the other even if its caller has gone. `host` is that of the request
    /// that caused the start, for HTTP checks.
    pub(super) fn watch_start(
        &self,
        program: &Arc<Program>,
        spec: Arc<ActorSpec>,
        host: Option<Arc<str>>,
    ) {
        let (this, program) = (self.clone(), program.clone());
        let first_took = program.readiness.lock().first_took;
        let limit = first_took.map_or(Duration::MAX, |took| TIME_TO_RETURN + 2 * took);
        let limit = limit.min(spec.start_timeout());
        tokio::spawn(async move {
            let look = async |waited| {
                // The settings are read each time, so that a mended `ready` counts at once.
                let spec = this.spec(&program.actor).unwrap_or(spec.clone());
                let obstacle = match this.probe(&program, &spec, host.as_slice()).await {
                    Ok(address) => return Ok(Ok(address)),
                    Err(ProbeFailure::Fatal(cause)) => return Ok(Err(cause)),
                    Err(ProbeFailure::NoListener) => None,
                    Err(ProbeFailure::NotYet(cause)) => Some(cause),
                };
                // Unlike a look at its port, a check costs the program something, so it is rarer.
                // The pause grows with the time waited, and a quarter as fast for a mere look.
                let (waited, least_pause) =
                    if obstacle.is_some() { (waited, 10) } else { (waited / 4, 0) };
                program.readiness.lock().obstacle = obstacle;
                Err(NotReady::paced(String::new(), waited, least_pause..=100))
            };
            let outcome = tokio::select! {
                biased;
                _ = program.until(|phase| !is_starting(phase)) => return,
                outcome = wait_until_ready(limit, look) => outcome,
            };
            match (outcome, first_took) {
                (Ok(Ok(address)), None) => program.mark_ready(address),
                (Ok(Ok(address)), Some(_)) => {
                    program.mark_ready(address);
                    this.send(BackendEvent::Changed(program.actor.clone()));
                }
                (Ok(Err(cause)), None) => _ = program.stop_if(is_starting, Some(cause)),
                (Ok(Err(cause)), Some(_)) => this.give_up_on(&program, cause),
                (Err(_), None) => {
                    let StartProgress { obstacle, fix, .. } = progress(program.clone()).await;
                    let fix = fix.unwrap_or_default();
                    let cause =
                        format!("not ready within `start_timeout` ({limit:?}): {obstacle}; {fix}");
                    program.stop_if(is_starting, Some(cause));
                }
                (Err(_), Some(_)) => {
                    let cause = "it has stopped listening, though some of its processes still ran";
                    this.give_up_on(&program, cause.into());
                }
            }
        });
    }

    /// Stops what is left of a program that has been ready and serves no more. The next request
    /// starts it again.
    fn give_up_on(&self, program: &Program, cause: String) {
        if let Some(programs) = self.programs.as_ref().filter(|_| program.stop_if(|_| true, None)) {
            programs.report_exit(&program.actor, cause);
        }
    }

    /// Probes the program once, and returns the loopback address, IPv4 or IPv6, at which it is
    /// ready.
    async fn probe(
        &self,
        program: &Program,
        spec: &ActorSpec,
        hosts: &[Arc<str>],
    ) -> Result<SocketAddr, ProbeFailure> {
        if let Some(how) = program.ending() {
            return Err(ProbeFailure::Fatal(how));
        }
        if spec.is_job() && !program.folder.join(DONE_FILE).exists() {
            return Err(ProbeFailure::NotYet("it is a job, and has not exited yet".into()));
        }
        let check = spec.ready().unwrap_or(&ReadyCheck::Tcp);
        let probe = |check, address| self.prober.probe(&program.actor, check, address, hosts);
        // Asking the kernel is cheaper than connecting, but misses a port that a firewall forwards.
        let is_open = async |address| match spec.listener() {
            Listener::Own => Socket::listening_at(address).is_some(),
            Listener::Any => probe(&ReadyCheck::Tcp, address).await.is_ok(),
        };
        let address = match program.port.addresses() {
            [first, _] if !must_listen(spec) || is_open(first).await => first,
            [_, other] if is_open(other).await => other,
            _ => return Err(ProbeFailure::NoListener),
        };
        let owner = check_listener(program, spec, address).await?;
        if let Some(ListenerOwner::Forwarder(process)) = owner.filter(|_| must_listen(spec)) {
            stays_open(address, process).await.map_err(ProbeFailure::NotYet)?;
        }
        if must_listen(spec) && *check != ReadyCheck::Tcp {
            probe(check, address).await.map_err(ProbeFailure::NotYet)?;
        }
        Ok(address)
    }

    /// Returns whether a running program still serves at its address. One that does not is given
    /// time to come back, and is then restarted.
    pub(super) async fn still_serves(&self, program: &Arc<Program>, address: SocketAddr) -> bool {
        if let Some(how) = program.ending() {
            self.give_up_on(program, how);
            return false;
        }
        let Some(spec) = self.spec(&program.actor) else { return true };
        let (now, known) = (Socket::listening_at(address), program.readiness.lock().listener);
        let has_closed = now.is_none() && known.is_some() && must_listen(&spec);
        if (now.is_some() && now == known)
            || (!has_closed && check_listener(program, &spec, address).await.is_ok())
        {
            return true;
        }
        if program.mark_unready() {
            self.watch_start(program, spec, None);
        }
        false
    }
}

/// Checks that whatever listens at `address` may get the program's requests, and remembers its
/// socket. The result is `None` if the owner was not asked for.
async fn check_listener(
    program: &Program,
    spec: &ActorSpec,
    address: SocketAddr,
) -> Result<Option<ListenerOwner>, ProbeFailure> {
    let is_asked = spec.listener() == Listener::Own && (must_listen(spec) || spec.takes_requests());
    let (socket, membership) = (Socket::listening_at(address), program.membership());
    let owner = match socket {
        None if is_asked && must_listen(spec) => return Err(ProbeFailure::NoListener),
        Some(socket) if is_asked => {
            let (own, account) =
                (geteuid().as_raw(), spec.account_of(&program.actor).ok().flatten());
            let users = [own, account.map_or(own, |account| account.uid)];
            let owner = spawn_blocking(move || owner_of(socket, address, membership, users)).await;
            let owner = owner.unwrap_or(Ok(None));
            // A keeper that has died meanwhile makes the program's own processes look like strangers.
            if owner.is_err()
                && !membership.is_taken_over
                && Process::read(membership.keeper).is_none()
            {
                return Err(ProbeFailure::NoListener);
            }
            Some(owner.map_err(ProbeFailure::Fatal)?.ok_or(ProbeFailure::NoListener)?)
        }
        _ => None,
    };
    program.readiness.lock().listener = socket;
    Ok(owner)
}

/// Returns what a starting program is waiting for, and which ports its processes do listen on.
pub async fn progress(program: Arc<Program>) -> StartProgress {
    let (readiness, membership) = (program.readiness.lock().clone(), program.membership());
    let waited_ms = millis(readiness.since.elapsed());
    if let Some(obstacle) = readiness.obstacle {
        let fix = format!(
            "if it is not just slow, see `rouse logs {}` and its `ready` key",
            program.actor
        );
        return StartProgress { waited_ms, obstacle, fix: Some(fix) };
    }
    let own = spawn_blocking(move || sockets::listening_addresses(&membership.processes())).await;
    let own: Vec<_> = own.unwrap_or_default().into_iter().take(8).collect();
    let list = own.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
    let (others, fix) = match own.first() {
        None => (
            "none of its processes listens on any port".into(),
            "if it is not just slow, pass it {port} or $PORT; a job needs `ready: exit`, and a worker `ready: none`".into(),
        ),
        Some(_) if own.iter().any(|address| address.port() == program.port.number) => {
            (format!("its processes listen at {list}"), "have it listen on 127.0.0.1".into())
        }
        Some(address) => (
            format!("its processes listen at {list}"),
            format!("pass it {{port}} or $PORT, or write `port: {}`", address.port()),
        ),
    };
    let obstacle = format!("nothing listens at {}, and {others}", program.port.address());
    StartProgress { waited_ms, obstacle, fix: Some(fix) }
}
