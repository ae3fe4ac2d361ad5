//! Who may put an actor to sleep, and who may read what actors and their clients have written.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use http::{HeaderMap, header::AUTHORIZATION};
use subtle::ConstantTimeEq;
use tokio::net::TcpStream;

use crate::net::BearerToken;

/// The other end of a connection. Each request has one among its extensions.
#[derive(Clone, Copy, Default)]
pub struct Peer {
    /// Whether it connects from `127.0.0.1` or `::1`. The rest of `127.0.0.0/8` does not count,
    /// since a service mesh's sidecar passes on other pods' connections from there.
    pub is_local: bool,
    /// Whether it has shown a certificate from `--tls-client-ca`.
    pub has_certificate: bool,
}

impl Peer {
    pub fn of(tcp: &TcpStream) -> Self {
        let is_local = tcp.peer_addr().is_ok_and(|peer| is_localhost(peer.ip()));
        Self { is_local, has_certificate: false }
    }

    /// Returns whether a call with these headers may put an actor to sleep.
    pub fn is_operator(self, headers: &HeaderMap, token: Option<&BearerToken>) -> bool {
        let has_token = || {
            let both = headers.get(AUTHORIZATION).zip(token);
            both.is_some_and(|(given, own)| given.as_bytes().ct_eq(own.header().as_bytes()).into())
        };
        self.is_local || self.has_certificate || has_token()
    }
}

fn is_localhost(ip: IpAddr) -> bool {
    ip.to_canonical() == Ipv4Addr::LOCALHOST || ip == Ipv6Addr::LOCALHOST
}
