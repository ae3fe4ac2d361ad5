//! One run of an actor's program, under its keeper.

use std::{
    collections::VecDeque,
    fs, io,
    net::SocketAddr,
    path::{Path, PathBuf},
    process::Stdio,
    sync::Arc,
    time::Instant,
};

use parking_lot::Mutex;
use rouse_proto::ActorId;
use rustix::process::{Pid, Signal, kill_process_group};
use serde::{Deserialize, Serialize};
use tokio::{io::AsyncWriteExt, process::Command, sync::watch};
use tracing::{info, warn};

use crate::{
    process::{
        Detached, Port,
        keeper::{EXIT_FILE, HUGE_PAGES, Orders, READY_FILE},
        tree,
    },
    state,
};

const KEPT_LINES: usize = 30;

pub type Output = Arc<Mutex<VecDeque<String>>>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Starting,
    Running(SocketAddr),
    Paused(SocketAddr),
    /// And why, if its start has failed.
    Stopping(Option<String>),
    Ended(String),
}

/// What the next coordinator needs, to adopt it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Saved {
    pub actor: ActorId,
    pub port: u16,
    /// A digest of what was run.
    pub recipe: String,
    pub phase: Phase,
}

pub struct Program {
    pub actor: ActorId,
    pub port: Port,
    pub recipe: String,
    pub output: Output,
    folder: PathBuf,
    keeper: Detached,
    phase: watch::Sender<Phase>,
    /// When it was last paused, and its processes.
    frozen: Mutex<(Instant, Vec<Pid>)>,
}

impl Program {
    pub fn launch(
        binary: &Path,
        folder: PathBuf,
        saved: Saved,
        port: Port,
        orders: &Orders,
    ) -> io::Result<Self> {
        let _ = fs::remove_dir_all(&folder);
        fs::create_dir(&folder)?;
        save(&folder, &saved)?;
        let (mut command, output) = (Command::new(binary), Output::default());
        command.arg("keep").arg(&folder).env(HUGE_PAGES, "0").stdin(Stdio::piped());
        let orders = serde_json::to_vec(orders)?;
        let (keeper, stdin) =
            Detached::spawn(&folder.join("keeper"), command, note_line(&saved.actor, &output))?;
        tokio::spawn(async move { stdin?.write_all(&orders).await.ok() });
        Ok(Self::new(folder, saved, port, keeper, output))
    }

    /// `None` if nothing runs there any more.
    pub fn adopt(folder: &Path) -> Option<Self> {
        let saved: Saved =
            serde_json::from_slice(&fs::read(folder.join("state.json")).ok()?).ok()?;
        let (output, port) = (Output::default(), Port::given(saved.port));
        let keeper = Detached::adopt(&folder.join("keeper"), note_line(&saved.actor, &output))?;
        let program = Self::new(folder.to_owned(), saved, port, keeper, output);
        // The last coordinator may have died between writing the phase down and acting on it.
        match program.phase() {
            Phase::Paused(_) => program.frozen.lock().1 = tree::freeze(program.keeper.pid),
            Phase::Stopping(_) => program.keeper.signal(Signal::TERM),
            _ => {}
        }
        Some(program)
    }

    fn new(folder: PathBuf, saved: Saved, port: Port, keeper: Detached, output: Output) -> Self {
        let Saved { actor, recipe, phase, .. } = saved;
        let (phase, frozen) = (watch::Sender::new(phase), Mutex::new((Instant::now(), Vec::new())));
        Self { actor, port, recipe, output, folder, keeper, phase, frozen }
    }

    pub fn phase(&self) -> Phase {
        self.phase.borrow().clone()
    }

    pub async fn until(&self, is_reached: fn(&Phase) -> bool) -> Phase {
        let _ = self.phase.subscribe().wait_for(is_reached).await;
        self.phase()
    }

    pub fn paused_at(&self) -> Option<Instant> {
        matches!(self.phase(), Phase::Paused(_)).then(|| self.frozen.lock().0)
    }

    pub fn note_ready(&self, address: SocketAddr) {
        let _ = fs::write(self.folder.join(READY_FILE), "");
        self.advance(|phase| (*phase == Phase::Starting).then_some(Phase::Running(address)));
    }

    pub fn pause(&self) {
        let pause = |phase: &Phase| match phase {
            Phase::Running(address) => Some(Phase::Paused(*address)),
            _ => None,
        };
        if self.advance(pause) {
            *self.frozen.lock() = (Instant::now(), tree::freeze(self.keeper.pid));
        }
    }

    pub fn unpause(&self) {
        self.advance(|phase| {
            let Phase::Paused(address) = phase else { return None };
            tree::signal(&self.frozen.lock().1, Signal::CONT);
            Some(Phase::Running(*address))
        });
    }

    /// `failure` is for a start that has come to nothing.
    pub fn stop(&self, failure: Option<String>) {
        let is_going = |phase: &Phase| !matches!(phase, Phase::Stopping(_) | Phase::Ended(_));
        if self.advance(|phase| is_going(phase).then_some(Phase::Stopping(failure))) {
            self.keeper.signal(Signal::TERM);
        }
    }

    /// Returns how it ended, once its folder is gone.
    pub async fn clean_up_after(&self) -> String {
        let keepers_end = self.keeper.until_ended().await;
        let how = fs::read_to_string(self.folder.join(EXIT_FILE)).unwrap_or_else(|_| {
            let _ = kill_process_group(self.keeper.pid, Signal::KILL);
            format!("the program's keeper {keepers_end}")
        });
        let _ = fs::remove_dir_all(&self.folder);
        how
    }

    /// Returns the phase that it was in.
    pub fn note_end(&self, how: &str) -> Phase {
        let how = match self.phase() {
            Phase::Stopping(Some(failure)) => failure,
            _ => how.to_owned(),
        };
        self.phase.send_replace(Phase::Ended(how))
    }

    fn advance(&self, next: impl FnOnce(&Phase) -> Option<Phase>) -> bool {
        self.phase.send_if_modified(|phase| {
            let Some(next) = next(phase) else { return false };
            let (actor, recipe) = (self.actor.clone(), self.recipe.clone());
            let saved = Saved { actor, port: self.port.number, recipe, phase: next };
            if let Err(error) = save(&self.folder, &saved) {
                warn!(actor = %self.actor, cause = %error, "cannot write in --state-dir");
            }
            *phase = saved.phase;
            true
        })
    }
}

fn save(folder: &Path, saved: &Saved) -> io::Result<()> {
    state::replace(&folder.join("state.json"), serde_json::to_vec(saved)?)
}

fn note_line(actor: &ActorId, output: &Output) -> impl FnMut(&str) + use<> {
    let (actor, output) = (actor.clone(), output.clone());
    move |line| {
        info!(%actor, line, "output");
        let mut kept = output.lock();
        if kept.len() == KEPT_LINES {
            kept.pop_front();
        }
        kept.push_back(line.to_owned());
    }
}
