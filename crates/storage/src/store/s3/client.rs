//! Sets up the clients of a bucket from the environment, and words their errors.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::{ClientOptions, RetryConfig};
use parking_lot::Mutex;

use super::credentials::{self, NoKeys, endpoint, variable};
use crate::store::Fault;

const RETRY_TIME: Duration = Duration::from_secs(60);
/// A download may take any time, so long as it never stalls for this long.
const STALL_TIME: Duration = Duration::from_secs(30);
/// The client can't see an upload's progress, so the whole request has a limit instead. It lets the
/// parts in flight arrive at 0.6 Mbit/s.
const UPLOAD_TIME: Duration = Duration::from_secs(900);

/// What a client is set up for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Purpose {
    /// Gives up after a few seconds.
    FirstContact,
    Requests,
    Uploads,
}

/// One bucket's clients, which are kept so that their connections are reused.
#[derive(Debug)]
pub(super) struct Bucket {
    name: String,
    has_answered: AtomicBool,
    clients: Mutex<BTreeMap<Purpose, AmazonS3>>,
}

impl Bucket {
    pub(super) fn named(name: &str) -> io::Result<Arc<Self>> {
        static BUCKETS: Mutex<BTreeMap<String, Arc<Bucket>>> = Mutex::new(BTreeMap::new());
        if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
        {
            return Err(io::Error::other("that is no bucket's name; write s3://BUCKET/KEY"));
        }
        let new = || {
            let (has_answered, clients) = Default::default();
            Arc::new(Self { name: name.to_owned(), has_answered, clients })
        };
        Ok(BUCKETS.lock().entry(name.to_owned()).or_insert_with(new).clone())
    }

    /// Until the bucket has answered once, a failure is likelier a wrong endpoint than an outage,
    /// and the user shouldn't wait a minute to hear of it.
    pub(super) fn usual_purpose(&self) -> Purpose {
        if self.has_answered.load(Relaxed) { Purpose::Requests } else { Purpose::FirstContact }
    }

    pub(super) fn client(&self, purpose: Purpose) -> io::Result<AmazonS3> {
        let mut clients = self.clients.lock();
        if let Some(client) = clients.get(&purpose) {
            return Ok(client.clone());
        }
        let client = connect(&self.name, purpose)?;
        clients.insert(purpose, client.clone());
        Ok(client)
    }

    /// Gives a request's outcome the errors of files, so that callers need not tell the two apart.
    pub(super) fn interpret<T>(&self, outcome: object_store::Result<T>) -> io::Result<T> {
        let outcome = outcome.map_err(|error| self.as_file_error(&error));
        let is_answer = outcome.as_ref().map_or_else(|e| e.kind() == ErrorKind::NotFound, |_| true);
        self.has_answered.fetch_or(is_answer, Relaxed);
        outcome
    }

    /// Keys that worked at first ran out during the job, and the next run gets new ones.
    fn without_keys(&self, why: &str) -> io::Error {
        match self.has_answered.load(Relaxed) {
            true => Fault::transient(why),
            false => io::Error::other(why),
        }
    }

    fn as_file_error(&self, error: &object_store::Error) -> io::Error {
        use object_store::Error::*;
        let text = error.to_string();
        // The library keeps S3's error code only in the text of the reply.
        let code = text.split_once("<Code>").and_then(|(_, rest)| Some(rest.split_once('<')?.0));
        match (error, code) {
            (_, Some("NoSuchBucket")) => {
                io::Error::other("there is no such bucket; check its name")
            }
            (_, Some("ExpiredToken" | "TokenRefreshRequired")) => {
                let why = "the S3 credentials have expired; renew them, and run the same command";
                self.without_keys(why)
            }
            (Generic { source, .. }, _) if source.is::<NoKeys>() => {
                self.without_keys(&source.to_string())
            }
            (NotFound { .. }, _) => io::Error::new(ErrorKind::NotFound, "there is no such object"),
            (AlreadyExists { .. }, _) => {
                io::Error::new(ErrorKind::AlreadyExists, "it exists already")
            }
            (Precondition { .. }, _) => Fault::replaced(),
            (NotImplemented { .. } | NotSupported { .. }, _) | (_, Some("NotImplemented")) => {
                io::Error::new(ErrorKind::Unsupported, text)
            }
            (PermissionDenied { .. } | Unauthenticated { .. }, _)
            | (_, Some("AccessDenied" | "InvalidAccessKeyId" | "SignatureDoesNotMatch")) => {
                io::Error::new(
                    ErrorKind::PermissionDenied,
                    "S3 denies access; check the keys, in AWS_ACCESS_KEY_ID or your profile, and the bucket's policy",
                )
            }
            (_, Some("PermanentRedirect" | "AuthorizationHeaderMalformed")) => {
                io::Error::other("the bucket is in another region; set AWS_REGION")
            }
            _ => {
                let remedy = match self.has_answered.load(Relaxed) {
                    true => "run the same command again once the store answers",
                    false => "check AWS_ENDPOINT_URL and AWS_REGION",
                };
                Fault::transient(format!("{}; {remedy}", gradhive_core::printable(&text)))
            }
        }
    }
}

fn connect(bucket: &str, purpose: Purpose) -> io::Result<AmazonS3> {
    let options = match purpose {
        Purpose::Uploads => ClientOptions::new().with_timeout(UPLOAD_TIME),
        _ => ClientOptions::new().with_timeout_disabled().with_read_timeout(STALL_TIME),
    };
    let retries = RetryConfig {
        max_retries: if purpose == Purpose::FirstContact { 10 } else { 1000 },
        retry_timeout: RETRY_TIME,
        ..Default::default()
    };
    let mut builder = AmazonS3Builder::new().with_client_options(options).with_retry(retries);
    for (name, _) in std::env::vars_os() {
        let Some(name) = name.to_str().and_then(|name| name.strip_prefix("AWS_")) else { continue };
        let key = format!("aws_{}", name.to_ascii_lowercase()).parse().ok();
        if let Some((key, value)) = key.zip(variable(name)) {
            builder = builder.with_config(key, value);
        }
    }
    if let Some(endpoint) = endpoint() {
        match endpoint.split_once("://") {
            Some(("http", _)) => builder = builder.with_allow_http(true),
            Some(("https", _)) => {}
            _ => {
                return Err(io::Error::other(
                    "AWS_ENDPOINT_URL must start with https:// or http://",
                ));
            }
        }
        builder = builder.with_endpoint(endpoint);
    }
    credentials::complete(builder)?.with_bucket_name(bucket).build().map_err(io::Error::other)
}
