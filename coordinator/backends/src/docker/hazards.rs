//! This module finds what putting a container to sleep would destroy, or leave unable to start.
//! `DockerBackend` reports each such hazard to the core, and the container is kept awake.

use rouse_catalog::{ActorSpec, SleepMode};

use super::{Container, ContainerState, Daemon};
use crate::scratch::is_scratch;

/// The hazard of a container that was made with `--rm`. `Daemon::stop` refuses with it too.
pub const WOULD_BE_DELETED: &str = "it was made with --rm, so a stop would delete it; use `sleep: pause`, or make it again without";
const SWARM_TASK: &str = "com.docker.swarm.task.id";

impl Daemon {
    /// Returns why the container must not be put to sleep in this way, or `None` if that is safe.
    pub fn sleep_hazard(
        &self,
        container: &Container,
        spec: &ActorSpec,
        how: SleepMode,
    ) -> Option<String> {
        if container.runs_rouse() {
            return Some("Rouse itself runs in it, so nothing would wake it".into());
        }
        if container.labels.contains_key(SWARM_TASK) {
            return Some("it is a task of Docker Swarm, which would replace it".into());
        }
        if how == SleepMode::Pause {
            return None;
        }
        if container.is_removed_when_stopped {
            return Some(WOULD_BE_DELETED.into());
        }
        let accepts_loss = spec.key(|keys| &keys.sleep) == Some(&SleepMode::Stop);
        self.namespace_hazard(container).or_else(|| {
            let path = container.tmpfs_paths.iter().find(|path| !is_scratch(path) && !accepts_loss)?;
            Some(format!("a stop would empty its tmpfs at {path}; use `sleep: pause`, or write `sleep: stop` to accept that"))
        })
    }

    /// Returns the hazard that comes of sharing a namespace, if there is one. A container that has
    /// joined another's namespace is cut off for good when that one stops, and cannot start while
    /// that one is stopped.
    fn namespace_hazard(&self, container: &Container) -> Option<String> {
        let is_up = |name: &&String| {
            self.last_known(name).is_some_and(|one| one.state == ContainerState::Running)
        };
        if let Some(owner) = container.joined.iter().find(|name| !is_up(name)) {
            return Some(format!(
                "it could not start again, since `{owner:.64}`, whose namespace it shares, is not running"
            ));
        }
        let is_this = |name: &String| *name == container.id || *name == container.name;
        let mut others = self.containers().into_iter();
        let guest = others
            .find(|one| one.state != ContainerState::Stopped && one.joined.iter().any(is_this))?;
        Some(format!(
            "`{}` shares its namespace, and a stop would cut that off; use `sleep: pause`",
            guest.name
        ))
    }
}
