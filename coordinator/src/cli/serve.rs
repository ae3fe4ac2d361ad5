//! `rouse serve`.

use std::{net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use rouse_core::{
    Coordinator, Surroundings,
    backend::Backend,
    config::{Config, OnStoreLoss, Policy},
    ready::Prober,
};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};
use tracing::{Level, warn};

use super::{backend_flags::BackendFlags, sections::Part, store_flags::StoreFlags, values};
use crate::{
    backend::{
        command::{Commands, Exits},
        kubernetes::Discovery,
    },
    descriptors::Descriptors,
    fleet::{Demands, Fleet, FleetBackend, Reloading, Remotes, Sources},
    net::{
        BearerToken, FlagFile,
        tls::{self, Identity},
    },
    server::{self, Replica},
    settings::{AllowedHosts, Settings},
    state,
    stores::Stores,
    telemetry::{Export, Metrics, logging},
    valkey::ValkeyStore,
};

#[derive(Clone, Copy, clap::ValueEnum)]
enum StoreLossMode {
    /// Keep requests for sleeping actors waiting
    Hold,
    /// Resume anyway, once for each replica
    Proceed,
}

#[derive(clap::Args)]
#[command(mut_arg("backend", |backend| backend.required_unless_present("config")))]
pub struct Flags {
    /// A rouse.yaml, for its actors and the flags under its `coordinator`
    #[arg(long, env = "ROUSE_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where to keep track of commands [default: one for each file, in the user's state folder]
    #[arg(long, env = "ROUSE_STATE_DIR", value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
    /// A copy of the file as it was last applied, to start from
    #[arg(long, hide = true)]
    last_good: Option<PathBuf>,
    /// Discovered actors may claim only this domain and hosts beneath it; it may hold {space}; repeatable
    #[arg(long, env = "ROUSE_ALLOW_HOSTS", value_name = "SUFFIX", value_delimiter = ',')]
    allow_hosts: Vec<AllowedHosts>,
    /// gRPC: rouse.v1.Coordinator, health and reflection
    #[arg(long, env = "ROUSE_LISTEN", value_name = "IP:PORT", default_value = "127.0.0.1:7400", value_parser = values::listen_address)]
    pub listen: SocketAddr,
    /// HTTP: /healthz, /readyz, /metrics, /status and a status page
    #[arg(long, env = "ROUSE_ADMIN_LISTEN", value_name = "IP:PORT", default_value = "127.0.0.1:7401", value_parser = values::listen_address)]
    pub admin_listen: SocketAddr,
    /// Shown as the lease holder; need not be unique [default: the host name]
    #[arg(long, env = "ROUSE_NODE_ID", value_name = "NAME", value_parser = node_id)]
    node_id: Option<String>,
    /// How long a frozen holder keeps its lease; at most 10s
    #[arg(long, env = "ROUSE_LEASE_TTL", value_name = "TIME", default_value = "2s", value_parser = values::lease_ttl)]
    lease_ttl: Duration,
    /// After SIGTERM, calls still running by then are cut off
    #[arg(long, env = "ROUSE_DRAIN_TIMEOUT", value_name = "TIME", default_value = "25s", value_parser = values::duration_or_zero)]
    drain_timeout: Duration,
    /// What to do while Valkey is down [default: hold; proceed for Substrate]
    #[arg(long, env = "ROUSE_ON_STORE_LOSS", value_name = "MODE")]
    on_store_loss: Option<StoreLossMode>,
    /// Requests that may wait, for a resume or a slow lookup
    #[arg(long, env = "ROUSE_MAX_WAITERS", value_name = "N", default_value = "20000", value_parser = values::limit)]
    max_waiters: usize,
    /// The same, for one actor
    #[arg(long, env = "ROUSE_MAX_WAITERS_PER_ACTOR", value_name = "N", default_value = "5000", value_parser = values::limit)]
    max_waiters_per_actor: usize,
    /// Resume calls at once; further actors queue
    #[arg(long, env = "ROUSE_MAX_CONCURRENT_RESUMES", value_name = "N", default_value = "1000", value_parser = values::limit)]
    max_concurrent_resumes: usize,
    /// Suspend calls at once; further idle actors queue
    #[arg(long, env = "ROUSE_MAX_CONCURRENT_SUSPENDS", value_name = "N", default_value = "64", value_parser = values::limit)]
    max_concurrent_suspends: usize,
    /// Certificate chain for --listen
    #[arg(long, env = "ROUSE_TLS_CERT", value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// Its key [default: in the certificate's file]
    #[arg(long, env = "ROUSE_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Admit only callers with a certificate from this CA
    #[arg(long, env = "ROUSE_TLS_CLIENT_CA", value_name = "FILE", requires = "tls_cert")]
    tls_client_ca: Option<PathBuf>,
    /// A caller that sends this token may put actors to sleep. Without one, only a caller at
    /// 127.0.0.1 or ::1, or with a certificate from --tls-client-ca may
    #[arg(long, env = "ROUSE_OPERATOR_TOKEN_FILE", value_name = "FILE")]
    operator_token_file: Option<PathBuf>,
    /// Logs go to standard error
    #[arg(long, env = "ROUSE_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    log_format: logging::Format,
    /// error, warn, info or debug
    #[arg(long, env = "ROUSE_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    log_level: Level,
    /// Export traces by OTLP over gRPC, like http://127.0.0.1:4317
    #[arg(long, env = "ROUSE_OTLP_ENDPOINT", value_name = "URL", hide_env_values = true)]
    otlp_endpoint: Option<String>,
    #[command(flatten)]
    backend: BackendFlags,
    #[command(flatten)]
    store: StoreFlags,
}

impl Flags {
    pub fn check(&self, settings: &Settings) -> anyhow::Result<()> {
        self.backend.backend.as_ref().map(|_| self.backend.url()).transpose()?;
        self.demands().check(settings)
    }

    fn demands(&self) -> Demands {
        let has_backend =
            self.backend.backend.is_some() && self.backend.docker_projects().is_none();
        Demands { has_backend, has_valkey: self.store.has_valkey() }
    }

    pub async fn run(self, settings: Option<Settings>) -> anyhow::Result<()> {
        let mut config = self.config(Descriptors::claim());
        settings.iter().try_for_each(|settings| self.check(settings))?;
        let is_docker = self.backend.docker_projects().is_some();
        if is_docker {
            self.backend.url()?;
            ensure!(
                !self.store.has_valkey(),
                "--valkey: remove it; containers are run by one replica only"
            );
        }
        let cluster = self.backend.cluster().await?;
        let usual: Option<Arc<dyn Backend>> = match &cluster {
            Some(cluster) => Some(cluster.clone()),
            None => self.demands().has_backend.then(|| self.backend.backend()).transpose()?,
        };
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
        let listeners = server::Listeners::bind(self.listen, self.admin_listen, tls)?;
        let export = Export::start(self.otlp_endpoint.as_deref(), &config.node)?;
        let _output = logging::start(self.log_format, self.log_level, export)?;
        if config.max_concurrent_resumes < self.max_concurrent_resumes {
            let lowered_to = config.max_concurrent_resumes;
            warn!(
                lowered_to,
                "too few file descriptors for --max-concurrent-resumes; raise `ulimit -Hn`"
            );
        }

        let (exits, exited) = mpsc::unbounded_channel();
        let fleet = (settings.is_some() || is_docker || cluster.is_some())
            .then(|| self.fleet(settings.as_ref(), &config, usual.clone(), exits))
            .transpose()?;
        let (backend, prober): (Arc<dyn Backend>, Arc<dyn Prober>) = match &fleet {
            Some(fleet) => (Arc::new(FleetBackend(fleet.clone())), fleet.clone()),
            None => (usual.context("give --backend or --config")?, Arc::new(self.backend.prober())),
        };
        // Before the core asks for any policy.
        if let (Some(fleet), Some(cluster)) = (&fleet, cluster) {
            fleet.follow_kubernetes(Discovery::start(cluster).await?);
        }
        config.listed = fleet.clone().map(|fleet| fleet as _);
        let stores = Stores::new(valkey.map(ValkeyStore::connect));
        let (metrics, node) = (Arc::new(Metrics::default()), config.node.clone());
        let surroundings = Surroundings {
            backend,
            store: stores.leases.clone(),
            records: stores.records.clone(),
            history: stores.history.clone(),
            prober,
            observer: metrics.clone(),
            spawn: Arc::new(|task| drop(tokio::spawn(task))),
            seed: random_seed()?,
        };
        let coordinator = Coordinator::new(config, surroundings);
        if let Some(fleet) = &fleet {
            fleet.start(&coordinator, exited);
            fleet.follow_docker().await?;
        }
        if let (Some(fleet), Some(first)) = (&fleet, settings) {
            let (demands, last_good) = (self.demands(), self.last_good.clone());
            let check = Arc::new(move |new: &Settings| {
                Part::ALL.into_iter().try_for_each(|part| part.check(new))?;
                demands.check(new)
            });
            let hangups = signal(SignalKind::hangup())?;
            tokio::spawn(Reloading { first, check, last_good, hangups }.run(fleet.clone()));
        }
        let replica = Replica { node, coordinator, fleet, stores, metrics, operator_token };
        server::run(Arc::new(replica), listeners, self.drain_timeout).await
    }

    fn fleet(
        &self,
        settings: Option<&Settings>,
        config: &Config,
        usual: Option<Arc<dyn Backend>>,
        exits: Exits,
    ) -> anyhow::Result<Arc<Fleet>> {
        let flags = self.backend.clone();
        let remotes = Remotes::new(usual, Box::new(move |url| flags.backend_at(url)));
        let commands = settings.filter(|_| !self.store.has_valkey()).map(|settings| {
            let usual_folder = || state::folder_for(&settings.source.path);
            Commands::open(&self.state_dir.clone().map_or_else(usual_folder, Ok)?, exits)
        });
        // A file with no commands must work where nothing can be written.
        let file = settings.map(|all| all.directory.clone()).unwrap_or_default();
        let needs_commands = file.listings().any(|one| one.spec.is_command());
        let commands = commands.filter(|opened| needs_commands || opened.is_ok()).transpose()?;
        let (allowed_hosts, projects) = (self.allow_hosts.clone(), self.backend.docker_projects());
        let sources = Sources { file, found: Vec::new(), allowed_hosts, projects };
        Ok(Fleet::new(
            sources,
            (*config.defaults).clone(),
            remotes,
            commands,
            self.backend.prober(),
        ))
    }

    fn config(&self, descriptors: Descriptors) -> Config {
        let host_name = || rustix::system::uname().nodename().to_string_lossy().into_owned();
        let on_store_loss = match self.on_store_loss {
            Some(StoreLossMode::Proceed) => OnStoreLoss::Proceed,
            // ateapi has a lock of its own, so a second resume is harmless there.
            None if self.backend.is_substrate() => OnStoreLoss::Proceed,
            Some(StoreLossMode::Hold) | None => OnStoreLoss::Wait,
        };
        Config {
            node: self.node_id.clone().unwrap_or_else(host_name),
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
    let is_fit = (1..=253).contains(&text.len()) && !text.chars().any(char::is_control);
    is_fit.then(|| text.to_owned()).ok_or("write 1 to 253 printable characters")
}

/// From the operating system: lease owners come from it, and must differ between replicas that
/// start at the same moment from the same image.
fn random_seed() -> anyhow::Result<u64> {
    let mut seed = [0; 8];
    let filled = tls::provider().secure_random.fill(&mut seed);
    ensure!(filled.is_ok(), "the system has no source of random numbers");
    Ok(u64::from_le_bytes(seed))
}
