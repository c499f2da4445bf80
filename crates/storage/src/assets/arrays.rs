//! A `.safetensors` file of flat arrays, which may be larger than memory when it is written or read.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};
use std::marker::PhantomData;
use std::path::{Path, PathBuf};

use bytemuck::Pod;
use gradhive_core::{Error, Result, quoted};
use gradhive_model::values::AssetStamp;
use memmap2::Mmap;
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensors};

use super::Asset;
use crate::checksum::copy_with_checksum;
use crate::safetensors_header::safetensors_header;
use crate::store::{self, Location, Reader, unwritable};

const FORMAT_VERSION: u32 = 1;
const VERSION_KEY: &str = "format_version";

/// What an array may hold.
pub(super) trait Element: Pod {
    const DTYPE: Dtype;
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),*) => {
        $(impl Element for $type { const DTYPE: Dtype = Dtype::$dtype; })*
    };
}
elements!(u8 => U8, u32 => U32, u64 => U64, f32 => F32, f64 => F64);

fn no_room(error: io::Error) -> Error {
    let folder = std::env::temp_dir();
    Error::failed(format!(
        "can't write in {}: {error}; point TMPDIR at a folder with room",
        folder.display()
    ))
}

/// An array that is about to be written.
pub(super) struct Array<'a> {
    name: String,
    dtype: Dtype,
    len: usize,
    bytes: Box<dyn Read + 'a>,
}

impl<'a> Array<'a> {
    pub(super) fn new<T: Element>(name: impl Into<String>, values: &'a [T]) -> Self {
        let bytes = Box::new(bytemuck::cast_slice::<T, u8>(values));
        Self { name: name.into(), dtype: T::DTYPE, len: values.len(), bytes }
    }
}

/// An array that grows in a temporary file.
#[derive(Debug)]
pub(super) struct Spill<T> {
    file: BufWriter<File>,
    pub len: usize,
    element: PhantomData<T>,
}

impl<T: Element> Spill<T> {
    pub(super) fn new() -> Result<Self> {
        let file = BufWriter::new(tempfile::tempfile().map_err(no_room)?);
        Ok(Self { file, len: 0, element: PhantomData })
    }

    pub(super) fn push(&mut self, value: T) -> Result<()> {
        self.len += 1;
        self.file.write_all(bytemuck::bytes_of(&value)).map_err(no_room)
    }

    pub(super) fn into_array(self, name: &str) -> Result<Array<'static>> {
        let mut file = self.file.into_inner().map_err(|error| no_room(error.into_error()))?;
        file.rewind().map_err(no_room)?;
        Ok(Array { name: name.to_owned(), dtype: T::DTYPE, len: self.len, bytes: Box::new(file) })
    }
}

pub(super) fn write(file: &Location, mut arrays: Vec<Array>) -> Result<Asset> {
    // The widest elements come first, so that each array is aligned when the file is mapped.
    arrays.sort_by_key(|array| std::cmp::Reverse(array.dtype.bitsize()));
    let mut end = 0;
    let describe = |Array { name, dtype, len, .. }: &Array| {
        let start = end;
        end += len * dtype.bitsize() / 8;
        (name.clone(), TensorInfo { dtype: *dtype, shape: vec![*len], data_offsets: (start, end) })
    };
    let version = [(VERSION_KEY.to_owned(), FORMAT_VERSION.to_string())].into();
    let metadata = Metadata::new(Some(version), arrays.iter().map(describe).collect());
    let header = safetensors_header(&metadata.map_err(Error::failed)?)?;
    let mut contents: Box<dyn Read> = Box::new(header.as_slice());
    for array in arrays {
        contents = Box::new(contents.chain(array.bytes));
    }
    let stamp = store_all(contents, file).map_err(|error| unwritable(file.path(), error))?;
    Ok(Asset { path: file.path().to_owned(), stamp })
}

fn store_all(contents: impl Read, file: &Location) -> io::Result<AssetStamp> {
    let mut out = file.store().create(file.path())?;
    let (bytes, xxh3) = copy_with_checksum(contents, &mut out)?;
    out.finish().map(|()| AssetStamp { bytes, xxh3 })
}

impl Asset {
    fn damaged(&self, why: impl std::fmt::Display) -> Error {
        damaged(&self.path, why)
    }

    fn reader(&self) -> Result<Reader> {
        Reader::open(&self.path).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => Error::input(format!(
                "{} is missing; copy the whole model again, and use a checkpoint only inside its job's folder",
                self.path.display()
            )),
            _ => store::unreadable(&self.path, &error),
        })
    }

    fn check(&self, found: &AssetStamp) -> Result<()> {
        if *found == self.stamp {
            Ok(())
        } else {
            Err(self.damaged("its checksum is not the model's"))
        }
    }

    /// Copies it to `file`, and fails if it is not what it should be.
    pub(crate) fn copy_to(&self, file: &Location) -> Result<()> {
        let copied = store_all(self.reader()?.stream(), file);
        self.check(&copied.map_err(|error| unwritable(file.path(), error))?)
    }
}

fn damaged(path: &Path, why: impl std::fmt::Display) -> Error {
    Error::input(format!("{} is damaged: {why}; copy the model again", path.display()))
}

/// A checked copy of such a file, which nothing else can change.
#[derive(Debug)]
pub(super) struct Arrays {
    path: PathBuf,
    map: Mmap,
    header: Metadata,
    data_offset: usize,
}

impl Arrays {
    pub(super) fn open(asset: &Asset) -> Result<Self> {
        let mut copy = tempfile::tempfile().map_err(no_room)?;
        let (bytes, xxh3) =
            copy_with_checksum(asset.reader()?.stream(), &mut copy).map_err(|error| match error
                .kind()
            {
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => no_room(error),
                _ => store::unreadable(&asset.path, &error),
            })?;
        asset.check(&AssetStamp { bytes, xxh3 })?;
        // SAFETY: the file has no name, and this process writes no more to it.
        let map = unsafe { Mmap::map(&copy) }.map_err(no_room)?;
        let (length, header) = SafeTensors::read_metadata(&map).map_err(|e| asset.damaged(e))?;
        let version = header.metadata().as_ref().and_then(|all| all.get(VERSION_KEY)?.parse().ok());
        match version.ok_or_else(|| asset.damaged("it has no format version"))? {
            FORMAT_VERSION => {}
            other => {
                return Err(Error::input(format!(
                    "{} has format version {other}, but this gradhive reads {FORMAT_VERSION}; upgrade it",
                    asset.path.display()
                )));
            }
        }
        Ok(Self { path: asset.path.clone(), map, header, data_offset: size_of::<u64>() + length })
    }

    pub(super) fn names(&self) -> Vec<String> {
        self.header.offset_keys()
    }

    pub(super) fn get<T: Element>(&self, name: &str) -> Result<&[T]> {
        let info = self.header.info(name).filter(|info| info.dtype == T::DTYPE);
        let data = &self.map[self.data_offset..];
        info.and_then(|info| {
            bytemuck::try_cast_slice(&data[info.data_offsets.0..info.data_offsets.1]).ok()
        })
        .ok_or_else(|| damaged(&self.path, format!("it has no array {}", quoted(name))))
    }

    /// Fails unless its arrays `agree` with each other.
    pub(super) fn require(&self, agree: bool) -> Result<()> {
        if agree { Ok(()) } else { Err(damaged(&self.path, "its arrays don't fit together")) }
    }
}

/// Whether `ends` cut so many values into runs.
pub(super) fn are_ends_of(ends: &[u64], values: usize) -> bool {
    ends.is_sorted() && ends.last().copied().unwrap_or(0) == values as u64
}

/// The run with this `number`.
pub(super) fn run(ends: &[u64], number: usize) -> std::ops::Range<usize> {
    number.checked_sub(1).map_or(0, |before| ends[before] as usize)..ends[number] as usize
}
