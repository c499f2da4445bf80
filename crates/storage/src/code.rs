//! Which code a plugin's model was trained with. The weights mean nothing under other code.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gradhive_core::Error;
use serde::{Deserialize, Serialize};

/// Digests of a plugin's code. They don't depend on where it is, so it may move. A built-in model has none.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Code {
    /// Of each source file, by its path in the zoo or in its package.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub files: BTreeMap<String, String>,
    /// Of a Rust plugin's program.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub program: Option<String>,
}

impl Code {
    /// Whether nothing is known of it: it is built in, or was trained before code was recorded.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// A Python module is the same module when it has become a package, or the other way round.
    fn digest_of(&self, name: &str) -> Option<&String> {
        let other_form = match name.strip_suffix("/__init__.py") {
            Some(module) => format!("{module}.py"),
            None => format!("{}/__init__.py", name.strip_suffix(".py").unwrap_or(name)),
        };
        self.files.get(name).or(self.files.get(&other_form))
    }

    /// What differs in the code `now`, in words, if it is other code.
    pub fn change_in(&self, now: &Self) -> Option<String> {
        // Only files that both have are compared, since scoring may leave out the data reader. A new
        // import nearly always shows as a change in the file that makes it.
        let pairs = Vec::from_iter(
            self.files.iter().filter_map(|(name, then)| Some((name, then == now.digest_of(name)?))),
        );
        let changed =
            Vec::from_iter(pairs.iter().filter(|pair| !pair.1).map(|pair| pair.0.as_str()));
        match (&self.program, &now.program) {
            _ if self.is_empty() => None,
            _ if now.is_empty() => Some("this is the built-in model of the same name".to_owned()),
            (Some(then), Some(now)) if then == now => None,
            // A model's language follows from its name, so the user has renamed it in model.json.
            (Some(_), None) | (None, Some(_)) => None,
            _ if !changed.is_empty() => Some(format!("{} changed", changed.join(", "))),
            // The same sources give another program in another folder, or with another compiler.
            _ if !pairs.is_empty() => None,
            _ => Some("it is another program".to_owned()),
        }
    }
}

/// A plugin as some job ran it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct PluginRun {
    pub model_zoo: Option<PathBuf>,
    pub model_def: String,
    pub data_reader: Option<String>,
    pub code: Code,
}

/// The one file of the zoo that the Python package makes for a class that was defined in a notebook.
pub(crate) const NOTEBOOK_MODULE: &str = "gradhive_notebook.py";

impl PluginRun {
    /// Whether its model was defined in a notebook, and so has no file that the user keeps.
    pub fn is_from_notebook(&self) -> bool {
        self.code.files.contains_key(NOTEBOOK_MODULE)
    }
}

/// `code.json`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CodeRecord {
    /// What the job's workers ran.
    #[serde(flatten)]
    pub run: PluginRun,
    /// Where they found each file that is outside the zoo.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub places: BTreeMap<String, PathBuf>,
}

/// The error for scoring a model with code that has this `change`.
pub fn other_code_to_score(change: &str) -> Error {
    Error::input(format!(
        "the plugin's code is not the code that trained this model: {change}; give that code as \
         --model-zoo, or add --allow-changed-code if it computes the same"
    ))
}

/// The error for going on with the job in `folder` with code that has this `change`.
pub fn other_code_to_train(folder: &Path, change: &str) -> Error {
    Error::input(format!(
        "{} holds a job of other code: {change}; choose another --job-dir, with \
         --checkpoint-dir-for-init to start from its weights, or put the code back, or add \
         --allow-changed-code to go on with this job",
        folder.display()
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_module_that_became_a_package_is_still_compared() {
        let code = |name: &str, digest: &str| Code {
            files: [(name.into(), digest.into()), ("util.py".into(), "u".into())].into(),
            program: None,
        };
        let (module, package) = (code("net.py", "a"), code("net/__init__.py", "b"));
        assert!(module.change_in(&package).is_some() && package.change_in(&module).is_some());
    }

    #[test]
    fn a_crate_is_the_same_code_if_its_program_or_its_sources_are() {
        let code = |program: &str, source: Option<&str>| Code {
            files: source.into_iter().map(|digest| ("src/main.rs".into(), digest.into())).collect(),
            program: Some(program.into()),
        };
        let trained = code("p", Some("s"));
        for same in [code("p", None), code("p", Some("edited")), code("rebuilt", Some("s"))] {
            assert_eq!(trained.change_in(&same), None, "{same:?}");
        }
        assert_eq!(
            trained.change_in(&code("rebuilt", Some("edited"))).unwrap(),
            "src/main.rs changed"
        );
        assert!(trained.change_in(&code("rebuilt", None)).is_some());
        assert!(trained.change_in(&Code::default()).is_some());
        assert_eq!(Code::default().change_in(&trained), None);
    }
}
