//! `gradhive logs`: the logs of a job's processes, merged by time.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Seek, SeekFrom};
use std::time::Duration;

use gradhive_core::{Error, Result, Role};
use gradhive_storage::JobFolder;
use gradhive_storage::store::{self, Reader, Stream};

use crate::log_view::{Args, JSON_START, labelled, write_last};
use crate::remote;
use crate::target::Target;

/// One log, read a line ahead.
struct Source {
    reader: BufReader<Stream>,
    /// Bytes read.
    offset: u64,
    line: Vec<u8>,
    /// Of the last line that had one: a panic's lines have none.
    time: Vec<u8>,
    /// Why the last read failed, if it did.
    failure: Option<io::Error>,
}

impl Source {
    /// Whether a whole line is waiting.
    fn has_line(&mut self) -> bool {
        const TIME_BYTES: usize = "2026-01-31T23:59:59.000000Z".len();
        if !self.line.ends_with(b"\n") {
            let before = self.line.len();
            self.failure = self.reader.read_until(b'\n', &mut self.line).err();
            self.offset += (self.line.len() - before) as u64;
            let start = self.line.strip_prefix(JSON_START.as_bytes()).unwrap_or(&self.line);
            if let Some(time @ [b'0'..=b'9', .., b'Z']) = start.get(..TIME_BYTES) {
                self.time = time.to_vec();
            }
        }
        self.line.ends_with(b"\n")
    }
}

struct Merged<'a> {
    folder: &'a JobFolder,
    args: &'a Args,
    sources: BTreeMap<Role, Source>,
}

impl Merged<'_> {
    /// Opens each log anew, since a longer copy may have replaced one in S3.
    fn reopen(&mut self) -> Result<()> {
        let args = self.args;
        for role in self.folder.logs().roles()?.into_iter().filter(|&role| args.wants(role)) {
            let (path, earlier) = (self.folder.logs().path(role), self.sources.remove(&role));
            let (mut offset, line, time) =
                earlier.map(|old| (old.offset, old.line, old.time)).unwrap_or_default();
            let opened = Reader::open(&path).and_then(|file| {
                // A log that has grown too long loses its older half.
                offset = offset.min(file.size());
                let mut stream = file.stream();
                stream.seek(SeekFrom::Start(offset)).map(|_| stream)
            });
            let stream =
                opened.map_err(|e| Error::failed(format!("can't read {}: {e}", path.display())))?;
            self.sources.insert(
                role,
                Source { reader: BufReader::new(stream), offset, line, time, failure: None },
            );
        }
        Ok(())
    }

    /// Fails if a log ended because it couldn't be read. One that was replaced is only cut short.
    fn check(&self) -> Result<()> {
        self.sources.iter().try_for_each(|(&role, source)| match &source.failure {
            Some(error) if error.kind() != io::ErrorKind::StaleNetworkFileHandle => {
                Err(store::unreadable(&self.folder.logs().path(role), error))
            }
            _ => Ok(()),
        })
    }
}

impl Iterator for Merged<'_> {
    type Item = String;

    fn next(&mut self) -> Option<String> {
        let ready = self
            .sources
            .iter_mut()
            .filter_map(|(role, source)| source.has_line().then_some((role, source)));
        let (role, source) = ready.min_by(|a, b| a.1.time.cmp(&b.1.time))?;
        Some(labelled(*role, &String::from_utf8_lossy(&std::mem::take(&mut source.line))))
    }
}

pub fn run(args: Args) -> Result<()> {
    let (folder, runtime) = match args.target.resolve()? {
        (Target::Cluster(job), runtime) => {
            return runtime.block_on(crate::cluster::logs(&job, &args));
        }
        (Target::Folder(folder), runtime) => (folder, runtime),
    };
    let mut merged = Merged { folder: &folder, args: &args, sources: BTreeMap::new() };
    merged.reopen()?;
    if merged.sources.is_empty() && !args.follow {
        let known =
            folder.logs().roles()?.into_iter().map(Role::name).collect::<Vec<_>>().join(", ");
        let known = if known.is_empty() {
            "none yet; those in S3 or HDFS are copied every 10 s".into()
        } else {
            known
        };
        return Err(Error::input(format!(
            "{} has no such log; it has: {known}",
            args.target.job.display()
        )));
    }
    let mut tail = args.tail;
    loop {
        let goes_on = args.follow && runtime.block_on(remote::has_master(&folder))?;
        merged.reopen()?;
        let is_read = write_last(&mut merged, tail.take())?;
        merged.check()?;
        if !(is_read && goes_on) {
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(200));
    }
}
