//! Whether a running actor takes requests yet, and when that is worth checking.

use std::{fmt, net::SocketAddr, sync::Arc, time::Duration};

use async_trait::async_trait;
use rouse_proto::ActorId;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReadyCheck {
    None,
    Tcp,
    /// A GET of `/` gets any answer but a gateway's error.
    HttpAnswer,
    /// A GET of this path gets a 2xx.
    Http(String),
    /// This command exits 0.
    Exec(String),
}

impl fmt::Display for ReadyCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => f.write_str("none"),
            Self::Tcp => f.write_str("tcp"),
            Self::HttpAnswer => f.write_str("http"),
            Self::Http(path) => write!(f, "http:{path}"),
            Self::Exec(_) => f.write_str("exec"),
        }
    }
}

#[async_trait]
pub trait Prober: Send + Sync {
    /// Ends by itself. The error says why the actor is not ready. `hosts` may be the actor's own.
    async fn probe(
        &self,
        actor: &ActorId,
        check: &ReadyCheck,
        address: SocketAddr,
        hosts: &[Arc<str>],
    ) -> Result<(), String>;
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Probing {
    Never,
    /// Without keeping the caller waiting, unless another replica is waking the actor.
    Aside,
    First,
}

/// Spares an actor a probe for each request.
const JUST_NOW: Duration = Duration::from_millis(500);
/// After this long with no request, an actor may well have been restarted unseen.
const KNOWN_FOR: Duration = Duration::from_secs(300);

/// A running actor is taken to be ready if a replay would put a wrong guess right. That takes an
/// actor that refuses connections until it is ready. `passed` is how long ago it last was.
pub(crate) fn probing(
    check: &ReadyCheck,
    hint: Hint,
    address: SocketAddr,
    passed: Option<Duration>,
) -> Probing {
    let passed = passed.unwrap_or(Duration::MAX);
    match (check, hint) {
        (ReadyCheck::None, _) | (ReadyCheck::Tcp, Hint::Replayable) => Probing::Never,
        (_, Hint::ReadyAt(ready)) if ready == address => Probing::Never,
        (_, Hint::ReadyAt(_) | Hint::Doubtful) => Probing::First,
        _ if passed < JUST_NOW => Probing::Never,
        (ReadyCheck::Tcp, _) => Probing::First,
        // Unlike a connection, any other check may be slow.
        _ if passed < KNOWN_FOR => Probing::Aside,
        _ => Probing::First,
    }
}

#[cfg(test)]
mod tests {
    use super::{Probing::*, *};
    use crate::testing::ms;

    #[test]
    fn an_actor_is_probed_first_unless_it_is_known_to_be_ready_or_a_replay_would_help() {
        let [here, elsewhere] = [1, 2].map(|port| SocketAddr::from(([127, 0, 0, 1], port)));
        let checks = [ReadyCheck::None, ReadyCheck::Tcp, ReadyCheck::Http("/".into())];
        for (hint, passed, expected) in [
            (Hint::ReadyAt(here), None, [Never, Never, Never]),
            (Hint::ReadyAt(elsewhere), Some(0), [Never, First, First]),
            (Hint::Doubtful, Some(0), [Never, First, First]),
            (Hint::Replayable, None, [Never, Never, First]),
            (Hint::Replayable, Some(499), [Never, Never, Never]),
            (Hint::Replayable, Some(500), [Never, Never, Aside]),
            (Hint::Replayable, Some(300_000), [Never, Never, First]),
            (Hint::OneTry, None, [Never, First, First]),
            (Hint::OneTry, Some(499), [Never, Never, Never]),
            (Hint::OneTry, Some(500), [Never, First, Aside]),
        ] {
            let probed = checks.each_ref().map(|check| probing(check, hint, here, passed.map(ms)));
            assert_eq!(probed, expected, "{hint:?}, {passed:?}");
        }
    }
}
