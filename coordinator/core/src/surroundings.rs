//! Everything outside the core.

use std::sync::Arc;

use futures_util::future::BoxFuture;

use crate::{
    backend::Backend, history::HistoryStore, lease::LeaseStore, observer::Observer, ready::Prober,
    sleep::RecordStore,
};

/// Runs a task in the background. The simulation's own can freeze or kill a whole replica.
pub type Spawn = Arc<dyn Fn(BoxFuture<'static, ()>) + Send + Sync>;

#[derive(Clone)]
pub struct Surroundings {
    pub backend: Arc<dyn Backend>,
    pub store: Arc<dyn LeaseStore>,
    /// In the same place as the leases.
    pub records: Arc<dyn RecordStore>,
    /// Used only with sleep on. With none, history stays in memory.
    pub history: Option<Arc<dyn HistoryStore>>,
    pub prober: Arc<dyn Prober>,
    pub observer: Arc<dyn Observer>,
    pub spawn: Spawn,
    /// For jitter and lease owners, so it must differ between replicas.
    pub seed: u64,
}
