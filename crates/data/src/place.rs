//! Where a record is, for messages.

use crate::Dataset;

impl Dataset {
    /// The file and row of the record with this number. Rows count from 1, after any header, and
    /// those that were skipped count too.
    pub fn place_of(&self, mut record: u64) -> String {
        for indexed in &self.files {
            if record < indexed.records {
                let skipped = indexed.skipped.partition_point(|skipped| skipped.after <= record);
                let row = record + skipped as u64 + 1;
                return format!("{}, row {row}", indexed.file.path.display());
            }
            record -= indexed.records;
        }
        "past the end of the data".to_owned()
    }
}
