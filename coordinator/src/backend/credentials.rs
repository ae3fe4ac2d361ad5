//! How Rouse reaches a backend and proves who it is.

use std::sync::Arc;

use http::{HeaderMap, header::AUTHORIZATION};
use rouse_core::Trace;

use crate::{
    net::{BearerToken, Dialer, FlagFile},
    telemetry::trace,
};

#[derive(Clone)]
pub struct Credentials {
    pub dialer: Dialer,
    token: Option<Arc<BearerToken>>,
}

impl Credentials {
    pub fn new(dialer: Dialer, token_file: Option<FlagFile>) -> anyhow::Result<Self> {
        let token = token_file.map(BearerToken::load);
        Ok(Self { dialer, token: token.transpose()?.map(Arc::new) })
    }

    pub fn has_token(&self) -> bool {
        self.token.is_some()
    }

    pub fn call_headers(&self, trace: &Trace) -> HeaderMap {
        let mut headers = HeaderMap::new();
        headers.extend(self.token.as_ref().map(|token| (AUTHORIZATION, token.header())));
        trace::add_to(trace, &mut headers);
        headers
    }
}
