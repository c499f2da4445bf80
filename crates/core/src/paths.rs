//! A path is local, or a URL: `s3://BUCKET/KEY` or `hdfs://CLUSTER/PATH`.

use std::path::{Path, PathBuf};

/// The folder, in a job's, for what a plugin's data reader gave.
pub const CONVERTED: &str = "_converted";

/// The bucket and key of a URL in S3. Hadoop's spellings are accepted too.
pub fn bucket_and_key(path: &Path) -> Option<(&str, &str)> {
    let (scheme, rest) = path.to_str()?.split_once("://")?;
    let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
    matches!(scheme, "s3" | "s3a" | "s3n").then(|| (bucket, key.trim_matches('/')))
}

/// The cluster of a URL in HDFS, which is empty for the default one, and the path from its root.
pub fn cluster_and_path(path: &Path) -> Option<(&str, &str)> {
    let rest = path.to_str()?.strip_prefix("hdfs:")?;
    let (cluster, path) = match rest.strip_prefix("//") {
        Some(rest) => rest.split_once('/').unwrap_or((rest, "")),
        // `hdfs:` is the parent of `hdfs:///a`, and Hadoop writes that as `hdfs:/a`.
        None if rest.is_empty() || rest.starts_with('/') => ("", rest),
        None => return None,
    };
    Some((cluster, path.trim_matches('/')))
}

/// Whether `path` is a URL in S3.
pub fn is_in_s3(path: &Path) -> bool {
    bucket_and_key(path).is_some()
}

/// The scheme, the bucket or cluster, and the rest of a URL.
pub fn url_parts(path: &Path) -> Option<(&'static str, &str, &str)> {
    let in_s3 = bucket_and_key(path).map(|(bucket, key)| ("s3", bucket, key));
    in_s3.or_else(|| cluster_and_path(path).map(|(cluster, path)| ("hdfs", cluster, path)))
}

/// Whether `path` is a URL.
pub fn is_remote(path: &Path) -> bool {
    url_parts(path).is_some()
}

/// The one spelling of `path`, which starts from `base` if it is relative.
pub fn anchored(base: &Path, path: &Path) -> PathBuf {
    let joined = if is_remote(path) { path.to_owned() } else { base.join(path) };
    match url_parts(&joined) {
        Some(("s3", bucket, key)) => format!("s3://{bucket}/{key}").trim_end_matches('/').into(),
        // Unlike a key, a path in HDFS has no empty names.
        Some((scheme, cluster, path)) => {
            let names = Vec::from_iter(path.split('/').filter(|name| !matches!(*name, "" | ".")));
            format!("{scheme}://{cluster}/{}", names.join("/")).into()
        }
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
        assert_eq!(text("hdfs://host:8020/a//./b/"), "hdfs://host:8020/a/b");
        assert_eq!(["hdfs:/a", "hdfs:///a"].map(text), ["hdfs:///a"; 2]);
        assert_eq!(Path::new("hdfs:///a").parent().and_then(cluster_and_path), Some(("", "")));
        assert_eq!(text("./a//b"), "/home/a/b");
        assert_eq!(text("gs://bucket/a"), "gs://bucket/a");
    }
}
