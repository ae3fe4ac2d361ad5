//! The flags that say where leases and records are kept. `rouse serve` and `rouse doctor` share
//! them, and turn them into the Valkey crate's [`ValkeySettings`].

use std::path::PathBuf;

use clap::builder::BoolishValueParser;
use rouse_catalog::values;
use rouse_system::{FlagFile, tls::Identity};
use rouse_valkey::ValkeySettings;

/// The flags that say where Valkey is, and how to reach it over TLS.
#[derive(clap::Args)]
#[command(next_help_heading = "Valkey")]
pub struct StoreFlags {
    /// Valkey's URL: valkey://, valkeys://, redis:// or rediss://
    /// [default: leases in memory, for one replica]
    ///
    /// More than one replica needs it. The whole form is
    /// `valkey://[USER:PASSWORD@]HOST[:PORT][/DB]`, with no query, and the schemes that end in s
    /// use TLS. A lone word before the @ is tried as a user, and then as a password. Valkey's
    /// databases share their channels, so /DB does not keep two deployments apart.
    #[arg(long, env = "ROUSE_VALKEY", value_name = "URL", hide_env_values = true)]
    valkey: Vec<String>,
    /// Take each --valkey as a seed node of a cluster
    ///
    /// The variable ROUSE_VALKEY can give several of the cluster's seed nodes, with commas between
    /// their URLs.
    #[arg(long, env = "ROUSE_VALKEY_CLUSTER", value_parser = BoolishValueParser::new())]
    valkey_cluster: bool,
    /// CA certificates to trust for Valkey [default: the system's]
    #[arg(long, env = "ROUSE_VALKEY_CA", value_name = "FILE")]
    valkey_ca: Option<PathBuf>,
    /// Client certificate chain to show Valkey
    #[arg(long, env = "ROUSE_VALKEY_CERT", value_name = "FILE")]
    valkey_cert: Option<PathBuf>,
    /// Private key for --valkey-cert [default: in the certificate's file]
    #[arg(long, env = "ROUSE_VALKEY_KEY", value_name = "FILE")]
    valkey_key: Option<PathBuf>,
    /// Name in the servers' certificates [default: each one's host]
    #[arg(long, env = "ROUSE_VALKEY_SERVER_NAME", value_name = "NAME", value_parser = values::server_name)]
    valkey_server_name: Option<String>,
}

impl StoreFlags {
    /// Returns whether `--valkey` was given, without checking its value.
    pub fn has_valkey(&self) -> bool {
        !self.valkey.is_empty()
    }

    /// Parses the URLs and loads the TLS files. Returns `None` if leases are to be kept in memory.
    pub fn valkey(&self) -> anyhow::Result<Option<ValkeySettings>> {
        if self.valkey.is_empty() && !self.valkey_cluster {
            return Ok(None);
        }
        let urls: Vec<_> = self.valkey.iter().flat_map(|value| split_urls(value)).collect();
        let ca = FlagFile::given("--valkey-ca", self.valkey_ca.as_ref());
        let identity = Identity::given(
            FlagFile::given("--valkey-cert", self.valkey_cert.as_ref()),
            FlagFile::given("--valkey-key", self.valkey_key.as_ref()),
        );
        let settings = ValkeySettings::parse(&urls, self.valkey_cluster)?;
        settings.with_tls(ca, identity, self.valkey_server_name.clone()).map(Some)
    }
}

/// Splits a value at its commas, since one variable may list several seed nodes. A comma that
/// starts no URL belongs to a password.
fn split_urls(value: &str) -> Vec<String> {
    let mut urls: Vec<String> = Vec::new();
    for piece in value.split(',') {
        match urls.last_mut() {
            Some(last) if !piece.contains("://") => last.extend([",", piece]),
            _ => urls.push(piece.trim().to_owned()),
        }
    }
    urls
}
