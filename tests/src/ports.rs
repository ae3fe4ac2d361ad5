//! Free ports that stay free while a server is restarted.

use std::{
    fmt,
    net::{Ipv4Addr, SocketAddr, UdpSocket},
    ops::Range,
};

use procfs::net::{TcpNetEntry, TcpState};
use tokio::net::TcpSocket;

use crate::wait::until;

/// Below the range from which the kernel gives ports to outgoing connections.
const CANDIDATES: Range<u16> = 12_000..32_000;

pub struct Port {
    pub address: SocketAddr,
    /// The same number in UDP, as a lock against other tests in any process.
    _reservation: UdpSocket,
}

impl Port {
    pub fn free() -> Self {
        let reserve = |_| {
            let address = SocketAddr::from((Ipv4Addr::LOCALHOST, fastrand::u16(CANDIDATES)));
            let reservation = UdpSocket::bind(address).ok()?;
            // It does not listen, since a child that another test forks meanwhile has a copy of it.
            let probe = TcpSocket::new_v4().ok()?;
            probe.set_reuseaddr(true).and_then(|()| probe.bind(address)).ok()?;
            Some(Self { address, _reservation: reservation })
        };
        (0..1000).find_map(reserve).expect("a free port")
    }

    pub fn number(&self) -> u16 {
        self.address.port()
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.fmt(f)
    }
}

/// Waits until nothing listens at an IPv4 address, and every client has closed its connection to it.
///
/// A server's own close does not ensure either. A child that another test has just forked has copies
/// of the server's sockets until its `exec`, and a busy client takes time to read the close.
pub async fn until_closed(address: SocketAddr) {
    let is_open = |socket: &TcpNetEntry| match socket.state {
        TcpState::Listen => socket.local_address == address,
        TcpState::Established | TcpState::CloseWait => socket.remote_address == address,
        _ => false,
    };
    let is_closed = async || !procfs::net::tcp().expect("/proc/net/tcp").iter().any(is_open);
    until(&format!("{address} and all connections to it are closed"), is_closed).await;
}
