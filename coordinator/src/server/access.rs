//! This module decides who may put an actor to sleep, and who may read what actors and their
//! clients have written. `connections` attaches a [`Peer`] to each request, and the handlers in
//! `grpc`, `admin`, `actions` and `logs` consult it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use http::{
    HeaderMap,
    header::{AUTHORIZATION, HOST},
    uri::Authority,
};
use rouse_system::sockets::Socket;
use subtle::ConstantTimeEq;
use tokio::net::TcpStream;

use super::ServerState;

/// The other end of a connection. Each request has one among its extensions.
#[derive(Clone, Copy, Default)]
pub struct Peer {
    /// The peer's address and the coordinator's, if the peer connects from `127.0.0.1` or `::1`. The
    /// rest of `127.0.0.0/8` does not count, since a service mesh's sidecar passes on other pods'
    /// connections from there.
    local_ends: Option<(SocketAddr, SocketAddr)>,
    /// Whether the peer has shown a certificate from `--tls-client-ca`.
    pub has_certificate: bool,
}

impl Peer {
    /// Describes the other end of a new connection, before any TLS handshake.
    pub fn of(tcp: &TcpStream) -> Self {
        let peer = tcp.peer_addr().ok().filter(|peer| is_localhost(peer.ip()));
        Self { local_ends: peer.zip(tcp.local_addr().ok()), has_certificate: false }
    }

    /// Returns whether a call with these headers may put an actor to sleep.
    pub fn is_operator(self, headers: &HeaderMap, server: &ServerState) -> bool {
        self.has_certificate || has_token(headers, server) || self.is_trusted_user(server)
    }

    /// Returns whether a call with these headers may read programs' output and requests' paths,
    /// which can hold secrets.
    ///
    /// A coordinator that has a token always asks for it, since a proxy on loopback makes any client
    /// look local. One that has none answers `rouse logs` and `rouse why` on this machine, and no
    /// browser.
    pub fn may_read_secrets(self, headers: &HeaderMap, server: &ServerState) -> bool {
        if server.operator_token.is_some() {
            return has_token(headers, server);
        }
        let is_from_browser = headers.contains_key("sec-fetch-site");
        !is_from_browser && has_local_host(headers) && self.is_trusted_user(server)
    }

    /// Returns whether the peer is on this machine, and is one of those who run it. Once programs
    /// run as users of their own, that is only root and Rouse's own user.
    fn is_trusted_user(self, server: &ServerState) -> bool {
        let is_trusted =
            |socket: Socket| [0, rustix::process::geteuid().as_raw()].contains(&socket.uid);
        self.local_ends.is_some_and(|(peer, own)| {
            !server.catalog.directory().has_other_users()
                || Socket::of_peer(peer, own).is_some_and(is_trusted)
        })
    }
}

/// Returns whether a request has the operator's token. A browser never adds a bearer token by
/// itself, as it does a cookie or Basic credentials, so no other site can make a request that has it.
pub fn has_token(headers: &HeaderMap, server: &ServerState) -> bool {
    let both = headers.get(AUTHORIZATION).zip(server.operator_token.as_ref());
    both.is_some_and(|(given, own)| given.as_bytes().ct_eq(own.header().as_bytes()).into())
}

fn is_localhost(ip: IpAddr) -> bool {
    ip.to_canonical() == Ipv4Addr::LOCALHOST || ip == Ipv6Addr::LOCALHOST
}

/// Returns whether a request names this machine as its host. That keeps out a web page whose DNS
/// name has been pointed at this machine.
fn has_local_host(headers: &HeaderMap) -> bool {
    let authority = headers.get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    authority.is_some_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost")
            || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    })
}
