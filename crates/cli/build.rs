//! Lists the files that `gradhive zoo init --lang rust` copies, for the program to hold.

use std::path::{Path, PathBuf};

const CRATES: [&str; 15] = [
    "control", "core", "data", "harness", "kernels", "launch", "model", "params", "process", "ps",
    "rpc", "score", "storage", "torch", "worker",
];

fn files(path: PathBuf) -> Vec<PathBuf> {
    let Ok(entries) = std::fs::read_dir(&path) else { return vec![path] };
    let entries = entries.map(|entry| entry.expect("the checkout can be read").path());
    entries.filter(|entry| !entry.ends_with("tests")).flat_map(files).collect()
}

fn main() {
    let variable = |name| PathBuf::from(std::env::var_os(name).expect("Cargo sets it"));
    let (root, out) = (Path::new("../.."), variable("OUT_DIR"));
    let manifest = std::fs::read_to_string(root.join("Cargo.toml")).expect("it is the workspace's");
    let members = manifest.lines().find(|line| line.starts_with("members")).expect("it has some");
    let manifest = manifest.replace(members, r#"members = ["crates/*"]"#);
    let mut entries = format!("(\"Cargo.toml\", {manifest:?}),\n");
    let parts = CRATES.map(|name| format!("crates/{name}"));
    for part in parts.iter().map(String::as_str).chain(["proto", "Cargo.lock", "LICENSE"]) {
        println!("cargo::rerun-if-changed={}", root.join(part).display());
        let mut found = files(root.join(part));
        found.sort();
        for file in found {
            // An editor may have left a file that isn't text.
            let Ok(text) = std::fs::read_to_string(&file) else { continue };
            entries +=
                &format!("({:?}, {text:?}),\n", file.strip_prefix(root).expect("it is below"));
        }
    }
    println!("cargo::rerun-if-changed=../../Cargo.toml");
    std::fs::write(out.join("sdk.rs"), format!("&[{entries}]")).expect("OUT_DIR can be written");
}
