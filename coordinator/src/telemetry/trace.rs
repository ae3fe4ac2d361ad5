//! The ids that tie a client's request to the work done for it.

use std::sync::Arc;

use http::{HeaderMap, HeaderValue};
use opentelemetry::{
    propagation::{Extractor, Injector, TextMapPropagator},
    trace::TraceContextExt,
};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use rouse_proto::TRACE_HEADERS;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

type Values = [Option<Arc<str>>; TRACE_HEADERS.len()];

/// The values of `TRACE_HEADERS`, copied so that they do not pin a connection's read buffer.
#[derive(Clone, Debug, Default)]
pub struct Trace(Values);

impl Trace {
    pub fn from_headers(headers: &HeaderMap) -> Self {
        Self(TRACE_HEADERS.map(|name| Some(headers.get(name)?.to_str().ok()?.into())))
    }

    pub fn request_id(&self) -> Option<&str> {
        self.get("x-request-id")
    }

    pub fn add_to(&self, headers: &mut HeaderMap) {
        for (name, value) in TRACE_HEADERS.into_iter().zip(&self.0) {
            if let Some(value) = value.as_deref().and_then(|v| HeaderValue::from_str(v).ok()) {
                headers.insert(name, value);
            }
        }
    }

    /// Puts the span under this trace, and returns the trace for work under the span.
    /// With no export there is no span, and the client's own ids pass through.
    pub fn enter(&self, span: &Span) -> Self {
        let mut inner = self.clone();
        if !span.is_disabled() {
            let propagator = TraceContextPropagator::new();
            let _ = span.set_parent(propagator.extract_with_context(&Default::default(), self));
            let context = span.context();
            if context.span().span_context().is_valid() {
                propagator.inject_context(&context, &mut inner);
            }
        }
        inner
    }
}

fn position(name: &str) -> Option<usize> {
    TRACE_HEADERS.iter().position(|header| *header == name)
}

impl Extractor for Trace {
    fn get(&self, name: &str) -> Option<&str> {
        self.0[position(name)?].as_deref()
    }

    fn keys(&self) -> Vec<&str> {
        TRACE_HEADERS.to_vec()
    }
}

impl Injector for Trace {
    fn set(&mut self, name: &str, value: String) {
        if let Some(index) = position(name) {
            self.0[index] = (!value.is_empty()).then(|| value.into());
        }
    }
}
