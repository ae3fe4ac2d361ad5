//! This module keeps a cache of the daemon's containers. It lists them once, and then inspects each
//! container that an event names.
//!
//! Docker gives a stopped container's address to another, so `Daemon::container`, on which routes
//! rest, answers nothing from the cache while the cache may be behind.

use std::{
    collections::{HashMap, HashSet},
    convert::Infallible,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, bail};
use bollard::{
    errors::Error,
    models::{EventMessage, EventMessageTypeEnum},
    query_parameters::{EventsOptions, ListContainersOptions},
};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use rouse_core::Failure;
use rouse_proto::Backoff;
use tokio::{
    sync::watch,
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};
use tracing::warn;

use super::{Container, ContainerState, Daemon, daemon::READ_TIMEOUT};

/// The events that Rouse follows.
const EVENTS: [&str; 10] = [
    "create",
    "start",
    "kill",
    "die",
    "pause",
    "unpause",
    "rename",
    "destroy",
    "connect",
    "disconnect",
];
/// Events are asked for from this long before a listing, in case the daemon's clock is behind.
const OVERLAP: Duration = Duration::from_secs(10);
const INSPECTED_AT_ONCE: usize = 8;
/// How long a listing waits for the inspection of one container, which then goes on in the
/// background.
const LISTING_INSPECTION_WAIT: Duration = Duration::from_secs(2);
/// How long a burst of lookups shares one inspection. The time is far less than a start takes.
const CONFIRMED_FOR: Duration = Duration::from_millis(20);
/// How long an event may take to arrive after its change has been seen, before it is taken to be
/// lost.
const EVENT_TIMEOUT: Duration = Duration::from_secs(2);
const RETRIES: Backoff = Backoff::between_millis(200, 10_000);

/// The last known description of each container, and which of those may be out of date.
#[derive(Default)]
pub struct ContainerCache {
    /// The containers, by id.
    containers: HashMap<String, Arc<Container>>,
    ids_by_name: HashMap<String, String>,
    /// The ids of the containers that may have changed, each with the number of its latest
    /// inspection. The result of any earlier inspection is discarded.
    stale: HashMap<String, u64>,
    /// The number of inspections that have been begun.
    inspections: u64,
    /// Why Docker's events are not arriving, or `None` while they are.
    outage: Option<String>,
}

impl ContainerCache {
    fn get(&self, name_or_id: &str) -> Option<&Arc<Container>> {
        let by_name = || self.containers.get(self.ids_by_name.get(name_or_id)?);
        self.containers.get(name_or_id).or_else(by_name)
    }

    /// Returns whether the cache is up to date on this container. A name that it does not know
    /// could belong to any container that is still being inspected.
    fn is_current(&self, name_or_id: &str) -> bool {
        self.get(name_or_id).map_or(self.stale.is_empty(), |one| !self.stale.contains_key(&one.id))
    }

    /// Stores a container's description, or its absence, and returns the one before.
    fn put(&mut self, id: &str, container: Option<Container>) -> Option<Arc<Container>> {
        self.stale.remove(id);
        let old = self.containers.remove(id);
        if let Some(old) = &old
            && self.ids_by_name.get(&old.name) == Some(&old.id)
        {
            self.ids_by_name.remove(&old.name);
        }
        if let Some(new) = container {
            self.ids_by_name.insert(new.name.clone(), id.into());
            self.containers.insert(id.into(), Arc::new(new));
        }
        old
    }
}

impl Daemon {
    /// Returns the container's current description, or `None` if there is no such container. An
    /// event stream can stay open and carry nothing, so a container that seems to run is checked
    /// with the daemon: its address may have gone to another.
    pub async fn container(&self, name_or_id: &str) -> Result<Option<Arc<Container>>, Failure> {
        match self.cached(name_or_id).await? {
            Some(known)
                if known.state != ContainerState::Stopped && !self.confirms(&known).await? =>
            {
                self.disagreement.notify_one();
                self.refresh(&known.id).await;
                self.cached(name_or_id).await
            }
            known => Ok(known),
        }
    }

    /// Returns whether the daemon describes the container as the cache does.
    async fn confirms(&self, known: &Container) -> Result<bool, Failure> {
        let (asked, is_fresh) = (Instant::now(), |at: &Instant| at.elapsed() < CONFIRMED_FOR);
        if self.confirmed.lock().get(&known.id).is_some_and(is_fresh) {
            return Ok(true);
        }
        let described = self.describe(&known.id).await;
        let described = described.map_err(|error| {
            Failure::unavailable(format!("cannot inspect its container: {error:#}"))
        })?;
        let agrees = described.as_ref() == Some(known);
        let mut confirmed = self.confirmed.lock();
        confirmed.retain(|_, at| is_fresh(at));
        confirmed.extend(agrees.then(|| (known.id.clone(), asked)));
        Ok(agrees)
    }

    /// Asks the daemon to describe a container, and returns `None` if it has no such container.
    async fn describe(&self, id: &str) -> anyhow::Result<Option<Container>> {
        match timeout(READ_TIMEOUT, self.client.inspect_container(id, None)).await? {
            Err(Error::DockerResponseServerError { status_code: 404, .. }) => Ok(None),
            found => Ok(Some(found?.into())),
        }
    }

    /// Reads a container from the cache, once any inspection that an event has caused has ended.
    /// The read fails while Docker's events are not arriving.
    async fn cached(&self, name_or_id: &str) -> Result<Option<Arc<Container>>, Failure> {
        let mut changes = self.cache.subscribe();
        let cache =
            changes.wait_for(|cache| cache.outage.is_some() || cache.is_current(name_or_id)).await;
        let cache = cache.map_err(|error| Failure::unavailable(error.to_string()))?;
        match &cache.outage {
            Some(cause) => Err(Failure::unavailable(cause)),
            None => Ok(cache.get(name_or_id).cloned()),
        }
    }

    /// Returns the cached description of a container at once, even if it may be out of date.
    pub fn last_known(&self, name_or_id: &str) -> Option<Arc<Container>> {
        self.cache.borrow().get(name_or_id).cloned()
    }

    /// Returns the cached description of every container, running or not.
    pub fn containers(&self) -> Vec<Arc<Container>> {
        self.cache.borrow().containers.values().cloned().collect()
    }

    /// Returns a receiver that is told whenever the cache changes.
    pub fn changes(&self) -> watch::Receiver<ContainerCache> {
        self.cache.subscribe()
    }

    /// Fills the cache, and spawns the task that keeps it current. If the event stream fails later,
    /// that task lists the containers again and reopens it.
    pub(super) async fn start_following(self: &Arc<Self>) -> anyhow::Result<()> {
        let mut listed = Ok(self.list().await?);
        let this = self.clone();
        tokio::spawn(async move {
            loop {
                let Err(error) = async { this.follow(listed?).await }.await;
                let cause = format!("Docker's events have stopped: {error:#}");
                warn!(cause, "requests for containers wait");
                this.cache.send_modify(|cache| cache.outage = Some(cause));
                // The pause does not grow, since requests wait and the daemon is on this machine.
                sleep(RETRIES.pause(0)).await;
                listed = this.list().await;
            }
        });
        Ok(())
    }

    /// Inspects every container that the daemon or the cache has, and returns the time at which the
    /// listing began.
    async fn list(self: &Arc<Self>) -> anyhow::Result<SystemTime> {
        let (began, options) =
            (SystemTime::now(), ListContainersOptions { all: true, ..Default::default() });
        let listed = timeout(READ_TIMEOUT, self.client.list_containers(Some(options))).await??;
        // The events that the daemon still has may show a stop that began before Rouse listened. To
        // the daemon a time of zero means no past events, so a moment after that is given.
        let past = self
            .events(UNIX_EPOCH + OVERLAP, Some(began))
            .try_filter_map(async |event| Ok(self.note(&event)));
        let past = timeout(LISTING_INSPECTION_WAIT, past.try_collect::<Vec<_>>()).await;
        let mut ids: HashSet<_> = listed.into_iter().filter_map(|one| one.id).collect();
        ids.extend(self.cache.borrow().containers.keys().cloned());
        let past = past.into_iter().flatten().flatten();
        past.filter(|id| !ids.contains(id))
            .for_each(|id| self.recent.lock().note_removal(&id, None));
        // A container that cannot be inspected stays marked as stale, and holds up no other.
        let inspect =
            async |id| drop(timeout(LISTING_INSPECTION_WAIT, self.spawn_inspection(id)).await);
        stream::iter(ids).for_each_concurrent(INSPECTED_AT_ONCE, inspect).await;
        Ok(began)
    }

    /// Inspects each container that an event names, from just before `listed` until the stream
    /// fails.
    async fn follow(self: &Arc<Self>, listed: SystemTime) -> anyhow::Result<Infallible> {
        let mut events = self.events(listed - OVERLAP, None);
        self.cache.send_modify(|cache| cache.outage = None);
        let mut last_event = Instant::now();
        loop {
            let event = tokio::select! {
                biased;
                event = events.try_next() => event?.context("the stream ended")?,
                () = self.until_events_are_missed(last_event) => bail!("a change came with no event"),
            };
            last_event = Instant::now();
            // A signal changes nothing that an inspection would show.
            if let Some(id) = self.note(&event).filter(|_| event.action.as_deref() != Some("kill"))
            {
                // The inspection gets a task of its own, because the daemon does not describe a
                // container while it is starting it.
                self.spawn_inspection(id);
            }
        }
    }

    /// Returns the daemon's events about containers from `since` on. Without `until`, the stream
    /// stays open for new ones.
    fn events(
        &self,
        since: SystemTime,
        until: Option<SystemTime>,
    ) -> impl Stream<Item = Result<EventMessage, Error>> + use<> {
        let filters =
            [("type", &["container", "network"][..]), ("event", &EVENTS)].map(|(key, values)| {
                (key.to_owned(), values.iter().map(ToString::to_string).collect())
            });
        let stamp = |time: SystemTime| {
            format!("{:.3}", time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64())
        };
        let options = EventsOptions {
            since: Some(stamp(since)),
            until: until.map(stamp),
            filters: Some(filters.into()),
        };
        self.client.events(Some(options))
    }

    /// Takes note of an event, and returns the id of the container that it is about.
    fn note(&self, event: &EventMessage) -> Option<String> {
        let subject = event.actor.as_ref()?;
        if event.typ == Some(EventMessageTypeEnum::NETWORK) {
            return subject.attributes.as_ref()?.get("container").cloned();
        }
        subject.id.clone().inspect(|id| self.recent.lock().note_event(id, event))
    }

    /// Returns once the daemon has shown a change whose event is overdue.
    async fn until_events_are_missed(&self, last_event: Instant) {
        loop {
            self.disagreement.notified().await;
            // A recent event may well be the one for that change, so only a quiet stream is
            // suspect.
            if last_event.elapsed() > EVENT_TIMEOUT {
                return sleep(EVENT_TIMEOUT).await;
            }
        }
    }

    fn spawn_inspection(self: &Arc<Self>, id: String) -> JoinHandle<()> {
        let (this, number) = (self.clone(), self.mark_stale(&id));
        tokio::spawn(async move { this.inspect(&id, number).await })
    }

    /// Inspects a container again, and returns once the cache has the answer or a later inspection
    /// has begun.
    pub(super) async fn refresh(&self, id: &str) {
        self.inspect(id, self.mark_stale(id)).await;
    }

    /// Marks a container as stale, and returns the number of the inspection that can clear the
    /// mark.
    fn mark_stale(&self, id: &str) -> u64 {
        let mut number = 0;
        // Nobody waits for a container to become stale, so no receiver is told.
        self.cache.send_if_modified(|cache| {
            cache.inspections += 1;
            number = cache.inspections;
            cache.stale.insert(id.into(), number);
            false
        });
        number
    }

    /// Inspects a container and stores the result. It retries until it has an answer, or a later
    /// inspection of the same container has begun.
    async fn inspect(&self, id: &str, number: u64) {
        let counts = |cache: &ContainerCache| cache.stale.get(id) == Some(&number);
        let mut failures = 0;
        while counts(&self.cache.borrow()) {
            let found = match self.describe(id).await {
                Ok(found) => found,
                Err(error) => {
                    warn!(id, cause = format!("{error:#}"), "cannot inspect a container");
                    sleep(RETRIES.pause(failures)).await;
                    failures += 1;
                    continue;
                }
            };
            let store = |cache: &mut ContainerCache| match found {
                Some(found) => _ = cache.put(id, Some(found)),
                None => self.recent.lock().note_removal(id, cache.put(id, None)),
            };
            self.cache.send_if_modified(|cache| counts(cache).then(|| store(cache)).is_some());
        }
    }
}
