//! Finds another of gradhive's programs, and says how one ended.

use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;

use gradhive_core::{Error, Result};
use gradhive_storage::store;

/// The program `name` in the folder of this one.
pub fn sibling_program(name: &str) -> Result<PathBuf> {
    let own =
        std::env::current_exe().map_err(|e| Error::failed(format!("can't find {name}: {e}")))?;
    let path = own.with_file_name(name);
    if !store::is_file(&path)? {
        return Err(Error::failed(format!(
            "{} is missing; run `make build` or `make install`",
            path.display()
        )));
    }
    Ok(path)
}

/// How a process ended, as the end of a sentence.
pub fn describe_exit(status: ExitStatus) -> String {
    match (status.code(), status.signal()) {
        (Some(code), _) => format!("exited with status {code}"),
        (_, Some(libc::SIGKILL)) => "was killed by SIGKILL, perhaps for lack of memory".to_owned(),
        _ => format!("was ended by {status}"),
    }
}
