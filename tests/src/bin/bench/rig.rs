//! Coordinators and Valkey in front of the stubs.

use futures_util::{StreamExt, stream};
use rouse_tests::{
    client::{Http2, connect_http2},
    envoy::Envoy,
    replica::Replica,
    stack::{envoy_for, start_replicas},
    valkey::Valkey,
};

use crate::stubs::{Actor, Backend};

/// A gateway that visits many actors keeps this many requests under way.
pub const UNDER_WAY: usize = 64;

pub struct Rig {
    pub replicas: Vec<Replica>,
    pub valkey: Valkey,
    pub backend: Backend,
    pub actor: Actor,
}

impl Rig {
    pub async fn start(replicas: usize) -> Self {
        Self::start_with(replicas, &[]).await
    }

    pub async fn start_with(replicas: usize, extra: &[&str]) -> Self {
        let (actor, valkey) = (Actor::start(), Valkey::start(&[]).await);
        let backend = Backend::start(actor.port.address);
        let flags = ["--backend", &format!("http://{}", backend.port), "--valkey", &valkey.url()];
        let replicas = start_replicas(replicas, &[&flags, extra].concat()).await;
        Self { replicas, valkey, backend, actor }
    }

    /// It calls the first replica only.
    pub async fn gateway(&self) -> Gateway {
        let envoy = envoy_for(&self.replicas[..1], &["--hold=60s"]).await;
        Gateway { http2: connect_http2(envoy.address).await, envoy }
    }
}

pub struct Gateway {
    pub envoy: Envoy,
    http2: Http2,
}

impl Gateway {
    pub async fn status_of(&self, actor: &str) -> u16 {
        self.envoy.get(actor).path("/once").over(&self.http2).send().await.status
    }

    /// Sends one request to each actor, and checks its status.
    pub async fn visit(&self, actors: impl Iterator<Item = String>) {
        let visit = async |actor: String| {
            let expected = if actor.starts_with("unknown/") { 404 } else { 200 };
            assert_eq!(self.status_of(&actor).await, expected, "{actor}");
        };
        stream::iter(actors).for_each_concurrent(UNDER_WAY, visit).await;
    }
}
