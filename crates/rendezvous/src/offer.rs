//! What a slot brings to a meeting: its address, ports and GPUs.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, ToSocketAddrs};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::PathBuf;

use gradhive_core::{Error, Result, quoted, unknown_name};
use gradhive_rpc::{Tls, Token};
use gradhive_storage::store;

/// How a slot is reached.
#[derive(Clone, Debug)]
pub struct Network {
    /// What the others are told.
    pub host: String,
    /// What it listens on: that address, or all if it isn't one of this machine's.
    pub ip: IpAddr,
    /// The interface that has that address.
    pub interface: Option<String>,
    /// `--tls-dir`.
    pub tls_dir: Option<PathBuf>,
}

impl Network {
    /// From `--interface` and `--advertise-addr`. With neither it is loopback.
    pub fn choose(
        interface: Option<&str>,
        advertised: Option<&str>,
        tls_dir: Option<PathBuf>,
        allow_plaintext: bool,
    ) -> Result<Self> {
        let mut all = if_addrs::get_if_addrs()
            .map_err(|e| Error::failed(format!("can't list the network interfaces: {e}")))?;
        all.retain(|own| !own.is_link_local());
        all.sort_by_key(|own| own.ip().is_ipv6());
        let ip = match (interface, advertised) {
            (Some(name), _) => {
                let name = if name == "auto" { default_route()? } else { name.to_owned() };
                let names = std::collections::BTreeSet::from_iter(
                    all.iter().map(|own| own.name.as_str()).chain(["auto"]),
                );
                all.iter()
                    .find(|own| own.name == name)
                    .ok_or_else(|| unknown_name("--interface", &name, names))?
                    .ip()
            }
            (None, Some(host)) => {
                let found = (host, 0).to_socket_addrs().into_iter().flatten().map(|addr| addr.ip());
                let ip = found.filter(|ip| !ip.is_unspecified()).min_by_key(IpAddr::is_ipv6).ok_or_else(|| {
                    Error::input(format!("--advertise-addr {} is no address of a machine; give an IP address or a host's name, with no port", quoted(host)))
                })?;
                if TcpListener::bind((ip, 0)).is_ok() { ip } else { everywhere(ip) }
            }
            (None, None) => Ipv4Addr::LOCALHOST.into(),
        };
        let host = advertised.map_or(ip.to_string(), str::to_owned);
        if !ip.is_loopback() && tls_dir.is_none() && !allow_plaintext {
            return Err(beyond_loopback(&host));
        }
        let tls_dir = tls_dir.map(|folder| std::path::absolute(&folder).unwrap_or(folder));
        tls_dir.as_deref().map(Tls::read).transpose()?;
        let has_it =
            |own: &if_addrs::Interface| own.ip() == ip || (own.is_loopback() && ip.is_loopback());
        Ok(Self { host, ip, interface: all.into_iter().find(has_it).map(|own| own.name), tls_dir })
    }

    pub(crate) fn token(&self, secret: &str) -> Result<Token> {
        Ok(Token::new(secret)?.with_tls(self.tls_dir.as_deref().map(Tls::read).transpose()?))
    }
}

fn beyond_loopback(host: &str) -> Error {
    Error::input(format!(
        "{host} is beyond loopback, and traffic is not encrypted; give --tls-dir, or add --allow-plaintext if you trust the network"
    ))
}

pub(crate) fn everywhere(like: IpAddr) -> IpAddr {
    if like.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

fn default_route() -> Result<String> {
    let interface = gradhive_rpc::default_interface().map_err(|e| {
        Error::input(format!("can't read /proc/net/route for --interface auto: {e}; name one"))
    })?;
    interface.ok_or_else(|| {
        Error::input(
            "--interface auto takes that of the default IPv4 route, and there is none; name one",
        )
    })
}

pub(crate) fn machine() -> String {
    fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default().trim().to_owned()
}

/// The GPUs that this process may use, as `CUDA_VISIBLE_DEVICES` would name them.
pub fn visible_gpus() -> Result<Vec<String>> {
    if let Ok(list) = std::env::var("CUDA_VISIBLE_DEVICES") {
        // CUDA too stops at the first that is no device.
        let ids =
            list.split(',').map(str::trim).take_while(|id| !id.is_empty() && !id.starts_with('-'));
        return Ok(ids.map(str::to_owned).collect());
    }
    let folder = std::path::Path::new("/dev");
    let names = store::named(folder, store::names(folder))?.unwrap_or_default();
    let devices = names.iter().filter_map(|name| name.strip_prefix("nvidia")?.parse::<u32>().ok());
    Ok((0..devices.count()).map(|id| id.to_string()).collect())
}

/// A port that a copy can bind.
///
/// Holding it open would keep the copy out too. So it is one that the kernel never hands out by
/// itself, and other slots are kept off it by a socket that is named after it.
#[derive(Debug)]
pub(crate) struct Port {
    pub number: u16,
    _claim: UnixDatagram,
}

impl Port {
    pub(crate) fn reserve() -> Result<Self> {
        const LOWEST: u64 = 10_000;
        /// Above it are Kubernetes' node ports, and those that frameworks take by default.
        const END: u64 = 20_000;
        let range =
            fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").unwrap_or_default();
        let ephemeral = range.split_whitespace().next().and_then(|low| low.parse::<u64>().ok());
        let end = ephemeral.filter(|&low| low > LOWEST + 5000).unwrap_or(u64::MAX).min(END);
        let attempt = |_| {
            let number = (LOWEST + crate::random_id() % (end - LOWEST)) as u16;
            let _claim = UnixDatagram::bind_addr(
                &SocketAddr::from_abstract_name(format!("gradhive-port-{number}")).ok()?,
            )
            .ok()?;
            let is_taken = |ip: IpAddr| {
                TcpListener::bind((ip, number))
                    .is_err_and(|e| e.kind() == std::io::ErrorKind::AddrInUse)
            };
            (!is_taken(Ipv4Addr::UNSPECIFIED.into()) && !is_taken(Ipv6Addr::UNSPECIFIED.into()))
                .then_some(Self { number, _claim })
        };
        (0..1000).find_map(attempt).ok_or_else(|| {
            Error::failed(format!("found no free port from {LOWEST} to {end}; check `ulimit -n`"))
        })
    }
}

/// `host:port`, with brackets around an IPv6 address.
pub(crate) fn address(host: &str, port: u32) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}
