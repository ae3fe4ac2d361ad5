//! Carries a client's trace from its headers, through spans, to the backend's.

use http::{HeaderMap, HeaderValue};
use opentelemetry::{
    propagation::{Extractor, Injector, TextMapPropagator},
    trace::TraceContextExt,
};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use rouse_core::Trace;
use rouse_proto::TRACE_HEADERS;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

/// The values are copied, so that they do not pin a connection's read buffer.
pub fn from_headers(headers: &HeaderMap) -> Trace {
    let mut trace = Trace::default();
    for name in TRACE_HEADERS {
        if let Some(value) = headers.get(name).and_then(|value| value.to_str().ok()) {
            trace.set(name, value);
        }
    }
    trace
}

pub fn add_to(trace: &Trace, headers: &mut HeaderMap) {
    for name in TRACE_HEADERS {
        if let Some(value) = trace.get(name).and_then(|value| HeaderValue::from_str(value).ok()) {
            headers.insert(name, value);
        }
    }
}

/// With no export there is no span, and the client's own ids pass through.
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
