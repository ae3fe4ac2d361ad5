//! A Rouse on the node that intercepts calls, and pods that make them.

use std::{
    net::{Ipv4Addr, SocketAddr, TcpListener},
    sync::atomic::{AtomicU16, Ordering::SeqCst},
};

use super::{App, Namespace, Rouse, names, shell};
use crate::{client::Call, wait::until};

/// The next port to try for a range. `Port::free` takes none that is this low.
static NEXT_PORT: AtomicU16 = AtomicU16::new(3000);

/// Returns an even number of free ports in a row, as `FIRST-LAST`.
fn free_range(count: u16) -> String {
    let is_free = |port| TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).is_ok();
    let mut firsts = std::iter::repeat_with(|| NEXT_PORT.fetch_add(count, SeqCst));
    let first = firsts.find(|first| (*first..first + count).all(is_free)).expect("a range");
    format!("{first}-{}", first + count - 1)
}

impl Namespace {
    /// Runs a Rouse for those namespaces that has this many ports for intercepted calls.
    pub async fn run_intercepting(&self, namespaces: &[&Self], ports: u16) -> Rouse {
        self.grant_with(&format!("namespaces={{{}}},intercept.enabled=true", names(namespaces)))
            .await;
        let own = r#"{.items[0].status.addresses[?(@.type=="InternalIP")].address}"#;
        let node = shell(&format!("kubectl get nodes --output 'jsonpath={own}'"), "").await;
        let (range, via) = (free_range(ports), node.replace(' ', ","));
        let file = format!(
            "gateway: {{ intercept_ports: {range}, actor_header: x-actor }}
coordinator: {{ intercept_ports: {range}, intercept_via: '{via}' }}"
        );
        self.run_for(namespaces, &file, &[]).await
    }

    /// Waits until the node sends calls to this port of the Service on to something.
    pub async fn until_routed(&self, service: &str) -> SocketAddr {
        let port = self.field(&format!("service/{service}"), ".spec.ports[0].port").await;
        let address = self.service_address(service, port.parse().expect("a port")).await;
        let own = format!("{}/{service}", self.name);
        // A connection would wake the actor, so this reads the node's rules instead.
        let rules =
            format!("{} -t nat -S", if address.is_ipv4() { "iptables" } else { "ip6tables" });
        until(&format!("{own} is routed"), async || {
            let found = shell(&rules, "").await;
            found.lines().any(|rule| {
                rule.contains("DNAT")
                    && [':', '"'].iter().any(|end| {
                        rule.contains(&format!("{own}{end}")) || rule.contains(&format!("{own} "))
                    })
            })
        })
        .await;
        address
    }

    /// Starts a pod that is no actor, and that calls other Services when it is asked to.
    pub async fn caller(&self) -> Caller {
        self.add([App::new("caller").unlabelled().probed_every(1).replicas(1)]).await;
        self.kubectl("rollout status deployment/caller").await;
        Caller(self.pod_address("caller").await)
    }
}

pub struct Caller(SocketAddr);

impl Caller {
    /// The pod passes on each header whose name starts with `pass-`, without that prefix.
    pub fn get(&self, host: &str) -> Call {
        Call::get(self.0, &format!("/call/{host}"))
    }
}
