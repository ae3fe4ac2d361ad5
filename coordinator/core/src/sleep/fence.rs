//! No route to a managed actor is handed out until its record says for how long that is safe.

use std::{num::NonZeroUsize, sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use lru::LruCache;
use parking_lot::Mutex;
use rouse_proto::{ActorId, Reason};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::warn;

use super::{
    record::{Change, Idle, Reading, Usage},
    records::{Records, STORE_PATIENCE},
    rules::{LEAST_REACH, route_life},
};
use crate::{
    state::{Found, Obstacle},
    surroundings::Spawn,
};

const REMEMBERED_TOUCHES: NonZeroUsize = NonZeroUsize::new(50_000).unwrap();
/// A touch serves later requests for this long, if its routes have as long again to run.
const SHARED_FOR: Duration = Duration::from_secs(1);
/// For a touch that stops no commit. A holder waits for longer before it calls.
pub const BRIEFLY: Duration = Duration::from_millis(50);
/// With less left than this, a route would not reach its request in time.
const LEAST_USEFUL: Duration = Duration::from_millis(250);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// For how long what was last heard still counts once the store has gone.
const REMEMBERED_FOR: Duration = Duration::from_secs(10);

/// Leave to send requests to an actor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pass {
    pub usage: Usage,
    pub until: Instant,
    pub cache_for: Duration,
}

impl Pass {
    pub fn serves(&self, usage: Usage) -> bool {
        self.usage == usage && Instant::now() + LEAST_USEFUL / 2 <= self.until
    }

    /// It stops no suspend.
    fn unfenced(usage: Usage) -> Self {
        let until = Instant::now() + Duration::from_millis(LEAST_REACH);
        Self { usage, until, cache_for: Duration::ZERO }
    }
}

pub enum Admission {
    Granted(Pass),
    /// The actor may be in a stop that the store has forgotten. A request that can wait for a resume
    /// should do so. Any other gets this pass, which allows no caching.
    Unconfirmed(Pass),
    /// The record is newer than the lookup, so a whole suspend may lie between the two.
    LookAgain,
    Stopping,
}

pub struct Fence {
    records: Arc<Records>,
    spawn: Spawn,
    touches: Mutex<LruCache<(ActorId, Usage), Touch>>,
}

#[derive(Clone)]
struct Touch {
    started: Instant,
    idle: Option<Idle>,
    /// It does not wait for a store that is known to be gone.
    is_hasty: bool,
    /// `None` if the store did not answer.
    result: Shared<BoxFuture<'static, Option<Touched>>>,
}

#[derive(Clone, Copy)]
struct Touched {
    created: Instant,
    is_stopping: bool,
    is_unconfirmed: bool,
    is_forced: bool,
    idle: Idle,
    routes_until: Instant,
}

impl Fence {
    pub fn new(records: Arc<Records>, spawn: Spawn) -> Self {
        Self { records, spawn, touches: Mutex::new(LruCache::sparse(REMEMBERED_TOUCHES)) }
    }

    pub async fn admit(
        &self,
        actor: &ActorId,
        found: &Found,
        usage: Usage,
        idle: Idle,
    ) -> Admission {
        let Touch { started, is_hasty, result, .. } = self.share_touch(actor, found, usage, idle);
        let touched = match is_hasty {
            true => timeout_at(started + BRIEFLY, result).await.ok().flatten(),
            false => result.await,
        };
        let touched = match touched {
            Some(touched) => touched,
            None if is_hasty => return self.admit_blindly(actor, usage),
            // Only the lookup can show a stop now, and it is as old as that wait.
            None => return Admission::LookAgain,
        };
        let has_run_out = touched.routes_until < Instant::now() + LEAST_USEFUL;
        if touched.is_stopping || (touched.is_forced && has_run_out && usage != Usage::Passive) {
            return Admission::Stopping;
        }
        if found.asked < touched.created {
            return Admission::LookAgain;
        }
        if has_run_out && usage == Usage::Passive {
            return Admission::Granted(Pass::unfenced(usage));
        }
        let pass = Pass { usage, until: touched.routes_until, cache_for: Duration::ZERO };
        match touched {
            Touched { is_unconfirmed: true, .. } => Admission::Unconfirmed(pass),
            Touched { is_forced: true, .. } => Admission::Granted(pass),
            Touched { idle, .. } => {
                let cache_for = Duration::from_millis(route_life(u64::MAX, idle));
                Admission::Granted(Pass { cache_for, ..pass })
            }
        }
    }

    /// Set while requests for this actor wait for the store.
    pub fn obstacle(&self, actor: &ActorId) -> Option<Obstacle> {
        let touches = self.touches.lock();
        let is_under_way = |usage| {
            touches.peek(&(actor.clone(), usage)).is_some_and(|touch| touch.result.peek().is_none())
        };
        [Usage::Ordinary, Usage::Passive, Usage::Unreported]
            .into_iter()
            .any(is_under_way)
            .then(|| Obstacle::new(Reason::LeaseStoreUnavailable, "no answer yet"))
    }

    /// A running actor is served with no store.
    fn admit_blindly(&self, actor: &ActorId, usage: Usage) -> Admission {
        match self.records.schedule().get(actor) {
            Some(entry) if entry.is_stopping && entry.heard().elapsed() < REMEMBERED_FOR => {
                Admission::Stopping
            }
            _ => Admission::Granted(Pass::unfenced(usage)),
        }
    }

    fn share_touch(&self, actor: &ActorId, found: &Found, usage: Usage, idle: Idle) -> Touch {
        let (mut touches, key) = (self.touches.lock(), (actor.clone(), usage));
        let last = touches.get(&key);
        if let Some(last) = last.filter(|last| last.covers(found, usage)) {
            return last.clone();
        }
        // In a cluster, one actor's server may be gone while others answer.
        let has_failed = |last: &Touch| {
            matches!(last.result.peek(), Some(None)) && last.started.elapsed() < 2 * STORE_PATIENCE
        };
        let is_hasty = self.records.is_silent() || last.is_some_and(has_failed);
        let change = Change::Touch {
            usage,
            seen: found.route.sighting(&self.records.policy(actor)),
            default_idle: idle,
        };
        let result = touch(self.records.clone(), actor.clone(), change, idle, is_hasty);
        let result = result.boxed().shared();
        (self.spawn)(Box::pin(result.clone().map(drop)));
        let touch = Touch { started: Instant::now(), idle: found.route.idle, is_hasty, result };
        touches.put(key, touch.clone());
        touch
    }
}

impl Touch {
    fn covers(&self, found: &Found, usage: Usage) -> bool {
        let age = self.started.elapsed();
        match self.result.peek() {
            _ if found.route.idle.is_some_and(|idle| Some(idle) != self.idle) => false,
            None => true,
            // The request would start a flight on old news.
            Some(Some(last))
                if (last.is_stopping || last.is_unconfirmed || last.is_forced)
                    && usage != Usage::Passive =>
            {
                age < BRIEFLY && found.asked <= self.started
            }
            Some(Some(last)) if Instant::now() + SHARED_FOR <= last.routes_until => {
                age < SHARED_FOR
            }
            Some(_) => age < BRIEFLY,
        }
    }
}

async fn touch(
    records: Arc<Records>,
    actor: ActorId,
    change: Change,
    default_idle: Idle,
    is_hasty: bool,
) -> Option<Touched> {
    let tries = async {
        loop {
            let sent = Instant::now();
            match records.change_and_date(&actor, &change).await {
                Ok((reading, created)) => return interpret(reading, sent, created, default_idle),
                Err(error) => warn!(%actor, cause = error.0, "cannot note an actor's use"),
            }
            if is_hasty {
                return None;
            }
            sleep(RETRY_PAUSE).await;
        }
    };
    let touched = timeout(STORE_PATIENCE, tries).await.ok().flatten();
    if touched.is_none() && !is_hasty {
        warn!(%actor, "the store does not answer, so routes go out uncached until it does");
        records.note_blind();
        records.note_silence();
    }
    touched
}

fn interpret(reading: Reading, sent: Instant, created: Instant, idle: Idle) -> Option<Touched> {
    let record = reading.record?;
    let left = Duration::from_millis(record.routes_until.saturating_sub(reading.now + 1));
    Some(Touched {
        created,
        is_stopping: record.stopping_since.is_some(),
        is_unconfirmed: record.is_unconfirmed(reading.now),
        is_forced: record.is_forced(),
        idle: record.idle_or(idle),
        routes_until: sent + left,
    })
}
