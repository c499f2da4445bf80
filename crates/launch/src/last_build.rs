//! Starts a Rust plugin's first build from a copy of the libraries that the last plugin compiled.
//!
//! Plugins can't simply share a target folder. Cargo would take two crates of the same name for
//! one, and a job could then run the other plugin's model.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// A link to the `target/release` of the plugin that was built last.
pub(crate) struct LastBuild(PathBuf);

impl LastBuild {
    pub fn in_cache(cache: &Path) -> Self {
        Self(cache.join("last-plugin-build"))
    }

    /// Records the build that made `program`.
    pub fn remember(&self, program: &Path) -> io::Result<()> {
        let (Some(cache), Some(built)) = (self.0.parent(), program.parent()) else { return Ok(()) };
        fs::create_dir_all(cache)?;
        let link = tempfile::Builder::new()
            .make_in(cache, |path| std::os::unix::fs::symlink(built, path))?;
        Ok(link.persist(&self.0)?)
    }

    /// Makes `plugin/target` from the last build. It appears whole or not at all.
    pub fn copy_to(&self, plugin: &Path) -> io::Result<()> {
        let last = fs::canonicalize(&self.0)?;
        // Cargo holds this lock while it builds, and its files may then be half written.
        let lock = fs::File::open(last.join(".cargo-lock"))?;
        lock.try_lock_shared()?;

        let target = tempfile::Builder::new().prefix(".target").tempdir_in(plugin)?;
        let release = target.path().join("release");
        fs::create_dir(&release)?;
        // The files at the top are the last plugin's programs, and the folders hold the libraries.
        let mut folders = Vec::new();
        for entry in fs::read_dir(&last)? {
            let entry = entry?;
            folders.extend(entry.file_type()?.is_dir().then(|| entry.path()));
        }
        // Cargo goes by the files' times, which `--archive` keeps.
        run(Command::new("cp").args(["--archive", "--reflink=auto"]).args(folders).arg(release))?;

        let own = crates_on_disk(plugin)?.into_iter().map(|name| format!("--package={name}"));
        let mut clean = cargo(plugin, &["clean", "--release", "--target-dir"]);
        run(clean.arg(std::path::absolute(target.path())?).args(own))?;
        fs::rename(target.path(), plugin.join("target"))
    }
}

/// The plugin's crate and those in `sdk/`. Unlike a registry's, their name and version don't say
/// what is in them.
fn crates_on_disk(plugin: &Path) -> io::Result<Vec<String>> {
    let tree = run(&mut cargo(plugin, &["tree", "--prefix=none", "--color=never"]))?;
    // Such a line reads `name v0.1.0 (/its/folder)`.
    let on_disk = tree.lines().filter(|line| line.contains(" (/"));
    Ok(on_disk.filter_map(|line| Some(line.split_once(' ')?.0.to_owned())).collect())
}

fn cargo(plugin: &Path, args: &[&str]) -> Command {
    let mut command = Command::new("cargo");
    command.args(args).current_dir(plugin);
    command
}

fn run(command: &mut Command) -> io::Result<String> {
    let output = command.stdin(Stdio::null()).output()?;
    if !output.status.success() {
        return Err(io::Error::other(String::from_utf8_lossy(&output.stderr).into_owned()));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(path: PathBuf, text: &str) {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    /// A crate named `zoo` that prints `word`, as its own code and its `sdk/` have it.
    fn plugin(root: &Path, word: &str) -> PathBuf {
        let folder = root.join(word);
        let package = |name| format!("[package]\nname = \"{name}\"\nedition = \"2024\"\n");
        let rest = "[dependencies]\nlibrary = \"1\"\nsdk.path = \"sdk\"\n[workspace]\n";
        write(folder.join("Cargo.toml"), &(package("zoo") + rest));
        let main = format!("fn main() {{ print!(\"{word} {{}} {{}}\", sdk::WORD, library::ONE) }}");
        write(folder.join("src/main.rs"), &main);
        write(folder.join("sdk/Cargo.toml"), &package("sdk"));
        write(folder.join("sdk/src/lib.rs"), &format!("pub const WORD: &str = \"{word}\";"));
        folder
    }

    /// Puts a folder in the registry's place, so that nothing is fetched.
    fn registry(root: &Path) {
        let source =
            "[source.crates-io]\nreplace-with = \"own\"\n[source.own]\ndirectory = \"own\"";
        write(root.join(".cargo/config.toml"), source);
        let library = root.join("own/library");
        write(library.join("Cargo.toml"), "[package]\nname = \"library\"\nversion = \"1.0.0\"");
        write(library.join("src/lib.rs"), "pub const ONE: u8 = 1;");
        write(library.join(".cargo-checksum.json"), r#"{"files": {}}"#);
    }

    /// Returns what the program prints, and whether the library had to be compiled.
    fn build_and_run(plugin: &Path) -> (String, bool) {
        let args = ["run", "--release", "--target-dir=target", "--color=never"];
        let output = cargo(plugin, &args).output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success(), "{said}");
        (String::from_utf8(output.stdout).unwrap(), said.contains("Compiling library"))
    }

    #[test]
    fn a_second_plugin_reuses_the_libraries_and_runs_its_own_code() {
        let root = tempfile::tempdir().unwrap();
        registry(root.path());
        let last = LastBuild::in_cache(&root.path().join("cache"));
        // Both are written before the build, so by their times alone nothing would be compiled.
        let (first, second) = (plugin(root.path(), "first"), plugin(root.path(), "second"));
        assert_eq!(last.copy_to(&first).unwrap_err().kind(), io::ErrorKind::NotFound);
        assert_eq!(build_and_run(&first), ("first first 1".to_owned(), true));
        last.remember(&first.join("target/release/zoo")).unwrap();

        let building = fs::File::open(first.join("target/release/.cargo-lock")).unwrap();
        building.lock().unwrap();
        assert_eq!(last.copy_to(&second).unwrap_err().kind(), io::ErrorKind::WouldBlock);
        building.unlock().unwrap();

        last.copy_to(&second).unwrap();
        assert_eq!(build_and_run(&second), ("second second 1".to_owned(), false));
        assert_eq!(build_and_run(&first), ("first first 1".to_owned(), false));
    }
}
