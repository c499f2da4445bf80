//! A Delta table's columns, and where each is in one of its files.
//!
//! A file keeps the columns that it was written with. The table may since have added some, and with
//! *column mapping*, under which files know a column by a fixed name or id, renamed or dropped some.

use std::collections::{BTreeMap, HashMap};
use std::io;

use arrow_schema::Fields;
use delta_kernel::scan::Scan;
use delta_kernel::schema::{ColumnMetadataKey, DataType, MetadataValue, StructField};
use delta_kernel::table_features::ColumnMappingMode;
use gradhive_core::quoted;
use parquet::arrow::PARQUET_FIELD_ID_META_KEY;

use crate::source::damage;

/// For each column of the table that a file calls otherwise, its name there. `None` if the file lacks it.
type StoredNames = BTreeMap<String, Option<String>>;

/// A column, or a field of a struct.
#[derive(Debug)]
struct Column {
    /// As in `outer.inner`.
    name: String,
    /// What identifies it in a file: the stored names in lower case, or the ids, joined by dots.
    key: String,
    is_struct: bool,
}

#[derive(Debug)]
pub(crate) struct Columns {
    mode: ColumnMappingMode,
    /// Those that are in the files. A struct comes before its fields.
    stored: Vec<Column>,
    /// The name of each partition column, and its name in the log.
    partitions: Vec<(String, String)>,
}

fn joined(outer: &str, inner: &str) -> String {
    if outer.is_empty() { inner.to_owned() } else { format!("{outer}.{inner}") }
}

impl Columns {
    pub(super) fn of(scan: &Scan) -> io::Result<Self> {
        let mode = scan.snapshot().table_properties().column_mapping_mode;
        let mode = mode.unwrap_or(ColumnMappingMode::None);
        let mut columns = Self { mode, stored: Vec::new(), partitions: Vec::new() };
        for field in scan.logical_schema().fields() {
            let stored_name = columns.stored_name(field)?;
            if scan.physical_schema().contains(stored_name) {
                columns.add(field, ("", ""))?;
            } else {
                columns.partitions.push((field.name().trim().to_owned(), stored_name.clone()));
            }
        }
        let in_files = scan.logical_schema().num_fields() - columns.partitions.len();
        if in_files != scan.physical_schema().num_fields() {
            return Err(damage("it has column mapping, but its protocol doesn't allow that"));
        }
        Ok(columns)
    }

    pub(super) fn is_mapped(&self) -> bool {
        self.mode != ColumnMappingMode::None
    }

    fn stored_name<'a>(&self, field: &'a StructField) -> io::Result<&'a String> {
        match field.get_config_value(&ColumnMetadataKey::ColumnMappingPhysicalName) {
            _ if !self.is_mapped() => Ok(field.name()),
            Some(MetadataValue::String(name)) => Ok(name),
            _ => Err(damage(format!("column mapping has no name for {}", quoted(field.name())))),
        }
    }

    fn add(&mut self, field: &StructField, (outer, outer_key): (&str, &str)) -> io::Result<()> {
        let own_key = match (self.mode, field.column_mapping_id()) {
            (ColumnMappingMode::Id, Some(id)) => id.to_string(),
            (ColumnMappingMode::Id, None) => {
                return Err(damage(format!(
                    "column mapping has no id for {}",
                    quoted(field.name())
                )));
            }
            _ => self.stored_name(field)?.to_lowercase(),
        };
        let (name, key) = (joined(outer, field.name()), joined(outer_key, &own_key));
        let inner =
            if let DataType::Struct(inner) = field.data_type() { Some(inner) } else { None };
        let is_struct = inner.is_some();
        self.stored.push(Column { name: name.trim().to_owned(), key: key.clone(), is_struct });
        let mut fields = inner.into_iter().flat_map(|inner| inner.fields());
        fields.try_for_each(|field| self.add(field, (&name, &key)))
    }

    /// A file's partitions, from its `values` in the log. A null is empty, as in Hive's folders.
    pub(super) fn partition_values(
        &self,
        values: &HashMap<String, String>,
    ) -> Vec<(String, String)> {
        let with_value = |(name, stored_name): &(String, String)| {
            let found = values.iter().find(|(key, _)| key.eq_ignore_ascii_case(stored_name));
            (name.clone(), found.map_or("", |(_, value)| value.trim()).to_owned())
        };
        self.partitions.iter().map(with_value).collect()
    }

    /// The table's columns as a file has them, and the `stored_names` of its
    /// [`TablePart`](super::TablePart). The file has `fields`, which are read as the columns `names`.
    pub(crate) fn in_file(
        &self,
        fields: &Fields,
        names: &[String],
    ) -> io::Result<(Vec<String>, StoredNames)> {
        let mut by_key = HashMap::new();
        self.add_keys(fields, ("", ""), &mut by_key)?;
        let (mut columns, mut stored_names) = (Vec::new(), BTreeMap::new());
        for Column { name, key, is_struct } in &self.stored {
            let stored = by_key.get(key).filter(|stored| names.contains(stored));
            // Only a struct that is read as one value, such as a vector, is a column itself.
            if *is_struct && stored.is_none() {
                continue;
            }
            if stored != Some(name) {
                stored_names.insert(name.clone(), stored.cloned());
            }
            columns.push(name.clone());
        }
        Ok((columns, stored_names))
    }

    /// Adds the name of each of a file's `fields`, at any depth, under its key.
    fn add_keys(
        &self,
        fields: &Fields,
        (outer, outer_key): (&str, &str),
        by_key: &mut HashMap<String, String>,
    ) -> io::Result<()> {
        for field in fields {
            let name = joined(outer, field.name());
            let own_key = match (self.mode, field.metadata().get(PARQUET_FIELD_ID_META_KEY)) {
                (ColumnMappingMode::Id, Some(id)) => id.clone(),
                (ColumnMappingMode::Id, None) => {
                    let name = quoted(&name);
                    return Err(damage(format!(
                        "its table maps columns by id, and {name} has none"
                    )));
                }
                _ => field.name().to_lowercase(),
            };
            let key = joined(outer_key, &own_key);
            if let arrow_schema::DataType::Struct(inner) = field.data_type() {
                self.add_keys(inner, (&name, &key), by_key)?;
            }
            by_key.insert(key, name.trim().to_owned());
        }
        Ok(())
    }
}
