//! This module keeps what a worker has to tell the coordinators about each actor: that the actor is
//! in use, or that the worker has released its routes to it. Each fact is kept until a coordinator
//! has stored it.
//!
//! `worker::reporting` feeds this table and sends its batches. The native module's workers share
//! the table under a lock, so a request with a cached route goes into a [`UseCounter`] instead,
//! which the table reads before each decision. The simulation runs this same file.

use std::sync::Arc;

use rouse_proto::{
    ActorId, Backoff,
    timing::{Millis, QUIET, RELEASE_REMEMBERED_FOR, REPORT_PERIOD, REPORT_TIMEOUT, millis},
};

use crate::{
    tables::HashMap,
    use_counter::{AfterReading, UseCounter},
};

const RETRIES: Backoff = Backoff::between_millis(25, REPORT_PERIOD);
/// A batch is full at this size, which is well below the largest message that a coordinator takes.
const BATCH_BYTES: usize = 11_500;
/// A release takes at most this many bytes of a message, besides the actor's id.
const RELEASE_BYTES: usize = 18;
/// A fact that no coordinator has stored after this long is dropped, so that the table has a bound.
const LONGEST_UNHEARD: Millis = 3_600_000;
/// An actor's counters are closed once they have gone unused for this long, so that an idle worker
/// has nothing left to do.
const COUNTERS_KEPT_FOR: Millis = 5000;

/// The table of the actors that this worker uses or has routes to.
#[derive(Default)]
pub struct Activity {
    actors: HashMap<ActorId, ActorUse>,
    /// Each actor's `first_good_call` from its last release, and when that may be forgotten.
    past_releases: HashMap<ActorId, (Millis, Millis)>,
    /// The number of times that reports have been made. Uses are dated by this count, which spares
    /// a look at the clock.
    round: u64,
    next_report: Millis,
    /// The number of reports in a row that were lost, which sets the backoff.
    failures: u32,
    /// Whether the worker holds a recallable route, as far as the last reports and routes show.
    holds_routes: bool,
    /// The earliest time of the next call to `AwaitRecall`.
    next_recall_wait: Millis,
}

/// What the worker has open to one actor, and what it has yet to report about that.
#[derive(Default)]
struct ActorUse {
    /// The number of requests that have been sent on and have not ended, apart from those in
    /// `counters`.
    sent: u32,
    /// The counters that are open, or still have requests.
    counters: Vec<Arc<UseCounter>>,
    /// The number of requests that were open in `counters` at their last reading.
    counted: u32,
    /// The last time at which a counter was made, or was seen to have been used.
    last_counted: Millis,
    /// The number of open replays. Each stands in for a sent request, which does not count as open
    /// while its replay is held.
    replays: u32,
    /// The time since which requests have been open without a break, as far as is known.
    open_since: Millis,
    /// The first round that covers the last use. It is `None` once a coordinator has stored that
    /// use.
    unheard: Option<u64>,
    /// Whether Rouse manages the actor's sleep, as the route of its last request said.
    is_managed: bool,
    /// The recallable routes that no coordinator has yet heard are released.
    held_routes: Option<HeldRoutes>,
    /// A route from a call that was sent before this time has been released, and must not be used.
    first_good_call: Millis,
    /// Whether a coordinator has recalled the routes, and has yet to be told of their release.
    is_recalled: bool,
    /// No route is released before this time, because a quiet tunnel has lately had data.
    talks_until: Millis,
}

/// A summary of the recallable routes that the worker has to one actor.
#[derive(Clone, Copy, Default)]
struct HeldRoutes {
    /// The time when the newest call that brought one of the routes was sent.
    newest_call: Millis,
    /// The time when the last of the routes leaves the cache.
    cached_until: Millis,
}

impl ActorUse {
    fn is_open(&self) -> bool {
        self.sent + self.counted > self.replays
    }

    fn is_needed(&self) -> bool {
        self.sent + self.replays > 0 || self.held_routes.is_some() || !self.counters.is_empty()
    }

    /// Reads the counters into this entry. Any use that they show goes into the reports from `round`
    /// on. A route's counters must be closed before its release, or a request could still begin on it.
    fn read_counters(&mut self, after: AfterReading, round: u64, now: Millis) {
        let is_unused = now >= self.last_counted + COUNTERS_KEPT_FOR;
        let mut has_stayed_in_use = self.sent > 0;
        self.counted = 0;
        self.counters.retain(|counter| {
            let is_spent = is_unused || Arc::strong_count(counter) == 1;
            let reading = counter.read(match after {
                AfterReading::StayOpen if is_spent => AfterReading::Close,
                after => after,
            });
            if reading.was_used {
                (self.unheard, self.last_counted) = (Some(round), now);
                self.is_managed |= counter.is_managed;
            }
            self.counted += reading.open;
            has_stayed_in_use |= reading.has_stayed_in_use;
            reading.open > 0 || !reading.is_closed
        });
        if !has_stayed_in_use {
            self.open_since = now;
        }
    }
}

/// The content of one report.
#[derive(Default)]
pub struct Batch {
    /// The actors that have been in use.
    pub actors: Vec<ActorId>,
    /// The actors whose routes are released, each with the time of the newest call that the release
    /// covers.
    pub released: Vec<(ActorId, Millis)>,
    round: u64,
    bytes: usize,
}

/// One stream's part in its actor's use. The owner must give it to [`Activity::end`] when the
/// stream ends.
pub enum OpenStream {
    /// The stream is counted in the table itself.
    Listed {
        /// The actor that the stream is for.
        actor: ActorId,
        /// Whether the stream has been sent on, and is not just a replay that is held.
        is_sent: bool,
        /// Whether the stream is a replay.
        is_replay: bool,
    },
    /// The stream is in this counter. The owner may end it there, and then needs the table only if
    /// [`UseCounter::end`] says so.
    Counted(Arc<UseCounter>),
}

impl OpenStream {
    /// Notes a request in its route's counter. Returns `None` if the counter has been closed.
    pub fn counted(counter: &Arc<UseCounter>) -> Option<Self> {
        counter.begin().then(|| Self::Counted(counter.clone()))
    }
}

/// What is known of the route that a request is about to be sent on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RouteOrigin {
    /// The time when the call that brought the route was sent.
    pub called: Millis,
    /// Whether Rouse puts the actor to sleep, and so has to hear of its use.
    pub is_managed: bool,
}

impl Activity {
    /// Notes a replay that has just arrived at the internal listener.
    pub fn begin_replay(&mut self, actor: &ActorId, now: Millis) -> OpenStream {
        self.enter(actor, now).replays += 1;
        OpenStream::Listed { actor: actor.clone(), is_sent: false, is_replay: true }
    }

    /// Notes a request that is about to be sent on. Returns `None` if its route has been released,
    /// in which case the request has to ask for another.
    pub fn send(
        &mut self,
        actor: &ActorId,
        is_replay: bool,
        route: RouteOrigin,
        now: Millis,
    ) -> Option<OpenStream> {
        let unheard = Some(self.round + 1);
        let entry = match self.actors.get_mut(actor) {
            Some(entry) if route.called < entry.first_good_call => return None,
            Some(entry) => entry,
            None => (!self.is_released(actor, route.called)).then(|| self.enter(actor, now))?,
        };
        if entry.sent + entry.counted == 0 {
            entry.open_since = now;
        }
        (entry.sent, entry.unheard, entry.is_managed) = (entry.sent + 1, unheard, route.is_managed);
        Some(OpenStream::Listed { actor: actor.clone(), is_sent: true, is_replay })
    }

    /// Returns a new counter, which stands in for [`Self::send`] on this route until it is closed.
    /// Returns `None` if the route has been released.
    #[cold]
    pub fn counter(
        &mut self,
        actor: &ActorId,
        route: RouteOrigin,
        now: Millis,
    ) -> Option<Arc<UseCounter>> {
        let entry = self.enter(actor, now);
        if route.called < entry.first_good_call {
            return None;
        }
        let counter = Arc::new(UseCounter::new(route.is_managed));
        (entry.is_managed, entry.last_counted) = (route.is_managed, now);
        entry.counters.push(counter.clone());
        Some(counter)
    }

    /// Notes a request that has no route from a coordinator. It fails open, or had passed before its
    /// destination became an actor, or stands for the actor's open tunnels.
    #[cold]
    pub fn send_unrouted(&mut self, actor: &ActorId, now: Millis) -> OpenStream {
        let unheard = Some(self.round + 1);
        let entry = self.enter(actor, now);
        (entry.sent, entry.unheard) = (entry.sent + 1, unheard);
        OpenStream::Listed { actor: actor.clone(), is_sent: true, is_replay: false }
    }

    /// Notes that data has passed through a tunnel that does not count as open. That is a use, and it
    /// holds off a requested sleep for as long as it would hold off a commit.
    pub fn note_data(&mut self, actor: &ActorId, now: Millis) {
        let unheard = Some(self.round + 1);
        let entry = self.enter(actor, now);
        (entry.unheard, entry.is_managed, entry.talks_until) = (unheard, true, now + QUIET);
        // A coordinator that has heard of a use waits for a release, whether or not it gave a route.
        let newest_call = entry.first_good_call.saturating_sub(1);
        entry.held_routes.get_or_insert(HeldRoutes { newest_call, cached_until: now });
    }

    /// Notes that a stream has ended.
    pub fn end(&mut self, stream: &OpenStream) {
        let (actor, is_sent, is_replay) = match stream {
            OpenStream::Listed { actor, is_sent, is_replay } => (actor, *is_sent, *is_replay),
            OpenStream::Counted(counter) if counter.end() => return self.report_at_once(),
            OpenStream::Counted(_) => return,
        };
        let Some(entry) = self.actors.get_mut(actor) else { return };
        if entry.is_open() {
            entry.unheard = Some(self.round + 1);
        }
        entry.sent = entry.sent.saturating_sub(is_sent.into());
        entry.replays = entry.replays.saturating_sub(is_replay.into());
        if entry.is_recalled && is_sent && entry.sent <= entry.replays {
            self.report_at_once();
        } else if !entry.is_managed && !entry.is_needed() {
            self.actors.remove(actor);
        }
    }

    /// Makes the next reports due now, because a coordinator is waiting for a release.
    pub fn report_at_once(&mut self) {
        self.next_report = 0;
    }

    /// Returns whether a route from a call that was sent at this time has been released already.
    pub fn is_released(&self, actor: &ActorId, called: Millis) -> bool {
        self.past_releases.get(actor).is_some_and(|(first_good_call, _)| called < *first_good_call)
    }

    /// Notes a recallable route, which is released once it has left the cache and nothing is open.
    #[cold]
    pub fn hold_route(
        &mut self,
        actor: &ActorId,
        called: Millis,
        cached_until: Millis,
        now: Millis,
    ) {
        self.holds_routes = true;
        let entry = self.enter(actor, now);
        // A route that is newer than a recall shows that the drain has been given up.
        entry.is_recalled &= called < entry.first_good_call;
        let held = entry.held_routes.get_or_insert_default();
        held.newest_call = held.newest_call.max(called);
        held.cached_until = held.cached_until.max(cached_until).max(now);
    }

    /// Gives up the actor's routes at a coordinator's request, with any that are still on their
    /// way. Returns whether the caller has to remove the actor's routes from its cache.
    #[cold]
    pub fn recall(&mut self, actor: &ActorId, newest_call: Millis, now: Millis) -> bool {
        let next_round = self.round + 1;
        let entry = self.enter(actor, now);
        entry.read_counters(AfterReading::CloseAndAwait, next_round, now);
        entry.is_recalled = true;
        let held = entry.held_routes.get_or_insert_default();
        let is_news =
            held.cached_until > now || entry.first_good_call <= newest_call.max(held.newest_call);
        *held = HeldRoutes { newest_call: held.newest_call.max(newest_call), cached_until: now };
        entry.first_good_call = entry.first_good_call.max(held.newest_call + 1);
        let (first_good_call, can_answer) = (entry.first_good_call, is_news && !entry.is_open());
        self.past_releases.insert(actor.clone(), (first_good_call, now + RELEASE_REMEMBERED_FOR));
        if can_answer {
            self.report_at_once();
        }
        is_news
    }

    /// Returns when `reports` or `begin_recall_wait` next has work, if either has any.
    pub fn next_report(&self) -> Option<Millis> {
        let recall_wait = if self.holds_routes { self.next_recall_wait } else { Millis::MAX };
        (!self.actors.is_empty()).then_some(self.next_report.min(recall_wait))
    }

    /// Returns whether the caller has to call `AwaitRecall` now. One such call is kept open for as
    /// long as a recallable route is held, so that a recall need not wait for the next report.
    pub fn begin_recall_wait(&mut self, now: Millis) -> bool {
        let is_due = self.holds_routes && now >= self.next_recall_wait;
        if is_due {
            // The next call is made at this time even if the end of this one is never noted.
            self.next_recall_wait = now + REPORT_TIMEOUT + REPORT_PERIOD;
        }
        is_due
    }

    /// Notes the end of the call to `AwaitRecall` that was sent at the time `called`. A call that
    /// has brought nothing is not repeated at once, since it may have failed.
    pub fn end_recall_wait(&mut self, called: Millis, has_recalled: bool) {
        self.next_recall_wait = if has_recalled { called } else { called + REPORT_PERIOD };
    }

    /// Returns the reports to send now, if any are due. While a recallable route is held there is
    /// at least one, even if it is empty, because its reply repeats any recall that was lost.
    pub fn reports(&mut self, now: Millis) -> Vec<Batch> {
        if now < self.next_report {
            return Vec::new();
        }
        (self.round, self.next_report) = (self.round + 1, now + REPORT_PERIOD);
        let (round, mut full, mut holds_routes) = (self.round, Vec::new(), false);
        let mut batch = Batch { round, ..Batch::default() };
        self.past_releases.retain(|_, (_, remembered_until)| now < *remembered_until);
        self.actors.retain(|actor, entry| {
            let talks_until = entry.talks_until;
            let is_over = |held: &HeldRoutes| now >= held.cached_until.max(talks_until);
            let may_release = entry.held_routes.as_ref().is_some_and(is_over);
            let after = if may_release { AfterReading::Close } else { AfterReading::StayOpen };
            entry.read_counters(after, round, now);
            if entry.is_open() {
                entry.unheard = Some(round);
            }
            // An unmanaged actor's long stream is reported too, since sleep may be turned on while
            // the stream is open.
            let is_long = entry.is_open() && now >= entry.open_since + REPORT_PERIOD;
            if is_long || (entry.is_managed && entry.unheard.is_some()) {
                batch.actors.push(actor.clone());
                batch.bytes += actor.as_str().len() + 2;
                // A refused replay ends its outer request after a release, and that use needs a
                // release too.
                if let Some(newest_call) = entry.first_good_call.checked_sub(1) {
                    entry.held_routes.get_or_insert(HeldRoutes { newest_call, cached_until: now });
                }
            }
            holds_routes |= entry.held_routes.is_some();
            // The counters of the routes that are released here have been closed above.
            if let Some(held) = entry.held_routes.filter(|held| is_over(held) && !entry.is_open()) {
                entry.is_recalled = false;
                entry.first_good_call = entry.first_good_call.max(held.newest_call + 1);
                self.past_releases
                    .insert(actor.clone(), (entry.first_good_call, now + RELEASE_REMEMBERED_FOR));
                batch.released.push((actor.clone(), held.newest_call));
                batch.bytes += actor.as_str().len() + RELEASE_BYTES;
                entry.held_routes.take_if(|_| now >= held.cached_until + LONGEST_UNHEARD);
            }
            if batch.bytes > BATCH_BYTES {
                full.push(std::mem::replace(&mut batch, Batch { round, ..Batch::default() }));
            }
            let is_worth_telling = |since| round < since + LONGEST_UNHEARD / REPORT_PERIOD;
            entry.is_needed() || (entry.is_managed && entry.unheard.is_some_and(is_worth_telling))
        });
        self.holds_routes = holds_routes;
        full.extend((batch.bytes > 0 || holds_routes).then_some(batch));
        full
    }

    /// Notes that a coordinator has stored a report.
    pub fn note_stored(&mut self, batch: &Batch) {
        self.failures = 0;
        for (actor, covered) in &batch.released {
            let Some(entry) = self.actors.get_mut(actor) else { continue };
            entry.held_routes.take_if(|held| held.newest_call <= *covered);
        }
        for actor in batch.all_actors() {
            let Some(entry) = self.actors.get_mut(actor) else { continue };
            entry.unheard.take_if(|round| *round <= batch.round);
            if entry.unheard.is_none() && !entry.is_needed() {
                self.actors.remove(actor);
            }
        }
    }

    /// Notes that a report was not stored. The next try comes soon, and may reach another replica.
    pub fn note_lost(&mut self, batch: &Batch, now: Millis) {
        let is_managed = |actor| self.actors.get(actor).is_some_and(|entry| entry.is_managed);
        if batch.actors.iter().any(is_managed) {
            self.next_report = self.next_report.min(now + millis(RETRIES.pause(self.failures)));
            self.failures = self.failures.saturating_add(1);
        }
    }

    /// Returns the actor's entry, and makes one if there is none.
    #[cold]
    fn enter(&mut self, actor: &ActorId, now: Millis) -> &mut ActorUse {
        let first_good_call = self.past_releases.get(actor).map_or(0, |(first, _)| *first);
        let new = ActorUse { open_since: now, first_good_call, ..ActorUse::default() };
        self.actors.entry(actor.clone()).or_insert(new)
    }
}

impl Batch {
    fn all_actors(&self) -> impl Iterator<Item = &ActorId> {
        self.actors.iter().chain(self.released.iter().map(|(actor, _)| actor))
    }
}
