//! A process that outlives its parent's crash, and that the next parent can adopt.
//!
//! It writes to a named pipe, which it also holds open for reading, so its writes never fail for
//! want of a reader. The pipe has a writer for exactly as long as the process lives, which a
//! process id alone cannot show.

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

/// A longer one is split.
const LONGEST_LINE: u64 = 2000;

#[derive(Clone)]
pub struct Detached {
    pub pid: Pid,
    /// How it ended.
    end: watch::Receiver<Option<String>>,
}

impl Detached {
    /// Its files are `stem.out` and `stem.pid`.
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
        if let Err(error) = fs::write(stem.with_extension("pid"), pid.as_raw_pid().to_string()) {
            let _ = child.start_kill();
            return Err(error);
        }
        let stdin = child.stdin.take();
        Ok((Self::follow(pid, reader, Some(child), on_line)?, stdin))
    }

    /// `None` unless it still runs.
    pub fn adopt(stem: &Path, on_line: impl FnMut(&str) + Send + 'static) -> Option<Self> {
        let pid =
            Pid::from_raw(fs::read_to_string(stem.with_extension("pid")).ok()?.parse().ok()?)?;
        // A reader is told that no writer is left only once it has seen one.
        let (reader, _) = open_pipe(&stem.with_extension("out")).ok()?;
        let mut events = [PollFd::new(&reader, PollFlags::IN)];
        poll(&mut events, Some(&Timespec::default())).ok()?;
        let is_alive = !events[0].revents().contains(PollFlags::HUP);
        is_alive.then(|| Self::follow(pid, reader, None, on_line).ok())?
    }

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

    pub fn signal(&self, signal: Signal) {
        if self.end.borrow().is_none() {
            let _ = kill_process(self.pid, signal);
        }
    }

    /// Returns how, once all of its output has been read.
    pub async fn until_ended(&self) -> String {
        let mut end = self.end.clone();
        end.wait_for(Option::is_some).await.ok().and_then(|how| how.clone()).unwrap_or_default()
    }
}

fn open_pipe(path: &Path) -> io::Result<(File, File)> {
    let flags = OFlags::NONBLOCK.bits().cast_signed();
    let open = |writes| File::options().read(true).write(writes).custom_flags(flags).open(path);
    Ok((open(false)?, open(true)?))
}
