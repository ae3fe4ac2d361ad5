//! This module keeps the filter's counters for Envoy's stats. The worker adds them up here and
//! hands them to Envoy on the tick, which saves a host call for each request.

use rouse_proto::Reason;

use crate::host::{Host, MetricId};

/// The events that the filter counts, apart from refusals.
#[derive(Clone, Copy)]
pub enum CounterKind {
    /// A request was sent on with a cached route.
    Cached,
    /// A request was sent on after a call that waited for no resume.
    LookedUp,
    /// A request was sent on after it had waited for a resume.
    Woken,
    /// A request was left to its Envoy route.
    Passed,
    /// A request for an actor was left to its Envoy route, with no word from a coordinator that the
    /// actor is awake.
    FailedOpen,
    /// A held request ended before the filter had sent it on or refused it.
    Abandoned,
    /// A replay arrived at the internal listener.
    Replay,
    /// A refresh of a cached route was queued.
    Refresh,
    /// A held request's call got no usable answer.
    LostCall,
    /// A probe was sent through a cluster.
    Probe,
}

/// The counters' names, in the order of `CounterKind`.
const NAMES: [&str; 10] = [
    "requests.cached",
    "requests.looked_up",
    "requests.woken",
    "requests.passed",
    "requests.failed_open",
    "requests.abandoned",
    "replays",
    "refreshes",
    "lost_calls",
    "probes",
];

/// One worker's counters, with the amounts that Envoy has not been given yet.
pub struct Counters {
    /// Each counter's id, with the amount that has yet to be handed over. The counters of refusals
    /// come after those in `NAMES`.
    all: Vec<(Option<MetricId>, i64)>,
    /// The indexes in `all` of the counters that have an amount to hand over.
    unsent: Vec<usize>,
}

impl Counters {
    /// Defines every counter in Envoy's stats, under `rouse.filter.`.
    pub fn define(host: &impl Host) -> Self {
        let refusals = Reason::ALL.iter().map(|reason| format!("refusals.{reason}"));
        let names = NAMES.into_iter().map(String::from).chain(refusals);
        let define = |name| (host.define_counter(&format!("rouse.filter.{name}")), 0);
        Self { all: names.map(define).collect(), unsent: Vec::new() }
    }

    /// Counts one event. Envoy sees it at the next flush.
    pub fn add(&mut self, count: CounterKind) {
        self.add_at(count as usize);
    }

    /// Counts one refusal under its reason. Envoy sees it at the next flush.
    pub fn add_refusal(&mut self, reason: Reason) {
        self.add_at(NAMES.len() + reason as usize);
    }

    fn add_at(&mut self, index: usize) {
        if let Some((_, amount)) = self.all.get_mut(index) {
            self.unsent.extend((*amount == 0).then_some(index));
            *amount += 1;
        }
    }

    /// Hands the counts to Envoy. Returns whether anything had been counted.
    pub fn flush(&mut self, host: &impl Host) -> bool {
        let has_any = !self.unsent.is_empty();
        while let Some((metric, amount)) = self.unsent.pop().and_then(|at| self.all.get_mut(at)) {
            let amount = std::mem::take(amount);
            metric.inspect(|metric| host.add_to_metric(*metric, amount));
        }
        has_any
    }
}
