//! This module connects to Docker's daemon, and makes the calls with which `DockerBackend` starts,
//! pauses, stops and checks containers. The modules `cache`, `stops`, `reach`, `hazards` and `logs` hold more of
//! [`Daemon`]'s methods.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::Context;
use bollard::{
    Docker,
    errors::Error,
    exec::StartExecResults,
    models::{ExecConfig, HealthStatusEnum},
    query_parameters::StopContainerOptions,
};
use futures_util::TryStreamExt;
use parking_lot::Mutex;
use rouse_core::{Failure, Fault};

use tokio::{
    sync::{Notify, watch},
    time::{Instant, timeout},
};

use super::{Container, ContainerState, cache::ContainerCache, hazards, stops::RecentChanges};

/// How long a call that only reads may take.
pub(super) const READ_TIMEOUT: Duration = Duration::from_secs(10);
/// The client's own timeout. It is too long to matter, since a stop takes as long as its stop
/// timeout allows.
const LONGEST_CALL: Duration = Duration::from_secs(2 * 86_400);
/// This stop timeout makes Docker wait for the container to exit, and never kill it.
const NEVER_KILL: i32 = -1;
/// A connection to Docker's daemon, with a cache of its containers.
pub struct Daemon {
    pub(super) client: Docker,
    /// Whether Docker runs rootless, in which case its containers' own addresses cannot be reached
    /// from this machine.
    pub(super) is_rootless: bool,
    pub(super) cache: watch::Sender<ContainerCache>,
    /// When the daemon was last asked about each container, by id, if it then agreed with the
    /// cache.
    pub(super) confirmed: Mutex<HashMap<String, Instant>>,
    /// Is notified when the daemon has disagreed with the cache, which may mean that events have
    /// stopped.
    pub(super) disagreement: Notify,
    pub(super) recent: Mutex<RecentChanges>,
}

impl Daemon {
    /// Connects to the daemon that `DOCKER_HOST` names, or to the default socket, and returns once
    /// the containers have been listed.
    pub async fn connect() -> anyhow::Result<Arc<Self>> {
        let connect = async {
            let client = Docker::connect_with_defaults()?.negotiate_version().await?;
            let options = client.info().await?.security_options.unwrap_or_default();
            let is_rootless = options.iter().any(|option| option.contains("rootless"));
            let (client, cache) = (client.with_timeout(LONGEST_CALL), watch::Sender::default());
            let (confirmed, disagreement, recent) = Default::default();
            let daemon =
                Arc::new(Self { client, is_rootless, cache, confirmed, disagreement, recent });
            daemon.start_following().await.map(|()| daemon)
        };
        let connected = timeout(3 * READ_TIMEOUT, connect).await.context("no answer").flatten();
        connected.with_context(|| {
            let host = std::env::var("DOCKER_HOST").unwrap_or("unix:///var/run/docker.sock".into());
            format!("cannot use Docker at {host}; start it, let this user open that socket, or set DOCKER_HOST")
        })
    }

    /// Starts a stopped container or unpauses a paused one, and refreshes the cache.
    pub async fn start(&self, container: &Container) -> Result<(), Failure> {
        let result = match container.state {
            ContainerState::Running => return Ok(()),
            ContainerState::Paused => self.client.unpause_container(&container.id).await,
            ContainerState::Stopped => self.client.start_container(&container.id, None).await,
        };
        self.refresh(&container.id).await;
        result.map_err(failure)
    }

    /// Pauses a container, and refreshes the cache.
    pub async fn pause(&self, container: &Container) -> Result<(), Failure> {
        let result = self.client.pause_container(&container.id).await;
        self.refresh(&container.id).await;
        result.map_err(failure)
    }

    /// Stops a container, and refreshes the cache. Docker kills the container after `stop_timeout`,
    /// or never if that is `Duration::MAX`. A container that a stop would delete is left alone, and
    /// gives `Fault::Denied`.
    pub async fn stop(&self, container: &Container, stop_timeout: Duration) -> Result<(), Failure> {
        if container.is_removed_when_stopped {
            return Err(Failure::new(Fault::Denied, hazards::WOULD_BE_DELETED));
        }
        let seconds = i32::try_from(stop_timeout.as_millis().div_ceil(1000)).unwrap_or(NEVER_KILL);
        let options = StopContainerOptions { t: Some(seconds), signal: None };
        self.recent.lock().note_own_stop(container, true);
        let result =
            self.client.stop_container(&container.id, Some(options)).await.map_err(failure);
        // If the call has broken off, the daemon goes on with the stop.
        if result.as_ref().is_err_and(|failure| failure.fault != Fault::Unavailable) {
            self.recent.lock().note_own_stop(container, false);
        }
        self.refresh(&container.id).await;
        result
    }

    /// Runs the container's own health check once, and passes if it has none. Docker itself would
    /// first run the check a whole interval after the start. If Rouse may not run it, as behind a
    /// proxy that denies `exec`, Docker's own verdict counts.
    pub async fn check_health(&self, container: &Container) -> Result<(), String> {
        let Some((words, limit)) = &container.health_check else { return Ok(()) };
        match timeout(*limit, self.execute(container, words)).await {
            Ok(Ok(0)) => Ok(()),
            Ok(Ok(code)) => Err(format!("its health check failed: it exited with status {code}")),
            Ok(Err(_)) if self.is_called_healthy(container).await => Ok(()),
            Ok(Err(error)) => Err(format!(
                "Docker does not call it healthy yet, and Rouse cannot run its health check: {error}"
            )),
            Err(_) => Err("its health check failed: it timed out".into()),
        }
    }

    /// Runs a command in a container, and returns its exit status.
    async fn execute(&self, container: &Container, words: &[String]) -> Result<i64, Error> {
        let config = ExecConfig {
            cmd: Some(words.to_vec()),
            attach_stdout: Some(true),
            attach_stderr: Some(true),
            ..ExecConfig::default()
        };
        let id = self.client.create_exec(&container.id, config).await?.id;
        if let StartExecResults::Attached { output, .. } = self.client.start_exec(&id, None).await?
        {
            output.try_for_each(async |_| Ok(())).await?;
        }
        Ok(self.client.inspect_exec(&id).await?.exit_code.unwrap_or(-1))
    }

    async fn is_called_healthy(&self, container: &Container) -> bool {
        let described =
            timeout(READ_TIMEOUT, self.client.inspect_container(&container.id, None)).await;
        let status = described.ok().and_then(|described| described.ok()?.state?.health?.status);
        status == Some(HealthStatusEnum::HEALTHY)
    }
}

/// Turns an error of the daemon's into a failure that says whether the call is worth repeating.
pub(super) fn failure(error: Error) -> Failure {
    let fault = match error {
        Error::DockerResponseServerError { status_code: 409, .. } => Fault::Locked,
        Error::DockerResponseServerError { status_code: 404 | 502..=504, .. } => Fault::Unavailable,
        Error::DockerResponseServerError { .. } => Fault::Broken,
        _ => Fault::Unavailable,
    };
    Failure::new(fault, format!("{:#}", anyhow::Error::new(error)))
}
