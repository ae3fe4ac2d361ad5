//! This module controls one run of an actor's program through its keeper process. Each change of
//! phase, up to the stop, is saved in the program's folder, so that the next coordinator can adopt
//! the program.

use std::{
    collections::VecDeque,
    fs, io,
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use rouse_catalog::ActorSpec;
use rouse_core::log::LogKind;
use rouse_proto::ActorId;
use rouse_system::{
    Detached, Port, ProcessTag,
    freezer::Freezer,
    keeper::{ENDING_FILE, Membership, Orders, READY_FILE},
    sockets::Socket,
    state,
    tree::Process,
};
use rustix::process::{Signal, getpid};
use serde::{Deserialize, Serialize};
use tokio::{sync::watch, time::Instant};
use tracing::{info, warn};

use super::waiting_keeper::WaitingKeeper;

const KEPT_LINES: usize = 30;
const STATE_FILE: &str = "state.json";
/// The file that shows that the program's keeper is not the one that started it.
const TAKEN_OVER_FILE: &str = "taken-over";

/// The last `KEPT_LINES` lines that a program has written, oldest first.
pub type RecentOutput = Arc<Mutex<VecDeque<String>>>;

/// The stage that a program has reached. It is stored in `state.json`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProgramPhase {
    /// The program has not passed its ready check yet, or has stopped listening since it did.
    Starting,
    /// The program has been found ready at this address.
    Running(SocketAddr),
    /// The program's processes are frozen, and it will serve at this address again.
    Paused(SocketAddr),
    /// The program has been told to end. The text says why, if the reason is a failed start.
    Stopping(Option<String>),
    /// The program has ended. The text says why its start has failed, if it has.
    Ended(Option<String>),
}

/// The content of a program's `state.json`, which is what the next coordinator needs to adopt it.
#[derive(Clone, Serialize, Deserialize)]
pub struct SavedProgram {
    pub actor: ActorId,
    pub port: u16,
    /// The `launch_digest` of what was run.
    pub recipe: String,
    pub phase: ProgramPhase,
}

impl SavedProgram {
    /// Reads what an earlier coordinator has saved in a program's folder.
    pub fn read(folder: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(folder.join(STATE_FILE)).ok()?).ok()
    }

    fn write(&self, folder: &Path) -> io::Result<()> {
        state::replace(&folder.join(STATE_FILE), serde_json::to_vec(self)?)
    }
}

/// What is known of a program's way to being ready.
#[derive(Clone)]
pub struct Readiness {
    /// When the program last became `Starting`.
    pub since: Instant,
    /// What the last probe found wrong, or `None` if nothing listened on the program's port.
    pub obstacle: Option<String>,
    /// How long the program's first start took, or `None` if it has never been ready.
    pub first_took: Option<Duration>,
    /// The listening socket that was last found to be the program's.
    pub listener: Option<Socket>,
}

/// One run of an actor's program, from its launch to its end.
pub struct Program {
    pub actor: ActorId,
    /// The port that the program was told to listen on, with any reservation of it.
    pub port: Port,
    /// The digest of what was run, which shows whether the actor's settings have changed since.
    pub launch_digest: String,
    pub output: RecentOutput,
    pub tag: ProcessTag,
    pub folder: PathBuf,
    pub readiness: Mutex<Readiness>,
    /// The actor's settings when the file last listed it, once they have been looked at.
    pub last_spec: Mutex<Option<Arc<ActorSpec>>>,
    keeper: Mutex<KeeperState>,
    phase: watch::Sender<ProgramPhase>,
    /// The lock that is held while the program's folder is written, so that an older phase never
    /// replaces a newer one.
    saving: Mutex<()>,
    /// The last pause, which is `None` if there has been none.
    pause: Mutex<Option<Pause>>,
}

#[derive(Default)]
struct KeeperState {
    /// The keeper's process. There is none if it was found dead and has not been replaced yet.
    process: Option<Detached>,
    is_taken_over: bool,
    /// The stop timeout that the keeper was given, which is zero if an earlier coordinator gave it.
    stop_timeout: Duration,
}

struct Pause {
    since: Instant,
    freezer: Freezer,
    /// The processes that may have got SIGSTOP, because the cgroup freezer could not hold them.
    stopped: Vec<Process>,
}

impl Program {
    /// Has a keeper that waits in `folder` start the program as `orders` say.
    pub fn launch(
        keeper: WaitingKeeper,
        folder: PathBuf,
        saved: SavedProgram,
        port: Port,
        orders: Orders,
    ) -> io::Result<Self> {
        saved.write(&folder)?;
        let program = Self::new(folder, saved, port, orders.tag);
        program.hand_to(keeper, orders).map(|()| program)
    }

    /// Takes over the program that an earlier coordinator left in `folder`, whether or not its
    /// keeper still runs.
    pub fn adopt(folder: PathBuf, saved: SavedProgram, tag: ProcessTag) -> Self {
        let port = Port::given(saved.port);
        let program = Self::new(folder, saved, port, tag);
        let process = Detached::adopt(&program.folder.join("keeper"), program.line_recorder());
        let is_taken_over = process.is_none() || program.folder.join(TAKEN_OVER_FILE).exists();
        *program.keeper.lock() = KeeperState { process, is_taken_over, ..KeeperState::default() };
        // The last coordinator may have died between writing the phase down and acting on it.
        match program.phase() {
            ProgramPhase::Paused(_) => {
                program.freeze();
                // That coordinator may have used SIGSTOP where this one has a cgroup.
                let all = program.membership().processes();
                program.pause.lock().iter_mut().for_each(|pause| pause.stopped = all.clone());
            }
            ProgramPhase::Stopping(_) => program.tell_keeper_to_stop(),
            _ => {}
        }
        program
    }

    fn new(folder: PathBuf, saved: SavedProgram, port: Port, tag: ProcessTag) -> Self {
        let SavedProgram { actor, recipe, phase, .. } = saved;
        let first_took = (phase != ProgramPhase::Starting).then_some(Duration::ZERO);
        let readiness =
            Readiness { since: Instant::now(), obstacle: None, first_took, listener: None };
        Self {
            actor,
            port,
            launch_digest: recipe,
            output: RecentOutput::default(),
            tag,
            folder,
            readiness: Mutex::new(readiness),
            last_spec: Mutex::default(),
            keeper: Mutex::default(),
            phase: watch::Sender::new(phase),
            saving: Mutex::default(),
            pause: Mutex::default(),
        }
    }

    /// Runs `binary` as a keeper that takes the program over from one that has died. The orders must
    /// have no invocation.
    pub fn replace_keeper(&self, binary: &Path, orders: Orders) -> io::Result<()> {
        state::make_private(&self.folder)?;
        fs::write(self.folder.join(TAKEN_OVER_FILE), "")?;
        self.hand_to(WaitingKeeper::start(binary, self.folder.clone())?, orders)
    }

    fn hand_to(&self, keeper: WaitingKeeper, orders: Orders) -> io::Result<()> {
        let (is_taken_over, stop_timeout) = (orders.invocation.is_none(), orders.stop_timeout);
        let process = Some(keeper.give_orders(orders, self.line_recorder())?);
        *self.keeper.lock() = KeeperState { process, is_taken_over, stop_timeout };
        Ok(())
    }

    /// Returns the program's keeper, unless that was found dead.
    pub fn keeper(&self) -> Option<Detached> {
        self.keeper.lock().process.clone()
    }

    /// Notes that the keeper has died, so that the program's processes are found by their tag.
    pub fn forget_keeper(&self) {
        *self.keeper.lock() = KeeperState { is_taken_over: true, ..KeeperState::default() };
    }

    /// Returns the stop timeout that this coordinator has given the keeper, or else zero.
    pub fn keepers_stop_timeout(&self) -> Duration {
        self.keeper.lock().stop_timeout
    }

    /// Sends a signal to the keeper, if there is one.
    pub fn signal_keeper(&self, signal: Signal) {
        self.keeper().inspect(|keeper| keeper.signal(signal));
    }

    /// Returns what makes a process one of the program's.
    pub fn membership(&self) -> Membership {
        let KeeperState { process, is_taken_over, .. } = &*self.keeper.lock();
        let keeper = process.as_ref().map_or_else(getpid, |process| process.pid);
        Membership { keeper, tag: self.tag, is_taken_over: *is_taken_over }
    }

    /// Returns the program's current phase.
    pub fn phase(&self) -> ProgramPhase {
        self.phase.borrow().clone()
    }

    /// Waits until the phase satisfies `is_reached`, and returns the latest phase, which may be a
    /// later one.
    pub async fn until(&self, is_reached: fn(&ProgramPhase) -> bool) -> ProgramPhase {
        let _ = self.phase.subscribe().wait_for(is_reached).await;
        self.phase()
    }

    /// Returns when the program was paused, or `None` if it is not paused.
    pub fn paused_at(&self) -> Option<Instant> {
        let since = || self.pause.lock().as_ref().map_or_else(Instant::now, |pause| pause.since);
        matches!(self.phase(), ProgramPhase::Paused(_)).then(since)
    }

    /// Returns how the program has ended, if its keeper is still stopping what it has left behind.
    pub fn ending(&self) -> Option<String> {
        fs::read_to_string(self.folder.join(ENDING_FILE)).ok()
    }

    /// Moves a starting program to `Running`, and leaves a file that tells its keeper that it has
    /// been ready. Requests do not wait for the disk, since a coordinator that finds the old phase
    /// there only probes the program again.
    pub fn mark_ready(self: &Arc<Self>, address: SocketAddr) {
        {
            let readiness = &mut *self.readiness.lock();
            readiness.first_took.get_or_insert(readiness.since.elapsed());
        }
        let running = ProgramPhase::Running(address);
        self.phase.send_if_modified(|phase| {
            (*phase == ProgramPhase::Starting).then(|| *phase = running.clone()).is_some()
        });
        let this = self.clone();
        tokio::task::spawn_blocking(move || {
            let _saving = this.saving.lock();
            if !matches!(this.phase(), ProgramPhase::Ended(_)) {
                let _ = fs::write(this.folder.join(READY_FILE), "");
                this.save(this.phase());
            }
        });
    }

    /// Moves a running program back to `Starting`, and returns whether it was running.
    pub fn mark_unready(&self) -> bool {
        self.advance(|phase| {
            let ProgramPhase::Running(_) = phase else { return None };
            let readiness = &mut *self.readiness.lock();
            (readiness.since, readiness.obstacle) = (Instant::now(), None);
            Some(ProgramPhase::Starting)
        })
    }

    /// Freezes the program's processes if it is running, and otherwise does nothing. It blocks for
    /// as long as the kernel takes to move them into a cgroup.
    pub fn pause(&self) {
        let pause = |phase: &ProgramPhase| match phase {
            ProgramPhase::Running(address) => Some(ProgramPhase::Paused(*address)),
            _ => None,
        };
        if self.advance(pause) {
            self.freeze();
        }
    }

    fn freeze(&self) {
        let membership = self.membership();
        let freezer = Freezer::of(membership.keeper, self.tag);
        let stopped = freezer.freeze(|| membership.processes());
        *self.pause.lock() = Some(Pause { since: Instant::now(), freezer, stopped });
        // A stop that began meanwhile has found nothing to thaw.
        if !matches!(self.phase(), ProgramPhase::Paused(_)) {
            self.thaw();
        }
    }

    fn thaw(&self) {
        if let Some(Pause { freezer, stopped, .. }) = &mut *self.pause.lock() {
            freezer.thaw(&std::mem::take(stopped));
        }
    }

    /// Lets the program's processes continue if it is paused, and otherwise does nothing.
    pub fn unpause(&self) {
        self.advance(|phase| {
            let ProgramPhase::Paused(address) = phase else { return None };
            self.thaw();
            Some(ProgramPhase::Running(*address))
        });
    }

    /// Tells the keeper to end the program if `is_due` accepts its phase, and returns whether it
    /// did. `failure` is the cause to report, if the program's start has failed.
    pub fn stop_if(&self, is_due: fn(&ProgramPhase) -> bool, failure: Option<String>) -> bool {
        let stops = self.advance(|phase| {
            let is_going = !matches!(phase, ProgramPhase::Stopping(_) | ProgramPhase::Ended(_));
            (is_going && is_due(phase)).then_some(ProgramPhase::Stopping(failure))
        });
        stops.then(|| self.tell_keeper_to_stop()).is_some()
    }

    /// Stops the program, and returns once nothing of it is left.
    pub async fn end(&self) {
        self.stop_if(|_| true, None);
        self.until(|phase| matches!(phase, ProgramPhase::Ended(_))).await;
    }

    fn tell_keeper_to_stop(&self) {
        self.thaw();
        self.signal_keeper(Signal::TERM);
        self.signal_keeper(Signal::CONT);
    }

    /// Removes the folder and the cgroup of a program that has ended.
    pub fn clean_up(&self) {
        self.thaw();
        self.pause.lock().as_ref().inspect(|pause| pause.freezer.remove());
        let _saving = self.saving.lock();
        let _ = fs::remove_dir_all(&self.folder);
    }

    /// Moves the program to `Ended`, and returns whether it has ended by itself after it was ready.
    /// If it was never ready, `how` is the cause of its failed start.
    pub fn mark_ended(&self, how: &str) -> bool {
        let _saving = self.saving.lock();
        let (phase, was_ready) = (self.phase(), self.readiness.lock().first_took.is_some());
        let failure = match &phase {
            ProgramPhase::Stopping(failure) => failure.clone(),
            _ => (!was_ready).then(|| how.to_owned()),
        };
        self.phase.send_replace(ProgramPhase::Ended(failure));
        was_ready && !matches!(phase, ProgramPhase::Stopping(_))
    }

    /// Moves to the phase that `next` returns, if any, and saves it. The result says whether the
    /// phase changed.
    fn advance(&self, next: impl FnOnce(&ProgramPhase) -> Option<ProgramPhase>) -> bool {
        let _saving = self.saving.lock();
        self.phase.send_if_modified(|phase| {
            let Some(next) = next(phase) else { return false };
            self.save(next.clone());
            *phase = next;
            true
        })
    }

    fn save(&self, phase: ProgramPhase) {
        let (actor, recipe) = (self.actor.clone(), self.launch_digest.clone());
        let saved = SavedProgram { actor, port: self.port.number, recipe, phase };
        // With an old phase on disk, the next coordinator could send requests to a frozen program.
        // With none, it stops the program.
        if let Err(error) = saved.write(&self.folder)
            && fs::remove_file(self.folder.join(STATE_FILE)).is_ok()
        {
            warn!(actor = %self.actor, cause = %error, "cannot write in --state-dir");
        }
    }

    /// Returns a callback that logs each line of the program's output, and keeps the last ones.
    fn line_recorder(&self) -> impl FnMut(&str) + use<> {
        let (actor, output) = (self.actor.clone(), self.output.clone());
        move |line| {
            info!(name: LogKind::Output.name(), %actor, line, "output");
            let mut kept = output.lock();
            if kept.len() == KEPT_LINES {
                kept.pop_front();
            }
            kept.push_back(line.to_owned());
        }
    }
}
