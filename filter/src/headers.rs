//! The headers that the filter reads, picked out in one pass. Values are bytes: a client may
//! send anything.

use std::collections::BTreeMap;

use rouse_proto::{LARGEST_CONTEXT, STALE_HEADERS, TRACE_HEADERS, normalize_host};

use crate::{hold, lookalikes::has_odd_punctuation, passive::contains};

pub const HOLD: &str = "x-rouse-hold-ms";
pub const HELD: &str = "x-rouse-held-ms";
pub const REASON: &str = "x-rouse-reason";
pub const TICKET: &str = "x-rouse-replay";
pub const POLL: &str = "x-rouse-wait";
pub const WEBSOCKET_KEY: &str = "sec-websocket-key";
pub const GRPC_TIMEOUT: &str = "grpc-timeout";

/// The authentication schemes that log in a whole connection, and not just one request.
const CONNECTION_SCHEMES: [&str; 5] = ["ntlm", "negotiate", "kerberos", "credssp", "nego2"];

const LONGEST_TRACE_VALUE: usize = 512;
const LONGEST_ORIGIN: usize = 120;

#[derive(Debug, Default)]
pub struct RequestHead<'a> {
    pub authority: &'a [u8],
    pub path: &'a [u8],
    pub method: &'a [u8],
    pub is_upgrade: bool,
    pub is_websocket: bool,
    pub has_websocket_key: bool,
    pub is_grpc: bool,
    pub expects_continue: bool,
    /// No header says this, so it is for the caller to set.
    pub has_body: bool,
    /// How many headers there are, and the size of their names and values.
    pub count: usize,
    pub bytes: usize,
    pub content_length: Option<u64>,
    pub actor: Option<&'a [u8]>,
    pub hold: Option<&'a [u8]>,
    pub grpc_timeout: Option<&'a [u8]>,
    pub ticket: Option<&'a [u8]>,
    /// The names of all `x-rouse-*` headers.
    pub rouse_headers: Vec<&'a str>,
    /// The names that may be lookalikes of the gateway's own headers, such as `x_real_ip`.
    pub odd_names: Vec<&'a str>,
    /// Whether the request logs in by a scheme that binds its user to the connection.
    pub logs_in_connection: bool,
    pub is_poll: bool,
    fetch_mode: Option<&'a [u8]>,
    accept: &'a [u8],
    trace: [&'a [u8]; TRACE_HEADERS.len()],
}

impl<'a> RequestHead<'a> {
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
        } else if name == TICKET.as_bytes() {
            set_once(&mut self.ticket, value);
        }
        self.is_poll |= name == POLL.as_bytes();
        self.rouse_headers.extend(str::from_utf8(name));
    }

    pub fn is_tunnel(&self) -> bool {
        self.method == b"CONNECT"
    }

    /// Returns whether a browser is loading a page, which it can safely do again.
    pub fn is_page_load(&self) -> bool {
        self.method == b"GET" && self.is_navigation()
    }

    /// Returns whether a browser is loading a page or submitting a form. Browsers say so only to
    /// HTTPS and to localhost, and elsewhere it shows in their asking for HTML.
    pub fn is_navigation(&self) -> bool {
        let wants_html = || contains(self.accept, "text/html");
        matches!(self.method, b"GET" | b"POST")
            && !self.is_upgrade
            && self.fetch_mode.map_or_else(wants_html, |mode| mode == b"navigate")
    }

    /// For a ready check. Empty if a header named the actor: the host could then be anything.
    pub fn own_host(&self) -> String {
        let is_fit = self.actor.is_none() && normalize_host(self.authority).is_some();
        str::from_utf8(self.authority).ok().filter(|_| is_fit).unwrap_or_default().to_owned()
    }

    /// Like `GET /notes`. The query is left out, since it may hold secrets.
    pub fn origin(&self) -> String {
        let path = self.path.iter().take_while(|byte| **byte != b'?');
        let bytes: Vec<u8> =
            self.method.iter().chain(b" ").chain(path).take(LONGEST_ORIGIN).copied().collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// The trace headers that are fit to be gRPC metadata. A bad one would fail the call, or
    /// the connection that other requests share.
    pub fn trace_metadata(&self) -> Vec<(&'static str, Vec<u8>)> {
        let is_fit = |value: &[u8]| {
            (1..=LONGEST_TRACE_VALUE).contains(&value.len())
                && value.iter().all(|b| (b' '..=b'~').contains(b))
        };
        TRACE_HEADERS
            .into_iter()
            .zip(self.trace.map(<[u8]>::trim_ascii))
            .filter(|(_, value)| is_fit(value))
            .map(|(name, value)| (name, value.to_vec()))
            .collect()
    }
}

/// Adds each of the named headers that fits in the context. `false` if one does not.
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

/// A repeated header becomes empty, which is malformed: hops could disagree on which one counts.
fn set_once<'a>(slot: &mut Option<&'a [u8]>, value: &'a [u8]) {
    *slot = Some(if slot.is_some() { b"" } else { value });
}

/// Looks at each of the credentials, since a proxy may have joined several with commas.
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

/// Envoy's own test, which leaves gRPC-Web out.
fn is_grpc(content_type: &[u8]) -> bool {
    matches!(content_type.strip_prefix(b"application/grpc"), Some([] | [b'+', ..]))
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct ResponseHead {
    /// The address says that it does not serve this actor.
    pub is_stale: bool,
    /// Looks like Envoy's own reply to a failed connection.
    pub is_unavailable: bool,
    /// A replay has already refused the request.
    pub has_reason: bool,
    pub held: Option<u64>,
    /// Whether the status is below 300.
    pub is_success: bool,
}

impl ResponseHead {
    pub fn read<'a>(pairs: impl Iterator<Item = (&'a [u8], &'a [u8])>) -> Self {
        let mut head = Self::default();
        for (name, value) in pairs {
            match (name, value) {
                (b":status", b"503") | (b"grpc-status", b"14") => head.is_unavailable = true,
                (b":status", [b'1' | b'2', ..]) => head.is_success = true,
                _ if name == REASON.as_bytes() => head.has_reason = true,
                _ if name == HELD.as_bytes() => head.held = hold::parse_number(value),
                _ => head.is_stale |= STALE_HEADERS.iter().any(|stale| stale.as_bytes() == name),
            }
        }
        head
    }
}
