//! Docker's daemon: what it has, as its events tell, and the calls that change that.

mod container;
mod hazards;
mod labels;
mod mirror;
mod reach;

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::{Context, bail};
use bollard::{
    Docker,
    errors::Error,
    exec::StartExecResults,
    models::ExecConfig,
    query_parameters::{LogsOptions, StopContainerOptions},
};
use futures_util::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use rouse_core::backend::{Failure, Fault};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, timeout},
};

use self::mirror::Mirror;
pub use self::{
    container::{Container, State},
    labels::discover,
    reach::{Way, stays_open},
};
use crate::output::without_colours;

/// For a call that only reads.
const PATIENCE: Duration = Duration::from_secs(10);
/// A stop takes as long as it is told to.
const LONGEST_CALL: Duration = Duration::from_secs(2 * 86_400);
/// This stop timeout makes Docker wait for the container to exit, and never kill it.
const NEVER_KILL: i32 = -1;
const OUTPUT_LINES: usize = 30;
const LONGEST_LINE: usize = 2000;

pub struct Daemon {
    client: Docker,
    /// Its containers' addresses then mean nothing here.
    is_rootless: bool,
    mirror: watch::Sender<Mirror>,
    /// When the daemon was last asked about each container, if it then agreed with the mirror.
    confirmed: Mutex<HashMap<String, Instant>>,
    /// Is told when the daemon has disagreed with the mirror, which may mean that events have stopped.
    disagreement: Notify,
}

impl Daemon {
    /// Returns once it knows every container.
    pub async fn connect() -> anyhow::Result<Arc<Self>> {
        let connect = async {
            let client = Docker::connect_with_defaults()?.negotiate_version().await?;
            let options = client.info().await?.security_options.unwrap_or_default();
            let is_rootless = options.iter().any(|option| option.contains("rootless"));
            let (client, mirror) = (client.with_timeout(LONGEST_CALL), watch::Sender::default());
            let daemon = Arc::new(Self {
                client,
                is_rootless,
                mirror,
                confirmed: Mutex::default(),
                disagreement: Notify::new(),
            });
            daemon.start_following().await.map(|()| daemon)
        };
        let connected =
            timeout(3 * PATIENCE, connect).await.context("no answer").and_then(|daemon| daemon);
        connected.with_context(|| {
            let host = std::env::var("DOCKER_HOST").unwrap_or("unix:///var/run/docker.sock".into());
            format!("cannot use Docker at {host}; start it, let this user open that socket, or set DOCKER_HOST")
        })
    }

    /// Starts or unpauses it.
    pub async fn start(&self, container: &Container) -> Result<(), Failure> {
        let result = match container.state {
            State::Running => return Ok(()),
            State::Paused => self.client.unpause_container(&container.id).await,
            State::Stopped => self.client.start_container(&container.id, None).await,
        };
        self.refresh(&container.id).await;
        result.map_err(failure)
    }

    pub async fn pause(&self, container: &Container) -> Result<(), Failure> {
        let result = self.client.pause_container(&container.id).await;
        self.refresh(&container.id).await;
        result.map_err(failure)
    }

    pub async fn stop(&self, container: &Container, patience: Duration) -> Result<(), Failure> {
        if container.is_removed_when_stopped {
            return Err(Failure::new(Fault::Denied, hazards::WOULD_BE_DELETED));
        }
        let seconds = if patience == Duration::MAX {
            NEVER_KILL
        } else {
            patience.as_secs_f64().ceil() as i32
        };
        let options = StopContainerOptions { t: Some(seconds), signal: None };
        let result = self.client.stop_container(&container.id, Some(options)).await;
        self.refresh(&container.id).await;
        result.map_err(failure)
    }

    /// Docker itself would first run it a whole interval after the start.
    pub async fn check_health(&self, container: &Container) -> Result<(), String> {
        let Some((words, limit)) = &container.health_check else { return Ok(()) };
        let run = async {
            let cmd = Some(words.clone());
            let config = ExecConfig {
                cmd,
                attach_stdout: Some(true),
                attach_stderr: Some(true),
                ..ExecConfig::default()
            };
            let id = self.client.create_exec(&container.id, config).await?.id;
            if let StartExecResults::Attached { output, .. } =
                self.client.start_exec(&id, None).await?
            {
                output.try_for_each(async |_| Ok(())).await?;
            }
            match self.client.inspect_exec(&id).await?.exit_code {
                Some(0) => Ok(()),
                code => bail!("it exited with status {}", code.unwrap_or(-1)),
            }
        };
        let result = timeout(*limit, run).await.context("it timed out").and_then(|result| result);
        result.map_err(|error| format!("its health check failed: {error}"))
    }

    pub async fn output(&self, container: &str) -> Option<Vec<String>> {
        let tail = OUTPUT_LINES.to_string();
        let options = LogsOptions { stdout: true, stderr: true, tail, ..LogsOptions::default() };
        let lines = self.client.logs(container, Some(options)).take(OUTPUT_LINES).map_ok(|line| {
            without_colours(line.to_string().trim_end()).chars().take(LONGEST_LINE).collect()
        });
        timeout(Duration::from_secs(1), lines.try_collect()).await.ok()?.ok()
    }
}

fn failure(error: Error) -> Failure {
    let fault = match error {
        Error::DockerResponseServerError { status_code: 409, .. } => Fault::Locked,
        Error::DockerResponseServerError { status_code: 404 | 502..=504, .. } => Fault::Unavailable,
        Error::DockerResponseServerError { .. } => Fault::Broken,
        _ => Fault::Unavailable,
    };
    Failure::new(fault, format!("{:#}", anyhow::Error::new(error)))
}
