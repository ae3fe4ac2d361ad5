//! This module starts a process that outlives its parent's crash, and that the next parent can
//! adopt. `rouse run` starts Envoy and the coordinator this way, and the command backend starts its
//! keepers this way.
//!
//! The process writes to a named pipe, which it also holds open for reading, so its writes never
//! fail for want of a reader. The pipe has a writer for exactly as long as the process lives, which
//! a process id alone cannot show.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::{CWD, Mode, OFlags, mkfifoat},
    process::{Pid, Signal, kill_process},
};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    net::unix::pipe,
    process::{Child, ChildStdin, Command},
    sync::watch,
};

use super::describe_exit;

/// The most bytes in one line of output. A longer line is split.
const LONGEST_LINE: u64 = 2000;

/// A handle to a process that was started or adopted. Dropping it leaves the process running.
#[derive(Clone)]
pub struct Detached {
    /// The process's id, which may belong to another process once this one has ended.
    pub pid: Pid,
    /// The text that says how the process ended, or `None` while it runs.
    end: watch::Receiver<Option<String>>,
}

impl Detached {
    /// Starts `command`, and calls `on_line` with each line of its standard output and error. The
    /// pipe is the file `STEM.out`, and the process id is written to `STEM.pid`. The process's
    /// standard input is returned too, if `command` has it piped.
    pub fn spawn(
        stem: &Path,
        mut command: Command,
        on_line: impl FnMut(&str) + Send + 'static,
    ) -> io::Result<(Self, Option<ChildStdin>)> {
        let path = stem.with_extension("out");
        let _ = fs::remove_file(&path);
        let _ = fs::remove_file(stem.with_extension("pid"));
        mkfifoat(CWD, &path, Mode::RUSR | Mode::WUSR)?;
        let (reader, writer) = open_pipe(&path)?;
        let mut child = command.stdout(writer.try_clone()?).stderr(writer).spawn()?;
        let pid = child.id().and_then(|id| Pid::from_raw(id.cast_signed()));
        let pid = pid.ok_or_else(|| io::Error::other("it has no id"))?;
        // Without the file, as on a full disk, the process runs and only cannot be adopted.
        let _ = fs::write(stem.with_extension("pid"), pid.as_raw_pid().to_string());
        let stdin = child.stdin.take();
        Ok((Self::follow(pid, reader, Some(child), on_line)?, stdin))
    }

    /// Takes over the process that an earlier parent started with the same `stem`, and calls
    /// `on_line` with each line of its output. Returns `None` unless that process still runs.
    pub fn adopt(stem: &Path, on_line: impl FnMut(&str) + Send + 'static) -> Option<Self> {
        let pid =
            Pid::from_raw(fs::read_to_string(stem.with_extension("pid")).ok()?.parse().ok()?)?;
        // A writer is opened and dropped here, because the kernel tells a reader that no writer is
        // left only once that reader has seen one.
        let (reader, _) = open_pipe(&stem.with_extension("out")).ok()?;
        let mut events = [PollFd::new(&reader, PollFlags::IN)];
        poll(&mut events, Some(&Timespec::default())).ok()?;
        let is_alive = !events[0].revents().contains(PollFlags::HUP);
        is_alive.then(|| Self::follow(pid, reader, None, on_line).ok())?
    }

    /// Spawns the task that reads the process's output, and then records how the process ended.
    fn follow(
        pid: Pid,
        reader: File,
        child: Option<Child>,
        mut on_line: impl FnMut(&str) + Send + 'static,
    ) -> io::Result<Self> {
        let mut output = BufReader::new(pipe::Receiver::from_file(reader)?);
        let (ended, end) = watch::channel(None);
        tokio::spawn(async move {
            let mut line = Vec::new();
            while let Ok(1..) = (&mut output).take(LONGEST_LINE).read_until(b'\n', &mut line).await
            {
                on_line(String::from_utf8_lossy(&line).trim_end());
                line.clear();
            }
            let status = match child {
                Some(mut child) => child.wait().await.ok(),
                None => None,
            };
            ended.send_replace(Some(status.map_or("ended".into(), describe_exit)));
        });
        Ok(Self { pid, end })
    }

    /// Returns whether the process is known to have ended.
    pub fn has_ended(&self) -> bool {
        self.end.borrow().is_some()
    }

    /// Sends a signal to the process, unless it is known to have ended.
    pub fn signal(&self, signal: Signal) {
        if !self.has_ended() {
            let _ = kill_process(self.pid, signal);
        }
    }

    /// Waits until the process has ended and all of its output has been read, and returns how it
    /// ended. For an adopted process the exit status is unknown, and the text is only `ended`.
    pub async fn until_ended(&self) -> String {
        let mut end = self.end.clone();
        end.wait_for(Option::is_some).await.ok().and_then(|how| how.clone()).unwrap_or_default()
    }
}

/// Opens a named pipe twice without blocking: once to read, and once to read and write.
fn open_pipe(path: &Path) -> io::Result<(File, File)> {
    let flags = OFlags::NONBLOCK.bits().cast_signed();
    let open = |writes| File::options().read(true).write(writes).custom_flags(flags).open(path);
    Ok((open(false)?, open(true)?))
}
