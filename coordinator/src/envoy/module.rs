//! Finds the filter module.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

const WASM: Kind =
    Kind { file: "rouse_filter.wasm", flag: "--wasm", name: "a Wasm module", magic: b"\0asm" };
const NATIVE: Kind = Kind {
    file: "librouse_filter.so",
    flag: "--module",
    name: "a shared library",
    magic: b"\x7fELF",
};

/// Empty unless `make build` made this binary.
pub const EMBEDDED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/filter.wasm"));

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum FilterHost {
    /// For any Envoy 1.37 or later
    #[default]
    Wasm,
    /// Faster, for Envoy 1.38 or later on Linux
    Native,
}

pub enum Module {
    File(PathBuf),
    Embedded,
}

struct Kind {
    file: &'static str,
    flag: &'static str,
    name: &'static str,
    magic: &'static [u8; 4],
}

impl FilterHost {
    fn kind(self) -> Kind {
        match self {
            Self::Wasm => WASM,
            Self::Native => NATIVE,
        }
    }

    /// An installed file wins, since the config is then small, and the same as it always was.
    pub fn find(self) -> anyhow::Result<Module> {
        installed(&self.kind()).map(Module::File).or_else(|error| match (self, EMBEDDED) {
            (Self::Wasm, [_, ..]) => Ok(Module::Embedded),
            _ => Err(error),
        })
    }

    pub fn check(self, path: &Path) -> anyhow::Result<()> {
        let (Kind { file, flag, name, magic }, mut start) = (self.kind(), Vec::new());
        File::open(path)
            .and_then(|file| file.take(4).read_to_end(&mut start))
            .with_context(|| format!("{flag} {}: cannot read the filter module", path.display()))?;
        ensure!(start == magic, "{flag} {}: is not {name}; name {file}", path.display());
        Ok(())
    }
}

impl Module {
    /// As a data source of Envoy's.
    pub fn source(&self) -> Value {
        match self {
            Self::File(path) => json!({"filename": path}),
            Self::Embedded => json!({"inline_bytes": BASE64_STANDARD.encode(EMBEDDED)}),
        }
    }
}

/// Beside the binary, or where `make install` puts it.
fn installed(Kind { file, flag, .. }: &Kind) -> anyhow::Result<PathBuf> {
    let binary = std::env::current_exe()?.canonicalize()?;
    let folder = binary.parent().context("the binary is in no folder")?;
    let shared = folder.parent().unwrap_or(folder).join("share/rouse");
    [folder.join(file), shared.join(file)].into_iter().find(|path| path.exists()).with_context(|| {
        format!(
            "{file} is in neither {} nor {}; build it with `make filter` and copy it there, or name it with {flag}",
            folder.display(),
            shared.display(),
        )
    })
}
