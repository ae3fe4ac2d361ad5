//! `rouse doctor`.

use std::sync::Arc;

use anyhow::ensure;
use rouse_core::{RequestContext, backend::Backend};
use rouse_proto::ActorId;
use tracing::Level;

use super::{backend_flags::BackendFlags, store_flags::StoreFlags};
use crate::{
    backend::{
        docker::Daemon,
        kubernetes::{Cluster, Discovery},
    },
    doctor::{Report, backend::BackendExam, valkey::examine_valkey},
    stores::Stores,
    telemetry::{Export, logging},
    valkey::ValkeyStore,
};

/// Takes the same flags and ROUSE_* variables as `rouse serve`.
#[derive(clap::Args)]
pub struct Flags {
    /// An actor to test the backend with. It is woken, and with --idle put to sleep
    #[arg(long, requires = "backend")]
    actor: Option<ActorId>,
    /// Its host, for an HTTP ready check of a program that wants one
    #[arg(long, requires = "actor")]
    host: Option<String>,
    /// Context for its resume, as a gateway's --pass-header would give; repeatable
    #[arg(long, value_name = "NAME=VALUE", requires = "actor", value_parser = context_entry)]
    context: Vec<(String, String)>,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    backend: BackendFlags,
    #[command(flatten)]
    store: StoreFlags,
}

impl Flags {
    pub async fn run(self) -> anyhow::Result<()> {
        // What is wrong with a reply, and spoils no route, is only logged.
        let _output = logging::start(logging::Format::Plain, Level::WARN, Export::Off)?;
        let valkey = self.store.valkey()?.map(ValkeyStore::connect);
        if self.backend.docker_projects().is_some() {
            let (mut report, connected) = (Report::new(self.json), Daemon::connect().await);
            report.check(
                "Docker lists its containers",
                connected.map_err(|error| format!("{error:#}")),
            );
            return report.conclude();
        }
        let cluster = self.backend.cluster().await?;
        let backend: Option<Arc<dyn Backend>> = match &cluster {
            Some(cluster) => Some(cluster.clone()),
            None => self.backend.backend.is_some().then(|| self.backend.backend()).transpose()?,
        };
        ensure!(
            valkey.is_some() || backend.is_some(),
            "nothing to check: give --valkey, --backend, or both"
        );

        let mut report = Report::new(self.json);
        let mut stores = Stores::new(None);
        if let Some(valkey) = valkey
            && examine_valkey(&valkey, &mut report).await.is_some()
        {
            stores = Stores::new(Some(valkey));
        }
        let has_many_addresses = cluster.is_some();
        if let Some(cluster) = cluster
            && examine_cluster(cluster, &mut report).await.is_none()
        {
            return report.conclude();
        }
        if let Some(backend) = backend {
            let exam = BackendExam {
                backend,
                stores,
                policy: self.backend.policy(),
                prober: Arc::new(self.backend.prober()),
                host: self.host.map(Arc::from),
                context: (!self.context.is_empty())
                    .then(|| Arc::new(RequestContext(self.context.into_iter().collect()))),
                has_many_addresses,
                lookup_timeout: self.backend.lookup_timeout,
            };
            exam.run(self.actor.as_ref(), &mut report).await;
        }
        report.conclude()
    }
}

async fn examine_cluster(cluster: Arc<Cluster>, report: &mut Report) -> Option<()> {
    for (question, answer) in cluster.check_rights().await {
        report.check(&question, answer);
    }
    report.check("the cluster can be watched", Discovery::start(cluster).await)?.look();
    Some(())
}

fn context_entry(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .and_then(|(name, value)| Some((rouse_proto::header_name(name)?, value.into())))
        .ok_or("write a header's name and a value, like x-user=ann")
}
