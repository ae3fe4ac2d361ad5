//! This module chooses where a replica keeps its leases, records and history: in Valkey, where all
//! replicas share them, or in memory. `rouse serve` and `rouse doctor` pass the result to the core,
//! and the admin port reads it.

use std::sync::Arc;

use rouse_core::{
    history::HistoryStore,
    lease::{LeaseStore, memory::MemoryStore},
    record::{MemoryRecords, RecordStore},
};
use rouse_valkey::ValkeyStore;

/// The core's three stores, which are either all in Valkey or all local to this process.
#[derive(Clone)]
pub struct Stores {
    /// The name that logs and `/status` show, which is `valkey` or `memory`.
    pub kind: &'static str,
    pub leases: Arc<dyn LeaseStore>,
    pub records: Arc<dyn RecordStore>,
    /// The shared history of wakes and sleeps, or `None` without Valkey.
    pub history: Option<Arc<dyn HistoryStore>>,
}

impl Stores {
    /// Returns stores that use Valkey, or empty ones in memory if `valkey` is `None`.
    pub fn new(valkey: Option<ValkeyStore>) -> Self {
        let Some(valkey) = valkey.map(Arc::new) else {
            let leases = Arc::<MemoryStore>::default();
            let records = Arc::new(MemoryRecords::beside(leases.clone()));
            return Self { kind: "memory", leases, records, history: None };
        };
        let (leases, records) = (valkey.clone(), valkey.clone());
        Self { kind: "valkey", leases, records, history: Some(valkey) }
    }
}
