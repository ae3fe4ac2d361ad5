//! This module defines the flags for `substrate://`, which `BackendConfig` includes, and opens the
//! backend from them.

use std::time::Duration;

use anyhow::{bail, ensure};
use async_trait::async_trait;
use rouse_catalog::values::{self, SubstrateApi};
use rouse_system::HostPort;
use url::Url;

use super::{AteapiReplicas, SubstrateBackend, SubstrateOptions, SuspendMode};
use crate::{BackendContext, BackendKind, BackendTraits, OpenedBackend, config::unusable_url};

const DEFAULT_ROUTE_TTL: Duration = Duration::from_secs(5);

/// The flags that apply only to a `substrate://` backend.
#[derive(Clone, Default, PartialEq, clap::Args)]
pub struct SubstrateConfig {
    /// The version of Substrate's API that ateapi runs [default: 2026-08]
    #[arg(long, env = "ROUSE_SUBSTRATE_API", value_name = "VERSION")]
    substrate_api: Option<SubstrateApi>,
    /// The port that Substrate's workers listen on [default: 443; 80 for 2026-07]
    #[arg(long, env = "ROUSE_SUBSTRATE_WORKER_PORT", value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    substrate_worker_port: Option<u16>,
    /// How long Envoy may cache a worker's address [default: 5s; always 0s for 2026-07]
    #[arg(long, env = "ROUSE_SUBSTRATE_ROUTE_TTL", value_name = "TIME", value_parser = values::duration_or_zero)]
    substrate_route_ttl: Option<Duration>,
    /// When a suspend counts as done, with --substrate-api v1 [default: synchronous]
    #[arg(long, env = "ROUSE_SUBSTRATE_SUSPEND_MODE", value_name = "MODE")]
    substrate_suspend_mode: Option<SuspendMode>,
}

impl SubstrateConfig {
    /// Refuses these flags beside any other backend, where they would silently do nothing.
    pub fn check_fits(&self, url: &Url) -> anyhow::Result<()> {
        ensure!(
            url.scheme() == "substrate" || *self == Self::default(),
            "--substrate-api, --substrate-worker-port, --substrate-route-ttl and --substrate-suspend-mode need a substrate:// URL in --backend"
        );
        Ok(())
    }

    /// Checks the flags against the API's version, and fills in that version's defaults.
    fn options(&self, has_idle: bool) -> anyhow::Result<SubstrateOptions> {
        let api = self.substrate_api.unwrap_or_default();
        ensure!(
            api == SubstrateApi::V1 || (!has_idle && self.substrate_suspend_mode.is_none()),
            "--idle and --substrate-suspend-mode need --substrate-api v1; Rouse cannot suspend actors on Substrate {api}"
        );
        let may_cache = api.workers_check_identity();
        let (route_ttl, default_port) = match (may_cache, self.substrate_route_ttl) {
            (true, given) => (given.unwrap_or(DEFAULT_ROUTE_TTL), 443),
            (false, None | Some(Duration::ZERO)) => (Duration::ZERO, 80),
            (false, Some(_)) => bail!(
                "--substrate-route-ttl: remove it; {api} workers do not check which actor a request is for, so no route may be cached"
            ),
        };
        let worker_port = self.substrate_worker_port.unwrap_or(default_port);
        let suspend_mode = self.substrate_suspend_mode.unwrap_or_default();
        Ok(SubstrateOptions { api, worker_port, route_ttl, suspend_mode })
    }
}

/// The kind of backend that a `substrate://` URL chooses.
pub struct SubstrateKind;

#[async_trait]
impl BackendKind for SubstrateKind {
    fn schemes(&self) -> &[&str] {
        &["substrate"]
    }

    fn url_form(&self) -> &str {
        "substrate://HOST:PORT"
    }

    fn traits(&self) -> BackendTraits {
        BackendTraits {
            needs_no_ready_check: true,
            has_own_lock: true,
            actors_need_mtls: true,
            ..BackendTraits::default()
        }
    }

    async fn open(&self, url: &Url, context: &BackendContext) -> anyhow::Result<OpenedBackend> {
        let config = &context.config;
        let peer = HostPort::of_url(url, 443).filter(|_| matches!(url.path(), "" | "/"));
        let peer = peer.ok_or_else(unusable_url)?;
        let credentials = config.credentials(!config.backend_plaintext, Some(b"h2"))?;
        let options = config.substrate.options(config.idle.is_some())?;
        let replicas = AteapiReplicas::new(peer, credentials.dialer.clone())?;
        Ok(OpenedBackend::plain(SubstrateBackend { options, replicas, credentials }))
    }
}
