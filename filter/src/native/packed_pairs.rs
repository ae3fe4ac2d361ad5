//! This module has the native module's form of `Pairs`. Envoy only lends its headers and metadata,
//! so `abi` copies them into one allocation that the worker can keep.

use crate::host::Pairs;

/// A list of keys and values in one buffer, in which each text follows its size.
#[derive(Default)]
pub struct PackedPairs(Vec<u8>);

impl PackedPairs {
    /// Makes an empty list that has room for most requests' headers.
    pub fn for_headers() -> Self {
        Self(Vec::with_capacity(1024))
    }

    /// Appends a key or a value. The caller pushes keys and values in turn.
    pub fn push(&mut self, text: &[u8]) {
        self.0.extend_from_slice(&text.len().to_ne_bytes());
        self.0.extend_from_slice(text);
    }
}

impl Pairs for PackedPairs {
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
