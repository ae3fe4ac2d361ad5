//! This module has the byte formats of Envoy's Wasm host: header maps, the names of gRPC services,
//! and filter state. They are kept apart from the `wasm` module so that they can be tested on any
//! target. Both builds read their configuration through [`parse_config`].

use prost::Message;
use rouse_proto::filter_config::{CoordinatorClusters, FilterConfig};

use crate::host::Pairs;

/// The bit in Envoy's response flags that marks a failure to connect upstream.
pub const CONNECT_FAILURE_FLAG: u8 = 0x20;

/// A header map or metadata in the format that [`pairs`] reads.
pub struct Serialized(pub Vec<u8>);

impl Pairs for Serialized {
    fn pairs(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        pairs(&self.0)
    }
}

/// Returns the entries of a serialized map, which is a count, then the sizes, then NUL-terminated
/// keys and values. The iterator ends early at anything malformed.
pub fn pairs(bytes: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    let (sizes, mut data) = bytes
        .split_first_chunk::<4>()
        .and_then(|(count, rest)| {
            rest.split_at_checked((u32::from_le_bytes(*count) as usize).checked_mul(8)?)
        })
        .unwrap_or_default();
    let mut sizes = sizes.as_chunks::<4>().0.iter();
    let mut next = move || {
        let (text, rest) = data.split_at_checked(u32::from_le_bytes(*sizes.next()?) as usize)?;
        data = rest.get(1..)?;
        Some(text)
    };
    std::iter::from_fn(move || Some((next()?, next()?)))
}

#[derive(Message)]
struct GrpcService {
    #[prost(message, optional, tag = "1")]
    envoy_grpc: Option<EnvoyGrpc>,
}

#[derive(Message)]
struct EnvoyGrpc {
    #[prost(string, tag = "1")]
    cluster_name: String,
    #[prost(string, tag = "2")]
    authority: String,
}

/// Encodes a cluster and an authority as Envoy's `GrpcService` message. The error is for users, and
/// names the cluster by its key in the configuration, `cluster_key`.
///
/// A bare cluster name is not safe to pass: Envoy tries to parse it as this message, and aborts on
/// some names that parse by accident. The SDK wants a `&str`, so each length has to fit in seven
/// bits.
pub fn grpc_service(cluster_key: &str, cluster: &str, authority: &str) -> Result<String, String> {
    let (cluster_name, authority) = (cluster.to_owned(), authority.to_owned());
    for (key, value) in [(cluster_key, &cluster_name), ("authority", &authority)] {
        if value.is_empty() || !value.bytes().all(|b| b.is_ascii_graphic()) {
            return Err(format!("coordinator.{key}: write a name with no spaces, like \"rouse\""));
        }
    }
    let service = GrpcService { envoy_grpc: Some(EnvoyGrpc { cluster_name, authority }) };
    String::from_utf8(service.encode_to_vec()).map_err(|_| {
        format!("coordinator: {cluster_key} and authority have more than 123 bytes together; shorten them")
    })
}

#[derive(Message)]
struct SetFilterState {
    #[prost(string, tag = "1")]
    path: String,
    #[prost(string, tag = "2")]
    value: String,
}

/// Encodes the argument of Envoy's `set_envoy_filter_state`, for state that lasts as long as the
/// filter chain.
pub fn filter_state(path: &str, value: String) -> Vec<u8> {
    SetFilterState { path: path.to_owned(), value }.encode_to_vec()
}

/// Serializes names and values in the format that [`pairs`] reads.
pub fn serialize_pairs(pairs: &[(impl AsRef<[u8]>, impl AsRef<[u8]>)]) -> Vec<u8> {
    let texts = pairs.iter().flat_map(|(key, value)| [key.as_ref(), value.as_ref()]);
    let mut bytes = (pairs.len() as u32).to_le_bytes().to_vec();
    bytes.extend(texts.clone().flat_map(|text| (text.len() as u32).to_le_bytes()));
    for text in texts {
        bytes.extend_from_slice(text);
        bytes.push(0);
    }
    bytes
}

/// Reads the filter's configuration, and checks that Envoy can be told the names of its clusters.
pub fn parse_config(json: &[u8]) -> Result<FilterConfig, String> {
    let config = FilterConfig::parse(json)?;
    grpc_services(&config.coordinator).map(|_| config)
}

/// Returns the cluster and its fallback, as Envoy's Wasm host wants them named.
pub fn grpc_services(clusters: &CoordinatorClusters) -> Result<(String, Option<String>), String> {
    let service = |key, name| grpc_service(key, name, clusters.authority());
    let fallback = clusters.fallback_cluster.as_ref().map(|name| service("fallback_cluster", name));
    Ok((service("cluster", &clusters.cluster)?, fallback.transpose()?))
}
