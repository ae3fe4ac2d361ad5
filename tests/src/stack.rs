//! Envoy, coordinators and Valkey in front of a scripted platform.

use std::{process::Command, sync::Arc};

use crate::{
    client::{Call, Pending},
    envoy::{Bootstrap, Envoy},
    platform::Platform,
    process::rouse,
    replica::Replica,
    valkey::Valkey,
    wait::until,
};

pub struct Plan<'a> {
    pub replicas: usize,
    /// `rouse serve`, or another program around it.
    pub command: fn() -> Command,
    /// Flags for `rouse serve`.
    pub serve: &'a [&'a str],
    /// Flags for `rouse envoy-config`.
    pub envoy: &'a [&'a str],
    pub envoy_workers: usize,
}

impl Default for Plan<'_> {
    fn default() -> Self {
        Self { replicas: 2, command: || rouse("serve"), serve: &[], envoy: &[], envoy_workers: 1 }
    }
}

impl Plan<'_> {
    pub async fn start(self) -> Stack {
        let (platform, valkey) = (Platform::start(), Valkey::start(&[]).await);
        let (backend, store) = (platform.url(), valkey.url());
        let flags = [&["--backend", &backend, "--valkey", &store], self.serve].concat();
        let replicas = start_replicas_as(self.command, self.replicas, &flags).await;
        let mut bootstrap = bootstrap_for(&replicas, self.envoy).await;
        bootstrap.workers = self.envoy_workers;
        let envoy = bootstrap.start().await;
        envoy.until_healthy_coordinators(replicas.len()).await;
        Stack { envoy, replicas, valkey, platform }
    }
}

/// Their node ids are `node-0`, `node-1` and so on.
pub async fn start_replicas(count: usize, flags: &[&str]) -> Vec<Replica> {
    start_replicas_as(|| rouse("serve"), count, flags).await
}

async fn start_replicas_as(serve: fn() -> Command, count: usize, flags: &[&str]) -> Vec<Replica> {
    let mut replicas = Vec::new();
    for index in 0..count {
        let node = format!("--node-id=node-{index}");
        replicas.push(Replica::start_as(serve(), &[flags, &[&node]].concat()).await);
    }
    replicas
}

pub async fn bootstrap_for(replicas: &[Replica], flags: &[&str]) -> Bootstrap {
    let addresses: Vec<_> = replicas.iter().map(|replica| replica.listen.address).collect();
    Bootstrap::generate(&addresses, flags).await
}

pub async fn envoy_for(replicas: &[Replica], flags: &[&str]) -> Envoy {
    let envoy = bootstrap_for(replicas, flags).await.start().await;
    envoy.until_healthy_coordinators(replicas.len()).await;
    envoy
}

pub struct Stack {
    pub envoy: Envoy,
    pub replicas: Vec<Replica>,
    pub valkey: Valkey,
    pub platform: Arc<Platform>,
}

impl Stack {
    pub async fn start() -> Self {
        Plan::default().start().await
    }

    pub fn get(&self, actor: &str) -> Call {
        self.envoy.get(actor)
    }

    pub async fn until_waiters(&self, count: usize) {
        until(&format!("{count} requests wait"), async || {
            let counts = futures_util::future::join_all(self.replicas.iter().map(Replica::waiters));
            counts.await.into_iter().sum::<usize>() == count
        })
        .await;
    }

    /// Holds requests for an actor whose resume is stuck, until each replica has one.
    pub async fn hold_on_every_replica(&self, actor: &str) -> Vec<Pending> {
        let mut calls = Vec::new();
        for replica in &self.replicas {
            while replica.waiters().await == 0 {
                calls.push(self.get(actor).start());
                self.until_waiters(calls.len()).await;
            }
        }
        calls
    }

    /// The index of the replica that holds the actor's lease.
    pub async fn holder(&self, actor: &str) -> Option<usize> {
        self.valkey.lease(actor).await?["node"].as_str()?.strip_prefix("node-")?.parse().ok()
    }
}
