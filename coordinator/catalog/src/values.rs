//! This module parses the values of flags and keys. The command line and `rouse.yaml` share these
//! parsers, so a value is written in the same way in both.
//!
//! Each error says what to write instead, and the caller adds the name of the flag or key.

use std::{net::SocketAddr, time::Duration};

use http::uri::PathAndQuery;
use rouse_core::{Idle, ReadyCheck};

const LONGEST: Duration = Duration::from_secs(86_400);
const M_MEANS_MONTHS: &str = "M means months; write m for minutes, like 5m";

/// Parses a duration such as `250ms` or `5m`, in whole milliseconds from zero to a day.
pub fn duration_or_zero(text: &str) -> Result<Duration, String> {
    let is_fit =
        |time: &Duration| *time <= LONGEST && time.subsec_nanos().is_multiple_of(1_000_000);
    let duration = humantime::parse_duration(text).ok().filter(is_fit);
    let usual = "write whole milliseconds up to a day, like 250ms, 2s or 5m";
    duration.ok_or_else(|| if text.ends_with('M') { M_MEANS_MONTHS } else { usual }.into())
}

/// Parses a duration as [`duration_or_zero`] does, but refuses zero.
pub fn duration(text: &str) -> Result<Duration, String> {
    let duration = duration_or_zero(text)?;
    if duration.is_zero() { Err("must be above zero, like 2s".into()) } else { Ok(duration) }
}

/// Parses the TTL of a lease, which must be from 100 ms to 10 s.
pub fn lease_ttl(text: &str) -> Result<Duration, String> {
    match duration(text)? {
        ttl if ttl > Duration::from_secs(10) => {
            Err("use 10s or less, or a frozen holder would outlast a request's hold".into())
        }
        ttl if ttl < Duration::from_millis(100) => {
            Err("use 100ms or more, or the lease would expire between renewals".into())
        }
        ttl => Ok(ttl),
    }
}

/// Parses an idle time, which is `never` or a duration of 2 s or more. A capital `M` is refused,
/// since it means months and is easily written for minutes.
pub fn idle(text: &str) -> Result<Idle, &'static str> {
    match humantime::parse_duration(text) {
        _ if text == "never" => Ok(Idle::Never),
        Ok(_) if text.contains('M') => Err(M_MEANS_MONTHS),
        Ok(time) if time < Idle::SHORTEST => Err("is too short; write 2s or more, or never"),
        Ok(time) => Ok(u64::try_from(time.as_millis()).unwrap_or(u64::MAX).into()),
        Err(_) => Err("write a time of 2s or more, like 90s or 15m, or never"),
    }
}

/// Parses a count from 1 to 100,000,000.
pub fn limit(text: &str) -> Result<usize, String> {
    let count = text.parse().ok().filter(|count| (1..=100_000_000).contains(count));
    count.ok_or_else(|| "write a whole number from 1 to 100000000".into())
}

/// Parses `IP:PORT`. The only host name that is accepted is `localhost`, which means 127.0.0.1.
pub fn listen_address(text: &str) -> Result<SocketAddr, String> {
    let numeric = text.strip_prefix("localhost:").map(|port| format!("127.0.0.1:{port}"));
    let address = numeric.as_deref().unwrap_or(text).parse();
    address.map_err(|_| "write IP:PORT, like 127.0.0.1:8080, 0.0.0.0:8080 or [::]:8080".into())
}

/// Parses a ready check that needs only the network: `none`, `tcp`, `http` or `http:/PATH`.
pub fn ready_check(text: &str) -> Result<ReadyCheck, &'static str> {
    match text {
        "none" => Ok(ReadyCheck::None),
        "http" => Ok(ReadyCheck::HttpAnswer),
        "tcp" => Ok(ReadyCheck::Tcp),
        _ => http_path(text)
            .map(ReadyCheck::Http)
            .ok_or("write tcp, none, http, or http: and a path, like http:/healthz"),
    }
}

/// Returns the path in `http:/PATH`. A whole URL gives `None`, since a check goes only to the actor's
/// own address.
fn http_path(text: &str) -> Option<String> {
    let path = text.strip_prefix("http:").filter(|p| p.starts_with('/') && !p.starts_with("//"))?;
    path.parse::<PathAndQuery>().ok().map(|path| path.to_string())
}

/// Parses an HTTP `busy` check, which is written `http:/PATH`, and returns its path.
pub fn busy_path(text: &str) -> Result<String, &'static str> {
    http_path(text).ok_or("write http: and a path with no host, like http:/busy")
}

/// Parses the text that a `busy` answer is searched for.
pub fn busy_text(text: &str) -> Result<String, &'static str> {
    let is_fit = !text.trim().is_empty();
    is_fit.then(|| text.to_owned()).ok_or("write the text that a busy actor's answer holds")
}

/// Parses an actor's `ready` key, which takes `exit` and `exec:COMMAND` as well as the forms of
/// [`ready_check`].
pub fn actor_ready_check(text: &str) -> Result<ReadyCheck, String> {
    match text.strip_prefix("exec:").map(str::trim) {
        Some("") => Err("write a command after exec:".into()),
        Some(command) => Ok(ReadyCheck::Exec(command.into())),
        None if text == "exit" => Ok(ReadyCheck::Exit),
        None => ready_check(text).map_err(|fix| format!("{fix}, or exit, or exec:COMMAND")),
    }
}

/// Parses the name that a TLS certificate must have, which is a DNS name or an IP address.
pub fn server_name(text: &str) -> Result<String, String> {
    let name = rustls::pki_types::ServerName::try_from(text);
    name.map(|_| text.to_owned())
        .map_err(|_| "write a DNS name or an IP address, with no port".into())
}

/// Parses a memory size such as `512MiB` or `2GB`, from 40 MiB to 4096 GiB, and returns it in
/// bytes.
pub fn memory(text: &str) -> Result<u64, String> {
    let (digits, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let scale: Option<u64> = match unit.trim_start() {
        "" | "B" => Some(1),
        "KiB" | "Ki" => Some(1 << 10),
        "MiB" | "Mi" => Some(1 << 20),
        "GiB" | "Gi" => Some(1 << 30),
        "MB" => Some(1_000_000),
        "GB" => Some(1_000_000_000),
        _ => None,
    };
    let bytes = scale.and_then(|scale| digits.parse::<u64>().ok()?.checked_mul(scale));
    bytes
        .filter(|bytes| (40 << 20..=1 << 42).contains(bytes))
        .ok_or_else(|| "write a size like 512MiB or 2GiB, from 40MiB (Envoy itself takes most of that) to 4096GiB".into())
}

/// A version of Substrate's API. Both the gateway's config and the backend depend on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
#[allow(missing_docs, reason = "a comment on a variant would become its line in --help")]
pub enum SubstrateApi {
    #[value(name = "2026-07")]
    V2026_07,
    #[default]
    #[value(name = "2026-08")]
    V2026_08,
    V1,
}

impl SubstrateApi {
    /// The header in which a request names its actor to a worker.
    pub const ACTOR_HEADER: &str = "ate-target-actor";

    /// Returns whether workers speak mTLS and turn away requests for other actors. Only then may a
    /// route be cached or a connection reused.
    pub fn workers_check_identity(self) -> bool {
        self != Self::V2026_07
    }
}

impl std::fmt::Display for SubstrateApi {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let value = clap::ValueEnum::to_possible_value(self).ok_or(std::fmt::Error)?;
        f.write_str(value.get_name())
    }
}
