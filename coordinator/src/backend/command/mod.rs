//! Actors that are programs on this machine. Each runs under a keeper, which outlives the
//! coordinator, so that the next one can adopt it.

mod invocation;
mod program;

use std::{
    collections::HashMap,
    fs::{self, File},
    num::NonZeroUsize,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, ensure};
use futures_util::future::join_all;
use lru::LruCache;
use parking_lot::Mutex;
use rouse_proto::ActorId;
use tokio::{sync::mpsc, time::sleep};
use tracing::warn;

use self::program::{Output, Saved};
pub use self::{
    invocation::{invocation, missing_executable, missing_program, says_yes},
    program::{Phase, Program},
};
use crate::{
    process::{Port, keeper::Orders},
    settings::{DEFAULT_STOP_TIMEOUT, Spec, Words},
    state,
};

/// A program's port goes to no other for this long after it has ended.
pub const PROMISE: Duration = Duration::from_secs(5);
const REMEMBERED_OUTPUTS: NonZeroUsize = NonZeroUsize::new(200).unwrap();

/// Actors that have ended by themselves, and how.
pub type Exits = mpsc::UnboundedSender<(ActorId, String)>;

pub struct Commands {
    folder: PathBuf,
    binary: PathBuf,
    programs: Mutex<HashMap<ActorId, Arc<Program>>>,
    is_open: Mutex<bool>,
    last_outputs: Mutex<LruCache<ActorId, Output>>,
    exits: Exits,
    _lock: File,
}

impl Commands {
    /// Adopts whatever an earlier coordinator left running.
    pub fn open(state_folder: &Path, exits: Exits) -> anyhow::Result<Arc<Self>> {
        let folder = std::path::absolute(state_folder.join("actors"))?;
        let this = Arc::new(Self {
            _lock: state::occupy(&folder)?,
            folder,
            binary: std::env::current_exe()?,
            programs: Mutex::default(),
            is_open: Mutex::new(true),
            last_outputs: Mutex::new(LruCache::sparse(REMEMBERED_OUTPUTS)),
            exits,
        });
        let is_ours = |entry: &fs::DirEntry| entry.file_name().as_encoded_bytes().starts_with(b"@");
        for entry in fs::read_dir(&this.folder)?.flatten().filter(is_ours) {
            match Program::adopt(&entry.path()) {
                Some(program) => _ = this.keep(program),
                None => _ = fs::remove_dir_all(entry.path()),
            }
        }
        Ok(this)
    }

    pub fn program(&self, actor: &ActorId) -> Option<Arc<Program>> {
        self.programs.lock().get(actor).cloned()
    }

    pub fn programs(&self) -> Vec<Arc<Program>> {
        self.programs.lock().values().cloned().collect()
    }

    /// The last lines of its present run, or else of the last.
    pub fn output(&self, actor: &ActorId) -> Option<Vec<String>> {
        let present = self.program(actor).map(|program| program.output.clone());
        let output = present.or_else(|| self.last_outputs.lock().peek(actor).cloned())?;
        Some(output.lock().iter().cloned().collect())
    }

    /// For an actor that has no program.
    pub fn launch(
        self: &Arc<Self>,
        actor: &ActorId,
        spec: &Spec,
        command: &Words,
    ) -> anyhow::Result<Arc<Program>> {
        let is_open = self.is_open.lock();
        ensure!(*is_open, "Rouse is shutting down");
        ensure!(cfg!(target_os = "linux"), "commands run only on Linux");
        let dir = spec.dir_of(actor);
        ensure!(dir.is_dir(), "its `dir`, {}, is not a folder", dir.display());
        let port = spec.port.map_or_else(Port::free, |number| Ok(Port::unreserved(number)))?;
        ensure!(port.is_free(), "another program has its port, {}", port.number);

        let invocation = invocation(command, actor, spec, port.number);
        let stop_timeout = spec.stop_timeout.unwrap_or(DEFAULT_STOP_TIMEOUT);
        let orders = Orders { invocation, port: port.number, stop_timeout };
        let (recipe, phase) = (recipe(actor, spec, command), Phase::Starting);
        let saved = Saved { actor: actor.clone(), port: port.number, recipe, phase };
        // With a prefix, so that nothing else there is taken for an actor's.
        let folder = self.folder.join(format!("@{}", actor.as_str().replace('/', ".")));
        let program = Program::launch(&self.binary, folder, saved, port, &orders);
        Ok(self.keep(program.context("cannot start its keeper")?))
    }

    fn keep(self: &Arc<Self>, program: Program) -> Arc<Program> {
        let program = Arc::new(program);
        self.programs.lock().insert(program.actor.clone(), program.clone());
        let (this, kept) = (self.clone(), program.clone());
        tokio::spawn(async move {
            let (how, actor) = (kept.clean_up_after().await, &kept.actor);
            this.last_outputs.lock().put(actor.clone(), kept.output.clone());
            this.programs.lock().remove(actor);
            if let Phase::Running(_) | Phase::Paused(_) = kept.note_end(&how) {
                warn!(%actor, cause = how, "stopped by itself");
                let _ = this.exits.send((actor.clone(), how));
            }
            sleep(PROMISE).await;
        });
        program
    }

    /// Stops every program, and starts no more.
    pub async fn shut_down(&self) {
        *self.is_open.lock() = false;
        self.programs().iter().for_each(|program| program.stop(None));
        join_all(self.programs().iter().map(|program| end(program))).await;
    }
}

/// Returns once nothing of it is left.
pub async fn end(program: &Program) {
    program.stop(None);
    program.until(|phase| matches!(phase, Phase::Ended(_))).await;
}

/// It changes with anything that would make another start differ.
pub fn recipe(actor: &ActorId, spec: &Spec, command: &Words) -> String {
    state::digest(invocation(command, actor, spec, spec.port.unwrap_or(0)))
}
