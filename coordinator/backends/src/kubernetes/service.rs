//! This module reduces a Service to what the cache keeps of it, which `binding`, `route` and
//! `intercept` read.

use std::{collections::BTreeMap, net::IpAddr};

use k8s_openapi::{api::core::v1 as core, apimachinery::pkg::util::intstr::IntOrString};

use rouse_proto::ActorId;

use super::cache::Cached;

/// The label selector for the Services that have asked to be actors.
pub const ENABLED: &str = "rouse/enabled in (true,True,TRUE)";
/// The prefix of Rouse's annotations on a Service.
pub const PREFIX: &str = "rouse/";

/// The key in a Service's selector by which it asks to be intercepted. No pod has such a label.
pub const INTERCEPT: &str = "rouse/intercept";

/// What Rouse keeps of a Service.
#[derive(Debug, PartialEq)]
pub struct ServiceInfo {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// When the Service was created, in seconds since the Unix epoch.
    pub created: i64,
    /// Rouse's annotations, without their prefix.
    pub keys: BTreeMap<String, String>,
    /// Whether the Service has the label `rouse/enabled=true`.
    pub is_labelled: bool,
    /// The Service's selector, without the key [`INTERCEPT`].
    pub selector: BTreeMap<String, String>,
    /// Whether the selector has the key [`INTERCEPT`]. Any value counts, since with any value
    /// Kubernetes gives the Service no endpoints.
    pub asks_for_interception: bool,
    pub kind: ServiceKind,
    /// The Service's cluster IP, if that leads to its ready pods and to no others from any node.
    pub ip: Option<IpAddr>,
    /// The Service's IP families, of which the first is its primary one.
    pub families: Vec<IpFamily>,
    /// Whether the Service has `sessionAffinity: ClientIP`.
    pub is_sticky: bool,
    /// The Service's TCP ports.
    pub ports: Vec<ServicePortInfo>,
    /// The Service's first port for another protocol, written like `53/UDP`.
    pub other_port: Option<String>,
}

/// How callers in the cluster reach a Service.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ServiceKind {
    /// Its cluster IP leads to its endpoints on any node.
    Ordinary,
    /// A traffic policy of `Local` keeps calls to the endpoints on the caller's own node.
    NodeLocal,
    /// It has no cluster IP, and its name resolves to its endpoints' addresses.
    Headless,
    /// Its name is an alias for another name.
    ExternalName,
}

/// An IP family says whether an address is IPv4 or IPv6.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum IpFamily {
    V4,
    V6,
}

impl IpFamily {
    /// Returns the family that an address belongs to.
    pub fn of(ip: IpAddr) -> Self {
        if ip.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    /// Returns the family's name in the Kubernetes API.
    pub fn name(self) -> &'static str {
        match self {
            Self::V4 => "IPv4",
            Self::V6 => "IPv6",
        }
    }
}

/// The protocol that a Service's port states.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PortProtocol {
    Http1,
    Http2,
    /// The port states a protocol that Rouse does not read, such as TLS, or states none.
    Tcp,
}

impl PortProtocol {
    /// Reads a port's `appProtocol`, or else its name, as Istio does. Either may end in a hyphen and
    /// a suffix, like `http-admin`.
    fn stated_by(port: &core::ServicePort) -> Self {
        let stated = port.app_protocol.as_ref().or(port.name.as_ref());
        match stated.map(|text| text.to_ascii_lowercase()).unwrap_or_default().split('-').next() {
            Some("http" | "kubernetes.io/ws") => Self::Http1,
            Some("http2" | "grpc" | "kubernetes.io/h2c") => Self::Http2,
            _ => Self::Tcp,
        }
    }
}

/// One TCP port of a Service.
#[derive(Clone, Debug, PartialEq)]
pub struct ServicePortInfo {
    pub name: Option<String>,
    /// The port's number at the Service's own address.
    pub number: u16,
    /// The number or name of the port on the pods.
    pub target: IntOrString,
    pub protocol: PortProtocol,
}

impl From<core::Service> for ServiceInfo {
    fn from(service: core::Service) -> Self {
        let (meta, spec) = (service.metadata, service.spec.unwrap_or_default());
        let own = |(key, value): (String, String)| Some((key.strip_prefix(PREFIX)?.into(), value));
        let is_tcp =
            |port: &core::ServicePort| port.protocol.as_ref().is_none_or(|name| name == "TCP");
        let (tcp, others): (Vec<_>, _) = spec.ports.into_iter().flatten().partition(is_tcp);
        let port = |port: core::ServicePort| {
            Some(ServicePortInfo {
                protocol: PortProtocol::stated_by(&port),
                name: port.name,
                number: port.port.try_into().ok()?,
                target: port.target_port.unwrap_or(IntOrString::Int(port.port)),
            })
        };
        let other_port = |port: core::ServicePort| {
            format!("{}/{}", port.port, port.protocol.unwrap_or_default())
        };
        let ip = spec.cluster_ip.and_then(|ip| ip.parse().ok());
        let is_local = |policy: &Option<String>| policy.as_deref() == Some("Local");
        let kind = match ip {
            _ if spec.external_name.is_some() => ServiceKind::ExternalName,
            None => ServiceKind::Headless,
            _ if is_local(&spec.internal_traffic_policy)
                || is_local(&spec.external_traffic_policy) =>
            {
                ServiceKind::NodeLocal
            }
            _ => ServiceKind::Ordinary,
        };
        let mut selector = spec.selector.unwrap_or_default();
        let asks_for_interception = selector.remove(INTERCEPT).is_some();
        let leads_to_ready_pods = !asks_for_interception
            && !is_local(&spec.internal_traffic_policy)
            && spec.publish_not_ready_addresses != Some(true);
        let family = |name: String| if name == "IPv6" { IpFamily::V6 } else { IpFamily::V4 };
        let label = meta.labels.as_ref().and_then(|labels| labels.get("rouse/enabled"));
        Self {
            namespace: meta.namespace.unwrap_or_default(),
            name: meta.name.unwrap_or_default(),
            uid: meta.uid.unwrap_or_default(),
            created: meta.creation_timestamp.map_or(0, |time| time.0.as_second()),
            keys: meta.annotations.into_iter().flatten().filter_map(own).collect(),
            is_labelled: label
                .is_some_and(|value| ["true", "True", "TRUE"].contains(&value.as_str())),
            selector,
            asks_for_interception,
            kind,
            ip: ip.filter(|_| leads_to_ready_pods),
            families: spec.ip_families.into_iter().flatten().map(family).collect(),
            is_sticky: spec.session_affinity.as_deref() == Some("ClientIP"),
            ports: tcp.into_iter().filter_map(port).collect(),
            other_port: others.into_iter().next().map(other_port),
        }
    }
}

impl Cached for ServiceInfo {
    fn carry_over(&mut self, last: Option<&Self>) -> bool {
        last != Some(self)
    }
}

impl ServiceInfo {
    /// Returns the id that the Service has, or would have, as an actor.
    pub fn actor(&self) -> Option<ActorId> {
        ActorId::from_parts(Some(&self.namespace), &self.name).ok()
    }

    /// Returns whether the selector matches a pod with these labels. An empty selector matches
    /// none.
    pub fn selects(&self, labels: &BTreeMap<String, String>) -> bool {
        !self.selector.is_empty()
            && self.selector.iter().all(|(key, value)| labels.get(key) == Some(value))
    }

    /// Returns the reference by which an Event names this Service as its subject.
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

    /// Returns the port for requests that name none. It is the one that `rouse/port` names, or else
    /// the one called `http`, or else the first.
    pub fn main_port(&self) -> Result<&ServicePortInfo, String> {
        let named = |name: &str| self.ports.iter().find(|port| port.names().any(|own| own == name));
        match self.keys.get("port") {
            Some(name) => named(name.trim())
                .ok_or("rouse/port: write the name or number of one of the Service's TCP ports"),
            None => named("http").or(self.ports.first()).ok_or("the Service has no TCP port"),
        }
        .map_err(str::to_owned)
    }
}

impl ServicePortInfo {
    /// Returns what a request or an annotation may call this port: its name if it has one, and its
    /// number.
    pub fn names(&self) -> impl Iterator<Item = String> {
        self.name.iter().cloned().chain([self.number.to_string()])
    }
}

#[cfg(test)]
mod tests {
    use super::{PortProtocol::*, *};

    #[test]
    fn a_ports_protocol_is_its_app_protocol_or_else_the_start_of_its_name() {
        for (app_protocol, name, expected) in [
            (None, None, Tcp),
            (None, Some("web"), Tcp),
            (None, Some("https"), Tcp),
            (None, Some("httpd"), Tcp),
            (None, Some("http"), Http1),
            (None, Some("http-admin"), Http1),
            (None, Some("http2-api"), Http2),
            (None, Some("grpc-web"), Http2),
            (Some("HTTP"), Some("grpc"), Http1),
            (Some("kubernetes.io/ws"), None, Http1),
            (Some("kubernetes.io/h2c"), Some("http"), Http2),
            (Some("kubernetes.io/wss"), Some("http"), Tcp),
            (Some("postgresql"), Some("http"), Tcp),
        ] {
            let (app_protocol, name) = (app_protocol.map(Into::into), name.map(Into::into));
            let port = core::ServicePort { app_protocol, name, ..Default::default() };
            assert_eq!(PortProtocol::stated_by(&port), expected, "{port:?}");
        }
    }
}
