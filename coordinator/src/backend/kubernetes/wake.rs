//! Scaling a workload up, and waiting for a pod that can serve.

use std::{sync::Arc, time::Duration};

use rouse_core::backend::{Failure, Fault, Route};
use rouse_proto::ActorId;
use tokio::time::{Instant, sleep};

use super::{
    Cluster,
    api::ApiError,
    binding::Binding,
    notes::Phase,
    workload::{Kind, Workload},
};

const TRIES: usize = 5;
const QUICKEST_PROBING: Duration = Duration::from_millis(40);
const SLOWEST_PROBING: Duration = Duration::from_millis(500);
/// A call that finds no room waits this long for some, which paces the calls that follow it.
const WAIT_FOR_ROOM: Duration = Duration::from_millis(750);
const OLD_PODS_PATIENCE: Duration = Duration::from_secs(5);

impl Cluster {
    pub(super) async fn wake(&self, actor: &ActorId, token: u64) -> Result<Route, Failure> {
        let Some(workload) = &self.binding(actor)?.workload else {
            return self.until_serving(actor).await;
        };
        if let Some(outage) = self.mirror.borrow().outage(&workload.namespace) {
            return Err(Failure::unavailable(outage.describe()));
        }
        for tries in 1.. {
            match self.scale_up(workload, token).await {
                Err(error) if error.is_conflict() && tries < TRIES => {}
                result => {
                    result?;
                    break;
                }
            }
        }
        self.until_serving(actor).await
    }

    /// Once this has returned, no scale-down under an older token can succeed: one that has not
    /// been noted yet will meet this token, and one that has, another version of the workload.
    async fn scale_up(&self, workload: &Workload, token: u64) -> Result<(), ApiError> {
        let mut note = self.read_note(workload).await?;
        let mut scale = workload.read_scale(&self.client).await?;
        let is_stopping = note.value.phase == Phase::Stopping { version: scale.version.clone() };
        // Only a change gives it a new version, and it has been drained for this one.
        if is_stopping && scale.replicas > 0 && token > note.value.token {
            workload.rescale(&self.client, &scale, 0).await?;
            scale.replicas = 0;
        }
        note.value.token = note.value.token.max(token);
        if scale.replicas > 0 {
            return self.write(&mut note).await;
        }
        (note.value.phase, note.value.undone, note.value.left_until) = (Phase::Awake, 0, 0);
        self.write(&mut note).await?;
        // Or one that is about to be deleted could be taken for the new one.
        if self.until_pods_end(workload, OLD_PODS_PATIENCE).await || is_stopping {
            scale = workload.read_scale(&self.client).await?;
        }
        if scale.replicas == 0 {
            let replicas = note.value.replicas.max(1);
            workload.rescale(&self.client, &scale, replicas).await?;
            self.record(
                workload,
                "Normal",
                "Woke",
                format!("Scaled from 0 to {replicas} for a request"),
            );
        }
        Ok(())
    }

    async fn until_serving(&self, actor: &ActorId) -> Result<Route, Failure> {
        let (began, mut has_read_events) = (Instant::now(), false);
        loop {
            let binding = self.binding(actor)?;
            if let Some(route) = self.route(&binding).await? {
                return Ok(route);
            }
            let is_overdue = began.elapsed() > WAIT_FOR_ROOM;
            match self.progress(&binding) {
                Progress::Stuck(failure) if is_overdue => return Err(failure),
                Progress::NoPods(workload) if is_overdue && !has_read_events => {
                    has_read_events = true;
                    if let Some(refusal) = self.last_refusal(&workload).await {
                        return Err(refused(&refusal));
                    }
                }
                _ => {}
            }
            sleep((began.elapsed() / 100).clamp(QUICKEST_PROBING, SLOWEST_PROBING)).await;
        }
    }

    fn progress(&self, binding: &Binding) -> Progress {
        let all = self.mirror.borrow();
        let Some(workload) = &binding.workload else {
            let cause = binding.problem.as_deref().unwrap_or_default();
            return Progress::Stuck(Failure::new(Fault::Starting, cause));
        };
        let Some(workload) = all.latest(workload) else { return Progress::Starting };
        if workload.replicas == 0 {
            let cause = format!("something else has scaled {workload} to zero");
            return Progress::Stuck(Failure::new(Fault::Locked, cause));
        }
        let obstacles = all.pods_of(workload).filter(|pod| !pod.is_terminating).map(|pod| {
            let lacks_port = pod.ip.is_some() && pod.address(&binding.port.target).is_none();
            let cause = "its pod has no port of the name in the Service's `targetPort`";
            pod.obstacle.clone().or(lacks_port.then(|| Failure::new(Fault::Broken, cause)))
        });
        let Some(obstacles) = obstacles.collect::<Option<Vec<_>>>() else {
            return Progress::Starting;
        };
        let mildest = obstacles.into_iter().min_by_key(|failure| failure.fault == Fault::Broken);
        match mildest.or(workload.refusal.as_deref().map(refused)) {
            Some(failure) => Progress::Stuck(failure),
            None if workload.kind == Kind::StatefulSet && all.pods_of(workload).count() == 0 => {
                Progress::NoPods(workload.clone())
            }
            None => Progress::Starting,
        }
    }
}

enum Progress {
    Starting,
    /// A StatefulSet says why only in an Event.
    NoPods(Arc<Workload>),
    Stuck(Failure),
}

fn refused(words: &str) -> Failure {
    Failure::new(if words.contains("exceeded quota") { Fault::Full } else { Fault::Broken }, words)
}
