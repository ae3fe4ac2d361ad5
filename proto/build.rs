//! Generates the Rust code and the reflection descriptors for `rouse.v1`. It uses `protox`, so the
//! build needs no `protoc`. The gRPC client and server are generated only with the `grpc` feature.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=rouse");
    let descriptors = protox::compile(["rouse/v1/coordinator.proto"], ["."])?;
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("descriptors.bin"), descriptors.encode_to_vec())?;

    let grpc = env::var_os("CARGO_FEATURE_GRPC").is_some();
    tonic_prost_build::configure()
        .btree_map(".")
        .build_client(grpc)
        .build_server(grpc)
        // The stand-in servers of the tests and the benchmark implement only some of the calls.
        .generate_default_stubs(true)
        .compile_fds(descriptors)?;
    Ok(())
}
