//! Noticing idle actors: by this replica's timers, the store's records and the backend's list.

use std::{collections::HashSet, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::warn;

use super::{records::STORE_PATIENCE, suspender::attend};
use crate::{
    gate::Turn,
    lease::{Cursor, StoreResult},
    parts::Parts,
};

const TICK: Duration = Duration::from_millis(100);
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// A sweep of many actors rests for this many times as long as it took.
const REST: u32 = 4;
const LIST_TIMEOUT: Duration = Duration::from_secs(30);
const MOST_PAGES: usize = 100_000;

pub fn start_sweeping(parts: &Arc<Parts>) {
    let start = |task: futures_util::future::BoxFuture<'static, ()>| {
        let draining = parts.draining.clone();
        (parts.outside.spawn)(Box::pin(async move {
            draining.run_until_cancelled(task).await;
        }));
    };
    start(Box::pin(run_timers(parts.clone())));
    start(Box::pin(sweep_records(parts.clone())));
    start(Box::pin(sweep_list(parts.clone())));
}

async fn run_timers(parts: Arc<Parts>) {
    loop {
        let tick = Instant::now() + TICK;
        let tick = parts.records.schedule().next_timer().map_or(tick, |timer| timer.min(tick));
        let began = Instant::now();
        sleep_until(tick).await;
        // A replica that was frozen has heard no reports either.
        if began.elapsed() > STORE_PATIENCE || parts.outside.store.health().is_err() {
            parts.records.note_blind();
        }
        let take_due = || parts.records.schedule().take_due();
        while let Some((actor, is_rumoured)) = take_due() {
            let (share, own) = (parts.spaces.share(&actor), parts.clone());
            let mut place = parts.turns.drains.enter(share, Turn::FirstTry, Instant::now());
            parts.spawn_work(async move {
                if own.draining.run_until_cancelled(place.until_granted()).await.is_some() {
                    // Boxed, so that the many that wait for their turn stay small.
                    let pause = Box::pin(attend(&own, &actor, is_rumoured)).await;
                    own.records.schedule().put_back(&actor, pause);
                }
            });
        }
    }
}

async fn sweep_records(parts: Arc<Parts>) {
    loop {
        let began = Instant::now();
        match scan(&parts).await {
            Ok(()) => {
                parts.records.schedule().forget_unheard_since(began);
                parts.outside.observer.record(crate::observer::Event::Swept(began.elapsed()));
                sleep(SWEEP_INTERVAL.max(began.elapsed() * REST)).await;
            }
            Err(error) => {
                warn!(cause = error.0, "cannot look for idle actors");
                sleep(RETRY_PAUSE).await;
            }
        }
    }
}

/// It reads only names. A record is read when it is new here, and when it is due.
async fn scan(parts: &Parts) -> StoreResult<()> {
    let mut next = Some(Cursor::default());
    while let Some(cursor) = next {
        let actors;
        (actors, next) = parts.records.scan(cursor).await?;
        actors.iter().for_each(|actor| parts.records.schedule().note_scanned(actor));
        tokio::task::yield_now().await;
    }
    Ok(())
}

async fn sweep_list(parts: Arc<Parts>) {
    loop {
        let began = Instant::now();
        if let Err(cause) = list(&parts).await {
            warn!(cause, "cannot list the running actors, so some may not be adopted");
        }
        sleep(SWEEP_INTERVAL.max(began.elapsed() * REST).min(6 * SWEEP_INTERVAL)).await;
    }
}

async fn list(parts: &Parts) -> Result<(), String> {
    let (mut cursor, mut cursors) = (None::<String>, HashSet::new());
    for _ in 0..MOST_PAGES {
        let page = timeout(LIST_TIMEOUT, parts.outside.backend.list(cursor.as_deref())).await;
        let page = page.map_err(|_| "no answer")?.map_err(|failure| failure.cause)?;
        let Some(page) = page else { return Ok(()) };
        for actor in page.actors.iter().filter(|actor| parts.config.policy(actor).idle.is_some()) {
            parts.records.schedule().note_rumour(actor);
        }
        cursor = page.cursor;
        let Some(cursor) = &cursor else { return Ok(()) };
        if !cursors.insert(cursor.clone()) {
            break;
        }
    }
    Err("its pages never end; give a null cursor on the last".into())
}
