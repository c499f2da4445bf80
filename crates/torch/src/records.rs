//! What a plugin's data reader gives.

use std::io::Write;

use serde::Serialize;

use crate::Result;

/// Takes the records of one file. See [`Zoo::reader`](crate::Zoo::reader).
pub struct Records<'a>(pub(crate) &'a mut dyn Write);

impl Records<'_> {
    /// Adds a record: a struct or a map, whose fields are its columns. Each is a number, text, a
    /// list, or `None` if it is missing.
    pub fn push(&mut self, record: &impl Serialize) -> Result<()> {
        let mut line = serde_json::to_vec(record)?;
        if !line.starts_with(b"{") {
            return Err("a record must be a struct or a map, so that its columns have names".into());
        }
        line.push(b'\n');
        Ok(self.0.write_all(&line)?)
    }
}
