//! Generates the messages of the Open Inference Protocol, without `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let root = "../../proto/inference";
    println!("cargo:rerun-if-changed={root}");
    let mut generator =
        tonic_prost_build::configure().build_client(false).build_server(false).bytes(".");
    // These are also the protocol's JSON.
    for name in ["ServerMetadataResponse", "ModelMetadataResponse", "TensorMetadata"] {
        generator = generator.type_attribute(name, "#[derive(serde::Serialize)]");
    }
    Ok(generator.compile_fds(protox::compile(["inference.proto"], [root])?)?)
}
