//! This module listens for the signals that ask `rouse serve` or `rouse run` to stop.

use tokio::signal::unix::{Signal, SignalKind, signal};

/// The signals that ask a process to stop, which are SIGTERM and SIGINT.
pub struct StopSignals([Signal; 2]);

impl StopSignals {
    /// Starts to catch both signals, so that neither ends the process by itself any more.
    pub fn catch() -> std::io::Result<Self> {
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    /// Waits for the next of either signal.
    pub async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}
