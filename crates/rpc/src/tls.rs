//! Mutual TLS. All of a job's processes share one certificate, from an authority that signs no other.

use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::{fs, io};

use gradhive_core::{Error, Result};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity, Server, ServerTlsConfig};

/// A certificate must be for this DNS name. Addresses can't be in it: they change with each relaunch.
const NAME: &str = "gradhive";

/// An authority's certificate, and a certificate from it with its key, in PEM.
#[derive(Clone)]
pub struct Tls([Vec<u8>; 3]);

impl Tls {
    /// The three files, as Kubernetes names them in a Secret.
    pub const FILES: [&str; 3] = ["ca.crt", "tls.crt", "tls.key"];

    /// Makes a new authority, and forgets its key.
    pub fn generate() -> Result<Self> {
        Self::generate_for(&[])
    }

    /// The same, with a certificate that is also for these host names or addresses.
    pub fn generate_for(names: &[String]) -> Result<Self> {
        let attempt = || {
            let mut params = CertificateParams::default();
            params.distinguished_name.push(DnType::CommonName, "gradhive job authority");
            params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
            params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
            let authority = CertifiedIssuer::self_signed(params, KeyPair::generate()?)?;

            let (mut params, key) = (
                CertificateParams::new([&[NAME.to_owned()], names].concat())?,
                KeyPair::generate()?,
            );
            params.distinguished_name.push(DnType::CommonName, NAME);
            params.extended_key_usages =
                vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
            params.use_authority_key_identifier_extension = true;
            let certificate = params.signed_by(&key, &authority)?;
            Ok(Self([authority.pem(), certificate.pem(), key.serialize_pem()].map(Vec::from)))
        };
        attempt().map_err(|e: rcgen::Error| Error::failed(format!("can't make certificates: {e}")))
    }

    /// Takes each of [`Self::FILES`] from `fetch`.
    pub fn from_files(fetch: impl Fn(&str) -> Result<Vec<u8>>) -> Result<Self> {
        let [authority, certificate, key] = Self::FILES.map(fetch);
        let tls = Self([authority?, certificate?, key?]);
        tls.secure_server(Server::builder())?;
        Ok(tls)
    }

    /// Reads a `--tls-dir`.
    pub fn read(folder: &Path) -> Result<Self> {
        let read = |name: &str| {
            fs::read(folder.join(name)).map_err(|e| {
                Error::input(format!(
                    "can't read {name}: {e}; `gradhive certs DIR` makes the files"
                ))
            })
        };
        Self::from_files(read)
            .map_err(|error| error.within(format!("--tls-dir {}", folder.display())))
    }

    /// Each file's name and contents.
    pub fn files(&self) -> impl Iterator<Item = (&'static str, &[u8])> {
        Self::FILES.into_iter().zip(self.0.iter().map(Vec::as_slice))
    }

    /// Writes a `--tls-dir` for its owner alone. Replaces nothing.
    pub fn write(&self, folder: &Path) -> Result<()> {
        let unwritable = |e| Error::input(format!("can't write to {}: {e}", folder.display()));
        for name in Self::FILES {
            if folder.join(name).try_exists().map_err(unwritable)? {
                return Err(Error::input(format!(
                    "{} already has a {name}; name another folder",
                    folder.display()
                )));
            }
        }
        let write = |(name, contents): (&str, &[u8])| {
            let mut file = fs::File::options()
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(folder.join(name))?;
            io::Write::write_all(&mut file, contents)
        };
        fs::create_dir_all(folder)
            .and_then(|()| self.files().try_for_each(write))
            .map_err(unwritable)
    }

    pub(crate) fn secure_server(&self, server: Server) -> Result<Server> {
        let (authority, identity) = self.parts();
        let config = ServerTlsConfig::new().client_ca_root(authority).identity(identity);
        server.tls_config(config.timeout(std::time::Duration::from_secs(60))).map_err(unusable)
    }

    pub(crate) fn secure_client(&self, endpoint: Endpoint) -> Result<Endpoint> {
        let (authority, identity) = self.parts();
        let config =
            ClientTlsConfig::new().domain_name(NAME).ca_certificate(authority).identity(identity);
        endpoint.tls_config(config).map_err(unusable)
    }

    fn parts(&self) -> (Certificate, Identity) {
        prefer_aes_128();
        let [authority, certificate, key] = &self.0;
        (Certificate::from_pem(authority), Identity::from_pem(certificate, key))
    }
}

/// Prefers AES-128, which takes 10 rounds for a block where AES-256 takes 14. tonic has no setting for
/// this, but uses the process's default.
fn prefer_aes_128() {
    use rustls::crypto::{aws_lc_rs, ring};

    let mut provider = aws_lc_rs::default_provider();
    // `aws-lc` has vector instructions for it only with AVX-512, and `ring`'s go no wider than AVX2.
    let preferred = match has_avx512() {
        true => aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256,
        false => ring::cipher_suite::TLS13_AES_128_GCM_SHA256,
    };
    provider.cipher_suites.retain(|suite| suite.suite() != preferred.suite());
    provider.cipher_suites.insert(0, preferred);
    // It fails only if the default has been set already.
    let _ = provider.install_default();
}

fn has_avx512() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx512f");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

fn unusable(error: tonic::transport::Error) -> Error {
    let cause = crate::root_cause(&error);
    Error::input(format!(
        "ca.crt, tls.crt and tls.key can't be used ({cause}); each must be PEM, and the key must be the certificate's"
    ))
}
