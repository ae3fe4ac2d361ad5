//! The coordinator's Prometheus metrics. The core reports events to [`Metrics`] as its `Observer`,
//! and the admin port renders them at `/metrics`.
//!
//! Every label comes from a fixed set, so no traffic can add a series.

use std::sync::atomic::AtomicU64;

use prometheus_client::{
    encoding::text::encode,
    metrics::{counter::Counter, family::Family, gauge::Gauge, histogram::Histogram, info::Info},
    registry::Registry,
};
use rouse_core::{
    Coordinator, Load, Outcome, Role, Trace,
    gate::PoolUsage,
    observer::{Event, Observer, SuspendOutcome, Takeover},
};
use rouse_proto::Reason;
use tracing::Span;

use super::trace;

/// The upper bounds of every histogram's buckets, in seconds.
const SECONDS: [f64; 14] =
    [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 20.0, 60.0, 300.0];
/// The value of the `reason` label when nothing was refused or failed.
const NO_REASON: &str = "none";

type Labels<const N: usize> = [(&'static str, &'static str); N];

/// The metrics that accumulate from the core's events. Gauges of the present state are read from
/// the coordinator at each scrape instead.
pub struct Metrics {
    wakes: Family<Labels<2>, Counter>,
    hold_seconds: Histogram,
    lookups: Counter,
    resumes: Family<Labels<1>, Counter>,
    resume_seconds: Histogram,
    ready_seconds: Histogram,
    takeovers: Family<Labels<1>, Counter>,
    suspends: Family<Labels<1>, Counter>,
    sweep_seconds: Gauge<f64, AtomicU64>,
}

impl Default for Metrics {
    fn default() -> Self {
        Self {
            wakes: Family::default(),
            hold_seconds: Histogram::new(SECONDS),
            lookups: Counter::default(),
            resumes: Family::default(),
            resume_seconds: Histogram::new(SECONDS),
            ready_seconds: Histogram::new(SECONDS),
            takeovers: Family::default(),
            suspends: Family::default(),
            sweep_seconds: Gauge::default(),
        }
    }
}

impl Observer for Metrics {
    fn record(&self, event: Event) {
        match event {
            Event::RequestEnded { outcome, held } => {
                self.wakes.get_or_create(&wake_labels(outcome)).inc();
                if let Some(held) = held {
                    self.hold_seconds.observe(held.as_secs_f64());
                }
            }
            Event::LookupSent => _ = self.lookups.inc(),
            Event::ResumeEnded { took, failure } => {
                let reason = failure.map_or(NO_REASON, Reason::name);
                self.resumes.get_or_create(&[("reason", reason)]).inc();
                if failure.is_none() {
                    self.resume_seconds.observe(took.as_secs_f64());
                }
            }
            Event::Ready { took } => self.ready_seconds.observe(took.as_secs_f64()),
            Event::Takeover(how) => _ = self.takeovers.get_or_create(&[("how", how.name())]).inc(),
            Event::SuspendEnded(outcome) => {
                _ = self.suspends.get_or_create(&[("outcome", outcome.name())]).inc()
            }
            Event::Swept(took) => _ = self.sweep_seconds.set(took.as_secs_f64()),
        }
    }

    fn enter(&self, trace: &Trace, span: &Span) -> Trace {
        trace::enter(trace, span)
    }
}

/// Returns the labels for a `Wake` call's outcome, where `None` means that the caller left.
fn wake_labels(outcome: Option<Outcome>) -> Labels<2> {
    let (outcome, reason) = match outcome {
        Some(Outcome::Route { waited: false, .. }) => ("running", NO_REASON),
        Some(Outcome::Route { waited: true, .. }) => ("woken", NO_REASON),
        Some(Outcome::Refused { reason, .. }) => ("refused", reason.name()),
        Some(Outcome::Draining) => ("draining", NO_REASON),
        None => ("abandoned", NO_REASON),
    };
    [("outcome", outcome), ("reason", reason)]
}

impl Metrics {
    /// Returns all metrics in the OpenMetrics text format.
    pub fn render(&self, coordinator: &Coordinator, store_is_up: bool) -> String {
        self.start_series_at_zero();
        let gauge = |value: usize| {
            let gauge = Gauge::<i64>::default();
            gauge.set(value as i64);
            gauge
        };
        let mut all = Registry::with_prefix("rouse");
        all.register("wakes", "Wake calls by how they ended", self.wakes.clone());
        let help = "Time that calls waited for a resume";
        all.register("hold_seconds", help, self.hold_seconds.clone());
        all.register("waiters", "Calls that are waiting now", gauge(coordinator.waiters()));
        all.register("lookups", "Lookups sent to the backend", self.lookups.clone());
        all.register("resume_calls", "Resume calls by why they failed", self.resumes.clone());
        let help = "Time that successful resume calls took";
        all.register("resume_seconds", help, self.resume_seconds.clone());
        let help = "Time from a resume call until its actor was ready";
        all.register("ready_seconds", help, self.ready_seconds.clone());

        let load = coordinator.load();
        let help = "Calls to the backend that are under way";
        all.register("backend_calls", help, by_call(load, |usage| usage.under_way));
        let help = "Calls that wait for their turn";
        all.register("backend_calls_queued", help, by_call(load, |usage| usage.queued));
        let help = "How many calls may be under way";
        all.register("backend_call_limit", help, by_call(load, |usage| usage.limit));
        let help = "Actors being woken, by last obstacle";
        all.register("resumes_under_way", help, under_way(coordinator));
        all.register("lease_takeovers", "Leases taken from another holder", self.takeovers.clone());

        let help = "Tries at putting an actor to sleep, by how they ended";
        all.register("suspends", help, self.suspends.clone());
        let help = "Managed actors that are awake, on all replicas";
        all.register("actors_awake", help, gauge(coordinator.actors_awake()));
        let help = "Time that the last scan of awake actors took";
        all.register("sweep_seconds", help, self.sweep_seconds.clone());

        all.register("store_up", "1 while the lease store can be used", gauge(store_is_up.into()));
        all.register("draining", "1 after SIGTERM", gauge(coordinator.is_draining().into()));
        all.register("build", "The release", Info::new([("version", env!("CARGO_PKG_VERSION"))]));

        let mut text = String::new();
        encode(&mut text, &all).expect("a String takes any text");
        text
    }

    /// Creates every series of the labelled counters, at zero. Prometheus's `rate()` cannot see an
    /// event that is the first sample of its series.
    fn start_series_at_zero(&self) {
        for outcome in ["running", "woken", "draining", "abandoned"] {
            drop(self.wakes.get_or_create(&[("outcome", outcome), ("reason", NO_REASON)]));
        }
        drop(self.resumes.get_or_create(&[("reason", NO_REASON)]));
        for reason in Reason::ALL.iter().map(|reason| reason.name()) {
            drop(self.wakes.get_or_create(&[("outcome", "refused"), ("reason", reason)]));
            drop(self.resumes.get_or_create(&[("reason", reason)]));
        }
        for outcome in SuspendOutcome::ALL {
            drop(self.suspends.get_or_create(&[("outcome", outcome.name())]));
        }
        for how in Takeover::ALL {
            drop(self.takeovers.get_or_create(&[("how", how.name())]));
        }
    }
}

/// Returns a gauge of `figure` for each kind of call to the backend.
fn by_call(load: Load, figure: fn(PoolUsage) -> usize) -> Family<Labels<1>, Gauge> {
    let family = Family::<Labels<1>, Gauge>::default();
    for (call, usage) in load.by_call() {
        family.get_or_create(&[("call", call)]).set(figure(usage) as i64);
    }
    family
}

/// Counts this replica's flights by role and obstacle.
fn under_way(coordinator: &Coordinator) -> Family<Labels<2>, Gauge> {
    let family = Family::<Labels<2>, Gauge>::default();
    let labels =
        |role: Role, obstacle: Reason| [("role", role.name()), ("obstacle", obstacle.name())];
    drop(family.get_or_create(&labels(Role::Holder, Reason::ResumeInProgress)));
    for flight in coordinator.flights() {
        family.get_or_create(&labels(flight.role, flight.obstacle)).inc();
    }
    family
}
