//! Flags that several programs share, and the job's token.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use gradhive_core::settings::Span;
use gradhive_core::{Error, Result};
use gradhive_rpc::{Tls, Token};
use serde::{Deserialize, Serialize};

/// Holds the job's token. It is not a flag, because other users can read a process's flags.
pub const TOKEN_VARIABLE: &str = "GRADHIVE_TOKEN";

/// The token in the environment, if any.
pub fn token_from_env() -> Option<String> {
    let token = std::env::var_os(TOKEN_VARIABLE).filter(|token| !token.is_empty());
    token.map(|token| token.to_string_lossy().into_owned())
}

/// A job's token, with the certificates in `tls_dir` if there is one.
pub fn token_with_tls(secret: &str, tls_dir: Option<&Path>) -> Result<Token> {
    Ok(Token::new(secret)?.with_tls(tls_dir.map(Tls::read).transpose()?))
}

/// What relative paths in flags start from.
pub fn working_dir() -> Result<PathBuf> {
    std::env::current_dir().map_err(|e| Error::input(format!("there is no working folder: {e}")))
}

/// Where a role listens.
#[derive(Clone, Debug, clap::Args, Serialize, Deserialize)]
#[command(next_help_heading = "Roles")]
pub struct ListenArgs {
    /// The port to listen on; 0 takes any free one
    #[arg(long, default_value_t = 0)]
    pub port: u16,
    /// The address to listen on
    #[arg(long, default_value_t = Ipv4Addr::LOCALHOST.into(), value_name = "IP")]
    pub host: IpAddr,
    /// Listen beyond loopback, or on Kubernetes, with no TLS: traffic and the token are not encrypted
    #[arg(long)]
    pub allow_plaintext: bool,
    /// `--tls-dir`, which a server takes with its other flags.
    #[arg(skip)]
    #[serde(default)]
    pub tls_dir: Option<PathBuf>,
}

impl Default for ListenArgs {
    fn default() -> Self {
        Self { port: 0, host: Ipv4Addr::LOCALHOST.into(), allow_plaintext: false, tls_dir: None }
    }
}

impl ListenArgs {
    /// The address to bind.
    pub fn addr(&self) -> Result<SocketAddr> {
        if !self.host.is_loopback() && !self.allow_plaintext && self.tls_dir.is_none() {
            return Err(Error::input(format!(
                "--host {} is beyond loopback, and traffic is not encrypted; \
                 give --tls-dir, or add --allow-plaintext if you trust the network",
                self.host
            )));
        }
        Ok(SocketAddr::new(self.host, self.port))
    }
}

/// How long a role waits for the others.
#[derive(Clone, Copy, Debug, clap::Args, Serialize, Deserialize)]
#[command(next_help_heading = "Roles")]
pub struct TimeoutArgs {
    /// How long to wait for a process to appear
    #[arg(long, default_value_t = Self::default().connect_timeout, value_name = "TIME")]
    pub connect_timeout: Span,
    /// How long to wait for a process that has gone silent
    #[arg(long, default_value_t = Self::default().silence_timeout, value_parser = parse_silence, value_name = "TIME")]
    pub silence_timeout: Span,
}

/// Reads a `--silence-timeout`.
pub fn parse_silence(text: &str) -> Result<Span> {
    let span = Some(text.parse::<Span>()?).filter(|span| span.0 >= Duration::from_secs(2));
    span.ok_or_else(|| {
        Error::input("it must be 2s or more, since heartbeats are up to a second apart")
    })
}

impl Default for TimeoutArgs {
    fn default() -> Self {
        let seconds = |count| Span(Duration::from_secs(count));
        Self { connect_timeout: seconds(120), silence_timeout: seconds(25) }
    }
}
