//! Which of this machine's addresses other machines are told.

use std::net::SocketAddr;
use std::{fs, io};

/// The interface of the default IPv4 route, if there is one.
pub fn default_interface() -> io::Result<Option<String>> {
    let table = fs::read_to_string("/proc/net/route")?;
    let routes = table.lines().map(|line| Vec::from_iter(line.split_whitespace()));
    let defaults =
        routes.filter(|fields| fields.len() > 7 && [fields[1], fields[7]] == ["00000000"; 2]);
    let best = defaults.min_by_key(|fields| fields[6].parse::<u32>().ok());
    Ok(best.map(|fields| fields[0].to_owned()))
}

/// Where others reach a process that listens on `bound`. To each machine `0.0.0.0` means itself, so
/// that becomes the address on the default route, or else on any network, or else loopback.
pub fn reachable_address(bound: SocketAddr) -> io::Result<SocketAddr> {
    if !bound.ip().is_unspecified() {
        return Ok(bound);
    }
    // The route is only a preference, so a system that hides its routes gets any network.
    let (usual, mut all) = (default_interface().unwrap_or(None), if_addrs::get_if_addrs()?);
    // A socket on `::` takes IPv4 too.
    all.retain(|own| !own.is_link_local() && (own.ip().is_ipv4() || bound.is_ipv6()));
    let best = all.iter().min_by_key(|own| {
        (
            usual.as_ref() != Some(&own.name),
            own.is_loopback(),
            !own.is_oper_up(),
            own.ip().is_ipv4(),
        )
    });
    Ok(best.map_or(bound, |own| SocketAddr::new(own.ip(), bound.port())))
}

/// A server that listens on every address of the master's machine is reached as the `master` is.
pub fn reachable(addr: &str, master: &str) -> String {
    let everywhere =
        addr.parse::<std::net::SocketAddr>().ok().filter(|own| own.ip().is_unspecified());
    match everywhere.zip(master.rsplit_once(':')) {
        Some((server, (host, _))) => format!("{host}:{}", server.port()),
        None => addr.to_owned(),
    }
}
