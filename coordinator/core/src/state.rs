//! The values that describe what an actor was found to be doing, and on what terms its route may be
//! used. `replica` produces them, and requests and flights act on them.

use std::time::Duration;

use rouse_proto::{
    Reason,
    timing::{self, ms},
    v1::Mode,
};
use serde::Serialize;
use tokio::time::Instant;

use crate::backend::{Failure, Route};

/// What an actor is doing, as far as its lookup, its record and its ready check show.
#[derive(Clone, Debug)]
pub enum ActorState {
    /// The backend says that the actor is not running.
    Asleep,
    /// The actor runs and is not ready, for the reason in the text.
    Waking(TimedRoute, String),
    /// The actor runs and is taken to be ready.
    Awake(TimedRoute),
    /// The actor is being put to sleep, or may be half stopped, whatever a lookup says.
    Stopping,
}

/// A route from the backend, with the time that its promise counts from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TimedRoute {
    pub route: Route,
    /// When the backend was asked, which is the only time known to be no later than its answer.
    pub asked: Instant,
    /// The fence's permission to use the route. A route to a managed actor is handed out only with
    /// one.
    pub grant: Option<RouteGrant>,
}

impl TimedRoute {
    /// Returns a route that has no grant yet.
    pub fn new(route: Route, asked: Instant) -> Self {
        Self { route, asked, grant: None }
    }

    /// Returns until when the route may be cached, and until when it may be used at all. The first
    /// is `None` if the route may not be cached, and the second is `None` if it has no grant.
    pub fn terms(&self) -> (Option<Instant>, Option<Instant>) {
        let promise = self.valid_until();
        let Some(RouteGrant { until, cache_for, .. }) = self.grant else { return (promise, None) };
        match promise {
            Some(end) if cache_for.is_zero() => (None, Some(end.min(until))),
            _ => (promise.map(|end| end.min(until).min(Instant::now() + cache_for)), Some(until)),
        }
    }

    /// Returns when the backend's promise ends, or `None` if the backend promised nothing.
    pub fn valid_until(&self) -> Option<Instant> {
        (!self.route.ttl.is_zero()).then(|| self.asked + self.route.ttl)
    }

    /// Returns whether the promise has less than a millisecond left. A reply to Envoy counts in
    /// whole milliseconds, and 0 there means that nothing was promised.
    pub fn has_lapsed(&self) -> bool {
        self.valid_until().is_some_and(|end| Instant::now() + Duration::from_millis(1) > end)
    }

    /// Returns whether the route may be given to a request that arrived at this time.
    ///
    /// An address that was asked for before the request arrived may have passed to another actor
    /// since. Such a route serves only under a promise, and only a request that can be replayed if
    /// it is turned away.
    pub fn serves(&self, arrived: Instant, replayable: bool) -> bool {
        !self.has_lapsed()
            && (self.asked >= arrived || (replayable && self.valid_until().is_some()))
    }
}

/// What a route is wanted for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum RouteUse {
    /// The route is for a passive request, which does not keep the actor awake.
    Passive,
    /// The route is for a request that counts as use, and so keeps the actor awake.
    Ordinary,
    /// The route shows that the actor runs after a tunnel's control frame has been sent to it. The
    /// record takes it for a passive request's.
    #[serde(rename = "passive")]
    Control,
}

impl RouteUse {
    /// Returns what the route of a call with this mode is for.
    pub(crate) fn of(mode: Mode) -> Self {
        match mode {
            Mode::NoWake => Self::Passive,
            Mode::TunnelControl => Self::Control,
            Mode::Wait | Mode::Nudge | Mode::IfAwake | Mode::TunnelData => Self::Ordinary,
        }
    }
}

/// The fence's permission to send requests to a managed actor for a limited time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RouteGrant {
    /// The kind of request that the permission is for.
    pub usage: RouteUse,
    /// The time after which no request may be sent.
    pub until: Instant,
    /// How long Envoy may cache the route. Zero forbids caching.
    pub cache_for: Duration,
}

impl RouteGrant {
    /// Returns whether the grant is for this usage, and has enough time left to reach its request.
    pub fn serves(&self, usage: RouteUse) -> bool {
        self.usage == usage && Instant::now() + ms(timing::SHORTEST_USEFUL_ROUTE) / 2 <= self.until
    }

    /// Returns a short grant that no record covers, so it delays no suspend and allows no caching.
    pub fn unfenced(usage: RouteUse) -> Self {
        let until = Instant::now() + ms(timing::SHORTEST_ROUTE_USE);
        Self { usage, until, cache_for: Duration::ZERO }
    }
}

/// What a request is waiting on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Obstacle {
    /// The reason that the client is given if its deadline passes.
    pub reason: Reason,
    /// The details for operators, if any are known.
    pub cause: Option<String>,
}

impl Obstacle {
    /// The obstacle of a wake that has met no problem, and is only taking its time.
    pub const STARTING: Self = Self { reason: Reason::ResumeInProgress, cause: None };

    /// Returns an obstacle that has a cause for operators.
    pub fn new(reason: Reason, cause: impl Into<String>) -> Self {
        Self { reason, cause: Some(cause.into()) }
    }
}

impl From<&Failure> for Obstacle {
    fn from(failure: &Failure) -> Self {
        Self::new(failure.reason(), &failure.cause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::ms;

    #[tokio::test(start_paused = true)]
    async fn a_route_serves_later_arrivals_only_under_a_promise_and_nobody_after_it() {
        let asked = Instant::now();
        let found = |ttl| TimedRoute::new(Route::new(([127, 0, 0, 1], 1).into(), ms(ttl)), asked);
        tokio::time::advance(ms(500)).await;
        for (ttl, arrived, replayable, expected) in [
            (0, asked, false, true),
            (0, asked + ms(1), true, false),
            (501, asked + ms(1), true, true),
            (501, asked + ms(1), false, false),
            (500, asked, true, false),
        ] {
            assert_eq!(found(ttl).serves(arrived, replayable), expected, "{ttl} {replayable}");
        }
    }
}
