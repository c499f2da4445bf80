//! Hands on the version of libtorch, which is set in the workspace's manifest alone.

fn main() {
    let manifest = std::fs::read_to_string("../../Cargo.toml").expect("the workspace has one");
    let found = manifest.split_once("[workspace.metadata.libtorch]\nversion = \"");
    let (version, _) = found.and_then(|(_, rest)| rest.split_once('"')).expect("it is set there");
    println!("cargo::rustc-env=GRADHIVE_LIBTORCH_VERSION={version}");
    println!("cargo::rerun-if-changed=../../Cargo.toml");
}
