//! Free ports that stay free while a program starts.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket},
    ops::Range,
};

/// Below the range from which the kernel gives ports to outgoing connections.
const CANDIDATES: Range<u16> = 12_000..32_000;

pub struct Port {
    pub number: u16,
    /// The same number in UDP, which keeps every other Rouse on this machine from choosing it.
    _reservation: Option<UdpSocket>,
}

impl Port {
    pub fn free() -> io::Result<Self> {
        let reserve = |_| {
            let port = Self::given(fastrand::u16(CANDIDATES));
            (port._reservation.is_some() && port.is_free()).then_some(port)
        };
        (0..1000).find_map(reserve).ok_or_else(|| io::Error::other("there is no free port"))
    }

    pub fn given(number: u16) -> Self {
        Self { number, _reservation: UdpSocket::bind((Ipv4Addr::LOCALHOST, number)).ok() }
    }

    /// A program with a port of its own may want it for UDP too.
    pub fn unreserved(number: u16) -> Self {
        Self { number, _reservation: None }
    }

    pub fn address(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.number).into()
    }

    /// A program that is told to listen on `localhost` may take either.
    pub fn addresses(&self) -> [SocketAddr; 2] {
        [self.address(), (Ipv6Addr::LOCALHOST, self.number).into()]
    }

    pub fn is_free(&self) -> bool {
        let is_taken = |error: io::Error| error.kind() == io::ErrorKind::AddrInUse;
        !self.addresses().iter().any(|address| TcpListener::bind(address).is_err_and(is_taken))
    }
}
