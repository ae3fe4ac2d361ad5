//! What Rouse keeps of a Service.

use std::{collections::BTreeMap, net::IpAddr};

use k8s_openapi::{api::core::v1 as core, apimachinery::pkg::util::intstr::IntOrString};

use super::mirror::Mirrored;

/// The Services that have opted in.
pub const ENABLED: &str = "rouse/enabled in (true,True,TRUE)";
pub const PREFIX: &str = "rouse/";

#[derive(Debug, PartialEq)]
pub struct Service {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// In seconds.
    pub created: i64,
    /// Rouse's annotations, without their prefix.
    pub keys: BTreeMap<String, String>,
    pub selector: BTreeMap<String, String>,
    /// `None` unless it has an address that leads only to ready pods.
    pub ip: Option<IpAddr>,
    /// Only those for TCP.
    pub ports: Vec<Port>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    pub name: Option<String>,
    pub number: u16,
    pub target: IntOrString,
}

impl From<core::Service> for Service {
    fn from(service: core::Service) -> Self {
        let (meta, spec) = (service.metadata, service.spec.unwrap_or_default());
        let own = |(key, value): (String, String)| Some((key.strip_prefix(PREFIX)?.into(), value));
        let port = |port: core::ServicePort| {
            port.protocol.is_none_or(|protocol| protocol == "TCP").then_some(Port {
                name: port.name,
                number: port.port.try_into().ok()?,
                target: port.target_port.unwrap_or(IntOrString::Int(port.port)),
            })
        };
        let minds_readiness = spec.publish_not_ready_addresses != Some(true);
        Self {
            namespace: meta.namespace.unwrap_or_default(),
            name: meta.name.unwrap_or_default(),
            uid: meta.uid.unwrap_or_default(),
            created: meta.creation_timestamp.map_or(0, |time| time.0.as_second()),
            keys: meta.annotations.into_iter().flatten().filter_map(own).collect(),
            selector: spec.selector.unwrap_or_default(),
            ip: spec.cluster_ip.and_then(|ip| ip.parse().ok()).filter(|_| minds_readiness),
            ports: spec.ports.into_iter().flatten().filter_map(port).collect(),
        }
    }
}

impl Mirrored for Service {
    fn succeed(&mut self, last: Option<&Self>) -> bool {
        last != Some(self)
    }
}

impl Service {
    pub fn selects(&self, labels: &BTreeMap<String, String>) -> bool {
        !self.selector.is_empty()
            && self.selector.iter().all(|(key, value)| labels.get(key) == Some(value))
    }

    pub fn reference(&self) -> core::ObjectReference {
        core::ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Service".into()),
            namespace: Some(self.namespace.clone()),
            name: Some(self.name.clone()),
            uid: Some(self.uid.clone()),
            ..core::ObjectReference::default()
        }
    }

    /// The one for requests that name none.
    pub fn main_port(&self) -> Result<&Port, String> {
        let named = |name: &str| self.ports.iter().find(|port| port.names().any(|own| own == name));
        match self.keys.get("port") {
            Some(name) => named(name.trim())
                .ok_or("rouse/port: write the name or number of one of the Service's TCP ports"),
            None => named("http").or(self.ports.first()).ok_or("the Service has no TCP port"),
        }
        .map_err(str::to_owned)
    }
}

impl Port {
    pub fn names(&self) -> impl Iterator<Item = String> {
        self.name.iter().cloned().chain([self.number.to_string()])
    }
}
