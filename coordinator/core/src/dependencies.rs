//! Everything outside the core that the core calls. The server passes real implementations to
//! `Coordinator::new`, and the simulation passes its own.

use std::sync::Arc;

use crate::{
    backend::Backend, history::HistoryStore, lease::LeaseStore, observer::Observer, ready::Prober,
    record::RecordStore, spawn::Spawn,
};

/// The platform, the stores and the other services that a coordinator works with.
#[derive(Clone)]
pub struct Dependencies {
    /// The platform that runs the actors.
    pub backend: Arc<dyn Backend>,
    /// The store of leases, which all replicas share.
    pub store: Arc<dyn LeaseStore>,
    /// The store of awake actors' records. It must be the same store that has the leases, because a
    /// change to a record reads the actor's lease in the same step.
    pub records: Arc<dyn RecordStore>,
    /// The store of actors' histories, which is used only if the replica manages sleep. With
    /// `None`, history stays in this replica's memory.
    pub history: Option<Arc<dyn HistoryStore>>,
    /// The prober that runs ready checks.
    pub prober: Arc<dyn Prober>,
    /// The receiver of metrics and trace spans.
    pub observer: Arc<dyn Observer>,
    /// The function that runs the core's background tasks.
    pub spawn: Spawn,
    /// The seed for jitter and for lease owners, which must differ between replicas.
    pub seed: u64,
}
