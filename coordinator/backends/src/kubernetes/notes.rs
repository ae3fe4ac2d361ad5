//! This module stores what Rouse must remember in the cluster: a [`Note`] for each workload, which
//! `wake` and `sleep` use, and a few other values, such as the assignments of the gateways' ports.
//!
//! Each is JSON in a ConfigMap in Rouse's own namespace. Writing to a workload, or beside it, would
//! take a right that could also change its pods.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, ListParams, ObjectMeta, PostParams, Preconditions},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    KubernetesBackend,
    api::{ApiError, call},
    workload::Workload,
};

/// The key in each ConfigMap's data that holds the JSON.
const KEY: &str = "v1";
/// The label that has the value `rouse` on each ConfigMap that Rouse creates.
const MANAGED_BY: &str = "app.kubernetes.io/managed-by";

/// What Rouse remembers of one workload between a sleep and the next wake, in the ConfigMap
/// `rouse-UID`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Note {
    /// The workload, as `NAMESPACE/KIND/NAME`.
    pub workload: String,
    /// The replica count that the workload had before it was last scaled to zero.
    pub replicas: i32,
    /// The newest fencing token that has been used on the workload.
    pub token: u64,
    pub phase: NotePhase,
    /// The number of scale-downs in a row that something other than Rouse has undone.
    pub undone: u32,
    /// The time until which the workload is left running because of undone scale-downs, in seconds
    /// since the Unix epoch.
    pub left_until: i64,
}

/// How far Rouse has got in scaling a workload down.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NotePhase {
    /// No scale-down by Rouse is under way or in force.
    #[default]
    Awake,
    /// A scale-down that requires this version of the workload may be on its way.
    Stopping { version: String },
    /// Rouse scaled the workload to zero at this time, in seconds since the Unix epoch.
    Asleep { since: i64 },
}

/// A value from a ConfigMap, with the version that a write of it requires.
#[derive(Clone)]
pub struct Versioned<T> {
    pub value: T,
    /// The ConfigMap's metadata, which has no `resourceVersion` if the ConfigMap does not exist yet.
    metadata: ObjectMeta,
}

impl<T: Default + DeserializeOwned> Versioned<T> {
    /// Returns the default value, for a ConfigMap `rouse-SUBJECT` that does not exist.
    pub fn absent(subject: &str) -> Self {
        let labels = Some([(MANAGED_BY.into(), "rouse".into())].into());
        let metadata = ObjectMeta { name: Some(name_of(subject)), labels, ..ObjectMeta::default() };
        Self { value: T::default(), metadata }
    }

    /// Reads the value in a ConfigMap.
    pub fn parse(found: ConfigMap) -> Result<Self, ApiError> {
        let value = found.data.as_ref().and_then(|data| data.get(KEY));
        let value = value.map_or(Ok(T::default()), |text| serde_json::from_str(text));
        let value = value.map_err(|error| ApiError {
            status: Some(422),
            cause: format!(
                "cannot read the ConfigMap {}; mend or delete it: {error}",
                found.name_any()
            ),
        })?;
        Ok(Self { value, metadata: ObjectMeta { managed_fields: None, ..found.metadata } })
    }

    /// Returns whether the ConfigMap existed when it was read.
    pub fn exists(&self) -> bool {
        self.metadata.resource_version.is_some()
    }
}

/// Returns the name of the ConfigMap that stores what Rouse remembers of a subject.
pub fn name_of(subject: &str) -> String {
    format!("rouse-{subject}")
}

impl KubernetesBackend {
    fn config_maps(&self) -> Api<ConfigMap> {
        Api::default_namespaced(self.client.clone())
    }

    /// Reads the workload's note, which is a default one if none has been written.
    pub(super) async fn read_note(&self, workload: &Workload) -> Result<Versioned<Note>, ApiError> {
        let mut note: Versioned<Note> = self.read(&workload.uid).await?;
        note.value.workload = format!("{}/{workload}", workload.namespace);
        Ok(note)
    }

    /// Deletes the ConfigMap that a value was read from, unless it has been written since.
    pub(super) async fn delete<T>(&self, stored: &Versioned<T>) -> Result<(), ApiError> {
        let ObjectMeta { name, resource_version, .. } = stored.metadata.clone();
        let unchanged =
            DeleteParams::default().preconditions(Preconditions { resource_version, uid: None });
        match call(self.config_maps().delete(&name.unwrap_or_default(), &unchanged)).await {
            Err(error) if !error.is_gone() => Err(error),
            _ => Ok(()),
        }
    }

    /// Returns the subject of every ConfigMap that Rouse has created. This takes the right to list
    /// them, which a coordinator does not have.
    pub(super) async fn stored_subjects(&self) -> Result<Vec<String>, ApiError> {
        let own = ListParams::default().labels(&format!("{MANAGED_BY}=rouse"));
        let listed = call(self.config_maps().list(&own)).await?;
        Ok(listed
            .iter()
            .filter_map(|one| Some(one.name_any().strip_prefix("rouse-")?.into()))
            .collect())
    }

    /// Reads the value in the ConfigMap `rouse-SUBJECT`, or the default value if there is no such
    /// ConfigMap.
    pub(super) async fn read<T>(&self, subject: &str) -> Result<Versioned<T>, ApiError>
    where
        T: Default + DeserializeOwned,
    {
        let found = call(self.config_maps().get_opt(&name_of(subject))).await?;
        found.map_or_else(|| Ok(Versioned::absent(subject)), Versioned::parse)
    }

    /// Writes the value back, and updates its version. The write fails with a conflict if another
    /// has written the ConfigMap since it was read.
    pub(super) async fn write<T: Serialize>(
        &self,
        stored: &mut Versioned<T>,
    ) -> Result<(), ApiError> {
        let data = Some([(KEY.into(), serde_json::json!(stored.value).to_string())].into());
        let new = ConfigMap { metadata: stored.metadata.clone(), data, ..Default::default() };
        let (api, params) = (self.config_maps(), PostParams::default());
        let written = match stored.metadata.resource_version {
            Some(_) => call(api.replace(&new.name_any(), &params, &new)).await?,
            None => call(api.create(&params, &new)).await?,
        };
        stored.metadata.resource_version = written.metadata.resource_version;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_stored_format_is_read_and_written_whole() {
        for phase in [
            json!("awake"),
            json!({"stopping": {"version": "41"}}),
            json!({"asleep": {"since": 9}}),
        ] {
            let stored = json!({"workload": "shop/deployment/web", "replicas": 3, "token": 7, "phase": phase, "undone": 1, "left_until": 5});
            let note: Note = serde_json::from_value(stored.clone()).unwrap();
            assert_eq!((KEY, json!(note)), ("v1", stored));
        }
    }
}
