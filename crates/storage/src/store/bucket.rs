//! Blocking calls to S3. Their errors are those of files, so that callers need not tell the two apart.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, mpsc};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use gradhive_core::paths::bucket_and_key;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::path::Path as Key;
use object_store::{
    GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, RetryConfig, WriteMultipart,
};
use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime};

const RETRY_TIME: Duration = Duration::from_secs(60);
/// S3 takes 10,000 parts, so an object may have 312 GiB.
const PART_BYTES: usize = 32 << 20;
const PARTS_IN_FLIGHT: usize = 2;
const READS_IN_FLIGHT: usize = 16;
/// A request has 30 s, however long its answer is.
const READ_BYTES: u64 = 16 << 20;

/// Its own, so that a caller may block on it from any thread, in or out of another runtime.
static RUNTIME: LazyLock<io::Result<Runtime>> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(2).enable_all().build());
/// Until S3 has answered once, a failure is likelier a wrong endpoint, and is retried only briefly.
static HAS_ANSWERED: AtomicBool = AtomicBool::new(false);
/// By bucket and by that, so that connections are reused.
static CLIENTS: Mutex<BTreeMap<(String, bool), AmazonS3>> = Mutex::new(BTreeMap::new());

fn wait<T: Send + 'static>(
    call: impl Future<Output = object_store::Result<T>> + Send + 'static,
) -> io::Result<T> {
    let (sender, outcome) = mpsc::sync_channel(1);
    let runtime = RUNTIME.as_ref().map_err(|error| io::Error::other(error.to_string()))?;
    runtime.spawn(async move { drop(sender.send(call.await)) });
    let answer = outcome.recv().map_err(io::Error::other)?;
    HAS_ANSWERED.fetch_or(answer.is_ok(), Relaxed);
    answer.map_err(as_file_error)
}

fn as_file_error(error: object_store::Error) -> io::Error {
    use object_store::Error::*;
    let text = error.to_string();
    // A failed listing has no variant of its own.
    let code = text.split_once("<Code>").and_then(|(_, rest)| Some(rest.split_once('<')?.0));
    let (kind, why) = match (&error, code) {
        (_, Some("NoSuchBucket")) => (ErrorKind::Other, "there is no such bucket; check its name".into()),
        (NotFound { .. }, _) => (ErrorKind::NotFound, "there is no such object".into()),
        (AlreadyExists { .. }, _) => (ErrorKind::AlreadyExists, "it exists already".into()),
        (Precondition { .. }, _) => {
            (ErrorKind::StaleNetworkFileHandle, "it was replaced while the job was reading it".into())
        }
        (NotImplemented { .. } | NotSupported { .. }, _) | (_, Some("NotImplemented")) => {
            (ErrorKind::Unsupported, text)
        }
        (PermissionDenied { .. } | Unauthenticated { .. }, _)
        | (_, Some("AccessDenied" | "InvalidAccessKeyId" | "SignatureDoesNotMatch")) => (
            ErrorKind::PermissionDenied,
            "S3 denies access; check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and the bucket's policy".into(),
        ),
        _ => (ErrorKind::Other, format!("{}; check AWS_ENDPOINT_URL and AWS_REGION", gradhive_core::printable(&text))),
    };
    io::Error::new(kind, why)
}

fn variable(name: &str) -> Option<String> {
    std::env::var(format!("AWS_{name}")).ok().filter(|value| !value.is_empty())
}

/// Those that the environment names, the one that counts last.
pub(super) fn endpoints() -> impl Iterator<Item = String> {
    ["ENDPOINT", "ENDPOINT_URL", "ENDPOINT_URL_S3"].into_iter().filter_map(variable)
}

fn connect(bucket: &str, is_patient: bool) -> io::Result<AmazonS3> {
    let is = |name: &str, value: &str| {
        variable(name).is_some_and(|found| found.eq_ignore_ascii_case(value))
    };
    let has_all = |names: &&[&str]| names.iter().all(|name| variable(name).is_some());
    let credentials: [&[&str]; 4] = [
        &["ACCESS_KEY_ID"],
        &["WEB_IDENTITY_TOKEN_FILE", "ROLE_ARN"],
        &["CONTAINER_CREDENTIALS_RELATIVE_URI"],
        &["CONTAINER_CREDENTIALS_FULL_URI", "CONTAINER_AUTHORIZATION_TOKEN_FILE"],
    ];
    // The library would ask EC2's metadata address, which elsewhere is a long wait for an obscure error.
    if !(credentials.iter().any(has_all)
        || is("SKIP_SIGNATURE", "true")
        || is("EC2_METADATA_DISABLED", "false"))
    {
        return Err(io::Error::other(
            "there are no S3 credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, \
             or AWS_EC2_METADATA_DISABLED=false for an EC2 instance's role",
        ));
    }
    let mut builder =
        AmazonS3Builder::from_env().with_bucket_name(bucket).with_retry(RetryConfig {
            max_retries: if is_patient { 1000 } else { 10 },
            retry_timeout: RETRY_TIME,
            ..Default::default()
        });
    for endpoint in endpoints() {
        match endpoint.split_once("://") {
            Some(("http", _)) => builder = builder.with_allow_http(true),
            Some(("https", _)) => {}
            _ => {
                return Err(io::Error::other(
                    "AWS_ENDPOINT_URL must start with https:// or http://",
                ));
            }
        }
    }
    builder.build().map_err(as_file_error)
}

/// A key in a bucket, which may not exist.
#[derive(Clone, Debug)]
pub(crate) struct Object {
    pub(super) client: AmazonS3,
    key: Key,
}

impl Object {
    /// `None` for a local path.
    pub(crate) fn at(path: &Path) -> io::Result<Option<Self>> {
        let Some((bucket, key)) = bucket_and_key(path) else { return Ok(None) };
        if bucket.is_empty()
            || !bucket.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
        {
            return Err(io::Error::other("that is no bucket's name; write s3://BUCKET/KEY"));
        }
        let (mut clients, which) =
            (CLIENTS.lock(), (bucket.to_owned(), HAS_ANSWERED.load(Relaxed)));
        if !clients.contains_key(&which) {
            clients.insert(which.clone(), connect(bucket, which.1)?);
        }
        Ok(Some(Self {
            client: clients[&which].clone(),
            key: Key::parse(key).map_err(io::Error::other)?,
        }))
    }

    fn call<T: Send + 'static, F>(&self, call: impl FnOnce(AmazonS3, Key) -> F) -> io::Result<T>
    where
        F: Future<Output = object_store::Result<T>> + Send + 'static,
    {
        wait(call(self.client.clone(), self.key.clone()))
    }

    pub(crate) fn head(&self) -> io::Result<ObjectMeta> {
        self.call(|client, key| async move { client.head(&key).await })
    }

    pub(crate) fn get(&self) -> io::Result<Bytes> {
        self.call(|client, key| async move { client.get(&key).await?.bytes().await })
    }

    /// Reads `ranges` side by side. With an `etag`, fails if the object has another.
    pub(crate) fn get_ranges(
        &self,
        ranges: &[Range<u64>],
        etag: Option<String>,
    ) -> io::Result<Vec<Bytes>> {
        let cut = |(number, range): (usize, &Range<u64>)| {
            let end = range.end;
            range
                .clone()
                .step_by(READ_BYTES as usize)
                .map(move |at| (number, at..end.min(at + READ_BYTES)))
        };
        let (pieces, mut whole): (Vec<_>, _) =
            (ranges.iter().enumerate().flat_map(cut).collect(), vec![Vec::new(); ranges.len()]);
        self.call(|client, key| async move {
            let shared = Arc::new((client, key, etag));
            let read = |(number, range): (usize, Range<u64>)| {
                let shared = shared.clone();
                async move {
                    let (client, key, etag) = &*shared;
                    let options = GetOptions {
                        range: Some(range.into()),
                        if_match: etag.clone(),
                        ..Default::default()
                    };
                    Ok::<_, object_store::Error>((
                        number,
                        client.get_opts(key, options).await?.bytes().await?,
                    ))
                }
            };
            let mut arriving = stream::iter(pieces).map(read).buffered(READS_IN_FLIGHT);
            while let Some((number, piece)) = arriving.try_next().await? {
                whole[number].extend_from_slice(&piece);
            }
            Ok(whole.into_iter().map(Bytes::from).collect())
        })
    }

    pub(crate) fn put(&self, contents: &[u8], mode: PutMode) -> io::Result<()> {
        let payload = contents.to_vec().into();
        self.call(|client, key| async move { client.put_opts(&key, payload, mode.into()).await })
            .map(drop)
    }

    pub(crate) fn delete(&self) -> io::Result<()> {
        self.call(|client, key| async move { client.delete(&key).await })
    }

    pub(crate) fn rename(&self, to: Self) -> io::Result<()> {
        self.call(|client, key| async move { client.rename(&key, &to.key).await })
    }

    /// The objects and prefixes just below it.
    pub(crate) fn names(&self) -> io::Result<Vec<String>> {
        let found =
            self.call(|client, key| async move { client.list_with_delimiter(Some(&key)).await })?;
        let keys =
            found.objects.into_iter().map(|object| object.location).chain(found.common_prefixes);
        Ok(keys
            .filter(|key| *key != self.key)
            .filter_map(|key| key.filename().map(str::to_owned))
            .collect())
    }

    /// Every object below it.
    pub(crate) fn descendants(&self) -> io::Result<Vec<ObjectMeta>> {
        self.call(|client, key| async move { client.list(Some(&key)).try_collect().await })
    }

    pub(crate) fn upload(&self) -> io::Result<Upload> {
        let begun = self.call(|client, key| async move { client.put_multipart(&key).await })?;
        Ok(Upload {
            parts: Some(WriteMultipart::new_with_chunk_size(begun, PART_BYTES)),
            pending: Vec::new(),
        })
    }
}

/// An object that appears when it is finished. Dropping it leaves nothing.
#[derive(Debug)]
pub(crate) struct Upload {
    parts: Option<WriteMultipart>,
    pending: Vec<u8>,
}

impl Upload {
    pub(crate) fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        for piece in bytes.chunks(PART_BYTES) {
            self.pending.extend_from_slice(piece);
            if self.pending.len() >= PART_BYTES {
                self.parts = Some(self.send()?);
            }
        }
        Ok(())
    }

    pub(crate) fn finish(mut self) -> io::Result<()> {
        wait(self.send()?.finish()).map(drop)
    }

    fn send(&mut self) -> io::Result<WriteMultipart> {
        let mut parts =
            self.parts.take().ok_or_else(|| io::Error::other("an earlier part failed"))?;
        let pending = std::mem::take(&mut self.pending);
        wait(async move {
            if let Err(error) = parts.wait_for_capacity(PARTS_IN_FLIGHT).await {
                let _ = parts.abort().await;
                return Err(error);
            }
            parts.put(pending.into());
            Ok(parts)
        })
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        let _ = self.parts.take().map(|parts| wait(parts.abort()));
    }
}
