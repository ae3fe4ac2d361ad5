//! Supervises an Envoy and a coordinator. Both outlive a crash of the run itself, so no request
//! fails, and the next run takes over from there.

mod admin;
mod child;
mod record;

use std::{
    env,
    ffi::OsString,
    fs,
    net::{SocketAddr, TcpListener},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, anyhow, bail};
use rustix::process::Signal;
use tokio::{
    signal::unix::{self, SignalKind, signal},
    sync::mpsc,
    time::timeout,
};
use tokio_util::task::AbortOnDropHandle;
use tracing_appender::non_blocking::NonBlockingBuilder;

use self::child::Child;
pub use self::record::Record;
use crate::{
    backend::command::Commands,
    envoy::{Admin, secrets::announce_changes},
    state,
    telemetry::logging::flush,
};

const BOOTSTRAP: &str = "envoy-bootstrap.yaml";
const DRAIN_TIME: Duration = Duration::from_secs(5);
const ENVOY_EXIT_TIME: Duration = Duration::from_secs(2);
/// Each has a copy of the filter, and one machine's programs need no more.
const MOST_WORKERS: usize = 4;
const BUFFERED_LINES: usize = 8192;

pub struct Plan {
    pub folder: PathBuf,
    pub envoy: PathBuf,
    pub bootstrap: String,
    pub listens: Vec<SocketAddr>,
    pub envoy_admin: Admin,
    /// The certificate files that Envoy reads, and the folder where it hears that they have changed.
    pub certificates: Vec<PathBuf>,
    pub sds_folder: PathBuf,
    pub serve_flags: Vec<OsString>,
    pub record: Record,
    /// Printed once it serves.
    pub greeting: String,
}

struct Run {
    plan: Plan,
    envoy: Child,
    coordinator: Child,
}

struct Stops([unix::Signal; 2]);

impl Stops {
    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

/// Returns after SIGTERM or SIGINT, once everything has stopped.
pub async fn supervise(plan: Plan) -> anyhow::Result<()> {
    let mut stops = Stops([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]);
    let hangups = signal(SignalKind::hangup())?;
    let _published = plan.record.publish(&plan.folder)?;
    let (console, unflushed) = NonBlockingBuilder::default()
        .buffered_lines_limit(BUFFERED_LINES)
        .finish(std::io::stdout());
    let workers = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_WORKERS);
    let envoy_flags = ["--config-path", BOOTSTRAP, "--disable-hot-restart", "--log-level", "warn"];
    let envoy = Child {
        name: "envoy",
        program: plan.envoy.clone(),
        arguments: [
            &envoy_flags[..],
            &["--log-format", "%v", "--concurrency", &workers.to_string()],
        ]
        .concat()
        .into_iter()
        .map(Into::into)
        .collect(),
        dir: plan.folder.clone(),
        prefix: "envoy | ",
        console: console.clone(),
        running: None,
    };
    let coordinator = Child {
        name: "coordinator",
        program: env::current_exe()?,
        arguments: [&["serve".into()], &plan.serve_flags[..]].concat(),
        dir: env::current_dir()?,
        prefix: "",
        console,
        running: None,
    };
    env::set_current_dir(&plan.folder)?;

    let announcing = announce_changes(plan.certificates.clone(), plan.sds_folder.clone());
    let _announcing = AbortOnDropHandle::new(tokio::spawn(announcing));
    let mut run = Run { plan, envoy, coordinator };
    let result = tokio::select! {
        result = run.serve(hangups) => result,
        () = stops.next() => Ok(()),
    };
    run.shut_down(stops).await;
    flush(Some(unflushed));
    result
}

impl Run {
    /// Returns only if it cannot start.
    async fn serve(&mut self, mut hangups: unix::Signal) -> anyhow::Result<()> {
        self.start().await?;
        let Self { plan, envoy, coordinator } = self;
        let coordinators_admin = Admin::Port(plan.record.admin);
        let ready = async {
            admin::until_ready(&coordinators_admin, "/readyz").await;
            admin::until_ready(&plan.envoy_admin, "/ready").await;
        };
        tokio::select! {
            () = ready => {}
            how = coordinator.until_ended() => return Err(anyhow!(how)),
            how = envoy.until_ended() => {
                check_ports_are_free(&plan.listens)?;
                bail!("{how}; Rouse needs Envoy 1.37.6 or later, with V8");
            }
        }
        // Two programs can both bind a port before either listens. Envoy outlives losing that race.
        if admin::has_failed_to_listen(&plan.envoy_admin).await {
            envoy.stop(ENVOY_EXIT_TIME).await;
            check_ports_are_free(&plan.listens)?;
            bail!("Envoy cannot listen on one of its ports");
        }
        coordinator.say(plan.greeting.trim_end());
        loop {
            tokio::select! {
                how = coordinator.until_due() => coordinator.restart(&how),
                how = envoy.until_due() => envoy.restart(&how),
                _ = hangups.recv() => coordinator.signal(Signal::HUP),
            }
        }
    }

    async fn start(&mut self) -> anyhow::Result<()> {
        let Self { plan, envoy, coordinator } = self;
        // Killed, because it would stop its programs if it were asked to end.
        if coordinator.adopt() {
            coordinator.kill().await;
        }
        coordinator.start()?;
        if envoy.adopt() && fs::read_to_string(BOOTSTRAP).is_ok_and(|last| last == plan.bootstrap) {
            return Ok(());
        }
        envoy.stop(ENVOY_EXIT_TIME).await;
        check_ports_are_free(&plan.listens)?;
        state::replace(BOOTSTRAP.as_ref(), &plan.bootstrap)?;
        envoy.start()
    }

    /// Another signal cuts each wait short.
    async fn shut_down(&self, mut stops: Stops) {
        if self.envoy.running.is_some() {
            tokio::select! {
                _ = timeout(DRAIN_TIME, admin::drain_envoy(&self.plan.envoy_admin)) => {}
                () = stops.next() => {}
            }
        }
        self.envoy.stop(ENVOY_EXIT_TIME).await;
        self.coordinator.signal(Signal::TERM);
        tokio::select! {
            _ = self.coordinator.until_ended() => {}
            () = stops.next() => self.coordinator.kill().await,
        }
        // In case the coordinator did not get that far. Once told, each keeper finishes by itself.
        if let Ok(commands) = Commands::open(&self.plan.folder, mpsc::unbounded_channel().0) {
            tokio::select! {
                biased;
                () = commands.shut_down() => {}
                () = stops.next() => {}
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
