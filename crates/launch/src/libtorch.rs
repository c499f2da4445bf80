//! Finds the libtorch that Rust workers load and Rust plugins are built against.
//!
//! They need one exact version. The Python package leaves the environment's torch as it is, and
//! brings the CPU's libraries of that version. A GPU, or a plugin's build, needs the whole of it.

use std::path::{Path, PathBuf};
use std::process::Command;

use gradhive_core::{Error, Result};
use gradhive_storage::store;

/// The one that `tch` pairs with.
pub const VERSION: &str = env!("GRADHIVE_LIBTORCH_VERSION");
/// The Python package sets it to what [`choose`] gives.
const VARIABLE: &str = "GRADHIVE_LIBTORCH";
/// It is there when NVIDIA's driver is loaded.
const DRIVER: &str = "/dev/nvidiactl";

fn named_by(variable: &str) -> Option<PathBuf> {
    std::env::var_os(variable).filter(|given| !given.is_empty()).map(PathBuf::from)
}

/// gradhive's folder in the user's cache.
pub(crate) fn cache() -> Option<PathBuf> {
    let cache = named_by("XDG_CACHE_HOME").or_else(|| Some(named_by("HOME")?.join(".cache")))?;
    Some(cache.join("gradhive"))
}

/// The folder for a whole copy that is in no Python environment.
fn side_folder() -> Option<PathBuf> {
    Some(cache()?.join(format!("libtorch-{VERSION}")))
}

/// The command that fills [`side_folder`].
fn remedy() -> String {
    let cache =
        if named_by("XDG_CACHE_HOME").is_some() { "$XDG_CACHE_HOME" } else { "$HOME/.cache" };
    format!(
        "run `pip install --target \"{cache}/gradhive/libtorch-{VERSION}\" torch=={VERSION}`, \
         which leaves your own torch alone"
    )
}

fn version_in(folder: &Path) -> Result<Option<String>> {
    let mut headers = Vec::<String>::new();
    for name in ["torch/headeronly/version.h", "torch/csrc/api/include/torch/version.h"] {
        let path = folder.join("include").join(name);
        headers
            .extend(store::named(&path, store::with_retries(|| std::fs::read_to_string(&path)))?);
    }
    Ok(headers.into_iter().find_map(|text| {
        let parts = ["MAJOR", "MINOR", "PATCH"].map(|part| {
            let (_, rest) = text.split_once(&format!("#define TORCH_VERSION_{part} "))?;
            rest.split_whitespace().next()
        });
        Some(parts.into_iter().collect::<Option<Vec<_>>>()?.join("."))
    }))
}

fn checked(folder: PathBuf) -> Result<PathBuf> {
    let place = folder.display();
    match version_in(&folder)? {
        Some(found) if found == VERSION => Ok(folder),
        Some(found) => Err(Error::input(format!(
            "{place} is torch {found}, but built-in and Rust models need {VERSION}; {}",
            remedy()
        ))),
        None => Err(Error::input(format!(
            "{place} holds no libtorch (lib/ and include/); point LIBTORCH at torch {VERSION}"
        ))),
    }
}

/// For the Python package: the first that has the right version of the environment's `own` torch,
/// the copy in [`side_folder`] and the one that is `packaged`. Failing all, its own.
pub fn choose(own: Option<PathBuf>, packaged: PathBuf) -> Result<Option<PathBuf>> {
    let side = side_folder().map(|folder| folder.join("torch"));
    for folder in own.iter().cloned().chain(side).chain([packaged]) {
        if version_in(&folder)?.as_deref() == Some(VERSION) {
            return Ok(Some(folder));
        }
    }
    Ok(own)
}

/// Makes a worker load the one that the Python package chose, if gradhive was installed by pip.
pub(crate) fn lend(worker: &mut Command) -> Result<()> {
    let Some(folder) = named_by(VARIABLE).map(checked).transpose()? else { return Ok(()) };
    let mut path = folder.join("lib").into_os_string();
    if let Some(rest) = named_by("LD_LIBRARY_PATH") {
        path.extend([":".as_ref(), rest.as_os_str()]);
    }
    worker.env("LD_LIBRARY_PATH", path);
    Ok(())
}

/// Whether `folder` has all of libtorch, and not only what the Python package brings.
fn is_whole(folder: &Path) -> Result<bool> {
    store::is_file(&folder.join("lib/libtorch.so"))
}

/// What to tell the user if this machine has a GPU, and Rust workers only the CPU's libraries.
pub fn idle_gpu_warning() -> Result<Option<String>> {
    let Some(folder) = named_by(VARIABLE) else { return Ok(None) };
    Ok((store::exists(Path::new(DRIVER))? && !is_whole(&folder)?).then(|| {
        format!(
            "warning: built-in and Rust models need torch {VERSION} to use the GPU; {}",
            remedy()
        )
    }))
}

/// One with its headers: that named by the environment, `make install`'s, or this program's own.
pub fn to_build_on() -> Result<PathBuf> {
    let installed = std::env::current_exe()
        .ok()
        .and_then(|own| Some(own.parent()?.parent()?.join("lib/gradhive/torch")));
    let mut found = named_by("LIBTORCH");
    if let Some(folder) = named_by(VARIABLE).map(checked).transpose()?
        && is_whole(&folder)?
    {
        found = Some(folder);
    }
    for folder in installed.into_iter().chain(option_env!("LIBTORCH").map(PathBuf::from)) {
        if found.is_none() && is_whole(&folder)? && store::is_dir(&folder.join("include"))? {
            found = Some(folder);
        }
    }
    checked(found.ok_or_else(|| {
        let remedy = match named_by(VARIABLE) {
            Some(_) => remedy(),
            None => "point LIBTORCH at it".to_owned(),
        };
        Error::input(format!("a Rust plugin is built on the whole of torch {VERSION}; {remedy}"))
    })?)
}
