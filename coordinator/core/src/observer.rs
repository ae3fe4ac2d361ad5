//! What the core tells metrics and traces.

use std::time::Duration;

use rouse_proto::Reason;
use tracing::Span;

use crate::{
    sleep::SuspendOutcome,
    wake::{Outcome, Trace},
};

#[derive(Clone, Debug)]
pub enum Event {
    /// No outcome means that the caller left first. `held` is set if it waited for a resume.
    RequestEnded {
        outcome: Option<Outcome>,
        held: Option<Duration>,
    },
    LookupSent,
    ResumeEnded {
        took: Duration,
        failure: Option<Reason>,
    },
    /// `took` counts from the start of the last resume call.
    Ready {
        took: Duration,
    },
    Takeover(Takeover),
    SuspendEnded(SuspendOutcome),
    /// A scan of all the records took this long.
    Swept(Duration),
}

/// How a lease passed from one holder to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Takeover {
    /// The holder was absent.
    Presence,
    /// It ran out.
    Expiry,
    /// The holder gave it up with the actor still asleep, or the store lost it.
    Handover,
    /// A starting replica freed it.
    Reclaim,
}

impl Takeover {
    pub const ALL: [Self; 4] = [Self::Presence, Self::Expiry, Self::Handover, Self::Reclaim];

    pub fn name(self) -> &'static str {
        match self {
            Self::Presence => "presence",
            Self::Expiry => "expiry",
            Self::Handover => "handover",
            Self::Reclaim => "reclaim",
        }
    }
}

pub trait Observer: Send + Sync {
    fn record(&self, event: Event);

    /// Puts the span under the trace, and returns the trace for work under the span.
    fn enter(&self, trace: &Trace, _span: &Span) -> Trace {
        trace.clone()
    }
}

/// Observes nothing.
impl Observer for () {
    fn record(&self, _: Event) {}
}
