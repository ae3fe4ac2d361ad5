//! This module defines [`Worker`] and the records that it keeps of requests and calls. It also has
//! the helpers that all of the worker's jobs need, to count, warn and call a coordinator.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    sync::Arc,
};

use foldhash::HashMap;
use rouse_proto::{ActorId, Endpoint, filter_config::FilterConfig};

use super::{
    counters::{CounterKind, Counters},
    failing_open::Doubt,
    lingering_close::LingeringUploads,
    passive_streams::PassiveStreams,
    probing::{ProbeKey, Probes},
    requests::RequestStart,
    resolving::PendingResolve,
    shared::{Lock, SharedState},
    shared_calls::{SharedCalls, Ticket},
    sorting::{PassedStreams, UnsortedRequest},
    tunnelling::TunnelStreams,
};
use crate::{
    Millis,
    activity::{Batch, OpenStream},
    admission_cache::AdmissionCache,
    destination::RecentRoutes,
    directory::{DirectoryStamp, ResolveQuery},
    host::{CallId, CoordinatorCluster, GrpcCall, Host, MetricId, StreamId},
    local_reply::ReplyForm,
    obstacles::Obstacles,
    sample::ResponseSample,
    shortcuts::Shortcuts,
    tunnels::TunnelWake,
    wait::WakeWait,
};

/// A worker logs at most one warning in this time, whatever the warnings are about.
const WARNING_INTERVAL: Millis = 10_000;
const CANNOT_WATCH: &str = "rouse cannot watch tunnels with this module, so every open connection counts as use; load rouse_filter_tunnels.wasm";

/// The filter for one configuration on one of Envoy's threads. A host calls its `on_` methods, and
/// it reaches Envoy only through `H`.
pub struct Worker<H> {
    /// The number by which coordinators know this worker. All workers with the same `shared` have
    /// the same number.
    pub(super) id: u64,
    pub(super) host: H,
    pub(super) config: Rc<FilterConfig>,
    pub(super) shared: Arc<Lock<SharedState>>,
    pub(super) rng: fastrand::Rng,
    /// The requests that are paused.
    pub(super) held: BTreeMap<StreamId, Box<HeldRequest>>,
    /// The requests that are paused until it is known whether their destinations are actors.
    pub(super) unsorted: HashMap<StreamId, UnsortedRequest>,
    /// The requests that have gone on, and whose responses the worker has to see. Most requests
    /// with a cached route are neither here nor in `held`.
    pub(super) sent: BTreeMap<StreamId, SentRequest>,
    /// The open requests that are noted in the shared table of activity.
    pub(super) open_streams: HashMap<StreamId, OpenStream>,
    /// The calls that are under way, each with its purpose.
    pub(super) calls: BTreeMap<CallId, CallPurpose>,
    /// The held requests that are between calls, by the time of the next call.
    pub(super) retries: Timers,
    /// The held requests that have a call under way, by the time when each asks for its obstacle.
    pub(super) peeks: Timers,
    /// The held requests whose bodies have no stated length, by the time of the next size check.
    pub(super) size_checks: Timers,
    /// The held requests under `fail_open`, by the time when each next checks whether it has to pass.
    pub(super) doubt_checks: Timers,
    pub(super) passed: PassedStreams,
    pub(super) probes: Probes,
    pub(super) sample: ResponseSample,
    pub(super) recent_routes: RecentRoutes,
    pub(super) uploads: LingeringUploads,
    pub(super) passive: PassiveStreams,
    pub(super) tunnels: TunnelStreams,
    /// Whether the config asks for tunnels to be watched, and this build can do that.
    pub(super) watches_tunnels: bool,
    pub(super) admissions: AdmissionCache,
    pub(super) shortcuts: Shortcuts,
    /// The stamp of the directory's cache in `shared`, which is read with no lock.
    pub(super) directory_stamp: Arc<DirectoryStamp>,
    pub(super) shared_calls: SharedCalls,
    pub(super) obstacles: Obstacles,
    pub(super) counters: Counters,
    /// The gauge of the bytes that bodies have taken of their budget in the whole Envoy.
    pub(super) held_bytes: Option<MetricId>,
    pub(super) is_ticking: bool,
    /// The warnings that are logged only once, and that this worker has had.
    pub(super) warned: Vec<String>,
    next_warning: Millis,
}

/// A queue of requests, in the order of the times at which they are due.
pub(super) type Timers = BTreeSet<(Millis, StreamId)>;

/// A paused request, with the call and the timers that the worker has for it.
pub(super) struct HeldRequest {
    pub wait: WakeWait,
    /// The query that the request is waiting on, if it waits for the directory and not yet for its
    /// actor.
    pub pending_resolve: Option<PendingResolve>,
    /// The request's arrival, if it may be admitted again should its host come to name another actor.
    pub second_chance: Option<RequestStart>,
    /// The trace headers to send with each of the request's calls.
    pub trace: Vec<(&'static str, Vec<u8>)>,
    /// The call that is under way for the request, if there is one.
    pub call: Option<CallId>,
    /// The request's ticket, while it waits to be served by another request's call.
    pub ticket: Option<Ticket>,
    /// The request's time in `peeks` while it has a call, and otherwise in `retries`.
    pub due: Millis,
    /// The request's time in `size_checks`, if it is in that queue.
    pub size_check_at: Option<Millis>,
    /// The bytes that the request has taken of the budget for bodies.
    pub cost: u64,
    /// How long the request has waited with no word that its actor is down, under `fail_open`.
    pub doubt: Option<Doubt>,
    /// The cluster that the request is waiting for, once its actor is ready.
    pub probed: Option<ProbeKey>,
    /// Whether the request has waited for its cluster, so that only a new wake makes it wait again.
    pub has_proof: bool,
    /// Whether the request goes on with no route when its pause ends.
    pub is_passing: bool,
}

/// A request that has gone on, and whose response the filter has to see.
pub(super) struct SentRequest {
    /// The endpoint whose cached route is dropped if the response shows it to be stale.
    pub endpoint: Endpoint,
    pub form: ReplyForm,
    /// How long the request was held, if it waited for a resume.
    pub time_held: Option<Millis>,
    /// The bytes of the budget for bodies that are refunded at the response. Only a replay has any.
    pub cost: u64,
}

/// What a call was made for, which decides how its answer is handled. `called` is
/// the time when the call was sent.
pub(super) enum CallPurpose {
    /// A held request's own `Wake` or `Resolve`.
    Request(StreamId),
    /// A `Wake` that extends a cached route.
    Refresh { endpoint: Endpoint, called: Millis },
    /// A `Resolve` that checks the directory's version.
    DirectoryCheck { query: ResolveQuery, called: Millis },
    /// A `Peek` for an actor's obstacle, made through one of its held requests.
    Peek(StreamId, ActorId),
    /// A `Report` of this batch.
    Report(Batch),
    /// An `AwaitRecall`, which a coordinator keeps open until it wants a route back.
    AwaitRecall { called: Millis },
    /// A `ListAsleep` for the passive streams, made through the oldest of them.
    ListAsleep { stream: StreamId, called: Millis },
    /// A `Wake` for a client's bytes in a tunnel, made through that tunnel unless it is a repeat.
    TunnelWake(Option<StreamId>, TunnelWake),
    /// A `ReviewTunnels` for some of the actors that have tunnels open.
    ReviewTunnels { called: Millis },
    /// A `Peek` for whether an unsorted request's destination is an actor.
    Sort { stream: StreamId, called: Millis },
    /// A `Peek` for whether a destination has become an actor, or an actor is still in doubt.
    PresenceCheck { actor: ActorId, called: Millis },
    /// A `Peek` for whether an actor is still down, made through one of its held requests.
    Confirm(StreamId, ActorId),
    /// A probe of a cluster, which is the one kind of call that goes to no coordinator.
    Probe(ProbeKey),
}

impl<H: Host> Worker<H> {
    /// Makes a worker, and defines its metrics in Envoy. `shared` comes from [`SharedState::find`].
    pub fn new(host: H, config: FilterConfig, shared: Arc<Lock<SharedState>>) -> Self {
        let id = *shared.lock().worker_id.get_or_insert_with(|| host.random_seed());
        if config.watch_tunnels && !host.sees_bodies() {
            host.warn_once(CANNOT_WATCH);
        }
        let directory_stamp = shared.lock().directory.stamp.clone();
        Self {
            id,
            shared,
            rng: fastrand::Rng::with_seed(host.random_seed()),
            held: BTreeMap::new(),
            unsorted: HashMap::default(),
            sent: BTreeMap::new(),
            open_streams: HashMap::default(),
            calls: BTreeMap::new(),
            retries: Timers::new(),
            peeks: Timers::new(),
            size_checks: Timers::new(),
            doubt_checks: Timers::new(),
            passed: PassedStreams::default(),
            probes: Probes::default(),
            sample: ResponseSample::default(),
            recent_routes: RecentRoutes::default(),
            uploads: LingeringUploads::default(),
            passive: PassiveStreams::default(),
            tunnels: TunnelStreams::default(),
            watches_tunnels: config.watch_tunnels && host.sees_bodies(),
            admissions: AdmissionCache::default(),
            shortcuts: Shortcuts::default(),
            directory_stamp,
            shared_calls: SharedCalls::default(),
            obstacles: Obstacles::default(),
            counters: Counters::define(&host),
            held_bytes: host.define_gauge("rouse.filter.held_body_bytes"),
            is_ticking: false,
            warned: Vec::new(),
            next_warning: 0,
            host,
            config: Rc::new(config),
        }
    }

    /// Counts an event, and makes sure that a tick will hand the count to Envoy.
    pub(super) fn count(&mut self, count: CounterKind) {
        self.counters.add(count);
        self.keep_ticking();
    }

    /// Turns the tick on if it is off. The tick runs only while there is work, so an idle worker
    /// uses no processor time.
    pub(super) fn keep_ticking(&mut self) {
        if !std::mem::replace(&mut self.is_ticking, true) {
            self.host.set_ticking(true);
        }
    }

    /// Logs a warning, unless one was logged within `WARNING_INTERVAL`. The message is built only
    /// if it is logged.
    #[cold]
    pub(super) fn warn(&mut self, message: impl FnOnce(&FilterConfig) -> String) {
        let now = self.host.now();
        if now >= self.next_warning {
            self.next_warning = now + WARNING_INTERVAL;
            self.host.warn(&message(&self.config));
        }
    }

    /// Starts a call to a coordinator, through the fallback cluster if the usual one turns it down.
    /// Returns `None` if no coordinator can be called, and then no answer follows.
    pub(super) fn call(
        &mut self,
        method: &'static str,
        message: &[u8],
        metadata: &[(&'static str, Vec<u8>)],
        timeout: Millis,
        purpose: CallPurpose,
    ) -> Option<CallId> {
        let request = match purpose {
            CallPurpose::Request(stream)
            | CallPurpose::Peek(stream, _)
            | CallPurpose::Sort { stream, .. }
            | CallPurpose::Confirm(stream, _)
            | CallPurpose::ListAsleep { stream, .. } => Some(stream),
            CallPurpose::TunnelWake(stream, _) => stream,
            CallPurpose::Refresh { .. }
            | CallPurpose::ReviewTunnels { .. }
            | CallPurpose::DirectoryCheck { .. }
            | CallPurpose::PresenceCheck { .. }
            | CallPurpose::Probe(_)
            | CallPurpose::AwaitRecall { .. }
            | CallPurpose::Report(_) => None,
        };
        let cluster = CoordinatorCluster::Usual;
        let call = GrpcCall { cluster, request, method, message, metadata, timeout };
        let id = self.host.call(&call).or_else(|| {
            self.warn(|FilterConfig { coordinator, .. }| {
                format!("rouse has no coordinator in cluster `{}`: it is unknown, full or has no healthy host", coordinator.cluster)
            });
            // Every replica may have failed its health check only by being slow.
            self.host.call(&GrpcCall { cluster: CoordinatorCluster::Fallback, ..call })
        })?;
        self.calls.insert(id, purpose);
        Some(id)
    }
}

/// Removes and returns the earliest request in the queue, if its time has come.
pub(super) fn pop_due(timers: &mut Timers, now: Millis) -> Option<StreamId> {
    timers.first().filter(|(due, _)| *due <= now)?;
    timers.pop_first().map(|(_, stream)| stream)
}
