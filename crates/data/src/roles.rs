//! Which columns are features, and of which kind: from the job's settings, or else from the data.

use std::collections::HashMap;

use gradhive_core::settings::{FeatureSettings, NameList, Settings};
use gradhive_core::{Error, Result, quoted, unknown_name};
use gradhive_model::{DenseFeature, Label, LabelKind, Schema, SparseFeature};

use crate::decode::is_missing_number;
use crate::format::libsvm::{self, Layout};
use crate::format::{DataFile, Format};

const USUAL_LABELS: [&str; 3] = ["label", "target", "y"];
const SAMPLE_ROWS: u64 = 10_000;

/// The schema before anything is fitted: numbers are unscaled and the label has no classes.
pub(crate) fn assign(files: &[DataFile], settings: &Settings) -> Result<Schema> {
    let file = &files[0];
    let find = |flag: &str, name: &String| file.column(name).map_err(|e| e.within(flag));
    let find_all = |flag: &str, names: &NameList| -> Result<Vec<usize>> {
        names.0.iter().map(|name| find(flag, name)).collect()
    };
    let label =
        settings.label.as_ref().map_or_else(|| usual_label(file), |name| find("--label", name))?;
    let weight = settings.weight.as_ref().map(|name| find("--weight", name)).transpose()?;
    let mut dense = find_all("--dense-features", &settings.dense_features)?;
    let mut sparse = find_all("--sparse-features", &settings.sparse_features)?;
    if dense.is_empty() && sparse.is_empty() {
        let numeric = numeric_columns(files)?;
        // A column with no name is the row number that pandas writes.
        let is_feature =
            |&c: &usize| c != label && Some(c) != weight && !file.columns[c].is_empty();
        (dense, sparse) =
            (0..numeric.len()).filter(is_feature).partition(|&column| numeric[column]);
    }
    if dense.is_empty() && sparse.is_empty() {
        return Err(Error::input(format!(
            "{} has no column to use as a feature",
            file.path.display()
        )));
    }
    let mut flags = HashMap::new();
    for (flag, columns) in [
        ("--label", &[label][..]),
        ("--weight", weight.as_slice()),
        ("--dense-features", &dense),
        ("--sparse-features", &sparse),
    ] {
        for &column in columns {
            if let Some(earlier) = flags.insert(column, flag) {
                let name = quoted(&file.columns[column]);
                return Err(Error::input(format!(
                    "{name} is in {earlier} and again in {flag}; keep one"
                )));
            }
        }
    }

    let dense_feature = |column: usize| match &file.format {
        Format::Idx(header) => DenseFeature::new(&file.columns[column], header.shape.clone()),
        _ => DenseFeature::new(&file.columns[column], Vec::new()),
    };
    let sparse_feature = |column: usize| {
        let name = &file.columns[column];
        match &file.format {
            // An index means the same wherever it stands in the row.
            Format::Libsvm(Layout::Fields(_)) => SparseFeature::new(name, libsvm::FEATURES, false),
            format => SparseFeature::new(name, name, *format == Format::Libsvm(Layout::List)),
        }
    };
    let mut schema = Schema::new(
        dense.into_iter().map(dense_feature).collect(),
        sparse.into_iter().map(sparse_feature).collect(),
        Label::new(&file.columns[label], LabelKind::Regression, Vec::new()),
    );
    schema.weight = weight.map(|column| file.columns[column].clone());
    if let Format::Libsvm(Layout::Fields(count)) = file.format {
        schema.libsvm_fields = Some(count);
    }
    Ok(schema)
}

fn usual_label(file: &DataFile) -> Result<usize> {
    USUAL_LABELS.iter().find_map(|name| file.column(name).ok()).ok_or_else(|| {
        let columns: Vec<String> = file.columns.iter().take(50).map(|name| quoted(name)).collect();
        Error::input(format!(
            "{} has no column called label, target or y; pick one of {} with --label, \
             and give --column-names if the file has no header",
            file.path.display(),
            columns.join(", ")
        ))
    })
}

/// Which of the first file's columns hold numbers, by the data's first rows.
fn numeric_columns(files: &[DataFile]) -> Result<Vec<bool>> {
    let columns = &files[0].columns;
    match &files[0].format {
        Format::Delimited { .. } => {}
        Format::Libsvm(Layout::Dense(_)) | Format::Idx(_) => return Ok(vec![true; columns.len()]),
        Format::Libsvm(_) => return Ok(vec![false; columns.len()]),
    }
    let mut tallies = vec![Tally::default(); columns.len()];
    let mut rows = 0;
    for file in files {
        if rows >= SAMPLE_ROWS {
            break;
        }
        let places: Vec<_> = columns.iter().map(|name| file.column(name).ok()).collect();
        file.scan(|row| {
            for (tally, place) in tallies.iter_mut().zip(&places) {
                tally.add(place.map_or(b"", |column| row.text(column)));
            }
            rows += 1;
            Ok(rows < SAMPLE_ROWS)
        })?;
    }
    Ok(tallies
        .iter()
        .zip(columns)
        .map(|(tally, name)| tally.is_numeric() && !names_an_id(name))
        .collect())
}

fn names_an_id(name: &str) -> bool {
    let lower = name.to_lowercase();
    lower == "id"
        || ["_id", "-id", " id"].iter().any(|end| lower.ends_with(end))
        || name.ends_with("Id")
}

#[derive(Clone, Copy, Debug, Default)]
struct Tally {
    numbers: u64,
    words: u64,
    /// Some value, such as `007`, is a code however much it looks like a number.
    padded: bool,
}

impl Tally {
    fn add(&mut self, text: &[u8]) {
        // `1,5`, `1 163` and `$5` count as numbers, so that they are refused later rather than hashed.
        let bare = String::from_utf8_lossy(text)
            .replace([',', ' ', '\u{a0}', '\u{202f}', '$', '€', '£', '%'], "");
        if fast_float2::parse::<f64, _>(bare).is_ok() {
            self.numbers += 1;
            self.padded |= matches!(text, [b'0', b'0'..=b'9', ..]);
        } else if !is_missing_number(text) {
            self.words += 1;
        }
    }

    /// A few words among numbers are mistakes to report, not a reason to hash the column.
    fn is_numeric(&self) -> bool {
        self.numbers > 2 * self.words && !self.padded
    }
}

/// The `[features.NAME]` table of each feature that has one.
pub(crate) fn feature_settings<'a>(
    schema: &Schema,
    settings: &'a Settings,
) -> Result<HashMap<String, &'a FeatureSettings>> {
    let dense = schema.dense.iter().map(|feature| (&feature.name, true));
    let known: Vec<_> = dense.chain(schema.sparse.iter().map(|f| (&f.name, false))).collect();
    let mut by_name = HashMap::new();
    for (names, own) in &settings.features {
        for name in names.parse::<NameList>()?.0 {
            let refuse = |why: &str| Error::input(format!("[features]: {} {why}", quoted(&name)));
            match known.iter().find(|(known, _)| **known == name) {
                None => {
                    let names = known.iter().map(|(name, _)| name);
                    return Err(unknown_name("feature", &name, names).within("[features]"));
                }
                Some((_, true)) if own.namespace.is_some() => {
                    return Err(refuse("is dense, so it takes no `namespace`"));
                }
                Some((_, false)) if own.transform.is_some() => {
                    return Err(refuse("is sparse, so it takes no `transform`"));
                }
                _ if by_name.contains_key(&name) => return Err(refuse("is given twice")),
                _ => by_name.insert(name, own),
            };
        }
    }
    Ok(by_name)
}
