//! The platform's end of an actor's process. `actor` describes the lines that pass between them.

use std::{net::IpAddr, process::Stdio, time::Duration};

use anyhow::Context;
use rouse_proto::ActorId;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdout, Command},
};

pub struct ActorProcess {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl ActorProcess {
    pub fn spawn(
        id: &ActorId,
        ip: IpAddr,
        count: u64,
        idle: Option<Duration>,
    ) -> anyhow::Result<Self> {
        // By the name that it was started with, which still works after a rebuild.
        let mut child = Command::new(std::env::args_os().next().context("no program name")?)
            .args(["actor", id.as_str(), &ip.to_string()])
            .arg(count.to_string())
            .args(idle.map(|idle| idle.as_millis().to_string()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let lines = BufReader::new(child.stdout.take().context("no output")?).lines();
        Ok(Self { child, lines })
    }

    pub async fn port(&mut self) -> anyhow::Result<u16> {
        Ok(self.next_line().await?.parse()?)
    }

    pub async fn until_idle(&mut self) -> anyhow::Result<()> {
        self.next_line().await.map(drop)
    }

    /// Returns its count. From then on it acts on no request.
    pub async fn put_to_sleep(&mut self) -> anyhow::Result<u64> {
        self.child.stdin.as_mut().context("no input")?.write_all(b"sleep\n").await?;
        let line = self.next_line().await?;
        let count = if line == "idle" { self.next_line().await? } else { line };
        Ok(count.parse()?)
    }

    pub async fn kill(mut self) {
        let _ = self.child.kill().await;
    }

    async fn next_line(&mut self) -> anyhow::Result<String> {
        self.lines.next_line().await?.context("its process exited")
    }
}
