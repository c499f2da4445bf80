//! A job's `logs/`. For a remote store they are written on each machine, and copied.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use gradhive_core::paths::is_remote;
use gradhive_core::{Result, Role};

use crate::checksum::checksum;
use crate::store::{self, Location, Writer, unwritable};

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
