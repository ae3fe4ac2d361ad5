//! This module defines how a kind of backend is chosen and opened. Each folder that `--backend` can
//! name implements [`BackendKind`] once, and is listed in `KINDS`.

use std::sync::Arc;

use async_trait::async_trait;
use rouse_catalog::{Catalog, Discovery};
use rouse_core::Backend;
use url::Url;

use crate::{BackendConfig, docker::DockerBackend};

/// The outcome of one check by `rouse doctor`: what should be true, and what is wrong if it is not.
pub type DoctorFinding = (String, Result<(), String>);

/// A platform that `--backend` can name by the scheme of its URL.
#[async_trait]
pub trait BackendKind: Sync {
    /// Returns the URL schemes that choose this kind.
    fn schemes(&self) -> &[&str];

    /// Returns how this kind's URL is written, for `--help` and for error messages.
    fn url_form(&self) -> &str;

    /// Returns how this kind differs from an ordinary backend.
    fn traits(&self) -> BackendTraits {
        BackendTraits::default()
    }

    /// Checks the URL without calling anything, as `rouse check` needs.
    fn check_url(&self, _url: &Url) -> anyhow::Result<()> {
        Ok(())
    }

    /// Connects to the platform. An error ends the coordinator's start, so it says what to change.
    async fn open(&self, url: &Url, context: &BackendContext) -> anyhow::Result<OpenedBackend>;

    /// Runs this platform's own checks for `rouse doctor`, before the backend is opened.
    async fn examine(&self, _url: &Url, _config: &BackendConfig) -> Vec<DoctorFinding> {
        Vec::new()
    }

    /// Leaves every actor running as it would without Rouse, for `rouse release`. Returns what was
    /// done, as lines for people.
    async fn release(&self, _url: &Url, _config: &BackendConfig) -> anyhow::Result<Vec<String>> {
        anyhow::bail!(
            "--backend: write kubernetes://, since Rouse stores nothing in other platforms"
        )
    }
}

/// The ways in which a kind of backend can differ from an ordinary one. Each is `false` by default.
#[derive(Clone, Copy, Debug, Default)]
pub struct BackendTraits {
    /// The backend has a discovery, which follows all of the platform's actors and their settings.
    pub discovers_actors: bool,
    /// The URL only discovers containers, as `docker://` does, and runs no other actor. Containers
    /// are run by one replica, so it cannot be used with Valkey.
    pub only_discovers_containers: bool,
    /// The backend's actors are ready when a resume returns, so there is no ready check by default.
    pub needs_no_ready_check: bool,
    /// The backend has a lock of its own, so resumes go on by default while Valkey is down.
    pub has_own_lock: bool,
    /// One actor may be at several addresses at once, as a Service's pods are.
    pub has_many_addresses: bool,
    /// Every suspend is a stop and never a pause, so a quiet connection cannot outlive it.
    pub only_stops: bool,
    /// The actors that can be put to sleep take only callers that show a certificate.
    pub actors_need_mtls: bool,
}

/// The settings and shared parts that [`BackendKind::open`] may use.
pub struct BackendContext {
    /// The coordinator's flags for its backend.
    pub config: BackendConfig,
    /// The actors' settings, which change while Rouse runs.
    pub catalog: Arc<Catalog>,
    /// The backend for the file's `container` key, which `docker://` shares.
    pub(crate) containers: DockerBackend,
}

/// The result of [`BackendKind::open`]: a backend, and its discovery if it has one.
pub struct OpenedBackend {
    /// The backend, which gets the calls for every actor whose settings name no other.
    pub backend: Arc<dyn Backend>,
    /// The source of the backend's actors, if the platform can say which there are and how each is
    /// set up.
    pub discovery: Option<Box<dyn Discovery>>,
}

impl OpenedBackend {
    /// Wraps a backend that has no discovery.
    pub fn plain(backend: impl Backend + 'static) -> Self {
        Self { backend: Arc::new(backend), discovery: None }
    }
}
