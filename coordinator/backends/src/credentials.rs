//! This module holds what the HTTP and Substrate backends need to connect to their server and prove
//! who Rouse is. `BackendConfig::credentials` builds it from the flags.

use std::sync::Arc;

use http::{HeaderMap, HeaderValue, header::AUTHORIZATION};
use rouse_core::Trace;
use rouse_proto::TRACE_HEADERS;
use rouse_system::{BearerToken, Dialer, FlagFile};

/// The TLS settings and the bearer token for one backend.
#[derive(Clone)]
pub struct Credentials {
    /// Opens connections to the backend, with TLS if that is configured.
    pub dialer: Dialer,
    token: Option<Arc<BearerToken>>,
}

impl Credentials {
    /// Creates the credentials, and fails if the token file is given and cannot be loaded.
    pub fn new(dialer: Dialer, token_file: Option<FlagFile>) -> anyhow::Result<Self> {
        let token = token_file.map(BearerToken::load);
        Ok(Self { dialer, token: token.transpose()?.map(Arc::new) })
    }

    /// Returns whether calls carry a bearer token.
    pub fn has_token(&self) -> bool {
        self.token.is_some()
    }

    /// Returns the headers for one call: the bearer token, and the trace headers of the request
    /// that caused the call.
    pub fn call_headers(&self, trace: &Trace) -> HeaderMap {
        let mut headers = HeaderMap::new();
        headers.extend(self.token.as_ref().map(|token| (AUTHORIZATION, token.header())));
        for name in TRACE_HEADERS {
            let value = trace.get(name).and_then(|value| HeaderValue::from_str(value).ok());
            headers.extend(value.map(|value| (http::HeaderName::from_static(name), value)));
        }
        headers
    }
}
