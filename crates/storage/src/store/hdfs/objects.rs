//! Lets Delta's library read HDFS, with the same deadlines, retries and errors as all other reads.

use std::fmt;
use std::io;
use std::path::PathBuf;

use async_trait::async_trait;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use object_store::path::Path as Key;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, GetResultPayload, ListResult, MultipartUpload,
    ObjectMeta, ObjectStore, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};

use super::files_under;
use crate::store::{Fault, Reader};

/// One cluster, for reading only.
#[derive(Debug)]
pub(super) struct Objects {
    /// Its URL, which ends in a slash.
    pub root: String,
}

impl Objects {
    fn url(&self, key: &Key) -> PathBuf {
        format!("{}{key}", self.root).into()
    }
}

fn describe(location: Key, size: u64) -> ObjectMeta {
    ObjectMeta { location, size, last_modified: Default::default(), e_tag: None, version: None }
}

async fn in_thread<T: Send + 'static>(
    url: PathBuf,
    call: impl FnOnce(PathBuf) -> io::Result<T> + Send + 'static,
) -> Result<T> {
    let path = url.display().to_string();
    let outcome = tokio::task::spawn_blocking(|| call(url)).await.map_err(io::Error::other);
    outcome.flatten().map_err(|error| match Fault::of(&error) {
        Fault::Absent => Error::NotFound { path, source: error.into() },
        _ => Error::Generic { store: "HDFS", source: error.into() },
    })
}

fn unsupported<T>() -> Result<T> {
    Err(Error::NotSupported { source: "only reads and whole listings are".into() })
}

impl fmt::Display for Objects {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        to.write_str(&self.root)
    }
}

#[async_trait]
impl ObjectStore for Objects {
    async fn get_opts(&self, key: &Key, options: GetOptions) -> Result<GetResult> {
        let location = key.clone();
        in_thread(self.url(key), move |url| {
            let file = Reader::open(&url)?;
            let range = match options.range {
                _ if options.head => 0..0,
                Some(range) => range.as_range(file.size()).map_err(io::Error::other)?,
                None => 0..file.size(),
            };
            let bytes = stream::iter([Ok(file.range(range.clone())?)]).boxed();
            Ok(GetResult {
                payload: GetResultPayload::Stream(bytes),
                meta: describe(location, file.size()),
                range,
                attributes: Default::default(),
                extensions: Default::default(),
            })
        })
        .await
    }

    /// In name order, which the library relies on.
    fn list(&self, prefix: Option<&Key>) -> BoxStream<'static, Result<ObjectMeta>> {
        let root_length = self.root.len();
        let listed = in_thread(self.url(prefix.unwrap_or(&Key::default())), move |url| {
            let mut files = Vec::new();
            for (path, size) in files_under(&url, &|_| true)? {
                let key = Key::parse(&path.to_string_lossy()[root_length..]);
                files.push(describe(key.map_err(io::Error::other)?, size));
            }
            files.sort_by(|one, other| one.location.cmp(&other.location));
            Ok(stream::iter(files).map(Ok))
        });
        stream::once(listed).try_flatten().boxed()
    }

    async fn list_with_delimiter(&self, _: Option<&Key>) -> Result<ListResult> {
        unsupported()
    }

    async fn put_opts(&self, _: &Key, _: PutPayload, _: PutOptions) -> Result<PutResult> {
        unsupported()
    }

    async fn put_multipart_opts(
        &self,
        _: &Key,
        _: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        unsupported()
    }

    async fn copy_opts(&self, _: &Key, _: &Key, _: CopyOptions) -> Result<()> {
        unsupported()
    }

    fn delete_stream(&self, _: BoxStream<'static, Result<Key>>) -> BoxStream<'static, Result<Key>> {
        stream::iter([unsupported()]).boxed()
    }
}
