//! This module sorts requests by their destination, under `name_by`. A request for an actor goes on
//! to its admission, and any other passes untouched. If [`crate::destination`] does not know which
//! a destination is, the request is paused while a coordinator is asked.
//!
//! A Service may be labelled while a stream to it is open. So the requests that have passed are kept
//! in view, and count as use from when their destination is an actor.

use std::ops::ControlFlow::{self, Break, Continue};

use prost::Message;
use rouse_proto::{
    ActorId,
    filter_config::NameBy,
    v1::{PeekRequest, PeekResponse, Presence},
};

use super::{
    counters::CounterKind,
    requests::{Flow, RequestStart},
    state::{CallPurpose, Worker},
};
use crate::{
    Millis,
    destination::{
        Destination, DestinationLookup, actor_of_cluster, actor_of_route, identifies_its_route,
    },
    host::{CallId, Host, StreamId},
    obstacles::PEEK_TIMEOUT,
    tables::HashMap,
};

/// A request waits this long to learn whether its destination is an actor.
const SORTING_TIMEOUT: Millis = 250;
/// A worker logs this many different bad annotations, which bounds what it has to remember.
const MOST_WARNINGS: usize = 1000;
/// The destinations of passed requests that stay open are looked at this often.
const REVIEW_INTERVAL: Millis = 500;

/// The actor that a request's route leads to.
pub(super) struct RouteActor {
    pub actor: ActorId,
    /// The name of the route's cluster, if that has been read to find the actor.
    pub cluster: Option<Vec<u8>>,
}

/// A request that is paused until a coordinator says whether its destination is an actor.
pub(super) struct UnsortedRequest {
    destination: ActorId,
    start: RequestStart,
    call: CallId,
}

/// The open requests that have passed because their destinations were no actors.
#[derive(Default)]
pub(super) struct PassedStreams {
    pub destinations: HashMap<StreamId, ActorId>,
    next_review: Millis,
}

impl PassedStreams {
    /// Returns when the next review is due, and one of the requests.
    pub fn next_review(&self) -> Option<(Millis, StreamId)> {
        self.destinations.keys().next().map(|stream| (self.next_review, *stream))
    }
}

impl<H: Host> Worker<H> {
    /// Continues with the actor that the current request's route leads to. Breaks if there is none,
    /// or if the request has to wait to learn that.
    #[inline(never)]
    pub(super) fn sort(
        &mut self,
        stream: StreamId,
        start: RequestStart,
        now: Millis,
    ) -> ControlFlow<Flow, RouteActor> {
        let is_by_cluster = self.config.name_by == NameBy::Cluster;
        let name = if is_by_cluster { self.host.cluster_name() } else { self.host.route_name() };
        let destination = match self.recent_routes.find(&name, now) {
            Some(destination) => destination.clone(),
            None => {
                let destination = self.sort_afresh(&name, stream, start, now)?;
                if is_by_cluster || identifies_its_route(&name) {
                    self.recent_routes.note(&name, destination.clone(), now);
                }
                destination
            }
        };
        match destination {
            Some(Destination { id, is_actor: true }) => {
                return Continue(RouteActor { actor: id, cluster: is_by_cluster.then_some(name) });
            }
            Some(Destination { id, is_actor: false }) => self.note_passed(stream, id, now),
            None => self.count(CounterKind::Passed),
        }
        Break(Flow::Continue)
    }

    fn note_passed(&mut self, stream: StreamId, destination: ActorId, now: Millis) {
        if self.passed.destinations.is_empty() {
            self.passed.next_review = now + REVIEW_INTERVAL;
        }
        self.passed.destinations.insert(stream, destination);
        self.count(CounterKind::Passed);
    }

    /// Counts the open requests as use whose destinations have become actors, and has the other
    /// destinations checked. It does nothing until the next review is due.
    pub(super) fn review_passed_streams(&mut self, now: Millis) {
        if self.passed.next_review().is_none_or(|(due, _)| now < due) {
            return;
        }
        self.passed.next_review = now + REVIEW_INTERVAL;
        let (shared, mut lookups) = (&mut *self.shared.lock(), HashMap::default());
        self.passed.destinations.retain(|stream, destination| {
            let is_actor = *lookups.entry(destination.clone()).or_insert_with(|| {
                let lookup = shared.destinations.find(destination, now);
                if !matches!(
                    lookup,
                    DestinationLookup::Actor | DestinationLookup::NoActor { wants_check: false }
                ) {
                    shared.presence_checks.push(destination.clone());
                }
                lookup == DestinationLookup::Actor
            });
            if is_actor {
                self.open_streams.insert(*stream, shared.activity.send_unrouted(destination, now));
            }
            !is_actor
        });
    }

    /// Continues with the current request's destination, if it names one, or breaks to ask a coordinator.
    /// `name` is that of the request's cluster or route, as `name_by` says.
    #[cold]
    fn sort_afresh(
        &mut self,
        name: &[u8],
        stream: StreamId,
        start: RequestStart,
        now: Millis,
    ) -> ControlFlow<Flow, Option<Destination>> {
        let Some(destination) = self.destination_of(name) else { return Continue(None) };
        let lookup = self.shared.lock().destinations.find(&destination, now);
        let is_actor = match lookup {
            DestinationLookup::Actor => true,
            DestinationLookup::NoActor { wants_check } => {
                self.shared.lock().presence_checks.extend(wants_check.then(|| destination.clone()));
                false
            }
            DestinationLookup::Miss | DestinationLookup::Stale => {
                let purpose = CallPurpose::Sort { stream, called: now };
                if let Some(call) = self.ask_presence(&destination, SORTING_TIMEOUT, purpose) {
                    self.unsorted.insert(stream, UnsortedRequest { destination, start, call });
                    return Break(Flow::Pause);
                }
                self.learn_presence(&destination, &[], now)
            }
        };
        Continue(Some(Destination { id: destination, is_actor }))
    }

    fn destination_of(&mut self, name: &[u8]) -> Option<ActorId> {
        if self.config.name_by == NameBy::Cluster {
            return actor_of_cluster(name);
        }
        actor_of_route(&self.host.route_resource()).unwrap_or_else(|warning| {
            if self.warned.len() < MOST_WARNINGS && !self.warned.contains(&warning) {
                self.host.warn_once(&warning);
                self.warned.push(warning);
            }
            None
        })
    }

    /// Admits or passes a request whose call has ended. `body` is empty if the call failed.
    pub(super) fn on_sorted(&mut self, stream: StreamId, body: &[u8], called: Millis) {
        let Some(UnsortedRequest { destination, start, .. }) = self.unsorted.remove(&stream) else {
            return;
        };
        let is_actor = self.learn_presence(&destination, body, called);
        if !self.host.enter(stream) {
            return;
        }
        let now = self.host.now();
        if !is_actor {
            // If the backend was too slow for this call, one with more time has to find out.
            let lookup = self.shared.lock().destinations.find(&destination, now);
            if let DestinationLookup::NoActor { wants_check: true } = lookup {
                self.shared.lock().presence_checks.push(destination.clone());
            }
            self.note_passed(stream, destination, now);
        }
        if !is_actor || self.begin(stream, start, None, now) == Flow::Continue {
            self.host.resume();
        }
    }

    /// Cancels the call of a request that has ended while it was unsorted, if it was.
    pub(super) fn abandon_unsorted(&mut self, stream: StreamId) {
        if let Some(UnsortedRequest { call, .. }) = self.unsorted.remove(&stream) {
            self.calls.remove(&call);
            self.host.cancel_call(call);
            self.count(CounterKind::Abandoned);
        }
    }

    /// Sends the queued questions about destinations, which belong to no one request.
    pub(super) fn send_presence_checks(&mut self, now: Millis) {
        let checks = std::mem::take(&mut self.shared.lock().presence_checks);
        for actor in checks {
            let purpose = CallPurpose::PresenceCheck { actor: actor.clone(), called: now };
            if self.ask_presence(&actor, PEEK_TIMEOUT, purpose).is_none() {
                self.learn_presence(&actor, &[], now);
            }
        }
    }

    /// Asks a coordinator whether the actor exists and runs.
    pub(super) fn ask_presence(
        &mut self,
        actor: &ActorId,
        timeout: Millis,
        purpose: CallPurpose,
    ) -> Option<CallId> {
        let message = PeekRequest { actor: actor.to_string(), looks_up: true }.encode_to_vec();
        self.call("Peek", &message, &[], timeout, purpose)
    }

    /// Notes the reply to [`Self::ask_presence`], and returns whether the destination counts as an
    /// actor. `body` is empty if the call failed.
    pub(super) fn learn_presence(&mut self, actor: &ActorId, body: &[u8], called: Millis) -> bool {
        let (presence, now) = (presence_in(body), self.host.now());
        let shared = &mut *self.shared.lock();
        shared.doubted.learn(actor, presence, now);
        shared.destinations.learn(actor, presence, called, now)
    }
}

/// Returns the presence that a reply to `Peek` gives, which is unknown if the reply is empty.
pub(super) fn presence_in(body: &[u8]) -> Presence {
    PeekResponse::decode(body).unwrap_or_default().presence()
}
