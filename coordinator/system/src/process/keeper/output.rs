//! This module gives a program its standard streams, and copies what it writes to its log and to
//! the keeper's own output, which the coordinator reads.
//!
//! The streams are named pipes that the program has open for both reading and writing. So its input
//! never ends and its writes never fail, even if the keeper dies, and the next keeper can read on.

use std::{
    fs::File,
    io::{self, Read, Write},
    os::unix::fs::fchown,
    path::{Path, PathBuf},
    process::Command,
    sync::mpsc,
    thread::{self, JoinHandle},
    time::Duration,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::{CWD, Mode, mkfifoat},
    stdio::stdout,
};
use tokio::time::timeout;

use crate::{Account, log_file::LogWriter};

const INPUT_PIPE: &str = "input";
const OUTPUT_PIPE: &str = "output";
/// The pause for each line of output. It slows output to 10,000 lines a second, so that a program
/// cannot overload the coordinator or the disk.
const TIME_PER_LINE: Duration = Duration::from_micros(100);
/// The number of bytes that count as one line in the rate limit, when lines are longer.
const BYTES_PER_LINE: usize = 200;
/// How long the keeper waits for room in its own output pipe. After this, the output goes only to
/// the log.
const READER_TIMEOUT: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
/// How long the last output may take to be copied, once the program has ended.
const LAST_OUTPUT_TIME: Duration = Duration::from_millis(500);

/// The keeper's two ends of a program's output pipe.
pub struct OutputPipe {
    reader: File,
    writer: File,
}

/// The thread that copies a program's output. It is missing if the pipe could not be opened.
pub struct Output(Option<Copying>);

struct Copying {
    writer: File,
    thread: JoinHandle<()>,
    /// Dropping this lifts the limit on the rate.
    limits_rate: mpsc::Sender<()>,
}

/// Makes the pipes in `folder`, and connects a command's streams to them. They are given to
/// `account`, since a program may open `/dev/stdout` again.
pub fn connect(
    folder: &Path,
    account: Option<&Account>,
    command: &mut Command,
) -> io::Result<OutputPipe> {
    let make = |name| {
        mkfifoat(CWD, folder.join(name), Mode::RUSR | Mode::WUSR)?;
        let pipe = open_both_ways(&folder.join(name))?;
        account.map(|account| fchown(&pipe, Some(account.uid), None)).transpose()?;
        io::Result::Ok(pipe)
    };
    let (input, writer) = (make(INPUT_PIPE)?, make(OUTPUT_PIPE)?);
    command.stdin(input).stdout(writer.try_clone()?).stderr(writer.try_clone()?);
    Ok(OutputPipe { reader: File::open(folder.join(OUTPUT_PIPE))?, writer })
}

fn open_both_ways(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).open(path)
}

impl Output {
    /// Starts copying from the pipe.
    pub fn start(OutputPipe { reader, writer }: OutputPipe, log: Option<PathBuf>) -> Self {
        let (limits_rate, is_lifted) = mpsc::channel();
        let pause = move |time| _ = is_lifted.recv_timeout(time);
        let thread = thread::spawn(move || copy(reader, log.map(LogWriter::new), pause));
        Self(Some(Copying { writer, thread, limits_rate }))
    }

    /// Starts copying from the pipe that an earlier keeper has made in `folder`.
    pub fn take_over(folder: &Path, log: Option<PathBuf>) -> Self {
        let path = folder.join(OUTPUT_PIPE);
        let pipe = open_both_ways(&path)
            .and_then(|writer| Ok(OutputPipe { reader: File::open(&path)?, writer }));
        pipe.map_or(Self(None), |pipe| Self::start(pipe, log))
    }

    /// Returns whether the program's output is being read.
    pub fn is_read(&self) -> bool {
        self.0.is_some()
    }

    /// Sends the output of another command to the same place as the program's.
    pub fn connect_too(&self, command: &mut Command) {
        let stream = || self.0.as_ref().and_then(|own| own.writer.try_clone().ok());
        let stream = || stream().map_or_else(std::process::Stdio::null, Into::into);
        command.stdout(stream()).stderr(stream());
    }

    /// Adds a line of the keeper's own to the program's output. The keeper never waits long for
    /// room in the pipe, which a program that writes without end keeps full.
    pub fn say(&self, line: &str) {
        if let Some(mut writer) = self.0.as_ref().and_then(|own| own.writer.try_clone().ok()) {
            let (line, (written, wait)) = (format!("{line}\n"), mpsc::channel::<()>());
            thread::spawn(move || drop((writer.write_all(line.as_bytes()), written)));
            let _ = wait.recv_timeout(LAST_OUTPUT_TIME);
        }
    }

    /// Waits for the last output to be copied, once the program has ended.
    pub async fn finish(self) {
        let Some(Copying { writer, thread, limits_rate }) = self.0 else { return };
        drop((writer, limits_rate));
        let _ = timeout(LAST_OUTPUT_TIME, tokio::task::spawn_blocking(move || thread.join())).await;
    }
}

/// Copies output until the pipe has no writer left, and calls `pause` after each chunk to limit its
/// rate.
fn copy(mut output: File, mut log: Option<LogWriter>, pause: impl Fn(Duration)) {
    let (mut buffer, mut last_byte, mut wait) = ([0; 4096], b'\n', READER_TIMEOUT);
    while let Ok(size @ 1..) = output.read(&mut buffer) {
        let chunk = &buffer[..size];
        log.iter_mut().for_each(|log| log.append(chunk));
        let _ = poll(&mut [PollFd::new(&stdout(), PollFlags::OUT)], Some(&wait));
        // While no coordinator reads, the program is not made to wait for one again and again.
        let is_taken = rustix::io::write(stdout(), chunk).is_ok();
        wait = if is_taken { READER_TIMEOUT } else { Timespec::default() };
        last_byte = chunk[size - 1];
        let lines = chunk.iter().filter(|byte| **byte == b'\n').count().max(size / BYTES_PER_LINE);
        pause(TIME_PER_LINE * lines as u32);
    }
    // The next run's output begins on a line of its own.
    if let Some(mut log) = log.filter(|_| last_byte != b'\n') {
        log.append(b"\n");
    }
}
