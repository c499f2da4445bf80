//! Lets the program find libtorch with no variable set.

fn main() {
    let rpath = std::env::var("DEP_GRADHIVE_TORCH_RPATH").expect("gradhive-torch sets it");
    println!("cargo::rustc-link-arg=-Wl,-rpath,{rpath}");
    // gradhive picks another libtorch with LD_LIBRARY_PATH. Without this flag some linkers,
    // conda's among them, make the path above win over that variable.
    println!("cargo::rustc-link-arg=-Wl,--enable-new-dtags");
    println!("cargo::rerun-if-changed=build.rs");
}
