//! This module finds the addresses at which Rouse can reach a container's port. The `start` module
//! probes them, and the first to pass becomes the actor's address.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr, UdpSocket},
    sync::LazyLock,
};

use ipnet::IpNet;

use super::{Container, ContainerState, Daemon};

/// The line of this process's mount table that is about `/etc/hostname`. In a container, the engine
/// mounts that file from a folder that has the container's id as its name.
static HOSTNAME_MOUNT: LazyLock<String> = LazyLock::new(|| {
    let table = fs::read("/proc/self/mountinfo").unwrap_or_default();
    let is_hostname = |line: &&str| line.split(' ').nth(4) == Some("/etc/hostname");
    String::from_utf8_lossy(&table).lines().filter(is_hostname).collect()
});

/// An address at which a container's port may be reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ContainerAddress {
    /// An address that leads straight to the container's program.
    Direct(SocketAddr),
    /// A port that Docker publishes. Docker's proxy accepts connections there before the program
    /// does.
    Published(SocketAddr),
}

impl ContainerAddress {
    /// Returns the socket address, whichever kind it is.
    pub fn address(self) -> SocketAddr {
        let (Self::Direct(address) | Self::Published(address)) = self;
        address
    }
}

impl Daemon {
    /// Returns the addresses to try for a container's port, or what to change if there are none.
    /// There is one for each network that the container shares with Rouse, since it may listen on
    /// only some. With no shared network, the host's network or a published port is used.
    pub fn addresses_of(
        &self,
        container: &Container,
        port: u16,
    ) -> Result<Vec<ContainerAddress>, String> {
        if let Some(name) = &container.network_owner {
            // A container that has joined a network stays in the old one when its owner restarts.
            let is_joined = |owner: &std::sync::Arc<Container>| {
                let time = |one: &Container| humantime::parse_rfc3339(&one.started).ok();
                owner.state != ContainerState::Stopped && time(owner) <= time(container)
            };
            let fix = || {
                format!(
                    "`{name:.64}`, whose network it uses, has stopped since it started; restart it"
                )
            };
            return self
                .addresses_of(&*self.last_known(name).filter(is_joined).ok_or_else(fix)?, port);
        }
        let shared =
            container.addresses.iter().filter(|own| !self.is_rootless && is_attached_to(own));
        let direct: Vec<_> =
            shared.map(|own| ContainerAddress::Direct((own.addr(), port).into())).collect();
        match container.ports.get(&port).copied().flatten() {
            _ if !direct.is_empty() => Ok(direct),
            // If Rouse runs in a container, loopback is that container's own and not the host's.
            _ if self.containers().iter().any(|one| {
                one.runs_rouse() && !one.is_on_host_network && one.network_owner.is_none()
            }) =>
            {
                Err("it shares no network with Rouse's container; add one".into())
            }
            _ if container.is_on_host_network => {
                Ok(vec![ContainerAddress::Direct((Ipv4Addr::LOCALHOST, port).into())])
            }
            Some(published) => Ok(vec![ContainerAddress::Published(published)]),
            None => Err(format!(
                "Rouse is on none of its networks; publish its port {port}, or run Rouse in a container beside it"
            )),
        }
    }
}

impl Container {
    /// Returns whether this process runs in the container, or in one that shares its network.
    pub(super) fn runs_rouse(&self) -> bool {
        let has_its_file =
            |id: &String| id.len() == self.id.len() && HOSTNAME_MOUNT.contains(id.as_str());
        !self.id.is_empty() && [&self.id].into_iter().chain(&self.network_owner).any(has_its_file)
    }
}

/// Returns whether this machine has an address of its own in `network`. From any other network, the
/// container's address would be some other machine's. Connecting a UDP socket only picks a route,
/// so the test sends nothing.
fn is_attached_to(network: &IpNet) -> bool {
    let any = if network.addr().is_ipv4() { "0.0.0.0:0" } else { "[::]:0" };
    let source = UdpSocket::bind(any)
        .and_then(|socket| socket.connect((network.addr(), 9)).and_then(|()| socket.local_addr()));
    source.is_ok_and(|source| network.contains(&source.ip()))
}
