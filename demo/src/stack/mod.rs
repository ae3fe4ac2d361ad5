//! The servers of the tour, on loopback: Envoy, the platform, and two coordinators with a Valkey. On a
//! machine that has no Valkey, there is one coordinator.

mod servers;

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, ensure};
use rouse_proto::HostPattern;
use servers::Servers;
use tokio::{net::TcpListener, process::Command};

use crate::{
    deployment::{Deployment, NODES},
    platform::{Platform, Timing},
};

#[derive(clap::Args)]
pub struct Programs {
    /// The rouse binary, with the filter module installed for it
    #[arg(long, value_name = "PATH", default_value = "rouse")]
    rouse: PathBuf,
    /// Envoy 1.37 or later [default: the one that came with Rouse, or else envoy from PATH]
    #[arg(long, env = "ENVOY_BIN", value_name = "PATH")]
    envoy: Option<PathBuf>,
    /// Valkey's server. Without one, the tour has a single coordinator [default: valkey-server from
    /// PATH]
    #[arg(long, value_name = "PATH")]
    valkey: Option<PathBuf>,
}

pub struct Stack {
    pub deployment: Deployment,
    programs: Programs,
    valkey: SocketAddr,
    coordinators: [SocketAddr; 2],
    platform: Arc<Platform>,
    servers: Servers,
}

impl Stack {
    /// Chooses the ports, and starts no process.
    pub async fn prepare(mut programs: Programs) -> anyhow::Result<Self> {
        programs.valkey = programs.valkey.or_else(|| which::which("valkey-server").ok());
        let platform = bind_preferring(7500).await?;
        // Each stays bound until all are chosen, so that no two are the same.
        let mut reserved = Vec::new();
        let mut choose = async |usual| {
            let listener = bind_preferring(usual).await?;
            let address = listener.local_addr();
            reserved.push(listener);
            address
        };
        Ok(Self {
            deployment: Deployment {
                gateway: choose(8080).await?,
                envoy_admin: choose(9901).await?,
                coordinator_admins: [choose(7401).await?, choose(7403).await?],
                platform: platform.local_addr()?,
            },
            programs,
            valkey: choose(6379).await?,
            coordinators: [choose(7400).await?, choose(7402).await?],
            platform: Platform::serve(platform, Timing::with_no_idle_timer(), |_| ())?,
            servers: Servers::new()?,
        })
    }

    pub async fn start(&mut self) -> anyhow::Result<()> {
        self.start_valkey()?;
        (0..self.coordinator_count()).try_for_each(|node| self.start_coordinator(node))?;
        self.start_envoy().await?;
        self.until_healthy().await
    }

    /// Returns how many coordinators there are. Two need a Valkey through which to agree.
    pub fn coordinator_count(&self) -> usize {
        if self.programs.valkey.is_some() { NODES.len() } else { 1 }
    }

    /// Returns the path of the `rouse` binary, for the commands that the tour suggests.
    pub fn rouse(&self) -> &Path {
        &self.programs.rouse
    }

    pub fn coordinator_pid(&self, node: usize) -> Option<u32> {
        self.servers.pid(NODES[node])
    }

    pub async fn kill_coordinator(&mut self, node: usize) -> anyhow::Result<()> {
        self.servers.kill(NODES[node]).await
    }

    pub async fn restart_coordinator(&mut self, node: usize) -> anyhow::Result<()> {
        self.start_coordinator(node)?;
        self.until_healthy().await
    }

    /// People may kill a coordinator or Valkey to see what happens. Only Envoy's end is the end.
    pub async fn keep_serving(&mut self) -> anyhow::Result<()> {
        loop {
            let (name, exit) = self.servers.next_exit().await;
            if name == "envoy" {
                return Err(exit);
            }
            println!("{exit}");
            self.servers.forget(name);
        }
    }

    pub fn folder(&self) -> &Path {
        self.servers.folder()
    }

    pub fn print_logs(&self) {
        self.servers.print_logs();
    }

    pub async fn stop(mut self) {
        self.servers.kill_all().await;
        self.platform.stop().await;
    }

    async fn until_healthy(&mut self) -> anyhow::Result<()> {
        tokio::select! {
            healthy = self.deployment.until_healthy(self.coordinator_count()) => healthy,
            (_, exit) = self.servers.next_exit() => Err(exit),
        }
    }

    fn start_valkey(&mut self) -> anyhow::Result<()> {
        let Some(program) = &self.programs.valkey else { return Ok(()) };
        let mut valkey = Command::new(program);
        valkey.args(["--bind", "127.0.0.1", "--port", &self.valkey.port().to_string()]);
        valkey.args(["--save", "", "--dir"]).arg(self.folder());
        self.servers.start("valkey", &mut valkey)
    }

    fn start_coordinator(&mut self, node: usize) -> anyhow::Result<()> {
        let mut serve = Command::new(&self.programs.rouse);
        // The user's ROUSE_* variables are meant for some other deployment.
        serve.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        serve.args(["serve", "--idle=5s", "--node-id", NODES[node]]).args([
            format!("--backend=http://{}", self.deployment.platform),
            format!(
                "--actor-url=http://{}:{}",
                HostPattern::DEFAULT,
                self.deployment.gateway.port()
            ),
            format!("--listen={}", self.coordinators[node]),
            format!("--admin-listen={}", self.deployment.coordinator_admins[node]),
        ]);
        serve.args(
            self.programs.valkey.as_ref().map(|_| format!("--valkey=valkey://{}", self.valkey)),
        );
        self.servers.start(NODES[node], &mut serve)
    }

    async fn start_envoy(&mut self) -> anyhow::Result<()> {
        let coordinators = &self.coordinators[..self.coordinator_count()];
        let printed = Command::new(&self.programs.rouse)
            .arg("envoy-config")
            .arg(format!("--listen={}", self.deployment.gateway))
            .arg(format!("--admin={}", self.deployment.envoy_admin))
            .args(coordinators.iter().map(|address| format!("--coordinator={address}")))
            .kill_on_drop(true)
            .output()
            .await
            .context("cannot run rouse envoy-config")?;
        ensure!(printed.status.success(), "{}", String::from_utf8_lossy(&printed.stderr).trim());
        let config = self.folder().join("envoy.yaml");
        fs::write(&config, printed.stdout)?;

        let packaged = std::env::current_exe()?.with_file_name("../libexec/rouse/envoy");
        let default = if packaged.exists() { packaged } else { "envoy".into() };
        let mut envoy = Command::new(self.programs.envoy.as_ref().unwrap_or(&default));
        envoy.args(["--disable-hot-restart", "--concurrency", "1", "--config-path"]).arg(config);
        self.servers.start("envoy", &mut envoy)
    }
}

async fn bind_preferring(port: u16) -> std::io::Result<TcpListener> {
    match TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await {
        Ok(listener) => Ok(listener),
        Err(_) => TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await,
    }
}
