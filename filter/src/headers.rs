//! This module names the headers that the filter uses, and picks them out of a request or a
//! response in one pass. The worker reads each request into a [`RequestHead`] before it decides
//! anything. Values stay bytes, since a client may send anything.

use std::collections::BTreeMap;

use rouse_proto::{ActorId, LARGEST_CONTEXT, STALE_HEADERS, TRACE_HEADERS, normalize_host};

use crate::{hold, lookalikes::has_odd_punctuation, passive::contains};

/// The request header in which a client asks for a hold, in milliseconds.
pub const HOLD: &str = "x-rouse-hold-ms";
/// The response header that says how many milliseconds a request waited for a resume.
pub const HELD: &str = "x-rouse-held-ms";
/// The response header that names the reason for a refusal.
pub const REASON: &str = "x-rouse-reason";
/// The request header that the filter writes for a replay. See [`crate::replay_header`].
pub const REPLAY: &str = "x-rouse-replay";
/// The request header that marks a poll by the waiting page's script.
pub const POLL: &str = "x-rouse-wait";
/// The request header that some listeners write for the filter. See the key `target_header`.
pub const TARGET: &str = "x-rouse-target";
/// The request header by which the filter has Envoy choose the route that speaks HTTP/2.
pub const USE_HTTP2: &str = "x-rouse-http2";
/// The request header that sends a request through one of the further clusters for addresses.
pub const SHARD: &str = "x-rouse-shard";
/// The handshake header that an HTTP/1 WebSocket server needs, and that HTTP/2 clients do not send.
pub const WEBSOCKET_KEY: &str = "sec-websocket-key";
/// The request header in which a gRPC client gives its deadline.
pub const GRPC_TIMEOUT: &str = "grpc-timeout";

/// The user agent of the filter's probes. A request that has it is passive, so a probe neither wakes
/// its actor nor counts as use if it passes another filter on its way.
pub const PROBE_AGENT: &str = "rouse-probe";

/// The authentication schemes that log in a whole connection, and not just one request.
const CONNECTION_SCHEMES: [&str; 5] = ["ntlm", "negotiate", "kerberos", "credssp", "nego2"];

const LONGEST_TRACE_VALUE: usize = 512;
const LONGEST_ORIGIN: usize = 120;

/// What the filter needs from a request's headers. If `actor`, `hold`, `grpc_timeout` or
/// `replay_header` was sent more than once, its value is empty, and so malformed.
#[derive(Debug, Default)]
pub struct RequestHead<'a> {
    /// The value of `:authority`, which may include a port.
    pub authority: &'a [u8],
    /// The value of `:path`, which includes the query.
    pub path: &'a [u8],
    /// The value of `:method`.
    pub method: &'a [u8],
    /// Whether the request has an `upgrade` header, or is a `CONNECT`.
    pub is_upgrade: bool,
    /// Whether the request asks for an upgrade to WebSocket.
    pub is_websocket: bool,
    /// Whether the request has the header [`WEBSOCKET_KEY`].
    pub has_websocket_key: bool,
    /// Whether the content type is gRPC's. gRPC-Web does not count.
    pub is_grpc: bool,
    /// Whether the request has an `expect` header, and so may wait for a 100 Continue.
    pub expects_continue: bool,
    /// Whether a body follows the headers. No header says this, so the caller has to set it.
    pub has_body: bool,
    /// The number of headers, including the pseudo-headers.
    pub count: usize,
    /// The total size of the headers' names and values.
    pub bytes: usize,
    /// The body's stated length, or `None` if that is missing or malformed.
    pub content_length: Option<u64>,
    /// The value of the header that the configuration names as `actor_header`.
    pub actor: Option<&'a [u8]>,
    /// The value of the header [`HOLD`], not yet parsed.
    pub hold: Option<&'a [u8]>,
    /// The value of the header [`GRPC_TIMEOUT`], not yet parsed.
    pub grpc_timeout: Option<&'a [u8]>,
    /// The value of the header [`REPLAY`], not yet parsed.
    pub replay_header: Option<&'a [u8]>,
    /// The value of the header [`TARGET`], which only a config with `target_header` may believe.
    pub target: Option<&'a [u8]>,
    /// The names of all the `x-rouse-*` headers, which are removed before the request goes on.
    pub rouse_headers: Vec<&'a str>,
    /// The names that may be lookalikes of the gateway's own headers, such as `x_real_ip`.
    pub odd_names: Vec<&'a str>,
    /// Whether the request logs in by a scheme that binds its user to the connection.
    pub logs_in_connection: bool,
    /// Whether the request has the header [`POLL`].
    pub is_poll: bool,
    /// Whether the request has the user agent [`PROBE_AGENT`].
    pub is_probe: bool,
    /// The actor that the request's route leads to, under `name_by`. No header says this, so the
    /// caller has to set it.
    pub destination: Option<&'a ActorId>,
    fetch_mode: Option<&'a [u8]>,
    accept: &'a [u8],
    /// The value of each of [`TRACE_HEADERS`], or empty if it is missing.
    trace: [&'a [u8]; TRACE_HEADERS.len()],
}

impl<'a> RequestHead<'a> {
    /// Reads a request's headers, whose names must be in lower case. `actor_header` is the name of
    /// the header that names the actor, if one is configured.
    pub fn read(
        pairs: impl Iterator<Item = (&'a [u8], &'a [u8])>,
        actor_header: Option<&str>,
    ) -> Self {
        let mut head = Self::default();
        for (name, value) in pairs {
            head.count += 1;
            head.bytes += name.len() + value.len();
            if actor_header.is_some_and(|header| header.as_bytes() == name) {
                set_once(&mut head.actor, value);
            }
            match name {
                b":authority" => head.authority = value,
                b":method" => {
                    head.method = value;
                    head.is_upgrade |= head.is_tunnel();
                }
                b"upgrade" => {
                    (head.is_upgrade, head.is_websocket) =
                        (true, value.eq_ignore_ascii_case(b"websocket"));
                }
                b"sec-websocket-key" => head.has_websocket_key = true,
                b"sec-fetch-mode" => head.fetch_mode = Some(value),
                b"accept" => head.accept = value,
                b"user-agent" => head.is_probe = value == PROBE_AGENT.as_bytes(),
                b"expect" => head.expects_continue = true,
                b"authorization" | b"proxy-authorization" => {
                    head.logs_in_connection |= has_connection_scheme(value)
                }
                b":path" => head.path = value,
                b"content-type" => head.is_grpc = is_grpc(value),
                b"content-length" => head.content_length = hold::parse_number(value),
                _ if name == GRPC_TIMEOUT.as_bytes() => set_once(&mut head.grpc_timeout, value),
                _ if name.starts_with(b"x-rouse-") => head.read_rouse_header(name, value),
                _ if has_odd_punctuation(name) => head.odd_names.extend(str::from_utf8(name)),
                _ => {
                    let mut slots = TRACE_HEADERS.iter().zip(&mut head.trace);
                    if let Some((_, slot)) = slots.find(|(header, _)| header.as_bytes() == name) {
                        *slot = value;
                    }
                }
            }
        }
        head
    }

    fn read_rouse_header(&mut self, name: &'a [u8], value: &'a [u8]) {
        if name == HOLD.as_bytes() {
            set_once(&mut self.hold, value);
        } else if name == REPLAY.as_bytes() {
            set_once(&mut self.replay_header, value);
        } else if name == TARGET.as_bytes() {
            set_once(&mut self.target, value);
        }
        self.is_poll |= name == POLL.as_bytes();
        self.rouse_headers.extend(str::from_utf8(name));
    }

    /// Returns whether the request is a `CONNECT`.
    pub fn is_tunnel(&self) -> bool {
        self.method == b"CONNECT"
    }

    /// Returns whether a browser is loading a page, which it can safely do again.
    pub fn is_page_load(&self) -> bool {
        self.method == b"GET" && self.is_navigation()
    }

    /// Returns whether a browser is loading a page or submitting a form. Browsers send
    /// `sec-fetch-mode` only to HTTPS and to localhost, so elsewhere the sign is that they ask for
    /// HTML.
    pub fn is_navigation(&self) -> bool {
        let wants_html = || contains(self.accept, "text/html");
        matches!(self.method, b"GET" | b"POST")
            && !self.is_upgrade
            && self.fetch_mode.map_or_else(wants_html, |mode| mode == b"navigate")
    }

    /// Returns the host that a ready check may send to the actor. The result is empty if the host
    /// is not a DNS name, or if a header or the route named the actor, since the host could then be
    /// anything.
    pub fn own_host(&self) -> String {
        let is_fit = self.actor.is_none()
            && self.destination.is_none()
            && normalize_host(self.authority).is_some();
        str::from_utf8(self.authority).ok().filter(|_| is_fit).unwrap_or_default().to_owned()
    }

    /// Returns a short description of the request, like `GET /notes`, to show as the cause of a
    /// wake. The query is left out, since it may hold secrets.
    pub fn origin(&self) -> String {
        let path = self.path.iter().take_while(|byte| **byte != b'?');
        let bytes: Vec<u8> =
            self.method.iter().chain(b" ").chain(path).take(LONGEST_ORIGIN).copied().collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// Returns the trace headers whose values are valid as gRPC metadata. An invalid value would
    /// fail the call, or the connection that other requests share.
    pub fn trace_metadata(&self) -> Vec<(&'static str, Vec<u8>)> {
        let is_fit = |value: &[u8]| {
            (1..=LONGEST_TRACE_VALUE).contains(&value.len())
                && value.iter().all(|b| (b' '..=b'~').contains(b))
        };
        let all = TRACE_HEADERS.into_iter().zip(self.trace.map(<[u8]>::trim_ascii));
        all.filter(|(_, value)| is_fit(value)).map(|(name, value)| (name, value.to_vec())).collect()
    }
}

/// Copies the named headers into a request's context for the backend, and joins repeated ones.
/// Returns `false` if any was left out because it did not fit in [`LARGEST_CONTEXT`].
pub fn gather<'a>(
    names: &[String],
    pairs: impl Iterator<Item = (&'a [u8], &'a [u8])>,
    context: &mut BTreeMap<String, String>,
) -> bool {
    if names.is_empty() {
        return true;
    }
    let (pairs, mut room): (Vec<_>, _) = (pairs.collect(), LARGEST_CONTEXT);
    names.iter().fold(true, |is_whole, name| {
        let own = pairs.iter().filter(|(given, _)| *given == name.as_bytes());
        let values: Vec<_> = own.map(|(_, value)| String::from_utf8_lossy(value)).collect();
        let value = values.join(if name == "cookie" { "; " } else { ", " });
        match room.checked_sub(name.len() + value.len()) {
            _ if values.is_empty() => is_whole,
            Some(left) => {
                room = left;
                context.insert(name.clone(), value);
                is_whole
            }
            None => false,
        }
    })
}

/// Stores a header's value. A repeated header is stored as empty, which is malformed, because hops
/// could disagree on which value counts.
fn set_once<'a>(slot: &mut Option<&'a [u8]>, value: &'a [u8]) {
    *slot = Some(if slot.is_some() { b"" } else { value });
}

/// Returns whether the credentials use one of `CONNECTION_SCHEMES`. Each item of the list is
/// tested, since a proxy may have joined several with commas.
#[inline(never)]
fn has_connection_scheme(credentials: &[u8]) -> bool {
    credentials.split(|byte| *byte == b',').map(<[u8]>::trim_ascii_start).any(|one| {
        let starts_with = |scheme: &str| {
            one.get(..scheme.len())
                .is_some_and(|start| start.eq_ignore_ascii_case(scheme.as_bytes()))
        };
        CONNECTION_SCHEMES.into_iter().any(starts_with)
    })
}

/// Returns whether a content type is gRPC's, by the same test as Envoy's, which leaves gRPC-Web
/// out.
fn is_grpc(content_type: &[u8]) -> bool {
    matches!(content_type.strip_prefix(b"application/grpc"), Some([] | [b'+', ..]))
}

/// What the filter needs from a response's headers.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct ResponseHead {
    /// Whether the server says that it does not serve this actor.
    pub is_stale: bool,
    /// Whether the status is 503 or gRPC's UNAVAILABLE, as in Envoy's own reply to a failed
    /// connection.
    pub is_unavailable: bool,
    /// Whether the status is 502 or 504, as when a proxy gets a bad answer or none.
    pub is_bad_gateway: bool,
    /// Whether the response has the header [`REASON`], which shows that a replay has already
    /// refused the request.
    pub has_reason: bool,
    /// The value of the header [`HELD`], which the internal listener may have set in a replay.
    pub held: Option<u64>,
    /// Whether the status is below 300.
    pub is_success: bool,
    /// Whether the status is 101, by which a server accepts an upgrade.
    pub is_switching_protocols: bool,
}

impl ResponseHead {
    /// Reads a response's headers, whose names must be in lower case.
    pub fn read<'a>(pairs: impl Iterator<Item = (&'a [u8], &'a [u8])>) -> Self {
        let mut head = Self::default();
        for (name, value) in pairs {
            match (name, value) {
                (b":status", b"503") | (b"grpc-status", b"14") => head.is_unavailable = true,
                (b":status", b"502" | b"504") => head.is_bad_gateway = true,
                (b":status", b"101") => {
                    (head.is_switching_protocols, head.is_success) = (true, true)
                }
                (b":status", [b'1' | b'2', ..]) => head.is_success = true,
                _ if name == REASON.as_bytes() => head.has_reason = true,
                _ if name == HELD.as_bytes() => head.held = hold::parse_number(value),
                _ => head.is_stale |= STALE_HEADERS.iter().any(|stale| stale.as_bytes() == name),
            }
        }
        head
    }

    /// Returns whether the response may be a proxy's word that it has not reached the actor.
    pub fn is_from_a_proxy(&self) -> bool {
        self.is_stale || self.is_unavailable || self.is_bad_gateway
    }
}
