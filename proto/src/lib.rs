//! The vocabulary that the filter and the coordinator share: the `rouse.v1` messages, actor ids,
//! host and path patterns, refusal reasons, the filter's configuration and the protocols' times.
//!
//! Everything but the `grpc` feature builds for wasm32, since the filter runs in Envoy's Wasm VM.

#![warn(missing_docs)]

mod actor;
mod backoff;
mod endpoint;
pub mod filter_config;
mod grpc_timeout;
mod host;
mod path;
mod reason;
pub mod timing;

pub use actor::{ActorId, InvalidActor};
pub use backoff::Backoff;
pub use endpoint::{Endpoint, InvalidPort, PortName};
pub use grpc_timeout::parse_grpc_timeout;
pub use host::{HostPattern, InvalidPattern, normalize_host};
pub use path::{InvalidPathPattern, PathPattern};
pub use reason::Reason;

/// The `rouse.v1` messages, generated from `rouse/v1/coordinator.proto`. The `grpc` feature adds
/// the client and the server.
pub mod v1 {
    include!(concat!(env!("OUT_DIR"), "/rouse.v1.rs"));

    /// The encoded file descriptor set, which the coordinator serves for gRPC reflection.
    pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
}

/// The full name of the coordinator's gRPC service, as it appears in the path of a call.
pub const SERVICE: &str = "rouse.v1.Coordinator";

/// The request headers that travel from the client to the coordinator and on to the backend.
pub const TRACE_HEADERS: [&str; 3] = ["x-request-id", "traceparent", "tracestate"];

/// The limit, in bytes of names and values, on the context that a request passes to the backend.
pub const LARGEST_CONTEXT: usize = 4096;

/// The response headers by which a server says that it does not serve the actor, and so did not act
/// on the request.
pub const STALE_HEADERS: [&str; 2] = ["x-rouse-stale", "x-ate-assignment-stale"];

/// The request headers in which a proxy tells a server who the client is, and how it connected.
/// Servers believe them, so a gateway with no proxy in front removes those that a client sends.
pub const FORWARDING_HEADERS: [&str; 16] = [
    "forwarded",
    "x-forwarded-for",
    "x-forwarded-host",
    "x-forwarded-port",
    "x-forwarded-prefix",
    "x-forwarded-protocol",
    "x-forwarded-scheme",
    "x-forwarded-server",
    "x-forwarded-ssl",
    "x-original-forwarded-for",
    "x-real-ip",
    "x-client-ip",
    "x-cluster-client-ip",
    "client-ip",
    "true-client-ip",
    "cf-connecting-ip",
];

/// Normalizes a configured CORS origin to the form that browsers send, and accepts `*` as it is.
/// Returns `None` if the text is neither an origin nor `*`.
pub fn origin(text: &str) -> Option<String> {
    let text = text.strip_suffix('/').unwrap_or(text).to_ascii_lowercase();
    let Some((scheme, host)) = text.split_once("://") else { return (text == "*").then_some(text) };
    let is_fit = |part: &str, marks: &str| {
        !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
    };
    let usual_port = if scheme == "https" { ":443" } else { ":80" };
    let host = host.strip_suffix(usual_port).unwrap_or(host);
    (is_fit(scheme, "+-.") && is_fit(host, "-._:[]")).then(|| format!("{scheme}://{host}"))
}

/// Normalizes a configured header name to the lower case that Envoy uses. Returns `None` if the
/// text is not a header name, or is `host`, which filters never see under that name.
pub fn header_name(text: &str) -> Option<String> {
    let is_name_byte = |b: u8| b.is_ascii_alphanumeric() || matches!(b, b'-' | b'_' | b'.');
    let is_name = !text.is_empty() && text.bytes().all(is_name_byte);
    is_name.then(|| text.to_ascii_lowercase()).filter(|name| name != "host")
}
