//! Parsers for the values of flags and keys. The caller adds the name to their errors.

use std::{net::SocketAddr, time::Duration};

use http::uri::PathAndQuery;
use rouse_core::{ready::ReadyCheck, sleep::Idle};

const LONGEST: Duration = Duration::from_secs(86_400);

pub fn duration_or_zero(text: &str) -> Result<Duration, String> {
    let duration = humantime::parse_duration(text).ok();
    duration
        .filter(|duration| *duration <= LONGEST && duration.subsec_nanos() % 1_000_000 == 0)
        .ok_or_else(|| "write whole milliseconds up to a day, like 250ms, 2s or 5m".into())
}

pub fn duration(text: &str) -> Result<Duration, String> {
    let duration = duration_or_zero(text)?;
    if duration.is_zero() { Err("must be above zero, like 2s".into()) } else { Ok(duration) }
}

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

pub fn idle(text: &str) -> Result<Idle, &'static str> {
    match humantime::parse_duration(text) {
        _ if text == "never" => Ok(Idle::Never),
        Ok(_) if text.contains('M') => Err("M means months; write m for minutes, like 5m"),
        Ok(time) if time < Idle::SHORTEST => Err("is too short; write 2s or more, or never"),
        Ok(time) => Ok(u64::try_from(time.as_millis()).unwrap_or(u64::MAX).into()),
        Err(_) => Err("write a time of 2s or more, like 90s or 15m, or never"),
    }
}

pub fn limit(text: &str) -> Result<usize, String> {
    let count = text.parse().ok().filter(|count| (1..=100_000_000).contains(count));
    count.ok_or_else(|| "write a whole number from 1 to 100000000".into())
}

pub fn listen_address(text: &str) -> Result<SocketAddr, String> {
    let numeric = text.strip_prefix("localhost:").map(|port| format!("127.0.0.1:{port}"));
    let address = numeric.as_deref().unwrap_or(text).parse();
    address.map_err(|_| "write IP:PORT, like 127.0.0.1:8080, 0.0.0.0:8080 or [::]:8080".into())
}

pub fn ready_check(text: &str) -> Result<ReadyCheck, &'static str> {
    let path = text.strip_prefix("http:").filter(|p| p.starts_with('/') && !p.starts_with("//"));
    match text {
        "none" => Ok(ReadyCheck::None),
        "http" => Ok(ReadyCheck::HttpAnswer),
        "tcp" => Ok(ReadyCheck::Tcp),
        _ => path
            .and_then(|path| path.parse::<PathAndQuery>().ok())
            .map(|path| ReadyCheck::Http(path.to_string()))
            .ok_or("write tcp, none, http, or http: and a path, like http:/healthz"),
    }
}

pub fn actor_ready_check(text: &str) -> Result<ReadyCheck, String> {
    match text.strip_prefix("exec:").map(str::trim) {
        Some("") => Err("write a command after exec:".into()),
        Some(command) => Ok(ReadyCheck::Exec(command.into())),
        None => ready_check(text).map_err(|fix| format!("{fix}, or exec:COMMAND")),
    }
}

pub fn server_name(text: &str) -> Result<String, String> {
    let name = rustls::pki_types::ServerName::try_from(text);
    name.map(|_| text.to_owned())
        .map_err(|_| "write a DNS name or an IP address, with no port".into())
}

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
        .filter(|bytes| (32 << 20..=1 << 42).contains(bytes))
        .ok_or_else(|| "write a size like 512MiB or 2GiB, from 32MiB (Envoy itself takes most of that) to 4096GiB".into())
}
