//! The background tasks that notice idle actors. One runs this replica's timers, and passes each
//! actor that is due to `suspender`. Two more give a timer to every actor in the store's records
//! and in the backend's list. `Coordinator::start` starts all three.

use std::{collections::HashSet, sync::Arc, time::Duration};

use rouse_proto::timing::{self, ms};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::warn;

use super::suspender::check_idle;
use crate::{
    gate::Priority,
    lease::{Cursor, StoreResult},
    replica::ReplicaState,
};

/// The timers are checked at least this often, since an earlier one may be set at any time.
const TICK: Duration = Duration::from_millis(100);
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// After a sweep of many actors, the pause is this many times as long as the sweep took.
const PAUSE_FACTOR: u32 = 4;
const LIST_TIMEOUT: Duration = Duration::from_secs(30);
const MOST_PAGES: usize = 100_000;

/// Spawns the three tasks, which end when the replica begins to shut down.
pub fn start_sweeping(replica: &Arc<ReplicaState>) {
    let start = |task: futures_util::future::BoxFuture<'static, ()>| {
        let draining = replica.draining.clone();
        (replica.deps.spawn)(Box::pin(async move { _ = draining.run_until_cancelled(task).await }));
    };
    start(Box::pin(run_timers(replica.clone())));
    start(Box::pin(sweep_records(replica.clone())));
    start(Box::pin(sweep_list(replica.clone())));
}

async fn run_timers(replica: Arc<ReplicaState>) {
    loop {
        let tick = Instant::now() + TICK;
        let tick = replica.records.schedule().next_timer().map_or(tick, |timer| timer.min(tick));
        let began = Instant::now();
        sleep_until(tick).await;
        // A replica that was frozen has heard no reports, just like one whose store is down.
        if began.elapsed() > ms(timing::STORE_TIMEOUT) || replica.deps.store.health().is_err() {
            replica.records.note_report_gap();
        }
        let take_due = || replica.records.schedule().take_due();
        while let Some((actor, is_unverified)) = take_due() {
            let (share, own) = (replica.spaces.share(&actor), replica.clone());
            let mut permit = replica.drain_slots.enter(share, Priority::FirstTry, Instant::now());
            replica.spawn_work(async move {
                if own.draining.run_until_cancelled(permit.until_granted()).await.is_some() {
                    // The future is boxed, so that the many tasks that wait for their turn stay
                    // small.
                    let pause = Box::pin(check_idle(&own, &actor, is_unverified)).await;
                    own.records.schedule().put_back(&actor, pause);
                }
            });
        }
    }
}

async fn sweep_records(replica: Arc<ReplicaState>) {
    loop {
        let began = Instant::now();
        match scan(&replica).await {
            Ok(()) => {
                replica.records.schedule().forget_unheard_since(began);
                replica.route_users.prune(|actor| replica.records.schedule().get(actor).is_some());
                replica.deps.observer.record(crate::observer::Event::Swept(began.elapsed()));
                sleep(SWEEP_INTERVAL.max(began.elapsed() * PAUSE_FACTOR)).await;
            }
            Err(error) => {
                warn!(cause = error.0, "cannot look for idle actors");
                sleep(RETRY_PAUSE).await;
            }
        }
    }
}

/// Adds every actor that has a record to the schedule. The scan reads only names, and a record
/// itself is read when it is new to this replica and when it is due.
async fn scan(replica: &ReplicaState) -> StoreResult<()> {
    let mut next = Some(Cursor::default());
    while let Some(cursor) = next {
        let actors;
        (actors, next) = replica.records.scan(cursor).await?;
        actors.iter().for_each(|actor| replica.records.schedule().note_scanned(actor));
        tokio::task::yield_now().await;
    }
    Ok(())
}

async fn sweep_list(replica: Arc<ReplicaState>) {
    loop {
        let began = Instant::now();
        if let Err(cause) = list(&replica).await {
            warn!(cause, "cannot list the running actors, so some may not be adopted");
        }
        sleep(SWEEP_INTERVAL.max(began.elapsed() * PAUSE_FACTOR).min(6 * SWEEP_INTERVAL)).await;
    }
}

/// Adds every managed actor in the backend's list to the schedule, so that it can be adopted.
async fn list(replica: &ReplicaState) -> Result<(), String> {
    let (mut cursor, mut cursors) = (None::<String>, HashSet::new());
    for _ in 0..MOST_PAGES {
        let page = timeout(LIST_TIMEOUT, replica.deps.backend.list(cursor.as_deref())).await;
        let page = page.map_err(|_| "no answer")?.map_err(|failure| failure.cause)?;
        let Some(page) = page else { return Ok(()) };
        for actor in page.actors.iter().filter(|actor| replica.config.policy(actor).idle.is_some())
        {
            replica.records.schedule().note_unverified(actor);
        }
        cursor = page.cursor;
        let Some(cursor) = &cursor else { return Ok(()) };
        if !cursors.insert(cursor.clone()) {
            break;
        }
    }
    Err("its pages never end; give a null cursor on the last".into())
}
