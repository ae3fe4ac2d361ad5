//! This module reads a bearer token from a file that may be replaced while Rouse runs. Backends and
//! `rouse sleep` send such tokens, and the coordinator compares an operator's with its own.

use anyhow::{Context, ensure};
use http::HeaderValue;

use super::{FlagFile, Rotating};

/// A token from a file, kept as the value of an `authorization` header that is marked sensitive.
pub struct BearerToken(Rotating<HeaderValue>);

impl BearerToken {
    /// Reads the token. The file must hold it alone on one line, without the word `Bearer`.
    pub fn load(file: FlagFile) -> anyhow::Result<Self> {
        Rotating::load(vec![file.clone()], move || bearer(&file)).map(Self)
    }

    /// Returns the value of the `authorization` header for the token that the file currently holds,
    /// or for the last good token if the file cannot be used.
    pub fn header(&self) -> HeaderValue {
        self.0.get()
    }

    /// Returns the token by itself, for a link that has to hold it.
    pub fn reveal(&self) -> String {
        String::from_utf8_lossy(&self.header().as_bytes()["Bearer ".len()..]).into_owned()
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
