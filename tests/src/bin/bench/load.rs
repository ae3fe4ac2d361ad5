//! Two kinds of load: as much as Envoy takes, from `wrk`, and a fixed rate.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    thread,
    time::{Duration, Instant},
};

use hdrhistogram::Histogram;
use rouse_tests::process::{Process, in_repository, tool};

pub const CONNECTIONS: u32 = 32;
pub const FIXED_RATE: u32 = 2000;
const FIXED_RATE_CONNECTIONS: u32 = 4;

/// Requests go to each of `actors` hosts in turn.
#[derive(Clone, Copy)]
pub struct Load {
    pub address: SocketAddr,
    /// A host and path, in which `#` stands for an actor's number.
    pub target: &'static str,
    pub actors: u32,
    /// With any, they are POSTs.
    pub body_bytes: usize,
}

impl Load {
    /// It runs until it is dropped, or for ten minutes.
    pub fn saturate(self) -> Process {
        let mut wrk = tool("wrk");
        wrk.args(["--threads=1", "--duration=10m", &format!("--connections={CONNECTIONS}")]);
        wrk.arg("--script").arg(in_repository("tests/src/bin/bench/hosts.lua"));
        wrk.args([
            &format!("http://{}", self.address),
            "--",
            self.target,
            &self.actors.to_string(),
            &self.body_bytes.to_string(),
        ]);
        Process::start(wrk)
    }

    /// Latencies in microseconds. Each counts from when its request was due, so a stall is not hidden.
    pub async fn at_fixed_rate(self, time: Duration) -> Histogram<u64> {
        let start = Instant::now() + Duration::from_millis(20);
        let senders: Vec<_> = (0..FIXED_RATE_CONNECTIONS)
            .map(|first| tokio::task::spawn_blocking(move || self.send_share(first, start, time)))
            .collect();
        let mut all = Histogram::new(3).expect("a precision");
        for sender in senders {
            all.add(sender.await.expect("no request fails").expect("no request fails"))
                .expect("it grows");
        }
        all
    }

    fn send_share(
        self,
        first: u32,
        start: Instant,
        time: Duration,
    ) -> anyhow::Result<Histogram<u64>> {
        let (mut tcp, mut latencies) = (TcpStream::connect(self.address)?, Histogram::new(3)?);
        tcp.set_nodelay(true)?;
        tcp.set_read_timeout(Some(Duration::from_secs(20)))?;
        let count = (time.as_secs_f64() * f64::from(FIXED_RATE)) as u32;
        for number in (first..count).step_by(FIXED_RATE_CONNECTIONS as usize) {
            let target = self.target.replace('#', &(number % self.actors).to_string());
            let (host, path) = target.split_once('/').expect("a path");
            let head = format!("/{path} HTTP/1.1\r\nhost: {host}\r\n");
            let request = match self.body_bytes {
                0 => format!("GET {head}\r\n"),
                size => format!("POST {head}content-length: {size}\r\n\r\n{:.>size$}", "!"),
            };
            let due = start + Duration::from_secs(number.into()) / FIXED_RATE;
            thread::sleep(due.saturating_duration_since(Instant::now()));
            tcp.write_all(request.as_bytes())?;
            let (mut reply, mut size) = ([0; 1024], 0);
            while !reply[..size].ends_with(b"\r\n\r\nok") {
                let read = tcp.read(&mut reply[size..])?;
                size += read;
                anyhow::ensure!(read > 0, "{}", reply[..size].escape_ascii());
            }
            latencies.record(due.elapsed().as_micros() as u64)?;
        }
        Ok(latencies)
    }
}
