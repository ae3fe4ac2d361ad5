//! The command `rouse serve`, which runs one coordinator replica. This module defines the replica's
//! settings, builds the catalog, backends, stores and core from them, and hands the result to
//! [`server::run`].

use std::{net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use anyhow::ensure;
use clap::builder::BoolishValueParser;
use rouse_backends::{ActorProber, AtExit, BackendConfig, Programs, Registry};
use rouse_catalog::{AllowedHosts, Catalog, Settings, values};
use rouse_core::{Config, Coordinator, Dependencies, OnStoreLoss, Policy};
use rouse_system::{
    BearerToken, Descriptors, FlagFile, state,
    tls::{self, Identity},
};
use rouse_valkey::ValkeyStore;
use tokio::signal::unix::{SignalKind, signal};
use tracing::{Level, warn};

use super::{sections::ConfigSection, store_flags::StoreFlags};
use crate::{
    reload::{ActorConstraints, Reloader, review_changed_actors},
    server::{self, Listeners, ServerState, links::ActorUrl},
    stores::Stores,
    telemetry::{Metrics, TraceExport, logging},
};

#[derive(Clone, Copy, clap::ValueEnum)]
enum StoreLossMode {
    /// Keep requests for sleeping actors waiting
    Hold,
    /// Resume anyway, once for each replica
    Proceed,
}

/// The settings of a coordinator. They are the flags of `rouse serve`, its ROUSE_* variables, and
/// the keys under `coordinator` in `rouse.yaml`.
#[derive(clap::Args)]
pub struct CoordinatorConfig {
    /// A rouse.yaml, for its actors and the flags under its `coordinator`
    #[arg(long, env = "ROUSE_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where to keep track of running programs [default: one for each file, in the user's state folder]
    #[arg(long, env = "ROUSE_STATE_DIR", value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
    /// A copy of the file as it was last applied, to start from
    #[arg(long, hide = true)]
    last_good: Option<PathBuf>,
    /// Leave the programs running at SIGTERM, since `rouse run` starts another coordinator
    #[arg(long, hide = true)]
    supervised: bool,
    /// Start even if Docker or a waiting page has gone, since other actors depend on this start
    #[arg(long, hide = true)]
    restarted: bool,
    /// Labels and annotations may claim only this domain and hosts beneath it; it may hold {space};
    /// repeatable [default: any host]
    #[arg(long, env = "ROUSE_ALLOW_HOSTS", value_name = "SUFFIX", value_delimiter = ',')]
    allow_hosts: Vec<AllowedHosts>,
    /// Where to serve gRPC: rouse.v1.Coordinator, health and reflection
    #[arg(long, env = "ROUSE_LISTEN", value_name = "IP:PORT", default_value = "127.0.0.1:7400", value_parser = values::listen_address)]
    pub listen: SocketAddr,
    /// Where to serve HTTP: /healthz, /readyz, /metrics, /status and a status page
    #[arg(long, env = "ROUSE_ADMIN_LISTEN", value_name = "IP:PORT", default_value = "127.0.0.1:7401", value_parser = values::listen_address)]
    pub admin_listen: SocketAddr,
    /// Make a listener on 0.0.0.0 take IPv6 too, if this machine has it
    #[arg(long, env = "ROUSE_DUAL_STACK", value_parser = BoolishValueParser::new())]
    dual_stack: bool,
    /// The name shown when this replica holds a lease; need not be unique [default: the host name]
    #[arg(long, env = "ROUSE_NODE_ID", value_name = "NAME", value_parser = node_id)]
    node_id: Option<String>,
    /// How long a frozen replica keeps its lease on an actor, and so delays its wake; from 100ms to 10s
    #[arg(long, env = "ROUSE_LEASE_TTL", value_name = "TIME", default_value = "2s", value_parser = values::lease_ttl)]
    lease_ttl: Duration,
    /// How long calls may go on after SIGTERM before they are cut off
    #[arg(long, env = "ROUSE_DRAIN_TIMEOUT", value_name = "TIME", default_value = "25s", value_parser = values::duration_or_zero)]
    drain_timeout: Duration,
    /// What to do while Valkey is down [default: hold; proceed for Substrate]
    #[arg(long, env = "ROUSE_ON_STORE_LOSS", value_name = "MODE")]
    on_store_loss: Option<StoreLossMode>,
    /// How many requests may wait on this replica, for a resume or a slow lookup; all spaces share it
    #[arg(long, env = "ROUSE_MAX_WAITERS", value_name = "N", default_value = "20000", value_parser = values::limit)]
    max_waiters: usize,
    /// How many requests may wait on this replica for any one actor
    #[arg(long, env = "ROUSE_MAX_WAITERS_PER_ACTOR", value_name = "N", default_value = "5000", value_parser = values::limit)]
    max_waiters_per_actor: usize,
    /// How many resume calls may be under way at once
    ///
    /// Further actors queue, in order within each space, and a request whose deadline passes in the
    /// queue gets no_capacity. The limit is lowered to half of `ulimit -Hn`.
    #[arg(long, env = "ROUSE_MAX_CONCURRENT_RESUMES", value_name = "N", default_value = "1000", value_parser = values::limit)]
    max_concurrent_resumes: usize,
    /// How many suspend calls may be under way at once; further idle actors queue
    #[arg(long, env = "ROUSE_MAX_CONCURRENT_SUSPENDS", value_name = "N", default_value = "64", value_parser = values::limit)]
    max_concurrent_suspends: usize,
    /// Threads that serve calls [default: 1 with an HTTP or Substrate backend and no --config;
    /// otherwise one for each core]
    ///
    /// One thread does the same work for less CPU. Raise it if a replica keeps a whole core busy,
    /// or add replicas.
    #[arg(long, env = "ROUSE_THREADS", value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// The certificate chain with which --listen serves TLS
    #[arg(long, env = "ROUSE_TLS_CERT", value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// Private key for --tls-cert [default: in the certificate's file]
    #[arg(long, env = "ROUSE_TLS_KEY", value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// Admit only callers with a certificate from this CA
    #[arg(long, env = "ROUSE_TLS_CLIENT_CA", value_name = "FILE")]
    tls_client_ca: Option<PathBuf>,
    /// A file with the operator's token, which the status page's buttons and programs' output need
    ///
    /// A caller that sends the token may also use `rouse sleep` from another machine. Without it,
    /// that takes a caller at 127.0.0.1 or ::1, or one with a certificate from --tls-client-ca.
    #[arg(long, env = "ROUSE_OPERATOR_TOKEN_FILE", value_name = "FILE")]
    pub operator_token_file: Option<PathBuf>,
    /// The form of the status page's links to actors: the gateway's scheme, host pattern and port
    ///
    /// An actor that has `hosts` of its own is linked by the first of those, with this scheme and
    /// port.
    #[arg(
        long,
        env = "ROUSE_ACTOR_URL",
        value_name = "URL",
        default_value = "http://{name}.{space}.localhost:8080",
        overrides_with = "actor_url"
    )]
    actor_url: ActorUrl,
    /// The format of the logs, which go to standard error
    #[arg(long, env = "ROUSE_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    log_format: logging::LogFormat,
    /// How much to log: error, warn, info or debug
    #[arg(long, env = "ROUSE_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    log_level: Level,
    /// Export traces by OTLP over gRPC, like http://127.0.0.1:4317
    ///
    /// The export of traces uses no TLS. The usual OTEL_* variables work too.
    #[arg(long, env = "ROUSE_OTLP_ENDPOINT", value_name = "URL", hide_env_values = true)]
    otlp_endpoint: Option<String>,
    #[command(flatten)]
    pub backend: BackendConfig,
    #[command(flatten)]
    store: StoreFlags,
}

impl CoordinatorConfig {
    /// Checks that the backend's settings are valid, and that a coordinator with these settings can
    /// run every actor in the file.
    pub fn check(&self, settings: &Settings) -> anyhow::Result<()> {
        self.backend.chosen()?;
        self.constraints().check(settings)
    }

    /// Returns how many threads serve calls, or `None` for one on each core. A single thread takes
    /// about a fifth less CPU for each call, but any long computation stalls it. Reading a file of
    /// actors or following a discovery is such a computation, so those replicas keep all the cores.
    pub fn threads(&self) -> Option<usize> {
        let only_calls = self.config.is_none() && !self.backend.traits().discovers_actors;
        self.threads.map(usize::from).or(only_calls.then_some(1))
    }

    fn constraints(&self) -> ActorConstraints {
        let has_backend =
            self.backend.backend.is_some() && !self.backend.traits().only_discovers_containers;
        ActorConstraints { has_backend, has_valkey: self.store.has_valkey() }
    }

    /// Starts the replica, and returns once a signal has made it drain. `settings` is the file that
    /// `--config` names, if any.
    pub async fn run(self, settings: Option<Settings>) -> anyhow::Result<()> {
        ensure!(
            settings.is_some() || self.backend.backend.is_some(),
            "give --backend, or --config with a rouse.yaml"
        );
        let mut config = self.config(Descriptors::claim());
        settings.iter().try_for_each(|settings| self.check(settings))?;
        ensure!(
            !(self.backend.traits().only_discovers_containers && self.store.has_valkey()),
            "--valkey: remove it; containers are run by one replica only"
        );
        let valkey = self.store.valkey()?;
        let identity = Identity::given(
            FlagFile::given("--tls-cert", self.tls_cert.as_ref()),
            FlagFile::given("--tls-key", self.tls_key.as_ref()),
        );
        let client_ca = FlagFile::given("--tls-client-ca", self.tls_client_ca.as_ref());
        let tls = identity.map(|identity| tls::server(identity, client_ca)).transpose()?;
        let operator_token =
            FlagFile::given("--operator-token-file", self.operator_token_file.as_ref());
        let operator_token = operator_token.map(BearerToken::load).transpose()?;
        let grpc = server::bind("--listen", self.listen, self.dual_stack)?;
        let listeners = Listeners {
            grpc,
            admin: server::bind("--admin-listen", self.admin_listen, self.dual_stack)?,
            tls,
        };
        let export = TraceExport::start(self.otlp_endpoint.as_deref(), &config.node)?;
        let _logging = logging::start(self.log_format, self.log_level, export)?;
        if config.max_concurrent_resumes < self.max_concurrent_resumes {
            warn!(
                lowered_to = config.max_concurrent_resumes,
                "too few file descriptors for --max-concurrent-resumes; raise `ulimit -Hn`"
            );
        }

        let file = settings.as_ref().map(|settings| settings.directory.clone()).unwrap_or_default();
        let catalog = Catalog::new(file, self.allow_hosts.clone());
        let programs =
            settings.as_ref().map_or(Ok(None), |settings| self.programs(settings, &catalog))?;
        let base = (*config.defaults).clone();
        let (registry, discovery) =
            Registry::open(self.backend.clone(), base, catalog.clone(), programs, self.restarted)
                .await?;
        config.listed = (settings.is_some() || discovery.is_some()).then(|| registry.clone() as _);
        // If no actor has settings of its own, there is one backend and no choice to make.
        let backend = registry
            .default_backend()
            .filter(|_| config.listed.is_none())
            .unwrap_or(registry.clone());
        // The catalog has to be complete before the core asks for any actor's policy.
        discovery.into_iter().for_each(|discovery| catalog.follow(discovery));
        let stores = Stores::new(valkey.map(ValkeyStore::connect));
        let (metrics, node) = (Arc::new(Metrics::default()), config.node.clone());
        let dependencies = Dependencies {
            backend: backend.clone(),
            store: stores.leases.clone(),
            records: stores.records.clone(),
            history: stores.history.clone(),
            prober: Arc::new(ActorProber::new(&self.backend, catalog.clone())),
            observer: metrics.clone(),
            spawn: Arc::new(|task| drop(tokio::spawn(task))),
            // Lease owners are derived from the seed, so it must differ between replicas that start
            // at the same moment from the same image.
            seed: u64::from_le_bytes(tls::random_bytes()?),
        };
        let coordinator = Coordinator::new(config, dependencies);
        tokio::spawn(review_changed_actors(catalog.clone(), coordinator.clone()));
        if let Some(first) = settings {
            let (constraints, last_good) = (self.constraints(), self.last_good.clone());
            let check = Arc::new(move |new: &Settings| {
                ConfigSection::ALL.into_iter().try_for_each(|section| section.check(new))?;
                constraints.check(new)
            });
            let hangups = signal(SignalKind::hangup())?;
            tokio::spawn(Reloader { first, check, last_good, hangups }.run(catalog.clone()));
        }
        let replica = ServerState {
            node,
            coordinator,
            catalog,
            backend,
            registry,
            is_wound_down: false.into(),
            stores,
            metrics,
            operator_token,
            actor_url: self.actor_url,
        };
        server::run(Arc::new(replica), listeners, self.drain_timeout).await
    }

    /// Opens the state folder in which running commands are tracked. Returns `None` if commands
    /// cannot run here, as when Valkey is in use.
    fn programs(
        &self,
        settings: &Settings,
        catalog: &Arc<Catalog>,
    ) -> anyhow::Result<Option<Arc<Programs>>> {
        if self.store.has_valkey() {
            return Ok(None);
        }
        let folder =
            self.state_dir.clone().map_or_else(|| state::folder_for(&settings.source.path), Ok);
        let at_exit = if self.supervised { AtExit::LeavePrograms } else { AtExit::StopPrograms };
        let programs = folder.and_then(|folder| Programs::open(&folder, catalog.clone(), at_exit));
        // A file with no commands must work where nothing can be written.
        let has_commands = settings.directory.listings().any(|one| one.spec.command().is_some());
        if has_commands { programs.map(Some) } else { Ok(programs.ok()) }
    }

    /// Returns the core's config, with each limit on concurrent calls lowered to what the process's
    /// file descriptors allow.
    fn config(&self, descriptors: Descriptors) -> Config {
        let host_name = || rustix::system::uname().nodename().to_string_lossy().into_owned();
        let on_store_loss = match self.on_store_loss {
            Some(StoreLossMode::Proceed) => OnStoreLoss::Proceed,
            Some(StoreLossMode::Hold) => OnStoreLoss::Wait,
            None => self.backend.policy().on_store_loss,
        };
        Config {
            node: self.node_id.clone().unwrap_or_else(host_name),
            is_only_replica: !self.store.has_valkey(),
            lease_ttl: self.lease_ttl,
            lookup_timeout: self.backend.lookup_timeout,
            max_waiters: self.max_waiters,
            max_concurrent_resumes: self.max_concurrent_resumes.min(descriptors.for_resumes()),
            max_concurrent_suspends: self.max_concurrent_suspends.min(descriptors.for_checks()),
            max_concurrent_checks: descriptors.for_checks(),
            defaults: Arc::new(Policy {
                on_store_loss,
                max_waiters: self.max_waiters_per_actor,
                ..self.backend.policy()
            }),
            listed: None,
        }
    }
}

fn node_id(text: &str) -> Result<String, &'static str> {
    let is_valid = (1..=253).contains(&text.len()) && !text.chars().any(char::is_control);
    is_valid.then(|| text.to_owned()).ok_or("write 1 to 253 printable characters")
}
