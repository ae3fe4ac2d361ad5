//! The command `rouse release`, which hands every workload back before Rouse is removed from a
//! cluster. The chart runs it as the hook for `helm uninstall`.

use anyhow::Context;
use rouse_backends::BackendConfig;

/// The flags of `rouse release`, which are those that `rouse serve` has for its backend.
#[derive(clap::Args)]
pub struct ReleaseFlags {
    #[command(flatten)]
    backend: BackendConfig,
}

impl ReleaseFlags {
    /// Releases the backend's actors, and returns what was done.
    pub async fn run(self) -> anyhow::Result<String> {
        let (kind, url) = self.backend.chosen()?.context("give --backend kubernetes://")?;
        Ok(kind.release(&url, &self.backend).await?.join("\n") + "\n")
    }
}
