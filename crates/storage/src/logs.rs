//! A job's `logs/`. For a remote store they are written on each machine, and copied.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use gradhive_core::paths::is_remote;
use gradhive_core::{Result, Role};

use crate::checksum::checksum;
use crate::store::{self, Location, Writer, unwritable};

/// A log that has grown to this loses its older half, so that a job with no end can't fill its disk.
const MOST_BYTES: u64 = 32 << 20;

/// The logs of one job.
#[derive(Clone, Debug)]
pub struct Logs(PathBuf);

fn file_name(role: Role) -> String {
    role.name() + ".log"
}

fn roles_in(folder: &Path) -> Result<Vec<Role>> {
    let role = |name: String| Role::from_name(name.strip_suffix(".log")?);
    let mut roles: Vec<Role> =
        Location::from(folder).names()?.into_iter().filter_map(role).collect();
    roles.sort();
    Ok(roles)
}

fn open_to_append(path: &Path) -> io::Result<File> {
    File::options().create(true).append(true).open(path)
}

/// The length of a log, which is 0 before it is begun.
fn length(path: &Path) -> io::Result<u64> {
    Ok(store::found(store::size(path))?.unwrap_or(0))
}

/// The whole lines in the later half of `text`.
pub(crate) fn later_half(text: &[u8]) -> &[u8] {
    let half = &text[text.len() / 2..];
    &half[half.iter().position(|&byte| byte == b'\n').map_or(0, |end| end + 1)..]
}

impl Logs {
    pub(crate) fn new(folder: PathBuf) -> Self {
        Self(folder)
    }

    /// Where a user finds a process's log.
    pub fn path(&self, role: Role) -> PathBuf {
        self.0.join(file_name(role))
    }

    /// Where this machine writes it.
    pub fn local_path(&self, role: Role) -> PathBuf {
        self.local().join(file_name(role))
    }

    /// The processes that have a log.
    pub fn roles(&self) -> Result<Vec<Role>> {
        roles_in(&self.0)
    }

    /// Opens a log for appending.
    pub fn open(&self, role: Role) -> Result<File> {
        let path = self.local_path(role);
        let attempt = || {
            if !is_remote(&self.0) {
                return store::make_folder(&self.0).and_then(|()| open_to_append(&path));
            }
            DirBuilder::new().recursive(true).mode(0o700).create(self.local())?;
            if self.local().symlink_metadata()?.uid() != rustix::process::geteuid().as_raw() {
                return Err(io::Error::other("its folder is another user's; set TMPDIR"));
            }
            // So that the copy doesn't replace what another machine logged.
            if length(&self.path(role))? > length(&path)? {
                fs::write(&path, store::read(&self.path(role))?)?;
            }
            open_to_append(&path)
        };
        attempt().map_err(|e| unwritable(&path, e))
    }

    /// Drops the older half of the log of `role`, if it is too long. No job fails for want of that.
    pub fn trim(&self, role: Role) {
        let path = self.local_path(role);
        let attempt = || -> io::Result<()> {
            if length(&path)? < MOST_BYTES {
                return Ok(());
            }
            // In place, since the process's standard error may be the same file.
            let (mut file, text) = (open_to_append(&path)?, fs::read(&path)?);
            file.set_len(0)?;
            file.write_all(
                &[b"(the earlier lines of this log were dropped)\n", later_half(&text)].concat(),
            )?;
            // Only a log that is longer than its copy is shipped.
            if is_remote(&self.0) { store::remove(&self.path(role)) } else { Ok(()) }
        };
        let _ = attempt();
    }

    /// Copies to a remote store the logs that have grown on this machine. No job fails for want of them.
    pub fn ship(&self) {
        self.ship_all();
    }

    /// Ships them for the last time, once this machine's processes have ended. One that couldn't be
    /// shipped stays on this machine.
    pub fn close(&self) {
        for role in self.ship_all() {
            let _ = fs::remove_file(self.local_path(role));
        }
        if is_remote(&self.0) {
            let _ = fs::remove_dir(self.local());
        }
    }

    /// Returns the processes whose logs the store is known to hold in full.
    fn ship_all(&self) -> Vec<Role> {
        let ship = |role: Role| -> io::Result<()> {
            let mut file = File::open(self.local_path(role))?;
            if file.metadata()?.len() <= length(&self.path(role))? {
                return Ok(());
            }
            let mut copy = Writer::new(&self.path(role))?;
            io::copy(&mut file, &mut copy).and_then(|_| copy.finish())
        };
        match is_remote(&self.0).then(|| roles_in(&self.local())) {
            Some(Ok(roles)) => {
                let shipped = |&role: &Role| ship(role).is_ok().then_some(role);
                Location::from(&self.0).each(&roles, &shipped).into_iter().flatten().collect()
            }
            Some(Err(_)) | None => Vec::new(),
        }
    }

    fn local(&self) -> PathBuf {
        if !is_remote(&self.0) {
            return self.0.clone();
        }
        let (user, job) = (
            rustix::process::geteuid().as_raw(),
            checksum(store::identity(&self.0).as_encoded_bytes()),
        );
        std::env::temp_dir().join(format!("gradhive-logs-{user}-{job}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_log_keeps_its_later_half_and_its_writer_goes_on() {
        let dir = tempfile::tempdir().unwrap();
        let (logs, role) = (Logs::new(dir.path().to_owned()), Role::Worker(0));
        let mut file = logs.open(role).unwrap();
        file.write_all("a line\n".repeat(MOST_BYTES as usize / 6).as_bytes()).unwrap();
        logs.trim(role);
        file.write_all(b"the last\n").unwrap();
        let text = fs::read_to_string(logs.path(role)).unwrap();
        assert!(text.contains("dropped)\na line\n") && text.ends_with("a line\nthe last\n"));
        assert!((MOST_BYTES / 2..MOST_BYTES).contains(&(text.len() as u64)));
    }
}
