//! Compiles the `.proto` with no need for `protoc`.

use prost::Message;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=troupe");
    let descriptors = protox::compile(["troupe/v1/troupe.proto"], ["."])?;
    std::fs::write(
        std::path::Path::new(&std::env::var("OUT_DIR")?).join("descriptors.bin"),
        descriptors.encode_to_vec(),
    )?;
    Ok(tonic_prost_build::configure().bytes(".").compile_fds(descriptors)?)
}
