//! This module reads from a pod's status why it does not start, and whether that may still pass.
//! `wake` holds requests for a fault that may pass, and refuses them at once for one that will not.

use std::time::Duration;

use k8s_openapi::api::core::v1 as core;
use rouse_core::{Failure, Fault};
use tokio::time::Instant;

use super::pod::statuses;

/// The reasons for a container's waiting that no retry by the kubelet can mend.
const LASTING_REASONS: [&str; 2] = ["ErrImageNeverPull", "InvalidImageName"];
/// The reasons for a container's waiting that the kubelet's next try may get past.
const PASSING_REASONS: [&str; 6] = [
    "CrashLoopBackOff",
    "CreateContainerConfigError",
    "CreateContainerError",
    "ErrImagePull",
    "ImagePullBackOff",
    "RunContainerError",
];
/// The kubelet tries again after 10 s, 20 s, 40 s and so on. A fault that has lasted this long has
/// outlived three tries, and the next is too far off for most requests.
const GIVEN_UP_AFTER: Duration = Duration::from_secs(60);
/// The kubelet's backoff reaches this at a container's fourth crash in a row.
const HOPELESS_BACKOFF: Duration = Duration::from_secs(40);

/// What keeps a pod from starting.
pub struct PodObstacle {
    failure: Failure,
    /// When this replica first saw this run of the pod stuck.
    pub since: Instant,
}

impl PodObstacle {
    /// Returns the obstacle that a pod's status shows, if it shows one.
    pub fn of(status: &core::PodStatus) -> Option<Self> {
        let mut conditions = status.conditions.iter().flatten();
        let failure = match conditions.find(|one| one.reason.as_deref() == Some("Unschedulable")) {
            Some(stuck) => Failure::new(Fault::Full, words(&stuck.reason, &stuck.message)),
            None => statuses(status).filter(|one| !one.ready).find_map(container_failure)?,
        };
        Some(Self { failure, since: Instant::now() })
    }

    /// Returns the obstacle as a resume's failure, which is retried while the pod may still start.
    pub fn failure(&self) -> Failure {
        match self.failure.fault {
            Fault::Starting if self.since.elapsed() >= GIVEN_UP_AFTER => {
                Failure::new(Fault::Broken, &self.failure.cause)
            }
            _ => self.failure.clone(),
        }
    }
}

fn container_failure(container: &core::ContainerStatus) -> Option<Failure> {
    let state = container.state.as_ref()?;
    let (fault, cause) = match (&state.waiting, &state.terminated) {
        (Some(waiting), _) => {
            let reason = waiting.reason.as_deref()?;
            let is_lasting = LASTING_REASONS.contains(&reason)
                || backoff(waiting).is_some_and(|time| time >= HOPELESS_BACKOFF);
            let fault = if is_lasting {
                Fault::Broken
            } else {
                PASSING_REASONS.contains(&reason).then_some(Fault::Starting)?
            };
            (fault, words(&waiting.reason, &waiting.message))
        }
        // A first exit is no obstacle, since Kubernetes then restarts the container at once.
        (_, Some(end)) if container.restart_count > 0 => {
            let why = words(&end.reason, &end.message);
            (
                Fault::Starting,
                format!("it keeps exiting, now with status {} ({why})", end.exit_code),
            )
        }
        _ => return None,
    };
    Some(Failure::new(fault, format!("container `{}`: {cause}", container.name)))
}

/// Returns the wait before the kubelet's next restart, from a message like `back-off 1m20s
/// restarting failed container`. The count of restarts would not do, since it is never reset.
fn backoff(waiting: &core::ContainerStateWaiting) -> Option<Duration> {
    let (time, _) = waiting.message.as_deref()?.strip_prefix("back-off ")?.split_once(' ')?;
    humantime::parse_duration(time).ok()
}

fn words(reason: &Option<String>, message: &Option<String>) -> String {
    [reason, message].into_iter().flatten().cloned().collect::<Vec<_>>().join(": ")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_fault_is_waited_out_until_it_has_lasted_or_cannot_pass() {
        use Fault::{Broken, Starting};
        for (reason, message, at_first) in [
            ("ContainerCreating", "", None),
            ("ErrImagePull", "i/o timeout", Some(Starting)),
            ("ImagePullBackOff", "Back-off pulling image", Some(Starting)),
            ("CreateContainerConfigError", "secret not found", Some(Starting)),
            ("CrashLoopBackOff", "back-off 20s restarting failed container", Some(Starting)),
            ("CrashLoopBackOff", "back-off 1m20s restarting failed container", Some(Broken)),
            ("InvalidImageName", "", Some(Broken)),
        ] {
            let state = json!({"waiting": {"reason": reason, "message": message}});
            let status =
                json!({"containerStatuses": [{"name": "a", "restartCount": 9, "state": state}]});
            let obstacle = PodObstacle::of(&serde_json::from_value(status).unwrap());
            let fault = || obstacle.as_ref().map(|obstacle| obstacle.failure().fault);
            assert_eq!(fault(), at_first, "{reason} {message}");
            tokio::time::advance(GIVEN_UP_AFTER).await;
            assert_eq!(fault(), at_first.and(Some(Broken)), "{reason} {message}");
        }
    }
}
