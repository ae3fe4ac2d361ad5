//! This module chooses free TCP ports, and keeps other Rouse processes from choosing the same ones
//! while a program starts. The command backend uses it for programs, and `rouse run` for its
//! coordinator.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket},
    ops::Range,
};

/// The ports to choose from. They lie below the range from which the kernel gives ports to outgoing
/// connections.
const CANDIDATES: Range<u16> = 12_000..32_000;

/// A TCP port on the loopback interface, with a reservation that lasts until this is dropped.
pub struct Port {
    /// The port's number. Nothing here listens on it.
    pub number: u16,
    /// A UDP socket on the same number, which keeps every other Rouse on this machine from choosing
    /// the port.
    _reservation: Option<UdpSocket>,
}

impl Port {
    /// Chooses a random port that is neither in use nor reserved, and reserves it.
    pub fn free() -> io::Result<Self> {
        let reserve = |_| {
            let port = Self::given(fastrand::u16(CANDIDATES));
            (port._reservation.is_some() && port.is_free()).then_some(port)
        };
        (0..1000).find_map(reserve).ok_or_else(|| io::Error::other("there is no free port"))
    }

    /// Returns the port with this number, reserved if that is possible. It may already be in use.
    pub fn given(number: u16) -> Self {
        Self { number, _reservation: UdpSocket::bind((Ipv4Addr::LOCALHOST, number)).ok() }
    }

    /// Returns the port with this number, without reserving it. A program whose settings name its
    /// port may want that number for UDP too.
    pub fn unreserved(number: u16) -> Self {
        Self { number, _reservation: None }
    }

    /// Returns the port's address on `127.0.0.1`.
    pub fn address(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.number).into()
    }

    /// Returns the port's addresses on `127.0.0.1` and `::1`. A program that is told to listen on
    /// `localhost` may take either.
    pub fn addresses(&self) -> [SocketAddr; 2] {
        [self.address(), (Ipv6Addr::LOCALHOST, self.number).into()]
    }

    /// Returns whether no TCP socket is using the port at either loopback address.
    pub fn is_free(&self) -> bool {
        let is_taken = |error: io::Error| error.kind() == io::ErrorKind::AddrInUse;
        !self.addresses().iter().any(|address| TcpListener::bind(address).is_err_and(is_taken))
    }
}
