//! The job's token and certificates. The first master makes them, so they pass through no file or manifest.

use std::collections::BTreeMap;

use gradhive_core::{Error, Result};
use gradhive_rpc::{Tls, Token};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::ObjectMeta;

use crate::JobName;

pub(crate) const TOKEN_KEY: &str = "token";

pub(crate) fn generate(name: &JobName, job_uid: &str, has_tls: bool) -> Result<Secret> {
    let mut data = BTreeMap::from([(
        TOKEN_KEY.to_owned(),
        ByteString(gradhive_storage::random_token()?.into()),
    )]);
    if has_tls {
        data.extend(
            Tls::generate()?.files().map(|(file, pem)| (file.to_owned(), ByteString(pem.into()))),
        );
    }
    let metadata = ObjectMeta {
        name: Some(name.secret()),
        labels: Some(name.labels()),
        owner_references: Some(vec![name.owner(job_uid)]),
        ..Default::default()
    };
    // Not immutable, since a node would then go on giving pods an earlier job's Secret of this name.
    Ok(Secret { metadata, data: Some(data), ..Default::default() })
}

pub(crate) fn token(secret: &Secret) -> Result<Token> {
    let fetch = |key: &str| {
        let found = secret.data.as_ref().and_then(|data| data.get(key));
        found.map(|bytes| bytes.0.clone()).ok_or_else(|| {
            Error::failed(format!("the job's Secret has no {key}; submit the job again"))
        })
    };
    let tls = fetch(Tls::FILES[0]).is_ok().then(|| Tls::from_files(fetch)).transpose()?;
    Ok(Token::new(&String::from_utf8_lossy(&fetch(TOKEN_KEY)?))?.with_tls(tls))
}
