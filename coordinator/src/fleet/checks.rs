//! An actor's own `ready` and `busy`.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use async_trait::async_trait;
use rouse_core::{
    Trace,
    backend::Backend,
    ready::{Prober, ReadyCheck},
};
use rouse_proto::ActorId;
use tokio::time::timeout;
use tracing::warn;

use super::Fleet;
use crate::{
    backend::command::{invocation, says_yes},
    process::keeper::Invocation,
    settings::{Spec, Words},
};

const BUSY_TIMEOUT: Duration = Duration::from_secs(10);

#[async_trait]
impl Prober for Fleet {
    async fn probe(
        &self,
        actor: &ActorId,
        check: &ReadyCheck,
        address: SocketAddr,
        hosts: &[Arc<str>],
    ) -> Result<(), String> {
        let spec = self.spec(actor);
        if let (ReadyCheck::Exec(line), Some(spec)) = (check, &spec) {
            let command = check_at(address, &Words::One(line.clone()), actor, spec);
            return match says_yes(&command, self.prober.timeout).await {
                Ok(true) => Ok(()),
                Ok(false) => Err("its `ready` command did not exit 0".into()),
                Err(error) => Err(format!("its `ready` command failed: {error:#}")),
            };
        }
        let own = spec.iter().flat_map(|spec| &spec.hosts).find_map(|claim| claim.host_of(actor));
        let hosts: Vec<_> = own.map(Arc::from).into_iter().chain(hosts.iter().cloned()).collect();
        self.prober.probe(actor, check, address, &hosts).await
    }
}

/// Why the actor has to stay awake. Not knowing is a reason too.
pub async fn busy(backend: &dyn Backend, actor: &ActorId, spec: &Spec) -> Option<String> {
    let ask = async {
        let route = timeout(BUSY_TIMEOUT, backend.lookup(actor, &Trace::default())).await??;
        let (Some(route), Some(command)) = (route, &spec.busy) else { return Ok(false) };
        says_yes(&check_at(route.address, command, actor, spec), BUSY_TIMEOUT).await
    };
    match ask.await {
        Ok(is_busy) => is_busy.then(|| "its `busy` command says so".into()),
        Err(error) => {
            let cause = format!("its `busy` command failed, which counts as busy: {error:#}");
            warn!(%actor, cause, "cannot tell whether it is busy");
            Some(cause)
        }
    }
}

/// It runs beside Rouse, wherever the actor is.
fn check_at(address: SocketAddr, command: &Words, actor: &ActorId, spec: &Spec) -> Invocation {
    let mut check = invocation(command, actor, spec, address.port());
    check.env.insert("ROUSE_ADDRESS".into(), address.to_string());
    check
}
