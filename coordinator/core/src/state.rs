//! What an actor was found to be doing.

use std::time::Duration;

use rouse_proto::Reason;
use tokio::time::Instant;

use crate::{
    backend::{Failure, Route},
    sleep::Pass,
};

#[derive(Clone, Debug)]
pub enum ActorState {
    Asleep,
    /// It runs and is not ready, for the reason given.
    Waking(Found, String),
    Awake(Found),
    /// It is being put to sleep, or may be half stopped, whatever a lookup says.
    Stopping,
}

/// A route, and when it was asked for: the only time known to be no later than the answer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Found {
    pub route: Route,
    pub asked: Instant,
    /// A route to a managed actor is handed out only with one.
    pub pass: Option<Pass>,
}

impl Found {
    pub fn new(route: Route, asked: Instant) -> Self {
        Self { route, asked, pass: None }
    }

    /// Until when the route may be cached, and until when it may be used at all.
    pub fn terms(&self) -> (Option<Instant>, Option<Instant>) {
        let promise = self.valid_until();
        let Some(Pass { until, cache_for, .. }) = self.pass else { return (promise, None) };
        match promise {
            Some(end) if cache_for.is_zero() => (None, Some(end.min(until))),
            _ => (promise.map(|end| end.min(until).min(Instant::now() + cache_for)), Some(until)),
        }
    }

    /// `None` if the backend promised nothing.
    pub fn valid_until(&self) -> Option<Instant> {
        (!self.route.ttl.is_zero()).then(|| self.asked + self.route.ttl)
    }

    /// A reply counts in whole milliseconds, and 0 there means that nothing was promised.
    pub fn has_lapsed(&self) -> bool {
        self.valid_until().is_some_and(|end| Instant::now() + Duration::from_millis(1) > end)
    }

    /// An address that was asked for before a request arrived may have changed hands since. Then
    /// only a promise helps, and only a request that can be replayed if it is turned away.
    pub fn serves(&self, arrived: Instant, replayable: bool) -> bool {
        !self.has_lapsed()
            && (self.asked >= arrived || (replayable && self.valid_until().is_some()))
    }
}

/// What a request is waiting on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Obstacle {
    pub reason: Reason,
    pub cause: Option<String>,
}

impl Obstacle {
    pub const STARTING: Self = Self { reason: Reason::ResumeInProgress, cause: None };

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
        let found = |ttl| Found::new(Route::new(([127, 0, 0, 1], 1).into(), ms(ttl)), asked);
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
