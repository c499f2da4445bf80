//! Generates the gRPC code, without `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let root = "../../proto";
    println!("cargo:rerun-if-changed={root}");
    let names = ["master", "rendezvous", "server"].map(|name| format!("gradhive/v1/{name}.proto"));
    let files = protox::compile(names, [root])?;
    Ok(tonic_prost_build::configure().bytes(".").btree_map(".").compile_fds(files)?)
}
