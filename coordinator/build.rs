use std::{env, error::Error, fs, path::Path};

fn main() -> Result<(), Box<dyn Error>> {
    const FOLDER: &str = "src/backend/substrate";
    println!("cargo:rerun-if-changed={FOLDER}/ateapi.proto");
    tonic_prost_build::configure().compile_fds(protox::compile(["ateapi.proto"], [FOLDER])?)?;
    embed_filter()
}

/// `make build` names the module. Any other build gets none.
fn embed_filter() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-env-changed=EMBEDDED_FILTER");
    let path = env::var("EMBEDDED_FILTER").ok();
    path.iter().for_each(|path| println!("cargo:rerun-if-changed={path}"));
    let module = path.map(fs::read).transpose()?.unwrap_or_default();
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("filter.wasm"), module)?)
}
