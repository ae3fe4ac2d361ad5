//! This module keeps the table of running programs for `CommandBackend`. Each program also has a
//! folder under the state folder, through which the next coordinator can adopt it.

use std::{
    collections::HashMap,
    fs::{self, File},
    path::{Path, PathBuf},
    sync::{Arc, Weak},
    time::Duration,
};

use anyhow::{Context, ensure};
use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared, join_all},
};
use parking_lot::Mutex;
use rouse_catalog::{ActorSpec, Catalog, Listener, Words};
use rouse_core::BackendEvent;
use rouse_proto::ActorId;
use rouse_system::{Port, ProcessTag, keeper::Orders, state};
use rustix::process::Signal;
use tokio::time::sleep;
use tracing::warn;

use super::{
    logs::Logs,
    orders::{launch_digest, orders},
    program::{Program, ProgramPhase, SavedProgram},
    recovery,
    waiting_keeper::WaitingKeeper,
};
use crate::{events::EventQueue, invocation::invocation};

/// How long a route to a program is promised for. To keep the promise, a port that Rouse chose for
/// a program stays reserved for this long after the program has ended.
pub const PROMISE: Duration = Duration::from_secs(5);
/// The state folder and the keepers are seen to this often.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

/// The folder of the keeper that waits for the next start. It cannot be taken for an actor's.
const SPARE_FOLDER: &str = "spare";
/// The next keeper is started this long after a program has become ready, so that it takes no
/// processor time from the requests that were waiting.
const SPARE_DELAY: Duration = Duration::from_millis(20);

/// What becomes of the programs when their coordinator is told to exit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AtExit {
    /// The programs are stopped.
    StopPrograms,
    /// The programs go on running, since `rouse run` starts another coordinator that adopts them.
    LeavePrograms,
}

/// The programs that one state folder keeps track of.
pub struct Programs {
    /// The folder that has a subfolder for each program.
    folder: PathBuf,
    /// Rouse's own executable, which is run as each program's keeper.
    pub(super) binary: PathBuf,
    catalog: Arc<Catalog>,
    pub(super) at_exit: AtExit,
    programs: Mutex<HashMap<ActorId, Arc<Program>>>,
    /// The stops of the processes that an earlier coordinator left with no record, by their tag.
    strays: HashMap<ProcessTag, Shared<BoxFuture<'static, ()>>>,
    /// Whether programs may still be launched. A launch holds this lock, so a shutdown misses none.
    is_open: Mutex<bool>,
    /// The keeper that waits for the next start. There is none before the first start has ended.
    spare: Mutex<Option<WaitingKeeper>>,
    pub(super) logs: Logs,
    /// The queue that tells the core of programs that have exited or been removed from the file.
    pub(super) events: EventQueue,
    /// The lock that keeps any other Rouse out of the folder.
    lock: Mutex<File>,
}

impl Programs {
    /// Locks the state folder, and adopts whatever an earlier coordinator left running there. It
    /// fails if another Rouse is using the folder.
    pub fn open(
        state_folder: &Path,
        catalog: Arc<Catalog>,
        at_exit: AtExit,
    ) -> anyhow::Result<Arc<Self>> {
        let lock = Mutex::new(state::occupy(&state_folder.join("actors"))?);
        let (state_folder, binary) = (state_folder.canonicalize()?, std::env::current_exe()?);
        let (folder, mut adopted) = (state_folder.join("actors"), Vec::new());
        let mut unclaimed = ProcessTag::in_use(&folder);
        let is_ours = |entry: &fs::DirEntry| entry.file_name().as_encoded_bytes().starts_with(b"@");
        for path in fs::read_dir(&folder)?.flatten().filter(is_ours).map(|entry| entry.path()) {
            let program = SavedProgram::read(&path).map(|saved| {
                let tag = ProcessTag::new(&folder, saved.actor.as_str());
                Program::adopt(path.clone(), saved, tag)
            });
            match program {
                Some(program) if unclaimed.remove(&program.tag) || program.keeper().is_some() => {
                    adopted.push(program)
                }
                Some(program) => program.clean_up(),
                None => _ = fs::remove_dir_all(path),
            }
        }
        let stop = |tag| {
            let task = tokio::spawn(recovery::stop_strays(binary.clone(), folder.clone(), tag));
            (tag, task.map(drop).boxed().shared())
        };
        let this = Arc::new(Self {
            strays: unclaimed.into_iter().map(stop).collect(),
            folder,
            binary,
            catalog,
            at_exit,
            programs: Mutex::default(),
            is_open: Mutex::new(true),
            spare: Mutex::default(),
            logs: Logs::open(state_folder.join("logs")),
            events: EventQueue::default(),
            lock,
        });
        adopted.into_iter().for_each(|program| _ = this.keep(program));
        tokio::spawn(upkeep(Arc::downgrade(&this)));
        Ok(this)
    }

    /// Returns the actor's program, unless it has none or the last one has ended.
    pub(super) fn program(&self, actor: &ActorId) -> Option<Arc<Program>> {
        self.programs.lock().get(actor).cloned()
    }

    /// Returns every program that has not ended, including paused ones.
    pub(super) fn programs(&self) -> Vec<Arc<Program>> {
        self.programs.lock().values().cloned().collect()
    }

    /// Waits until the processes that an earlier coordinator left of this actor, with no record of
    /// them, have been stopped.
    pub(super) async fn until_strays_are_gone(&self, actor: &ActorId) {
        if !self.strays.is_empty()
            && let Some(stop) = self.strays.get(&ProcessTag::new(&self.folder, actor.as_str()))
        {
            stop.clone().await;
        }
    }

    /// Chooses a port, and starts the actor's program under a keeper. The actor must have no
    /// program already.
    pub(super) fn launch(
        self: &Arc<Self>,
        actor: &ActorId,
        spec: &ActorSpec,
        command: &Words,
    ) -> anyhow::Result<Arc<Program>> {
        let is_open = self.is_open.lock();
        ensure!(*is_open, "Rouse is shutting down");
        ensure!(cfg!(target_os = "linux"), "commands run only on Linux");
        let port = spec.port().map_or_else(Port::free, |number| Ok(Port::unreserved(number)))?;
        let invocation =
            invocation(command, actor, spec, port.number).map_err(anyhow::Error::msg)?;
        invocation
            .account
            .iter()
            .try_for_each(|account| account.check_is_usable())
            .map_err(anyhow::Error::msg)?;
        ensure!(
            invocation.dir.is_dir(),
            "its `dir`, {}, is not a folder",
            invocation.dir.display()
        );
        let may_be_taken = spec.listener() == Listener::Any;
        ensure!(may_be_taken || port.is_free(), "another program has its port, {}", port.number);
        state::reoccupy(&self.folder, &mut self.lock.lock())?;

        let tag = ProcessTag::new(&self.folder, actor.as_str());
        let (invocation, log) = (Some(invocation), Some(self.logs.path(actor)));
        let orders = Orders { invocation, log, ..orders(tag, port.number, Some((actor, spec))) };
        let (recipe, phase) = (launch_digest(actor, spec, command), ProgramPhase::Starting);
        let saved = SavedProgram { actor: actor.clone(), port: port.number, recipe, phase };
        let folder = self.folder.join(file_name(actor));
        let spare = self.spare.lock().take().and_then(|spare| spare.move_to(&folder));
        let keeper =
            spare.map_or_else(|| WaitingKeeper::start_afresh(&self.binary, folder.clone()), Ok);
        let program =
            keeper.and_then(|keeper| Program::launch(keeper, folder, saved, port, orders));
        let place = || format!("cannot start its keeper in {}", self.folder.display());
        let program = self.keep(program.with_context(place)?);
        tokio::spawn(self.clone().start_spare_after(program.clone()));
        Ok(program)
    }

    /// Starts a keeper for the next program, once this one's start is over. If that fails, the next
    /// start makes its own.
    async fn start_spare_after(self: Arc<Self>, program: Arc<Program>) {
        program.until(|phase| *phase != ProgramPhase::Starting).await;
        sleep(SPARE_DELAY).await;
        let (is_open, mut spare) = (self.is_open.lock(), self.spare.lock());
        if *is_open && spare.is_none() {
            *spare = WaitingKeeper::start_afresh(&self.binary, self.folder.join(SPARE_FOLDER)).ok();
        }
    }

    /// Returns the orders for a keeper that takes a program over, from the settings as they are now.
    pub(super) fn orders_for(&self, program: &Program) -> Orders {
        let spec = self.catalog.spec(&program.actor);
        let spec = spec.as_deref().map(|spec| (&program.actor, spec));
        let is_stopping = matches!(program.phase(), ProgramPhase::Stopping(_));
        let log = Some(self.logs.path(&program.actor));
        Orders { is_stopping, log, ..orders(program.tag, program.port.number, spec) }
    }

    /// Adds a program to the table, and spawns the task that removes it when it ends. That task
    /// holds the program, and so its port's reservation, for `PROMISE` longer.
    fn keep(self: &Arc<Self>, program: Program) -> Arc<Program> {
        let program = Arc::new(program);
        self.programs.lock().insert(program.actor.clone(), program.clone());
        let (this, kept) = (self.clone(), program.clone());
        tokio::spawn(async move {
            let (how, actor) = (recovery::until_ended(&this, &kept).await, &kept.actor);
            kept.clean_up();
            this.logs.note_end(actor, kept.output.clone(), |other| this.program(other).is_some());
            this.programs.lock().remove(actor);
            if kept.mark_ended(&how) {
                this.report_exit(actor, how);
            }
            sleep(PROMISE).await;
        });
        program
    }

    /// Tells the log and the core that a program has stopped by itself.
    pub(super) fn report_exit(&self, actor: &ActorId, how: String) {
        warn!(%actor, cause = how, "stopped by itself");
        self.events.send(BackendEvent::Exited(actor.clone(), how));
    }

    /// Stops every program, refuses any further launch, and returns once all have ended.
    pub async fn shut_down(&self) {
        *self.is_open.lock() = false;
        let spare = self.spare.lock().take();
        join_all(spare.map(WaitingKeeper::dismiss)).await;
        join_all(self.programs().iter().map(|program| program.end())).await;
        join_all(self.strays.values().cloned()).await;
    }
}

/// Returns the name of an actor's folder, and the stem of its log. It has a prefix, so that nothing
/// else in the state folder is taken for an actor's.
pub fn file_name(actor: &ActorId) -> String {
    format!("@{}", actor.as_str().replace('/', "."))
}

/// Makes the state folder again whenever it has been deleted, and thaws any keeper that has been
/// frozen. A program blocks once its keeper stops reading its output.
async fn upkeep(programs: Weak<Programs>) {
    while let Some(programs) = programs.upgrade() {
        let _ = state::reoccupy(&programs.folder, &mut programs.lock.lock());
        for program in programs.programs().iter().filter(|one| one.paused_at().is_none()) {
            program.signal_keeper(Signal::CONT);
        }
        drop(programs);
        sleep(UPKEEP_INTERVAL).await;
    }
}
