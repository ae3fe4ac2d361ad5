//! This module defines and checks the gateway's settings, which `bootstrap` renders. They are the
//! flags of `rouse envoy-config` and the keys under `gateway` in `rouse.yaml`, and the comment on
//! each flag's field is its line in `--help`.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    path::{PathBuf, absolute},
    time::Duration,
};

use anyhow::{bail, ensure};
use rouse_catalog::{
    Directory, InterceptPorts,
    values::{self, SubstrateApi},
};
use rouse_proto::{ActorId, Endpoint, HostPattern, PathPattern, normalize_host};
use rouse_system::HostPort;

use crate::{
    GatewayTls,
    module::{FilterHost, FilterModule},
    version::EnvoyVersion,
};

const DEFAULT_HOLD: Duration = Duration::from_secs(15);
/// The default hold for Substrate. It outlasts the 30 s lock that a crashed ateapi, Substrate's API
/// server, leaves behind.
const SUBSTRATE_HOLD: Duration = Duration::from_secs(40);

/// A platform for which `--preset` sets defaults and safeguards.
#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum Preset {
    Substrate,
}

/// The address of an admin interface, such as the one that `--admin` gives to Envoy.
#[derive(Clone, Debug)]
pub enum AdminAddress {
    /// Envoy serves its admin interface at this IP address and TCP port.
    Port(SocketAddr),
    /// The path of a Unix socket.
    Socket(PathBuf),
}

/// A listener that passes plain TCP connections to one actor, from `--tcp` or an actor's `tcp` key.
#[derive(Clone, Debug)]
pub struct TcpListenerConfig {
    /// The address at which clients connect.
    pub listen: SocketAddr,
    /// The actor that gets the connections, and optionally one of its named ports.
    pub endpoint: Endpoint,
}

/// The settings from which Envoy's bootstrap is rendered.
#[derive(clap::Args)]
pub struct GatewayConfig {
    /// Which build of the filter Envoy runs
    #[arg(long, value_name = "BUILD", default_value = "wasm")]
    pub filter: FilterHost,
    /// The module for --filter native [default: librouse_filter.so as installed with this binary]
    #[arg(long, value_name = "PATH")]
    pub module: Option<PathBuf>,
    /// The Wasm module [default: rouse_filter.wasm as installed with this binary]. With
    /// --watch-tunnels, the rouse_filter_tunnels.wasm beside it is used. The binary has a copy of
    /// each, for when none is installed
    #[arg(long, value_name = "PATH")]
    pub wasm: Option<PathBuf>,
    /// A coordinator, or a DNS name for several; repeatable
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:7400")]
    pub coordinator: Vec<HostPort>,
    /// Where clients connect
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:8080", value_parser = values::listen_address)]
    pub listen: SocketAddr,
    /// Envoy's admin interface; also unix:PATH
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:9901", value_parser = admin)]
    pub admin: AdminAddress,
    /// Serve the admin interface's /ready and /stats/prometheus here, and nothing else of it
    ///
    /// Probes and Prometheus can use this address, so that --admin can stay on loopback.
    #[arg(long, value_name = "IP:PORT", value_parser = values::listen_address)]
    pub(crate) metrics_listen: Option<SocketAddr>,
    /// How a host names its actor; {space} and {port} are optional; repeatable
    /// [default: {name}.{space}.localhost]
    ///
    /// Of several patterns, the first that matches wins.
    #[arg(long, value_name = "PATTERN")]
    pub(crate) host_pattern: Vec<HostPattern>,
    /// How a path names its actor, like /sandboxes/{space}/{name}; it wins over the host
    #[arg(long, value_name = "PATTERN")]
    pub(crate) path_pattern: Option<PathPattern>,
    /// Give this header to the backend, from the request that causes a resume; repeatable
    #[arg(long, value_name = "NAME", value_parser = header_name)]
    pub(crate) pass_header: Vec<String>,
    /// Take TCP connections for an actor, or for one of its named ports; repeatable
    #[arg(long, value_name = "LISTEN=ACTOR[:PORT]", value_parser = tcp)]
    pub tcp: Vec<TcpListenerConfig>,
    /// Take calls between Kubernetes Services at these ports, on all addresses whatever --listen
    /// says; implies --directory
    #[arg(long, value_name = "FIRST-LAST")]
    pub(crate) intercept_ports: Option<InterceptPorts>,
    /// Make a listener on 0.0.0.0 take IPv6 too, if the machine that prints the config has it
    #[arg(long)]
    pub(crate) dual_stack: bool,
    /// A header whose value, space/name, wins over the host
    ///
    /// Any client that can send the header can then name any actor.
    #[arg(long, value_name = "NAME", value_parser = header_name)]
    pub(crate) actor_header: Option<String>,
    /// A custom domain for one actor, which wins over --host-pattern; repeatable
    #[arg(long, value_name = "HOST=ACTOR", value_parser = custom_host)]
    pub(crate) host: Vec<(String, ActorId)>,
    /// How long a request waits for its actor; keep it above the TTL of any lock in the backend [default: 15s]
    #[arg(long, value_name = "TIME", value_parser = values::duration_or_zero)]
    pub(crate) hold: Option<Duration>,
    /// The longest hold that a request may ask for
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = values::duration)]
    pub(crate) max_hold: Duration,
    /// Requests whose path starts like this never wake an actor; repeatable
    #[arg(long, value_name = "PREFIX", value_parser = path_prefix)]
    pub(crate) no_wake_path: Vec<String>,
    /// Ask the coordinators for hosts, and for each actor's own settings; implies --watch-tunnels
    #[arg(long)]
    pub(crate) directory: bool,
    /// Look at what passes through WebSockets and TCP connections, so that an actor can sleep while
    /// they are quiet
    #[arg(long)]
    watch_tunnels: bool,
    /// Let an actor's own hold be above --max-hold
    #[arg(long)]
    pub fit_max_hold: bool,
    /// Show browsers a page while an actor starts, and refusals as pages
    #[arg(long)]
    pub waiting_page: bool,
    /// Let this origin's scripts read refusals; repeatable
    #[arg(long, value_name = "ORIGIN", value_parser = origin)]
    pub(crate) cors_origin: Vec<String>,
    /// Routes cached by each Envoy worker; 0 turns the cache off
    ///
    /// The native filter (--filter native) instead keeps one cache of this many routes, which all of
    /// Envoy's workers share.
    #[arg(long, value_name = "N", default_value = "20000", value_parser = clap::value_parser!(u32).range(..=1_000_000))]
    pub(crate) cached_routes: u32,
    /// Further clusters for actors' addresses, used once there are over 1,000 addresses
    ///
    /// Envoy's statistics list these clusters under names like actors_http1_3.
    #[arg(long, value_name = "N", default_value = "8", value_parser = clap::value_parser!(u8).range(..=64))]
    pub(crate) address_shards: u8,
    /// Envoy's heap limit, near which it sheds new requests
    ///
    /// The limits on held bodies and on connections follow from it. It is at least 40MiB, since
    /// Envoy and the filter take about 27 MiB, and 1 MiB for each worker.
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = values::memory)]
    pub(crate) max_memory: u64,
    /// How many clients may be connected at once [default: what --max-memory and this shell's `ulimit -Hn` allow]
    ///
    /// The default allows one client for each 8 KiB of --max-memory, and at most three quarters of `ulimit -Hn`.
    #[arg(long, value_name = "N", value_parser = values::limit)]
    pub(crate) max_connections: Option<usize>,
    /// How many proxies stand in front, whose forwarding headers are believed. Unless every
    /// listener is on loopback, it is 0 by default
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(..=32))]
    pub trusted_hops: Option<u8>,
    /// How long an idle connection to an actor is kept; keep it below the actor's own time
    ///
    /// A request fails if the actor closes a connection just as it is sent. For example, gunicorn
    /// closes an idle one after 2 s.
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = values::duration)]
    pub(crate) actor_keep_alive: Duration,
    /// Write a JSON line for each request here, like /dev/stdout
    #[arg(long, value_name = "PATH")]
    pub(crate) access_log: Option<PathBuf>,
    /// Defaults and safeguards for one platform
    #[arg(long)]
    pub(crate) preset: Option<Preset>,
    /// The version that ateapi runs [default: 2026-08]
    #[arg(long, value_name = "VERSION")]
    pub(crate) substrate_api: Option<SubstrateApi>,
    /// Where clients connect to open a tunnel to any port of a Substrate actor
    #[arg(long, value_name = "IP:PORT", value_parser = values::listen_address)]
    pub(crate) connect_listen: Option<SocketAddr>,
    /// The port on which workers take the tunnels from --connect-listen, on v1 [default: 8443]
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    pub(crate) substrate_connect_port: Option<u16>,
    /// Do not open the module and certificates, because they exist only where Envoy runs
    ///
    /// The version of this machine's Envoy is then not asked either.
    #[arg(long)]
    pub(crate) skip_file_checks: bool,
    /// Print only what to add to an Envoy config of your own
    #[arg(long)]
    pub(crate) parts: bool,
    /// Whether Envoy's only coordinator is the one that `rouse run` supervises. Envoy then runs no
    /// health checks on it, and pings it less often.
    #[arg(skip)]
    pub is_supervised: bool,
    /// Whether `rouse run` starts this Envoy. That command checks Envoy's version and watches its
    /// certificates, so neither is done here.
    #[arg(skip)]
    pub is_for_run: bool,
    /// The TLS settings for clients, actors and coordinators.
    #[command(flatten)]
    pub tls: GatewayTls,
}

impl GatewayConfig {
    /// Checks that the settings agree with each other. It opens no file, so the module and the
    /// certificates are checked only by [`Self::render`].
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
            self.substrate_api.is_none() || self.preset.is_some(),
            "--substrate-api needs --preset substrate"
        );
        ensure!(
            self.connect_listen.is_none()
                || self.substrate().is_some_and(SubstrateApi::workers_check_identity),
            "--connect-listen needs --preset substrate, with --substrate-api v1 or 2026-08"
        );
        ensure!(
            self.intercept_ports.is_none() || self.preset.is_none(),
            "--intercept-ports: remove it; only Kubernetes Services are intercepted"
        );
        let is_intercepted =
            |port| self.intercept_ports.as_ref().is_some_and(|all| all.contains(port));
        if let Some((flag, address)) =
            listeners.iter().find(|(_, address)| is_intercepted(address.port()))
        {
            bail!(
                "--intercept-ports: {flag} has port {} already; choose a range without it",
                address.port()
            );
        }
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
            !self.parts || self.tls.tls_cert.is_none(),
            "--tls-cert: remove it; with --parts the listener is yours, and so are its TLS and client certificates"
        );
        self.hosts().map(drop)
    }

    /// Makes the gateway serve a file's actors: it asks the coordinators for hosts, and listens at
    /// each actor's `tcp` address.
    pub fn add_actors(&mut self, directory: &Directory) {
        self.directory = true;
        for (listen, actor) in directory.tcp_listeners() {
            self.tcp.push(TcpListenerConfig { listen, endpoint: actor.clone().into() });
        }
    }

    /// Returns whether the filter asks the directory, which intercepted calls need too.
    pub(crate) fn uses_directory(&self) -> bool {
        self.directory || self.intercept_ports.is_some()
    }

    /// Returns whether the filter watches tunnels.
    pub fn watches_tunnels(&self) -> bool {
        self.watch_tunnels || self.uses_directory()
    }

    /// Returns the version of Substrate that the gateway is for, if it is for Substrate.
    pub(crate) fn substrate(&self) -> Option<SubstrateApi> {
        self.preset.map(|Preset::Substrate| self.substrate_api.unwrap_or_default())
    }

    /// Returns `--hold`, or else the platform's default hold, limited to `--max-hold`.
    pub(crate) fn hold(&self) -> Duration {
        let default = if self.preset.is_some() { SUBSTRATE_HOLD } else { DEFAULT_HOLD };
        self.hold.unwrap_or(default.min(self.max_hold))
    }

    /// Returns the filter module that Envoy is to load, with an absolute path if it is a file.
    /// Unless `--skip-file-checks` is set, it checks the file, and that a local Envoy can load it.
    pub(crate) fn module(&self) -> anyhow::Result<FilterModule> {
        let is_native = self.filter == FilterHost::Native;
        let given = if is_native { &self.module } else { &self.wasm };
        let found = match given {
            None => self.filter.find(self.watches_tunnels())?,
            Some(path) => {
                let sibling =
                    FilterHost::sibling_for_tunnels(path).filter(|_| self.watches_tunnels());
                FilterModule::File(sibling.unwrap_or_else(|| path.clone()))
            }
        };
        let FilterModule::File(path) = found else { return Ok(found) };
        if !self.skip_file_checks {
            self.filter.check(&path)?;
        }
        if is_native && let Some(envoy) = self.local_envoy() {
            envoy.check_loads_native()?;
        }
        Ok(FilterModule::File(absolute(path)?))
    }

    /// Returns the version of the Envoy on this machine. Returns `None` if there is none, if the
    /// config is for another machine, or under `rouse run`, which checks its own Envoy.
    fn local_envoy(&self) -> Option<EnvoyVersion> {
        let program = PathBuf::from(std::env::var_os("ENVOY_BIN").unwrap_or("envoy".into()));
        (!self.skip_file_checks && !self.is_for_run).then(|| EnvoyVersion::ask(&program))?
    }

    /// Returns how many proxies in front of Envoy are trusted, or `None` to leave forwarding
    /// headers as they are.
    ///
    /// A listener that others can reach believes no forwarding header unless it is told to. With
    /// `--parts` the listener is the user's, and so is this setting.
    pub(crate) fn trusted_hops(&self) -> Option<u8> {
        let mut listeners = [self.listen].into_iter().chain(self.connect_listen);
        let is_public = listeners.any(|address| !address.ip().to_canonical().is_loopback());
        self.trusted_hops.or((is_public && !self.parts).then_some(0))
    }

    /// Returns whether Envoy is to poll its certificate files, which takes Envoy 1.40. It never
    /// does under `rouse run`, which polls them itself.
    pub(crate) fn polls_certificates(&self) -> bool {
        if self.is_for_run || self.tls.certificate_files().is_empty() {
            return false;
        }
        self.tls.poll_certificates || self.local_envoy().is_some_and(|envoy| envoy.can_poll_files())
    }

    /// Returns the actor of each `--host`. Fails if a host names two actors, or a Substrate actor
    /// has no space.
    pub(crate) fn hosts(&self) -> anyhow::Result<BTreeMap<String, ActorId>> {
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

    /// Returns every TCP address at which Envoy listens, with the flag that names it.
    fn listeners(&self) -> Vec<(&'static str, SocketAddr)> {
        let mut all = vec![("--listen", self.listen)];
        if let AdminAddress::Port(admin) = self.admin {
            all.push(("--admin", admin));
        }
        all.extend(self.tcp.iter().map(|tcp| ("--tcp", tcp.listen)));
        all.extend(self.metrics_listen.map(|address| ("--metrics-listen", address)));
        all.extend(self.connect_listen.map(|address| ("--connect-listen", address)));
        all
    }
}

fn admin(text: &str) -> Result<AdminAddress, String> {
    match text.strip_prefix("unix:") {
        Some("") => Err("write a path after unix:".into()),
        Some(path) => Ok(AdminAddress::Socket(path.into())),
        None => values::listen_address(text).map(AdminAddress::Port),
    }
}

fn tcp(text: &str) -> Result<TcpListenerConfig, String> {
    let parts =
        text.split_once('=').ok_or("write LISTEN=ACTOR[:PORT], like 127.0.0.1:15432=demo/db")?;
    Ok(TcpListenerConfig { listen: values::listen_address(parts.0)?, endpoint: parts.1.parse()? })
}

fn origin(text: &str) -> Result<String, &'static str> {
    rouse_proto::origin(text)
        .ok_or("write an origin with no path, like https://app.example.com, or *")
}

fn header_name(text: &str) -> Result<String, &'static str> {
    rouse_proto::header_name(text).ok_or("write a header name other than host, like x-actor")
}

fn custom_host(text: &str) -> Result<(String, ActorId), String> {
    let fix = "write HOST=ACTOR, like app.example.com=demo/app";
    let (host, actor) = text.split_once('=').ok_or(fix)?;
    let host = normalize_host(host.as_bytes()).ok_or(fix)?;
    Ok((host, actor.parse::<ActorId>().map_err(|error| error.to_string())?))
}

fn path_prefix(text: &str) -> Result<String, &'static str> {
    let is_path = text.starts_with('/') && text.bytes().all(|b| b.is_ascii_graphic());
    is_path
        .then(|| text.to_owned())
        .ok_or("write the start of a path as clients send it, like /healthz")
}
