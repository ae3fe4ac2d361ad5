//! The command `rouse doctor`. This module opens Valkey and the backend as `rouse serve` would, and
//! hands them to the checks in [`crate::doctor`].

use std::sync::Arc;

use anyhow::ensure;
use rouse_backends::{ActorProber, BackendConfig, Registry};
use rouse_catalog::{Catalog, Directory};
use rouse_core::RequestContext;
use rouse_proto::ActorId;
use rouse_valkey::ValkeyStore;
use tracing::Level;

use super::store_flags::StoreFlags;
use crate::{
    doctor::{DoctorReport, backend::BackendChecker, valkey::check_valkey},
    stores::Stores,
    telemetry::{TraceExport, logging},
};

/// The flags of `rouse doctor`. For Valkey and the backend, it takes the same flags and ROUSE_*
/// variables as `rouse serve`.
#[derive(clap::Args)]
pub struct DoctorFlags {
    /// An actor to test the backend with. It is woken, and with --idle put to sleep
    #[arg(long, requires = "backend")]
    actor: Option<ActorId>,
    /// The host name of --actor, for the HTTP ready check of a program that wants one
    #[arg(long, requires = "actor")]
    host: Option<String>,
    /// Context for the resume of --actor, as a gateway's --pass-header would give; repeatable
    #[arg(long, value_name = "NAME=VALUE", requires = "actor", value_parser = context_entry)]
    context: Vec<(String, String)>,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    backend: BackendConfig,
    #[command(flatten)]
    store: StoreFlags,
}

impl DoctorFlags {
    /// Checks Valkey and then the backend, and prints the findings. Fails if any check failed.
    pub async fn run(self) -> anyhow::Result<()> {
        // Warnings are shown because a backend only logs a flaw in a reply that leaves the route
        // usable.
        let _logging = logging::start(logging::LogFormat::Plain, Level::WARN, TraceExport::Off)?;
        let valkey = self.store.valkey()?.map(ValkeyStore::connect);
        let chosen = self.backend.chosen()?;
        ensure!(
            valkey.is_some() || chosen.is_some(),
            "nothing to check: give --valkey, --backend, or both"
        );

        let mut report = DoctorReport::new(self.json);
        let mut stores = Stores::new(None);
        if let Some(valkey) = valkey
            && check_valkey(&valkey, &mut report).await.is_some()
        {
            stores = Stores::new(Some(valkey));
        }
        let Some((kind, url)) = chosen else { return report.conclude() };
        for (question, answer) in kind.examine(&url, &self.backend).await {
            report.check(&question, answer);
        }
        // A coordinator may be running the containers, and a second one must not start or stop them.
        if kind.traits().only_discovers_containers {
            return report.conclude();
        }
        let (catalog, policy) =
            (Catalog::new(Directory::default(), Vec::new()), self.backend.policy());
        let prober = Arc::new(ActorProber::new(&self.backend, catalog.clone()));
        let (registry, discovery) =
            Registry::open(self.backend.clone(), policy.clone(), catalog, None, false).await?;
        // A backend may learn where its actors are only as they are discovered.
        discovery.map(|mut discovery| discovery.actors());
        let checker = BackendChecker {
            backend: registry.default_backend().unwrap_or(registry),
            stores,
            policy,
            prober,
            host: self.host.map(Arc::from),
            context: (!self.context.is_empty())
                .then(|| Arc::new(RequestContext(self.context.into_iter().collect()))),
            has_many_addresses: kind.traits().has_many_addresses,
            lookup_timeout: self.backend.lookup_timeout,
        };
        checker.run(self.actor.as_ref(), &mut report).await;
        report.conclude()
    }
}

fn context_entry(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .and_then(|(name, value)| Some((rouse_proto::header_name(name)?, value.into())))
        .ok_or("write a header's name and a value, like x-user=ann")
}
