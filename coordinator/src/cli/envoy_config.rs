//! The command `rouse envoy-config`, which prints an Envoy bootstrap that runs the filter. The
//! gateway crate defines nearly all of its flags, and renders the bootstrap.

use std::path::PathBuf;

use rouse_catalog::Settings;
use rouse_gateway::GatewayConfig;

/// The flags of `rouse envoy-config`.
#[derive(clap::Args)]
pub struct EnvoyConfigFlags {
    /// A rouse.yaml, for the flags under its `gateway`; implies --directory
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print the config as JSON, which Envoy reads too
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    gateway: GatewayConfig,
}

impl EnvoyConfigFlags {
    /// Returns the bootstrap to print. `settings` is the file that `--config` names, if any.
    pub fn run(mut self, settings: Option<Settings>) -> anyhow::Result<String> {
        settings.inspect(|settings| self.gateway.add_actors(&settings.directory));
        let yaml = self.gateway.render()?;
        if !self.json {
            return Ok(yaml);
        }
        Ok(format!("{:#}\n", serde_saphyr::from_str::<serde_json::Value>(&yaml)?))
    }
}
