//! This module defines the flags that say which backend to use and how to reach it. `rouse serve`
//! and `rouse doctor` include them, and the `Registry` opens its backends from them.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{anyhow, ensure};
use clap::builder::BoolishValueParser;
use rouse_catalog::{QuietConnections, values};
use rouse_core::{Idle, OnStoreLoss, Policy, ReadyCheck};
use rouse_system::{
    Dialer, FlagFile,
    tls::{self, Identity},
};
use url::Url;

use crate::{
    BackendKind, BackendTraits, KINDS, busy::BusyConfig, credentials::Credentials,
    kubernetes::KubernetesConfig, substrate::SubstrateConfig,
};

/// The flags that say which backend to use, and how to call it.
#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Backend")]
pub struct BackendConfig {
    /// The URL of the platform that runs the actors.
    #[arg(long, env = "ROUSE_BACKEND", value_name = "URL", hide_env_values = true, help = format!("The platform: {}", url_forms()))]
    pub backend: Option<String>,
    /// How long a lookup may take before another is sent beside it
    ///
    /// Keep this timeout above the time that the backend's lookups usually take.
    #[arg(long, env = "ROUSE_LOOKUP_TIMEOUT", value_name = "TIME", default_value = "2s", value_parser = values::duration)]
    pub lookup_timeout: Duration,
    /// How long one resume call may take, even if no request waits for it any more
    ///
    /// Rouse cuts off a resume call that takes longer than this, and then makes the call again.
    #[arg(long, env = "ROUSE_RESUME_TIMEOUT", value_name = "TIME", default_value = "5m", value_parser = values::duration)]
    resume_timeout: Duration,
    /// Put an actor to sleep once it has gone unused for this long: from 2s to a year, or never
    /// [default: off]
    #[arg(long, env = "ROUSE_IDLE", value_name = "TIME", value_parser = values::idle)]
    pub idle: Option<Idle>,
    /// Whether a WebSocket or a TCP connection keeps its actor awake while no data passes, for
    /// actors that have no such key
    #[arg(
        long,
        env = "ROUSE_QUIET_CONNECTIONS",
        value_name = "MODE",
        default_value = "keep_awake"
    )]
    quiet_connections: QuietConnections,
    /// The flags that say how actors are asked whether they are busy.
    #[command(flatten)]
    pub busy: BusyConfig,
    /// How long one suspend call may take
    ///
    /// Rouse cuts off a suspend call that takes longer than this, and then does not know whether the
    /// actor has stopped.
    #[arg(long, env = "ROUSE_SUSPEND_TIMEOUT", value_name = "TIME", default_value = "5m", value_parser = values::duration)]
    suspend_timeout: Duration,
    /// After a resume, wait for: tcp, http, http:/PATH or none [default: tcp; none for Substrate]
    #[arg(long, env = "ROUSE_READY_CHECK", value_name = "CHECK", value_parser = values::ready_check)]
    ready_check: Option<ReadyCheck>,
    /// How long one probe of a ready check may take
    #[arg(long, env = "ROUSE_READY_TIMEOUT", value_name = "TIME", default_value = "5s", value_parser = values::duration)]
    pub(crate) ready_timeout: Duration,
    /// CA certificates to trust for the backend [default: the system's]
    #[arg(long, env = "ROUSE_BACKEND_CA", value_name = "FILE")]
    backend_ca: Option<PathBuf>,
    /// Client certificate chain to show the backend
    #[arg(long, env = "ROUSE_BACKEND_CERT", value_name = "FILE")]
    backend_cert: Option<PathBuf>,
    /// Private key for --backend-cert [default: in the certificate's file]
    #[arg(long, env = "ROUSE_BACKEND_KEY", value_name = "FILE")]
    backend_key: Option<PathBuf>,
    /// Bearer token to send to the backend
    #[arg(long, env = "ROUSE_BACKEND_TOKEN_FILE", value_name = "FILE")]
    backend_token_file: Option<PathBuf>,
    /// Name in the backend's certificate [default: the URL's host]
    #[arg(long, env = "ROUSE_BACKEND_SERVER_NAME", value_name = "NAME", value_parser = values::server_name)]
    backend_server_name: Option<String>,
    /// Connect to a substrate:// backend without TLS
    #[arg(long, env = "ROUSE_BACKEND_PLAINTEXT", value_parser = BoolishValueParser::new())]
    pub(crate) backend_plaintext: bool,
    #[command(flatten)]
    pub(crate) kubernetes: KubernetesConfig,
    #[command(flatten)]
    pub(crate) substrate: SubstrateConfig,
}

/// Returns how the URL of each kind of backend is written.
fn url_forms() -> String {
    KINDS.iter().map(|kind| kind.url_form()).collect::<Vec<_>>().join(", ")
}

/// Returns the error for a URL that no kind of backend can use.
pub(crate) fn unusable_url() -> anyhow::Error {
    anyhow!("--backend: write {}, with no query", url_forms())
}

impl BackendConfig {
    /// Returns the kind of backend that `--backend` names and its checked URL, or `None` if the
    /// flag is not given. The URL is parsed here and not by clap, whose errors would repeat a
    /// password.
    pub fn chosen(&self) -> anyhow::Result<Option<(&'static dyn BackendKind, Url)>> {
        let Some(text) = &self.backend else { return self.busy.check(false).map(|()| None) };
        let is_plain = |url: &Url| url.query().is_none() && url.fragment().is_none();
        let url = Url::parse(text).ok().filter(is_plain).ok_or_else(unusable_url)?;
        let kind = KINDS.iter().find(|kind| kind.schemes().contains(&url.scheme()));
        let kind = *kind.ok_or_else(unusable_url)?;
        kind.check_url(&url)?;
        ensure!(
            url.username().is_empty() && url.password().is_none(),
            "--backend: take the login out of the URL, and use --backend-token-file or --backend-cert"
        );
        self.kubernetes.check_fits(&url)?;
        self.substrate.check_fits(&url)?;
        self.busy.check(kind.traits().actors_need_mtls)?;
        Ok(Some((kind, url)))
    }

    /// Returns the traits of the backend that `--backend` names, or the ordinary ones if it names
    /// none.
    pub fn traits(&self) -> BackendTraits {
        self.chosen().ok().flatten().map(|(kind, _)| kind.traits()).unwrap_or_default()
    }

    /// Returns the policy that these flags give an actor that has no settings of its own.
    pub fn policy(&self) -> Policy {
        let traits = self.traits();
        let default_check =
            if traits.needs_no_ready_check { ReadyCheck::None } else { ReadyCheck::Tcp };
        let on_store_loss =
            if traits.has_own_lock { OnStoreLoss::Proceed } else { OnStoreLoss::Wait };
        Policy {
            backend: "default".into(),
            ready_check: self.ready_check.clone().unwrap_or(default_check),
            resume_timeout: self.resume_timeout,
            idle: self.idle,
            suspend_timeout: self.suspend_timeout,
            may_stop_unseen: true,
            sleeps_when_quiet: self.quiet_connections == QuietConnections::Sleep,
            sleep_closes_connections: traits.only_stops,
            on_store_loss,
            max_waiters: usize::MAX,
            ..Policy::default()
        }
    }

    /// Returns the flags for an actor's own `backend`, without any credential meant for another
    /// server.
    pub(crate) fn for_server(&self, url: &Url) -> Self {
        let mut own = Self { backend_plaintext: false, ..self.clone() };
        let is_foreign =
            matches!(self.chosen(), Ok(Some((_, default))) if default.origin() != url.origin());
        if is_foreign {
            own.backend_token_file = None;
        }
        if is_foreign || url.scheme() == "http" {
            (own.backend_ca, own.backend_cert, own.backend_server_name) = (None, None, None);
        }
        own
    }

    /// Loads the token and the certificates for a backend that is called over the network. `alpn`
    /// is the protocol to ask for in the TLS handshake.
    pub(crate) fn credentials(
        &self,
        uses_tls: bool,
        alpn: Option<&'static [u8]>,
    ) -> anyhow::Result<Credentials> {
        let ca = FlagFile::given("--backend-ca", self.backend_ca.as_ref());
        let identity = Identity::given(
            FlagFile::given("--backend-cert", self.backend_cert.as_ref()),
            FlagFile::given("--backend-key", self.backend_key.as_ref()),
        );
        ensure!(
            uses_tls || (ca.is_none() && identity.is_none() && self.backend_server_name.is_none()),
            "--backend-ca, --backend-cert and --backend-server-name need TLS: use https://, or substrate:// without --backend-plaintext"
        );
        let tls = uses_tls.then(|| tls::client(ca, identity, alpn)).transpose()?.map(Arc::new);
        let dialer = Dialer { tls, server_name: self.backend_server_name.clone() };
        let token_file = FlagFile::given("--backend-token-file", self.backend_token_file.as_ref());
        Credentials::new(dialer, token_file)
    }
}
