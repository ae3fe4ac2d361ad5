//! The filter's counters in Envoy's stats. They are added up here and handed over on the tick,
//! which saves a host call for each request.

use std::cell::Cell;

use proxy_wasm::{hostcalls, types::MetricType};
use rouse_proto::Reason;

pub struct Counter {
    id: Option<u32>,
    unsent: Cell<i64>,
}

impl Counter {
    fn new(name: &str) -> Self {
        let id = hostcalls::define_metric(MetricType::Counter, name).ok();
        Self { id, unsent: Cell::new(0) }
    }

    pub fn add_one(&self) {
        self.unsent.set(self.unsent.get() + 1);
    }

    fn flush(&self) -> bool {
        // Envoy refuses an increment of 0.
        let (Some(id), count @ 1..) = (self.id, self.unsent.take()) else { return false };
        hostcalls::increment_metric(id, count).is_ok()
    }
}

pub struct Counters {
    pub cached: Counter,
    pub looked_up: Counter,
    pub woken: Counter,
    pub passed: Counter,
    pub abandoned: Counter,
    pub replays: Counter,
    pub refreshes: Counter,
    pub lost_calls: Counter,
    refused: Vec<(Reason, Counter)>,
}

impl Counters {
    pub fn define() -> Self {
        let outcome = |name| Counter::new(&format!("rouse.filter.requests.{name}"));
        let refused = |&reason| (reason, Counter::new(&format!("rouse.filter.refusals.{reason}")));
        Self {
            cached: outcome("cached"),
            looked_up: outcome("looked_up"),
            woken: outcome("woken"),
            passed: outcome("passed"),
            abandoned: outcome("abandoned"),
            replays: Counter::new("rouse.filter.replays"),
            refreshes: Counter::new("rouse.filter.refreshes"),
            lost_calls: Counter::new("rouse.filter.lost_calls"),
            refused: Reason::ALL.iter().map(refused).collect(),
        }
    }

    pub fn refused(&self, reason: Reason) -> Option<&Counter> {
        self.refused.iter().find(|(counted, _)| *counted == reason).map(|(_, counter)| counter)
    }

    /// Whether anything had been counted.
    pub fn flush(&self) -> bool {
        let outcomes = [&self.cached, &self.looked_up, &self.woken, &self.passed, &self.abandoned];
        let events = [&self.replays, &self.refreshes, &self.lost_calls];
        let refused = self.refused.iter().map(|(_, counter)| counter);
        outcomes.into_iter().chain(events).chain(refused).fold(false, |any, c| any | c.flush())
    }
}
