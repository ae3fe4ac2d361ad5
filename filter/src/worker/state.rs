//! What a worker keeps, and the small acts that all of its jobs need.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    sync::Arc,
};

use foldhash::HashMap;
use rouse_proto::{ActorId, Endpoint};

use super::{
    asking::Inquiry,
    counters::{Count, Counters},
    lingering::Uploads,
    passive_streams::PassiveStreams,
    shared::{Lock, Shared},
};
use crate::{
    Millis,
    activity::{Batch, Presence},
    config::Config,
    directory::Question,
    host::{Call, CallId, Cluster, Host, MetricId, StreamId},
    obstacles::Obstacles,
    precedent::Precedents,
    refusal::Form,
    wait::Wait,
};

const WARNING_INTERVAL: Millis = 10_000;

pub struct Worker<H> {
    pub(super) host: H,
    pub(super) config: Rc<Config>,
    pub(super) shared: Arc<Lock<Shared>>,
    pub(super) rng: fastrand::Rng,
    /// Most cached requests are in neither of these two.
    pub(super) held: BTreeMap<StreamId, Box<Held>>,
    pub(super) sent: BTreeMap<StreamId, Sent>,
    pub(super) present: HashMap<StreamId, Presence>,
    pub(super) calls: BTreeMap<CallId, Caller>,
    /// Held requests, by the time when each next calls again, asks for its obstacle, or is weighed.
    pub(super) retries: Timers,
    pub(super) peeks: Timers,
    pub(super) weighings: Timers,
    pub(super) uploads: Uploads,
    pub(super) passive: PassiveStreams,
    pub(super) precedents: Precedents,
    pub(super) obstacles: Obstacles,
    pub(super) counters: Counters,
    pub(super) held_bytes: Option<MetricId>,
    pub(super) is_ticking: bool,
    next_warning: Millis,
}

pub(super) type Timers = BTreeSet<(Millis, StreamId)>;

/// A paused request.
pub(super) struct Held {
    pub wait: Wait,
    /// Set if it waits for the directory, and not yet for its actor.
    pub inquiry: Option<Inquiry>,
    pub trace: Vec<(&'static str, Vec<u8>)>,
    pub call: Option<CallId>,
    /// Its time in `peeks` while it has a call, and otherwise in `retries`.
    pub due: Millis,
    pub weigh_at: Option<Millis>,
    /// Its part of the budget for bodies.
    pub cost: u64,
}

/// A request that has gone on, and whose response the filter has to see.
pub(super) struct Sent {
    pub endpoint: Endpoint,
    pub form: Form,
    /// Set if it waited for a resume.
    pub time_held: Option<Millis>,
    pub cost: u64,
}

pub(super) enum Caller {
    Request(StreamId),
    Refresh { endpoint: Endpoint, called: Millis },
    Check { question: Question, called: Millis },
    Peek(StreamId, ActorId),
    Report(Batch),
    Review { stream: StreamId, called: Millis },
}

impl<H: Host> Worker<H> {
    pub fn new(host: H, config: Config, shared: Arc<Lock<Shared>>) -> Self {
        Self {
            shared,
            rng: fastrand::Rng::with_seed(host.random_seed()),
            held: BTreeMap::new(),
            sent: BTreeMap::new(),
            present: HashMap::default(),
            calls: BTreeMap::new(),
            retries: Timers::new(),
            peeks: Timers::new(),
            weighings: Timers::new(),
            uploads: Uploads::default(),
            passive: PassiveStreams::default(),
            precedents: Precedents::default(),
            obstacles: Obstacles::default(),
            counters: Counters::define(&host),
            held_bytes: host.define_gauge("rouse.filter.held_body_bytes"),
            is_ticking: false,
            next_warning: 0,
            host,
            config: Rc::new(config),
        }
    }

    pub(super) fn count(&mut self, count: Count) {
        self.counters.add(count);
        self.keep_ticking();
    }

    /// The tick runs only while there is work, so an idle worker stays asleep.
    pub(super) fn keep_ticking(&mut self) {
        if !std::mem::replace(&mut self.is_ticking, true) {
            self.host.set_ticking(true);
        }
    }

    #[cold]
    pub(super) fn warn(&mut self, message: impl FnOnce(&Config) -> String) {
        let now = self.host.now();
        if now >= self.next_warning {
            self.next_warning = now + WARNING_INTERVAL;
            self.host.warn(&message(&self.config));
        }
    }

    /// `None` if no coordinator can be called.
    pub(super) fn call(
        &mut self,
        method: &'static str,
        message: &[u8],
        metadata: &[(&'static str, Vec<u8>)],
        timeout: Millis,
        caller: Caller,
    ) -> Option<CallId> {
        let request = match caller {
            Caller::Request(stream) | Caller::Peek(stream, _) | Caller::Review { stream, .. } => {
                Some(stream)
            }
            Caller::Refresh { .. } | Caller::Check { .. } | Caller::Report(_) => None,
        };
        let call = Call { cluster: Cluster::Usual, request, method, message, metadata, timeout };
        let id = self.host.call(&call).or_else(|| {
            self.warn(|Config { coordinator, .. }| {
                format!("rouse has no coordinator in cluster `{}`: it is unknown, full or has no healthy host", coordinator.cluster)
            });
            // Every replica may have failed its health check only by being slow.
            self.host.call(&Call { cluster: Cluster::Fallback, ..call })
        })?;
        self.calls.insert(id, caller);
        Some(id)
    }
}

pub(super) fn pop_due(timers: &mut Timers, now: Millis) -> Option<StreamId> {
    timers.first().filter(|(due, _)| *due <= now)?;
    timers.pop_first().map(|(_, stream)| stream)
}
