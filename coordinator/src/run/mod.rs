//! The supervisor of `rouse run`, which keeps an Envoy and a coordinator running as child
//! processes. `cli::run` works out what to start, and calls [`supervise`].
//!
//! Both children outlive a crash of the supervisor itself, so no request fails, and the next run
//! takes over from there.

mod admin;
mod child;
mod folder;
mod info;

use std::{
    env,
    ffi::OsString,
    fs,
    net::{SocketAddr, TcpListener},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, anyhow, bail};
use rouse_backends::{AtExit, Programs};
use rouse_catalog::{Catalog, Directory};
use rouse_gateway::{AdminAddress, secrets::announce_changes};
use rouse_system::state;
use rustix::process::Signal;
use sd_notify::NotifyState;
use tokio::{
    signal::unix::{self, SignalKind, signal},
    time::{Instant, interval, timeout},
};
use tokio_util::task::AbortOnDropHandle;
use tracing_appender::non_blocking::NonBlockingBuilder;

use self::child::SupervisedProcess;
pub use self::{
    folder::{LAST_GOOD_FILE, StateFolder, TOKEN_FILE},
    info::RunInfo,
};
use crate::{stop_signals::StopSignals, telemetry::logging::flush};

const BOOTSTRAP: &str = "envoy-bootstrap.yaml";
/// How long open requests may take to finish when the run is stopped.
const DRAIN_TIME: Duration = Duration::from_secs(5);
/// How long Envoy has after SIGTERM before it is killed.
const ENVOY_EXIT_TIME: Duration = Duration::from_secs(2);
/// The most worker threads that Envoy gets. Each has a copy of the filter, and one machine's
/// programs need no more.
const MOST_WORKERS: usize = 4;
/// The state folder is checked this often, so that it is soon made again if it is deleted.
const FOLDER_CHECK_INTERVAL: Duration = Duration::from_secs(1);
const BUFFERED_LINES: usize = 8192;

/// Everything that the supervisor needs to start Envoy and the coordinator.
pub struct RunConfig {
    pub folder: StateFolder,
    /// The path of the Envoy program.
    pub envoy: PathBuf,
    /// The text of Envoy's bootstrap.
    pub bootstrap: String,
    /// The addresses at which Envoy takes clients. Each is checked to be free before Envoy starts.
    pub listens: Vec<SocketAddr>,
    pub envoy_admin: AdminAddress,
    /// The certificate files that Envoy reads, which the supervisor watches for changes.
    pub certificates: Vec<PathBuf>,
    /// The folder that Envoy watches, where the supervisor announces a changed certificate.
    pub sds_folder: PathBuf,
    /// The arguments that follow `rouse serve` on the coordinator's command line.
    pub serve_flags: Vec<OsString>,
    /// The coordinator's addresses, which are published for other commands to find.
    pub info: RunInfo,
    /// The text that is printed once Envoy and the coordinator are both ready.
    pub banner: String,
}

struct Supervisor {
    config: RunConfig,
    envoy: SupervisedProcess,
    coordinator: SupervisedProcess,
}

/// Starts Envoy and the coordinator, and restarts either when it ends. Returns after SIGTERM or
/// SIGINT, or a failure to start, once everything has stopped.
///
/// It changes this process's working directory to the state folder.
pub async fn supervise(config: RunConfig) -> anyhow::Result<()> {
    let mut stop_signals = StopSignals::catch()?;
    let hangups = signal(SignalKind::hangup())?;
    let _published = config.info.publish(&config.folder.path)?;
    let (console, unflushed) = NonBlockingBuilder::default()
        .buffered_lines_limit(BUFFERED_LINES)
        .finish(std::io::stdout());
    let workers = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_WORKERS);
    let envoy_flags = ["--config-path", BOOTSTRAP, "--disable-hot-restart", "--log-level", "warn"];
    let more_flags = ["--log-format", "%v", "--concurrency", &workers.to_string()];
    let envoy = SupervisedProcess {
        name: "envoy",
        program: config.envoy.clone(),
        arguments: envoy_flags.iter().chain(&more_flags).map(OsString::from).collect(),
        dir: config.folder.path.clone(),
        prefix: "envoy | ",
        console: console.clone(),
        running: None,
        started: Instant::now(),
    };
    let coordinator = SupervisedProcess {
        name: "coordinator",
        program: env::current_exe()?,
        arguments: [&["serve".into()], &config.serve_flags[..]].concat(),
        dir: env::current_dir()?,
        prefix: "",
        console,
        running: None,
        started: Instant::now(),
    };
    env::set_current_dir(&config.folder.path)?;

    let announcing = announce_changes(config.certificates.clone(), config.sds_folder.clone());
    let _announcing = AbortOnDropHandle::new(tokio::spawn(announcing));
    let mut supervisor = Supervisor { config, envoy, coordinator };
    let result = tokio::select! {
        result = supervisor.serve(hangups) => result,
        () = stop_signals.next() => Ok(()),
    };
    let _ = sd_notify::notify(&[NotifyState::Stopping]);
    supervisor.shut_down(stop_signals).await;
    flush(Some(unflushed));
    result
}

impl Supervisor {
    /// Starts both processes and keeps them running. Returns only if they cannot be started.
    async fn serve(&mut self, mut hangups: unix::Signal) -> anyhow::Result<()> {
        self.start().await?;
        let Self { config, envoy, coordinator } = self;
        let coordinators_admin = AdminAddress::Port(config.info.admin);
        let ready = async {
            admin::until_ready(&coordinators_admin, "/readyz").await;
            admin::until_ready(&config.envoy_admin, "/ready").await;
        };
        tokio::select! {
            () = ready => {}
            how = coordinator.until_ended() => return Err(anyhow!(how)),
            how = envoy.until_ended() => {
                check_ports_are_free(&config.listens)?;
                bail!("{how}; Rouse needs Envoy 1.37.6 or later, with V8");
            }
        }
        // Two programs can both bind a port before either listens. An Envoy that loses that race
        // keeps running, so its stats have to be checked.
        if admin::has_failed_to_listen(&config.envoy_admin).await {
            envoy.stop(ENVOY_EXIT_TIME).await;
            check_ports_are_free(&config.listens)?;
            bail!("Envoy cannot listen on one of its ports");
        }
        config.folder.remember_files(&config.sds_folder);
        coordinator.say(config.banner.trim_end());
        // This does nothing unless systemd has started the run as a service of `Type=notify`.
        let _ = sd_notify::notify(&[NotifyState::Ready]);
        let mut folder_checks = interval(FOLDER_CHECK_INTERVAL);
        loop {
            tokio::select! {
                biased;
                _ = folder_checks.tick() => {
                    if let Ok(true) = config.folder.restore() {
                        coordinator.say("rouse: the state folder was deleted, and has been made again");
                    }
                }
                how = coordinator.until_due() => coordinator.restart(&how),
                how = envoy.until_due() => envoy.restart(&how),
                _ = hangups.recv() => coordinator.signal(Signal::HUP),
            }
        }
    }

    /// Starts a new coordinator. An Envoy from the last run is kept if its bootstrap is the same,
    /// and is replaced otherwise.
    async fn start(&mut self) -> anyhow::Result<()> {
        let Self { config, envoy, coordinator } = self;
        // The last run's coordinator is killed, because one from the last release would stop its
        // programs on SIGTERM.
        let takes_over = coordinator.adopt();
        coordinator.kill().await;
        coordinator.arguments.extend(takes_over.then(|| "--restarted".into()));
        coordinator.start()?;
        coordinator.arguments.extend((!takes_over).then(|| "--restarted".into()));
        if envoy.adopt() && fs::read_to_string(BOOTSTRAP).is_ok_and(|last| last == config.bootstrap)
        {
            return Ok(());
        }
        envoy.stop(ENVOY_EXIT_TIME).await;
        check_ports_are_free(&config.listens)?;
        state::replace(BOOTSTRAP.as_ref(), &config.bootstrap)?;
        envoy.start()
    }

    /// Has the coordinator stop the programs that need others, while Envoy still leads to those.
    /// It then drains and stops Envoy, and stops the coordinator and the rest of the programs. Each
    /// further stop signal cuts one wait short.
    async fn shut_down(&self, mut stop_signals: StopSignals) {
        let coordinators_admin = AdminAddress::Port(self.config.info.admin);
        self.coordinator.signal(Signal::CONT);
        if admin::is_ready(&coordinators_admin, "/readyz").await {
            self.coordinator.signal(Signal::USR1);
            tokio::select! {
                () = admin::while_ready(&coordinators_admin, "/readyz") => {}
                _ = self.coordinator.until_ended() => {}
                () = stop_signals.next() => {}
            }
        }
        if self.envoy.running.is_some() {
            tokio::select! {
                _ = timeout(DRAIN_TIME, admin::drain_envoy(&self.config.envoy_admin)) => {}
                () = stop_signals.next() => {}
            }
        }
        self.envoy.stop(ENVOY_EXIT_TIME).await;
        self.coordinator.signal(Signal::TERM);
        tokio::select! {
            _ = self.coordinator.until_ended() => {}
            () = stop_signals.next() => self.coordinator.kill().await,
        }
        // The programs are stopped here too, in case the coordinator did not get that far. Once a
        // keeper has been told to stop, it finishes by itself.
        let catalog = Catalog::new(Directory::default(), Vec::new());
        if let Ok(programs) =
            Programs::open(&self.config.folder.path, catalog, AtExit::StopPrograms)
        {
            tokio::select! {
                biased;
                () = programs.shut_down() => {}
                () = stop_signals.next() => {}
            }
        }
    }
}

fn check_ports_are_free(listens: &[SocketAddr]) -> anyhow::Result<()> {
    for listen in listens {
        let fix = "free it, or choose another with --listen or `tcp`";
        TcpListener::bind(listen)
            .with_context(|| format!("{listen}: cannot listen there; {fix}"))?;
    }
    Ok(())
}
