//! Turns the host's verdict on a job into this process's outcome.

use gradhive_core::{Error, ErrorKind, Result, printable};
use gradhive_rpc::proto::Verdict;

pub(crate) fn outcome(verdict: &Verdict) -> Result<()> {
    let kind = match verdict.exit_code {
        0 => return Ok(()),
        2 => ErrorKind::Input,
        3 => ErrorKind::Stopped,
        code @ 129..=255 => ErrorKind::Signal((code - 128) as u8),
        _ => ErrorKind::Failed,
    };
    Err(Error { kind, message: printable(&verdict.cause) })
}
