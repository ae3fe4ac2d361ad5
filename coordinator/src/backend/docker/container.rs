//! What Rouse needs to know of a container.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use bollard::models::{
    ContainerConfig, ContainerInspectResponse, EndpointSettings, HostConfig, Mount, MountType,
    PortBinding,
};
use ipnet::IpNet;

const USUAL_HEALTH_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    Running,
    Paused,
    #[default]
    Stopped,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Container {
    pub id: String,
    pub name: String,
    pub hostname: String,
    /// Times, as text that sorts.
    pub created: String,
    pub started: String,
    pub labels: BTreeMap<String, String>,
    pub state: State,
    /// Stopped, and about to be started again by its restart policy.
    pub is_restarting: bool,
    /// How its last run ended.
    pub ending: String,
    pub is_removed_when_stopped: bool,
    /// The names or ids of the containers whose network, process or IPC namespace it has joined.
    pub joined: Vec<String>,
    /// Where it has a tmpfs mounted, in order.
    pub tmpfs_paths: Vec<String>,
    /// It is `Duration::MAX` for a container that must never be killed.
    pub stop_timeout: Option<Duration>,
    pub health_check: Option<(Vec<String>, Duration)>,
    pub is_on_host_network: bool,
    /// Its own address on each of its networks, IPv4 first.
    pub addresses: Vec<IpNet>,
    /// TCP only, each with where it is published.
    pub ports: BTreeMap<u16, Option<SocketAddr>>,
}

impl Container {
    /// Whether what was learned of how to reach the one holds for the other.
    pub fn is_same_run(&self, other: &Self) -> bool {
        (&self.id, &self.started, &self.addresses) == (&other.id, &other.started, &other.addresses)
            && self.state != State::Stopped
    }
}

impl From<ContainerInspectResponse> for Container {
    fn from(all: ContainerInspectResponse) -> Self {
        let (state, config) = (all.state.unwrap_or_default(), all.config.unwrap_or_default());
        let (host, network) =
            (all.host_config.unwrap_or_default(), all.network_settings.unwrap_or_default());
        let mut addresses: Vec<_> =
            network.networks.iter().flatten().flat_map(|(_, one)| addresses(one)).collect();
        addresses.sort_unstable();
        let bindings = network.ports.unwrap_or_default();
        let port = |name: &String| {
            let published =
                bindings.get(name).into_iter().flatten().flatten().filter_map(published).min();
            Some((name.strip_suffix("/tcp").unwrap_or(name).parse().ok()?, published))
        };
        Self {
            id: all.id.unwrap_or_default(),
            name: all.name.unwrap_or_default().trim_start_matches('/').into(),
            created: all.created.iter().map(ToString::to_string).collect(),
            started: state.started_at.unwrap_or_default(),
            state: match (state.running, state.paused, state.restarting) {
                (_, Some(true), _) => State::Paused,
                (Some(true), _, Some(false) | None) => State::Running,
                _ => State::Stopped,
            },
            is_restarting: state.restarting == Some(true),
            ending: match state.oom_killed {
                Some(true) => "ran out of memory".into(),
                _ => format!("exited with status {}", state.exit_code.unwrap_or(0)),
            },
            is_removed_when_stopped: host.auto_remove == Some(true),
            joined: [&host.network_mode, &host.pid_mode, &host.ipc_mode]
                .into_iter()
                .filter_map(|mode| Some(mode.as_ref()?.strip_prefix("container:")?.to_owned()))
                .collect(),
            tmpfs_paths: tmpfs_paths(&host),
            stop_timeout: config
                .stop_timeout
                .map(|seconds| seconds.try_into().map_or(Duration::MAX, Duration::from_secs)),
            health_check: health_check(&config),
            is_on_host_network: host.network_mode.as_deref() == Some("host"),
            addresses,
            ports: config.exposed_ports.iter().flatten().filter_map(port).collect(),
            hostname: config.hostname.unwrap_or_default(),
            labels: config.labels.into_iter().flatten().collect(),
        }
    }
}

fn tmpfs_paths(host: &HostConfig) -> Vec<String> {
    let is_tmpfs = |mount: &&Mount| mount.typ == Some(MountType::TMPFS);
    let mounted =
        host.mounts.iter().flatten().filter(is_tmpfs).filter_map(|one| one.target.clone());
    let mut paths: Vec<_> =
        host.tmpfs.iter().flatten().map(|(path, _)| path.clone()).chain(mounted).collect();
    paths.sort_unstable();
    paths
}

fn addresses(network: &EndpointSettings) -> impl Iterator<Item = IpNet> {
    [
        (&network.ip_address, network.ip_prefix_len),
        (&network.global_ipv6_address, network.global_ipv6_prefix_len),
    ]
    .into_iter()
    .filter_map(|(ip, bits)| IpNet::new(ip.as_ref()?.parse().ok()?, bits?.try_into().ok()?).ok())
}

fn published(binding: &PortBinding) -> Option<SocketAddr> {
    let ip = binding.host_ip.as_ref()?.parse().ok().filter(|ip: &IpAddr| !ip.is_unspecified());
    Some((ip.unwrap_or([127, 0, 0, 1].into()), binding.host_port.as_ref()?.parse().ok()?).into())
}

fn health_check(config: &ContainerConfig) -> Option<(Vec<String>, Duration)> {
    let check = config.healthcheck.as_ref()?;
    let (kind, rest) = check.test.as_ref()?.split_first()?;
    let shell = match kind.as_str() {
        "CMD" => Vec::new(),
        "CMD-SHELL" => config.shell.clone().unwrap_or_else(|| vec!["/bin/sh".into(), "-c".into()]),
        _ => return None,
    };
    let nanos = check.timeout.and_then(|nanos| nanos.try_into().ok()).filter(|nanos| *nanos > 0);
    Some(([&shell, rest].concat(), nanos.map_or(USUAL_HEALTH_TIMEOUT, Duration::from_nanos)))
}
