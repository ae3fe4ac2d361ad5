//! What Rouse keeps of a Deployment or a StatefulSet, and its `scale` subresource.

use std::{collections::BTreeMap, fmt};

use k8s_openapi::api::{
    apps::v1 as apps,
    core::v1::{ObjectReference, PodTemplateSpec},
};
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, ListParams, ObjectMeta, Patch, PatchParams},
};
use serde_json::json;

use super::{
    api::{ApiError, call},
    hazards,
    mirror::Mirrored,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Deployment,
    StatefulSet,
}

#[derive(Debug)]
pub struct Workload {
    pub kind: Kind,
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub pod_labels: BTreeMap<String, String>,
    pub replicas: i32,
    /// Why it cannot make its pods. Only a Deployment says.
    pub refusal: Option<String>,
    /// Whether some of its pods come from an older template than the one that it has now.
    pub has_outdated_pods: bool,
    /// Whether its controller has seen its latest change, so that the two fields above are current.
    pub is_observed: bool,
    /// Whether scaling it down deletes its PersistentVolumeClaims.
    pub deletes_claims: bool,
    /// Where its pods keep data in a volume that ends with the pod.
    pub ephemeral_data: Option<String>,
    version: String,
}

/// As the API server had it just now.
pub struct Scale {
    pub replicas: i32,
    pub version: String,
}

impl From<apps::Deployment> for Workload {
    fn from(deployment: apps::Deployment) -> Self {
        let spec = deployment.spec.unwrap_or_default();
        let status = deployment.status.unwrap_or_default();
        let mut failures = status.conditions.into_iter().flatten();
        let failure = failures.find(|one| one.type_ == "ReplicaFailure" && one.status == "True");
        Self {
            refusal: failure.and_then(|failure| failure.message),
            has_outdated_pods: status.updated_replicas.unwrap_or(0) < status.replicas.unwrap_or(0),
            is_observed: status.observed_generation >= deployment.metadata.generation,
            ..Self::new(Kind::Deployment, deployment.metadata, spec.template, spec.replicas)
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
            deletes_claims: when_scaled.as_deref() == Some("Delete"),
            ..Self::new(Kind::StatefulSet, set.metadata, spec.template, spec.replicas)
        }
    }
}

impl Mirrored for Workload {
    fn succeed(&mut self, last: Option<&Self>) -> bool {
        last.is_none_or(|last| last.uid != self.uid || last.pod_labels != self.pod_labels)
    }
}

impl Workload {
    fn new(kind: Kind, meta: ObjectMeta, pod: PodTemplateSpec, replicas: Option<i32>) -> Self {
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
            ephemeral_data: pod.spec.as_ref().and_then(hazards::ephemeral_data),
            version: meta.resource_version.unwrap_or_default(),
        }
    }

    fn resource(&self) -> ApiResource {
        match self.kind {
            Kind::Deployment => ApiResource::erase::<apps::Deployment>(&()),
            Kind::StatefulSet => ApiResource::erase::<apps::StatefulSet>(&()),
        }
    }

    fn api(&self, client: &Client) -> Api<DynamicObject> {
        Api::namespaced_with(client.clone(), &self.namespace, &self.resource())
    }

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

    /// Reads the workload from the API server. Rouse may list workloads, and may not get one.
    pub async fn read_again(&self, client: &Client) -> Result<Self, ApiError> {
        let this_one = ListParams::default().fields(&format!("metadata.name={}", self.name));
        let found = match self.kind {
            Kind::Deployment => {
                let api = Api::<apps::Deployment>::namespaced(client.clone(), &self.namespace);
                call(api.list(&this_one)).await?.into_iter().next().map(Self::from)
            }
            Kind::StatefulSet => {
                let api = Api::<apps::StatefulSet>::namespaced(client.clone(), &self.namespace);
                call(api.list(&this_one)).await?.into_iter().next().map(Self::from)
            }
        };
        found.filter(|now| now.uid == self.uid).ok_or_else(|| self.replaced())
    }

    /// Returns its scale as of this reading. A change of it then fails if anything has changed since.
    pub fn scale(&self) -> Scale {
        Scale { replicas: self.replicas, version: self.version.clone() }
    }

    fn replaced(&self) -> ApiError {
        ApiError { status: Some(410), cause: format!("{self} has been replaced") }
    }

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

    /// A conflict, unless it is still as it was read.
    pub async fn rescale(&self, client: &Client, read: &Scale, to: i32) -> Result<(), ApiError> {
        let patch =
            json!({"metadata": {"resourceVersion": read.version}, "spec": {"replicas": to}});
        let by_rouse = PatchParams { field_manager: Some("rouse".into()), ..Default::default() };
        call(self.api(client).patch_scale(&self.name, &by_rouse, &Patch::Merge(patch))).await?;
        Ok(())
    }
}

/// As `rouse/workload` and `kubectl` name it.
impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            Kind::Deployment => write!(f, "deployment/{}", self.name),
            Kind::StatefulSet => write!(f, "statefulset/{}", self.name),
        }
    }
}
