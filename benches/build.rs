//! Lets the program find libtorch with no variable set.

fn main() {
    let rpath = std::env::var("DEP_GRADHIVE_TORCH_RPATH").expect("gradhive-torch sets it");
    println!("cargo::rustc-link-arg=-Wl,-rpath,{rpath}");
    println!("cargo::rerun-if-changed=build.rs");
}
