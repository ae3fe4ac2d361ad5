//! This module starts a keeper that waits for its orders. `table` keeps one ahead of the next start,
//! because loading Rouse's binary would otherwise be the largest part of what Rouse adds to a start.

use std::{
    fs, io,
    path::{Path, PathBuf},
    process::Stdio,
    sync::Arc,
};

use parking_lot::Mutex;
use rouse_system::{
    Detached,
    keeper::{HUGE_PAGES, Orders},
    tree::Process,
};
use rustix::process::Signal;
use tokio::{
    io::AsyncWriteExt,
    process::{ChildStdin, Command},
};

type LineHandler = Box<dyn FnMut(&str) + Send>;

/// A keeper that has no program yet. It exits if this is dropped, or if the coordinator dies.
pub struct WaitingKeeper {
    folder: PathBuf,
    process: Detached,
    input: Option<ChildStdin>,
    /// The handler of the keeper's output, once it is known whose output that is.
    on_line: Arc<Mutex<Option<LineHandler>>>,
}

impl WaitingKeeper {
    /// Runs `binary` as a keeper, with its pipe and its process id in `folder`.
    pub fn start(binary: &Path, folder: PathBuf) -> io::Result<Self> {
        let on_line = Arc::<Mutex<Option<LineHandler>>>::default();
        let handler = on_line.clone();
        let pass_on = move |line: &str| handler.lock().iter_mut().for_each(|handle| handle(line));
        let command = keeper_command(binary, &folder);
        let (process, input) = Detached::spawn(&folder.join("keeper"), command, pass_on)?;
        Ok(Self { folder, process, input, on_line })
    }

    /// Starts a keeper in a folder that is made afresh.
    pub fn start_afresh(binary: &Path, folder: PathBuf) -> io::Result<Self> {
        let _ = fs::remove_dir_all(&folder);
        fs::create_dir(&folder)?;
        Self::start(binary, folder)
    }

    /// Renames the keeper's folder to a program's. Returns `None` if the keeper or its folder has gone.
    pub fn move_to(self, folder: &Path) -> Option<Self> {
        Process::read(self.process.pid).filter(|_| !self.process.has_ended())?;
        let _ = fs::remove_dir_all(folder);
        fs::rename(&self.folder, folder).ok()?;
        // Somebody may have frozen the keeper while it waited.
        self.process.signal(Signal::CONT);
        Some(Self { folder: folder.into(), ..self })
    }

    /// Sends the keeper its orders, and calls `on_line` with each line of its output from now on.
    pub fn give_orders(
        self,
        orders: Orders,
        on_line: impl FnMut(&str) + Send + 'static,
    ) -> io::Result<Detached> {
        let json = serde_json::to_vec(&Orders { folder: Some(self.folder), ..orders })?;
        *self.on_line.lock() = Some(Box::new(on_line));
        tokio::spawn(async move { self.input?.write_all(&json).await.ok() });
        Ok(self.process)
    }

    /// Ends the keeper, and removes its folder.
    pub async fn dismiss(self) {
        self.process.signal(Signal::KILL);
        self.process.until_ended().await;
        let _ = fs::remove_dir_all(self.folder);
    }
}

/// Returns the command that runs `binary` as a keeper, which then waits for its orders.
pub fn keeper_command(binary: &Path, folder: &Path) -> Command {
    let mut command = Command::new(binary);
    command.arg("keep").arg(folder).env(HUGE_PAGES, "0").stdin(Stdio::piped());
    command
}
