//! How to get from here to a container's port.

use std::{
    net::{Ipv4Addr, SocketAddr, UdpSocket},
    time::Duration,
};

use ipnet::IpNet;
use tokio::{io::AsyncReadExt, net::TcpStream, time::timeout};

use super::{Container, Daemon};

/// Docker's proxy takes less than this to find that nothing listens behind it.
const PROXY_TIME: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Direct(SocketAddr),
    /// It accepts connections before the program does.
    Published(SocketAddr),
}

impl Way {
    pub fn address(self) -> SocketAddr {
        let (Self::Direct(address) | Self::Published(address)) = self;
        address
    }
}

impl Daemon {
    /// One for each network that it shares with Rouse, since it may listen on only some.
    pub fn ways_to(&self, container: &Container, port: u16) -> Result<Vec<Way>, String> {
        let shared =
            container.addresses.iter().filter(|own| !self.is_rootless && is_attached_to(own));
        let direct: Vec<_> = shared.map(|own| Way::Direct((own.addr(), port).into())).collect();
        match container.ports.get(&port).copied().flatten() {
            _ if !direct.is_empty() => Ok(direct),
            // Loopback would be Rouse's own.
            _ if self.containers().iter().any(|one| one.runs_rouse()) => {
                Err("it shares no network with Rouse's container; add one".into())
            }
            _ if container.is_on_host_network => {
                Ok(vec![Way::Direct((Ipv4Addr::LOCALHOST, port).into())])
            }
            Some(published) => Ok(vec![Way::Published(published)]),
            None => Err(format!(
                "Rouse is on none of its networks; publish its port {port}, or run Rouse in a container beside it"
            )),
        }
    }
}

impl Container {
    /// Returns whether this process runs in the container, going by its host name.
    pub(super) fn runs_rouse(&self) -> bool {
        self.hostname.as_bytes() == rustix::system::uname().nodename().to_bytes()
            && !self.is_on_host_network
    }
}

/// From any other network, the same address would be some other machine's. This sends nothing.
fn is_attached_to(network: &IpNet) -> bool {
    let any = if network.addr().is_ipv4() { "0.0.0.0:0" } else { "[::]:0" };
    let source = UdpSocket::bind(any)
        .and_then(|socket| socket.connect((network.addr(), 9)).and_then(|()| socket.local_addr()));
    source.is_ok_and(|source| network.contains(&source.ip()))
}

pub async fn stays_open(address: SocketAddr) -> Result<(), String> {
    let mut tcp =
        TcpStream::connect(address).await.map_err(|error| format!("{address}: {error}"))?;
    match timeout(PROXY_TIME, tcp.read_u8()).await {
        Ok(Err(_)) => Err(format!("nothing listens behind its published port, {address}")),
        _ => Ok(()),
    }
}
