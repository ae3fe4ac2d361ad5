//! This module carries a client's W3C trace context from its headers, through the coordinator's
//! spans, to the headers that the backend gets. The `Wake` handler calls [`from_headers`], and the
//! core calls [`enter`] through its observer.

use http::HeaderMap;
use opentelemetry::{
    propagation::{Extractor, Injector, TextMapPropagator},
    trace::TraceContextExt,
};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use rouse_core::Trace;
use rouse_proto::TRACE_HEADERS;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

/// Returns the trace context in a call's headers. The values are copied, so that they do not keep a
/// connection's read buffer alive.
pub fn from_headers(headers: &HeaderMap) -> Trace {
    let mut trace = Trace::default();
    for name in TRACE_HEADERS {
        if let Some(value) = headers.get(name).and_then(|value| value.to_str().ok()) {
            trace.set(name, value);
        }
    }
    trace
}

/// Makes `span` a child of `trace`, and returns the context to pass on to calls within that span.
/// When traces are not exported there is no span, and the client's own ids pass through.
pub fn enter(trace: &Trace, span: &Span) -> Trace {
    let mut carrier = Carrier(trace.clone());
    if !span.is_disabled() {
        let propagator = TraceContextPropagator::new();
        let _ = span.set_parent(propagator.extract_with_context(&Default::default(), &carrier));
        let context = span.context();
        if context.span().span_context().is_valid() {
            propagator.inject_context(&context, &mut carrier);
        }
    }
    carrier.0
}

/// A wrapper through which OpenTelemetry's propagator reads and writes a [`Trace`].
struct Carrier(Trace);

impl Extractor for Carrier {
    fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name)
    }

    fn keys(&self) -> Vec<&str> {
        TRACE_HEADERS.to_vec()
    }
}

impl Injector for Carrier {
    fn set(&mut self, name: &str, value: String) {
        self.0.set(name, &value);
    }
}
