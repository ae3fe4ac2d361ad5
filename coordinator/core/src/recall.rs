//! Asks Envoy's workers to release an actor's routes, so that a requested drain need not wait for time
//! to pass, and does not mistake a stalled Envoy for an idle one.
//!
//! Only a replica that runs alone sees every route and every report, so only such a replica keeps
//! this table. `request` adds each route that it hands out, reports arrive through the coordinator,
//! and `sleep::drain` starts a [`Recall`]. The workers' side is `activity.rs` in the filter.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Duration,
};

use parking_lot::Mutex;
use rouse_proto::{
    ActorId,
    timing::{self, Millis, ms},
};
use tokio::{sync::Notify, time::Instant};
use tokio_util::sync::CancellationToken;

/// This worker number stands for every caller that gave none. Such a caller cannot be asked to
/// release a route.
const UNNAMED: u64 = 0;
/// An actor's workers beyond this many count as unnamed, which bounds the table.
const MOST_WORKERS: usize = 1024;

/// One call to `Wake`, as the Envoy worker that made it names it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WorkerCall {
    /// The worker's random number, or 0 if the caller gave none.
    pub worker: u64,
    /// When the worker sent the call, by its own clock.
    pub sent: Millis,
}

/// What one Envoy worker has to tell about the actors that it has routes to.
#[derive(Clone, Debug, Default)]
pub struct UseReport {
    /// The worker's random number, or 0 if it gave none.
    pub worker: u64,
    /// The server cancels this token when the connection that brought the report closes.
    pub connection: CancellationToken,
    /// The actors that have been in use since the worker's last report.
    pub used: Vec<ActorId>,
    /// The actors whose routes the worker has released, each with the newest call that this covers.
    pub released: Vec<(ActorId, Millis)>,
}

/// How far the workers have got with releasing an actor's routes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Releases {
    /// Every worker that was given a route has released it.
    All,
    /// A worker has reported the actor in use and has not released it, so a request may be open.
    StillInUse,
    /// A worker has not answered, and there is no sign that it has a request open.
    Unanswered,
}

/// The workers that may have a route to each actor.
#[derive(Default)]
pub struct RouteUsers {
    table: Mutex<UserTable>,
    /// The signal that drains wait on for the next release.
    pub released: Notify,
    /// The signal that workers' calls wait on for the next recall.
    recall_has_begun: Notify,
}

#[derive(Default)]
struct UserTable {
    actors: HashMap<ActorId, BTreeMap<u64, RouteUser>>,
    /// The actors that are being recalled, each with the workers that have been told so in the
    /// reply to a wait.
    recalled: BTreeMap<ActorId, BTreeSet<u64>>,
    /// The last time at which a passive request may have set out for each actor, if that is recent.
    last_passive: HashMap<ActorId, Instant>,
}

/// One worker that may have a route to an actor.
struct RouteUser {
    /// When the worker sent the newest call that was given a route.
    newest_call: Millis,
    last_heard: Instant,
    /// The connection that last brought a report of use, and until when the worker is waited for.
    in_use: Option<(CancellationToken, Instant)>,
}

impl UserTable {
    fn user(&mut self, actor: &ActorId, worker: u64) -> &mut RouteUser {
        let workers = self.actors.entry(actor.clone()).or_default();
        let fits = workers.len() < MOST_WORKERS || workers.contains_key(&worker);
        let new = RouteUser { newest_call: 0, last_heard: Instant::now(), in_use: None };
        let user = workers.entry(if fits { worker } else { UNNAMED }).or_insert(new);
        user.last_heard = Instant::now();
        user
    }

    /// Returns the recalls that the worker has not been told of in the reply to a wait.
    fn take_recalls(&mut self, worker: u64) -> Vec<(ActorId, Millis)> {
        let take = |(actor, told): (&ActorId, &mut BTreeSet<u64>)| {
            let newest_call = self.actors.get(actor)?.get(&worker)?.newest_call;
            told.insert(worker).then(|| (actor.clone(), newest_call))
        };
        self.recalled.iter_mut().filter_map(take).collect()
    }
}

impl RouteUsers {
    /// Notes that a call is about to be given a route. Returns `false` if the actor's routes are
    /// being recalled, in which case the call must not get one.
    pub fn add(&self, actor: &ActorId, call: WorkerCall) -> bool {
        let mut table = self.table.lock();
        if table.recalled.contains_key(actor) {
            return false;
        }
        let user = table.user(actor, call.worker);
        user.newest_call = user.newest_call.max(call.sent);
        true
    }

    /// Takes in a worker's report, and returns the routes that the worker is asked to release.
    pub fn note_report(&self, report: &UseReport) -> Vec<(ActorId, Millis)> {
        let (mut table, worker) = (self.table.lock(), report.worker);
        if worker == UNNAMED {
            report.used.iter().for_each(|actor| _ = table.user(actor, UNNAMED));
            return Vec::new();
        }
        let awaited_until = Instant::now() + ms(timing::SILENT_WORKER_TIMEOUT);
        for actor in &report.used {
            table.user(actor, worker).in_use = Some((report.connection.clone(), awaited_until));
        }
        for (actor, covered) in &report.released {
            let Some(workers) = table.actors.get_mut(actor) else { continue };
            workers.retain(|own, user| *own != worker || user.newest_call > *covered);
            // A worker does not count passive requests, and may have sent one up to its release.
            table.last_passive.insert(actor.clone(), Instant::now());
            self.released.notify_waiters();
        }
        let with_newest_call = |actor: &ActorId| {
            Some((actor.clone(), table.actors.get(actor)?.get(&worker)?.newest_call))
        };
        table.recalled.keys().filter_map(with_newest_call).collect()
    }

    /// Waits until the worker is asked to release some routes, and returns them. Each recall is
    /// returned only once. If it is lost, the reply to the worker's next report repeats it.
    pub async fn next_recalls(&self, worker: u64) -> Vec<(ActorId, Millis)> {
        loop {
            let next_recall = self.recall_has_begun.notified();
            let recalls = self.table.lock().take_recalls(worker);
            if !recalls.is_empty() {
                return recalls;
            }
            next_recall.await;
        }
    }

    /// Notes that a passive request is being given a route to the actor.
    pub fn note_passive(&self, actor: &ActorId) {
        self.table.lock().last_passive.insert(actor.clone(), Instant::now());
    }

    /// Returns how much longer a passive request may be on its way to an actor whose routes have all
    /// been released.
    pub fn time_for_passive_requests(&self, actor: &ActorId) -> Duration {
        let last = self.table.lock().last_passive.get(actor).copied();
        last.map_or(Duration::ZERO, |last| {
            ms(timing::COMMIT_TO_SUSPEND).saturating_sub(last.elapsed())
        })
    }

    /// Starts recalling the actor's routes. Returns `None` if one is with a caller that cannot be
    /// asked, since holding new requests early would then gain nothing.
    pub fn recall<'a>(&'a self, actor: &'a ActorId) -> Option<Recall<'a>> {
        let mut table = self.table.lock();
        let can_ask = table.actors.get(actor).is_none_or(|workers| !workers.contains_key(&UNNAMED));
        if !can_ask || table.recalled.contains_key(actor) {
            return None;
        }
        table.recalled.insert(actor.clone(), BTreeSet::new());
        self.recall_has_begun.notify_waiters();
        Some(Recall { route_users: self, actor })
    }

    /// Returns whether the actor's routes are being recalled.
    pub fn is_recalled(&self, actor: &ActorId) -> bool {
        self.table.lock().recalled.contains_key(actor)
    }

    /// Returns how far the workers have got with releasing the actor's routes.
    pub fn releases(&self, actor: &ActorId) -> Releases {
        let (mut table, now) = (self.table.lock(), Instant::now());
        let Some(workers) = table.actors.get_mut(actor).filter(|workers| !workers.is_empty())
        else {
            return Releases::All;
        };
        let mut releases = Releases::Unanswered;
        for (connection, awaited_until) in workers.values_mut().flat_map(|one| &mut one.in_use) {
            // A stalled Envoy closes nothing, and a live one reports again on a new connection.
            if connection.is_cancelled() {
                *awaited_until = (*awaited_until).min(now + ms(timing::QUIET));
            }
            if now < *awaited_until {
                releases = Releases::StillInUse;
            }
        }
        releases
    }

    /// Forgets the users of an actor that has been put to sleep, whose routes have all ended.
    pub fn forget(&self, actor: &ActorId) {
        self.table.lock().actors.remove(actor);
    }

    /// Forgets the actors that are not awake, once every route to them must have ended.
    pub fn prune(&self, is_awake: impl Fn(&ActorId) -> bool) {
        let is_recent =
            |one: &RouteUser| one.last_heard.elapsed() < ms(timing::RELEASE_REMEMBERED_FOR);
        let mut table = self.table.lock();
        table.last_passive.retain(|_, last| last.elapsed() < ms(timing::COMMIT_TO_SUSPEND));
        table.actors.retain(|actor, workers| {
            workers.values().any(is_recent) || (!workers.is_empty() && is_awake(actor))
        });
    }
}

/// A recall of one actor's routes. Until it is dropped, no request gets a route to the actor.
pub struct Recall<'a> {
    route_users: &'a RouteUsers,
    actor: &'a ActorId,
}

impl Drop for Recall<'_> {
    fn drop(&mut self) {
        self.route_users.table.lock().recalled.remove(self.actor);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::time::advance;

    use super::*;
    use crate::testing::actor;

    fn releasing(worker: u64, covered: Millis) -> UseReport {
        UseReport { worker, released: vec![(actor("a"), covered)], ..UseReport::default() }
    }

    #[tokio::test(start_paused = true)]
    async fn a_release_counts_only_if_it_covers_the_newest_route() {
        let (route_users, a) = (RouteUsers::default(), actor("a"));
        for (worker, sent) in [(1, 20), (1, 10), (2, 5)] {
            assert!(route_users.add(&a, WorkerCall { worker, sent }));
        }
        let recall = route_users.recall(&a);
        assert!(!route_users.add(&a, WorkerCall { worker: 3, sent: 30 }));
        assert_eq!(route_users.note_report(&releasing(1, 10)), [(a.clone(), 20)]);
        assert_eq!(route_users.note_report(&releasing(1, 20)), []);
        assert_eq!(route_users.releases(&a), Releases::Unanswered);
        route_users.note_report(&releasing(2, 5));
        assert_eq!(route_users.releases(&a), Releases::All);

        drop(recall);
        assert!(route_users.add(&a, WorkerCall::default()) && route_users.recall(&a).is_none());
        route_users.note_report(&releasing(UNNAMED, 99));
        assert_eq!(route_users.releases(&a), Releases::Unanswered);
    }

    #[tokio::test(start_paused = true)]
    async fn a_waiting_worker_hears_of_its_own_recall_at_once_and_only_once() {
        let (route_users, a) = (RouteUsers::default(), actor("a"));
        route_users.add(&a, WorkerCall { worker: 1, sent: 20 });
        let [mut own, mut other] = [1, 2].map(|worker| Box::pin(route_users.next_recalls(worker)));
        assert_eq!([(&mut own).now_or_never(), (&mut other).now_or_never()], [None, None]);
        let _recall = route_users.recall(&a);
        assert_eq!([own.now_or_never(), other.now_or_never()], [Some(vec![(a.clone(), 20)]), None]);
        assert_eq!(route_users.next_recalls(1).now_or_never(), None);
    }

    #[tokio::test(start_paused = true)]
    async fn passive_requests_get_their_time_after_a_release_and_after_a_route() {
        let (route_users, a) = (RouteUsers::default(), actor("a"));
        route_users.add(&a, WorkerCall { worker: 1, sent: 20 });
        route_users.note_report(&releasing(1, 20));
        advance(ms(30)).await;
        assert_eq!(route_users.time_for_passive_requests(&a), ms(timing::COMMIT_TO_SUSPEND - 30));
        advance(ms(timing::COMMIT_TO_SUSPEND)).await;
        assert_eq!(route_users.time_for_passive_requests(&a), Duration::ZERO);
        route_users.note_passive(&a);
        assert_eq!(route_users.time_for_passive_requests(&a), ms(timing::COMMIT_TO_SUSPEND));
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_worker_is_waited_for_until_it_has_gone_or_the_timeout() {
        for (has_gone, time) in [(false, timing::SILENT_WORKER_TIMEOUT), (true, timing::QUIET)] {
            let (route_users, a) = (RouteUsers::default(), actor("a"));
            let report = UseReport { worker: 1, used: vec![a.clone()], ..UseReport::default() };
            route_users.note_report(&report);
            has_gone.then(|| report.connection.cancel());
            for (step, expected) in [
                (0, Releases::StillInUse),
                (time - 1, Releases::StillInUse),
                (1, Releases::Unanswered),
            ] {
                advance(ms(step)).await;
                assert_eq!(route_users.releases(&a), expected);
            }
        }
    }
}
