//! One configuration of the filter, which all of Envoy's threads share.

use std::{
    cell::RefCell,
    rc::Rc,
    sync::{Arc, Weak},
};

use super::{abi::FilterConfig, alarm::Alarm, station::Station};
use crate::{
    config::Config,
    worker::{DEPLOYMENTS, Lock, Shared},
};

pub struct Plugin {
    pub envoy: FilterConfig,
    json: Vec<u8>,
    pub shared: Arc<Lock<Shared>>,
    /// By name. Envoy defines them only while it loads the config.
    pub metrics: Lock<Vec<(String, Metric)>>,
    pub errands: Arc<Alarm>,
}

#[derive(Clone, Copy)]
pub struct Metric {
    pub id: usize,
    pub is_gauge: bool,
}

type Stations = Vec<(Weak<Plugin>, Rc<Station>)>;

thread_local! {
    static STATIONS: RefCell<Stations> = const { RefCell::new(Vec::new()) };
}

impl Plugin {
    pub fn new(envoy: FilterConfig, json: &[u8]) -> Result<Arc<Self>, String> {
        let config = Config::parse(json)?;
        config.coordinator.services()?;
        if config.virtual_host_metadata {
            return Err("virtual_host_metadata: Envoy hides that from a native module; put the metadata on each route, or use the Wasm filter".into());
        }
        let shared = Shared::find(&DEPLOYMENTS, &config);
        let errands = Alarm::new(Some(shared.clone()));
        errands.attach(envoy.scheduler());
        let metrics = Lock::default();
        let plugin = Arc::new(Self { envoy, json: json.into(), shared, metrics, errands });
        // Which defines the metrics.
        plugin.station().ok_or("it cannot start")?;
        Ok(plugin)
    }

    /// This thread's.
    pub fn station(self: &Arc<Self>) -> Option<Rc<Station>> {
        STATIONS.with_borrow_mut(|all| {
            let known = all.iter().find(|(plugin, _)| plugin.as_ptr() == Arc::as_ptr(self));
            known.map(|(_, station)| station.clone()).or_else(|| self.add_station(all))
        })
    }

    #[cold]
    fn add_station(self: &Arc<Self>, all: &mut Stations) -> Option<Rc<Station>> {
        all.retain(|(plugin, _)| plugin.strong_count() > 0);
        let station = Rc::new(Station::new(self, Config::parse(&self.json).ok()?));
        all.push((Arc::downgrade(self), station.clone()));
        Some(station)
    }
}
