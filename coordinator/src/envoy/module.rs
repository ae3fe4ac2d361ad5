//! Finds the filter module.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

const NAME: &str = "rouse_filter.wasm";
/// Empty unless `make build` made this binary.
pub const EMBEDDED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/filter.wasm"));

pub enum Module {
    File(PathBuf),
    Embedded,
}

impl Module {
    /// An installed file wins, since the config is then small, and the same as it always was.
    pub fn find() -> anyhow::Result<Self> {
        installed().map(Self::File).or_else(|error| match EMBEDDED {
            [] => Err(error),
            _ => Ok(Self::Embedded),
        })
    }

    /// As a data source of Envoy's.
    pub fn source(&self) -> Value {
        match self {
            Self::File(path) => json!({"filename": path}),
            Self::Embedded => json!({"inline_bytes": BASE64_STANDARD.encode(EMBEDDED)}),
        }
    }
}

/// Beside the binary, or where `make install` puts it.
fn installed() -> anyhow::Result<PathBuf> {
    let binary = std::env::current_exe()?.canonicalize()?;
    let folder = binary.parent().context("the binary is in no folder")?;
    let shared = folder.parent().unwrap_or(folder).join("share/rouse");
    [folder.join(NAME), shared.join(NAME)].into_iter().find(|path| path.exists()).with_context(|| {
        format!(
            "{NAME} is in neither {} nor {}; build it with `make filter` and copy it there, or name it with --wasm",
            folder.display(),
            shared.display(),
        )
    })
}

pub fn check(path: &Path) -> anyhow::Result<()> {
    let mut magic = Vec::new();
    File::open(path)
        .and_then(|file| file.take(4).read_to_end(&mut magic))
        .with_context(|| format!("--wasm {}: cannot read the filter module", path.display()))?;
    ensure!(magic == b"\0asm", "--wasm {}: is not a Wasm module; name {NAME}", path.display());
    Ok(())
}
