//! The byte formats of Envoy's Wasm host.

use prost::Message;

use crate::host::Pairs;

/// Among a response's flags.
pub const CONNECT_FAILURE_FLAG: u8 = 0x20;

pub struct Serialized(pub Vec<u8>);

impl Pairs for Serialized {
    fn pairs(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        pairs(&self.0)
    }
}

/// The entries of a serialized map: a count, the sizes, then NUL-terminated keys and values.
/// It ends early at anything malformed.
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

/// Envoy tries to parse a bare cluster name as this message, and aborts on some names that
/// parse by accident. The SDK wants a `&str`, so each length has to fit in seven bits.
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

/// The argument of Envoy's `set_envoy_filter_state`, for the life of the filter chain.
pub fn filter_state(path: &str, value: String) -> Vec<u8> {
    SetFilterState { path: path.to_owned(), value }.encode_to_vec()
}

/// The inverse of [`pairs`].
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
