//! The flags of `gradhive serve`.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use clap::builder::RangedU64ValueParser;
use gradhive_core::settings::Span;
use gradhive_core::{Error, Result};
use gradhive_process::{ListenArgs, token_from_env};
use gradhive_rpc::Token;

/// Each holds a copy of libtorch's state, so a large machine gets more only on request.
const MOST_DEFAULT_WORKERS: usize = 4;

/// How a model is served.
#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// The port for HTTP and gRPC; 0 takes any free one
    #[arg(long, default_value_t = 8080)]
    pub port: u16,
    /// The model's name in requests
    #[arg(long, default_value = "model", value_parser = parse_name)]
    pub name: String,
    /// Move to each newer model in the folder, and wait for the first
    #[arg(long)]
    pub follow: bool,
    /// Processes that run the model [default: one for each core, up to 4]
    #[arg(long, value_name = "N", value_parser = up_to(1024))]
    pub num_workers: Option<usize>,

    /// The address to listen on. Beyond loopback, give --tls-dir and set GRADHIVE_TOKEN
    #[arg(long, default_value_t = Ipv4Addr::LOCALHOST.into(), value_name = "IP", value_parser = ip_address, help_heading = "Network")]
    pub host: IpAddr,
    /// Use TLS, with the tls.crt and tls.key in this folder, which `gradhive certs` can make
    #[arg(long, value_name = "DIR", help_heading = "Network")]
    pub tls_dir: Option<PathBuf>,
    /// Listen beyond loopback without TLS, or without a token
    #[arg(long, help_heading = "Network")]
    pub allow_plaintext: bool,

    /// The most records in a request
    #[arg(long, default_value_t = 10_000, value_name = "N", value_parser = up_to(1 << 20), help_heading = "Limits")]
    pub max_records: usize,
    /// The most bytes in a request
    #[arg(long, default_value_t = 16 << 20, value_name = "N", value_parser = up_to(128 << 20), help_heading = "Limits")]
    pub max_body_bytes: usize,
    /// The most requests that wait or are being scored; others get status 429
    #[arg(long, default_value_t = 256, value_name = "N", value_parser = up_to(1 << 20), help_heading = "Limits")]
    pub max_queue: usize,
    /// How long a client may take to send a request's headers, or its body
    #[arg(long, default_value = "10s", value_name = "TIME", help_heading = "Limits")]
    pub client_timeout: Span,
    /// How long the model may take on one batch, before its process is replaced
    #[arg(long, default_value = "30s", value_name = "TIME", help_heading = "Limits")]
    pub model_timeout: Span,
}

fn up_to(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

/// It becomes part of a URL.
fn parse_name(name: &str) -> Result<String> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
    if !name.starts_with(|c: char| c.is_ascii_alphanumeric()) || !name.chars().all(is_plain) {
        return Err(Error::input(
            "it must begin with a letter or a digit, and have only those, `_`, `-` and `.`",
        ));
    }
    Ok(name.to_owned())
}

impl Options {
    pub(crate) fn workers(&self) -> usize {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        self.num_workers.unwrap_or(cores.min(MOST_DEFAULT_WORKERS))
    }

    pub(crate) fn addr(&self) -> SocketAddr {
        SocketAddr::new(self.host, self.port)
    }

    /// The token that clients must show, if any. Fails if the port would be open without the user's word.
    pub(crate) fn token(&self) -> Result<Option<Token>> {
        let Self { port, host, allow_plaintext, .. } = *self;
        ListenArgs { port, host, allow_plaintext, tls_dir: self.tls_dir.clone() }.addr()?;
        let token = token_from_env().map(|secret| Token::new(&secret)).transpose()?;
        if token.is_none() && !host.is_loopback() && !allow_plaintext {
            return Err(Error::input(format!(
                "--host {host} is beyond loopback, and anyone could use the model; set GRADHIVE_TOKEN \
                 to a secret that clients must show, or add --allow-plaintext if you trust the network"
            )));
        }
        Ok(token)
    }
}

fn ip_address(text: &str) -> Result<IpAddr, &'static str> {
    text.parse().map_err(|_| "give an IP address, such as 127.0.0.1, or 0.0.0.0 for all")
}
