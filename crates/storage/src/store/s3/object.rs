//! Blocking requests for one object.

use std::io::{self, ErrorKind, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use gradhive_core::paths::bucket_and_key;
use object_store::aws::AmazonS3;
use object_store::path::Path as Key;
use object_store::{GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, WriteMultipart};

use super::client::{Bucket, Purpose};
use crate::store::remote::{Ranges, RemoteFile};
use crate::store::runtime::Pending;
use crate::store::{NewFile, is_transient};

/// S3 takes 10,000 parts, so an object may have 312 GiB.
const PART_BYTES: usize = 32 << 20;
const PARTS_IN_FLIGHT: usize = 2;
const READS_IN_FLIGHT: usize = 16;
const READ_BYTES: u64 = 16 << 20;
/// A larger request is an upload, which may rightly take minutes.
const SMALL_BYTES: usize = 1 << 20;

/// A request that is on its way.
pub(super) struct Request<T> {
    bucket: Arc<Bucket>,
    outcome: Pending<object_store::Result<T>>,
}

impl<T: Send + 'static> Request<T> {
    fn start(
        bucket: &Arc<Bucket>,
        call: impl Future<Output = object_store::Result<T>> + Send + 'static,
    ) -> Self {
        Self { bucket: bucket.clone(), outcome: Pending::start(call) }
    }

    pub(super) fn answer(self) -> io::Result<T> {
        self.bucket.interpret(self.outcome.wait()?)
    }
}

/// A request for an object's size and version that is on its way.
pub(super) struct Head(Object, Request<ObjectMeta>);

impl Head {
    pub(super) fn answer(self) -> io::Result<ObjectMeta> {
        let Self(object, request) = self;
        // The reply to a HEAD has no body, so only a GET can say why it was refused.
        request.answer().map_err(|error| match is_transient(&error) {
            true => object.read_one_byte().err().unwrap_or(error),
            false => error,
        })
    }
}

/// A key in a bucket, which may not exist.
#[derive(Clone, Debug)]
pub(super) struct Object {
    bucket: Arc<Bucket>,
    client: AmazonS3,
    key: Key,
}

impl Object {
    pub(super) fn at(url: &Path) -> io::Result<Self> {
        let (bucket, key) = bucket_and_key(url).ok_or(ErrorKind::InvalidInput)?;
        let (bucket, key) = (Bucket::named(bucket)?, Key::parse(key).map_err(io::Error::other)?);
        Ok(Self { client: bucket.client(bucket.usual_purpose())?, bucket, key })
    }

    pub(super) fn client(self) -> AmazonS3 {
        self.client
    }

    fn with_client_for(&self, purpose: Purpose) -> io::Result<Self> {
        Ok(Self { client: self.bucket.client(purpose)?, ..self.clone() })
    }

    fn start<T: Send + 'static, F>(&self, call: impl FnOnce(AmazonS3, Key) -> F) -> Request<T>
    where
        F: Future<Output = object_store::Result<T>> + Send + 'static,
    {
        Request::start(&self.bucket, call(self.client.clone(), self.key.clone()))
    }

    pub(super) fn ask_head(self) -> Head {
        let request = self.start(|client, key| async move { client.head(&key).await });
        Head(self, request)
    }

    fn read_one_byte(&self) -> io::Result<Bytes> {
        let object = self.with_client_for(Purpose::FirstContact)?;
        object.start(|client, key| async move { client.get_range(&key, 0..1).await }).answer()
    }

    pub(super) fn open(self) -> io::Result<RemoteFile<Version>> {
        let ObjectMeta { size, e_tag, .. } = self.clone().ask_head().answer()?;
        let object = self.with_client_for(Purpose::Requests)?;
        Ok(RemoteFile { source: Version { object, etag: e_tag.clone() }, size, etag: e_tag })
    }

    pub(super) fn get(&self) -> io::Result<Bytes> {
        self.start(|client, key| async move { client.get(&key).await?.bytes().await }).answer()
    }

    pub(super) fn put(&self, contents: &[u8], mode: PutMode) -> io::Result<()> {
        let object = match contents.len() > SMALL_BYTES {
            true => &self.with_client_for(Purpose::Uploads)?,
            false => self,
        };
        let payload = contents.to_vec().into();
        let put = |client: AmazonS3, key| async move {
            client.put_opts(&key, payload, mode.into()).await
        };
        object.start(put).answer().map(drop)
    }

    pub(super) fn ask_delete(&self) -> Request<()> {
        self.start(|client, key| async move { client.delete(&key).await })
    }

    pub(super) fn copy(&self, to: Self) -> io::Result<()> {
        let object = self.with_client_for(Purpose::Uploads)?;
        object.start(|client, key| async move { client.copy(&key, &to.key).await }).answer()
    }

    /// The objects and prefixes just below it.
    pub(super) fn names(&self) -> io::Result<Vec<String>> {
        let list =
            |client: AmazonS3, key| async move { client.list_with_delimiter(Some(&key)).await };
        let listing = self.start(list).answer()?;
        let objects = listing.objects.into_iter().map(|object| object.location);
        let keys = objects.chain(listing.common_prefixes).filter(|key| *key != self.key);
        Ok(keys.filter_map(|key| key.filename().map(str::to_owned)).collect())
    }

    /// Every object below it.
    pub(super) fn descendants(&self) -> io::Result<Vec<ObjectMeta>> {
        self.start(|client, key| async move { client.list(Some(&key)).try_collect().await })
            .answer()
    }

    pub(super) fn upload(self) -> Upload {
        Upload { object: self, parts: None, pending: Vec::new(), has_failed: false }
    }
}

/// One version of an object. Every read insists on its ETag.
#[derive(Debug)]
pub(super) struct Version {
    object: Object,
    etag: Option<String>,
}

impl Ranges for Version {
    fn fetch(&self, ranges: &[Range<u64>]) -> io::Result<Vec<Bytes>> {
        let cut = |(number, range): (usize, &Range<u64>)| {
            let (starts, end) = (range.clone().step_by(READ_BYTES as usize), range.end);
            starts.map(move |at| (number, at..end.min(at + READ_BYTES)))
        };
        let pieces = Vec::from_iter(ranges.iter().enumerate().flat_map(cut));
        let (mut whole, etag) = (vec![Vec::new(); ranges.len()], self.etag.clone());
        let read_all = |client: AmazonS3, key| async move {
            let shared = Arc::new((client, key, etag));
            let read = |(number, range): (usize, Range<u64>)| {
                let shared = shared.clone();
                async move {
                    let (client, key, etag) = &*shared;
                    let (range, if_match) = (Some(range.into()), etag.clone());
                    let options = GetOptions { range, if_match, ..Default::default() };
                    let piece = client.get_opts(key, options).await?.bytes().await?;
                    Ok::<_, object_store::Error>((number, piece))
                }
            };
            let mut arriving = stream::iter(pieces).map(read).buffered(READS_IN_FLIGHT);
            while let Some((number, piece)) = arriving.try_next().await? {
                whole[number].extend_from_slice(&piece);
            }
            Ok(whole.into_iter().map(Bytes::from).collect())
        };
        self.object.start(read_all).answer()
    }
}

/// An object that appears when it is finished. Dropping it leaves nothing.
///
/// One that fits in a part takes a single request. A larger one is a multipart upload.
#[derive(Debug)]
pub(super) struct Upload {
    object: Object,
    parts: Option<WriteMultipart>,
    pending: Vec<u8>,
    has_failed: bool,
}

impl Upload {
    /// Starts sending what is pending, once there is room for another part in flight.
    fn send(&mut self) -> io::Result<WriteMultipart> {
        if std::mem::replace(&mut self.has_failed, true) {
            return Err(io::Error::other("an earlier part failed"));
        }
        let (parts, pending) = (self.parts.take(), std::mem::take(&mut self.pending));
        let send = |client: AmazonS3, key| async move {
            let mut parts = match parts {
                Some(parts) => parts,
                None => {
                    let begun = client.put_multipart(&key).await?;
                    WriteMultipart::new_with_chunk_size(begun, PART_BYTES)
                }
            };
            if let Err(error) = parts.wait_for_capacity(PARTS_IN_FLIGHT).await {
                let _ = parts.abort().await;
                return Err(error);
            }
            parts.put(pending.into());
            Ok(parts)
        };
        let parts = self.object.with_client_for(Purpose::Uploads)?.start(send).answer()?;
        self.has_failed = false;
        Ok(parts)
    }
}

impl Write for Upload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = bytes.len().min(PART_BYTES);
        self.pending.extend_from_slice(&bytes[..count]);
        if self.pending.len() >= PART_BYTES {
            self.parts = Some(self.send()?);
        }
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl NewFile for Upload {
    fn finish(mut self: Box<Self>) -> io::Result<()> {
        if self.parts.is_none() && !self.has_failed {
            return self.object.put(&self.pending, PutMode::Overwrite);
        }
        let parts = self.send()?;
        Request::start(&self.object.bucket, parts.finish()).answer().map(drop)
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(parts) = self.parts.take() {
            let _ = Request::start(&self.object.bucket, parts.abort()).answer();
        }
    }
}
