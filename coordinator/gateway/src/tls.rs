//! This module defines the gateway's TLS settings for its three kinds of peer: clients, actors and
//! coordinators. It turns each into the values that `bootstrap` gives to the template, and has
//! `secrets` write the SDS files that those values name.

use std::{net::IpAddr, path::PathBuf};

use anyhow::bail;
use rouse_catalog::values::{self, SubstrateApi};
use rouse_system::{FlagFile, HostPort, tls::Identity};
use serde::Serialize;
use serde_json::{Value, json};

use crate::secrets::SecretFiles;

/// The default of `--upstream-uri-prefix` for Substrate, whose workers have SPIFFE ids.
const SUBSTRATE_WORKER_URIS: &str = "spiffe://cluster.local/";

/// The flags for TLS between Envoy and its clients, actors and coordinators.
#[derive(clap::Args)]
#[command(next_help_heading = "TLS")]
pub struct GatewayTls {
    /// Certificate chain shown to clients
    #[arg(long, value_name = "FILE")]
    pub tls_cert: Option<PathBuf>,
    /// Private key for --tls-cert [default: in the certificate's file]
    #[arg(long, value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// Admit only clients with a certificate from this CA
    #[arg(long, value_name = "FILE")]
    tls_client_ca: Option<PathBuf>,
    /// Admit only clients whose certificate from --tls-client-ca has this URI; repeatable
    #[arg(long, value_name = "URI", value_parser = client_uri)]
    tls_client_uri: Vec<String>,
    /// Use TLS to actors, and trust these CA certificates
    #[arg(long, value_name = "FILE")]
    pub(crate) upstream_ca: Option<PathBuf>,
    /// Certificate chain shown to actors
    #[arg(long, value_name = "FILE")]
    upstream_cert: Option<PathBuf>,
    /// Private key for --upstream-cert [default: in the certificate's file]
    #[arg(long, value_name = "FILE")]
    upstream_key: Option<PathBuf>,
    /// Accept only actors whose certificate has a URI with this prefix
    #[arg(long, value_name = "PREFIX", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    upstream_uri_prefix: Option<String>,
    /// Where to write the files through which Envoy follows rotating certificates
    #[arg(long, value_name = "DIR", default_value = "rouse-sds")]
    pub sds_dir: PathBuf,
    /// Have Envoy poll the certificates, to notice one that is replaced by other means than a
    /// rename. It takes Envoy 1.40 [default: on if ENVOY_BIN, or envoy on PATH, is that new]
    #[arg(long)]
    pub(crate) poll_certificates: bool,
    #[command(flatten)]
    coordinator_tls: CoordinatorTls,
}

/// The flags for TLS to a coordinator, which Envoy, `rouse wake` and `rouse sleep` all use.
#[derive(clap::Args)]
#[command(next_help_heading = "TLS")]
pub struct CoordinatorTls {
    /// Use TLS to the coordinator, and trust these CA certificates
    #[arg(long, value_name = "FILE")]
    coordinator_ca: Option<PathBuf>,
    /// Certificate chain shown to the coordinator
    #[arg(long, value_name = "FILE")]
    coordinator_cert: Option<PathBuf>,
    /// Private key for --coordinator-cert [default: in the certificate's file]
    #[arg(long, value_name = "FILE")]
    coordinator_key: Option<PathBuf>,
    /// Name in the coordinator's certificate [default: its host]
    #[arg(long, value_name = "NAME", value_parser = values::server_name)]
    pub coordinator_server_name: Option<String>,
}

impl CoordinatorTls {
    /// Returns the CA file to trust, or `None` if the coordinator is reached without TLS.
    pub fn ca(&self) -> Option<FlagFile> {
        FlagFile::given("--coordinator-ca", self.coordinator_ca.as_ref())
    }

    /// Returns the certificate and key to show to the coordinator, if any were given.
    pub fn identity(&self) -> Option<Identity> {
        Identity::given(
            FlagFile::given("--coordinator-cert", self.coordinator_cert.as_ref()),
            FlagFile::given("--coordinator-key", self.coordinator_key.as_ref()),
        )
    }
}

/// The template's values for TLS on the listeners that take clients. Each path is of an SDS file.
#[derive(Serialize)]
pub(crate) struct ListenerTls {
    identity: PathBuf,
    /// The CA from which every client must show a certificate, or `None` to ask for none.
    client_ca: Option<PathBuf>,
    /// Envoy's matchers for the URI in a client's certificate. With none, any URI passes.
    client_names: Vec<Value>,
}

/// The template's values for TLS from Envoy to actors or coordinators. Each path is of an SDS file.
#[derive(Serialize)]
pub(crate) struct ClientTls {
    ca: PathBuf,
    identity: Option<PathBuf>,
    /// The name that Envoy sends as SNI, if any.
    server_name: Option<String>,
    /// Envoy's subject alternative name matchers. With none, any certificate from the CA passes.
    accepted_names: Vec<Value>,
}

impl GatewayTls {
    /// Returns every certificate, key and CA file that Envoy reads.
    pub fn certificate_files(&self) -> Vec<PathBuf> {
        let own = [
            &self.tls_cert,
            &self.tls_key,
            &self.tls_client_ca,
            &self.upstream_ca,
            &self.upstream_cert,
            &self.upstream_key,
        ];
        let identity = self.coordinator_tls.identity().into_iter().flat_map(|it| [it.cert, it.key]);
        let for_coordinators = identity.chain(self.coordinator_tls.ca()).map(|file| file.path);
        own.into_iter().flatten().cloned().chain(for_coordinators).collect()
    }

    /// Returns the values for TLS to clients and writes their SDS files, or returns `None` without
    /// `--tls-cert`.
    pub(crate) fn listener_tls(
        &self,
        secrets: &SecretFiles,
    ) -> anyhow::Result<Option<ListenerTls>> {
        let identity = Identity::given(
            FlagFile::given("--tls-cert", self.tls_cert.as_ref()),
            FlagFile::given("--tls-key", self.tls_key.as_ref()),
        );
        let Some(identity) = identity else { return Ok(None) };
        let client_ca = FlagFile::given("--tls-client-ca", self.tls_client_ca.as_ref());
        let matcher = |uri| json!({"san_type": "URI", "matcher": {"exact": uri}});
        Ok(Some(ListenerTls {
            identity: secrets.identity(&identity)?,
            client_ca: client_ca.map(|ca| secrets.ca(&ca)).transpose()?,
            client_names: self.tls_client_uri.iter().map(matcher).collect(),
        }))
    }

    /// Returns the values for TLS to actors and writes their SDS files, or returns `None` without
    /// `--upstream-ca`. Fails if the flags do not suit the workers of this version of Substrate.
    pub(crate) fn actor_tls(
        &self,
        substrate: Option<SubstrateApi>,
        secrets: &SecretFiles,
    ) -> anyhow::Result<Option<ClientTls>> {
        let ca = FlagFile::given("--upstream-ca", self.upstream_ca.as_ref());
        let identity = Identity::given(
            FlagFile::given("--upstream-cert", self.upstream_cert.as_ref()),
            FlagFile::given("--upstream-key", self.upstream_key.as_ref()),
        );
        match substrate {
            Some(api) if api.workers_check_identity() && identity.is_none() => {
                bail!(
                    "--substrate-api {api} workers speak mTLS; give --upstream-ca and --upstream-cert"
                )
            }
            Some(api) if !api.workers_check_identity() && ca.is_some() => {
                bail!("--substrate-api {api} workers speak no TLS; remove the --upstream-* flags")
            }
            _ => {}
        }
        let Some(ca) = ca else { return Ok(None) };
        let prefix =
            self.upstream_uri_prefix.as_deref().or(substrate.map(|_| SUBSTRATE_WORKER_URIS));
        let matcher = |prefix| json!({"san_type": "URI", "matcher": {"prefix": prefix}});
        Ok(Some(ClientTls {
            ca: secrets.ca(&ca)?,
            identity: identity.map(|identity| secrets.identity(&identity)).transpose()?,
            server_name: None,
            accepted_names: prefix.iter().map(matcher).collect(),
        }))
    }

    /// Returns the values for TLS to coordinators and writes their SDS files, or returns `None`
    /// without `--coordinator-ca`. A coordinator's certificate must name the host of one of
    /// `peers`, or `--coordinator-server-name` if that is given.
    pub(crate) fn tls_to_coordinators(
        &self,
        peers: &[HostPort],
        secrets: &SecretFiles,
    ) -> anyhow::Result<Option<ClientTls>> {
        let flags = &self.coordinator_tls;
        let Some(ca) = flags.ca() else { return Ok(None) };
        let names: Vec<&String> = match &flags.coordinator_server_name {
            Some(name) => vec![name],
            None => peers.iter().map(|peer| &peer.host).collect(),
        };
        let is_ip = |name: &str| name.parse::<IpAddr>().is_ok();
        let matcher = |name: &&String| json!({"san_type": if is_ip(name) { "IP_ADDRESS" } else { "DNS" }, "matcher": {"exact": name}});
        Ok(Some(ClientTls {
            ca: secrets.ca(&ca)?,
            identity: flags.identity().map(|identity| secrets.identity(&identity)).transpose()?,
            server_name: names.iter().find(|name| !is_ip(name)).map(|name| name.to_string()),
            accepted_names: names.iter().map(matcher).collect(),
        }))
    }
}

fn client_uri(text: &str) -> Result<String, &'static str> {
    let is_one = url::Url::parse(text).is_ok() && !text.contains([',', ' ', '*']);
    is_one
        .then(|| text.into())
        .ok_or("write one whole URI, like spiffe://cluster.local/ns/demo/sa/client")
}
