//! This module finds what scaling a workload to zero would destroy, or leave unable to start. The
//! backend checks the cache for hazards when the core asks, and `sleep` checks a fresh reading of
//! the workload just before it scales down.

use k8s_openapi::api::core::v1::PodSpec;
use rouse_core::Fault;

use super::{binding::Binding, cache::ClusterCache, pod::containers, workload::Workload};
use crate::scratch::is_scratch;

/// Returns why the workload must not be scaled down, or `None` if that is safe.
pub fn find(binding: &Binding, workload: &Workload, cache: &ClusterCache) -> Option<String> {
    if workload.replicas == 0 {
        return None;
    }
    if let Some(why) = binding.unmanaged {
        return Some(why.into());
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
    // The remaining hazards concern only pods that serve, so a workload with no ready pod has none
    // of them.
    let pods = || cache.pods_of(workload).filter(|pod| !pod.is_terminating);
    pods().find(|pod| pod.is_ready())?;
    if let Some(other) = &binding.dependent {
        return Some(format!("its pods also serve `{other}`, which could not wake them"));
    }
    if workload.has_outdated_pods {
        return Some(format!(
            "{workload} is in the middle of a rollout, and its old pods would not come back"
        ));
    }
    let mut failures = pods().filter_map(|pod| Some(pod.obstacle.as_ref()?.failure()));
    let broken = failures.find(|one| one.fault != Fault::Full);
    let cause = broken.map(|failure| failure.cause).or(workload.refusal.clone())?;
    Some(format!(
        "{workload} cannot start a new pod, so those that serve might not come back: {cause}"
    ))
}

/// Returns the first place where a container can write to a volume that ends with its pod, other
/// than one that is plainly for scratch files.
pub fn ephemeral_data(pod: &PodSpec) -> Option<String> {
    let volumes = pod.volumes.iter().flatten();
    let ephemeral = volumes.filter(|one| one.empty_dir.is_some() || one.ephemeral.is_some());
    let names: Vec<_> = ephemeral.map(|one| &one.name).collect();
    // Among init containers only sidecars count, since what the others write is made again at each
    // start.
    let mut mounts = containers(pod).flat_map(|one| one.volume_mounts.iter().flatten());
    let mount = mounts.find(|one| {
        names.contains(&&one.name) && one.read_only != Some(true) && !is_scratch(&one.mount_path)
    })?;
    Some(mount.mount_path.clone())
}
