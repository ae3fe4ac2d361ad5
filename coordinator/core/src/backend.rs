//! The interface to the platform that runs the actors, such as Docker, Kubernetes or an HTTP API.
//!
//! The core calls [`Backend`] from the gate (lookups), from flights (resumes) and from `sleep`
//! (suspends and lists). The implementations are in the `rouse-backends` crate, whose registry
//! passes each call on to the backend that has the actor.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use futures_util::stream::{self, BoxStream};
use rouse_proto::{ActorId, Endpoint, PortName, Reason};
use tokio::time::Instant;

use crate::{config::Idle, ready::ReadyCheck, trace::Trace};

/// The cause of a failure is cut to this many characters, since it is logged, stored and shown.
pub(crate) const LONGEST_CAUSE: usize = 400;
/// A backend can put a retry off for no longer than this, so that a mistake in a backend cannot
/// shut an actor out for days.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(300);

/// A platform that runs actors.
///
/// A backend has to implement [`lookup`](Self::lookup), [`resume`](Self::resume),
/// [`suspend`](Self::suspend) and [`list`](Self::list). The other methods have defaults that suit a
/// remote platform. `actors_up`, `actors_paused` and `stop_paused` serve `max_awake` and
/// `max_paused`, and the needs of programs and containers. No other backend is asked for them.
///
/// # What the core does for a backend
///
/// - It limits how many calls are under way, retries failures with backoff, and runs the ready
///   check. A backend makes one try, and picks the [`Fault`] that describes what went wrong.
/// - It bounds the time of each of the four required methods. It cuts a call off by dropping the
///   future, so work that must not be left half done belongs in a task of its own.
/// - It calls `resume` and `suspend` under the actor's lease, so it makes no two such calls for one
///   actor at once. Lookups run beside those calls and beside each other.
///
/// # Fencing tokens
///
/// A call can still overlap the platform's work on an earlier one, if that call was cut off or its
/// replica lost the lease. For this case `resume` and `suspend` get a `token`, which grows with
/// each such call for an actor. A backend may ignore the token. To shut an older call out, it keeps
/// the highest token for each actor and refuses a lower one. It must not do so under
/// [`OnStoreLoss::Proceed`](crate::config::OnStoreLoss::Proceed), where a token may come from a
/// replica's own clock.
#[async_trait]
pub trait Backend: Send + Sync {
    /// Returns the actor's route if the actor is running, or `None` if it exists and is not
    /// running.
    ///
    /// A lookup takes no lock and wakes nothing. It should be quick, since every request that has
    /// no cached route waits for one. It must find an actor from the moment that `resume` returns,
    /// and should return `None` once a stop has begun.
    ///
    /// The name comes from a client and may be invented. For an actor that does not exist, fail
    /// with [`Fault::NotFound`] if the platform can tell. `Ok(None)` is safe too, but any `Ok`
    /// gives the actor's space its own share of every limit. `trace` describes a request that waits
    /// for the answer, if there is one.
    async fn lookup(&self, actor: &ActorId, trace: &Trace) -> Result<Option<Route>, Failure>;

    /// Starts or unpauses the actor, and returns its route once it runs.
    ///
    /// The actor need not be ready yet, since the core runs the ready check afterwards. The call
    /// must be idempotent: for an actor that already runs, it returns the route. If a stop is under
    /// way, the call must wait for the stop to end or fail with [`Fault::Locked`], because the core
    /// takes a resume that succeeds as proof that the actor is not half stopped.
    ///
    /// The core cuts the call off after the policy's `resume_timeout`, 2 s after it has seen the
    /// actor ready, or when it ends an abandoned start to make room. `trace` describes the request
    /// that caused the wake, if there is one.
    async fn resume(&self, actor: &ActorId, token: u64, trace: &Trace) -> Result<Route, Failure>;

    /// Stops or pauses the actor, and returns once it is asleep.
    ///
    /// The call must be idempotent: it succeeds for an actor that is already asleep, and finishes a
    /// stop that an earlier call began. The core has drained the actor, so no request that keeps it
    /// awake is open or on its way, except under `rouse sleep --force`. An error must say
    /// truthfully whether the actor was touched: see [`SuspendError`].
    ///
    /// The core cuts the call off after the policy's `suspend_timeout`, or after 5 s if a request
    /// waits for the actor, and then treats the outcome as unknown.
    async fn suspend(&self, actor: &ActorId, token: u64) -> Result<(), SuspendError>;

    /// Returns one page of the running actors, or `None` if this backend cannot list them.
    ///
    /// `cursor` is `None` for the first page, and after that it is the cursor of the page before.
    /// The core reads the list about every 10 s, to adopt actors that it did not wake and so put
    /// them to sleep too. Without a list, such an actor is adopted at its first request.
    async fn list(&self, cursor: Option<&str>) -> Result<Option<Page>, Failure>;

    /// Returns why the actor must stay awake although no request uses it, or `None` if it may
    /// sleep.
    ///
    /// The core asks just before it commits a suspend, except under `rouse sleep --force` and for
    /// an actor that may be half stopped. The core sets no timeout, so the method must end by
    /// itself.
    async fn busy(&self, _actor: &ActorId) -> Option<String> {
        None
    }

    /// Returns the actor's own address in every place where it runs, ready or not, if a lookup may
    /// leave some out. An HTTP `busy` check asks them all. The method must answer at once.
    fn all_instances(&self, _actor: &ActorId) -> Option<AddressPool> {
        None
    }

    /// Returns the header by which a request has to name the actor, if its address serves several.
    /// An HTTP `busy` check sends it.
    fn naming_header(&self, _actor: &ActorId) -> Option<(&'static str, String)> {
        None
    }

    /// Returns why the actor must not be put to sleep, even by force, or `None` if a stop is safe.
    ///
    /// A stop is unsafe if it would destroy data, or if the actor could not be started again. The
    /// method must answer at once, from what the backend already knows.
    fn stop_hazard(&self, _actor: &ActorId) -> Option<String> {
        None
    }

    /// Tells the platform's own users that `hazard`, which came from `stop_hazard`, has kept the
    /// actor awake. The core calls this for each sleep that the hazard prevents. It must not block.
    fn report_hazard(&self, _actor: &ActorId, _hazard: &str) {}

    /// Returns whether the actor's process, container or pods exist, ready or not. A paused actor
    /// is not up. The method must answer at once, from what the backend already knows.
    ///
    /// The core uses the answer to tell an actor that is starting from one that is asleep, and to
    /// find needs that are not running.
    fn is_up(&self, _actor: &ActorId) -> bool {
        false
    }

    /// Returns whether some of the actor still runs although it is not up, as a pod does that has
    /// been told to end. Its needs stay awake meanwhile. The method must answer at once.
    fn is_ending(&self, _actor: &ActorId) -> bool {
        false
    }

    /// Returns why the actors that need this one cannot reach it yet, although it has passed its
    /// ready check. The core asks again and again before it starts one of them, and sets no timeout.
    async fn unreachable_as_need(&self, _actor: &ActorId) -> Option<String> {
        None
    }

    /// Returns where a call is meant to go that a gateway has intercepted at `port`. It fails with
    /// [`Fault::Denied`] if `caller` may not make the call. The server asks this for the filter's
    /// `Resolve`, and the answer may take a few seconds for a port or a caller that is new.
    async fn intercepted(&self, _port: u16, _caller: IpAddr) -> Result<Endpoint, Failure> {
        Err(Failure::new(Fault::NotFound, "this backend intercepts no calls"))
    }

    /// Returns every actor that is up on this machine, in the sense of `is_up`. `needs` and
    /// `max_awake` go by this list. The core calls this and `is_up` with a lock held, so neither
    /// may block or call back into the core.
    fn actors_up(&self) -> Vec<ActorId> {
        Vec::new()
    }

    /// Returns the actors that are paused in memory, each with the time when it was paused. The
    /// registry uses this list to enforce `max_paused`.
    fn actors_paused(&self) -> Vec<(ActorId, Instant)> {
        Vec::new()
    }

    /// Stops a paused actor. The registry calls this for actors beyond `max_paused`, and for
    /// `rouse restart`. The method must do nothing if the actor is not paused any more, and must
    /// fail with the hazard if a stop would do harm.
    async fn stop_paused(&self, _actor: &ActorId) -> Result<(), String> {
        Ok(())
    }

    /// Returns a stream of the things that happen to actors without a call from the core. The core
    /// calls this once, as it starts, and only if it manages the sleep of any actor.
    fn events(&self) -> BoxStream<'static, BackendEvent> {
        Box::pin(stream::empty())
    }

    /// Returns why the actor cannot be woken as it is, if the backend knows. `rouse ls` shows the
    /// text.
    fn problem(&self, _actor: &ActorId) -> Option<String> {
        None
    }

    /// Returns the last lines that the actor has written, or `None` if the backend has no access to
    /// them. `rouse why` shows the lines.
    async fn output(&self, _actor: &ActorId) -> Option<Vec<String>> {
        None
    }

    /// Returns part of all that the actor has written, for `rouse logs`. Without a cursor, that is
    /// its last `lines` lines. With the cursor of an earlier part, it is what has come since.
    async fn logs(
        &self,
        _actor: &ActorId,
        _lines: usize,
        _cursor: Option<&str>,
    ) -> Result<LogPart, Failure> {
        Err(Failure::new(Fault::NotFound, "Rouse has the output only of programs and containers"))
    }

    /// Returns what the actor's start is waiting for, if one is under way and the backend knows.
    /// `rouse why` shows it.
    async fn start_progress(&self, _actor: &ActorId) -> Option<StartProgress> {
        None
    }

    /// Stops the actors that need others, while requests to those others are still served. `rouse
    /// run` has this done before it stops Envoy.
    async fn wind_down(&self) {}

    /// Stops whatever must not outlive the coordinator. The server calls this as soon as it begins
    /// to shut down, so other calls may still be under way.
    async fn shut_down(&self) {}
}

/// A part of an actor's output, as [`Backend::logs`] returns it.
pub struct LogPart {
    /// The output as the actor wrote it, with any control characters.
    pub bytes: Vec<u8>,
    /// The place at which this part ends. It has only letters, digits and `.:-`.
    pub cursor: String,
}

/// What a start that is under way is waiting for.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct StartProgress {
    /// How long the start has taken so far, in milliseconds.
    pub waited_ms: u64,
    /// What keeps the actor from being ready, in words for operators.
    pub obstacle: String,
    /// What is likely to help, if anything is known to.
    pub fix: Option<String>,
}

/// Something that has happened to an actor, and that the core did not ask for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BackendEvent {
    /// The actor is up and may not be ready yet. The core wakes any of its needs that are asleep.
    Started(ActorId),
    /// The actor has stopped by itself, in the way that the text describes.
    Exited(ActorId, String),
    /// The actor has become ready or been paused, or its settings have changed. The core forgets
    /// the actor's failed starts and looks it up again.
    Changed(ActorId),
    /// The actor may have been in use until now, unseen by any gateway. Its idle time starts again.
    Used(ActorId),
    /// The actor still runs, but has to go, for the reason in the text. It may have been removed
    /// from the configuration, for example. The core drains it and puts it to sleep.
    Gone(ActorId, &'static str),
}

/// One page of the running actors, as [`Backend::list`] returns it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Page {
    /// The running actors on this page, in any order.
    pub actors: Vec<ActorId>,
    /// The cursor that fetches the next page, or `None` on the last page. A cursor must not come up
    /// twice in one listing.
    pub cursor: Option<String>,
}

/// Why a suspend did not put its actor to sleep. Each variant holds a cause for operators.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SuspendError {
    /// The actor has work to do, and this call has left it as it was. The core tries again after
    /// half of the actor's idle time.
    #[error("{0}")]
    Busy(String),
    /// The platform turned the call down, and this call has left the actor as it was. The core
    /// tries again with backoff.
    #[error("{0}")]
    Refused(String),
    /// The call may have stopped the actor partly or wholly. Requests wait for a resume whatever a
    /// lookup says, and the core tries the suspend again with backoff.
    #[error("{0}")]
    Unknown(String),
}

/// Where a running actor takes requests, and for how long that address can be relied on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    /// The actor's own address, to which Envoy sends requests that name no port.
    pub address: SocketAddr,
    /// The route promise, which counts from when the core made the call. For this long, the address
    /// must serve this actor, refuse connections, or turn requests away unread with a stale header
    /// (see docs/reference/backend-api.md). Envoy caches the route for no longer. Zero promises nothing, so every
    /// request then needs a lookup.
    pub ttl: Duration,
    /// The actor's own idle time, which overrides the policy's. It is ignored for an actor whose
    /// sleep Rouse does not manage.
    pub idle: Option<Idle>,
    /// A name that the TLS certificate at the address must have, if the backend knows one.
    pub identity: Option<Arc<str>>,
    /// The actor's own ready check, which overrides the policy's.
    pub ready_check: Option<ReadyCheck>,
    /// The actor's further addresses, for requests that name a port.
    pub named_ports: Option<Arc<NamedPorts>>,
    /// The pools of an actor that runs in several places at once: one under `None` for its own
    /// address, and one for each named port. The route's promise covers them too.
    pub pools: BTreeMap<Option<PortName>, Arc<AddressPool>>,
}

/// All the addresses at which one port of an actor is served, such as those of a workload's pods.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AddressPool {
    /// The addresses that requests are spread over, including the route's own.
    pub addresses: Vec<SocketAddr>,
    /// Whether all of one client's requests have to go to the same address.
    pub is_sticky: bool,
    /// Whether the port is to be spoken to in HTTP/2, and not only for gRPC.
    pub speaks_http2: bool,
}

/// Further addresses of one actor, by port name. The route's promise covers them too. A port whose
/// entry is an error fails only the requests for that port.
pub type NamedPorts = BTreeMap<PortName, Result<SocketAddr, Failure>>;

impl Route {
    /// Returns a route with this address and promise, which leaves everything else to the policy.
    pub fn new(address: SocketAddr, ttl: Duration) -> Self {
        Self {
            address,
            ttl,
            idle: None,
            identity: None,
            ready_check: None,
            named_ports: None,
            pools: BTreeMap::new(),
        }
    }

    /// Returns the address of a named port. Fails with the port's own error, or with
    /// [`Fault::NotFound`] if the actor has no such port.
    pub fn address_of(&self, port: &PortName) -> Result<SocketAddr, Failure> {
        let listed = self.named_ports.as_ref().and_then(|ports| ports.get(port)).cloned();
        listed.unwrap_or_else(|| {
            Err(Failure::new(Fault::NotFound, format!("it has no port `{port}`")))
        })
    }

    /// Points the route at a named port, if that port has an address. The ready check becomes a TCP
    /// check unless it is `None`, because an HTTP check is meant for the actor's own address.
    pub(crate) fn select_port(&mut self, port: &PortName, usual_check: &ReadyCheck) {
        if let Ok(address) = self.address_of(port) {
            let is_checked = *self.ready_check.as_ref().unwrap_or(usual_check) != ReadyCheck::None;
            self.address = address;
            self.ready_check = Some(if is_checked { ReadyCheck::Tcp } else { ReadyCheck::None });
        }
    }
}

/// The kind of a failed lookup, resume or list. For a lookup or a resume, the kind decides whether
/// the core retries the call, and which reason a client is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// No actor of this backend could have such a name. The call is not retried.
    BadName,
    /// The actor does not exist. The call is not retried.
    NotFound,
    /// The platform does not allow the call for this actor. The call is not retried.
    Denied,
    /// The actor cannot start, or the platform's reply makes no sense. The call is not retried.
    Broken,
    /// The call returned before the actor ran. The call is retried.
    Starting,
    /// Another operation, such as a stop, has the actor locked. The call is retried.
    Locked,
    /// The platform has no capacity at present. The call is retried.
    Full,
    /// The platform cannot be reached, did not answer, or had an internal error. The call is
    /// retried.
    Unavailable,
}

/// Whether and when the core repeats a call that has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retry {
    /// A retry cannot help, so the requests that wait are refused at once.
    Never,
    /// The call is repeated with the core's own backoff.
    Soon,
    /// The call is repeated after the time that the backend asked for.
    After(Duration),
}

/// A failed lookup, resume or list. Clients see only its [`reason`](Self::reason).
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}: {cause}", self.reason())]
pub struct Failure {
    /// The kind of failure, which decides the reason and the retry.
    pub fault: Fault,
    /// What went wrong, in words for operators. The text is logged and stored, so it must hold no
    /// secret.
    pub cause: String,
    /// Whether the cause already says what to change, so that `rouse doctor` adds no advice.
    pub has_advice: bool,
    retry_after: Option<Duration>,
}

impl Failure {
    /// Returns a failure of this kind. The cause is cut to 400 characters.
    pub fn new(fault: Fault, cause: impl AsRef<str>) -> Self {
        let cause = cause.as_ref().chars().take(LONGEST_CAUSE).collect();
        Self { fault, cause, has_advice: false, retry_after: None }
    }

    /// Returns a failure of the kind [`Fault::Unavailable`], which the core retries.
    pub fn unavailable(cause: impl AsRef<str>) -> Self {
        Self::new(Fault::Unavailable, cause)
    }

    /// Returns the same failure, with more text at the end of its cause.
    pub fn followed_by(self, text: &str) -> Self {
        Self { cause: self.cause.chars().chain(text.chars()).take(LONGEST_CAUSE).collect(), ..self }
    }

    /// Returns the same failure, marked with whether its cause tells an operator what to change.
    pub fn with_advice(self, has_advice: bool) -> Self {
        Self { has_advice, ..self }
    }

    /// Returns the same failure, with the time for which the backend asked not to be called again
    /// for this actor. The time is capped at five minutes, and counts only for [`Fault::Locked`]
    /// and [`Fault::Full`].
    pub fn retry_after(self, time: Option<Duration>) -> Self {
        Self { retry_after: time.map(|time| time.min(LONGEST_RETRY_AFTER)), ..self }
    }

    /// Returns whether and when the call should be repeated.
    pub fn retry(&self) -> Retry {
        match self.fault {
            Fault::BadName | Fault::NotFound | Fault::Denied | Fault::Broken => Retry::Never,
            Fault::Locked | Fault::Full => self.retry_after.map_or(Retry::Soon, Retry::After),
            Fault::Starting | Fault::Unavailable => Retry::Soon,
        }
    }

    /// Returns the reason that a client is given for this failure.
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
