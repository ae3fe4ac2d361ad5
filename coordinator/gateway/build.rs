//! This build script puts the Wasm modules where `module` includes them, so that the `rouse` binary
//! works by itself.
//!
//! `make build` has built them already, and names their folder in `EMBEDDED_FILTERS`. Any other
//! optimized build, such as that of `cargo install`, builds them here. A debug build, or one whose
//! Rust has no wasm32 target, embeds empty files, and that binary says what to run when it needs one.

use std::{
    env,
    error::Error,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

const MODULES: [&str; 2] = ["rouse_filter.wasm", "rouse_filter_tunnels.wasm"];
const WASM_TARGET: &str = "wasm32-unknown-unknown";

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    println!("cargo:rerun-if-env-changed=EMBEDDED_FILTERS");
    println!("cargo:rerun-if-env-changed=WASM_RUSTC");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    if let Some(folder) = env::var_os("EMBEDDED_FILTERS") {
        for module in MODULES {
            let path = Path::new(&folder).join(module);
            println!("cargo:rerun-if-changed={}", path.display());
            fs::copy(path, out.join(module))?;
        }
        return Ok(());
    }
    if env::var("PROFILE")? == "release" {
        // `WASM_RUSTC` names another compiler, for a machine whose usual one cannot have the target.
        let rustc = env::var("WASM_RUSTC").or_else(|_| env::var("RUSTC"))?;
        let library = target_library(&rustc)?;
        // While the folder is missing, this makes every build look for it again.
        println!("cargo:rerun-if-changed={}", library.display());
        if library.exists() {
            return build_modules(&rustc, &out);
        }
        println!(
            "cargo:warning=the filter is left out; run `rustup target add {WASM_TARGET}`, and build again"
        );
    }
    Ok(MODULES.iter().try_for_each(|module| fs::write(out.join(module), []))?)
}

/// Returns the folder in which a compiler has the standard library for Wasm, if that is installed.
fn target_library(rustc: &str) -> Result<PathBuf> {
    let printed =
        Command::new(rustc).args(["--print=target-libdir", "--target", WASM_TARGET]).output()?;
    Ok(String::from_utf8(printed.stdout)?.trim().into())
}

/// Builds and trims the modules into `out`, as `make filter` does.
fn build_modules(rustc: &str, out: &Path) -> Result<()> {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    for source in ["filter", "proto", "Cargo.lock"] {
        println!("cargo:rerun-if-changed={}", workspace.join(source).display());
    }
    // The outer build has a lock on its own target folder.
    let outer =
        env::var_os("CARGO_TARGET_DIR").map(PathBuf::from).filter(|path| path.is_absolute());
    let target = outer.as_deref().unwrap_or(out).join("filter");
    let cargo = |arguments: &[&str]| -> Result<()> {
        let mut cargo = Command::new(env::var("CARGO")?);
        cargo
            .current_dir(&workspace)
            .args(arguments)
            .env("CARGO_TARGET_DIR", &target)
            .env("RUSTC", rustc);
        // These settings of the outer build are meant for the binary's own platform.
        for name in ["CARGO_BUILD_TARGET", "CARGO_ENCODED_RUSTFLAGS", "RUSTC_WORKSPACE_WRAPPER"] {
            cargo.env_remove(name);
        }
        cargo.status()?.success().then_some(()).ok_or_else(|| format!("{cargo:?} failed").into())
    };
    cargo(&[
        "build",
        "--locked",
        "--profile=wasm",
        "--package=rouse-filter",
        "--target",
        WASM_TARGET,
    ])?;
    let linked = target.join(WASM_TARGET).join("wasm/rouse_filter.wasm");
    let [linked, out] = [&linked, out].map(Path::to_string_lossy);
    cargo(&["run", "--locked", "--package=rouse-trim", "--", &linked, &out])
}
