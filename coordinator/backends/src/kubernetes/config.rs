//! This module defines the flags for `kubernetes://`, which `BackendConfig` includes, and opens the
//! backend from them.

use std::{collections::BTreeSet, net::IpAddr, str::FromStr, sync::Arc};

use anyhow::ensure;
use async_trait::async_trait;
use rouse_catalog::{Catalog, Directory, Discovered, InterceptPorts};
use rouse_proto::ActorId;
use url::Url;

use super::{KubernetesBackend, discovery::ServiceDiscovery};
use crate::{
    BackendConfig, BackendContext, BackendKind, BackendTraits, DoctorFinding, OpenedBackend,
};

/// The flags that apply only to a `kubernetes://` backend.
#[derive(Clone, Default, PartialEq, clap::Args)]
pub struct KubernetesConfig {
    /// Manage only the namespaces whose labels match this, like team=shop; Rouse then needs its
    /// rights in all namespaces
    #[arg(long, env = "ROUSE_NAMESPACE_SELECTOR", value_name = "SELECTOR", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub(super) namespace_selector: Option<String>,
    /// The ports at which the gateways take calls between Services, as given to envoy-config
    #[arg(long, env = "ROUSE_INTERCEPT_PORTS", value_name = "FIRST-LAST")]
    pub(super) intercept_ports: Option<InterceptPorts>,
    /// The gateways for those calls: their Service as NAMESPACE/NAME, whose ready pods are used, or
    /// IP addresses with commas between them
    #[arg(long, env = "ROUSE_INTERCEPT_VIA", value_name = "GATEWAYS")]
    pub(super) intercept_via: Option<Gateways>,
}

impl KubernetesConfig {
    /// Refuses flags that would silently do nothing, such as any of these beside another backend.
    pub fn check_fits(&self, url: &Url) -> anyhow::Result<()> {
        ensure!(
            url.scheme() == "kubernetes" || *self == Self::default(),
            "--namespace-selector, --intercept-ports and --intercept-via need a kubernetes:// URL in --backend"
        );
        ensure!(
            self.intercept_ports.is_some() == self.intercept_via.is_some(),
            "--intercept-ports and --intercept-via: give both, or neither"
        );
        ensure!(
            self.namespace_selector.is_none() || namespaces_in(url).next().is_none(),
            "--namespace-selector: remove it, or take the namespaces out of --backend"
        );
        Ok(())
    }
}

/// The gateways that intercepted calls are sent to.
#[derive(Clone, Debug, PartialEq)]
pub enum Gateways {
    /// The gateways are the ready pods of this Service.
    Service { namespace: String, name: String },
    /// The gateways are at these addresses, and are taken to be ready.
    Addresses(BTreeSet<IpAddr>),
}

impl FromStr for Gateways {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let fix = "write a Service as NAMESPACE/NAME, or IP addresses with commas between them";
        if let Some((namespace, name)) = text.trim().split_once('/') {
            let service = Self::Service { namespace: namespace.into(), name: name.into() };
            return (is_label(namespace) && is_label(name)).then_some(service).ok_or(fix);
        }
        let addresses: BTreeSet<IpAddr> =
            Discovered::list(text).map(str::parse).collect::<Result<_, _>>().map_err(|_| fix)?;
        if addresses.iter().any(|ip| ip.is_loopback() || ip.is_unspecified()) {
            return Err(
                "write addresses that pods can reach; Kubernetes takes no loopback address",
            );
        }
        (!addresses.is_empty()).then_some(Self::Addresses(addresses)).ok_or(fix)
    }
}

/// Returns whether a name could be that of a namespace or a Service.
pub fn is_label(name: &str) -> bool {
    ActorId::from_parts(None, name).is_ok_and(|id| id.as_str() == name)
}

/// Returns the namespaces that a `kubernetes://` URL lists.
pub fn namespaces_in(url: &Url) -> impl Iterator<Item = &str> {
    Discovered::list(url.host_str().unwrap_or_default())
}

/// Returns the catalog for a backend that is only there to make a few calls to the API server.
fn no_actors() -> Arc<Catalog> {
    Catalog::new(Directory::default(), Vec::new())
}

/// The kind of backend that a `kubernetes://` URL chooses.
pub struct KubernetesKind;

#[async_trait]
impl BackendKind for KubernetesKind {
    fn schemes(&self) -> &[&str] {
        &["kubernetes"]
    }

    fn url_form(&self) -> &str {
        "kubernetes://[NAMESPACE,…]"
    }

    fn traits(&self) -> BackendTraits {
        BackendTraits {
            discovers_actors: true,
            has_many_addresses: true,
            only_stops: true,
            ..BackendTraits::default()
        }
    }

    fn check_url(&self, url: &Url) -> anyhow::Result<()> {
        ensure!(
            matches!(url.path(), "" | "/")
                && url.port().is_none()
                && namespaces_in(url).all(is_label),
            "--backend: write kubernetes://, or kubernetes://NAMESPACE,… for some namespaces. KUBECONFIG names the cluster"
        );
        Ok(())
    }

    async fn open(&self, url: &Url, context: &BackendContext) -> anyhow::Result<OpenedBackend> {
        let cluster = KubernetesBackend::new(url, &context.config, context.catalog.clone()).await?;
        let discovery = ServiceDiscovery::start(cluster.clone()).await?;
        Ok(OpenedBackend { backend: cluster, discovery: Some(Box::new(discovery)) })
    }

    async fn examine(&self, url: &Url, config: &BackendConfig) -> Vec<DoctorFinding> {
        // The error is not reported here, since opening the backend fails in the same way and says
        // why.
        let Ok(cluster) = KubernetesBackend::new(url, config, no_actors()).await else {
            return Vec::new();
        };
        cluster.check_rights().await
    }

    async fn release(&self, url: &Url, config: &BackendConfig) -> anyhow::Result<Vec<String>> {
        KubernetesBackend::new(url, config, no_actors()).await?.prepare_uninstall().await
    }
}
