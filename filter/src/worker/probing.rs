//! This module keeps requests held after a wake until their own cluster leads to the actor, under
//! `routing: existing`. A control plane learns of a new pod later than Rouse does, and until then
//! the cluster has no endpoint, or only a dead one.
//!
//! `holding` and `requests` ask here before they send a request on. The waiters for one actor and
//! cluster share one [`ProbeSeries`]. When that ends, each asks a coordinator for a fresh route, so
//! the time spent here never weakens the fence between routes and sleep.

use std::{borrow::Cow, collections::BTreeSet};

use rouse_proto::{
    ActorId,
    timing::{RECENT_WAKE, REPORT_PERIOD},
    v1::Mode,
};

use super::{
    counters::CounterKind,
    holding::HeldEvent,
    state::{CallPurpose, HeldRequest, Worker},
};
use crate::{
    Millis,
    cache::RouteTarget,
    headers::{self, RequestHead, ResponseHead},
    host::{CallId, Host, Pairs, ProbeCall, StreamId},
    probe_series::{ProbeSeries, ProbeStep},
    tables::{self, HashMap, LruCache},
};

const MOST_PROVEN_ACTORS: usize = 20_000;
/// Probes that have failed for this long are logged. It is the longest for which Istio's control plane
/// puts off an update.
const SUSPICIOUS_AFTER: Millis = 10_000;

/// An actor, and the name of an Envoy cluster that should lead to it.
pub(super) type ProbeKey = (ActorId, String);

/// The clusters that this worker is probing, and those that it has proven. Each of Envoy's threads
/// gets a cluster's endpoints by itself, so none of this is shared.
pub(super) struct Probes {
    under_way: HashMap<ProbeKey, ProbedCluster>,
    /// The clusters that are between probes, by the time of the next.
    due: BTreeSet<(Millis, ProbeKey)>,
    /// This table lists the probed clusters of each actor. An item has the cluster's name, what the
    /// probes have found, and the time of that finding.
    findings: LruCache<ActorId, Vec<(String, Finding, Millis)>>,
}

/// What the probes have shown of a cluster. A finding counts only for a wake that came before it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Finding {
    /// The probes began, and have yet to pass.
    Failing,
    /// The cluster led to the actor.
    Proven,
    /// The probes had failed for a whole hold, so under `fail_open` no request waits for more.
    GivenUp,
}

/// A cluster that requests are waiting for.
struct ProbedCluster {
    series: ProbeSeries,
    /// The time of the first probe since the wake, which may have been in an earlier series.
    failing_since: Millis,
    authority: String,
    path: String,
    /// The waiting requests, each with the time of the wake that a proof has to follow.
    waiters: HashMap<StreamId, Millis>,
    /// The time when the waiters next count as a use of the actor.
    next_use: Millis,
    /// The time of the next probe, or `None` while one is under way.
    due: Option<Millis>,
}

impl Default for Probes {
    fn default() -> Self {
        Self { under_way: HashMap::default(), due: BTreeSet::new(), findings: tables::unbounded() }
    }
}

impl Probes {
    /// Returns when the next probe is due, and the request that it is sent through.
    pub fn next_due(&self) -> Option<(Millis, StreamId)> {
        let (due, key) = self.due.first()?;
        Some((*due, *self.under_way.get(key)?.waiters.keys().next()?))
    }

    /// Removes a request from a cluster's waiters. The series ends with its last waiter, or with the
    /// probe that is then under way.
    pub fn leave(&mut self, key: &ProbeKey, stream: StreamId) {
        let Some(cluster) = self.under_way.get_mut(key) else { return };
        cluster.waiters.remove(&stream);
        if let Some(due) = cluster.due.filter(|_| cluster.waiters.is_empty()) {
            self.due.remove(&(due, key.clone()));
            self.under_way.remove(key);
        }
    }

    fn note(&mut self, (actor, cluster): &ProbeKey, finding: Finding, time: Millis) {
        let clusters = self.findings.get_or_insert_mut_ref(actor, Vec::new);
        clusters.retain(|(other, _, found)| other != cluster && time < found + RECENT_WAKE);
        clusters.push((cluster.clone(), finding, time));
        if self.findings.len() > MOST_PROVEN_ACTORS {
            self.findings.pop_lru();
        }
    }

    /// Returns what has been found of a cluster since a wake, and when.
    fn finding(&self, actor: &ActorId, cluster: &[u8], woke: Millis) -> Option<(Finding, Millis)> {
        let mut clusters = self.findings.peek(actor)?.iter();
        let (_, finding, time) = clusters.find(|(name, ..)| name.as_bytes() == cluster)?;
        (*time >= woke).then_some((*finding, *time))
    }

    /// Forgets that any cluster leads to the actor, because one has just failed to.
    pub fn forget_proofs(&mut self, actor: &ActorId) {
        if let Some(clusters) = self.findings.peek_mut(actor) {
            clusters.retain(|(_, finding, _)| *finding != Finding::Proven);
        }
    }
}

impl<H: Host> Worker<H> {
    /// Returns the current request's cluster, if it has to be probed before the request is sent to
    /// this target. A route that Envoy answers by itself has no cluster, and needs no probe.
    /// `known` is the cluster's name, if the caller has read it already.
    #[inline(never)]
    pub(super) fn unproven_cluster(
        &self,
        actor: &ActorId,
        known: Option<&[u8]>,
        target: &RouteTarget,
        now: Millis,
    ) -> Option<ProbeKey> {
        let woke = target.woke.filter(|woke| self.config.probe && now < woke + RECENT_WAKE)?;
        let cluster = known.map_or_else(|| Cow::Owned(self.host.cluster_name()), Cow::Borrowed);
        let finding = self.probes.finding(actor, &cluster, woke);
        if cluster.is_empty() || matches!(finding, Some((Finding::Proven | Finding::GivenUp, _))) {
            return None;
        }
        Some((actor.clone(), String::from_utf8(cluster.into_owned()).ok()?))
    }

    /// Makes the current request wait for its cluster, and begins a series if there is none. `path`
    /// is the actor's ready path, or empty.
    pub(super) fn await_proof(
        &mut self,
        stream: StreamId,
        held: &mut HeldRequest,
        key: ProbeKey,
        (woke, path): (Millis, String),
        now: Millis,
    ) {
        let earlier = self.probes.finding(&key.0, key.1.as_bytes(), woke);
        let failing_since = earlier.map_or(now, |(_, time)| time);
        self.probes.note(&key, Finding::Failing, failing_since);
        let Probes { under_way, due, .. } = &mut self.probes;
        let cluster = under_way.entry(key.clone()).or_insert_with(|| {
            // The first probe is left to the timers. In Wasm, the answer to a call that is made in
            // a request's own callback is lost if that request ends.
            due.insert((now, key.clone()));
            let headers = self.host.request_headers();
            let authority = RequestHead::read(headers.pairs(), None).authority;
            ProbedCluster {
                series: ProbeSeries::new(now),
                failing_since,
                authority: String::from_utf8_lossy(authority).into_owned(),
                path: if path.is_empty() { "/".into() } else { path },
                waiters: HashMap::default(),
                next_use: now + REPORT_PERIOD,
                due: Some(now),
            }
        });
        cluster.waiters.insert(stream, woke);
        (held.probed, held.wait.request.waited) = (Some(key), true);
        self.end_doubt(stream, held);
    }

    /// Sends the probes that are due.
    pub(super) fn send_probes(&mut self, now: Millis) {
        while self.probes.due.first().is_some_and(|(due, _)| *due <= now)
            && let Some((_, key)) = self.probes.due.pop_first()
        {
            self.count_waiters_as_use(&key, now);
            match self.send_probe(&key, now) {
                Some(call) => drop(self.calls.insert(call, CallPurpose::Probe(key))),
                None => self.end_probe(key, false, now),
            }
        }
    }

    fn send_probe(&mut self, key: &ProbeKey, now: Millis) -> Option<CallId> {
        self.counters.add(CounterKind::Probe);
        let ((actor, name), cluster) = (key, self.probes.under_way.get_mut(key)?);
        cluster.due = None;
        let hosts = self.config.actor_host_headers.iter();
        let hosts: Vec<_> =
            hosts.filter_map(|(header, pattern)| Some((header, pattern.host(actor)?))).collect();
        let mut headers = vec![
            (":method", "GET"),
            (":path", &cluster.path),
            (":authority", &cluster.authority),
            ("user-agent", headers::PROBE_AGENT),
        ];
        headers.extend(hosts.iter().map(|(header, host)| (header.as_str(), host.as_str())));
        headers
            .extend(self.config.actor_id_headers.iter().map(|header| (&**header, actor.as_str())));
        let (request, timeout) = (*cluster.waiters.keys().next()?, cluster.series.send(now));
        self.host.probe(&ProbeCall { cluster: name, request, headers: &headers, timeout })
    }

    /// Keeps the actor awake for the requests that wait for its cluster, since a control plane may
    /// take longer than the idle time. The probes themselves are no use, and nor are passive waiters.
    fn count_waiters_as_use(&mut self, key: &ProbeKey, now: Millis) {
        let cluster = self.probes.under_way.get_mut(key);
        let Some(cluster) = cluster.filter(|cluster| now >= cluster.next_use) else { return };
        cluster.next_use = now + REPORT_PERIOD;
        let waiters = cluster.waiters.keys().filter_map(|stream| self.held.get(stream));
        let mut requests = waiters.map(|held| &held.wait.request);
        let Some(request) = requests.find(|request| request.mode != Mode::NoWake) else { return };
        self.wake_in_background(request);
    }

    /// Returns whether a call is a probe, whose end the host passes to [`Self::on_probe_answer`].
    pub fn is_probe(&self, call: CallId) -> bool {
        matches!(self.calls.get(&call), Some(CallPurpose::Probe(_)))
    }

    /// Handles the end of a probe. `response` has the response's headers, and is empty if none came.
    /// A proxy on the way, such as the pod's own sidecar, answers with 502, 503 or 504 while it cannot
    /// reach the actor. Any other status is taken to be the actor's.
    pub fn on_probe_answer(&mut self, call: CallId, response: &impl Pairs) {
        let Some(CallPurpose::Probe(key)) = self.calls.remove(&call) else { return };
        let (head, now) = (ResponseHead::read(response.pairs()), self.host.now());
        let has_passed = !response.is_empty() && !head.is_from_a_proxy();
        self.end_probe(key, has_passed, now);
        self.send_probes(now);
    }

    /// Sets the time of the series' next probe, or lets its waiters go on.
    pub(super) fn end_probe(&mut self, key: ProbeKey, has_passed: bool, now: Millis) {
        let all_series = self.probes.under_way.len();
        let Some(mut cluster) = self.probes.under_way.remove(&key) else { return };
        let failed_for = now.saturating_sub(cluster.failing_since);
        if !has_passed && failed_for >= SUSPICIOUS_AFTER {
            let ((actor, name), path) = (&key, &cluster.path);
            self.warn(|_| format!("rouse has woken {actor}, but GET {path:?} through the cluster {name:?} gets no answer, or 502, 503 or 504; check the cluster's endpoints, or give the actor a ready path"));
        }
        // After a whole hold, the probes themselves are more likely at fault than the control plane.
        let gives_up =
            self.config.fail_open && failed_for >= self.config.hold().max(SUSPICIOUS_AFTER);
        let (due, found) = match cluster.series.on_end(has_passed, all_series, now) {
            ProbeStep::Proven(time) => (now, Some((Finding::Proven, time))),
            ProbeStep::Again(_) if gives_up => (now, Some((Finding::GivenUp, now))),
            ProbeStep::Again(due) => (due, None),
        };
        let mut proven = Vec::new();
        if let Some((finding, time)) = found {
            self.probes.note(&key, finding, time);
            proven.extend(cluster.waiters.extract_if(|_, woke| *woke <= time));
        }
        if !cluster.waiters.is_empty() {
            cluster.due = Some(due);
            self.probes.due.insert((due, key.clone()));
            self.probes.under_way.insert(key, cluster);
        }
        for (stream, _) in proven {
            self.on_held_event(stream, HeldEvent::ProbesHaveEnded);
        }
    }
}
