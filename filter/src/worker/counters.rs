//! The filter's counters in Envoy's stats. They are added up here and handed over on the tick,
//! which saves a host call for each request.

use rouse_proto::Reason;

use crate::host::{Host, MetricId};

#[derive(Clone, Copy)]
pub enum Count {
    Cached,
    LookedUp,
    Woken,
    Passed,
    Abandoned,
    Replay,
    Refresh,
    LostCall,
}

/// In the order of `Count`.
const NAMES: [&str; 8] = [
    "requests.cached",
    "requests.looked_up",
    "requests.woken",
    "requests.passed",
    "requests.abandoned",
    "replays",
    "refreshes",
    "lost_calls",
];

/// Each with what has yet to be handed over. The refusals come after the rest.
pub struct Counters(Vec<(Option<MetricId>, i64)>);

impl Counters {
    pub fn define(host: &impl Host) -> Self {
        let refusals = Reason::ALL.iter().map(|reason| format!("refusals.{reason}"));
        let names = NAMES.into_iter().map(String::from).chain(refusals);
        Self(names.map(|name| (host.define_counter(&format!("rouse.filter.{name}")), 0)).collect())
    }

    pub fn add(&mut self, count: Count) {
        self.add_at(count as usize);
    }

    pub fn add_refusal(&mut self, reason: Reason) {
        self.add_at(NAMES.len() + reason as usize);
    }

    fn add_at(&mut self, index: usize) {
        if let Some((_, unsent)) = self.0.get_mut(index) {
            *unsent += 1;
        }
    }

    /// Whether anything had been counted.
    pub fn flush(&mut self, host: &impl Host) -> bool {
        let mut has_sent = false;
        for (metric, unsent) in self.0.iter_mut().filter(|(_, unsent)| *unsent > 0) {
            metric.inspect(|metric| host.add_to_metric(*metric, *unsent));
            (*unsent, has_sent) = (0, true);
        }
        has_sent
    }
}
