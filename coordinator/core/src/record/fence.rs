//! Keeps routes and suspends apart. No route to a managed actor is handed out until the actor's
//! record says for how long that is safe.
//!
//! `replica` calls [`Fence::admit`] after each lookup that finds such an actor running. The fence
//! touches the record through `client`, and lets requests share one touch.

use std::{future::pending, num::NonZeroUsize, sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use lru::LruCache;
use parking_lot::Mutex;
use rouse_proto::{
    ActorId, Reason,
    timing::{self, ms},
};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::warn;

use super::{Change, Observation, Reading, RecordClient, rules::route_life};
use crate::{
    config::Idle,
    spawn::Spawn,
    state::{Obstacle, RouteGrant, RouteUse, TimedRoute},
};

const REMEMBERED_TOUCHES: NonZeroUsize = NonZeroUsize::new(50_000).unwrap();
const SECOND_SERIES_DELAY: Duration = Duration::from_millis(500);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// Once the store has gone, an actor that was last heard to be stopping counts as stopping for this
/// long.
const REMEMBERED_FOR: Duration = Duration::from_secs(10);

/// The fence's decision on whether a route may be handed out.
pub enum FenceAnswer {
    /// The route may be handed out on these terms.
    Granted(RouteGrant),
    /// The actor may be in a stop that the store has forgotten. A request that can wait for a
    /// resume should do so. Any other request gets this grant, which allows no caching.
    Unconfirmed(RouteGrant),
    /// The lookup is too old to trust, since a whole suspend may have happened after it. Either the
    /// record is newer than the lookup, or the store was waited for in vain.
    LookAgain,
    /// The actor is being stopped, or a requested drain is holding its new requests.
    Stopping,
}

/// The check that every route to a managed actor passes before it is handed out.
pub struct Fence {
    records: Arc<RecordClient>,
    spawn: Spawn,
    /// The latest touch for each actor and usage.
    touches: Mutex<LruCache<(ActorId, RouteUse), SharedTouch>>,
}

/// One touch of a record, whose result several requests may use.
#[derive(Clone)]
struct SharedTouch {
    started: Instant,
    /// The idle time that the route of the first request had.
    idle: Option<Idle>,
    /// Whether the store is known to be gone, so that the touch is tried once and waited for only
    /// briefly.
    is_brief: bool,
    /// The touch's result, which is `None` if the store did not answer.
    result: Shared<BoxFuture<'static, Option<TouchResult>>>,
}

/// What a touch found in the record, with the times converted to this replica's clock.
#[derive(Clone, Copy)]
struct TouchResult {
    created: Instant,
    /// Whether the record was made for an actor that was found running, and not by a resume.
    is_adopted: bool,
    is_stopping: bool,
    is_unconfirmed: bool,
    is_requested: bool,
    idle: Idle,
    routes_until: Instant,
}

impl Fence {
    /// Returns a fence that writes through `records`, and runs its touches as tasks of their own.
    pub fn new(records: Arc<RecordClient>, spawn: Spawn) -> Self {
        Self { records, spawn, touches: Mutex::new(LruCache::sparse(REMEMBERED_TOUCHES)) }
    }

    /// Writes to the actor's record that this route is about to be handed out, and returns whether
    /// and on what terms it may be. `idle` is the policy's idle time.
    pub async fn admit(
        &self,
        actor: &ActorId,
        found: &TimedRoute,
        usage: RouteUse,
        idle: Idle,
    ) -> FenceAnswer {
        let SharedTouch { started, is_brief, result, .. } =
            self.share_touch(actor, found, usage, idle);
        let touched = match is_brief {
            true => timeout_at(started + ms(timing::BRIEF_TOUCH), result).await.ok().flatten(),
            false => result.await,
        };
        let touched = match touched {
            Some(touched) => touched,
            None if is_brief => return self.admit_without_store(actor, usage),
            // Without the store only a lookup can show a stop, and this lookup is as old as the
            // wait for the store.
            None => return FenceAnswer::LookAgain,
        };
        let has_run_out = touched.routes_until < Instant::now() + ms(timing::SHORTEST_USEFUL_ROUTE);
        if touched.is_stopping
            || (touched.is_requested && has_run_out && usage == RouteUse::Ordinary)
        {
            return FenceAnswer::Stopping;
        }
        if found.asked < touched.created {
            return FenceAnswer::LookAgain;
        }
        if has_run_out && usage != RouteUse::Ordinary {
            return FenceAnswer::Granted(RouteGrant::unfenced(usage));
        }
        let grant = RouteGrant { usage, until: touched.routes_until, cache_for: Duration::ZERO };
        match touched {
            TouchResult { is_unconfirmed: true, .. } => FenceAnswer::Unconfirmed(grant),
            TouchResult { is_requested: true, .. } => FenceAnswer::Granted(grant),
            TouchResult { idle, .. } => {
                let cache_for = Duration::from_millis(route_life(u64::MAX, idle));
                FenceAnswer::Granted(RouteGrant { cache_for, ..grant })
            }
        }
    }

    /// Returns an obstacle while requests for this actor wait for the store.
    pub fn obstacle(&self, actor: &ActorId) -> Option<Obstacle> {
        let touches = self.touches.lock();
        let is_under_way = |usage| {
            touches.peek(&(actor.clone(), usage)).is_some_and(|touch| touch.result.peek().is_none())
        };
        [RouteUse::Ordinary, RouteUse::Passive, RouteUse::Control]
            .into_iter()
            .any(is_under_way)
            .then(|| Obstacle::new(Reason::LeaseStoreUnavailable, "no answer yet"))
    }

    /// Returns when Rouse resumed the actor, as far as the latest touches of its record show.
    pub fn last_resume(&self, actor: &ActorId) -> Option<Instant> {
        let touches = self.touches.lock();
        let resumed = |usage| {
            let touched = (*touches.peek(&(actor.clone(), usage))?.result.peek()?)?;
            (!touched.is_adopted).then_some(touched.created)
        };
        resumed(RouteUse::Ordinary).max(resumed(RouteUse::Passive))
    }

    /// Decides without the store. A running actor is served uncached, unless it was lately heard to
    /// be stopping.
    fn admit_without_store(&self, actor: &ActorId, usage: RouteUse) -> FenceAnswer {
        match self.records.schedule().get(actor) {
            Some(entry) if entry.is_stopping && entry.heard.elapsed() < REMEMBERED_FOR => {
                FenceAnswer::Stopping
            }
            _ => FenceAnswer::Granted(RouteGrant::unfenced(usage)),
        }
    }

    /// Returns the latest touch if it covers this request, and otherwise starts a new one.
    fn share_touch(
        &self,
        actor: &ActorId,
        found: &TimedRoute,
        usage: RouteUse,
        idle: Idle,
    ) -> SharedTouch {
        let (mut touches, key) = (self.touches.lock(), (actor.clone(), usage));
        let last = touches.get(&key);
        if let Some(last) = last.filter(|last| last.covers(found, usage)) {
            return last.clone();
        }
        // In a cluster, one actor's server may be gone while others answer.
        let has_failed = |last: &SharedTouch| {
            matches!(last.result.peek(), Some(None))
                && last.started.elapsed() < 2 * ms(timing::STORE_TIMEOUT)
        };
        let is_brief = self.records.is_silent() || last.is_some_and(has_failed);
        let seen = Observation::of(&found.route, &self.records.config.policy(actor));
        let change = Change::Touch { usage, seen, default_idle: idle };
        let result = touch(self.records.clone(), actor.clone(), change, idle, is_brief);
        let result = result.boxed().shared();
        (self.spawn)(Box::pin(result.clone().map(drop)));
        let touch =
            SharedTouch { started: Instant::now(), idle: found.route.idle, is_brief, result };
        touches.put(key, touch.clone());
        touch
    }
}

impl SharedTouch {
    /// Returns whether a request with this route may use this touch in place of one of its own.
    fn covers(&self, found: &TimedRoute, usage: RouteUse) -> bool {
        let age = self.started.elapsed();
        match self.result.peek() {
            _ if found.route.idle.is_some_and(|idle| Some(idle) != self.idle) => false,
            // A control frame must have been sent before the touch that shows the actor to be
            // running, or it could slip in between a commit and the pause.
            _ if usage == RouteUse::Control && self.started < found.asked => false,
            None => true,
            Some(_) if usage == RouteUse::Control => age < ms(timing::BRIEF_TOUCH),
            // Such a result may make the request start a flight, so it has to be fresh.
            Some(Some(last))
                if (last.is_stopping || last.is_unconfirmed || last.is_requested)
                    && usage != RouteUse::Passive =>
            {
                age < ms(timing::BRIEF_TOUCH) && found.asked <= self.started
            }
            Some(Some(last))
                if Instant::now() + ms(timing::TOUCH_SHARED_FOR) <= last.routes_until =>
            {
                age < ms(timing::TOUCH_SHARED_FOR)
            }
            Some(_) => age < ms(timing::BRIEF_TOUCH),
        }
    }
}

/// Sends a touch to the store, and unless `is_brief` retries it until the store timeout. Returns
/// `None` if the store did not answer.
async fn touch(
    records: Arc<RecordClient>,
    actor: ActorId,
    change: Change,
    default_idle: Idle,
    is_brief: bool,
) -> Option<TouchResult> {
    let tries = async || {
        loop {
            let sent = Instant::now();
            match records.change_and_date(&actor, &change).await {
                Ok((reading, created)) => return interpret(reading, sent, created, default_idle),
                Err(error) => warn!(%actor, cause = error.0, "cannot note an actor's use"),
            }
            if is_brief {
                return None;
            }
            sleep(RETRY_PAUSE).await;
        }
    };
    // A message that is lost takes a second to fail, so a second series of tries runs between those
    // of the first.
    let staggered = async {
        sleep(SECOND_SERIES_DELAY).await;
        if is_brief { pending().await } else { tries().await }
    };
    let first_answer = async {
        tokio::select! { biased; touched = tries() => touched, touched = staggered => touched }
    };
    let touched = timeout(ms(timing::STORE_TIMEOUT), first_answer).await.ok().flatten();
    if touched.is_none() && !is_brief {
        warn!(%actor, "the store does not answer, so routes go out uncached until it does");
        records.note_report_gap();
        records.note_silence();
    }
    touched
}

fn interpret(reading: Reading, sent: Instant, created: Instant, idle: Idle) -> Option<TouchResult> {
    let record = reading.record?;
    let left = Duration::from_millis(record.routes_until.saturating_sub(reading.now + 1));
    Some(TouchResult {
        created,
        is_adopted: record.adopted_until > 0,
        is_stopping: record.stopping_since.is_some(),
        is_unconfirmed: record.is_unconfirmed(reading.now),
        is_requested: record.is_requested(),
        idle: record.idle_or(idle),
        routes_until: sent + left,
    })
}
