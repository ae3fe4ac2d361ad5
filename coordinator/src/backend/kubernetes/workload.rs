//! What Rouse keeps of a Deployment or a StatefulSet, and its `scale` subresource.

use std::{collections::BTreeMap, fmt};

use k8s_openapi::api::{
    apps::v1 as apps,
    core::v1::{ObjectReference, PodTemplateSpec},
};
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, ObjectMeta, Patch, PatchParams},
};
use serde_json::json;

use super::{
    api::{ApiError, call},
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
}

/// As the API server had it just now.
pub struct Scale {
    pub replicas: i32,
    pub version: String,
}

impl From<apps::Deployment> for Workload {
    fn from(deployment: apps::Deployment) -> Self {
        let spec = deployment.spec.unwrap_or_default();
        let conditions = deployment.status.and_then(|status| status.conditions);
        let mut failures = conditions.into_iter().flatten();
        let failure = failures.find(|one| one.type_ == "ReplicaFailure" && one.status == "True");
        Self {
            refusal: failure.and_then(|failure| failure.message),
            ..Self::new(Kind::Deployment, deployment.metadata, spec.template, spec.replicas)
        }
    }
}

impl From<apps::StatefulSet> for Workload {
    fn from(set: apps::StatefulSet) -> Self {
        let spec = set.spec.unwrap_or_default();
        Self::new(Kind::StatefulSet, set.metadata, spec.template, spec.replicas)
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

    pub async fn read_scale(&self, client: &Client) -> Result<Scale, ApiError> {
        let scale = call(self.api(client).get_scale(&self.name)).await?;
        if scale.metadata.uid.as_ref() != Some(&self.uid) {
            return Err(ApiError { status: Some(410), cause: format!("{self} has been replaced") });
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
