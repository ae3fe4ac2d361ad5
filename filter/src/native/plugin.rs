//! This module keeps one configuration of the native filter, which all of Envoy's threads share.
//! The hooks make a `Plugin` when Envoy loads a config, and get each thread's `WorkerThread` from
//! it.

use std::{
    cell::RefCell,
    rc::Rc,
    sync::{Arc, Weak},
};

use rouse_proto::filter_config::NameBy;

use super::{abi::EnvoyConfigHandle, timer::Timer, worker_thread::WorkerThread};
use crate::{
    wire,
    worker::{DEPLOYMENTS, Lock, SharedState},
};

/// One loaded configuration of the filter.
pub struct Plugin {
    /// Envoy's side of the config, through which metrics are defined and background calls are made.
    pub envoy: EnvoyConfigHandle,
    /// The configuration's text, which each thread parses for itself.
    json: Vec<u8>,
    /// The state that all the workers of this config's deployment share.
    pub shared: Arc<Lock<SharedState>>,
    /// The metrics that have been defined, each with its name. Envoy defines metrics only while it
    /// loads the config, so later workers look them up here.
    pub metrics: Lock<Vec<(String, EnvoyMetric)>>,
    /// The timer that tells Envoy's main thread when a background call is due.
    pub background_timer: Arc<Timer>,
}

/// A counter or a gauge that Envoy has defined.
#[derive(Clone, Copy)]
pub struct EnvoyMetric {
    /// Envoy's number for the metric.
    pub id: usize,
    pub is_gauge: bool,
}

type WorkerThreads = Vec<(Weak<Plugin>, Rc<WorkerThread>)>;

thread_local! {
    static WORKER_THREADS: RefCell<WorkerThreads> = const { RefCell::new(Vec::new()) };
}

impl Plugin {
    /// Loads a configuration, which must happen on Envoy's main thread. The error is a message for
    /// users.
    pub fn new(envoy: EnvoyConfigHandle, json: &[u8]) -> Result<Arc<Self>, String> {
        let config = wire::parse_config(json)?;
        if config.virtual_host_metadata {
            return Err("virtual_host_metadata: Envoy hides that from a native module; put the metadata on each route, or use the Wasm filter".into());
        }
        if config.name_by == NameBy::Route {
            return Err("name_by: Envoy hides a route's annotations from a native module; use the Wasm filter".into());
        }
        let shared = SharedState::find(&DEPLOYMENTS, &config);
        let background_timer = Timer::new(Some(shared.clone()));
        background_timer.attach(envoy.scheduler());
        let metrics = Lock::default();
        let plugin = Arc::new(Self { envoy, json: json.into(), shared, metrics, background_timer });
        // Making the main thread's worker defines the metrics, which Envoy allows only during this
        // call.
        plugin.worker_thread().ok_or("it cannot start")?;
        Ok(plugin)
    }

    /// Returns the calling thread's `WorkerThread` for this config, and makes it on first use.
    pub fn worker_thread(self: &Arc<Self>) -> Option<Rc<WorkerThread>> {
        WORKER_THREADS.with_borrow_mut(|all| {
            let known = all.iter().find(|(plugin, _)| plugin.as_ptr() == Arc::as_ptr(self));
            known
                .map(|(_, worker_thread)| worker_thread.clone())
                .or_else(|| self.add_worker_thread(all))
        })
    }

    #[cold]
    fn add_worker_thread(self: &Arc<Self>, all: &mut WorkerThreads) -> Option<Rc<WorkerThread>> {
        all.retain(|(plugin, _)| plugin.strong_count() > 0);
        let worker_thread = Rc::new(WorkerThread::new(self, wire::parse_config(&self.json).ok()?));
        all.push((Arc::downgrade(self), worker_thread.clone()));
        Some(worker_thread)
    }
}
