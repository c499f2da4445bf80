//! `gradhive zoo init`.

use std::fs;
use std::path::Path;

use gradhive_core::{Error, Result};
use gradhive_storage::store;

use super::sample::clicks;
use crate::display::print;

/// The crates that a Rust plugin depends on, as this program was built from them. They are in no
/// registry, and a copy can't be of another version.
const SDK: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/sdk.rs"));

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Language {
    Python,
    Rust,
}

macro_rules! template {
    ($name:literal) => {
        include_str!(concat!("../../templates/", $name)).to_owned()
    };
}

pub fn run(folder: &Path, language: Language) -> Result<()> {
    let entries = store::named(folder, fs::read_dir(folder))?;
    if store::is_file(folder)? || entries.is_some_and(|mut found| found.next().is_some()) {
        let folder = folder.display();
        return Err(Error::input(format!("{folder} exists and is not empty; name a new folder")));
    }
    let (own, model_def) = match language {
        Language::Python => (python(), "model.Clicks"),
        Language::Rust => (rust(folder)?, "clicks"),
    };
    let shared = [
        ("job.toml", template!("job.toml").replace("MODEL_DEF", model_def)),
        ("data/train.csv", clicks(8000, 1)),
        ("data/test.csv", clicks(2000, 2)),
    ];
    let sdk = SDK.iter().filter(|_| language == Language::Rust).map(|&(name, text)| {
        // The lock pins the versions that gradhive is tested with.
        (Path::new(if name == "Cargo.lock" { "" } else { "sdk" }).join(name), text.to_owned())
    });
    let files = own.into_iter().chain(shared).map(|(name, text)| (name.into(), text));
    for (name, text) in files.chain(sdk) {
        let path = folder.join(name);
        let written =
            path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(&path, text));
        written.map_err(|e| Error::input(format!("can't write {}: {e}", path.display())))?;
    }
    let (model, test) = match language {
        Language::Python => ("model.py", "pytest"),
        Language::Rust => ("src/main.rs", "cargo test --release"),
    };
    print(&format!(
        "Made a plugin in {}. The model is in {model}. In that folder:
  gradhive zoo check
  gradhive train job.toml
  {test}
",
        folder.display()
    ))
}

fn python() -> Vec<(&'static str, String)> {
    vec![
        ("model.py", template!("python/model.py")),
        ("test_faults.py", template!("python/test_faults.py")),
        (".gitignore", "__pycache__\n/jobs\n".to_owned()),
    ]
}

fn rust(folder: &Path) -> Result<Vec<(&'static str, String)>> {
    let libtorch = std::path::absolute(gradhive_launch::libtorch::to_build_on()?);
    let libtorch = serde_json::json!(libtorch.map_err(Error::input)?.to_string_lossy());
    let named = |text: String| text.replace("my-zoo", &crate_name(folder));
    Ok(vec![
        ("Cargo.toml", named(template!("rust/manifest.toml"))),
        ("build.rs", include_str!("../../../../model_zoo/build.rs").to_owned()),
        ("src/main.rs", template!("rust/main.rs")),
        ("tests/faults.rs", named(template!("rust/faults.rs"))),
        (".cargo/config.toml", format!("[env]\nLIBTORCH = {libtorch}\n\n{}", profile())),
        (".gitignore", "/.cargo\n/.target*\n/jobs\n/target\n".to_owned()),
    ])
}

/// The end of gradhive's own manifest, which says what isn't worth the time to optimize. Cargo reads
/// no profile from `sdk/`, and in the plugin's manifest it would warn of each crate that isn't used.
fn profile() -> &'static str {
    let (_, manifest) = SDK.iter().find(|(name, _)| *name == "Cargo.toml").expect("it is listed");
    &manifest[manifest.find("[profile.").expect("it has a profile")..]
}

/// The ending keeps it from being the name of a dependency, or one that Cargo forbids.
fn crate_name(folder: &Path) -> String {
    let whole = std::path::absolute(folder).unwrap_or_default();
    let name = whole.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
    let words = name.split(|c: char| !c.is_ascii_alphanumeric());
    let words = words.skip_while(|word| !word.starts_with(|c: char| c.is_ascii_alphabetic()));
    let words = Vec::from_iter(words.filter(|word| !["", "zoo"].contains(word)));
    format!("{}-zoo", if words.is_empty() { "my".to_owned() } else { words.join("-") })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_folder_gives_a_name_that_cargo_takes() {
        let names = ["/a/My Model", "/a/my_zoo", "/a/2024", "/a/test", "/a/\"é\n"];
        assert_eq!(
            names.map(|name| crate_name(name.as_ref())),
            ["my-model-zoo", "my-zoo", "my-zoo", "test-zoo", "my-zoo"]
        );
    }
}
