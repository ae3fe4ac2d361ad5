//! This module chooses the address at which a listener takes both IPv4 and IPv6.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};

/// Returns `[::]` in place of `0.0.0.0`, unless this machine has no IPv6. Any other address is
/// returned as it is. The caller has to turn `IPV6_V6ONLY` off if the address has changed.
pub fn in_both_families(address: SocketAddr) -> SocketAddr {
    let has_ipv6 = || TcpListener::bind((Ipv6Addr::UNSPECIFIED, 0)).is_ok();
    match address.ip() == Ipv4Addr::UNSPECIFIED && has_ipv6() {
        true => (Ipv6Addr::UNSPECIFIED, address.port()).into(),
        false => address,
    }
}
