//! The details of a client's request that go along with the work done for it. The server fills a
//! [`Trace`] for each call, and the core passes it to the backend, the logs and the history.

use std::{collections::BTreeMap, fmt, sync::Arc};

use rouse_proto::TRACE_HEADERS;

/// The headers and descriptions that tie a client's request to the work done for it. The default is
/// for work that no request caused.
#[derive(Clone, Debug, Default)]
pub struct Trace {
    headers: [Option<Arc<str>>; TRACE_HEADERS.len()],
    /// A description of the request for people, like `GET /notes`.
    pub origin: Option<Arc<str>>,
    /// The host that named the actor, if a host did.
    pub host: Option<Arc<str>>,
    /// The client's headers that the gateway passes on to a resume, if there are any.
    pub context: Option<Arc<RequestContext>>,
}

/// Request headers for the backend's resume call, by name. The values may be secrets, so `Debug`
/// prints only the names.
pub struct RequestContext(pub BTreeMap<String, String>);

impl fmt::Debug for RequestContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

impl Trace {
    /// Returns the value of one of the `TRACE_HEADERS`, if the request had that header.
    pub fn get(&self, header: &str) -> Option<&str> {
        self.headers[position(header)?].as_deref()
    }

    /// Sets one of the `TRACE_HEADERS`, or clears it if the value is empty. Any other header is
    /// ignored.
    pub fn set(&mut self, header: &str, value: &str) {
        if let Some(index) = position(header) {
            self.headers[index] = (!value.is_empty()).then(|| value.into());
        }
    }

    /// Returns the value of `x-request-id`, if the request had that header.
    pub fn request_id(&self) -> Option<&str> {
        self.get("x-request-id")
    }
}

fn position(header: &str) -> Option<usize> {
    TRACE_HEADERS.iter().position(|name| *name == header)
}
