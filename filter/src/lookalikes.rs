//! This module finds lookalikes, which are header names that a server would mistake for one of the
//! gateway's own. The worker removes them from a request before it goes on.
//!
//! CGI, WSGI and their successors turn each `-` in a name into `_`, and some do so to all
//! punctuation. Such a server reads `X_Real_IP` as `X-Real-IP`. Envoy compares names as they are,
//! and so lets the first through where it would remove the second.

use rouse_proto::{FORWARDING_HEADERS, filter_config::FilterConfig};

const OWN_PREFIXES: [&str; 4] = ["x-rouse-", "x-envoy-", "x-forwarded-", "x-ate-"];
const OWN_NAMES: [&str; 4] =
    ["x-request-id", "grpc-timeout", "content-length", "transfer-encoding"];

/// Returns whether a name has punctuation other than `-`. Only such a name can be a lookalike.
pub fn has_odd_punctuation(name: &[u8]) -> bool {
    name.iter().any(|byte| !matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b':'))
}

/// Returns whether a server could read `name` as a different header that the gateway vouches for.
pub fn is_lookalike(name: &str, config: &FilterConfig) -> bool {
    let read_as = with_hyphens(name);
    let configured = || {
        let written = config.actor_id_headers.iter().chain(config.actor_host_headers.keys());
        written.chain(&config.actor_header).chain(&config.pass_header)
    };
    if configured().any(|own| own == name) {
        return false;
    }
    OWN_PREFIXES.iter().any(|prefix| read_as.starts_with(prefix))
        || OWN_NAMES.iter().chain(&FORWARDING_HEADERS).any(|own| *own == read_as)
        || configured().any(|own| with_hyphens(own) == read_as)
}

fn with_hyphens(name: &str) -> String {
    name.replace(|character: char| !character.is_ascii_alphanumeric(), "-")
}
