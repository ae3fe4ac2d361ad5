fn main() -> Result<(), Box<dyn std::error::Error>> {
    const FOLDER: &str = "src/backend/substrate";
    println!("cargo:rerun-if-changed={FOLDER}/ateapi.proto");
    tonic_prost_build::configure().compile_fds(protox::compile(["ateapi.proto"], [FOLDER])?)?;
    Ok(())
}
