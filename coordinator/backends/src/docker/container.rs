//! This module reduces Docker's description of a container to the parts that the rest of the
//! backend reads.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use bollard::models::{
    ContainerConfig, ContainerInspectResponse, ContainerStateStatusEnum, EndpointSettings,
    HostConfig, Mount, MountType, PortBinding,
};
use ipnet::IpNet;
use rouse_system::SignalName;

/// Docker's own timeout for a health check that sets none.
const DEFAULT_HEALTH_TIMEOUT: Duration = Duration::from_secs(30);

/// The label that has the name of a container's Compose project.
pub const PROJECT: &str = "com.docker.compose.project";

/// The states of a container that Rouse tells apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ContainerState {
    Running,
    Paused,
    /// The container has no process: it was never started, has exited, or is waiting to restart.
    #[default]
    Stopped,
}

/// What Rouse keeps of one inspection of a container.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Container {
    pub id: String,
    /// The container's name, without Docker's leading slash.
    pub name: String,

    /// When the container was created, as text that sorts by time.
    pub created: String,
    /// When the container was last started, as text. It tells one run from the next.
    pub started: String,
    pub labels: BTreeMap<String, String>,
    pub state: ContainerState,
    /// Whether the container is stopped, and about to be started again by its restart policy.
    pub is_restarting: bool,
    /// How the container's last run ended, in words such as "exited with status 1".
    pub ending: String,
    /// Whether the container has run, and has exited with status 0.
    pub has_succeeded: bool,
    /// Whether the container was made with `--rm`.
    pub is_removed_when_stopped: bool,
    /// The names or ids of the containers whose network, process or IPC namespace this one has
    /// joined.
    pub joined: Vec<String>,
    /// The name or id of the container whose network this one uses, if it has none of its own.
    pub network_owner: Option<String>,
    /// The signal with which Docker stops the container.
    pub stop_signal: SignalName,
    /// The paths at which the container has a tmpfs mounted, sorted.
    pub tmpfs_paths: Vec<String>,
    /// The container's own stop timeout, which is `Duration::MAX` if it must never be killed.
    pub stop_timeout: Option<Duration>,
    /// The command of the container's health check, and that check's timeout.
    pub health_check: Option<(Vec<String>, Duration)>,
    pub is_on_host_network: bool,
    /// The container's own address on each of its networks, IPv4 first.
    pub addresses: Vec<IpNet>,
    /// The exposed TCP ports, each with the address at which it is published, if it is.
    pub ports: BTreeMap<u16, Option<SocketAddr>>,
}

impl Container {
    /// Returns the value of one of the container's labels.
    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(String::as_str)
    }

    /// Returns the name that the container is going to keep. Compose makes a replacement as
    /// `ID_NAME`, with twelve digits of the old container's id, and renames it once that has gone.
    pub fn lasting_name(&self) -> &str {
        let is_id = |id: &str| id.len() == 12 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        let parts = self.name.split_once('_').filter(|_| self.label(PROJECT).is_some());
        parts.filter(|(id, _)| is_id(id)).map_or(&self.name, |(_, name)| name)
    }
    /// Returns whether this container is still in the run that `other` describes, at the same
    /// addresses. What was learned of how to reach `other` then holds for this one too.
    pub fn is_same_run(&self, other: &Self) -> bool {
        (&self.id, &self.started, &self.addresses) == (&other.id, &other.started, &other.addresses)
            && self.state != ContainerState::Stopped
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
        let namespaces = [&host.network_mode, &host.pid_mode, &host.ipc_mode].into_iter().flatten();
        let joined = namespaces.filter_map(|mode| mode.strip_prefix("container:"));
        let stop_timeout =
            |seconds: i64| seconds.try_into().map_or(Duration::MAX, Duration::from_secs);
        Self {
            id: all.id.unwrap_or_default(),
            name: all.name.unwrap_or_default().trim_start_matches('/').into(),
            created: all.created.iter().map(ToString::to_string).collect(),
            started: state.started_at.unwrap_or_default(),
            state: match (state.running, state.paused, state.restarting) {
                (_, Some(true), _) => ContainerState::Paused,
                (Some(true), _, Some(false) | None) => ContainerState::Running,
                _ => ContainerState::Stopped,
            },
            is_restarting: state.restarting == Some(true),
            ending: match state.oom_killed {
                Some(true) => "ran out of memory".into(),
                _ => format!("exited with status {}", state.exit_code.unwrap_or(0)),
            },
            has_succeeded: state.status == Some(ContainerStateStatusEnum::EXITED)
                && state.exit_code == Some(0),
            network_owner: host
                .network_mode
                .as_deref()
                .and_then(|mode| mode.strip_prefix("container:"))
                .map(str::to_owned),
            stop_signal: config
                .stop_signal
                .as_deref()
                .and_then(|name| name.parse().ok())
                .unwrap_or_default(),
            is_removed_when_stopped: host.auto_remove == Some(true),
            joined: joined.map(str::to_owned).collect(),
            tmpfs_paths: tmpfs_paths(&host),
            stop_timeout: config.stop_timeout.map(stop_timeout),
            health_check: health_check(&config),
            is_on_host_network: host.network_mode.as_deref() == Some("host"),
            addresses,
            ports: config.exposed_ports.iter().flatten().filter_map(port).collect(),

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
    Some(([&shell, rest].concat(), nanos.map_or(DEFAULT_HEALTH_TIMEOUT, Duration::from_nanos)))
}
