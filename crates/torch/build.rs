//! Tells a plugin's build script where libtorch is, as `DEP_GRADHIVE_TORCH_RPATH`.

fn main() {
    let built_against = std::env::var("DEP_TCH_LIBTORCH_LIB").unwrap_or_default();
    // First where `make install` puts a copy.
    println!("cargo::metadata=rpath=$ORIGIN/../lib/gradhive/torch/lib:{built_against}");
    // For this crate's own tests.
    println!("cargo::rustc-link-arg=-Wl,-rpath,{built_against}");
    println!("cargo::rerun-if-changed=build.rs");
}
