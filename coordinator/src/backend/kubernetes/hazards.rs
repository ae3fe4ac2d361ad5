//! What scaling a workload to zero would destroy, or leave unable to start.

use k8s_openapi::api::core::v1::PodSpec;
use rouse_core::backend::Fault;

use super::{binding::Binding, mirror::Mirror, workload::Workload};
use crate::backend::scratch::is_scratch;

/// Returns why the workload must not be scaled down, if it must not.
pub fn find(binding: &Binding, workload: &Workload, all: &Mirror) -> Option<String> {
    if workload.replicas == 0 {
        return None;
    }
    if workload.deletes_claims {
        return Some(format!(
            "{workload} has `whenScaled: Delete`, so a sleep would delete its volumes; set that to Retain"
        ));
    }
    let accepts_loss = binding.service.keys.contains_key("sleep");
    if let Some(path) = workload.ephemeral_data.as_ref().filter(|_| !accepts_loss) {
        return Some(format!(
            "a sleep would delete the ephemeral volume at {path}; use a persistent one, or accept that with the annotation rouse/sleep=stop"
        ));
    }
    // The rest concerns only pods that serve. A workload that has none loses nothing.
    let pods = || all.pods_of(workload).filter(|pod| !pod.is_terminating);
    pods().find(|pod| pod.is_ready())?;
    if let Some(other) = &binding.dependent {
        return Some(format!("its pods also serve `{other}`, which could not wake them"));
    }
    if workload.has_outdated_pods {
        return Some(format!(
            "{workload} is in the middle of a rollout, and its old pods would not come back"
        ));
    }
    let broken =
        pods().filter_map(|pod| pod.obstacle.as_ref()).find(|one| one.fault == Fault::Broken);
    let cause = broken.map(|failure| &failure.cause).or(workload.refusal.as_ref())?;
    Some(format!(
        "{workload} cannot start a new pod, so those that serve might not come back: {cause}"
    ))
}

/// Returns the first place where a container can write to a volume that ends with its pod, other
/// than one that is plainly for scratch files.
pub fn ephemeral_data(pod: &PodSpec) -> Option<String> {
    let volumes = pod.volumes.iter().flatten();
    let ephemeral: Vec<_> = volumes
        .filter(|one| one.empty_dir.is_some() || one.ephemeral.is_some())
        .map(|one| &one.name)
        .collect();
    // What other init containers write is made again at each start.
    let sidecars = pod.init_containers.iter().flatten();
    let sidecars = sidecars.filter(|one| one.restart_policy.as_deref() == Some("Always"));
    let mut mounts =
        pod.containers.iter().chain(sidecars).flat_map(|one| one.volume_mounts.iter().flatten());
    let mount = mounts.find(|one| {
        ephemeral.contains(&&one.name)
            && one.read_only != Some(true)
            && !is_scratch(&one.mount_path)
    })?;
    Some(mount.mount_path.clone())
}
