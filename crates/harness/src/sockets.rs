//! A process's TCP sockets, as `/proc` shows them.

use std::fs;

const LISTENING: &str = "0A";

/// The local ports of `pid`'s IPv4 sockets, each with whether it listens.
fn ports(pid: u32) -> Vec<(u16, bool)> {
    let links = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    let inode = |link: fs::DirEntry| {
        let target = fs::read_link(link.path()).ok()?;
        Some(target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.to_owned())
    };
    let inodes: Vec<String> = links.filter_map(inode).collect();
    if inodes.is_empty() {
        return Vec::new();
    }
    let port = |line: &str| {
        let fields: Vec<&str> = line.split_whitespace().collect();
        let (local, state, inode) = (fields.get(1)?, fields.get(3)?, fields.get(9)?);
        let port = u16::from_str_radix(local.split_once(':')?.1, 16).ok()?;
        inodes.iter().any(|own| own == inode).then_some((port, *state == LISTENING))
    };
    fs::read_to_string("/proc/net/tcp").unwrap_or_default().lines().filter_map(port).collect()
}

/// The port that `pid` chose to listen on, once it has.
pub(crate) fn listening_port(pid: u32) -> Option<u16> {
    ports(pid).into_iter().find(|&(_, listens)| listens).map(|(port, _)| port)
}

/// Whether `pid` has a connection from `port`.
pub(crate) fn calls_from(pid: u32, port: u16) -> bool {
    ports(pid).contains(&(port, false))
}
