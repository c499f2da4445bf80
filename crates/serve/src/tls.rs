//! The server's side of TLS. Unlike a job's processes, its clients show a token and no certificate.

use std::path::Path;
use std::sync::Arc;

use gradhive_core::{Error, Result};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;

/// Reads a `--tls-dir`.
pub(crate) fn acceptor(folder: &Path) -> Result<TlsAcceptor> {
    let refuse = |files: &str, why: &dyn std::fmt::Display| {
        Error::input(format!(
            "--tls-dir {}: can't use {files} ({why}); give a certificate and its key in PEM, or \
             make them with `gradhive certs DIR --names HOST`",
            folder.display()
        ))
    };
    let chain = CertificateDer::pem_file_iter(folder.join("tls.crt")).and_then(Iterator::collect);
    let chain = chain.map_err(|error| refuse("tls.crt", &error))?;
    let key = PrivateKeyDer::from_pem_file(folder.join("tls.key"))
        .map_err(|error| refuse("tls.key", &error))?;
    let mut config =
        ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
            .map_err(|error| refuse("tls.crt and tls.key", &error))?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(config).into())
}
