//! The files that a job adds lines to: `metrics.jsonl` and `events.jsonl`.

use std::io;

use gradhive_core::Result;
use gradhive_core::paths::is_remote;

use super::{EVENTS, JobFolder, METRICS};
use crate::records::{Event, MetricsLine, TrainLine};
use crate::store::{self, Reader, Readers};

/// A stream has no end, so each file is cut down once it has this many bytes. An object store takes all of
/// it again for each addition.
const MOST_STREAM_BYTES: u64 = 1 << 20;

impl JobFolder {
    /// The whole lines of `metrics.jsonl`.
    pub fn metrics(&self) -> Result<Vec<MetricsLine>> {
        let bytes = self.0.join(METRICS).read()?.unwrap_or_default();
        let lines = bytes.split(|&byte| byte == b'\n');
        Ok(lines.filter_map(|line| serde_json::from_slice(line).ok()).collect())
    }

    /// Adds to `metrics.jsonl`.
    pub fn add_metrics(&self, lines: &[MetricsLine]) -> Result<()> {
        self.0.join(METRICS).append_json(lines)
    }

    /// Drops the lines of `metrics.jsonl` that will be written again: those of training after
    /// `version`, and of evaluations after `judged_version`. Returns the furthest step that it had,
    /// and the lines that stand.
    pub fn rewind_metrics(
        &self,
        version: u64,
        judged_version: u64,
    ) -> Result<(u64, Vec<MetricsLine>)> {
        let file = self.0.join(METRICS);
        let bytes = file.read()?.unwrap_or_default();
        let (mut furthest, mut lines, mut kept) = (0, Vec::new(), Vec::new());
        for text in bytes.split_inclusive(|&byte| byte == b'\n') {
            let Ok(line) = serde_json::from_slice(text) else { continue };
            let stands = match line {
                MetricsLine::Train(TrainLine { model_version, .. }) => {
                    furthest = furthest.max(model_version);
                    model_version <= version
                }
                MetricsLine::Evaluation { model_version, .. } => model_version <= judged_version,
            };
            if stands {
                kept.extend(text);
                lines.push(line);
            }
        }
        if kept.len() < bytes.len() {
            file.write(&kept, Readers::Anyone)?;
        }
        Ok((furthest, lines))
    }

    /// If `metrics.jsonl` has grown too long for a stream, drops every other line of each kind from its older
    /// half, and gives the lines that stay. So the further back, the thinner the curves are.
    pub fn thin_metrics(&self) -> Result<Option<Vec<MetricsLine>>> {
        let file = self.0.join(METRICS);
        if file.size()?.is_none_or(|bytes| bytes < MOST_STREAM_BYTES) {
            return Ok(None);
        }
        let (mut lines, mut text) = (self.metrics()?, Vec::new());
        let (mut older, mut keeps_next) = (0..lines.len() / 2, [true; 2]);
        lines.retain(|line| {
            let keeps = &mut keeps_next[usize::from(matches!(line, MetricsLine::Train(_)))];
            older.next().is_none() || std::mem::replace(keeps, !*keeps)
        });
        for line in &lines {
            serde_json::to_writer(&mut text, line).map_err(gradhive_core::Error::failed)?;
            text.push(b'\n');
        }
        file.write(&text, Readers::Anyone).map(|()| Some(lines))
    }

    /// If `events.jsonl` has grown too long for a stream, drops its older half.
    pub fn trim_events(&self) -> Result<()> {
        let file = self.0.join(EVENTS);
        if file.size()?.is_none_or(|bytes| bytes < MOST_STREAM_BYTES) {
            return Ok(());
        }
        file.write(crate::logs::later_half(&file.read()?.unwrap_or_default()), Readers::Anyone)
    }

    /// The offset in `events.jsonl` of the next event.
    pub fn events_end(&self) -> Result<u64> {
        Ok(self.0.join(EVENTS).size()?.unwrap_or(0))
    }

    /// Adds to `events.jsonl`.
    pub fn add_events(&self, events: &[Event]) -> Result<()> {
        self.0.join(EVENTS).append_json(events)
    }

    /// The whole lines of `events.jsonl` after byte `offset`, which moves past them.
    pub fn events_after(&self, offset: &mut u64) -> Result<Vec<Event>> {
        let path = self.path().join(EVENTS);
        let read = |file: Reader| {
            // It has been trimmed if it is shorter than it was.
            *offset = file.size().min(*offset);
            file.range(*offset..file.size())
        };
        let bytes = match Reader::open(self.0.join(EVENTS)).and_then(read) {
            // In a remote store a new event replaces the file. The next call reads the new one.
            Err(error)
                if is_remote(&path) && error.kind() == io::ErrorKind::StaleNetworkFileHandle =>
            {
                return Ok(Vec::new());
            }
            read => store::named(&path, read)?.unwrap_or_default(),
        };
        let lines = bytes.split_inclusive(|&byte| byte == b'\n');
        let whole =
            lines.filter(|line| line.ends_with(b"\n")).inspect(|line| *offset += line.len() as u64);
        Ok(whole.filter_map(|line| serde_json::from_slice(line).ok()).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_streams_lines_stay_bounded_and_keep_both_ends_and_a_follower_goes_on() {
        let dir = tempfile::tempdir().unwrap();
        let (folder, mut offset) = (JobFolder::new(dir.path()), 0);
        let line =
            |model_version| MetricsLine::Train(TrainLine { model_version, ..Default::default() });
        for round in 0..40 {
            folder
                .add_metrics(&Vec::from_iter((1000 * round..1000 * (round + 1)).map(line)))
                .unwrap();
            folder.thin_metrics().unwrap();
            let event = Event { message: round.to_string().repeat(100), ..Default::default() };
            folder.add_events(&vec![event.clone(); 300]).unwrap();
            assert_eq!(folder.events_after(&mut offset).unwrap(), vec![event; 300]);
            folder.trim_events().unwrap();
            assert_eq!(folder.events_after(&mut offset).unwrap(), []);
        }
        let lines = folder.metrics().unwrap();
        assert_eq!((&lines[0], &lines[lines.len() - 1000]), (&line(0), &line(39_000)));
        for name in [METRICS, EVENTS] {
            assert!(folder.0.join(name).size().unwrap().unwrap() < MOST_STREAM_BYTES);
        }
    }
}
