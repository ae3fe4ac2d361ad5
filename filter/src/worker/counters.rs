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

pub struct Counters {
    /// Each with what has yet to be handed over. The refusals come after the rest.
    all: Vec<(Option<MetricId>, i64)>,
    /// Which of them have any.
    unsent: Vec<usize>,
}

impl Counters {
    pub fn define(host: &impl Host) -> Self {
        let refusals = Reason::ALL.iter().map(|reason| format!("refusals.{reason}"));
        let names = NAMES.into_iter().map(String::from).chain(refusals);
        let define = |name| (host.define_counter(&format!("rouse.filter.{name}")), 0);
        Self { all: names.map(define).collect(), unsent: Vec::new() }
    }

    pub fn add(&mut self, count: Count) {
        self.add_at(count as usize);
    }

    pub fn add_refusal(&mut self, reason: Reason) {
        self.add_at(NAMES.len() + reason as usize);
    }

    fn add_at(&mut self, index: usize) {
        if let Some((_, amount)) = self.all.get_mut(index) {
            self.unsent.extend((*amount == 0).then_some(index));
            *amount += 1;
        }
    }

    /// Whether anything had been counted.
    pub fn flush(&mut self, host: &impl Host) -> bool {
        let has_any = !self.unsent.is_empty();
        while let Some((metric, amount)) = self.unsent.pop().and_then(|at| self.all.get_mut(at)) {
            let amount = std::mem::take(amount);
            metric.inspect(|metric| host.add_to_metric(*metric, amount));
        }
        has_any
    }
}
