//! This module makes short names from content, and the names are the same in every release.
//!
//! The names of state folders come from here, so a change would leave running programs where no
//! later release finds them. For that reason each value's bytes are written out here, and not left
//! to `std::hash::Hash`, which may change with the compiler.

use std::{
    ffi::OsStr,
    hash::Hasher,
    os::unix::ffi::OsStrExt,
    path::{Component, Path},
};

use fnv::FnvHasher;

/// A 64-bit FNV-1a hash that is being built. Each method adds one value to it.
#[derive(Default)]
pub struct Digest(FnvHasher);

impl Digest {
    /// Adds a count, as eight bytes with the lowest first.
    pub fn count(mut self, count: usize) -> Self {
        self.0.write(&(count as u64).to_le_bytes());
        self
    }

    /// Adds the number of bytes, and then the bytes.
    pub fn bytes(self, bytes: &[u8]) -> Self {
        let mut this = self.count(bytes.len());
        this.0.write(bytes);
        this
    }

    /// Adds the text, and then the byte 0xff, which no text holds.
    pub fn text(mut self, text: &str) -> Self {
        self.0.write(text.as_bytes());
        self.0.write(&[0xff]);
        self
    }

    /// Adds the number of texts, and then each of them.
    pub fn texts(self, texts: &[String]) -> Self {
        texts.iter().fold(self.count(texts.len()), |digest, text| digest.text(text))
    }

    /// Adds the path's parts with no separators, and then a number that mixes their lengths.
    pub fn path(mut self, path: &Path) -> Self {
        let mut lengths = 0u64;
        for part in path.components().filter(|part| *part != Component::RootDir) {
            self.0.write(part.as_os_str().as_bytes());
            lengths = lengths.wrapping_add(part.as_os_str().len() as u64).rotate_right(2);
        }
        self.0.write(&lengths.to_le_bytes());
        self
    }

    /// Adds a count of 0 or 1, and then the file's name as bytes if there is one.
    pub fn optional_file_name(self, name: Option<&OsStr>) -> Self {
        name.iter().fold(self.count(name.iter().len()), |this, name| this.bytes(name.as_bytes()))
    }

    /// Returns the hash of all that has been added to the digest, as a number.
    pub fn number(self) -> u64 {
        self.0.finish()
    }

    /// Returns the hash as 16 hexadecimal digits.
    pub fn name(self) -> String {
        format!("{:016x}", self.number())
    }
}
