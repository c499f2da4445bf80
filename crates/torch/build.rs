//! Tells a plugin's build script where libtorch is, as `DEP_GRADHIVE_TORCH_RPATH`, and compiles
//! what `tch` lacks.

const NODE: &str = "src/layers/node.cpp";

fn main() {
    let built_against = std::env::var("DEP_TCH_LIBTORCH_LIB").unwrap_or_default();
    // First where `make install` puts a copy.
    println!("cargo::metadata=rpath=$ORIGIN/../lib/gradhive/torch/lib:{built_against}");
    // For this crate's own tests.
    println!("cargo::rustc-link-arg=-Wl,-rpath,{built_against}");
    println!("cargo::rerun-if-changed=build.rs");

    println!("cargo::rerun-if-changed={NODE}");
    // As in torch-sys, this names the folder that holds `include`, where that isn't beside `lib`.
    println!("cargo::rerun-if-env-changed=LIBTORCH_INCLUDE");
    let headers = std::env::var("LIBTORCH_INCLUDE").unwrap_or(format!("{built_against}/.."));
    let mut build = cc::Build::new();
    build.cpp(true).std("c++17").warnings(false).opt_level(1);
    build.include(format!("{headers}/include")).file(NODE).compile("gradhive_node");
}
