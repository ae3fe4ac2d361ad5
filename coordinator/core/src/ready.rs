//! Ready checks, which tell whether a running actor takes requests yet.
//!
//! This module defines the checks, the [`Prober`] that runs them, and the rule for when a probe is
//! worth its time, which `probes` applies. Flights and backends both use [`wait_until_ready`].

use std::{fmt, net::SocketAddr, ops::RangeInclusive, sync::Arc, time::Duration};

use async_trait::async_trait;
use rouse_proto::{
    ActorId,
    timing::{Millis, ms},
};
use tokio::time::{Instant, sleep, timeout};

/// The test that a running actor has to pass before requests are sent to it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ReadyCheck {
    /// The actor is ready as soon as it runs.
    None,
    /// The actor is ready when its address accepts a connection.
    #[default]
    Tcp,
    /// The actor is ready when a GET of `/` gets any status but 502, 503 or 504.
    HttpAnswer,
    /// The actor is ready when a GET of this path gets a 2xx status.
    Http(String),
    /// The actor is ready when this command exits with 0.
    Exec(String),
    /// The actor is a job, which is ready once it has exited with 0. Only its backend can tell that.
    Exit,
}

impl fmt::Display for ReadyCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => f.write_str("none"),
            Self::Tcp => f.write_str("tcp"),
            Self::HttpAnswer => f.write_str("http"),
            Self::Http(path) => write!(f, "http:{path}"),
            Self::Exec(_) => f.write_str("exec"),
            Self::Exit => f.write_str("exit"),
        }
    }
}

/// Runs ready checks for the core, which does no network I/O of its own.
#[async_trait]
pub trait Prober: Send + Sync {
    /// Runs the check once against the address. The error says why the actor is not ready.
    ///
    /// The core sets no timeout, so the method must end by itself. `hosts` are the hosts by which
    /// requests have lately named the actor, newest first, for an HTTP server that turns down a
    /// host that it does not know.
    async fn probe(
        &self,
        actor: &ActorId,
        check: &ReadyCheck,
        address: SocketAddr,
        hosts: &[Arc<str>],
    ) -> Result<(), String>;
}

/// Why an actor is not ready yet, and how long to wait before the next look at it.
pub struct NotReady {
    /// What the last look found, in words for an operator.
    pub cause: String,
    /// The time to wait before the next look.
    pub pause: Duration,
}

impl NotReady {
    /// Returns a result whose pause is a hundredth of the time waited so far, so that polling adds
    /// little to any start. The pause stays within `range`, in milliseconds.
    pub fn paced(cause: String, waited: Duration, range: RangeInclusive<Millis>) -> Self {
        Self { cause, pause: (waited / 100).clamp(ms(*range.start()), ms(*range.end())) }
    }
}

/// Calls `look`, with the time that has passed, until it succeeds. Every wait for an actor to
/// become ready goes through here. After `limit`, the error is the cause that the last look gave.
pub async fn wait_until_ready<T, F: Future<Output = Result<T, NotReady>>>(
    limit: Duration,
    mut look: impl FnMut(Duration) -> F,
) -> Result<T, String> {
    let (started, mut last_cause) = (Instant::now(), String::new());
    let looks = async {
        loop {
            match look(started.elapsed()).await {
                Ok(ready) => return ready,
                Err(NotReady { cause, pause }) => {
                    last_cause = cause;
                    sleep(pause).await;
                }
            }
        }
    };
    timeout(limit, looks).await.map_err(|_| last_cause)
}

/// What a caller knows about an actor before it is given an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReadyHint {
    /// The actor has just been seen ready at this address.
    ReadyAt(SocketAddr),
    /// The actor is being woken, or has just turned the request away.
    Doubtful,
    /// Nothing is known, and Envoy can replay the request if the actor turns it away.
    Replayable,
    /// Nothing is known, and the request gets only one try.
    OneTry,
}

/// Whether a running actor is probed before its address is handed out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Probing {
    /// The actor is taken to be ready without a probe.
    Never,
    /// The probe runs without keeping the caller waiting, unless a quick check raises doubt, as
    /// when another replica is waking the actor.
    InBackground,
    /// The caller waits for the probe.
    First,
}

/// A probe that passed this recently is not repeated, which spares the actor a probe for each
/// request.
const JUST_NOW: Duration = Duration::from_millis(500);
/// An actor that passed its check longer ago than this is probed first, because it may well have
/// been restarted unseen.
const KNOWN_FOR: Duration = Duration::from_secs(300);

/// Decides whether to probe a running actor. `passed` is how long ago the actor was last found
/// ready at this address, if it ever was.
///
/// An actor is taken to be ready if a replay would put a wrong guess right. That works only under
/// the TCP check, where an actor that is not ready refuses connections.
pub(crate) fn probing(
    check: &ReadyCheck,
    hint: ReadyHint,
    address: SocketAddr,
    passed: Option<Duration>,
) -> Probing {
    let passed = passed.unwrap_or(Duration::MAX);
    match (check, hint) {
        (ReadyCheck::None, _) | (ReadyCheck::Tcp, ReadyHint::Replayable) => Probing::Never,
        (_, ReadyHint::ReadyAt(ready)) if ready == address => Probing::Never,
        (_, ReadyHint::ReadyAt(_) | ReadyHint::Doubtful) => Probing::First,
        _ if passed < JUST_NOW => Probing::Never,
        (ReadyCheck::Tcp, _) => Probing::First,
        // Any check but a TCP connection may be slow, so an actor that passed lately is not waited
        // for.
        _ if passed < KNOWN_FOR => Probing::InBackground,
        _ => Probing::First,
    }
}

#[cfg(test)]
mod tests {
    use super::{Probing::*, *};

    #[test]
    fn an_actor_is_probed_first_unless_it_is_known_to_be_ready_or_a_replay_would_help() {
        let [here, elsewhere] = [1, 2].map(|port| SocketAddr::from(([127, 0, 0, 1], port)));
        let checks = [ReadyCheck::None, ReadyCheck::Tcp, ReadyCheck::Http("/".into())];
        for (hint, passed, expected) in [
            (ReadyHint::ReadyAt(here), None, [Never, Never, Never]),
            (ReadyHint::ReadyAt(elsewhere), Some(0), [Never, First, First]),
            (ReadyHint::Doubtful, Some(0), [Never, First, First]),
            (ReadyHint::Replayable, None, [Never, Never, First]),
            (ReadyHint::Replayable, Some(499), [Never, Never, Never]),
            (ReadyHint::Replayable, Some(500), [Never, Never, InBackground]),
            (ReadyHint::Replayable, Some(300_000), [Never, Never, First]),
            (ReadyHint::OneTry, None, [Never, First, First]),
            (ReadyHint::OneTry, Some(499), [Never, Never, Never]),
            (ReadyHint::OneTry, Some(500), [Never, First, InBackground]),
        ] {
            let probed = checks.each_ref().map(|check| probing(check, hint, here, passed.map(ms)));
            assert_eq!(probed, expected, "{hint:?}, {passed:?}");
        }
    }
}
