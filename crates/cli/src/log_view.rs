//! Which lines `gradhive logs` is asked for and how it prints them, from a folder or from pods.

use std::collections::VecDeque;
use std::io::{self, Write};

use gradhive_core::{Error, Result, Role};

use crate::target::TargetArgs;

/// How each line of `--log-format json` begins.
pub const JSON_START: &str = r#"{"timestamp":""#;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub target: TargetArgs,
    /// Only processes of this role
    #[arg(long, value_parser = ["master", "ps", "worker"])]
    role: Option<String>,
    /// Only the server or worker with this id
    #[arg(long, value_name = "N", requires = "role")]
    id: Option<u32>,
    /// Only the last N lines so far
    #[arg(long, value_name = "N")]
    pub tail: Option<usize>,
    /// Go on printing until the job ends
    #[arg(long, short)]
    pub follow: bool,
}

impl Args {
    pub fn wants(&self, role: Role) -> bool {
        self.role.as_ref().is_none_or(|kind| kind == role.parts().0)
            && self.id.is_none_or(|id| id == role.parts().1)
    }
}

pub fn labelled(role: Role, line: &str) -> String {
    // A model may print anything.
    let text = line.trim_end().replace(|c: char| c.is_control() && c != '\t', " ");
    match text.strip_suffix('}').filter(|_| text.starts_with(JSON_START)) {
        Some(fields) => format!("{fields},\"process\":\"{}\"}}\n", role.name()),
        None => format!("{:<9} {text}\n", role.name()),
    }
}

/// Prints `lines`, or the last `tail` of them. False if the reader has gone.
pub fn write_last(lines: impl Iterator<Item = String>, tail: Option<usize>) -> Result<bool> {
    let written = match tail {
        Some(count) => write(last(lines, count).into_iter()),
        None => write(lines),
    };
    match written {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::failed(format!("can't write the logs: {error}")))
        }
        written => Ok(written.is_ok()),
    }
}

fn last(lines: impl Iterator<Item = String>, count: usize) -> VecDeque<String> {
    let mut kept = VecDeque::new();
    for line in lines {
        kept.push_back(line);
        if kept.len() > count {
            kept.pop_front();
        }
    }
    kept
}

fn write(mut lines: impl Iterator<Item = String>) -> io::Result<()> {
    let mut out = io::BufWriter::new(io::stdout().lock());
    lines.try_for_each(|line| out.write_all(line.as_bytes()))?;
    out.flush()
}
