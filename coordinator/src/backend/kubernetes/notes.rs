//! What Rouse keeps in the cluster, in ConfigMaps in its own namespace. Writing to a workload or
//! beside it would take a right to change its pods.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api,
    api::{ObjectMeta, PostParams},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    Cluster,
    api::{ApiError, call},
    workload::Workload,
};

const KEY: &str = "v1";

/// Of one workload.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Note {
    /// For people.
    pub workload: String,
    /// What it had before it was last scaled to zero.
    pub replicas: i32,
    /// The newest that has been used on it.
    pub token: u64,
    pub phase: Phase,
    /// How many scale-downs in a row something else has undone.
    pub undone: u32,
    /// Until when it is left running for that, in seconds.
    pub left_until: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    #[default]
    Awake,
    /// A scale-down that requires this version of the workload may be on its way.
    Stopping { version: String },
    /// In seconds.
    Asleep { since: i64 },
}

/// A value, with the version that a write of it requires.
pub struct Stored<T> {
    pub value: T,
    name: String,
    version: Option<String>,
}

impl Cluster {
    fn config_maps(&self) -> Api<ConfigMap> {
        Api::default_namespaced(self.client.clone())
    }

    pub(super) async fn read_note(&self, workload: &Workload) -> Result<Stored<Note>, ApiError> {
        let mut note: Stored<Note> = self.read(&workload.uid).await?;
        note.value.workload = format!("{}/{workload}", workload.namespace);
        Ok(note)
    }

    pub(super) async fn delete_note(&self, workload: &Workload) {
        let name = format!("rouse-{}", workload.uid);
        // Every replica tries.
        let _ = call(self.config_maps().delete(&name, &Default::default())).await;
    }

    pub(super) async fn read<T>(&self, subject: &str) -> Result<Stored<T>, ApiError>
    where
        T: Default + DeserializeOwned,
    {
        let name = format!("rouse-{subject}");
        let found = call(self.config_maps().get_opt(&name)).await?.unwrap_or_default();
        let value = found.data.as_ref().and_then(|data| data.get(KEY));
        let value = value.map_or(Ok(T::default()), |text| serde_json::from_str(text));
        let value = value.map_err(|error| ApiError {
            status: Some(422),
            cause: format!("cannot read the ConfigMap {name}; mend or delete it: {error}"),
        })?;
        Ok(Stored { value, name, version: found.metadata.resource_version })
    }

    /// A conflict, if another has written it since it was read.
    pub(super) async fn write<T: Serialize>(&self, stored: &mut Stored<T>) -> Result<(), ApiError> {
        let metadata = ObjectMeta {
            name: Some(stored.name.clone()),
            resource_version: stored.version.clone(),
            labels: Some([("app.kubernetes.io/managed-by".into(), "rouse".into())].into()),
            ..ObjectMeta::default()
        };
        let data = Some([(KEY.into(), serde_json::json!(stored.value).to_string())].into());
        let (new, api) = (ConfigMap { metadata, data, ..Default::default() }, self.config_maps());
        let written = match stored.version {
            Some(_) => call(api.replace(&stored.name, &PostParams::default(), &new)).await?,
            None => call(api.create(&PostParams::default(), &new)).await?,
        };
        stored.version = written.metadata.resource_version;
        Ok(())
    }
}
