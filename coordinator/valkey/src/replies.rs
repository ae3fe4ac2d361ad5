//! Helpers with which the rest of this crate waits for a server's replies, and turns its errors
//! into messages that say what to change.

use std::time::Duration;

use redis::{FromRedisValue, RedisError, RedisResult, Value, from_redis_value};
use rouse_core::lease::StoreError;
use rouse_system::HostPort;
use tokio::time::timeout;

/// How long a server may take to reply. It is long because a slow server still serves requests, and
/// closing a connection gives up the presence of all its leases. A request names the store as its
/// obstacle well before this time.
pub const REPLY_TIMEOUT: Duration = Duration::from_secs(5);
/// The message for a refused login. `connection` looks for it to decide on a second login.
pub const LOGIN_REFUSED: &str =
    "it refused the login; check the user and password in --valkey, where a % is written %25";
/// The message for a server that lacks RESP3 or sharded channels.
pub const TOO_OLD: &str = "it is too old; Rouse needs Valkey 7.2 or Redis 7.0, or later";

/// Waits for a reply, and fails with an I/O error if none comes within [`REPLY_TIMEOUT`].
pub async fn within_reply_timeout<T>(
    reply: impl Future<Output = RedisResult<T>>,
) -> RedisResult<T> {
    let late = |_| Err(std::io::Error::new(std::io::ErrorKind::TimedOut, "no answer").into());
    timeout(REPLY_TIMEOUT, reply).await.unwrap_or_else(late)
}

/// Returns a store error that names the server at `peer`.
pub fn at(peer: &HostPort, cause: impl std::fmt::Display) -> StoreError {
    StoreError(format!("Valkey at {peer}: {cause}"))
}

/// Converts a reply to `T`, and describes any error as [`explain`] does.
pub fn convert<T: FromRedisValue>(reply: RedisResult<Value>) -> Result<T, String> {
    reply.and_then(|value| Ok(from_redis_value(value)?)).map_err(|error| explain(&error))
}

/// Describes an error for an operator, with advice for the errors that a server's settings cause.
pub fn explain(error: &RedisError) -> String {
    let text = match (error.code(), error.detail()) {
        (Some(code), Some(detail)) => format!("{code} {detail}"),
        _ => error.to_string(),
    };
    if error.kind() == redis::ErrorKind::RESP3NotSupported {
        TOO_OLD.into()
    } else if ["WRONGPASS", "NOAUTH", "uthentication"].iter().any(|sign| text.contains(sign)) {
        LOGIN_REFUSED.into()
    } else if text.contains("NOPERM") || text.contains("ACL failure") {
        // The server's own words name the command, key or channel.
        let refused = text.split(" script: ").take(2).collect::<Vec<_>>().join(": ");
        format!(
            "its ACL forbids something that Rouse needs; allow it for the user in --valkey ({refused})"
        )
    } else if text.starts_with("OOM") {
        format!("it is full; free some memory, or raise its maxmemory ({text})")
    } else if ["READONLY", "NOREPLICAS", "MISCONF"].iter().any(|code| text.starts_with(code)) {
        format!("it refuses writes ({text})")
    } else {
        text
    }
}
