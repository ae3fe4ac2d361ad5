//! Whether a running actor takes requests yet, and when that is worth checking.

use std::{fmt, net::SocketAddr};

use async_trait::async_trait;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReadyCheck {
    None,
    Tcp,
    /// A GET of this path gets a 2xx.
    Http(String),
}

impl fmt::Display for ReadyCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => f.write_str("none"),
            Self::Tcp => f.write_str("tcp"),
            Self::Http(path) => write!(f, "http:{path}"),
        }
    }
}

#[async_trait]
pub trait Prober: Send + Sync {
    /// Ends by itself. The error says why the actor is not ready.
    async fn probe(&self, check: &ReadyCheck, address: SocketAddr) -> Result<(), String>;
}

/// What a caller knows about an actor before it is given an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Hint {
    /// It has just been seen ready at this address.
    ReadyAt(SocketAddr),
    /// It is being woken, or has just turned the request away.
    Doubtful,
    /// Nothing, and Envoy can replay the request.
    Replayable,
    /// Nothing, and the request gets one try.
    OneTry,
}

/// A running actor is taken to be ready if a replay would put a wrong guess right. That takes an
/// actor that refuses connections until it is ready.
pub(crate) fn needs_probe(
    check: &ReadyCheck,
    hint: Hint,
    address: SocketAddr,
    just_passed: bool,
) -> bool {
    match (check, hint) {
        (ReadyCheck::None, _) | (ReadyCheck::Tcp, Hint::Replayable) => false,
        (_, Hint::ReadyAt(ready)) => ready != address,
        (_, Hint::Doubtful) => true,
        (_, Hint::Replayable | Hint::OneTry) => !just_passed,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_actor_is_probed_unless_it_is_known_to_be_ready_or_a_replay_would_help() {
        let [here, elsewhere] = [1, 2].map(|port| SocketAddr::from(([127, 0, 0, 1], port)));
        let checks = [ReadyCheck::None, ReadyCheck::Tcp, ReadyCheck::Http("/".into())];
        for (hint, just_passed, expected) in [
            (Hint::ReadyAt(here), false, [false, false, false]),
            (Hint::ReadyAt(elsewhere), true, [false, true, true]),
            (Hint::Doubtful, true, [false, true, true]),
            (Hint::Replayable, false, [false, false, true]),
            (Hint::Replayable, true, [false, false, false]),
            (Hint::OneTry, false, [false, true, true]),
            (Hint::OneTry, true, [false, false, false]),
        ] {
            let probed = checks.each_ref().map(|check| needs_probe(check, hint, here, just_passed));
            assert_eq!(probed, expected, "{hint:?}, {just_passed}");
        }
    }
}
