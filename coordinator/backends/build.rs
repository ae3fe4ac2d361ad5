//! This build script generates the Rust types for the messages of Substrate's API.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=src/substrate/ateapi.proto");
    let descriptors = protox::compile(["ateapi.proto"], ["src/substrate"])?;
    Ok(tonic_prost_build::configure().compile_fds(descriptors)?)
}
