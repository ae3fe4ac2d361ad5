//! The flags that say which backend to use, and how to reach it.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, bail, ensure};
use clap::builder::BoolishValueParser;
use rouse_core::{
    backend::Backend,
    config::{OnStoreLoss, Policy},
    ready::ReadyCheck,
    sleep::Idle,
};
use rouse_proto::ActorId;
use url::Url;

use super::values;
use crate::{
    backend::{
        credentials::Credentials,
        http::HttpBackend,
        kubernetes::Cluster,
        substrate::{Api, Options, SubstrateBackend, SuspendMode},
    },
    net::{
        Dialer, FlagFile, HostPort,
        tls::{self, Identity},
    },
    probe::NetworkProber,
    settings::Found,
};

const FORM: &str = "--backend: write http://HOST:PORT[/PATH], https://…, docker://, kubernetes:// or substrate://HOST:PORT";
const DEFAULT_SUBSTRATE_ROUTE_TTL: Duration = Duration::from_secs(5);

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Backend")]
pub struct BackendFlags {
    /// The platform: http://…, https://…, docker://[PROJECT,…], kubernetes://[NAMESPACE,…] or substrate://HOST:PORT
    #[arg(long, env = "ROUSE_BACKEND", value_name = "URL", hide_env_values = true)]
    pub backend: Option<String>,
    /// After this a lookup is overdue, and another is sent beside it
    #[arg(long, env = "ROUSE_LOOKUP_TIMEOUT", value_name = "TIME", default_value = "2s", value_parser = values::duration)]
    pub lookup_timeout: Duration,
    /// The only bound on one resume call
    #[arg(long, env = "ROUSE_RESUME_TIMEOUT", value_name = "TIME", default_value = "5m", value_parser = values::duration)]
    resume_timeout: Duration,
    /// Put an actor to sleep once it has gone unused for this long: 2s or more, or never [default: off]
    #[arg(long, env = "ROUSE_IDLE", value_name = "TIME", value_parser = values::idle)]
    idle: Option<Idle>,
    /// The bound on one suspend call
    #[arg(long, env = "ROUSE_SUSPEND_TIMEOUT", value_name = "TIME", default_value = "5m", value_parser = values::duration)]
    suspend_timeout: Duration,
    /// After a resume, wait for: tcp, http, http:/PATH or none [default: tcp; none for Substrate]
    #[arg(long, env = "ROUSE_READY_CHECK", value_name = "CHECK", value_parser = values::ready_check)]
    ready_check: Option<ReadyCheck>,
    /// The bound on one probe
    #[arg(long, env = "ROUSE_READY_TIMEOUT", value_name = "TIME", default_value = "5s", value_parser = values::duration)]
    ready_timeout: Duration,
    /// CA certificates to trust [default: the system's]
    #[arg(long, env = "ROUSE_BACKEND_CA", value_name = "FILE")]
    backend_ca: Option<PathBuf>,
    /// Client certificate chain
    #[arg(long, env = "ROUSE_BACKEND_CERT", value_name = "FILE")]
    backend_cert: Option<PathBuf>,
    /// Its key [default: in the certificate's file]
    #[arg(long, env = "ROUSE_BACKEND_KEY", value_name = "FILE", requires = "backend_cert")]
    backend_key: Option<PathBuf>,
    /// Bearer token to send
    #[arg(long, env = "ROUSE_BACKEND_TOKEN_FILE", value_name = "FILE")]
    backend_token_file: Option<PathBuf>,
    /// Name in the backend's certificate [default: the URL's host]
    #[arg(long, env = "ROUSE_BACKEND_SERVER_NAME", value_name = "NAME", value_parser = values::server_name)]
    backend_server_name: Option<String>,
    /// Use no TLS to substrate://
    #[arg(long, env = "ROUSE_BACKEND_PLAINTEXT", value_parser = BoolishValueParser::new())]
    backend_plaintext: bool,
    /// The version that ateapi runs [default: 2026-08]
    #[arg(long, env = "ROUSE_SUBSTRATE_API", value_name = "VERSION")]
    substrate_api: Option<Api>,
    /// The workers' port [default: 443; 80 for 2026-07]
    #[arg(long, env = "ROUSE_SUBSTRATE_WORKER_PORT", value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    substrate_worker_port: Option<u16>,
    /// How long Envoy may cache a worker's address [default: 5s; always 0s for 2026-07]
    #[arg(long, env = "ROUSE_SUBSTRATE_ROUTE_TTL", value_name = "TIME", value_parser = values::duration_or_zero)]
    substrate_route_ttl: Option<Duration>,
    /// When a suspend counts as done, on v1 [default: synchronous]
    #[arg(long, env = "ROUSE_SUBSTRATE_SUSPEND_MODE", value_name = "MODE")]
    substrate_suspend_mode: Option<SuspendMode>,
}

impl BackendFlags {
    pub fn is_substrate(&self) -> bool {
        self.url().is_ok_and(|url| url.scheme() == "substrate")
    }

    /// With `docker://`, the Compose projects that it names.
    pub fn docker_projects(&self) -> Option<Vec<String>> {
        self.places("docker://")
    }

    /// With `kubernetes://`.
    pub async fn cluster(&self) -> anyhow::Result<Option<Arc<Cluster>>> {
        let Some(namespaces) = self.places("kubernetes://") else { return Ok(None) };
        self.url()?;
        Cluster::new(namespaces, self.ready_check()).await.map(Some)
    }

    fn places(&self, scheme: &str) -> Option<Vec<String>> {
        let list = self.backend.as_ref()?.strip_prefix(scheme)?.trim_end_matches('/');
        Some(Found::list(list).map(str::to_owned).collect())
    }

    pub fn policy(&self) -> Policy {
        Policy {
            ready_check: self.ready_check(),
            resume_timeout: self.resume_timeout,
            idle: self.idle,
            suspend_timeout: self.suspend_timeout,
            may_stop_unseen: true,
            on_store_loss: OnStoreLoss::Wait,
            max_waiters: usize::MAX,
        }
    }

    fn ready_check(&self) -> ReadyCheck {
        self.ready_check.clone().unwrap_or(if self.is_substrate() {
            ReadyCheck::None
        } else {
            ReadyCheck::Tcp
        })
    }

    pub fn prober(&self) -> NetworkProber {
        NetworkProber { timeout: self.ready_timeout }
    }

    pub fn backend(&self) -> anyhow::Result<Arc<dyn Backend>> {
        let url = self.url()?;
        let (uses_tls, default_port) = match url.scheme() {
            "http" => (false, 80),
            "https" if self.backend_plaintext => {
                bail!("--backend-plaintext: remove it, or use an http:// URL")
            }
            "https" => (true, 443),
            "substrate" if matches!(url.path(), "" | "/") => (!self.backend_plaintext, 443),
            _ => bail!(FORM),
        };
        let peer = HostPort::of_url(&url, default_port).context(FORM)?;
        let token_file = FlagFile::given("--backend-token-file", self.backend_token_file.as_ref());
        let credentials = Credentials::new(self.dialer(uses_tls)?, token_file)?;
        if self.is_substrate() {
            let api = self.substrate_api.unwrap_or_default();
            ensure!(
                api == Api::V1 || (self.idle.is_none() && self.substrate_suspend_mode.is_none()),
                "--idle and --substrate-suspend-mode need --substrate-api v1; Rouse cannot suspend actors on Substrate {api}"
            );
            return Ok(Arc::new(SubstrateBackend::new(
                peer,
                credentials,
                self.substrate_options(api)?,
            )?));
        }
        ensure!(
            self.substrate_api.is_none()
                && self.substrate_worker_port.is_none()
                && self.substrate_route_ttl.is_none()
                && self.substrate_suspend_mode.is_none(),
            "--substrate-api, --substrate-worker-port, --substrate-route-ttl and --substrate-suspend-mode need a substrate:// URL in --backend"
        );
        Ok(Arc::new(HttpBackend::new(&url, peer, credentials, self.idle.is_some()).context(FORM)?))
    }

    /// For an actor's own `backend`. It is shown no credential that is meant for another server.
    pub fn backend_at(&self, url: &Url) -> anyhow::Result<Arc<dyn Backend>> {
        let mut own = Self { backend: Some(url.to_string()), ..self.clone() };
        (own.substrate_api, own.substrate_worker_port, own.substrate_route_ttl) =
            (None, None, None);
        (own.backend_plaintext, own.substrate_suspend_mode) = (false, None);
        let is_foreign = self.url().is_ok_and(|usual| usual.origin() != url.origin());
        if is_foreign {
            own.backend_token_file = None;
        }
        if is_foreign || url.scheme() == "http" {
            (own.backend_ca, own.backend_cert, own.backend_server_name) = (None, None, None);
        }
        own.backend()
    }

    // Not parsed by clap, whose errors would repeat a password.
    pub fn url(&self) -> anyhow::Result<Url> {
        let url = self.backend.as_deref().and_then(|text| Url::parse(text).ok()).context(FORM)?;
        ensure!(url.query().is_none() && url.fragment().is_none(), "{FORM}, with no query");
        ensure!(
            url.scheme() != "docker" || (matches!(url.path(), "" | "/") && url.port().is_none()),
            "--backend: write docker://, or docker://PROJECT for one Compose project. DOCKER_HOST names the daemon"
        );
        let mut namespaces = self.places("kubernetes://").into_iter().flatten();
        ensure!(
            namespaces
                .all(|name| ActorId::from_parts(None, &name).is_ok_and(|id| id.as_str() == name)),
            "--backend: write kubernetes://, or kubernetes://NAMESPACE,… for some namespaces. KUBECONFIG names the cluster"
        );
        ensure!(
            url.username().is_empty() && url.password().is_none(),
            "--backend: take the login out of the URL, and use --backend-token-file or --backend-cert"
        );
        Ok(url)
    }

    fn dialer(&self, uses_tls: bool) -> anyhow::Result<Dialer> {
        let ca = FlagFile::given("--backend-ca", self.backend_ca.as_ref());
        let identity = Identity::given(
            FlagFile::given("--backend-cert", self.backend_cert.as_ref()),
            FlagFile::given("--backend-key", self.backend_key.as_ref()),
        );
        if !uses_tls {
            ensure!(
                ca.is_none() && identity.is_none() && self.backend_server_name.is_none(),
                "--backend-ca, --backend-cert and --backend-server-name need TLS: use https://, or substrate:// without --backend-plaintext"
            );
            return Ok(Dialer::default());
        }
        let config = tls::client(ca, identity, self.is_substrate().then_some(b"h2"))?;
        Ok(Dialer { tls: Some(Arc::new(config)), server_name: self.backend_server_name.clone() })
    }

    fn substrate_options(&self, api: Api) -> anyhow::Result<Options> {
        let route_ttl = match (api.workers_check_identity(), self.substrate_route_ttl) {
            (true, given) => given.unwrap_or(DEFAULT_SUBSTRATE_ROUTE_TTL),
            (false, None | Some(Duration::ZERO)) => Duration::ZERO,
            (false, Some(_)) => bail!(
                "--substrate-route-ttl: remove it; {api} workers do not check which actor a request is for, so no route may be cached"
            ),
        };
        let worker_port = self.substrate_worker_port.unwrap_or(api.worker_port());
        Ok(Options {
            api,
            worker_port,
            route_ttl,
            suspend_mode: self.substrate_suspend_mode.unwrap_or_default(),
        })
    }
}
