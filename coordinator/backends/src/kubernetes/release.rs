//! This module hands a workload back once Rouse no longer manages it, as when its Service has lost
//! the label. It undoes Rouse's last scale-down, and deletes the workload's note.
//!
//! The discovery says which workloads are managed. Every replica releases those that are not, and
//! only one of them can succeed, since each write names the version that it requires.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, stream};
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::{
    KubernetesBackend,
    api::ApiError,
    notes::{Note, NotePhase, Versioned},
    workload::{Scale, Workload},
};

/// A workload is released only once it has been unmanaged for this long, so that deleting or
/// replacing a Service together with its workload starts no pod.
const GRACE: Duration = Duration::from_secs(2);
/// A released workload is watched for this long, in case another replica was about to scale it down.
const WATCHED_FOR: Duration = Duration::from_secs(60);
const INTERVAL: Duration = Duration::from_millis(250);
const RETRY_PAUSE: Duration = Duration::from_secs(2);
const RELEASES_AT_ONCE: usize = 8;

/// The workloads that Rouse manages, and those that it may still have to release.
#[derive(Default)]
pub struct Departures {
    /// Every workload of the discovery's last round, by uid, and whether it was managed then.
    known: HashMap<String, (Arc<Workload>, bool)>,
    leaving: HashMap<String, Departure>,
}

/// One workload that Rouse has stopped managing.
struct Departure {
    workload: Arc<Workload>,
    since: Instant,
    next_try: Instant,
    /// The result of the last release that worked, with the workload's version at that time.
    last: Option<(Release, String)>,
}

impl Departure {
    /// Returns whether the workload has to be released, given its scale by the cache. That is so at
    /// first, and again if a late scale-down may have arrived since.
    fn is_due(&self, scale: &Scale) -> bool {
        match &self.last {
            None => true,
            Some((_, version)) if *version == scale.version => false,
            Some((release, _)) => *release == Release::Undecided || scale.replicas == 0,
        }
    }

    /// Returns whether nothing more can come of the workload's last release.
    fn is_over(&self) -> bool {
        self.since.elapsed() >= WATCHED_FOR
            && self.last.as_ref().is_some_and(|(release, _)| *release != Release::Undecided)
    }
}

/// What has come of releasing a workload.
#[derive(Clone, Copy, PartialEq)]
pub enum Release {
    /// Rouse had scaled it to zero, and it has this many replicas again.
    ScaledUp(i32),
    /// It needed no change, or it has gone.
    Unchanged,
    /// A scale-down may still be on its way, so the note is kept until the workload changes.
    Undecided,
}

impl Departures {
    /// Takes in a round of the discovery. `managed` has the uid of each workload that is managed.
    pub fn update(&mut self, workloads: &[Arc<Workload>], managed: &HashSet<String>) {
        let now = workloads
            .iter()
            .map(|one| (one.uid.clone(), (one.clone(), managed.contains(&one.uid))));
        let before = std::mem::replace(&mut self.known, now.collect());
        // A workload that is first seen at zero may have lost its label while no coordinator ran.
        let unseen =
            workloads.iter().filter(|one| one.replicas == 0 && !before.contains_key(&one.uid));
        let once_managed =
            before.values().filter(|(_, was_managed)| *was_managed).map(|(one, _)| one);
        for workload in unseen.chain(once_managed).filter(|one| !managed.contains(&one.uid)) {
            let (workload, since) = (workload.clone(), Instant::now());
            self.leaving.insert(
                workload.uid.clone(),
                Departure { workload, since, next_try: since + GRACE, last: None },
            );
        }
        self.leaving.retain(|uid, _| !managed.contains(uid));
    }
}

impl KubernetesBackend {
    /// Releases each workload that has become unmanaged, for as long as the coordinator runs.
    pub(super) async fn keep_releasing(self: Arc<Self>) {
        loop {
            sleep(INTERVAL).await;
            let releases = self
                .due_departures()
                .into_iter()
                .map(|(workload, version)| self.try_release(workload, version));
            let releases: Vec<_> = releases.collect();
            stream::iter(releases).buffer_unordered(RELEASES_AT_ONCE).collect::<()>().await;
        }
    }

    /// Returns the workloads to release now, each with its version, or with `None` if it has been
    /// deleted. It forgets those that are done.
    fn due_departures(&self) -> Vec<(Arc<Workload>, Option<String>)> {
        let (cache, mut due) = (self.cache.borrow(), Vec::new());
        self.departures.lock().leaving.retain(|_, departure| {
            let scale = cache.latest(&departure.workload).map(|now| now.scale());
            if scale.as_ref().is_some_and(|scale| !departure.is_due(scale)) {
                return !departure.is_over();
            }
            // Deleting the note of a workload that has gone takes no rights in its namespace.
            let can_act = scale.is_none() || cache.outage(&departure.workload.namespace).is_none();
            if can_act && departure.next_try <= Instant::now() {
                departure.next_try = Instant::now() + RETRY_PAUSE;
                due.push((departure.workload.clone(), scale.map(|scale| scale.version)));
            }
            true
        });
        due
    }

    async fn try_release(&self, workload: Arc<Workload>, version: Option<String>) {
        let result = match version {
            Some(version) => self.release(&workload).await.map(|release| {
                if let Some(departure) = self.departures.lock().leaving.get_mut(&workload.uid) {
                    departure.last = Some((release, version));
                }
            }),
            None => self
                .forget(&workload)
                .await
                .map(|()| _ = self.departures.lock().leaving.remove(&workload.uid)),
        };
        if let Some(error) = result.err().filter(|error| !error.is_conflict()) {
            let cause = format!("{}/{workload}: {}", workload.namespace, error.cause);
            warn!(cause, "cannot hand back a workload that Rouse no longer manages");
        }
    }

    /// Gives a workload the replicas that it had before Rouse scaled it to zero, and deletes its note.
    /// A workload stays at zero if Rouse has not put it to sleep since it last woke it.
    pub(super) async fn release(&self, workload: &Workload) -> Result<Release, ApiError> {
        let note = self.read_note(workload).await?;
        if !note.exists() {
            return Ok(Release::Unchanged);
        }
        let (scale, mut release) = (workload.read_scale(&self.client).await?, Release::Unchanged);
        if note.value.phase == (NotePhase::Stopping { version: scale.version.clone() }) {
            return Ok(Release::Undecided);
        }
        if scale.replicas == 0 && note.value.phase != NotePhase::Awake {
            let replicas = note.value.replicas.max(1);
            workload.rescale(&self.client, &scale, replicas).await?;
            let told = format!("Scaled from 0 to {replicas}, since Rouse no longer manages it");
            self.record_event(workload, "Normal", "Released", told);
            release = Release::ScaledUp(replicas);
        }
        self.delete(&note).await.map(|()| release)
    }

    /// Deletes a workload's note, and changes nothing else.
    async fn forget(&self, workload: &Workload) -> Result<(), ApiError> {
        self.delete(&Versioned::<Note>::absent(&workload.uid)).await
    }
}
