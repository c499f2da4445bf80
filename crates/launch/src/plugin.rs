//! From `--model-zoo` to a worker's command.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use gradhive_core::settings::Settings;
use gradhive_core::{Error, Result, printable};
use gradhive_storage::store;
use rustix::fs::{Access, access};
use serde::{Deserialize, Serialize};

use crate::{cargo, libtorch, sibling_program};

/// Names the interpreter of Python workers.
const PYTHON_VARIABLE: &str = "GRADHIVE_PYTHON";
/// What follows the interpreter.
pub const PYTHON_WORKER: [&str; 3] = ["-u", "-m", "gradhive.worker"];
/// Sets of strings then have one order in all workers, and the working folder hides no module.
pub const PYTHON_VARIABLES: [(&str, &str); 2] = [("PYTHONHASHSEED", "0"), ("PYTHONSAFEPATH", "1")];

/// The program of the built-in models.
pub(crate) const BUILT_IN_WORKER: &str = "gradhive-worker";

/// Whether the name of a model or a reader is Python's, as in `module.Class`.
pub(crate) fn is_python(name: &str) -> bool {
    name.contains('.')
}

/// A job's worker program.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Plugin {
    /// `gradhive-worker`.
    BuiltIn,
    /// One that is built on `gradhive-torch`.
    Program(PathBuf),
    /// The Python package's.
    Python,
}

impl Plugin {
    /// Finds it on this machine, and builds it if it is a crate.
    pub fn prepare(zoo: Option<&Path>, model_def: &str) -> Result<Self> {
        let refuse = |zoo: &Path, why| Error::input(format!("--model-zoo {} {why}", zoo.display()));
        let is_python = is_python(model_def);
        let plugin = match zoo {
            None if is_python => Self::Python,
            None => Self::BuiltIn,
            Some(zoo) if store::is_file(&zoo.join("Cargo.toml"))? && !is_python => {
                Self::Program(cargo::build(zoo)?)
            }
            Some(zoo) if store::is_dir(zoo)? => Self::Python,
            Some(zoo) if zoo.extension().is_some_and(|end| end == "py") && is_python => {
                return Err(refuse(zoo, "is a module; name its folder"));
            }
            Some(zoo) if store::is_file(zoo)? && access(zoo, Access::EXEC_OK).is_ok() => {
                Self::Program(zoo.to_owned())
            }
            Some(zoo) => {
                return Err(refuse(
                    zoo,
                    "is not a program or a folder; name your plugin's, or make one with `gradhive zoo init`",
                ));
            }
        };
        if plugin == Self::Python {
            check_python()?;
        }
        Ok(plugin)
    }

    /// The same for an image, whose files can't be looked at.
    pub fn in_image(settings: &Settings) -> Self {
        match &settings.model_zoo {
            _ if is_python(&settings.model_def) => Self::Python,
            Some(program) => Self::Program(program.clone()),
            None => Self::BuiltIn,
        }
    }

    /// Its command, with no flags yet.
    pub fn command(&self) -> Result<Command> {
        let program = match self {
            Self::BuiltIn => sibling_program(BUILT_IN_WORKER)?,
            Self::Program(program) => program.clone(),
            Self::Python => {
                let mut command = Command::new(python());
                command.args(PYTHON_WORKER).envs(PYTHON_VARIABLES);
                return Ok(command);
            }
        };
        let mut command = Command::new(program);
        libtorch::lend(&mut command)?;
        Ok(command)
    }
}

/// The interpreter of Python workers.
pub fn python() -> OsString {
    std::env::var_os(PYTHON_VARIABLE).filter(|given| !given.is_empty()).unwrap_or("python3".into())
}

fn check_python() -> Result<()> {
    let mut command = Command::new(python());
    command.args(["-c", "import gradhive._native"]).envs(PYTHON_VARIABLES).stdin(Stdio::null());
    let why = match command.output() {
        Ok(output) if output.status.success() => return Ok(()),
        Ok(output) => {
            printable(String::from_utf8_lossy(&output.stderr).lines().last().unwrap_or(""))
        }
        Err(error) => error.to_string(),
    };
    Err(Error::input(format!(
        "a Python model needs gradhive's package, and {} can't import it ({why}); \
         `pip install` gradhive there, or set {PYTHON_VARIABLE} to a Python that has it",
        python().display()
    )))
}
