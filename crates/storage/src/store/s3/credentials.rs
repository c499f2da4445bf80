//! Finds the keys for S3: in variables, or in a profile of the AWS command's files.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use aws_config::Region;
use aws_config::profile::ProfileFileCredentialsProvider;
use aws_config::provider_config::ProviderConfig;
use aws_credential_types::Credentials;
use aws_credential_types::provider::ProvideCredentials;
use futures_util::FutureExt;
use gradhive_core::{printable, quoted};
use object_store::CredentialProvider;
use object_store::aws::{AmazonS3Builder, AwsCredential};

/// Keys are renewed from this long before they expire, with a pause between attempts.
const RENEWAL_MARGIN: Duration = Duration::from_secs(300);
const RENEWAL_PAUSE: Duration = Duration::from_secs(30);
/// The keys of a profile that say where its credentials come from.
const SOURCES: [&str; 5] =
    ["aws_access_key_id", "credential_process", "role_arn", "sso_session", "sso_start_url"];

/// A profile's name, and its settings.
#[derive(Debug)]
struct Profile(String, BTreeMap<&'static str, String>);

/// The profile in use, if any.
static PROFILE: LazyLock<Result<Option<Profile>, String>> = LazyLock::new(read_profile);

/// An empty variable counts as unset, since that is what a template leaves of a missing value.
pub(super) fn variable(name: &str) -> Option<String> {
    std::env::var(format!("AWS_{name}")).ok().filter(|value| !value.is_empty())
}

fn in_profile(key: &str) -> Option<String> {
    PROFILE.as_ref().ok()?.as_ref()?.1.get(key).cloned()
}

/// The store's address, if it is not AWS's own.
pub(in crate::store) fn endpoint() -> Option<String> {
    let named = ["ENDPOINT_URL_S3", "ENDPOINT_URL", "ENDPOINT"].into_iter().find_map(variable);
    named.or_else(|| in_profile("endpoint_url"))
}

/// The secret key, if it is one that doesn't expire.
pub(crate) fn lasting_secret() -> Option<String> {
    let (secret, session) = match variable("ACCESS_KEY_ID") {
        Some(_) => (variable("SECRET_ACCESS_KEY"), variable("SESSION_TOKEN")),
        None => (in_profile("aws_secret_access_key"), in_profile("aws_session_token")),
    };
    secret.filter(|_| session.is_none())
}

/// Whether the variables name a role, or a public bucket.
fn has_other_source() -> bool {
    let is = |name: &str, value: &str| {
        variable(name).is_some_and(|found| found.eq_ignore_ascii_case(value))
    };
    let has_all = |names: &&[&str]| names.iter().all(|name| variable(name).is_some());
    let roles: [&[&str]; 3] = [
        &["WEB_IDENTITY_TOKEN_FILE", "ROLE_ARN"],
        &["CONTAINER_CREDENTIALS_RELATIVE_URI"],
        &["CONTAINER_CREDENTIALS_FULL_URI", "CONTAINER_AUTHORIZATION_TOKEN_FILE"],
    ];
    roles.iter().any(has_all)
        || is("SKIP_SIGNATURE", "true")
        || is("EC2_METADATA_DISABLED", "false")
}

fn read_profile() -> Result<Option<Profile>, String> {
    let named = variable("PROFILE");
    if variable("ACCESS_KEY_ID").is_some() || (named.is_none() && has_other_source()) {
        return Ok(None);
    }
    let name = named.clone().unwrap_or("default".to_owned());
    let (system, variables, files) = Default::default();
    // The library reads files without ever waiting on a runtime.
    let all = aws_config::profile::load(&system, &variables, &files, None).now_or_never();
    let all = all.ok_or("can't read the AWS profiles")?.map_err(|error| causes(&error))?;
    let keys = ["aws_secret_access_key", "aws_session_token", "endpoint_url", "region"];
    let found = all.get_profile(&name).map(|profile| {
        let setting = |key| Some((key, profile.get(key)?.to_owned()));
        BTreeMap::from_iter(keys.into_iter().chain(SOURCES).filter_map(setting))
    });
    match found.filter(|settings| SOURCES.iter().any(|key| settings.contains_key(key))) {
        None if named.is_some() => Err(format!(
            "AWS_PROFILE names {}, which has no credentials in ~/.aws; check it with `aws configure list-profiles`",
            quoted(&name)
        )),
        settings => Ok(settings.map(|settings| Profile(name, settings))),
    }
}

fn causes(error: &(dyn std::error::Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source());
    printable(&Vec::from_iter(chain.map(ToString::to_string)).join(": ")).to_string()
}

/// Gives `builder`, which has the variables already, the credentials and region of any profile.
pub(super) fn complete(builder: AmazonS3Builder) -> io::Result<AmazonS3Builder> {
    static KEYS: std::sync::OnceLock<Arc<ProfileKeys>> = std::sync::OnceLock::new();
    let Some(Profile(name, _)) = PROFILE.as_ref().map_err(|why| io::Error::other(why.clone()))?
    else {
        // The library would ask EC2's metadata address, which elsewhere is a long wait for an obscure error.
        return match variable("ACCESS_KEY_ID").is_some() || has_other_source() {
            true => Ok(builder),
            false => Err(io::Error::other(
                "there are no S3 credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, \
                 or AWS_EC2_METADATA_DISABLED=false for an EC2 instance's role",
            )),
        };
    };
    let region = variable("REGION").or_else(|| variable("DEFAULT_REGION"));
    let region = region.or_else(|| in_profile("region")).unwrap_or("us-east-1".to_owned());
    let keys = KEYS.get_or_init(|| {
        // With a region given, the library has no reason to ask the metadata service for one.
        let config =
            ProviderConfig::without_region().with_region(Some(Region::new(region.clone())));
        let source = ProfileFileCredentialsProvider::builder().configure(&config);
        Arc::new(ProfileKeys {
            source: source.profile_name(name).build(),
            last: Default::default(),
        })
    });
    Ok(builder.with_region(region).with_credentials(keys.clone()))
}

/// A profile gave no keys.
#[derive(Debug, thiserror::Error)]
#[error("the AWS profile gives no keys ({0}); check AWS_PROFILE, or run `aws sso login`")]
pub(super) struct NoKeys(String);

/// A profile's keys, kept until they expire, since getting them may take a request or a program.
#[derive(Debug)]
struct ProfileKeys {
    source: ProfileFileCredentialsProvider,
    /// With when they were last asked for.
    last: tokio::sync::Mutex<Option<(Credentials, SystemTime)>>,
}

#[async_trait]
impl CredentialProvider for ProfileKeys {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let (mut last, now) = (self.last.lock().await, SystemTime::now());
        let lasts = |keys: &Credentials, time| keys.expiry().is_none_or(|end| end > now + time);
        let (keys, _) = match last.clone().filter(|(keys, _)| lasts(keys, Duration::ZERO)) {
            Some((keys, asked)) if lasts(&keys, RENEWAL_MARGIN) || now < asked + RENEWAL_PAUSE => {
                last.insert((keys, asked))
            }
            valid => {
                // If no new keys can be had, the old ones serve until they expire.
                let renewed = self.source.provide_credentials().await;
                let keys = renewed.or_else(|error| valid.map(|(keys, _)| keys).ok_or(error));
                let keys = keys.map_err(|error| object_store::Error::Generic {
                    store: "S3",
                    source: NoKeys(causes(&error)).into(),
                })?;
                last.insert((keys, now))
            }
        };
        Ok(Arc::new(AwsCredential {
            key_id: keys.access_key_id().to_owned(),
            secret_key: keys.secret_access_key().to_owned(),
            token: keys.session_token().map(str::to_owned),
        }))
    }
}
