//! A copy of the daemon's containers. Addresses change hands, so nothing is answered from it
//! while it may be behind.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, bail};
use bollard::{
    errors::Error,
    query_parameters::{EventsOptions, ListContainersOptions},
};
use futures_util::{StreamExt, TryStreamExt, stream};
use rouse_core::backend::Failure;
use tokio::{
    sync::watch,
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};
use tracing::warn;

use super::{Container, Daemon, PATIENCE, State};

const EVENTS: [&str; 9] =
    ["create", "start", "die", "pause", "unpause", "rename", "destroy", "connect", "disconnect"];
/// Events are asked for from this long before a listing, in case the daemon's clock is behind.
const OVERLAP: Duration = Duration::from_secs(10);
const INSPECTED_AT_ONCE: usize = 8;
const LISTING_PATIENCE: Duration = Duration::from_secs(2);
/// A burst of lookups shares one inspection for this long, which is far less than a start takes.
const CONFIRMED_FOR: Duration = Duration::from_millis(20);
/// An event that is later than this, after its change has been seen, is taken to be lost.
const EVENT_PATIENCE: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Mirror {
    containers: HashMap<String, Arc<Container>>,
    ids_by_name: HashMap<String, String>,
    /// Those that have changed, each with the number of the one inspection that will count.
    doubts: HashMap<String, u64>,
    inspections: u64,
    /// Why events are not coming.
    outage: Option<String>,
}

impl Mirror {
    fn get(&self, name_or_id: &str) -> Option<&Arc<Container>> {
        self.containers
            .get(name_or_id)
            .or_else(|| self.containers.get(self.ids_by_name.get(name_or_id)?))
    }

    fn is_sure_of(&self, name_or_id: &str) -> bool {
        self.get(name_or_id)
            .map_or(self.doubts.is_empty(), |one| !self.doubts.contains_key(&one.id))
    }

    fn put(&mut self, id: &str, container: Option<Container>) {
        self.doubts.remove(id);
        if let Some(old) = self.containers.remove(id)
            && self.ids_by_name.get(&old.name) == Some(&old.id)
        {
            self.ids_by_name.remove(&old.name);
        }
        if let Some(new) = container {
            self.ids_by_name.insert(new.name.clone(), id.into());
            self.containers.insert(id.into(), Arc::new(new));
        }
    }
}

impl Daemon {
    /// Returns the container as it is now. An event stream can stay open and carry nothing, so one
    /// that seems to run is checked with the daemon: its address may have gone to another.
    pub async fn container(&self, name_or_id: &str) -> Result<Option<Arc<Container>>, Failure> {
        match self.mirrored(name_or_id).await? {
            Some(known) if known.state != State::Stopped && !self.confirms(&known).await? => {
                self.disagreement.notify_one();
                self.refresh(&known.id).await;
                self.mirrored(name_or_id).await
            }
            known => Ok(known),
        }
    }

    /// Returns whether the daemon describes the container as the mirror does.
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

    /// Asks the daemon. Returns `None` if it has no such container.
    async fn describe(&self, id: &str) -> anyhow::Result<Option<Container>> {
        match timeout(PATIENCE, self.client.inspect_container(id, None)).await? {
            Err(Error::DockerResponseServerError { status_code: 404, .. }) => Ok(None),
            found => Ok(Some(found?.into())),
        }
    }

    /// Reads the mirror, once any inspection that an event has caused has ended.
    async fn mirrored(&self, name_or_id: &str) -> Result<Option<Arc<Container>>, Failure> {
        let mut changes = self.mirror.subscribe();
        let mirror = changes
            .wait_for(|mirror| mirror.outage.is_some() || mirror.is_sure_of(name_or_id))
            .await;
        let mirror = mirror.map_err(|error| Failure::unavailable(error.to_string()))?;
        mirror.outage.as_ref().map_or_else(
            || Ok(mirror.get(name_or_id).cloned()),
            |cause| Err(Failure::unavailable(cause)),
        )
    }

    pub fn last_known(&self, name_or_id: &str) -> Option<Arc<Container>> {
        self.mirror.borrow().get(name_or_id).cloned()
    }

    pub fn containers(&self) -> Vec<Arc<Container>> {
        self.mirror.borrow().containers.values().cloned().collect()
    }

    pub fn changes(&self) -> watch::Receiver<Mirror> {
        self.mirror.subscribe()
    }

    pub(super) async fn start_following(self: &Arc<Self>) -> anyhow::Result<()> {
        let (this, mut listed) = (self.clone(), self.list().await);
        if listed.is_err() {
            return listed.map(drop);
        }
        tokio::spawn(async move {
            loop {
                let Err(error) = async { this.follow(listed?).await }.await;
                let cause = format!("Docker's events have stopped: {error:#}");
                warn!(cause, "requests for containers wait");
                this.mirror.send_modify(|mirror| mirror.outage = Some(cause));
                sleep(PAUSE).await;
                listed = this.list().await;
            }
        });
        Ok(())
    }

    /// Returns when it began.
    async fn list(self: &Arc<Self>) -> anyhow::Result<SystemTime> {
        let (began, options) =
            (SystemTime::now(), ListContainersOptions { all: true, ..Default::default() });
        let listed = timeout(PATIENCE, self.client.list_containers(Some(options))).await??;
        let mut ids: HashSet<_> = listed.into_iter().filter_map(|one| one.id).collect();
        ids.extend(self.mirror.borrow().containers.keys().cloned());
        // One that cannot be inspected stays in doubt, and holds up no other.
        let inspect = async |id| drop(timeout(LISTING_PATIENCE, self.inspect_apart(id)).await);
        stream::iter(ids).for_each_concurrent(INSPECTED_AT_ONCE, inspect).await;
        Ok(began)
    }

    async fn follow(
        self: &Arc<Self>,
        listed: SystemTime,
    ) -> anyhow::Result<std::convert::Infallible> {
        let since = Some((listed - OVERLAP).duration_since(UNIX_EPOCH)?.as_secs().to_string());
        let filters =
            [("type", &["container", "network"][..]), ("event", &EVENTS)].map(|(key, values)| {
                (key.to_owned(), values.iter().map(ToString::to_string).collect())
            });
        let mut events = self.client.events(Some(EventsOptions {
            since,
            until: None,
            filters: Some(filters.into()),
        }));
        self.mirror.send_modify(|mirror| mirror.outage = None);
        let mut last_event = Instant::now();
        loop {
            let event = tokio::select! {
                biased;
                event = events.try_next() => event?.context("the stream ended")?,
                () = self.until_events_are_missed(last_event) => bail!("a change came with no event"),
            };
            last_event = Instant::now();
            let subject = event.actor.context("an event has no subject")?;
            let is_of_network = event.typ == Some(bollard::models::EventMessageTypeEnum::NETWORK);
            let id = if is_of_network {
                subject.attributes.unwrap_or_default().remove("container")
            } else {
                subject.id
            };
            if let Some(id) = id {
                // Apart, because the daemon does not describe a container while it is starting it.
                self.inspect_apart(id);
            }
        }
    }

    /// Returns once the daemon has shown a change whose event is overdue.
    async fn until_events_are_missed(&self, last_event: Instant) {
        loop {
            self.disagreement.notified().await;
            // Otherwise the last event may well be the one for that change.
            if last_event.elapsed() > EVENT_PATIENCE {
                return sleep(EVENT_PATIENCE).await;
            }
        }
    }

    fn inspect_apart(self: &Arc<Self>, id: String) -> JoinHandle<()> {
        let (this, number) = (self.clone(), self.doubt(&id));
        tokio::spawn(async move { this.inspect(&id, number).await })
    }

    pub(super) async fn refresh(&self, id: &str) {
        self.inspect(id, self.doubt(id)).await;
    }

    fn doubt(&self, id: &str) -> u64 {
        let mut number = 0;
        // Nobody waits for this, so nobody is told.
        self.mirror.send_if_modified(|mirror| {
            mirror.inspections += 1;
            number = mirror.inspections;
            mirror.doubts.insert(id.into(), number);
            false
        });
        number
    }

    /// Tries until it has an answer, or a later one has begun.
    async fn inspect(&self, id: &str, number: u64) {
        let counts = |mirror: &Mirror| mirror.doubts.get(id) == Some(&number);
        let mut pause = PAUSE;
        while counts(&self.mirror.borrow()) {
            let found = match self.describe(id).await {
                Ok(found) => found,
                Err(error) => {
                    warn!(id, cause = format!("{error:#}"), "cannot inspect a container");
                    sleep(pause).await;
                    pause = PATIENCE.min(pause * 2);
                    continue;
                }
            };
            self.mirror
                .send_if_modified(|mirror| counts(mirror).then(|| mirror.put(id, found)).is_some());
        }
    }
}
