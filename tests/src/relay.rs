//! A TCP relay that can go silent, as a network does in a partition.

use std::net::SocketAddr;

use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    sync::watch,
};
use tokio_util::task::AbortOnDropHandle;

use crate::ports::Port;

pub struct Relay {
    pub port: Port,
    is_cut: watch::Sender<bool>,
    _accepting: AbortOnDropHandle<()>,
}

impl Relay {
    pub async fn start(to: SocketAddr) -> Self {
        let (port, (is_cut, changes)) = (Port::free(), watch::channel(false));
        let listener = TcpListener::bind(port.address).await.expect("a free port");
        let accepting = tokio::spawn(async move {
            while let Ok((tcp, _)) = listener.accept().await {
                tokio::spawn(carry(tcp, to, changes.clone()));
            }
        });
        Self { port, is_cut, _accepting: AbortOnDropHandle::new(accepting) }
    }

    /// While it is cut nothing passes, not even the closing of a connection.
    pub fn set_cut(&self, is_cut: bool) {
        self.is_cut.send_replace(is_cut);
    }
}

async fn carry(
    mut from: TcpStream,
    to: SocketAddr,
    mut is_cut: watch::Receiver<bool>,
) -> Option<()> {
    let mut to = TcpStream::connect(to).await.ok()?;
    from.set_nodelay(true).and(to.set_nodelay(true)).ok()?;
    let mut copy = std::pin::pin!(copy_bidirectional(&mut from, &mut to));
    loop {
        is_cut.wait_for(|is_cut| !is_cut).await.ok()?;
        tokio::select! {
            biased;
            changed = is_cut.changed() => changed.ok()?,
            _ = &mut copy => return None,
        }
    }
}
