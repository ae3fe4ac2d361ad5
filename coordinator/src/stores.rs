//! Where a replica keeps what it shares with others.

use std::sync::Arc;

use rouse_core::{
    history::HistoryStore,
    lease::{LeaseStore, memory::MemoryStore},
    sleep::{MemoryRecords, RecordStore},
};

use crate::valkey::ValkeyStore;

#[derive(Clone)]
pub struct Stores {
    pub kind: &'static str,
    pub leases: Arc<dyn LeaseStore>,
    pub records: Arc<dyn RecordStore>,
    pub history: Option<Arc<dyn HistoryStore>>,
}

impl Stores {
    /// With no Valkey, in memory.
    pub fn new(valkey: Option<ValkeyStore>) -> Self {
        let Some(valkey) = valkey.map(Arc::new) else {
            let leases = Arc::<MemoryStore>::default();
            let records = Arc::new(MemoryRecords::beside(leases.clone()));
            return Self { kind: "memory", leases, records, history: None };
        };
        Self {
            kind: "valkey",
            leases: valkey.clone(),
            records: valkey.clone(),
            history: Some(valkey),
        }
    }
}
