//! A copy of some of Envoy's keys and values, in one allocation.

use crate::host::Pairs;

/// Each text follows its size.
#[derive(Default)]
pub struct Texts(Vec<u8>);

impl Texts {
    /// Room for most requests' headers.
    pub fn for_headers() -> Self {
        Self(Vec::with_capacity(1024))
    }

    /// Keys and values in turn.
    pub fn push(&mut self, text: &[u8]) {
        self.0.extend_from_slice(&text.len().to_ne_bytes());
        self.0.extend_from_slice(text);
    }
}

impl Pairs for Texts {
    fn pairs(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let mut rest = &self.0[..];
        let mut next = move || {
            let (size, after) = rest.split_first_chunk()?;
            let text;
            (text, rest) = after.split_at_checked(usize::from_ne_bytes(*size))?;
            Some(text)
        };
        std::iter::from_fn(move || Some((next()?, next()?)))
    }
}
