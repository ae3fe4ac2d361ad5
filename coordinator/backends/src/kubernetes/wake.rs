//! This module carries out the backend's `resume`. It scales a workload up, and waits until `route`
//! finds a pod that can serve or the start is plainly stuck.

use std::{
    ops::RangeInclusive,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use k8s_openapi::jiff::Timestamp;
use rouse_core::{Failure, Fault, NotReady, Route, wait_until_ready};
use rouse_proto::{ActorId, timing::Millis};

use tokio::time::timeout;

use super::{
    KubernetesBackend,
    api::ApiError,
    binding::Binding,
    notes::NotePhase,
    obstacle::PodObstacle,
    workload::{Workload, WorkloadKind},
};

/// How many times a scale-up is tried, if it keeps meeting conflicts.
const TRIES: usize = 5;
/// The shortest and the longest pause between two looks at a workload that is starting.
const PROBE_PAUSES: RangeInclusive<Millis> = 40..=500;
/// How long a resume waits before it reports a start that is stuck, such as one that finds no room
/// in the cluster. The wait also paces the retries that follow.
const WAIT_FOR_ROOM: Duration = Duration::from_millis(750);
/// How long a scale-up waits for the pods from before the sleep to be told to end.
const OLD_PODS_TIMEOUT: Duration = Duration::from_secs(5);

/// The words by which Kubernetes refuses a pod because a quota is full.
const FULL_QUOTA: &str = "exceeded quota";
/// While requests wait for a full quota, the workload's controller is made to try again this often.
const QUOTA_RETRY: Duration = Duration::from_secs(4);

impl KubernetesBackend {
    /// Scales the actor's workload up if it is at zero, and returns a route once a pod can serve.
    /// An actor that has no workload is only waited for.
    pub(super) async fn wake(&self, actor: &ActorId, token: u64) -> Result<Route, Failure> {
        let binding = self.binding(actor)?;
        // A workload that Rouse no longer manages is scaled up by `release`, which keeps no note.
        let Some(workload) = binding.workload.as_ref().filter(|_| binding.unmanaged.is_none())
        else {
            return self.until_serving(actor).await;
        };
        if let Some(outage) = self.cache.borrow().outage(&workload.namespace) {
            return Err(Failure::unavailable(outage.describe()));
        }
        if workload.take_overdue_refusal(QUOTA_RETRY) {
            self.clear_backoff(workload).await?;
        }
        for tries in 1.. {
            match self.scale_up(workload, token).await {
                Ok(()) => break,
                Err(error) if error.is_conflict() && tries < TRIES => {}
                Err(error) => return Err(error.into()),
            }
        }
        let result = self.until_serving(actor).await;
        workload
            .note_refusal(result.as_ref().is_err_and(|failure| failure.cause.contains(FULL_QUOTA)));
        result
    }

    /// Scales a workload to zero if a full quota has left it with no pod, so that `scale_up` follows.
    /// Its controller then tries again at once, where by itself it waits for up to minutes.
    async fn clear_backoff(&self, workload: &Workload) -> Result<(), ApiError> {
        let (now, mut note) =
            (workload.read_again(&self.client).await?, self.read_note(workload).await?);
        let has_pods = now.has_pods || self.cache.borrow().pods_of(workload).next().is_some();
        if now.replicas == 0 || has_pods || now.deletes_claims {
            return Ok(());
        }
        note.value.replicas = now.replicas;
        note.value.phase = NotePhase::Asleep { since: Timestamp::now().as_second() };
        self.write(&mut note).await?;
        workload.rescale(&self.client, &now.scale(), 0).await?;
        let mut changes = self.cache.subscribe();
        let is_seen = changes.wait_for(|cache| {
            cache.latest(workload).is_none_or(|now| now.replicas == 0 && now.is_observed)
        });
        let _ = timeout(OLD_PODS_TIMEOUT, is_seen).await;
        Ok(())
    }

    /// Stores the fencing token, and gives a workload that is at zero its last replica count back.
    ///
    /// Once this has returned, no scale-down under an older token can succeed. One that is not in
    /// the note yet will find this token there, and one that is will find that the workload's
    /// version has changed.
    async fn scale_up(&self, workload: &Workload, token: u64) -> Result<(), ApiError> {
        let mut note = self.read_note(workload).await?;
        let mut scale = workload.read_scale(&self.client).await?;
        let is_stopping =
            note.value.phase == NotePhase::Stopping { version: scale.version.clone() };
        // A scale-down that may still be on its way is stopped by giving the workload a new
        // version, and only a change does that. So the scale-down is carried out here, which is
        // safe because the actor has been drained for it.
        if is_stopping && scale.replicas > 0 && token > note.value.token {
            workload.rescale(&self.client, &scale, 0).await?;
            scale.replicas = 0;
        }
        note.value.token = note.value.token.max(token);
        if scale.replicas > 0 {
            // An uninstall has just deleted the notes, and none may be left behind.
            if !note.exists() && self.is_being_uninstalled().await? {
                return Ok(());
            }
            return self.write(&mut note).await;
        }
        // The note says that Rouse has scaled the workload down until that has been undone, so that
        // `release` can finish a wake that fails.
        if note.value.phase != NotePhase::Awake {
            note.value.phase = NotePhase::Asleep { since: Timestamp::now().as_second() };
        }
        self.write(&mut note).await?;
        // The old pods must be terminating first, or one that is about to be deleted could be taken
        // for a new one.
        if self.until_pods_end(workload, OLD_PODS_TIMEOUT).await || is_stopping {
            scale = workload.read_scale(&self.client).await?;
        }
        if scale.replicas == 0 {
            let replicas = note.value.replicas.max(1);
            workload.rescale(&self.client, &scale, replicas).await?;
            let told = format!("Scaled from 0 to {replicas} for a request");
            self.record_event(workload, "Normal", "Woke", told);
        }
        (note.value.phase, note.value.undone, note.value.left_until) = (NotePhase::Awake, 0, 0);
        // A failed write is ignored, since it only makes this wake count as an undone sleep.
        let _ = self.write(&mut note).await;
        Ok(())
    }

    async fn until_serving(&self, actor: &ActorId) -> Result<Route, Failure> {
        let has_read_events = &AtomicBool::new(false);
        let look = |waited| async move {
            let route = self.route_or_failure(actor, waited > WAIT_FOR_ROOM, has_read_events).await;
            route.transpose().ok_or(NotReady::paced(String::new(), waited, PROBE_PAUSES))
        };
        // The core bounds the call, by the actor's resume timeout.
        wait_until_ready(Duration::MAX, look).await.map_err(Failure::unavailable)?
    }

    /// Returns `None` while the workload is still starting. Only an overdue start can fail.
    async fn route_or_failure(
        &self,
        actor: &ActorId,
        is_overdue: bool,
        has_read_events: &AtomicBool,
    ) -> Result<Option<Route>, Failure> {
        let binding = self.binding(actor)?;
        if let Some(route) = self.route(&binding).await? {
            return Ok(Some(route));
        }
        match self.progress(&binding) {
            WakeProgress::Stuck(failure) if is_overdue => Err(failure),
            WakeProgress::NoPods(workload)
                if is_overdue && !has_read_events.swap(true, Relaxed) =>
            {
                let refusal = self.last_refusal(&workload).await;
                refusal.map_or(Ok(None), |refusal| Err(refused(&refusal)))
            }
            _ => Ok(None),
        }
    }

    /// Returns how the start is going, by the cache. A start is stuck on its pods only if every one
    /// of them has an obstacle.
    fn progress(&self, binding: &Binding) -> WakeProgress {
        let cache = self.cache.borrow();
        let Some(workload) = &binding.workload else {
            let cause = binding.problem.as_deref().unwrap_or_default();
            return WakeProgress::Stuck(Failure::new(Fault::Starting, cause));
        };
        let Some(workload) = cache.latest(workload) else { return WakeProgress::Starting };
        if workload.replicas == 0 {
            let cause = format!("something else has scaled {workload} to zero");
            return WakeProgress::Stuck(Failure::new(Fault::Locked, cause));
        }
        let obstacles = cache.pods_of(workload).filter(|pod| !pod.is_terminating).map(|pod| {
            let lacks_port = !pod.ips.is_empty() && binding.address_of(pod).is_none();
            let cause = "its pod has no port of the name in the Service's `targetPort`";
            pod.obstacle
                .as_ref()
                .map(PodObstacle::failure)
                .or(lacks_port.then(|| Failure::new(Fault::Broken, cause)))
        });
        let Some(obstacles) = obstacles.collect::<Option<Vec<_>>>() else {
            return WakeProgress::Starting;
        };
        let mildest = obstacles.into_iter().min_by_key(|failure| failure.fault == Fault::Broken);
        let is_stateful_set = workload.kind == WorkloadKind::StatefulSet;
        match mildest.or(workload.refusal.as_deref().map(refused)) {
            Some(failure) => WakeProgress::Stuck(failure),
            None if is_stateful_set && cache.pods_of(workload).count() == 0 => {
                WakeProgress::NoPods(workload.clone())
            }
            None => WakeProgress::Starting,
        }
    }
}

/// How the start of a workload is going, while none of its pods can serve.
enum WakeProgress {
    Starting,
    /// A StatefulSet has created no pod. If it cannot, it says why only in an Event.
    NoPods(Arc<Workload>),
    /// Something known stands in the way of the start.
    Stuck(Failure),
}

/// Turns a controller's reason for creating no pod into a failure. Only a full quota is worth a
/// retry.
fn refused(words: &str) -> Failure {
    Failure::new(if words.contains(FULL_QUOTA) { Fault::Full } else { Fault::Broken }, words)
}
