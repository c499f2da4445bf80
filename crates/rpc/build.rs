//! Generates the gRPC code, without `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let root = "../../proto";
    println!("cargo:rerun-if-changed={root}");
    let files = protox::compile(["gradhive/v1/master.proto", "gradhive/v1/server.proto"], [root])?;
    Ok(tonic_prost_build::configure().bytes(".").compile_fds(files)?)
}
