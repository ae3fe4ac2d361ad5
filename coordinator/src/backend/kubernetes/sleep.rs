//! Scaling a workload to zero, unless the order is late or something keeps undoing it.

use std::time::Duration;

use k8s_openapi::{api::core::v1 as core, jiff::Timestamp};
use kube::{Api, api::ListParams};
use rouse_core::backend::SuspendError;
use tokio::time::{sleep, timeout};

use super::{
    Cluster,
    api::{ApiError, call},
    binding::Binding,
    hazards,
    notes::{Note, Phase, Stored},
    service::{ENABLED, Service},
    workload::{Scale, Workload},
};

const TRIES: usize = 3;
/// Requests are held meanwhile, and until the scale-down is sent they can still be let through.
const PREPARATION: Duration = Duration::from_secs(3);
/// For the other replicas' watches.
const SETTLING: Duration = Duration::from_millis(200);
/// In seconds. A sleep that ends sooner, and not by a request, has been undone.
const UNDONE_WITHIN: i64 = 15 * 60;
const FIRST_TRUCE: i64 = 10 * 60;
const LONGEST_TRUCE: i64 = 60 * 60;

impl Cluster {
    pub(super) async fn put_to_sleep(
        &self,
        binding: &Binding,
        token: u64,
    ) -> Result<(), SuspendError> {
        let no_workload = || SuspendError::Refused("it has no workload of its own".into());
        let workload = binding.workload.as_ref().ok_or_else(no_workload)?;
        for tries in 1.. {
            let prepared = timeout(PREPARATION, self.prepare(binding, workload, token)).await;
            let prepared = prepared.unwrap_or_else(|_| Err(refusal("the API server is slow")));
            let (mut note, scale) = match prepared {
                Ok(Some(prepared)) => prepared,
                Ok(None) => break,
                Err(error) => return Err(SuspendError::Refused(error.cause)),
            };
            match workload.rescale(&self.client, &scale, 0).await {
                Ok(()) => {
                    let told = format!("Scaled from {} to 0", scale.replicas);
                    self.record(workload, "Normal", "Slept", told);
                    note.value.phase = Phase::Asleep { since: Timestamp::now().as_second() };
                    // Only the count of undone sleeps rests on it.
                    let _ = self.write(&mut note).await;
                    break;
                }
                Err(error) if error.is_conflict() && tries < TRIES => {}
                Err(error) if error.changed_nothing() => {
                    note.value.phase = Phase::Awake;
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

    /// Notes the scale-down, on fresh news only. `None` if it is at zero already.
    async fn prepare(
        &self,
        binding @ Binding { service, .. }: &Binding,
        workload: &Workload,
        token: u64,
    ) -> Result<Option<(Stored<Note>, Scale)>, ApiError> {
        if let Some(outage) = self.mirror.borrow().outage(&service.namespace) {
            return Err(refusal(&outage.describe()));
        }
        let services: Api<core::Service> = Api::namespaced(self.client.clone(), &service.namespace);
        let this_one = format!("metadata.name={}", service.name);
        let listed =
            call(services.list(&ListParams::default().labels(ENABLED).fields(&this_one))).await?;
        if !listed.into_iter().any(|now| Service::from(now) == **service) {
            return Err(refusal("its Service has just changed"));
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
            return Err(refusal(&format!(
                "{workload} has just changed, and a rollout may be about to begin"
            )));
        }
        if let Some(hazard) = hazards::find(binding, &current, &self.mirror.borrow()) {
            return Err(refusal(&hazard));
        }

        let now = Timestamp::now().as_second();
        let restarted = self.mirror.borrow().pods_of(workload).map(|pod| pod.created).min();
        if note.value.count_undoing(restarted.unwrap_or(now), now) {
            self.write(&mut note).await?;
            self.record(workload, "Warning", "ScaleConflict", note.value.conflict(now));
        }
        if note.value.left_until > now {
            return Err(refusal(&note.value.conflict(now)));
        }
        (note.value.token, note.value.replicas) = (token, scale.replicas);
        note.value.phase = Phase::Stopping { version: scale.version.clone() };
        self.write(&mut note).await?;
        Ok(Some((note, scale)))
    }

    /// Until each is terminating, or it is scaled up again. True if there was anything to wait for.
    pub(super) async fn until_pods_end(&self, workload: &Workload, patience: Duration) -> bool {
        let (mut changes, mut looks, mut was_at_zero) = (self.mirror.subscribe(), 0, false);
        let ended = changes.wait_for(|all| {
            let is_at_zero = all.latest(workload).is_none_or(|now| now.replicas == 0);
            (looks, was_at_zero) = (looks + 1, was_at_zero || is_at_zero);
            match is_at_zero {
                true => all.pods_of(workload).all(|pod| pod.is_terminating),
                false => was_at_zero,
            }
        });
        let _ = timeout(patience, ended).await;
        looks > 1
    }
}

fn refusal(cause: &str) -> ApiError {
    ApiError { status: None, cause: cause.into() }
}

impl Note {
    /// For a workload that has run since `restarted`. True if a truce begins.
    fn count_undoing(&mut self, restarted: i64, now: i64) -> bool {
        let Phase::Asleep { since } = self.phase else { return false };
        self.phase = Phase::Awake;
        self.undone =
            if restarted - since < UNDONE_WITHIN { self.undone.saturating_add(1) } else { 0 };
        // Once may be a person, or a release.
        let Some(repeats) = self.undone.checked_sub(2) else { return false };
        self.left_until = now + LONGEST_TRUCE.min(FIRST_TRUCE << repeats.min(8));
        true
    }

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
    fn truces_begin_at_the_second_undoing_grow_to_an_hour_and_end_with_a_sleep_that_lasts() {
        let mut note = Note::default();
        let minutes = [5, 5, 5, 5, 5, 5, UNDONE_WITHIN, 5].map(|slept_for| {
            note.phase = Phase::Asleep { since: 0 };
            note.count_undoing(slept_for, 1000).then(|| (note.left_until - 1000) / 60)
        });
        assert_eq!(minutes, [None, Some(10), Some(20), Some(40), Some(60), Some(60), None, None]);
    }
}
