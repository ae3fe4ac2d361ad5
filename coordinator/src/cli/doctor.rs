//! `rouse doctor`.

use std::sync::Arc;

use anyhow::ensure;
use rouse_proto::ActorId;

use super::{backend_flags::BackendFlags, store_flags::StoreFlags};
use crate::{
    doctor::{Report, backend::BackendExam, valkey::examine_valkey},
    stores::Stores,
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
        let valkey = self.store.valkey()?.map(ValkeyStore::connect);
        let backend = self.backend.backend.is_some().then(|| self.backend.backend()).transpose()?;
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
        if let Some(backend) = backend {
            let exam = BackendExam {
                backend,
                stores,
                policy: self.backend.policy(),
                prober: Arc::new(self.backend.prober()),
                host: self.host.map(Arc::from),
                lookup_timeout: self.backend.lookup_timeout,
            };
            exam.run(self.actor.as_ref(), &mut report).await;
        }
        report.conclude()
    }
}
