//! Finds the filter module.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};

const NAME: &str = "rouse_filter.wasm";

/// Beside the binary, or where `make install` puts it.
pub fn installed() -> anyhow::Result<PathBuf> {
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
