//! A bearer token in a file that may be replaced while Rouse runs.

use anyhow::{Context, ensure};
use http::HeaderValue;

use super::{FlagFile, Rotating};

pub struct BearerToken(Rotating<HeaderValue>);

impl BearerToken {
    pub fn load(file: FlagFile) -> anyhow::Result<Self> {
        Rotating::load(vec![file.clone()], move || bearer(&file)).map(Self)
    }

    /// Returns the value of the `authorization` header, by the file as it is now.
    pub fn header(&self) -> HeaderValue {
        self.0.get()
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
