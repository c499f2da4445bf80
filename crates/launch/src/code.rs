//! Takes the digests of a plugin's code, and refuses code that is not a model's own.
//!
//! Each worker reports what it has loaded, and the master compares that, since only a worker can
//! see into its image. A command also looks at the files itself where it can, before any is run.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use gradhive_core::{Error, Result};
use gradhive_rpc::{proto, wire_struct};
use gradhive_storage::{Code, store};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::plugin::BUILT_IN_WORKER;

/// The code that a worker runs.
#[derive(Clone, Debug, Default)]
pub struct LoadedCode {
    /// Its digests.
    pub code: Code,
    /// Where each file is that is outside the zoo.
    pub places: BTreeMap<String, PathBuf>,
}

wire_struct!(LoadedCode as proto::LoadedCode { code, places });

fn unreadable(path: &Path, error: &io::Error) -> Error {
    Error::failed(format!("can't read the plugin's code in {}: {error}", path.display()))
}

impl LoadedCode {
    /// Adds source `files`, each after its name. One that was added before keeps its digest, since
    /// an edit since then is not what was loaded.
    pub fn add_files(&mut self, zoo: Option<&Path>, files: Vec<(String, PathBuf)>) -> Result<()> {
        for (name, path) in files {
            if !self.code.files.contains_key(&name) {
                let digest = source_digest(&path).map_err(|error| unreadable(&path, &error))?;
                if zoo.is_none_or(|zoo| zoo.join(&name) != path) {
                    self.places.insert(name.clone(), path);
                }
                self.code.files.insert(name, digest);
            }
        }
        Ok(())
    }

    /// Adds this process's program, unless it is gradhive's own, and its sources if `zoo` is a crate.
    pub fn add_own_program(&mut self, zoo: Option<&Path>) -> Result<()> {
        // This is the running program, even if it has been built anew since it started.
        let running = Path::new("/proc/self/exe");
        let program = fs::read_link(running).map_err(|error| unreadable(running, &error))?;
        let name = program.file_name().unwrap_or_default().to_string_lossy();
        if self.code.program.is_some() || name.trim_end_matches(" (deleted)") == BUILT_IN_WORKER {
            return Ok(());
        }
        self.code.program = Some(digest(running).map_err(|error| unreadable(&program, &error))?);
        match zoo {
            Some(folder) if store::is_dir(folder)? => {
                self.add_files(zoo, crate_sources(folder, &program)?)
            }
            _ => Ok(()),
        }
    }
}

/// The files that Cargo built `program` from, as the `.d` file beside it lists them. Those of
/// gradhive's own crates are left out, so that a plugin can move to a newer gradhive.
fn crate_sources(folder: &Path, program: &Path) -> Result<Vec<(String, PathBuf)>> {
    let list = program.with_extension("d");
    let text = match fs::read_to_string(&list) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        text => text.map_err(|error| unreadable(&list, &error))?,
    };
    let real = folder.canonicalize().map_err(|error| unreadable(folder, &error))?;
    let target = program.ancestors().nth(2).filter(|target| !real.starts_with(target));
    let text = text.split_once(": ").map_or("", |(_, sources)| sources).replace("\\ ", "\0");
    let listed = text.split_whitespace().map(|path| real.join(path.replace('\0', " ")));
    let mut sources = Vec::new();
    for path in listed.chain([real.join("Cargo.toml")]) {
        let is_generated = target.is_some_and(|target| path.starts_with(target));
        if !is_generated && !path.starts_with(real.join("sdk")) && store::is_file(&path)? {
            let name = path.strip_prefix(&real).unwrap_or(&path);
            sources.push((name.to_string_lossy().into_owned(), folder.join(name)));
        }
    }
    Ok(sources)
}

fn digest(path: &Path) -> io::Result<String> {
    let (mut file, mut hasher, mut buffer) = (File::open(path)?, Xxh3::new(), vec![0; 1 << 18]);
    while let count @ 1.. = file.read(&mut buffer)? {
        hasher.update(&buffer[..count]);
    }
    Ok(format!("{:016x}", hasher.digest()))
}

fn source_digest(path: &Path) -> io::Result<String> {
    if path.extension().is_none_or(|ending| ending != "py") {
        return digest(path);
    }
    Ok(format!("{:016x}", xxh3_64(&without_main_block(&fs::read(path)?))))
}

/// Workers never run `if __name__ == "__main__":`, where a script that holds a model starts its jobs.
fn without_main_block(source: &[u8]) -> Vec<u8> {
    let mut is_in_block = false;
    let is_kept = |line: &&[u8]| {
        let is_start = matches!(
            line.trim_ascii_end(),
            b"if __name__ == \"__main__\":" | b"if __name__ == '__main__':"
        );
        is_in_block = is_start || (is_in_block && b" \t\r\n#".contains(&line[0]));
        !is_in_block
    };
    source.split_inclusive(|&byte| byte == b'\n').filter(is_kept).flatten().copied().collect()
}

/// What differs from `code` in the files on this machine, in words. `places` has those that are
/// outside the `zoo`. What isn't here is left for the workers to compare.
pub fn change_on_disk(
    code: &Code,
    zoo: Option<&Path>,
    places: &BTreeMap<String, PathBuf>,
) -> Result<Option<String>> {
    if let Some(program) = zoo.filter(|_| code.program.is_some())
        && store::is_file(program)?
    {
        let is_other = || {
            let mut start = Vec::new();
            File::open(program)?.take(2).read_to_end(&mut start)?;
            // A script only starts the program.
            Ok(start != b"#!" && Some(digest(program)?) != code.program)
        };
        let is_other = is_other().map_err(|error| unreadable(program, &error))?;
        return Ok(is_other.then(|| "it is another program".to_owned()));
    }
    let mut changed = Vec::new();
    for (name, then) in &code.files {
        let Some(path) = places.get(name).cloned().or(zoo.map(|zoo| zoo.join(name))) else {
            continue;
        };
        // A name comes from the model's folder, and so may be anything, such as a device.
        if store::is_file(&path)?
            && source_digest(&path).map_err(|error| unreadable(&path, &error))? != *then
        {
            changed.push(name.as_str());
        }
    }
    Ok((!changed.is_empty()).then(|| format!("{} changed", changed.join(", "))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_main_block_of_a_script_is_left_out() {
        let script = "a = 1\nif __name__ == '__main__':\n    b()\n\n# c\n\td()\nelse:\n    e()\n";
        assert_eq!(without_main_block(script.as_bytes()), b"a = 1\nelse:\n    e()\n");
    }

    #[test]
    fn a_crates_sources_are_those_that_cargo_lists_but_for_gradhives_and_generated_ones() {
        let scratch = tempfile::tempdir().unwrap();
        let folder = scratch.path().canonicalize().unwrap().join("my zoo");
        let names = ["src/main.rs", "../shared/lib.rs", "sdk/lib.rs", "target/release/out/a.rs"];
        for path in names.iter().chain(&["Cargo.toml"]).map(|name| folder.join(name)) {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "").unwrap();
        }
        let escaped = |name| folder.join(name).to_string_lossy().replace(' ', "\\ ");
        let list = format!("{}: {}\n", escaped("target/release/zoo"), names.map(escaped).join(" "));
        fs::write(folder.join("target/release/zoo.d"), list).unwrap();

        let sources = crate_sources(&folder, &folder.join("target/release/zoo")).unwrap();
        let found = Vec::from_iter(sources.into_iter().map(|(name, _)| name));
        assert_eq!(found, ["src/main.rs", "../shared/lib.rs", "Cargo.toml"]);
    }
}
