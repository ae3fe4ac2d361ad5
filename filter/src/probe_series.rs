//! This module decides when to probe a cluster after a wake, and when the probes have shown that it
//! leads to the actor. It does no I/O. `worker::probing` sends the probes, and the simulation runs
//! this same file.

use rouse_proto::timing::Millis;

/// This many probes must pass in a row. One is too few, since a cluster may list a dead endpoint
/// beside the new one.
const PASSES: u32 = 3;
/// An actor that has taken this long over its probes is spared the last one.
const SLOW_PASSES: Millis = 25;

const SHORTEST_PAUSE: Millis = 20;
const LONGEST_PAUSE: Millis = 100;
/// Between those two bounds, the pause after a failure is the series' age divided by this.
const AGE_PER_PAUSE: Millis = 500;

/// The first timeout is short, since the address of an old pod may swallow packets. Each timeout
/// lengthens the next by this much, in case the actor is only slow.
const TIMEOUT_STEP: Millis = 1000;
const LONGEST_TIMEOUT: Millis = 4000;

/// The probes of one cluster for one actor, of which one is under way at a time.
pub struct ProbeSeries {
    began: Millis,
    last_sent: Millis,
    timeout: Millis,
    /// The number of the latest probes that have all passed.
    passes: u32,
    /// The time when the first of those was sent.
    passing_since: Millis,
}

/// What follows from the end of a probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProbeStep {
    /// The cluster led to the actor at this time, when the last probe was sent.
    Proven(Millis),
    /// The next probe is due at this time.
    Again(Millis),
}

impl ProbeSeries {
    /// Begins a series, whose first probe is due at once.
    pub fn new(now: Millis) -> Self {
        Self { began: now, last_sent: now, timeout: TIMEOUT_STEP, passes: 0, passing_since: now }
    }

    /// Notes that a probe is being sent, and returns its timeout.
    pub fn send(&mut self, now: Millis) -> Millis {
        self.last_sent = now;
        if self.passes == 0 {
            self.passing_since = now;
        }
        self.timeout
    }

    /// Notes the end of the probe that was under way. `all_series` is the number of series that the
    /// worker has, which together send at most about one failing probe each millisecond.
    pub fn on_end(&mut self, has_passed: bool, all_series: usize, now: Millis) -> ProbeStep {
        if has_passed {
            self.passes += 1;
            let needed = if now >= self.passing_since + SLOW_PASSES { PASSES - 1 } else { PASSES };
            let is_proven = self.passes >= needed;
            return if is_proven {
                ProbeStep::Proven(self.last_sent)
            } else {
                ProbeStep::Again(now)
            };
        }
        self.passes = 0;
        // Envoy's timers may fire a little early.
        if now + SHORTEST_PAUSE >= self.last_sent + self.timeout {
            self.timeout = (self.timeout + TIMEOUT_STEP).min(LONGEST_TIMEOUT);
        }
        let pause =
            (now.saturating_sub(self.began) / AGE_PER_PAUSE).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        ProbeStep::Again(now + pause.max(all_series as Millis))
    }
}
