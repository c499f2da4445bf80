//! Class folders of PNG or JPEG files. Each image is a record, labelled by the folder that it is under.

use std::io::{self, BufRead};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gradhive_storage::store;

use super::packed::{self, Records};
use super::row::MAX_RECORD_BYTES;
use crate::files::{self, Listing};
use crate::value::{Value, framed};

pub(super) const COLUMNS: [&str; 3] = ["label", "image", "path"];

pub(crate) fn is_image_name(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    ["png", "jpg", "jpeg"].iter().any(|known| extension.eq_ignore_ascii_case(known))
}

/// Where the `record`th image is, for an error.
pub(super) fn path_of(folder: &Path, record: u64) -> Option<PathBuf> {
    Some(Images::open(folder, &[]).ok()?.listing.files.get(record as usize)?.0.clone())
}

pub(super) struct Images {
    listing: Arc<Listing>,
    columns: Vec<String>,
}

impl Images {
    pub(super) fn open(path: &Path, columns: &[String]) -> io::Result<Self> {
        let mut listing = files::expand(path).map_err(io::Error::other)?;
        listing.files.retain(|(path, _)| is_image_name(path));
        Ok(Self { listing: listing.into(), columns: columns.to_vec() })
    }
}

impl Records for Images {
    fn packed(&self, mut range: Range<u64>) -> io::Result<Box<dyn BufRead + Send>> {
        let (listing, columns) = (self.listing.clone(), self.columns.clone());
        Ok(packed::stream(move |out| {
            let Some((path, size)) = range.next().and_then(|at| listing.files.get(at as usize))
            else {
                return Ok(false);
            };
            let named = |why: &dyn std::fmt::Display| {
                io::Error::other(format!("{}: {why}", path.display()))
            };
            let image = match columns.iter().any(|name| name == "image") {
                true if *size > MAX_RECORD_BYTES as u64 - 8192 => {
                    return Err(named(&"it is over 16 MiB; shrink it"));
                }
                true => store::read(path).map_err(|error| named(&error))?,
                false => Vec::new(),
            };
            let relative = path.strip_prefix(&listing.root).unwrap_or(path).to_string_lossy();
            let class = relative.split_once('/').map_or("", |(class, _)| class);
            framed(out, |out| {
                for name in &columns {
                    let cell = match name.as_str() {
                        "label" => class.as_bytes(),
                        "image" => &image,
                        _ => relative.as_bytes(),
                    };
                    framed(out, |out| Value::Text(cell).pack(out));
                }
            });
            Ok(true)
        }))
    }
}
