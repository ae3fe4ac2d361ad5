//! Rouse and the demo platform, seen from outside. The tour and the container tests drive it.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context, anyhow, bail, ensure};
use futures_util::future::try_join_all;
use http::{Request, header::HOST};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};

use crate::{
    client::{self, Reply},
    platform::record::{Effect, ResumeCall},
};

/// The coordinators' `--node-id`s.
pub const NODES: [&str; 2] = ["coordinator-a", "coordinator-b"];

const PATIENCE: Duration = Duration::from_secs(60);
const CHECK_TIMEOUT: Duration = Duration::from_secs(3);
const CHECK_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Clone, Copy)]
pub struct Deployment {
    pub gateway: SocketAddr,
    pub envoy_admin: SocketAddr,
    /// In the order of `NODES`.
    pub coordinator_admins: [SocketAddr; 2],
    pub platform: SocketAddr,
}

/// What an actor says.
#[derive(Debug, Deserialize)]
pub struct Answer {
    pub actor: String,
    pub count: usize,
    pub pid: u32,
}

/// Requests under way, all for one actor that has never run.
pub struct Herd {
    name: String,
    requests: Vec<JoinHandle<anyhow::Result<Reply>>>,
}

impl Deployment {
    /// A request through Envoy for the actor `demo/NAME`.
    pub async fn visit(self, name: &str, hold: Option<Duration>) -> anyhow::Result<Reply> {
        let mut request = Request::get("/").header(HOST, format!("{name}.demo.localhost"));
        if let Some(hold) = hold {
            request = request.header("x-rouse-hold-ms", hold.as_millis().to_string());
        }
        client::send(self.gateway, request.body(String::new())?).await
    }

    pub async fn stream(self, name: &str) -> anyhow::Result<Reply> {
        let request = Request::get("/stream").header(HOST, format!("{name}.demo.localhost"));
        client::send(self.gateway, request.body(String::new())?).await
    }

    pub fn send_herd(self, name: &str, size: usize) -> Herd {
        let visit = |name: String| tokio::spawn(async move { self.visit(&name, None).await });
        Herd {
            name: name.into(),
            requests: vec![name.to_owned(); size].into_iter().map(visit).collect(),
        }
    }

    pub async fn resume_calls(self, name: &str) -> anyhow::Result<Vec<ResumeCall>> {
        let calls: Vec<ResumeCall> = client::get(self.platform, "/resumes").await?.json()?;
        Ok(calls.into_iter().filter(|call| call.actor.name() == name).collect())
    }

    /// The first resume call, and the one made by the replica that took over.
    pub async fn takeover(self, name: &str) -> anyhow::Result<[ResumeCall; 2]> {
        let calls = self.resume_calls(name).await?;
        let [first, second] = &calls[..] else { bail!("expected two resume calls: {calls:?}") };
        ensure!(second.fencing_token > first.fencing_token, "the token did not grow: {calls:?}");
        ensure!(second.effect != Effect::Started, "the actor was started twice: {calls:?}");
        Ok([first.clone(), second.clone()])
    }

    pub async fn status(self, node: usize) -> anyhow::Result<Value> {
        client::get(self.coordinator_admins[node], "/status").await?.json()
    }

    /// Waits until each of the first `coordinators` reaches its store, and Envoy reaches them.
    pub async fn until_healthy(self, coordinators: usize) -> anyhow::Result<()> {
        for (node, name) in NODES.iter().enumerate().take(coordinators) {
            let is_up =
                async || Ok((self.status(node).await?["store"]["up"] == true).then_some(()));
            until(&format!("{name} reaches its store"), is_up).await?;
        }
        self.until_envoy_reaches(coordinators).await
    }

    pub async fn until_envoy_reaches(self, coordinators: usize) -> anyhow::Result<()> {
        let healthy = format!("cluster.rouse.membership_healthy: {coordinators}");
        until(&format!("Envoy reaches {coordinators} coordinators"), async || {
            let is_ready = client::get(self.envoy_admin, "/ready").await?.status.is_success();
            let stats = client::get(self.envoy_admin, "/stats?filter=membership_healthy").await?;
            Ok((is_ready && stats.body.lines().any(|line| line == healthy)).then_some(()))
        })
        .await
    }

    /// Waits until the whole herd is held and its resume has begun. Returns the lease holder.
    pub async fn until_held(self, herd: &Herd) -> anyhow::Result<usize> {
        until(&format!("every request for {} is held", herd.name), async || {
            let (mut waiters, mut holder) = (0, None);
            for node in 0..NODES.len() {
                let resume = &self.status(node).await?["resumes"][0];
                waiters += resume["waiters"].as_u64().unwrap_or(0) as usize;
                holder = NODES.iter().position(|name| resume["holder"] == *name).or(holder);
            }
            let has_begun = !self.resume_calls(&herd.name).await?.is_empty();
            Ok(holder.filter(|_| has_begun && waiters == herd.requests.len()))
        })
        .await
    }

    pub async fn until_asleep(self, name: &str) -> anyhow::Result<()> {
        let lookup = json!({"actor": format!("demo/{name}")});
        until(&format!("{name} is asleep"), async || {
            let reply: Value = client::post(self.platform, "/lookup", &lookup).await?.json()?;
            Ok(reply["address"].is_null().then_some(()))
        })
        .await
    }
}

impl Herd {
    /// An error unless the actor answered every request, and counted each exactly once.
    pub async fn all_served(self) -> anyhow::Result<()> {
        let mut counts = Vec::new();
        for reply in try_join_all(self.requests).await? {
            let answer: Answer = reply?.json().context("a request failed")?;
            ensure!(answer.actor == format!("demo/{}", self.name), "{} answered", answer.actor);
            counts.push(answer.count);
        }
        counts.sort_unstable();
        ensure!(counts.iter().copied().eq(1..=counts.len()), "the actor counted {counts:?}");
        Ok(())
    }
}

/// Repeats `check` until it gives a value. An error counts as "not yet".
pub async fn until<T>(
    condition: &str,
    check: impl AsyncFn() -> anyhow::Result<Option<T>>,
) -> anyhow::Result<T> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let cause = match timeout(CHECK_TIMEOUT, check()).await {
            Ok(Ok(Some(value))) => return Ok(value),
            Ok(Ok(None)) => anyhow!("it is not so"),
            Ok(Err(error)) => error,
            Err(elapsed) => elapsed.into(),
        };
        if Instant::now() > deadline {
            return Err(cause.context(format!("gave up waiting until {condition}")));
        }
        sleep(CHECK_INTERVAL).await;
    }
}
