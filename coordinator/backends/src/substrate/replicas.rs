//! This module spreads `SubstrateBackend`'s gRPC calls over the replicas of ateapi behind one DNS
//! name, and passes over replicas that are slow or failing.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::{Buf, BufMut, Bytes};
use http::{HeaderMap, Uri, uri::PathAndQuery};
use hyper_util::client::legacy::Client;
use parking_lot::Mutex;
use rouse_system::{Connector, Dialer, HostPort, describe};
use tokio::time::sleep;
use tonic::{
    Code, Status,
    body::Body,
    client::Grpc,
    codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
    metadata::MetadataMap,
};
use tracing::warn;

/// How old the list of replicas may get before a call has the name resolved again.
const RESOLVE_INTERVAL: Duration = Duration::from_secs(5);
/// The interval that applies after a failure, when the set of replicas has probably changed.
const RESOLVE_INTERVAL_AFTER_FAILURE: Duration = Duration::from_millis(250);
/// How long a replica that failed is passed over.
const FAILURE_COOLDOWN: Duration = Duration::from_secs(1);
/// How long a read waits for one replica before it asks a second as well.
const HEDGE_DELAY: Duration = Duration::from_millis(400);

/// A unary gRPC call, in a form that can be sent to more than one replica.
pub struct GrpcCall {
    /// The method's path, as `/SERVICE/METHOD`.
    pub path: String,
    /// The call sends this protobuf message, which is already encoded.
    pub message: Vec<u8>,
    pub headers: HeaderMap,
    /// The largest reply that is accepted, in bytes.
    pub largest_reply: usize,
}

struct AteapiReplica {
    address: SocketAddr,
    client: Client<Connector, Body>,
    /// When the replica was last unavailable or slow.
    failed: Mutex<Option<Instant>>,
    /// When a call to the replica last succeeded.
    answered: Mutex<Option<Instant>>,
}

impl AteapiReplica {
    fn new(address: SocketAddr, dialer: &Dialer) -> Arc<Self> {
        let client = dialer.http_client(address.into(), true);
        Arc::new(Self { address, client, failed: Mutex::default(), answered: Mutex::default() })
    }

    fn is_cooling_down(&self) -> bool {
        self.failed.lock().is_some_and(|at| at.elapsed() < FAILURE_COOLDOWN)
    }
}

#[derive(Default)]
struct Rotation {
    replicas: Vec<Arc<AteapiReplica>>,
    turn: usize,
    resolved: Option<Instant>,
}

/// A client for all the replicas of ateapi that one DNS name leads to.
pub struct AteapiReplicas {
    name: HostPort,
    origin: Uri,
    dialer: Dialer,
    rotation: Mutex<Rotation>,
}

impl AteapiReplicas {
    /// Creates a client for the replicas behind `name`, which is first resolved by the first call.
    pub fn new(name: HostPort, mut dialer: Dialer) -> anyhow::Result<Arc<Self>> {
        dialer.server_name.get_or_insert_with(|| name.host.clone());
        let scheme = if dialer.tls.is_some() { "https" } else { "http" };
        let origin = format!("{scheme}://{name}").parse()?;
        Ok(Arc::new(Self { name, origin, dialer, rotation: Mutex::default() }))
    }

    /// Sends a call that changes nothing to the next replica in turn. If that replica is slow,
    /// another is asked as well.
    pub async fn read(self: &Arc<Self>, call: &GrpcCall) -> Result<Bytes, Status> {
        let first = self.next().await?;
        let second = async {
            sleep(HEDGE_DELAY).await;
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

    /// Sends a call that may take minutes, and so must not go to a frozen replica. The call goes
    /// only to the replica that answered last, which was usually a moment ago.
    pub async fn write(self: &Arc<Self>, call: &GrpcCall) -> Result<Bytes, Status> {
        let replicas = self.rotation.lock().replicas.clone();
        let healthy = replicas.into_iter().filter(|replica| !replica.is_cooling_down());
        let replica = match healthy.max_by_key(|replica| *replica.answered.lock()) {
            Some(replica) => replica,
            None => self.next().await?,
        };
        self.send(&replica, call).await
    }

    async fn send(&self, replica: &AteapiReplica, call: &GrpcCall) -> Result<Bytes, Status> {
        let mut grpc = Grpc::with_origin(replica.client.clone(), self.origin.clone())
            .max_decoding_message_size(call.largest_reply);
        let mut request = tonic::Request::new(call.message.clone());
        *request.metadata_mut() = MetadataMap::from_headers(call.headers.clone());
        let path = PathAndQuery::try_from(&call.path)
            .map_err(|error| Status::internal(error.to_string()))?;
        let reply = grpc.unary(request, path, RawCodec).await;
        if reply.is_ok() {
            *replica.answered.lock() = Some(Instant::now());
        }

        reply.map(tonic::Response::into_inner).map_err(|mut status| {
            // A status that tonic made up for a broken call either has a source error, or says that
            // no `grpc-status` came.
            let has_source = std::error::Error::source(&status).is_some();
            if has_source || status.message().contains("grpc-status") {
                let cause = anyhow::Error::from(status).root_cause().to_string();
                let address = replica.address;
                status =
                    Status::unavailable(format!("cannot call --backend at {address}: {cause}"));
            }
            if status.code() == Code::Unavailable {
                *replica.failed.lock() = Some(Instant::now());
            }
            status
        })
    }

    /// Returns the next replica in turn, and one that has just failed only if all have. It also has
    /// the name resolved again in the background when that is due.
    async fn next(self: &Arc<Self>) -> Result<Arc<AteapiReplica>, Status> {
        if self.rotation.lock().replicas.is_empty() {
            self.resolve().await.map_err(Status::unavailable)?;
        }
        let mut rotation = self.rotation.lock();
        let any_cooling_down = rotation.replicas.iter().any(|replica| replica.is_cooling_down());
        let interval =
            if any_cooling_down { RESOLVE_INTERVAL_AFTER_FAILURE } else { RESOLVE_INTERVAL };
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
        let chosen =
            in_turn().find(|replica| !replica.is_cooling_down()).or_else(|| in_turn().next());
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
            known.cloned().unwrap_or_else(|| AteapiReplica::new(address, &self.dialer))
        };
        rotation.replicas = addresses.into_iter().map(replica).collect();
        rotation.resolved = Some(Instant::now());
        Ok(())
    }
}

/// A codec that leaves decoding to the caller. tonic would report a reply that it cannot decode as
/// INTERNAL, which from ateapi means "try again".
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
