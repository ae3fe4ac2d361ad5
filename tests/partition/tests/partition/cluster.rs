//! Each part in its own container. Coordinators reach Valkey, Envoy and the platform over three
//! separate networks, so leaving one cuts just that link, with no reset to warn the other side.

use std::{
    net::{IpAddr, SocketAddr},
    sync::atomic::{AtomicUsize, Ordering},
    time::SystemTime,
};

use anyhow::{Result, ensure};
use rouse_demo::deployment::{Deployment, NODES};
use rouse_partition_tests::{docker, setting};
use testcontainers::{ContainerAsync, GenericImage, ImageExt, runners::AsyncRunner};

type Container = ContainerAsync<GenericImage>;

#[derive(Clone, Copy)]
pub enum Link {
    Valkey,
    Envoy,
}

pub struct Cluster {
    pub demo: Deployment,
    // Fields are dropped in order, and a network must outlive its containers.
    coordinators: Vec<Container>,
    _others: [Container; 3],
    store: Network,
    edge: Network,
    _core: Network,
}

impl Cluster {
    pub async fn start() -> Result<Self> {
        let (core, store, edge) = (Network::new()?, Network::new()?, Network::new()?);
        let serve = ["valkey-server", "--save", "", "--protected-mode", "no"];
        let valkey = store.start(&setting("VALKEY_IMAGE")?, serve).await?;
        // Long enough for every cut to land in mid-resume, and within the default hold.
        let serve = ["platform", "--listen=0.0.0.0:7500", "--slow-wake-time=12s"];
        let platform = core.start(&build("demo")?, serve).await?;
        let platform_address = core.address(&platform, 7500)?;

        let mut coordinators = Vec::new();
        let mut gateway = vec!["--listen=0.0.0.0:8080".into(), "--admin=0.0.0.0:9901".into()];
        let image = build("rouse")?;
        for node in NODES {
            let serve = [
                "serve",
                "--listen=0.0.0.0:7400",
                "--admin-listen=0.0.0.0:7401",
                &format!("--node-id={node}"),
                &format!("--backend=http://{platform_address}"),
                &format!("--valkey=valkey://{}", store.address(&valkey, 6379)?),
            ];
            let coordinator = core.start(&image, serve).await?;
            store.join(&coordinator)?;
            edge.join(&coordinator)?;
            gateway.push(format!("--coordinator={}", edge.address(&coordinator, 7400)?));
            coordinators.push(coordinator);
        }
        let envoy = core.start(&build("gateway")?, gateway).await?;
        edge.join(&envoy)?;

        let admin = |node: usize| core.address(&coordinators[node], 7401);
        let demo = Deployment {
            gateway: core.address(&envoy, 8080)?,
            envoy_admin: core.address(&envoy, 9901)?,
            coordinator_admins: [admin(0)?, admin(1)?],
            platform: platform_address,
        };
        demo.until_healthy(NODES.len()).await?;
        Ok(Self {
            demo,
            coordinators,
            _others: [envoy, platform, valkey],
            store,
            edge,
            _core: core,
        })
    }

    pub fn cut(&self, node: usize, link: Link) -> Result<Cut<'_>> {
        let network = match link {
            Link::Valkey => &self.store,
            Link::Envoy => &self.edge,
        };
        let container = &self.coordinators[node];
        let ip = network.ip(container)?;
        let at = SystemTime::now();
        docker(&["network", "disconnect", &network.0, container.id()])?;
        Ok(Cut { at, network, container, ip })
    }
}

pub struct Cut<'a> {
    /// When Docker was asked, so times counted from it err on the long side.
    pub at: SystemTime,
    network: &'a Network,
    container: &'a Container,
    ip: IpAddr,
}

impl Cut<'_> {
    pub fn heal(self) -> Result<()> {
        self.network.join(self.container)?;
        ensure!(self.network.ip(self.container)? == self.ip, "Docker gave it another address");
        Ok(())
    }
}

/// It has no route out, so no packet finds a way around a cut.
struct Network(String);

impl Network {
    fn new() -> Result<Self> {
        let name = unique_name()?;
        docker(&["network", "create", "--internal", &name])?;
        Ok(Self(name))
    }

    async fn start(
        &self,
        image: &str,
        command: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Container> {
        let container = GenericImage::new(image, "latest").with_container_name(unique_name()?);
        Ok(container.with_network(&self.0).with_cmd(command).start().await?)
    }

    fn join(&self, container: &Container) -> Result<()> {
        docker(&["network", "connect", &self.0, container.id()]).map(drop)
    }

    fn ip(&self, container: &Container) -> Result<IpAddr> {
        let format = format!("{{{{(index .NetworkSettings.Networks {:?}).IPAddress}}}}", self.0);
        Ok(docker(&["inspect", "--format", &format, container.id()])?.parse()?)
    }

    fn address(&self, container: &Container, port: u16) -> Result<SocketAddr> {
        Ok((self.ip(container)?, port).into())
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        let _ = docker(&["network", "rm", &self.0]);
    }
}

/// Builds a target of the Dockerfile that ships, and returns the image's name.
fn build(target: &str) -> Result<String> {
    let image = format!("{}-{target}", setting("TEST_NAME")?);
    let bases = ["--build-arg=BUILD_IMAGE", "--build-arg=BASE_IMAGE", "--build-arg=ENVOY_IMAGE"];
    let build = ["build", "--file=deploy/docker/Dockerfile", "--target", target, "--tag", &image];
    if docker(&["image", "inspect", &image]).is_err() {
        docker(&[&build[..], &bases, &["."]].concat())?;
    }
    Ok(image)
}

fn unique_name() -> Result<String> {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    Ok(format!("{}-{}", setting("TEST_NAME")?, NEXT.fetch_add(1, Ordering::Relaxed)))
}
