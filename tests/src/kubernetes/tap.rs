//! What stands between Rouse and the API server, to count, delay and break its calls.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

use tokio::{
    io::{self, AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    sync::watch,
};
use tokio_util::task::AbortOnDropHandle;

use crate::ports::Port;

#[derive(Default)]
pub struct Tap {
    /// Without watches.
    pub calls: AtomicUsize,
    pub scale_downs: AtomicUsize,
    pub conflicts: AtomicUsize,
    pub holds_scale_downs: watch::Sender<bool>,
    /// It closes its connections, and each new one.
    pub is_cut: watch::Sender<bool>,
    /// Watches stay open, and carry nothing.
    pub mutes_watches: watch::Sender<bool>,
}

impl Tap {
    pub(super) async fn start(to: Port) -> (Arc<Self>, SocketAddr, AbortOnDropHandle<()>) {
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("a port");
        let (tap, address) = (Arc::<Self>::default(), listener.local_addr().expect("its address"));
        let shared = tap.clone();
        let tapping = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(shared.clone().connect(client, to.address));
            }
            drop(to);
        });
        (tap, address, AbortOnDropHandle::new(tapping))
    }

    async fn connect(self: Arc<Self>, mut client: TcpStream, to: SocketAddr) -> io::Result<()> {
        let (mut server, mut is_cut) = (TcpStream::connect(to).await?, self.is_cut.subscribe());
        client.set_nodelay(true).and(server.set_nodelay(true))?;
        let ((asks, answers), (replies, calls)) = (client.split(), server.split());
        let is_watch = AtomicBool::new(false);
        tokio::select! {
            biased;
            _ = is_cut.wait_for(|is_cut| *is_cut) => Ok(()),
            ended = self.carry(asks, calls, true, &is_watch) => ended,
            ended = self.carry(replies, answers, false, &is_watch) => ended,
        }
    }

    async fn carry(
        &self,
        mut from: ReadHalf<'_>,
        mut to: WriteHalf<'_>,
        is_from_rouse: bool,
        is_watch: &AtomicBool,
    ) -> io::Result<()> {
        let mut buffer = vec![0; 64 << 10];
        while let size @ 1.. = from.read(&mut buffer).await? {
            let text = String::from_utf8_lossy(&buffer[..size]);
            let is_call = text.contains(" HTTP/1.1\r\n") && !text.contains("watch=true");
            self.calls.fetch_add(is_call.into(), SeqCst);
            self.conflicts.fetch_add(text.starts_with("HTTP/1.1 409").into(), SeqCst);
            if is_from_rouse && text.contains(r#""spec":{"replicas":0}"#) {
                self.scale_downs.fetch_add(1, SeqCst);
                let _ = self.holds_scale_downs.subscribe().wait_for(|holds| !holds).await;
            }
            if is_from_rouse && text.contains(" HTTP/1.1\r\n") {
                is_watch.store(!is_call, SeqCst);
            }
            if !is_from_rouse && is_watch.load(SeqCst) {
                let _ = self.mutes_watches.subscribe().wait_for(|mutes| !mutes).await;
            }
            to.write_all(&buffer[..size]).await?;
        }
        Ok(())
    }
}
