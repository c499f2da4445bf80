//! A path is local, or an `s3://BUCKET/KEY` URL.

use std::path::{Path, PathBuf};

/// The folder, in a job's, for what a plugin's data reader gave.
pub const CONVERTED: &str = "_converted";

/// The bucket and key of a URL. Hadoop's spellings are accepted too.
pub fn bucket_and_key(path: &Path) -> Option<(&str, &str)> {
    let (scheme, rest) = path.to_str()?.split_once("://")?;
    let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
    matches!(scheme, "s3" | "s3a" | "s3n").then(|| (bucket, key.trim_matches('/')))
}

/// Whether `path` is a URL.
pub fn is_remote(path: &Path) -> bool {
    bucket_and_key(path).is_some()
}

/// The one spelling of `path`, which starts from `base` if it is relative.
pub fn anchored(base: &Path, path: &Path) -> PathBuf {
    let joined = if is_remote(path) { path.to_owned() } else { base.join(path) };
    match bucket_and_key(&joined) {
        Some((bucket, key)) => format!("s3://{bucket}/{key}").trim_end_matches('/').into(),
        // Kept as it is, so that the error for it can name it.
        None if has_other_scheme(path) => path.to_owned(),
        None => joined.components().collect(),
    }
}

/// Whether `path` is the URL of a store that gradhive can't use.
pub fn has_other_scheme(path: &Path) -> bool {
    let scheme = path.to_str().and_then(|text| text.split_once("://"));
    !is_remote(path) && scheme.is_some_and(|(name, _)| name.chars().all(char::is_alphanumeric))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_keep_both_slashes_and_ignore_the_base() {
        let text = |path: &str| anchored("/home".as_ref(), path.as_ref()).into_os_string();
        assert_eq!(text("s3a://bucket/a/b/"), "s3://bucket/a/b");
        assert_eq!(text("./a//b"), "/home/a/b");
        assert_eq!(text("gs://bucket/a"), "gs://bucket/a");
    }
}
