//! Sets up logs and trace export. Both hand their output to another thread and drop what it
//! cannot keep up with, so neither ever delays a request.

use std::{sync::mpsc, thread, time::Duration};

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

use super::{otlp::Export, plain::Plain, repeats::Repeats};

const BUFFERED_LINES: usize = 16_384;
const LAST_EXPORT_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
    /// For a person who is watching
    Plain,
}

/// Flushes both when it is dropped.
pub struct Output {
    traces: Option<SdkTracerProvider>,
    logs: Option<WorkerGuard>,
}

pub fn start(format: Format, level: Level, export: Export) -> anyhow::Result<Output> {
    let (writer, guard) = NonBlockingBuilder::default()
        .buffered_lines_limit(BUFFERED_LINES)
        .finish(std::io::stderr());
    let lines = fmt::layer().with_writer(writer).with_target(false);
    let lines = match format {
        Format::Text => lines.boxed(),
        Format::Plain => lines.event_format(Plain).boxed(),
        Format::Json => lines.json().flatten_event(true).boxed(),
    };
    let logged = filter_fn(move |what| what.is_event() && is_logged(what, level));

    let traces = if let Export::To(traces) = &export { Some(traces.clone()) } else { None };
    let spans = traces.as_ref().map(|traces| {
        tracing_opentelemetry::layer()
            .with_tracer(traces.tracer("rouse"))
            .with_location(false)
            .with_threads(false)
            .with_tracked_inactivity(false)
            .with_filter(filter_fn(|what| what.is_span() && is_ours(what)))
    });
    let lines = lines.with_filter(logged.and(Repeats::default()));
    tracing_subscriber::registry().with(lines).with(spans).try_init()?;
    if let Export::Unusable(error) = export {
        warn!(cause = format!("{error:#}"), "traces are not exported");
    }
    Ok(Output { traces, logs: Some(guard) })
}

fn is_ours(what: &Metadata) -> bool {
    what.target().starts_with("rouse")
}

/// Libraries may print headers, and with them secrets, below the level of a warning.
fn is_logged(what: &Metadata, level: Level) -> bool {
    // Rouse says the same of a watch, and more briefly.
    !what.target().starts_with("kube_runtime")
        && *what.level() <= if is_ours(what) { level } else { level.min(Level::WARN) }
}

impl Drop for Output {
    fn drop(&mut self) {
        if let Some(traces) = &self.traces {
            let _ = traces.shutdown_with_timeout(LAST_EXPORT_TIMEOUT);
        }
        flush(self.logs.take());
    }
}

/// On a thread, because the guard blocks for good if nobody reads the output.
pub fn flush(lines: Option<WorkerGuard>) {
    let (flushed, done) = mpsc::channel::<()>();
    thread::spawn(move || drop((lines, flushed)));
    let _ = done.recv_timeout(LAST_EXPORT_TIMEOUT);
}
