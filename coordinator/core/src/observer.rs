//! The events that the core reports for metrics, and its hook for tracing. The server implements
//! [`Observer`], so the core depends on no metrics or tracing exporter.

use std::time::Duration;

use rouse_proto::Reason;
use tracing::Span;

use crate::{trace::Trace, wake::Outcome};

/// Something that has happened in the core, and that metrics count or time.
#[derive(Clone, Debug)]
pub enum Event {
    /// A call to `Coordinator::wake` has ended.
    RequestEnded {
        /// The answer, or `None` if the caller left before there was one.
        outcome: Option<Outcome>,
        /// How long the request was held, if it waited for a resume.
        held: Option<Duration>,
    },
    /// A lookup has been sent to the backend.
    LookupSent,
    /// A resume call has returned or timed out.
    ResumeEnded {
        /// How long the call took.
        took: Duration,
        /// Why the call failed, or `None` if it succeeded.
        failure: Option<Reason>,
    },
    /// An actor that this replica resumed has become ready.
    Ready {
        /// The time from the start of the last resume call until the actor was ready.
        took: Duration,
    },
    /// This replica has taken over or freed another holder's lease.
    Takeover(Takeover),
    /// A try at putting an actor to sleep has ended.
    SuspendEnded(SuspendOutcome),
    /// A scan of all the records took this long.
    Swept(Duration),
}

/// How a lease passed from one holder to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Takeover {
    /// The holder had no presence in the store, so a follower took it for dead.
    Presence,
    /// The lease reached the end of its TTL.
    Expiry,
    /// The holder gave the lease up with the actor still asleep, or the store lost the lease.
    Handover,
    /// A starting replica freed the lease of an absent holder.
    Reclaim,
}

impl Takeover {
    /// Every variant, so that metrics can start each count at zero.
    pub const ALL: [Self; 4] = [Self::Presence, Self::Expiry, Self::Handover, Self::Reclaim];

    /// Returns the name that metrics and logs use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Presence => "presence",
            Self::Expiry => "expiry",
            Self::Handover => "handover",
            Self::Reclaim => "reclaim",
        }
    }
}

/// How a try at putting an actor to sleep ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SuspendOutcome {
    /// The actor is asleep.
    Slept,
    /// The try was given up before the backend was asked to suspend, for example because the actor
    /// was used.
    GaveWay,
    /// The actor stays awake because it has work to do, another actor needs it, or a stop would do
    /// harm.
    Busy,
    /// The suspend was turned down, and the actor is as it was.
    Refused,
    /// The suspend call failed or got no answer, so the actor may be half stopped.
    Unknown,
}

impl SuspendOutcome {
    /// Every variant, so that metrics can start each count at zero.
    pub const ALL: [Self; 5] =
        [Self::Slept, Self::GaveWay, Self::Busy, Self::Refused, Self::Unknown];

    /// Returns the name that metrics and logs use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Slept => "slept",
            Self::GaveWay => "gave_way",
            Self::Busy => "busy",
            Self::Refused => "refused",
            Self::Unknown => "unknown",
        }
    }
}

/// The receiver of the core's metrics and trace spans.
pub trait Observer: Send + Sync {
    /// Takes in one event. The core calls this on the path of requests, so it must not block.
    fn record(&self, event: Event);

    /// Makes the span a child of the trace, and returns the trace to pass to work under that span.
    fn enter(&self, trace: &Trace, _span: &Span) -> Trace {
        trace.clone()
    }
}

/// The unit type is the observer that ignores everything.
impl Observer for () {
    fn record(&self, _: Event) {}
}
