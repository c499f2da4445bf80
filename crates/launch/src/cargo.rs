//! Builds a Rust plugin.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use gradhive_core::{Error, Result};
use gradhive_storage::store;

use crate::last_build::LastBuild;
use crate::libtorch;

/// Builds the crate in `folder`, and returns its program. Cargo's messages go to standard error.
pub(crate) fn build(folder: &Path) -> Result<PathBuf> {
    let libtorch = libtorch::to_build_on()?;
    // With a target folder of the user's own choice, there is no `target` to fill.
    let is_usual = std::env::var_os("CARGO_TARGET_DIR").is_none();
    let last = libtorch::cache().filter(|_| is_usual).map(|cache| LastBuild::in_cache(&cache));
    // The last build only saves time, so no error in using it stops this one.
    if let Some(last) = &last
        && !store::exists(&folder.join("target"))?
    {
        _ = last.copy_to(folder);
    }
    let program = run_cargo(folder, &libtorch)?;
    if let Some(last) = &last {
        _ = last.remember(&program);
    }
    Ok(program)
}

fn run_cargo(folder: &Path, libtorch: &Path) -> Result<PathBuf> {
    let refuse = |why: &str| Error::input(format!("--model-zoo {} {why}", folder.display()));
    let built = Command::new("cargo")
        .args(["build", "--release", "--bins", "--message-format=json-render-diagnostics"])
        .current_dir(folder)
        .env("LIBTORCH", libtorch)
        .stdin(Stdio::null())
        .stderr(Stdio::inherit())
        .output();
    let built = built.map_err(|error| {
        refuse(&format!(
            "is a crate, and cargo can't be run ({error}); install Rust, or name the built program"
        ))
    })?;
    if !built.status.success() {
        return Err(refuse("doesn't build; mend what Cargo says above"));
    }

    #[derive(serde::Deserialize)]
    struct Artifact {
        executable: PathBuf,
    }
    let lines = built.stdout.split(|&byte| byte == b'\n');
    let mut programs = lines.filter_map(|line| serde_json::from_slice::<Artifact>(line).ok());
    match (programs.next(), programs.next()) {
        (Some(only), None) => Ok(only.executable),
        (None, _) => Err(refuse("builds no program; give it a `main` that runs a `Zoo`")),
        (Some(first), Some(_)) => Err(refuse(&format!(
            "builds several programs; name the one to run, such as {}",
            first.executable.display()
        ))),
    }
}
