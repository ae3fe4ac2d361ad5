//! This module finds the compiled filter that Envoy loads, which is a Wasm module or a shared
//! library. `bootstrap` writes its location into Envoy's config.
//!
//! There are two Wasm modules, which differ only in whether Envoy gives them bodies. A gateway that
//! watches tunnels needs that, and it would cost any other gateway time on every request.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

static WASM: ModuleKind = ModuleKind {
    file: "rouse_filter.wasm",
    flag: "--wasm",
    name: "a Wasm module",
    how_to_get: "run `rustup target add wasm32-unknown-unknown` and repeat `cargo install` with --force",
    magic: b"\0asm",
    embedded: include_bytes!(concat!(env!("OUT_DIR"), "/rouse_filter.wasm")),
};
static WASM_FOR_TUNNELS: ModuleKind = ModuleKind {
    file: "rouse_filter_tunnels.wasm",
    embedded: include_bytes!(concat!(env!("OUT_DIR"), "/rouse_filter_tunnels.wasm")),
    ..WASM
};
static NATIVE: ModuleKind = ModuleKind {
    file: "librouse_filter.so",
    flag: "--module",
    name: "a shared library",
    how_to_get: "build it with `make filter` and copy it there",
    magic: b"\x7fELF",
    embedded: &[],
};

/// The way in which Envoy runs the filter, which `--filter` chooses.
#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum FilterHost {
    /// For any Envoy 1.37 or later
    #[default]
    Wasm,
    /// Faster, for Envoy 1.38 or later on Linux
    Native,
}

/// The place from which Envoy gets the compiled filter.
pub enum FilterModule {
    /// Envoy reads the file at this path.
    File(PathBuf),
    /// The bootstrap itself holds these bytes, which come from inside this binary.
    Embedded(&'static [u8]),
}

/// The facts about one build of the filter that are needed to find it and to check it.
struct ModuleKind {
    file: &'static str,
    flag: &'static str,
    /// The words for this kind of file in an error message.
    name: &'static str,
    /// What an error message advises if the file is missing.
    how_to_get: &'static str,
    /// The first four bytes of every such file.
    magic: &'static [u8; 4],
    /// The copy inside this binary. It is empty unless it is Wasm and the build script found one.
    embedded: &'static [u8],
}

impl FilterHost {
    fn kind(self, watches_tunnels: bool) -> &'static ModuleKind {
        match self {
            Self::Wasm if watches_tunnels => &WASM_FOR_TUNNELS,
            Self::Wasm => &WASM,
            Self::Native => &NATIVE,
        }
    }

    /// Returns the installed module, or for Wasm the embedded one if none is installed. An
    /// installed file wins, since the config then stays small and only names a path.
    pub fn find(self, watches_tunnels: bool) -> anyhow::Result<FilterModule> {
        let kind = self.kind(watches_tunnels);
        installed(kind).map(FilterModule::File).or_else(|error| match kind.embedded {
            [] => Err(error),
            bytes => Ok(FilterModule::Embedded(bytes)),
        })
    }

    /// Returns the module that watches tunnels, if `path` names the other and this one is beside it.
    pub fn sibling_for_tunnels(path: &Path) -> Option<PathBuf> {
        let sibling = path.with_file_name(WASM_FOR_TUNNELS.file);
        (path.ends_with(WASM.file) && sibling.exists()).then_some(sibling)
    }

    /// Checks by its first bytes that the file at `path` is the right kind of module.
    pub fn check(self, path: &Path) -> anyhow::Result<()> {
        let (ModuleKind { file, flag, name, magic, .. }, mut start) =
            (self.kind(false), Vec::new());
        File::open(path)
            .and_then(|file| file.take(4).read_to_end(&mut start))
            .with_context(|| format!("{flag} {}: cannot read the filter module", path.display()))?;
        ensure!(start == *magic, "{flag} {}: is not {name}; name {file}", path.display());
        Ok(())
    }
}

impl FilterModule {
    /// Returns the module as a `DataSource` in Envoy's config.
    pub fn source(&self) -> Value {
        match self {
            Self::File(path) => json!({"filename": path}),
            Self::Embedded(bytes) => json!({"inline_bytes": BASE64_STANDARD.encode(bytes)}),
        }
    }
}

/// Returns the folder `PREFIX/KIND/rouse`, where `PREFIX/bin` holds this binary. An installation has
/// the filter in the kind `share`, and Envoy in `libexec`.
pub fn installed_folder(kind: &str) -> anyhow::Result<PathBuf> {
    let folder = binary_folder()?;
    Ok(folder.parent().unwrap_or(&folder).join(kind).join("rouse"))
}

fn binary_folder() -> anyhow::Result<PathBuf> {
    let binary = std::env::current_exe()?.canonicalize()?;
    Ok(binary.parent().context("the binary is in no folder")?.to_owned())
}

/// Looks for the module beside the binary, and then in `../share/rouse`, where `make install` puts
/// it.
fn installed(ModuleKind { file, flag, how_to_get, .. }: &ModuleKind) -> anyhow::Result<PathBuf> {
    let (folder, shared) = (binary_folder()?, installed_folder("share")?);
    [folder.join(file), shared.join(file)].into_iter().find(|path| path.exists()).with_context(
        || {
            let (folder, shared) = (folder.display(), shared.display());
            format!(
                "{file} is in neither {folder} nor {shared}; {how_to_get}, or name it with {flag}"
            )
        },
    )
}
