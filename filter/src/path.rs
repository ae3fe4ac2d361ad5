//! This module normalizes a request's path as a server would read it. [`crate::passive`] compares
//! paths in this form, so that every spelling of a path matches the same rules.

use percent_encoding::percent_decode;

/// A path that has been percent-decoded, and has no query and no empty, `.` or `..` segments.
#[derive(Debug, PartialEq, Eq)]
pub struct NormalizedPath {
    segments: Vec<Vec<u8>>,
    ends_in_slash: bool,
}

impl NormalizedPath {
    /// Normalizes a request's target. A `..` at the root is dropped.
    pub fn normalized(target: &[u8]) -> Self {
        let path = target.split(|byte| matches!(byte, b'?' | b'#')).next().unwrap_or_default();
        let (mut segments, mut ends_in_slash) = (Vec::new(), false);
        // The path is split before it is decoded, because an escaped slash separates nothing.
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

    /// Returns whether the path starts with all the segments of `prefix`. A path is under itself,
    /// and a trailing slash makes no difference.
    pub fn is_under(&self, prefix: &Self) -> bool {
        self.segments.starts_with(&prefix.segments)
    }
}
