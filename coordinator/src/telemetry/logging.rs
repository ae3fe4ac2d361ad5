//! This module sets up logs and trace export for `rouse serve` and `rouse doctor`. Both kinds of
//! output are handed to another thread, and what that thread cannot keep up with is dropped, so
//! neither ever delays a request.

use std::{
    io::{self, BufWriter, Stderr, Write},
    sync::mpsc,
    thread,
    time::Duration,
};

use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing::{Level, Metadata, warn};
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::{
    Layer,
    filter::{FilterExt, filter_fn},
    fmt,
    layer::SubscriberExt,
    util::SubscriberInitExt,
};

use super::{otlp::TraceExport, plain::PlainFormatter, repeats::RepeatFilter};

const BUFFERED_LINES: usize = 16_384;
/// The log's thread rests this long after each write, so that a busy replica wakes it for many lines
/// at once and not for each.
const LOG_PAUSE: Duration = Duration::from_millis(5);
/// A write of up to this many bytes to a pipe is never mixed with another process's.
const LONGEST_WRITE: usize = 4096;
const LAST_EXPORT_TIMEOUT: Duration = Duration::from_secs(1);

/// The format of log lines, which `--log-format` chooses.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
    /// For a person who is watching
    Plain,
}

/// A guard that flushes the logs and the traces when it is dropped.
pub struct LoggingGuard {
    traces: Option<SdkTracerProvider>,
    logs: Option<WorkerGuard>,
}

/// Standard error for the log's thread, which flushes it whenever it has no more lines.
struct BatchedStderr(BufWriter<Stderr>);

impl Write for BatchedStderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0.write(line)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush().map(|()| thread::sleep(LOG_PAUSE))
    }
}

/// Installs the process's global `tracing` subscriber, which logs to standard error and sends spans
/// to `export`. The caller keeps the guard until it exits. A second call fails.
pub fn start(format: LogFormat, level: Level, export: TraceExport) -> anyhow::Result<LoggingGuard> {
    let (writer, guard) = NonBlockingBuilder::default()
        .buffered_lines_limit(BUFFERED_LINES)
        .finish(BatchedStderr(BufWriter::with_capacity(LONGEST_WRITE, io::stderr())));
    let lines = fmt::layer().with_writer(writer).with_target(false);
    let lines = match format {
        LogFormat::Text => lines.boxed(),
        LogFormat::Plain => lines.event_format(PlainFormatter).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    let logged = filter_fn(move |what| what.is_event() && is_logged(what, level));

    let traces = if let TraceExport::To(traces) = &export { Some(traces.clone()) } else { None };
    let spans = traces.as_ref().map(|traces| {
        tracing_opentelemetry::layer()
            .with_tracer(traces.tracer("rouse"))
            .with_location(false)
            .with_threads(false)
            .with_tracked_inactivity(false)
            .with_filter(filter_fn(|what| what.is_span() && is_ours(what)))
    });
    let lines = lines.with_filter(logged.and(RepeatFilter::default()));
    // A layer's own filter only hides a span from that layer, and the span is made all the same. This
    // one keeps the spans and events that no layer wants from costing anything.
    let exports = spans.is_some();
    let wanted =
        filter_fn(
            move |what| {
                if what.is_span() { exports && is_ours(what) } else { is_logged(what, level) }
            },
        );
    tracing_subscriber::registry().with(lines).with(spans).with(wanted).try_init()?;
    if let TraceExport::Unusable(error) = export {
        warn!(cause = format!("{error:#}"), "traces are not exported");
    }
    Ok(LoggingGuard { traces, logs: Some(guard) })
}

fn is_ours(what: &Metadata) -> bool {
    what.target().starts_with("rouse")
}

/// Returns whether an event is logged under `--log-level`. Libraries are limited to warnings and
/// errors, because below that level they may print headers, and with them secrets.
fn is_logged(what: &Metadata, level: Level) -> bool {
    // kube's messages about a watch are dropped, since Rouse logs the same more briefly.
    !what.target().starts_with("kube_runtime")
        && *what.level() <= if is_ours(what) { level } else { level.min(Level::WARN) }
}

impl Drop for LoggingGuard {
    fn drop(&mut self) {
        if let Some(traces) = &self.traces {
            let _ = traces.shutdown_with_timeout(LAST_EXPORT_TIMEOUT);
        }
        flush(self.logs.take());
    }
}

/// Writes out buffered lines by dropping their writer's guard, and waits up to a second for that.
/// The guard is dropped on another thread, because it blocks for good if nobody reads the output.
pub fn flush(lines: Option<WorkerGuard>) {
    let (flushed, done) = mpsc::channel::<()>();
    thread::spawn(move || drop((lines, flushed)));
    let _ = done.recv_timeout(LAST_EXPORT_TIMEOUT);
}
