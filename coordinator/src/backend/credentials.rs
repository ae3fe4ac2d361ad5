//! How Rouse reaches a backend and proves who it is.

use std::sync::Arc;

use anyhow::{Context, ensure};
use http::{HeaderMap, HeaderValue, header::AUTHORIZATION};
use rouse_core::Trace;

use crate::{
    net::{Dialer, FlagFile, Rotating},
    telemetry::trace,
};

#[derive(Clone)]
pub struct Credentials {
    pub dialer: Dialer,
    token: Option<Arc<Rotating<HeaderValue>>>,
}

impl Credentials {
    pub fn new(dialer: Dialer, token_file: Option<FlagFile>) -> anyhow::Result<Self> {
        let token =
            token_file.map(|file| Rotating::load(vec![file.clone()], move || bearer(&file)));
        Ok(Self { dialer, token: token.transpose()?.map(Arc::new) })
    }

    pub fn has_token(&self) -> bool {
        self.token.is_some()
    }

    pub fn call_headers(&self, trace: &Trace) -> HeaderMap {
        let mut headers = HeaderMap::new();
        headers.extend(self.token.as_ref().map(|token| (AUTHORIZATION, token.get())));
        trace::add_to(trace, &mut headers);
        headers
    }
}

fn bearer(file: &FlagFile) -> anyhow::Result<HeaderValue> {
    let contents = file.read()?;
    let token = contents.trim_ascii();
    ensure!(!token.is_empty(), "{file}: is empty");
    ensure!(!token.starts_with(b"Bearer "), "{file}: must hold the token alone, without `Bearer`");
    let mut value = HeaderValue::from_bytes(&[b"Bearer ", token].concat())
        .with_context(|| format!("{file}: must hold the token alone, on one line"))?;
    value.set_sensitive(true);
    Ok(value)
}
