//! This module runs the check that an actor's own `ready` key asks for, whichever backend runs the
//! actor. The core and the local backends probe through [`ActorProber`].

use std::{net::SocketAddr, sync::Arc, time::Duration};

use async_trait::async_trait;
use rouse_catalog::{ActorSpec, Catalog, Words};
use rouse_core::{Prober, ReadyCheck};
use rouse_proto::ActorId;
use rouse_system::Invocation;

use crate::{
    BackendConfig,
    invocation::{exits_zero, invocation},
    probe,
};

/// A prober that knows each actor's settings. Beyond the network checks, it can run an `exec:`
/// command, and can try an HTTP check with the actor's own host.
#[derive(Clone)]
pub struct ActorProber {
    catalog: Arc<Catalog>,
    /// How long one probe may take in all.
    timeout: Duration,
}

impl ActorProber {
    /// Makes a prober whose probes are bounded by `--ready-timeout`.
    pub fn new(config: &BackendConfig, catalog: Arc<Catalog>) -> Self {
        Self { catalog, timeout: config.ready_timeout }
    }
}

#[async_trait]
impl Prober for ActorProber {
    async fn probe(
        &self,
        actor: &ActorId,
        check: &ReadyCheck,
        address: SocketAddr,
        hosts: &[Arc<str>],
    ) -> Result<(), String> {
        let spec = self.catalog.spec(actor);
        if let (ReadyCheck::Exec(line), Some(spec)) = (check, &spec) {
            let command = check_invocation(address, &Words::One(line.clone()), actor, spec)?;
            return match exits_zero(&command, self.timeout).await {
                Ok(true) => Ok(()),
                Ok(false) => Err("its `ready` command did not exit 0".into()),
                Err(error) => Err(format!("its `ready` command failed: {error:#}")),
            };
        }
        let own = spec.iter().flat_map(|spec| &spec.hosts).find_map(|claim| claim.host_of(actor));
        let hosts: Vec<_> = own.map(Arc::from).into_iter().chain(hosts.iter().cloned()).collect();
        probe::over_network(check, address, &hosts, self.timeout).await
    }
}

/// Returns the invocation of a `ready` or `busy` command for the actor at `address`. The command
/// runs on Rouse's machine wherever the actor is, so it is given the address in `ROUSE_ADDRESS`.
pub fn check_invocation(
    address: SocketAddr,
    command: &Words,
    actor: &ActorId,
    spec: &ActorSpec,
) -> Result<Invocation, String> {
    let mut check = invocation(command, actor, spec, address.port())?;
    check.env.insert("ROUSE_ADDRESS".into(), address.to_string());
    Ok(check)
}
