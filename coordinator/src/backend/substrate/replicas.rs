//! Calls to the replicas of ateapi behind one DNS name, in turn.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::{Buf, BufMut, Bytes};
use http::{HeaderMap, Uri, uri::PathAndQuery};
use hyper_util::client::legacy::Client;
use parking_lot::Mutex;
use tokio::time::sleep;
use tonic::{
    Code, Status,
    body::Body,
    client::Grpc,
    codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
    metadata::MetadataMap,
};
use tracing::warn;

use crate::net::{Connector, Dialer, HostPort, describe};

const RESOLVE_INTERVAL: Duration = Duration::from_secs(5);
/// After a failure the set of replicas has probably changed.
const RESOLVE_INTERVAL_AFTER_FAILURE: Duration = Duration::from_millis(250);
/// How long a replica that failed is passed over.
const REST: Duration = Duration::from_secs(1);
const SLOW: Duration = Duration::from_millis(400);

pub struct Call {
    pub path: String,
    pub message: Vec<u8>,
    pub headers: HeaderMap,
    pub largest_reply: usize,
}

struct Replica {
    address: SocketAddr,
    client: Client<Connector, Body>,
    failed: Mutex<Option<Instant>>,
    answered: Mutex<Option<Instant>>,
}

impl Replica {
    fn is_resting(&self) -> bool {
        self.failed.lock().is_some_and(|at| at.elapsed() < REST)
    }
}

#[derive(Default)]
struct Rotation {
    replicas: Vec<Arc<Replica>>,
    turn: usize,
    resolved: Option<Instant>,
}

pub struct Replicas {
    name: HostPort,
    origin: Uri,
    dialer: Dialer,
    rotation: Mutex<Rotation>,
}

impl Replicas {
    pub fn new(name: HostPort, mut dialer: Dialer) -> anyhow::Result<Arc<Self>> {
        dialer.server_name.get_or_insert_with(|| name.host.clone());
        let scheme = if dialer.tls.is_some() { "https" } else { "http" };
        let origin = format!("{scheme}://{name}").parse()?;
        Ok(Arc::new(Self { name, origin, dialer, rotation: Mutex::default() }))
    }

    /// For a call that changes nothing. If one replica is slow, the next is asked as well.
    pub async fn read(self: &Arc<Self>, call: &Call) -> Result<Bytes, Status> {
        let first = self.next().await?;
        let second = async {
            sleep(SLOW).await;
            *first.failed.lock() = Some(Instant::now());
            match self.next().await {
                Ok(other) if other.address != first.address => self.send(&other, call).await.ok(),
                _ => None,
            }
        };
        tokio::select! {
            reply = self.send(&first, call) => reply,
            Some(reply) = second => Ok(reply),
        }
    }

    /// For a call that may take minutes, and so must not go to a frozen replica. It goes to the
    /// one that answered last, which is usually a moment ago.
    pub async fn write(self: &Arc<Self>, call: &Call) -> Result<Bytes, Status> {
        let replicas = self.rotation.lock().replicas.clone();
        let well = replicas.into_iter().filter(|replica| !replica.is_resting());
        let replica = match well.max_by_key(|replica| *replica.answered.lock()) {
            Some(replica) => replica,
            None => self.next().await?,
        };
        self.send(&replica, call).await
    }

    async fn send(&self, replica: &Replica, call: &Call) -> Result<Bytes, Status> {
        let mut grpc = Grpc::with_origin(replica.client.clone(), self.origin.clone())
            .max_decoding_message_size(call.largest_reply);
        let request = tonic::Request::from_parts(
            MetadataMap::from_headers(call.headers.clone()),
            Default::default(),
            call.message.clone(),
        );
        let path = PathAndQuery::try_from(&call.path)
            .map_err(|error| Status::internal(error.to_string()))?;
        let reply = grpc.unary(request, path, RawCodec).await;
        if reply.is_ok() {
            *replica.answered.lock() = Some(Instant::now());
        }

        reply.map(tonic::Response::into_inner).map_err(|mut status| {
            // A status that tonic made up for a broken call has a source, or says that none came.
            if std::error::Error::source(&status).is_some()
                || status.message().contains("grpc-status")
            {
                let cause = anyhow::Error::from(status).root_cause().to_string();
                status = Status::unavailable(format!(
                    "cannot call --backend at {}: {cause}",
                    replica.address
                ));
            }
            if status.code() == Code::Unavailable {
                *replica.failed.lock() = Some(Instant::now());
            }
            status
        })
    }

    async fn next(self: &Arc<Self>) -> Result<Arc<Replica>, Status> {
        if self.rotation.lock().replicas.is_empty() {
            self.resolve().await.map_err(Status::unavailable)?;
        }
        let mut rotation = self.rotation.lock();
        let any_resting = rotation.replicas.iter().any(|replica| replica.is_resting());
        let interval = if any_resting { RESOLVE_INTERVAL_AFTER_FAILURE } else { RESOLVE_INTERVAL };
        if rotation.resolved.is_none_or(|at| at.elapsed() >= interval) {
            rotation.resolved = Some(Instant::now());
            let this = self.clone();
            tokio::spawn(async move {
                if let Err(cause) = this.resolve().await {
                    warn!(cause, "keeping the known addresses of ateapi");
                }
            });
        }

        rotation.turn = rotation.turn.wrapping_add(1);
        let count = rotation.replicas.len().max(1);
        let in_turn = || rotation.replicas.iter().cycle().skip(rotation.turn % count).take(count);
        let chosen = in_turn().find(|replica| !replica.is_resting()).or_else(|| in_turn().next());
        chosen.cloned().ok_or_else(|| Status::unavailable(format!("{} has no address", self.name)))
    }

    async fn resolve(&self) -> Result<(), String> {
        let addresses = self.name.resolve().await;
        let mut addresses = addresses.map_err(|error| {
            format!("cannot resolve --backend {}: {}", self.name, describe(error))
        })?;
        addresses.sort_unstable();
        addresses.dedup();

        let mut rotation = self.rotation.lock();
        let replica = |address: SocketAddr| {
            let known = rotation.replicas.iter().find(|replica| replica.address == address);
            known.cloned().unwrap_or_else(|| {
                let client = self.dialer.http_client(address.into(), true);
                Arc::new(Replica {
                    address,
                    client,
                    failed: Mutex::default(),
                    answered: Mutex::default(),
                })
            })
        };
        rotation.replicas = addresses.into_iter().map(replica).collect();
        rotation.resolved = Some(Instant::now());
        Ok(())
    }
}

/// Leaves decoding to the caller: tonic would report a reply that does not fit as INTERNAL,
/// which from ateapi means "try again".
struct RawCodec;

impl Codec for RawCodec {
    type Encode = Vec<u8>;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for RawCodec {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, message: Vec<u8>, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put_slice(&message);
        Ok(())
    }
}

impl Decoder for RawCodec {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}
