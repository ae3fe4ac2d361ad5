//! This module asks the kernel about this machine's TCP sockets, and finds the processes that have
//! them. The command backend uses it to see who listens on a program's port, and the server to see
//! which user is calling.

use std::{
    collections::BTreeSet,
    fs, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use rustix::process::Pid;

use super::tree::{self, Process};

/// A TCP socket that some process has open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Socket {
    /// The number by which a process's descriptors name the socket.
    pub inode: u64,
    /// The id of the user who made the socket.
    pub uid: u32,
}

/// A socket with its addresses. A listener has no remote address.
struct Entry {
    socket: Socket,
    local: SocketAddr,
    remote: Option<SocketAddr>,
    /// Whether the socket has asked for a connection, and has had no answer yet.
    is_connecting: bool,
}

impl Socket {
    /// Returns the socket that would accept a connection to `address`, if there is one.
    pub fn listening_at(address: SocketAddr) -> Option<Self> {
        Self::find(address, None)
    }

    /// Returns the socket at the other end of a connection, if that is on this machine and open.
    pub fn of_peer(peer: SocketAddr, own: SocketAddr) -> Option<Self> {
        let plain =
            |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port());
        Self::find(plain(peer), Some(plain(own)))
    }

    /// Asks the kernel for the one socket, which takes microseconds. A kernel or a sandbox that
    /// lacks that interface has its whole table read, which takes milliseconds.
    fn find(local: SocketAddr, remote: Option<SocketAddr>) -> Option<Self> {
        let found = kernel::ask(local, remote).unwrap_or_else(|_| search_table(local, remote))?;
        // A connection that its process has closed has no inode, and reads as root's. For one that
        // is gone, the kernel answers with any listener on its port.
        let is_fit = found.socket.inode != 0 && found.remote.is_some() == remote.is_some();
        is_fit.then_some(found.socket)
    }

    /// Returns whether a process has the socket open. It fails if Rouse may not inspect the
    /// process.
    pub fn is_held_by(self, pid: Pid) -> io::Result<bool> {
        Ok(inodes_of(pid)?.contains(&self.inode))
    }

    /// Returns the processes that have the socket open, of those that Rouse may inspect. The search
    /// begins with the processes that were started after `first`, newest first, and is lazy.
    pub fn holders(self, first: Pid) -> impl Iterator<Item = Pid> {
        let (earlier, later): (Vec<_>, Vec<_>) =
            tree::all_ids().partition(|pid| pid.as_raw_pid() <= first.as_raw_pid());
        later
            .into_iter()
            .rev()
            .chain(earlier)
            .filter(move |pid| self.is_held_by(*pid).unwrap_or(false))
    }
}

/// Returns the addresses at which any of these processes listens.
pub fn listening_addresses(processes: &[Process]) -> BTreeSet<SocketAddr> {
    let own: BTreeSet<_> = processes.iter().flat_map(|one| inodes_of(one.pid)).flatten().collect();
    let is_own = |entry: &Entry| entry.remote.is_none() && own.contains(&entry.socket.inode);
    kernel::table().into_iter().filter(is_own).map(|entry| entry.local).collect()
}

/// Returns whether a process is waiting for the answer to a connection that it has asked for.
pub fn is_connecting(pid: Pid) -> bool {
    let own = inodes_of(pid).unwrap_or_default();
    kernel::table().iter().any(|entry| entry.is_connecting && own.contains(&entry.socket.inode))
}

fn inodes_of(pid: Pid) -> io::Result<Vec<u64>> {
    let mut inodes = Vec::new();
    for entry in fs::read_dir(tree::proc_path(pid, "fd"))? {
        let target = match fs::read_link(entry?.path()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            target => target?,
        };
        let number = target.to_str().and_then(|text| text.strip_prefix("socket:["));
        inodes.extend(number.and_then(|text| text.trim_end_matches(']').parse::<u64>().ok()));
    }
    Ok(inodes)
}

/// Picks the socket that the kernel would: an exact address wins over a wildcard, and IPv4's
/// wildcard over IPv6's.
fn search_table(local: SocketAddr, remote: Option<SocketAddr>) -> Option<Entry> {
    let is_same =
        |a: SocketAddr, b: SocketAddr| (a.ip().to_canonical(), a.port()) == (b.ip(), b.port());
    let addresses = [local.ip(), any_address(local), Ipv6Addr::UNSPECIFIED.into()];
    let rank = |entry: &Entry| {
        addresses.iter().position(|ip| is_same(entry.local, (*ip, local.port()).into()))
    };
    let fits = |entry: &Entry| match (entry.remote, remote) {
        (Some(own), Some(wanted)) => is_same(own, wanted) && is_same(entry.local, local),
        (own, wanted) => own == wanted && rank(entry).is_some(),
    };
    kernel::table().into_iter().filter(fits).min_by_key(rank)
}

fn any_address(like: SocketAddr) -> IpAddr {
    if like.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

#[cfg(target_os = "linux")]
mod kernel {
    use std::{io, net::SocketAddr, sync::LazyLock};

    use netlink_packet_core::{NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
    use netlink_packet_sock_diag::{
        SockDiagMessage,
        constants::{AF_INET, AF_INET6, IPPROTO_TCP},
        inet::{ExtensionFlags, InetRequest, SocketId, StateFlags},
    };
    use rustix::net::{
        AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink, recv, send,
        socket_with,
    };

    use super::{Entry, Socket, any_address};

    /// Whether the kernel finds a listener that is known to exist. One that was built without TCP's
    /// part of `sock_diag` answers every question with "not found".
    static IS_ANSWERED: LazyLock<bool> = LazyLock::new(|| {
        let find = |own: std::net::TcpListener| query(own.local_addr()?, None);
        matches!(std::net::TcpListener::bind("127.0.0.1:0").and_then(find), Ok(Some(_)))
    });

    /// Asks for one socket through the kernel's `sock_diag` interface.
    pub fn ask(local: SocketAddr, remote: Option<SocketAddr>) -> io::Result<Option<Entry>> {
        if *IS_ANSWERED { query(local, remote) } else { Err(io::ErrorKind::Unsupported.into()) }
    }

    fn query(local: SocketAddr, remote: Option<SocketAddr>) -> io::Result<Option<Entry>> {
        let remote = remote.unwrap_or((any_address(local), 0).into());
        let socket_id = SocketId {
            source_address: local.ip(),
            source_port: local.port(),
            destination_address: remote.ip(),
            destination_port: remote.port(),
            interface_id: 0,
            // This cookie matches any socket.
            cookie: [0xff; 8],
        };
        let mut message = NetlinkMessage::from(SockDiagMessage::InetRequest(InetRequest {
            family: if local.is_ipv4() { AF_INET } else { AF_INET6 },
            protocol: IPPROTO_TCP,
            extensions: ExtensionFlags::empty(),
            states: StateFlags::all(),
            socket_id,
        }));
        message.header.flags = NLM_F_REQUEST;
        message.finalize();
        let mut buffer = [0; 1024];
        message.serialize(&mut buffer[..message.buffer_len()]);
        let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::SOCK_DIAG));
        let kernel = socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, protocol)?;
        send(&kernel, &buffer[..message.buffer_len()], SendFlags::empty())?;
        let (size, _) = recv(&kernel, &mut buffer, RecvFlags::DONTWAIT)?;
        match NetlinkMessage::deserialize(&buffer[..size]).map_err(io::Error::other)?.payload {
            NetlinkPayload::InnerMessage(SockDiagMessage::InetResponse(response)) => {
                let (header, id) = (&response.header, &response.header.socket_id);
                let socket = Socket { inode: header.inode.into(), uid: header.uid };
                Ok(Some(entry(socket, local, (id.destination_address, id.destination_port).into())))
            }
            NetlinkPayload::Error(error) if error.to_io().kind() == io::ErrorKind::NotFound => {
                Ok(None)
            }
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    /// Returns every TCP socket, from `/proc/net`.
    pub fn table() -> Vec<Entry> {
        let rows = [procfs::net::tcp(), procfs::net::tcp6()].into_iter().flatten().flatten();
        let convert = |row: procfs::net::TcpNetEntry| {
            let socket = Socket { inode: row.inode, uid: row.uid };
            let is_connecting = row.state == procfs::net::TcpState::SynSent;
            Entry { is_connecting, ..entry(socket, row.local_address, row.remote_address) }
        };
        rows.map(convert).collect()
    }

    fn entry(socket: Socket, local: SocketAddr, remote: SocketAddr) -> Entry {
        Entry {
            socket,
            local,
            remote: (remote.port() != 0).then_some(remote),
            is_connecting: false,
        }
    }
}

/// Other systems run no programs, and no socket is found there.
#[cfg(not(target_os = "linux"))]
mod kernel {
    use std::{io, net::SocketAddr};

    use super::Entry;

    pub fn ask(_: SocketAddr, _: Option<SocketAddr>) -> io::Result<Option<Entry>> {
        Ok(None)
    }

    pub fn table() -> Vec<Entry> {
        Vec::new()
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use rustix::process::{geteuid, getpid};

    use super::*;

    #[test]
    fn a_listener_and_a_peer_are_found_alike_by_a_query_and_in_the_table() {
        for (bound, dialled) in [
            ("127.0.0.1", "127.0.0.1"),
            ("0.0.0.0", "127.0.0.1"),
            ("::", "127.0.0.1"),
            ("::1", "::1"),
        ] {
            let listener = TcpListener::bind((bound, 0)).unwrap();
            let own = listener.local_addr().unwrap();
            let address = SocketAddr::new(dialled.parse().unwrap(), own.port());
            let found = Socket::listening_at(address).unwrap();
            assert_eq!(search_table(address, None).unwrap().socket, found);
            assert!(found.holders(getpid()).any(|pid| pid == getpid()));
            assert!(listening_addresses(&[Process::read(getpid()).unwrap()]).contains(&own));

            let client = TcpStream::connect(address).unwrap();
            let (served, peer) = listener.accept().unwrap();
            let ask = || Socket::of_peer(peer, served.local_addr().unwrap());
            assert_eq!(ask().unwrap().uid, geteuid().as_raw());
            let in_table = search_table(client.local_addr().unwrap(), Some(address));
            assert_eq!(in_table.map(|entry| entry.socket), ask());
            drop((client, listener));
            assert_eq!(ask(), None, "a connection that is closed belongs to nobody");
            assert_ne!(Socket::listening_at(address), Some(found));
        }
    }
}
