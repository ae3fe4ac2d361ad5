//! Paths as a server reads them.

use percent_encoding::percent_decode;

/// Decoded, with no query and no empty or dot segments.
#[derive(Debug, PartialEq, Eq)]
pub struct Path {
    segments: Vec<Vec<u8>>,
    ends_in_slash: bool,
}

impl Path {
    pub fn normalized(target: &[u8]) -> Self {
        let path = target.split(|byte| matches!(byte, b'?' | b'#')).next().unwrap_or_default();
        let (mut segments, mut ends_in_slash) = (Vec::new(), false);
        // Split first, because an escaped slash separates nothing.
        for segment in path.split(|byte| *byte == b'/') {
            let segment: Vec<u8> = percent_decode(segment).collect();
            ends_in_slash = matches!(&*segment, b"" | b"." | b"..");
            if segment == b".." {
                segments.pop();
            } else if !ends_in_slash {
                segments.push(segment);
            }
        }
        Self { segments, ends_in_slash }
    }

    pub fn is_under(&self, prefix: &Self) -> bool {
        self.segments.starts_with(&prefix.segments)
    }
}
