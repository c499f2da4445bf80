//! Finds the libtorch that workers load and plugins are built against.

use std::path::{Path, PathBuf};
use std::process::Command;

use gradhive_core::{Error, Result};
use gradhive_storage::store;

/// The one that `tch` pairs with.
pub const VERSION: &str = env!("GRADHIVE_LIBTORCH_VERSION");
/// The Python package sets it to its environment's `torch`.
const VARIABLE: &str = "GRADHIVE_LIBTORCH";

fn named_by(variable: &str) -> Option<PathBuf> {
    std::env::var_os(variable).filter(|given| !given.is_empty()).map(PathBuf::from)
}

/// Refuses a `found` version of torch, which is in `place`, unless it is the one.
pub fn check_version(found: &str, place: &Path) -> Result<()> {
    if found.split('+').next() == Some(VERSION) {
        return Ok(());
    }
    Err(Error::input(format!(
        "{} is torch {found}, but this gradhive needs {VERSION}; run `pip install torch=={VERSION}`",
        place.display()
    )))
}

fn checked(folder: PathBuf) -> Result<PathBuf> {
    let mut headers = Vec::<String>::new();
    for name in ["torch/headeronly/version.h", "torch/csrc/api/include/torch/version.h"] {
        let path = folder.join("include").join(name);
        headers
            .extend(store::named(&path, store::with_retries(|| std::fs::read_to_string(&path)))?);
    }
    let found = headers.into_iter().find_map(|text| {
        let parts = ["MAJOR", "MINOR", "PATCH"].map(|part| {
            let (_, rest) = text.split_once(&format!("#define TORCH_VERSION_{part} "))?;
            rest.split_whitespace().next()
        });
        Some(parts.into_iter().collect::<Option<Vec<_>>>()?.join("."))
    });
    let none = || {
        Error::input(format!(
            "{} holds no libtorch (lib/ and include/); point LIBTORCH at torch {VERSION}",
            folder.display()
        ))
    };
    check_version(&found.ok_or_else(none)?, &folder).map(|()| folder)
}

/// Makes a worker load the Python environment's, if gradhive was installed in one.
pub(crate) fn lend(worker: &mut Command) -> Result<()> {
    let Some(folder) = named_by(VARIABLE).map(checked).transpose()? else { return Ok(()) };
    let mut path = folder.join("lib").into_os_string();
    if let Some(rest) = named_by("LD_LIBRARY_PATH") {
        path.extend([":".as_ref(), rest.as_os_str()]);
    }
    worker.env("LD_LIBRARY_PATH", path);
    Ok(())
}

/// One with its headers: that named by the environment, `make install`'s, or this program's own.
pub fn to_build_on() -> Result<PathBuf> {
    let installed = std::env::current_exe()
        .ok()
        .and_then(|own| Some(own.parent()?.parent()?.join("lib/gradhive/torch")));
    let mut found = named_by(VARIABLE).or_else(|| named_by("LIBTORCH"));
    for folder in installed.into_iter().chain(option_env!("LIBTORCH").map(PathBuf::from)) {
        if found.is_none() && store::is_dir(&folder.join("include"))? {
            found = Some(folder);
        }
    }
    checked(found.ok_or_else(|| {
        Error::input(format!("a Rust plugin needs libtorch; point LIBTORCH at torch {VERSION}"))
    })?)
}
