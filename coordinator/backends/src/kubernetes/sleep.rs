//! This module carries out the backend's `suspend`, by scaling a workload to zero. It refuses if
//! the call's fencing token is out of date, if there is a hazard, or if something else keeps
//! scaling the workload up again.

use std::time::Duration;

use k8s_openapi::{api::core::v1 as core, jiff::Timestamp};
use kube::Api;
use rouse_core::SuspendError;
use rouse_proto::Backoff;
use tokio::time::{sleep, timeout};

use super::{
    KubernetesBackend,
    api::{ApiError, call, named},
    binding::Binding,
    hazards,
    notes::{Note, NotePhase, Versioned},
    service::{ENABLED, ServiceInfo},
    workload::{Scale, Workload},
};

/// How many times a scale-down is tried, if it keeps meeting conflicts.
const TRIES: usize = 3;
/// How long the checks before a scale-down may take. The time is short because requests are held
/// meanwhile, and until the scale-down is sent they can still be let through.
const PREPARATION_TIMEOUT: Duration = Duration::from_secs(3);
/// The pause at the end of a sleep, which lets the other replicas' watches catch up.
const SETTLING: Duration = Duration::from_millis(200);
/// The least time that a sleep should last, in seconds. A sleep that ends sooner, and not by a
/// request, counts as undone.
const UNDONE_WITHIN: i64 = 15 * 60;
/// How long a workload is left running when something else keeps scaling it up again.
const CONFLICT_BACKOFF: Backoff = Backoff::between_millis(600_000, 3_600_000);

impl KubernetesBackend {
    /// Scales the actor's workload to zero, and waits up to its stop timeout for the pods to be
    /// told to end. The note is written first, so that a wake can stop a scale-down that arrives
    /// late.
    pub(super) async fn put_to_sleep(
        &self,
        binding: &Binding,
        token: u64,
    ) -> Result<(), SuspendError> {
        let no_workload = || SuspendError::Refused("it has no workload of its own".into());
        let workload = binding.workload.as_ref().ok_or_else(no_workload)?;
        for tries in 1.. {
            let prepared =
                timeout(PREPARATION_TIMEOUT, self.prepare(binding, workload, token)).await;
            let prepared = prepared.unwrap_or_else(|_| Err(refusal("the API server is slow")));
            let (mut note, scale) = match prepared {
                Ok(Some(prepared)) => prepared,
                Ok(None) => break,
                Err(error) => return Err(SuspendError::Refused(error.cause)),
            };
            match workload.rescale(&self.client, &scale, 0).await {
                Ok(()) => {
                    let told = format!("Scaled from {} to 0", scale.replicas);
                    self.record_event(workload, "Normal", "Slept", told);
                    note.value.phase = NotePhase::Asleep { since: Timestamp::now().as_second() };
                    // A failed write is ignored, since only the count of undone sleeps depends on
                    // this one.
                    let _ = self.write(&mut note).await;
                    break;
                }
                Err(error) if error.is_conflict() && tries < TRIES => {}
                Err(error) if error.changed_nothing() => {
                    note.value.phase = NotePhase::Awake;
                    let _ = self.write(&mut note).await;
                    return Err(SuspendError::Refused(error.cause));
                }
                Err(error) => return Err(SuspendError::Unknown(error.cause)),
            }
        }
        self.until_pods_end(workload, binding.stop_timeout).await;
        sleep(SETTLING).await;
        Ok(())
    }

    /// Checks against fresh reads from the API server that the workload may be scaled down, and
    /// writes in its note that a scale-down is coming. The result is `None` if the workload is at
    /// zero already.
    async fn prepare(
        &self,
        binding @ Binding { service, .. }: &Binding,
        workload: &Workload,
        token: u64,
    ) -> Result<Option<(Versioned<Note>, Scale)>, ApiError> {
        if let Some(outage) = self.cache.borrow().outage(&service.namespace) {
            return Err(refusal(&outage.describe()));
        }
        let services: Api<core::Service> = Api::namespaced(self.client.clone(), &service.namespace);

        let listed = call(services.list(&named(&service.name).labels(ENABLED))).await?;
        if !listed.into_iter().any(|now| ServiceInfo::from(now) == **service) {
            return Err(refusal("its Service has just changed"));
        }
        if self.is_being_uninstalled().await? {
            return Err(refusal("Rouse is being uninstalled"));
        }
        let mut note = self.read_note(workload).await?;
        if note.value.token > token {
            return Err(refusal("it has been woken under a newer token"));
        }
        let current = workload.read_again(&self.client).await?;
        let scale = current.scale();
        if scale.replicas == 0 {
            return Ok(None);
        }
        if !current.is_observed {
            let cause = format!("{workload} has just changed, and a rollout may be about to begin");
            return Err(refusal(&cause));
        }
        if let Some(hazard) = hazards::find(binding, &current, &self.cache.borrow()) {
            return Err(refusal(&hazard));
        }

        let now = Timestamp::now().as_second();
        let restarted = self.cache.borrow().pods_of(workload).map(|pod| pod.created).min();
        if note.value.count_undoing(restarted.unwrap_or(now), now) {
            self.write(&mut note).await?;
            self.record_event(workload, "Warning", "ScaleConflict", note.value.conflict(now));
        }
        if note.value.left_until > now {
            return Err(refusal(&note.value.conflict(now)));
        }
        (note.value.token, note.value.replicas) = (token, scale.replicas);
        note.value.phase = NotePhase::Stopping { version: scale.version.clone() };
        self.write(&mut note).await?;
        Ok(Some((note, scale)))
    }

    /// Waits up to `limit` until the workload is at zero and each of its pods is terminating, or
    /// until it is scaled up again. The result is true if the cache changed during the wait.
    pub(super) async fn until_pods_end(&self, workload: &Workload, limit: Duration) -> bool {
        let (mut changes, mut looks, mut was_at_zero) = (self.cache.subscribe(), 0, false);
        let ended = changes.wait_for(|cache| {
            let is_at_zero = cache.latest(workload).is_none_or(|now| now.replicas == 0);
            (looks, was_at_zero) = (looks + 1, was_at_zero || is_at_zero);
            match is_at_zero {
                true => cache.pods_of(workload).all(|pod| pod.is_terminating),
                false => was_at_zero,
            }
        });
        let _ = timeout(limit, ended).await;
        looks > 1
    }
}

fn refusal(cause: &str) -> ApiError {
    ApiError { status: None, cause: cause.into() }
}

impl Note {
    /// Counts whether the last sleep was undone, for a workload that has run again since
    /// `restarted`. Both times are in seconds since the Unix epoch. The result is true if a backoff
    /// begins, during which the workload is left running.
    fn count_undoing(&mut self, restarted: i64, now: i64) -> bool {
        let NotePhase::Asleep { since } = self.phase else { return false };
        self.phase = NotePhase::Awake;
        self.undone =
            if restarted - since < UNDONE_WITHIN { self.undone.saturating_add(1) } else { 0 };
        // One undone sleep starts no backoff, since a person or a release may have caused it.
        let Some(repeats) = self.undone.checked_sub(2) else { return false };
        self.left_until = now + CONFLICT_BACKOFF.pause(repeats).as_secs().cast_signed();
        true
    }

    /// Returns the message that tells an operator why the workload is left running.
    fn conflict(&self, now: i64) -> String {
        format!(
            "something else has undone {} scale-downs in a row, so Rouse leaves it running for {} min; make your GitOps tool or autoscaler ignore `replicas`",
            self.undone,
            (self.left_until - now + 59) / 60
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backoffs_begin_at_the_second_undoing_grow_to_an_hour_and_end_with_a_sleep_that_lasts() {
        let mut note = Note::default();
        let minutes = [5, 5, 5, 5, 5, 5, UNDONE_WITHIN, 5].map(|slept_for| {
            note.phase = NotePhase::Asleep { since: 0 };
            note.count_undoing(slept_for, 1000).then(|| (note.left_until - 1000) / 60)
        });
        assert_eq!(minutes, [None, Some(10), Some(20), Some(40), Some(60), Some(60), None, None]);
    }
}
