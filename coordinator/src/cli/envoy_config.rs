//! `rouse envoy-config`.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    path::{PathBuf, absolute},
    time::Duration,
};

use anyhow::{bail, ensure};
use rouse_proto::{ActorId, HostPattern, PathPattern, normalize_host};
use serde_json::json;

use super::{coordinator_client::CoordinatorTls, values};
use crate::{
    backend::substrate::Api,
    envoy::{
        Admin, ClientTls, Connect, Gateway, ListenerTls, SUBSTRATE_ACTOR_HEADER, SUBSTRATE_HOSTS,
        Tcp,
        module::{FilterHost, Module},
        secrets::SecretFiles,
        version::EnvoyVersion,
    },
    net::{FlagFile, HostPort, tls::Identity},
};

const DEFAULT_HOLD: Duration = Duration::from_secs(15);
/// Outlasts the 30 s lock that a crashed ateapi leaves behind.
const SUBSTRATE_HOLD: Duration = Duration::from_secs(40);
const SUBSTRATE_CONNECT_PORT: u16 = 8443;
const SUBSTRATE_WORKER_URIS: &str = "spiffe://cluster.local/";

#[derive(Clone, Copy, clap::ValueEnum)]
enum Preset {
    Substrate,
}

#[derive(clap::Args)]
pub struct Flags {
    /// A rouse.yaml, for the flags under its `gateway`; implies --directory
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Which build of the filter Envoy runs
    #[arg(long, value_name = "BUILD", default_value = "wasm")]
    pub filter: FilterHost,
    /// The module for --filter native [default: librouse_filter.so as installed with this binary]
    #[arg(long, value_name = "PATH")]
    module: Option<PathBuf>,

    /// The Wasm module [default: rouse_filter.wasm as installed with this binary]. If none is
    /// installed, the copy inside the binary is used
    #[arg(long, value_name = "PATH")]
    wasm: Option<PathBuf>,
    /// A coordinator, or a DNS name for several; repeatable
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:7400")]
    coordinator: Vec<HostPort>,
    /// Where clients connect
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:8080", value_parser = values::listen_address)]
    pub listen: SocketAddr,
    /// Envoy's admin interface; also unix:PATH
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:9901", value_parser = admin)]
    pub admin: Admin,
    /// Serve the admin interface's /ready and /stats/prometheus here, and nothing else of it
    #[arg(long, value_name = "IP:PORT", value_parser = values::listen_address)]
    metrics_listen: Option<SocketAddr>,
    /// How a host names its actor; {space} and {port} are optional; repeatable [default: {name}.{space}.localhost]
    #[arg(long, value_name = "PATTERN")]
    host_pattern: Vec<HostPattern>,
    /// How a path names its actor, like /sandboxes/{space}/{name}; it wins over the host
    #[arg(long, value_name = "PATTERN")]
    path_pattern: Option<PathPattern>,
    /// Give this header to the backend, from the request that causes a resume; repeatable
    #[arg(long, value_name = "NAME", value_parser = header_name)]
    pass_header: Vec<String>,
    /// Take TCP connections for an actor, or for one of its named ports; repeatable
    #[arg(long, value_name = "LISTEN=ACTOR[:PORT]", value_parser = tcp)]
    pub tcp: Vec<Tcp>,
    /// A header whose value, space/name, wins over the host
    #[arg(long, value_name = "NAME", value_parser = header_name)]
    actor_header: Option<String>,
    /// A custom domain; repeatable
    #[arg(long, value_name = "HOST=ACTOR", value_parser = custom_host)]
    host: Vec<(String, ActorId)>,
    /// How long a request waits; keep it above the TTL of any lock in the backend [default: 15s]
    #[arg(long, value_name = "TIME", value_parser = values::duration_or_zero)]
    hold: Option<Duration>,
    /// The most that a request may ask for
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = values::duration)]
    max_hold: Duration,
    /// Paths that never wake an actor; repeatable
    #[arg(long, value_name = "PREFIX", value_parser = path_prefix)]
    no_wake_path: Vec<String>,
    /// Ask the coordinators for hosts, and for each actor's own settings
    #[arg(long)]
    directory: bool,
    /// Let an actor's own hold be above --max-hold
    #[arg(long)]
    fit_max_hold: bool,
    /// Show browsers a page while an actor starts, and refusals as pages
    #[arg(long)]
    waiting_page: bool,
    /// Let this origin's scripts read refusals; repeatable
    #[arg(long, value_name = "ORIGIN", value_parser = origin)]
    cors_origin: Vec<String>,
    /// Routes cached by each Envoy worker; 0 turns the cache off
    #[arg(long, value_name = "N", default_value = "20000", value_parser = clap::value_parser!(u32).range(..=1_000_000))]
    cached_routes: u32,
    /// Near this much heap, Envoy sheds new requests
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = values::memory)]
    max_memory: u64,
    /// Clients at once [default: what --max-memory and this shell's `ulimit -Hn` allow]
    #[arg(long, value_name = "N", value_parser = values::limit)]
    max_connections: Option<usize>,
    /// How many proxies stand in front, whose forwarding headers are believed. Unless every
    /// listener is on loopback, it is 0 by default
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(..=32))]
    trusted_hops: Option<u8>,
    /// How long an idle connection to an actor is kept; keep it below the actor's own time
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = values::duration)]
    actor_keep_alive: Duration,
    /// Write a JSON line for each request here, like /dev/stdout
    #[arg(long, value_name = "PATH")]
    access_log: Option<PathBuf>,
    /// Defaults and safeguards for one platform
    #[arg(long)]
    preset: Option<Preset>,
    /// The version that ateapi runs [default: 2026-08]
    #[arg(long, value_name = "VERSION", requires = "preset")]
    substrate_api: Option<Api>,
    /// Where clients connect to open a tunnel to any port of an actor, on v1
    #[arg(long, value_name = "IP:PORT", value_parser = values::listen_address)]
    connect_listen: Option<SocketAddr>,
    /// Where workers take those tunnels [default: 8443]
    #[arg(long, value_name = "PORT", requires = "connect_listen", value_parser = clap::value_parser!(u16).range(1..))]
    substrate_connect_port: Option<u16>,
    /// Do not open the module and certificates, because they exist only where Envoy runs
    #[arg(long)]
    skip_file_checks: bool,
    /// Print only what to add to an Envoy config of your own
    #[arg(long)]
    parts: bool,
    #[arg(skip)]
    pub is_supervised: bool,
    /// Whether `rouse run` starts the Envoy. It has checked its version, and watches its certificates.
    #[arg(skip)]
    pub is_for_run: bool,
    /// Print it as JSON, which Envoy reads too
    #[arg(long)]
    json: bool,

    /// Certificate chain shown to clients
    #[arg(long, value_name = "FILE", help_heading = "TLS")]
    pub tls_cert: Option<PathBuf>,
    /// Its key [default: in the certificate's file]
    #[arg(long, value_name = "FILE", requires = "tls_cert", help_heading = "TLS")]
    tls_key: Option<PathBuf>,
    /// Admit only clients with a certificate from this CA
    #[arg(long, value_name = "FILE", requires = "tls_cert", help_heading = "TLS")]
    tls_client_ca: Option<PathBuf>,
    /// Of those, only clients whose certificate has this URI; repeatable
    #[arg(long, value_name = "URI", requires = "tls_client_ca", help_heading = "TLS", value_parser = client_uri)]
    tls_client_uri: Vec<String>,
    /// Use TLS to actors, and trust these CA certificates
    #[arg(long, value_name = "FILE", help_heading = "TLS")]
    upstream_ca: Option<PathBuf>,
    /// Certificate chain shown to actors
    #[arg(long, value_name = "FILE", requires = "upstream_ca", help_heading = "TLS")]
    upstream_cert: Option<PathBuf>,
    /// Its key [default: in the certificate's file]
    #[arg(long, value_name = "FILE", requires = "upstream_cert", help_heading = "TLS")]
    upstream_key: Option<PathBuf>,
    /// Accept only actors whose certificate has a URI that starts so
    #[arg(long, value_name = "PREFIX", requires = "upstream_ca", help_heading = "TLS", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    upstream_uri_prefix: Option<String>,
    /// Where to write the files through which Envoy follows rotating certificates
    #[arg(long, value_name = "DIR", default_value = "rouse-sds", help_heading = "TLS")]
    pub sds_dir: PathBuf,
    /// Have Envoy poll the certificates, to notice one that is replaced by other means than a
    /// rename. It takes Envoy 1.40 [default: on if ENVOY_BIN, or envoy on PATH, is that new]
    #[arg(long, help_heading = "TLS")]
    poll_certificates: bool,
    #[command(flatten)]
    coordinator_tls: CoordinatorTls,
}

impl Flags {
    /// All that needs no file to be opened.
    pub fn check(&self) -> anyhow::Result<()> {
        ensure!(
            self.hold.is_none_or(|hold| hold <= self.max_hold),
            "--hold is above --max-hold ({:?}); lower it, or raise --max-hold",
            self.max_hold
        );
        let listeners = self.listeners();
        for (at, (flag, address)) in listeners.iter().enumerate() {
            let clashes = |(_, other): &&(&str, SocketAddr)| {
                let ips = [address.ip(), other.ip()];
                let share_ip = ips[0] == ips[1] || ips.iter().any(IpAddr::is_unspecified);
                share_ip && address.port() == other.port() && address.port() > 0
            };
            if let Some((other, _)) = listeners[..at].iter().find(clashes) {
                bail!("{other} and {flag} need different ports");
            }
        }
        ensure!(
            self.connect_listen.is_none() || self.substrate_api == Some(Api::V1),
            "--connect-listen needs --preset substrate --substrate-api v1"
        );
        ensure!(
            self.tcp.is_empty() || self.preset.is_none(),
            "--tcp: remove it; Substrate's actors are reached by --connect-listen"
        );
        let hosts = self.host_pattern.iter().map(|pattern| ("--host-pattern", pattern.to_string()));
        let path = self.path_pattern.iter().map(|pattern| ("--path-pattern", pattern.to_string()));
        for (flag, pattern) in hosts.chain(path).filter(|_| self.preset.is_some()) {
            ensure!(
                pattern.contains("{space}"),
                "{flag}: add {{space}}, since every Substrate actor has an atespace"
            );
            ensure!(
                !pattern.contains("{port}"),
                "{flag}: remove {{port}}; Substrate lists no ports"
            );
        }
        ensure!(
            !self.parts || self.tls_cert.is_none(),
            "--tls-cert: remove it; with --parts the listener is yours, and so are its TLS and client certificates"
        );
        self.hosts().map(drop)
    }

    pub fn render(self) -> anyhow::Result<String> {
        self.check()?;
        let substrate = self.preset.map(|Preset::Substrate| self.substrate_api.unwrap_or_default());
        let (default_hosts, default_hold) = match substrate {
            Some(_) => (SUBSTRATE_HOSTS, SUBSTRATE_HOLD),
            None => (HostPattern::DEFAULT, DEFAULT_HOLD),
        };
        let hold = self.hold.unwrap_or(default_hold.min(self.max_hold));
        // Its clients name the actor by a header, and the host is the actor's own business.
        let is_v1 = substrate == Some(Api::V1);
        let mut host_patterns = self.host_pattern.clone();
        if host_patterns.is_empty() && !is_v1 {
            host_patterns.push(default_hosts.parse()?);
        }
        let secrets = SecretFiles {
            folder: self.sds_dir.clone(),
            check: !self.skip_file_checks,
            is_announced: self.is_for_run,
        };
        let mut coordinators = self.coordinator.clone();
        coordinators.sort_unstable();
        coordinators.dedup();
        let gateway = Gateway {
            filter_host: self.filter,
            module: self.module()?,
            hosts: self.hosts()?,
            listener_tls: self.listener_tls(&secrets)?,
            actor_tls: self.actor_tls(substrate, &secrets)?,
            coordinator_tls: self.tls_to_coordinators(&secrets)?,
            polls_certificates: self.polls_certificates(),
            trusted_hops: self.trusted_hops(),
            listen: self.listen,
            admin: self.admin,
            metrics_listen: self.metrics_listen,
            coordinators,
            host_patterns,
            path_pattern: self.path_pattern,
            pass_headers: self.pass_header,
            tcp: self.tcp,
            is_parts: self.parts,
            is_supervised: self.is_supervised,
            actor_header: self.actor_header.or(is_v1.then(|| SUBSTRATE_ACTOR_HEADER.into())),
            connect: self.connect_listen.map(|listen| Connect {
                listen,
                worker_port: self.substrate_connect_port.unwrap_or(SUBSTRATE_CONNECT_PORT),
            }),
            hold,
            max_hold: self.max_hold,
            no_wake_paths: self.no_wake_path,
            directory: self.directory || self.config.is_some(),
            fit_max_hold: self.fit_max_hold,
            waiting_page: self.waiting_page,
            cors_origins: self.cors_origin,
            cached_routes: self.cached_routes as usize,
            max_memory: self.max_memory,
            max_connections: self.max_connections,
            actor_keep_alive: self.actor_keep_alive,
            access_log: self.access_log.map(absolute).transpose()?,
            substrate,
        };
        let yaml = gateway.render()?;
        if !self.json {
            return Ok(yaml);
        }
        Ok(format!("{:#}\n", serde_saphyr::from_str::<serde_json::Value>(&yaml)?))
    }

    fn module(&self) -> anyhow::Result<Module> {
        let is_native = self.filter == FilterHost::Native;
        let given = if is_native { &self.module } else { &self.wasm };
        let found = given.clone().map(Module::File).map_or_else(|| self.filter.find(), Ok)?;
        let Module::File(path) = found else { return Ok(found) };
        if !self.skip_file_checks {
            self.filter.check(&path)?;
        }
        if is_native && let Some(envoy) = self.local_envoy() {
            envoy.check_loads_native()?;
        }
        Ok(Module::File(absolute(path)?))
    }

    /// Returns the Envoy on this machine, unless the config is said to be for another one.
    fn local_envoy(&self) -> Option<EnvoyVersion> {
        let program = PathBuf::from(std::env::var_os("ENVOY_BIN").unwrap_or("envoy".into()));
        (!self.skip_file_checks && !self.is_for_run).then(|| EnvoyVersion::ask(&program))?
    }

    /// A listener that others can reach believes no forwarding header unless it is told to. With
    /// `--parts` the listener is the user's, and so is this setting.
    fn trusted_hops(&self) -> Option<u8> {
        let mut listeners = [self.listen].into_iter().chain(self.connect_listen);
        let is_public = listeners.any(|address| !address.ip().to_canonical().is_loopback());
        self.trusted_hops.or((is_public && !self.parts).then_some(0))
    }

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

    fn polls_certificates(&self) -> bool {
        if self.is_for_run || self.certificate_files().is_empty() {
            return false;
        }
        self.poll_certificates || self.local_envoy().is_some_and(|envoy| envoy.can_poll_files())
    }

    fn hosts(&self) -> anyhow::Result<BTreeMap<String, ActorId>> {
        let mut hosts = BTreeMap::new();
        for (host, actor) in &self.host {
            ensure!(
                self.preset.is_none() || actor.space().is_some(),
                "--host: write {host}=ATESPACE/{actor}, since every Substrate actor has an atespace"
            );
            let other = hosts.insert(host.clone(), actor.clone());
            ensure!(
                other.is_none_or(|other| other == *actor),
                "--host: {host} names two actors; keep one"
            );
        }
        Ok(hosts)
    }

    fn listener_tls(&self, secrets: &SecretFiles) -> anyhow::Result<Option<ListenerTls>> {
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

    /// With the flag that names each.
    fn listeners(&self) -> Vec<(&'static str, SocketAddr)> {
        let mut all = vec![("--listen", self.listen)];
        if let Admin::Port(admin) = self.admin {
            all.push(("--admin", admin));
        }
        all.extend(self.tcp.iter().map(|tcp| ("--tcp", tcp.listen)));
        all.extend(self.metrics_listen.map(|address| ("--metrics-listen", address)));
        all.extend(self.connect_listen.map(|address| ("--connect-listen", address)));
        all
    }

    fn actor_tls(
        &self,
        substrate: Option<Api>,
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
        Ok(Some(ClientTls {
            ca: secrets.ca(&ca)?,
            identity: identity.map(|identity| secrets.identity(&identity)).transpose()?,
            server_name: None,
            accepted_names: prefix
                .iter()
                .map(|p| json!({"san_type": "URI", "matcher": {"prefix": p}}))
                .collect(),
        }))
    }

    fn tls_to_coordinators(&self, secrets: &SecretFiles) -> anyhow::Result<Option<ClientTls>> {
        let flags = &self.coordinator_tls;
        let Some(ca) = flags.ca() else { return Ok(None) };
        let names: Vec<&String> = match &flags.coordinator_server_name {
            Some(name) => vec![name],
            None => self.coordinator.iter().map(|peer| &peer.host).collect(),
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

fn admin(text: &str) -> Result<Admin, String> {
    match text.strip_prefix("unix:") {
        Some("") => Err("write a path after unix:".into()),
        Some(path) => Ok(Admin::Socket(path.into())),
        None => values::listen_address(text).map(Admin::Port),
    }
}

fn tcp(text: &str) -> Result<Tcp, String> {
    let parts =
        text.split_once('=').ok_or("write LISTEN=ACTOR[:PORT], like 127.0.0.1:15432=demo/db")?;
    Ok(Tcp { listen: values::listen_address(parts.0)?, endpoint: parts.1.parse()? })
}

fn client_uri(text: &str) -> Result<String, &'static str> {
    let is_one = url::Url::parse(text).is_ok() && !text.contains([',', ' ', '*']);
    is_one
        .then(|| text.into())
        .ok_or("write one whole URI, like spiffe://cluster.local/ns/demo/sa/client")
}

fn origin(text: &str) -> Result<String, &'static str> {
    rouse_proto::origin(text)
        .ok_or("write an origin with no path, like https://app.example.com, or *")
}

fn header_name(text: &str) -> Result<String, &'static str> {
    rouse_proto::header_name(text).ok_or("write a header name other than host, like x-actor")
}

fn custom_host(text: &str) -> Result<(String, ActorId), String> {
    let parts = text
        .split_once('=')
        .and_then(|(host, actor)| Some((normalize_host(host.as_bytes())?, actor)));
    let (host, actor) = parts.ok_or("write HOST=ACTOR, like app.example.com=demo/app")?;
    Ok((host, actor.parse::<ActorId>().map_err(|error| error.to_string())?))
}

fn path_prefix(text: &str) -> Result<String, &'static str> {
    let is_path = text.starts_with('/') && text.bytes().all(|b| b.is_ascii_graphic());
    is_path
        .then(|| text.to_owned())
        .ok_or("write the start of a path as clients send it, like /healthz")
}
