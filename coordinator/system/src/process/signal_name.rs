//! This module reads the name of a signal, for the `stop_signal` key and for Docker's events.

use std::str::FromStr;

use rustix::process::Signal;
use serde::{Deserialize, Serialize};

/// A signal that can ask a process to end. It is written like `TERM`, `SIGINT` or `15`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SignalName(i32);

impl SignalName {
    /// The signal that stops a program unless its settings name another.
    pub const TERM: Self = Self(Signal::TERM.as_raw());
    /// The signal that no process can catch.
    pub const KILL: Self = Self(Signal::KILL.as_raw());

    /// Returns the signal in the form in which it is sent.
    pub fn signal(self) -> Signal {
        Signal::from_named_raw(self.0).unwrap_or(Signal::TERM)
    }
}

impl Default for SignalName {
    fn default() -> Self {
        Self::TERM
    }
}

impl FromStr for SignalName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        use nix::sys::signal::Signal::{self, SIGCONT, SIGSTOP};
        let name = text.to_ascii_uppercase();
        let by_name = || format!("SIG{}", name.trim_start_matches("SIG")).parse();
        match text.parse::<i32>().map_or_else(|_| by_name(), Signal::try_from) {
            Ok(SIGSTOP | SIGCONT) => Err(format!("{text} ends no program; see `sleep: pause`")),
            Ok(signal) => Ok(Self(signal as i32)),
            Err(_) => {
                Err(format!("there is no signal `{text:.40}`; write one like TERM, INT or QUIT"))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signal_is_read_as_systemd_docker_and_kill_write_it() {
        for text in ["INT", "SIGINT", "int", "2"] {
            assert_eq!(text.parse().map(SignalName::signal), Ok(Signal::INT));
        }
        for text in ["", "0", "TREM", "STOP", "99"] {
            assert!(text.parse::<SignalName>().is_err(), "{text}");
        }
    }
}
