//! A TCP relay that can be slow, or go silent as a network does in a partition.

use std::{
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpSocket, TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    sync::{mpsc, watch},
    time::{Instant, sleep_until},
};
use tokio_util::task::AbortOnDropHandle;

use crate::ports::Port;

#[derive(Clone, Copy, Default)]
struct Line {
    is_cut: bool,
    delay: Duration,
}

pub struct Relay {
    pub port: Port,
    line: watch::Sender<Line>,
    _accepting: AbortOnDropHandle<()>,
}

impl Relay {
    pub async fn start(to: SocketAddr) -> Self {
        Self::start_from(Ipv4Addr::LOCALHOST, to).await
    }

    /// Starts a relay whose connections come from this address, as a sidecar's do.
    pub async fn start_from(source: Ipv4Addr, to: SocketAddr) -> Self {
        let (port, (line, changes)) = (Port::free(), watch::channel(Line::default()));
        let listener = TcpListener::bind(port.address).await.expect("a free port");
        let accepting = tokio::spawn(async move {
            while let Ok((tcp, _)) = listener.accept().await {
                tokio::spawn(connect(tcp, source, to, changes.clone()));
            }
        });
        Self { port, line, _accepting: AbortOnDropHandle::new(accepting) }
    }

    /// While it is cut nothing passes, not even the closing of a connection.
    pub fn set_cut(&self, is_cut: bool) {
        self.line.send_modify(|line| line.is_cut = is_cut);
    }

    /// Adds this much to a round trip, half in each direction.
    pub fn set_delay(&self, round_trip: Duration) {
        self.line.send_modify(|line| line.delay = round_trip / 2);
    }
}

async fn connect(
    mut from: TcpStream,
    source: Ipv4Addr,
    to: SocketAddr,
    line: watch::Receiver<Line>,
) -> Option<()> {
    let socket = TcpSocket::new_v4().ok()?;
    if source != Ipv4Addr::LOCALHOST {
        socket.bind((source, 0).into()).ok()?;
    }
    let mut to = socket.connect(to).await.ok()?;
    from.set_nodelay(true).and(to.set_nodelay(true)).ok()?;
    let ((from_reader, from_writer), (to_reader, to_writer)) = (from.split(), to.split());
    tokio::select! {
        ended = carry(from_reader, to_writer, line.clone()) => ended,
        ended = carry(to_reader, from_writer, line) => ended,
    }
}

async fn carry(
    mut reader: ReadHalf<'_>,
    mut writer: WriteHalf<'_>,
    mut line: watch::Receiver<Line>,
) -> Option<()> {
    let (sender, mut on_the_way) = mpsc::unbounded_channel();
    let read = async {
        loop {
            let mut bytes = Vec::with_capacity(16 << 10);
            let is_open = reader.read_buf(&mut bytes).await.is_ok_and(|count| count > 0);
            sender.send((Instant::now(), bytes)).ok()?;
            if !is_open {
                return std::future::pending().await;
            }
        }
    };
    let write = async {
        loop {
            let (read_at, bytes) = on_the_way.recv().await?;
            let delay = line.wait_for(|line| !line.is_cut).await.ok()?.delay;
            if !delay.is_zero() {
                sleep_until(read_at + delay).await;
            }
            if bytes.is_empty() {
                return Some(());
            }
            writer.write_all(&bytes).await.ok()?;
        }
    };
    tokio::select! {
        ended = read => ended,
        ended = write => ended,
    }
}
