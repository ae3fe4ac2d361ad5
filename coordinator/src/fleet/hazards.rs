//! Stops that Rouse refuses, because they would destroy something or could not be undone.

use rouse_proto::ActorId;

use super::Fleet;
use crate::{
    backend::command::missing_executable,
    settings::{Name, Platform, Sleep, Spec, Words},
};

impl Fleet {
    /// Returns why a listed actor that has been started must not be put to sleep, if it must not.
    pub(super) fn stop_hazard(&self, actor: &ActorId) -> Option<String> {
        let spec = self.spec(actor).filter(|spec| self.is_started(actor, spec))?;
        if let Some(problem) = &spec.problem {
            return Some(format!("{problem} (it is kept awake until that is mended)"));
        }
        match &spec.platform {
            Platform::Command(command) => self.program_hazard(actor, &spec, command),
            Platform::Container(_) => {
                let daemon = self.containers.daemon.get()?;
                daemon.sleep_hazard(&*daemon.last_known(&spec.container_of(actor)?)?, &spec)
            }
            Platform::Http(_) | Platform::Usual => {
                self.remotes.of(Some(&spec)).ok()?.stop_hazard(actor)
            }
        }
    }

    /// A program can run on after its file or its folder has gone, but it cannot start again.
    fn program_hazard(&self, actor: &ActorId, spec: &Spec, command: &Words) -> Option<String> {
        if spec.sleep == Sleep::Pause || self.is_removed(&*self.program(actor)?) {
            return None;
        }
        let dir = spec.dir_of(actor);
        let missing = match self.directory().find(actor)?.name {
            _ if dir.is_dir() => missing_executable(command, actor, spec)?,
            // Removing a member's folder is how a member is taken out of its family.
            Name::Family { .. } => return None,
            Name::One(_) => format!("its `dir`, {}, is gone", dir.display()),
        };
        Some(format!("it could not be started again: {missing}"))
    }
}
