//! This build script copies the Wasm modules from the folder that `make build` names in
//! `EMBEDDED_FILTERS` to where `module` includes them. Any other build embeds empty files.

use std::{env, error::Error, fs, path::Path};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-env-changed=EMBEDDED_FILTERS");
    for file in ["rouse_filter.wasm", "rouse_filter_tunnels.wasm"] {
        let path = env::var("EMBEDDED_FILTERS").ok().map(|folder| format!("{folder}/{file}"));
        path.iter().for_each(|path| println!("cargo:rerun-if-changed={path}"));
        let module = path.map(fs::read).transpose()?.unwrap_or_default();
        fs::write(Path::new(&env::var("OUT_DIR")?).join(file), module)?;
    }
    Ok(())
}
