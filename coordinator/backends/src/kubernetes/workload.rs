//! This module reduces a Deployment or a StatefulSet to what the cache keeps of it, and reads and
//! patches its `scale` subresource for `wake` and `sleep`.

use std::{collections::BTreeMap, fmt, sync::Arc, time::Duration};

use k8s_openapi::api::{
    apps::v1 as apps,
    core::v1::{ObjectReference, PodTemplateSpec},
};
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, ObjectMeta, Patch, PatchParams},
};
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::Instant;

use super::{
    api::{ApiError, call, named},
    cache::Cached,
    hazards,
};

/// The kinds of workload that Rouse can scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkloadKind {
    Deployment,
    StatefulSet,
}

/// What Rouse keeps of a Deployment or a StatefulSet.
#[derive(Debug)]
pub struct Workload {
    pub kind: WorkloadKind,
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// The labels in the workload's pod template.
    pub pod_labels: BTreeMap<String, String>,
    /// The number of replicas that the workload's spec asks for.
    pub replicas: i32,
    /// Why the workload cannot create its pods. Only a Deployment's status gives this.
    pub refusal: Option<String>,
    /// Whether some of the workload's pods come from an older template than its current one.
    pub has_outdated_pods: bool,
    /// Whether the workload's controller has seen its latest change, so that `refusal` and
    /// `has_outdated_pods` are current.
    pub is_observed: bool,
    /// Whether scaling the workload down deletes its PersistentVolumeClaims.
    pub deletes_claims: bool,
    /// The path at which the workload's pods keep data in a volume that ends with the pod, if they
    /// do.
    pub ephemeral_data: Option<String>,
    /// Whether the workload's status counts any pod.
    pub has_pods: bool,
    /// Since when wakes on this replica have met a full quota. All versions of the workload share it.
    refused_since: Arc<Mutex<Option<Instant>>>,
    version: String,
}

/// A workload's replica count, as it has just been read from the API server.
pub struct Scale {
    pub replicas: i32,
    /// The workload's `resourceVersion` at that reading, which `Workload::rescale` requires.
    pub version: String,
}

impl From<apps::Deployment> for Workload {
    fn from(deployment: apps::Deployment) -> Self {
        let spec = deployment.spec.unwrap_or_default();
        let status = deployment.status.unwrap_or_default();
        let mut failures = status.conditions.into_iter().flatten();
        let failure = failures.find(|one| one.type_ == "ReplicaFailure" && one.status == "True");
        Self {
            has_pods: status.replicas.unwrap_or(0) > 0,
            refusal: failure.and_then(|failure| failure.message),
            has_outdated_pods: status.updated_replicas.unwrap_or(0) < status.replicas.unwrap_or(0),
            is_observed: status.observed_generation >= deployment.metadata.generation,
            ..Self::new(WorkloadKind::Deployment, deployment.metadata, spec.template, spec.replicas)
        }
    }
}

impl From<apps::StatefulSet> for Workload {
    fn from(set: apps::StatefulSet) -> Self {
        let (spec, status) = (set.spec.unwrap_or_default(), set.status.unwrap_or_default());
        let when_scaled =
            spec.persistent_volume_claim_retention_policy.and_then(|policy| policy.when_scaled);

        Self {
            has_outdated_pods: status.updated_replicas.unwrap_or(0) < status.replicas,
            is_observed: status.observed_generation >= set.metadata.generation,
            has_pods: status.replicas > 0,
            deletes_claims: when_scaled.as_deref() == Some("Delete"),
            ..Self::new(WorkloadKind::StatefulSet, set.metadata, spec.template, spec.replicas)
        }
    }
}

impl Cached for Workload {
    fn carry_over(&mut self, last: Option<&Self>) -> bool {
        last.inspect(|last| self.refused_since = last.refused_since.clone());
        last.is_none_or(|last| last.uid != self.uid || last.pod_labels != self.pod_labels)
    }
}

impl Workload {
    fn new(
        kind: WorkloadKind,
        meta: ObjectMeta,
        pod: PodTemplateSpec,
        replicas: Option<i32>,
    ) -> Self {
        Self {
            kind,
            namespace: meta.namespace.unwrap_or_default(),
            name: meta.name.unwrap_or_default(),
            uid: meta.uid.unwrap_or_default(),
            pod_labels: pod.metadata.and_then(|meta| meta.labels).unwrap_or_default(),
            replicas: replicas.unwrap_or(1),
            refusal: None,
            has_outdated_pods: false,
            is_observed: true,
            deletes_claims: false,
            has_pods: false,
            refused_since: Arc::default(),
            ephemeral_data: pod.spec.as_ref().and_then(hazards::ephemeral_data),
            version: meta.resource_version.unwrap_or_default(),
        }
    }

    /// Returns the workload that a note is about, from its `NAMESPACE/KIND/NAME` and its uid. The
    /// result is good only for reading and changing the scale.
    pub fn named(path: &str, uid: &str) -> Option<Self> {
        let [namespace, kind, name] = path.split('/').collect::<Vec<_>>()[..] else { return None };
        let kind = if kind == "statefulset" {
            WorkloadKind::StatefulSet
        } else {
            WorkloadKind::Deployment
        };
        let [namespace, name, uid] = [namespace, name, uid].map(|text| Some(text.to_owned()));
        let meta = ObjectMeta { namespace, name, uid, ..ObjectMeta::default() };
        Some(Self::new(kind, meta, PodTemplateSpec::default(), None))
    }

    /// Notes whether a wake has just ended at a full quota.
    pub fn note_refusal(&self, is_refused: bool) {
        let mut since = self.refused_since.lock();
        *since = is_refused.then(|| since.unwrap_or_else(Instant::now));
    }

    /// Returns whether wakes have met a full quota for this long, and if so starts the count again.
    pub fn take_overdue_refusal(&self, time: Duration) -> bool {
        self.refused_since.lock().take_if(|since| since.elapsed() >= time).is_some()
    }

    fn resource(&self) -> ApiResource {
        match self.kind {
            WorkloadKind::Deployment => ApiResource::erase::<apps::Deployment>(&()),
            WorkloadKind::StatefulSet => ApiResource::erase::<apps::StatefulSet>(&()),
        }
    }

    fn api(&self, client: &Client) -> Api<DynamicObject> {
        Api::namespaced_with(client.clone(), &self.namespace, &self.resource())
    }

    /// Returns the reference by which an Event names this workload as its subject.
    pub fn reference(&self) -> ObjectReference {
        let ApiResource { api_version, kind, .. } = self.resource();
        ObjectReference {
            api_version: Some(api_version),
            kind: Some(kind),
            namespace: Some(self.namespace.clone()),
            name: Some(self.name.clone()),
            uid: Some(self.uid.clone()),
            ..ObjectReference::default()
        }
    }

    /// Reads the workload from the API server, and fails if it has been deleted or replaced. The
    /// call is a list, since Rouse has no right to get a workload.
    pub async fn read_again(&self, client: &Client) -> Result<Self, ApiError> {
        let this_one = named(&self.name);
        let found = match self.kind {
            WorkloadKind::Deployment => {
                let api = Api::<apps::Deployment>::namespaced(client.clone(), &self.namespace);
                call(api.list(&this_one)).await?.into_iter().next().map(Self::from)
            }
            WorkloadKind::StatefulSet => {
                let api = Api::<apps::StatefulSet>::namespaced(client.clone(), &self.namespace);
                call(api.list(&this_one)).await?.into_iter().next().map(Self::from)
            }
        };
        found.filter(|now| now.uid == self.uid).ok_or_else(|| self.replaced())
    }

    /// Returns the workload's scale as of this reading. A `rescale` from it fails if anything in
    /// the workload has changed since.
    pub fn scale(&self) -> Scale {
        Scale { replicas: self.replicas, version: self.version.clone() }
    }

    fn replaced(&self) -> ApiError {
        ApiError { status: Some(410), cause: format!("{self} has been replaced") }
    }

    /// Reads the `scale` subresource from the API server, and fails if another workload has taken
    /// this one's name.
    pub async fn read_scale(&self, client: &Client) -> Result<Scale, ApiError> {
        let scale = call(self.api(client).get_scale(&self.name)).await?;
        if scale.metadata.uid.as_ref() != Some(&self.uid) {
            return Err(self.replaced());
        }
        Ok(Scale {
            replicas: scale.spec.and_then(|spec| spec.replicas).unwrap_or(0),
            version: scale.metadata.resource_version.unwrap_or_default(),
        })
    }

    /// Sets the replica count to `to`. The call fails with a conflict if the workload has changed
    /// since `read` was taken.
    pub async fn rescale(&self, client: &Client, read: &Scale, to: i32) -> Result<(), ApiError> {
        let patch =
            json!({"metadata": {"resourceVersion": read.version}, "spec": {"replicas": to}});
        let by_rouse = PatchParams { field_manager: Some("rouse".into()), ..Default::default() };
        call(self.api(client).patch_scale(&self.name, &by_rouse, &Patch::Merge(patch))).await?;
        Ok(())
    }
}

/// Formats the workload as `rouse/workload` and `kubectl` name it, such as `deployment/web`.
impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            WorkloadKind::Deployment => write!(f, "deployment/{}", self.name),
            WorkloadKind::StatefulSet => write!(f, "statefulset/{}", self.name),
        }
    }
}
