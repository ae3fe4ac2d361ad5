//! This module builds an actor's route, for both lookups and resumes.
//!
//! A route lists every pod that can serve, and the filter chooses among them for each request. The
//! Service's own address would balance only connections, which a gateway keeps. So that address is
//! used only while the API server cannot say where the pods are.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, time::Duration};

use rouse_core::{AddressPool, Failure, Fault, NamedPorts, ReadyCheck, Route};
use rouse_proto::PortName;
use tokio::time::Instant;

use super::{
    KubernetesBackend,
    binding::Binding,
    pod::PodInfo,
    promise::ROUTE_TTL,
    service::{PortProtocol, ServicePortInfo},
    serving::accepts,
};

impl KubernetesBackend {
    /// Returns a route to the actor, or `None` if no pod can serve yet. It calls the API server only
    /// while the watch of pods is not known to be current.
    pub(super) async fn route(&self, binding: &Binding) -> Result<Option<Route>, Failure> {
        let (service, asked) = (&binding.service, Instant::now());
        let (pods, outage) = {
            let cache = self.cache.borrow();
            (cache.pods_for(binding), cache.outage(&service.namespace).cloned())
        };
        let no_route =
            outage.map_or(Ok(None), |outage| Err(Failure::unavailable(outage.describe())));
        let serving = self.serving(binding, pods).await;
        if serving.is_empty() {
            return no_route;
        }
        let promise = self.promise(binding, &serving).await;
        let of_pods =
            |port: &_| promise.pods.iter().filter_map(|pod| pod.address(service, port)).collect();
        if let Some(route) = route_by(binding, promise.until - asked, of_pods) {
            return Ok(Some(route));
        }
        let Some(doubt) = promise.doubt else { return no_route };
        let address = working_service_address(binding, &serving).await.ok_or(doubt)?;
        Ok(route_by(binding, ROUTE_TTL, |port| vec![SocketAddr::new(address.ip(), port.number)]))
    }
}

/// Builds a route that has each of the Service's ports under its name and its number. The result is
/// `None` if there is no address for the main port.
fn route_by(
    binding: &Binding,
    ttl: Duration,
    addresses: impl Fn(&ServicePortInfo) -> Vec<SocketAddr>,
) -> Option<Route> {
    let pool_of = |port: &ServicePortInfo| {
        let (is_sticky, speaks_http2) =
            (binding.service.is_sticky, port.protocol == PortProtocol::Http2);
        Arc::new(AddressPool { addresses: addresses(port), is_sticky, speaks_http2 })
    };
    let main = pool_of(&binding.port);
    let route = Route::new(*main.addresses.first()?, ttl);
    let (mut named, mut pools) = (NamedPorts::new(), BTreeMap::from([(None, main)]));
    for port in &binding.service.ports {
        let pool = pool_of(port);
        let lacking = || Failure::new(Fault::Broken, "its pod has no port for that `targetPort`");
        for name in port.names().filter_map(|name| name.parse::<PortName>().ok()) {
            named.insert(name.clone(), pool.addresses.first().copied().ok_or_else(lacking));
            pools.insert(Some(name), pool.clone());
        }
    }
    Some(Route { named_ports: Some(Arc::new(named)), pools, ..route })
}

/// Returns the Service's own address, if one of the pods is ready and that address accepts a
/// connection. A success is remembered on the pod.
pub async fn working_service_address(
    binding: &Binding,
    pods: &[Arc<PodInfo>],
) -> Option<SocketAddr> {
    let address = SocketAddr::new(binding.service.ip?, binding.port.number);
    let pod = pods.iter().find(|pod| pod.is_ready())?;
    let has_worked = pod.checks.lock().service_address == Some(address);
    let works = has_worked || binding.ready_check == ReadyCheck::None || accepts(address).await;
    pod.checks.lock().service_address = works.then_some(address);
    works.then_some(address)
}
