//! A watched folder as a [`Source`]. Each file is a partition, and its rows are the offsets.

mod inventory;
mod readiness;

use std::ops::Bound;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use gradhive_core::settings::{Settings, StartFrom};
use gradhive_core::stream::{FileMark, Lag, Offset, OffsetRange, Offsets};
use gradhive_core::{ErrorKind, Result};
use gradhive_data::stream::{FileCursor, Sample, StreamRecords, file_mark};
use gradhive_model::Schema;
use inventory::Inventory;
use readiness::{Readiness, look_at};

use crate::source::{Reread, Sampled, SegmentBuilder, Source, SourceStatus, Tell, deleted};

/// A file that has been gone for this long leaves the journal. One that is back sooner, as after a
/// volume was mounted again, isn't trained on twice.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(3600);

pub(crate) struct Folder {
    settings: Settings,
    inventory: Inventory,
    /// The file that was read last.
    open: Option<(String, FileMark, FileCursor)>,
    /// Whether a file may be ready. Otherwise none is looked at before the next listing.
    may_have_more: bool,
    /// Of too many files.
    has_warned: bool,
}

impl Folder {
    pub(crate) fn new(settings: &Settings) -> Self {
        Self {
            settings: settings.clone(),
            inventory: Inventory::new(),
            open: None,
            may_have_more: true,
            has_warned: false,
        }
    }

    /// Adds up to `most` rows of a file, from its row `start`, to `out`. Gives the range that they were, or
    /// `None` if the file can't be read just now.
    fn read_rows(
        &mut self,
        (name, mark): (&str, &FileMark),
        (start, most): (u64, u64),
        (schema, out): (&Arc<Schema>, &mut StreamRecords),
    ) -> Result<Option<OffsetRange>> {
        let is_there = |(own, opened, cursor): &(String, FileMark, FileCursor)| {
            (&**own, &opened.xxh3, cursor.rows) == (name, &mark.xxh3, start)
        };
        let kept = self.open.take().filter(is_there).map(|(.., cursor)| cursor);
        let is_new = kept.is_none();
        let read = kept
            .map_or_else(|| FileCursor::open((Path::new(name), start), schema, &self.settings), Ok)
            .and_then(|mut cursor| cursor.read(most, out).map(|()| cursor));
        // Afterwards, so that a change during the reading is seen. A store serves the version that was opened.
        let needs_check =
            is_new || read.is_err() || !gradhive_core::paths::is_remote(Path::new(name));
        if needs_check && !self.inventory.verify(name, mark)? {
            let why = read.err().map_or(format!("can't read {name}"), |error| error.message);
            self.inventory.note_trouble(name, why);
            return Ok(None);
        }
        let cursor = match read {
            Err(error) if error.kind == ErrorKind::Failed => {
                self.inventory.note_trouble(name, error.message);
                return Ok(None);
            }
            read => read?,
        };
        self.inventory.end_trouble(name);
        let file = Some(FileMark { is_finished: cursor.is_at_end, ..mark.clone() });
        let range = OffsetRange { partition: name.to_owned(), start, end: cursor.rows, file };
        self.open = (!cursor.is_at_end).then(|| (name.to_owned(), mark.clone(), cursor));
        Ok(Some(range))
    }

    /// Carries a file's offset over to its new name, if it has only been renamed. Says whether it has.
    fn follow_rename(
        &mut self,
        (name, mark): (&str, &FileMark),
        builder: &mut SegmentBuilder,
    ) -> bool {
        let Some(old) = self.inventory.old_name(mark, &builder.offsets) else { return false };
        let Offset { next, file } = builder.offsets[&old].clone();
        let finished = file.clone().map(|own| FileMark { is_finished: true, ..own });
        self.inventory.absent.remove(&old);
        builder.jump(OffsetRange { partition: old, start: next, end: next, file: finished });
        builder.jump(OffsetRange { partition: name.to_owned(), start: next, end: next, file });
        true
    }

    /// The first new file that is ready, with its mark.
    fn next_newcomer(
        &mut self,
        builder: &mut SegmentBuilder,
    ) -> Result<Option<(String, FileMark)>> {
        let mut after = Bound::Unbounded;
        while let Some((name, newcomer)) =
            self.inventory.newcomers.range_mut((after, Bound::Unbounded)).next()
        {
            let name = name.clone();
            after = Bound::Excluded(name.clone());
            let path = Path::new(&name);
            match newcomer.readiness(path, &self.settings) {
                Ok(Readiness::Ready(_)) => {}
                Ok(_) => {
                    self.inventory.end_trouble(&name);
                    continue;
                }
                Err(error) => {
                    self.inventory.note_trouble(&name, format!("can't read {name}: {error}"));
                    continue;
                }
            }
            match file_mark(path) {
                Ok(mark) if self.follow_rename((&name, &mark), builder) => {
                    self.inventory.newcomers.remove(&name);
                    self.inventory.end_trouble(&name);
                }
                Ok(mark) => return Ok(Some((name, mark))),
                // It has only just gone, or its store is away.
                Err(error) if error.kind == ErrorKind::Failed || look_at(path).is_err() => {
                    self.inventory.note_trouble(&name, error.message);
                }
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }

    fn handle_missing_files(&mut self, builder: &mut SegmentBuilder) -> Result<()> {
        for (name, since) in &self.inventory.absent {
            let Some(Offset { next, file: Some(mark) }) = builder.offsets.get(name).cloned() else {
                continue;
            };
            // A volume that isn't mounted looks like an empty folder, however long that lasts.
            let is_forgotten =
                since.elapsed() >= FORGOTTEN_AFTER && !self.inventory.listed.is_empty();
            if mark.is_finished && is_forgotten {
                builder.forget(name.clone());
            } else if !mark.is_finished
                && self.inventory.newcomers.values().all(|own| own.bytes() != mark.bytes)
            {
                // No new file is left that could be this one under another name.
                let why = format!("{name} is gone, with its rows from row {} on", next + 1);
                if !self.settings.skip_deleted_records {
                    return Err(deleted(&why));
                }
                builder.notes.push(format!("warning: {why}"));
                let file = Some(FileMark { is_finished: true, ..mark });
                builder.jump(OffsetRange { partition: name.clone(), start: next, end: next, file });
            }
        }
        Ok(())
    }

    /// The file that has been read in part, and is still there.
    fn unfinished(&self, offsets: &Offsets) -> Option<(String, FileMark)> {
        // It is nearly always the open one, and there may be very many others.
        let open = self.open.as_ref().and_then(|(name, ..)| offsets.get_key_value(name));
        let marks = open
            .into_iter()
            .chain(offsets)
            .filter_map(|(name, own)| Some((name, own.file.as_ref()?)));
        let mut begun =
            marks.filter(|(name, mark)| !mark.is_finished && self.inventory.listed.contains(*name));
        begun.next().map(|(name, mark)| (name.clone(), mark.clone()))
    }
}

impl Source for Folder {
    fn first_offsets(&mut self, _: Duration, _: Tell) -> Result<Offsets> {
        let passed = |name: String| {
            let file = FileMark { is_finished: true, ..file_mark(Path::new(&name))? };
            Ok((name, Offset { next: 0, file: Some(file) }))
        };
        let present = Inventory::list(&self.settings)?.into_iter();
        present
            .filter(|_| self.settings.start_from == Some(StartFrom::Latest))
            .map(passed)
            .collect()
    }

    fn sample(&mut self, offsets: &Offsets, most: u64) -> Result<Sampled> {
        self.inventory.refresh(&self.settings, offsets)?;
        let (mut paths, mut records, mut is_all) = (Vec::new(), 0, !self.inventory.has_trouble());
        for (name, newcomer) in &mut self.inventory.newcomers {
            match newcomer.readiness(Path::new(name), &self.settings) {
                // One with no sound row is taken at once, so that the error can say what is wrong with it.
                Ok(Readiness::Ready(rows)) => {
                    paths.push(name.into());
                    records += if rows == 0 { most } else { rows };
                }
                Ok(Readiness::Empty) => {}
                Ok(Readiness::Waiting) | Err(_) => is_all = false,
            }
            if records >= most {
                break;
            }
        }
        Ok(Sampled { sample: Sample::Files(paths), records, is_all })
    }

    fn read_next(&mut self, builder: &mut SegmentBuilder, most: u64) -> Result<()> {
        if self.inventory.refresh(&self.settings, &builder.offsets)? {
            self.handle_missing_files(builder)?;
            std::mem::take(&mut self.inventory.rewritten)
                .into_iter()
                .for_each(|own| builder.forget(own));
            if !self.has_warned
                && let Some(warning) = self.inventory.crowding()
            {
                builder.notes.push(warning);
                self.has_warned = true;
            }
            self.may_have_more = true;
        }
        if !std::mem::take(&mut self.may_have_more) {
            return Ok(());
        }
        let next = match self.unfinished(&builder.offsets) {
            None => self.next_newcomer(builder)?,
            begun => begun,
        };
        let Some((name, mark)) = next else { return Ok(()) };
        let (rows, mut records) =
            ((builder.next_of(&name), most), StreamRecords::new(&builder.schema));
        if let Some(range) =
            self.read_rows((&name, &mark), rows, (&builder.schema, &mut records))?
        {
            builder.add(range, records);
            self.inventory.newcomers.remove(&name);
            self.may_have_more = true;
        }
        Ok(())
    }

    fn read_again(
        &mut self,
        range: &OffsetRange,
        out: &mut StreamRecords,
        schema: &Arc<Schema>,
    ) -> Result<Reread> {
        let OffsetRange { partition: name, start, end, file } = range;
        let mark = file.as_ref().expect("a file's range has its mark");
        if self.read_rows((name, mark), (*start, end - start), (schema, out))?.is_some() {
            return Ok(Reread::Read);
        }
        Ok(match look_at(Path::new(name)) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                Reread::Gone(format!("{name} is gone, with its rows {} to {end}", start + 1))
            }
            Err(error) => Reread::Later(format!("can't read {name}: {error}")),
            Ok(_) => Reread::Later(self.inventory.outage().unwrap_or(format!("can't read {name}"))),
        })
    }

    fn status(&mut self, offsets: &Offsets) -> SourceStatus {
        let is_begun = |own: &&Offset| own.file.as_ref().is_some_and(|mark| !mark.is_finished);
        let waiting = self.inventory.newcomers.values().filter(|own| !own.is_empty()).count();
        let files = (waiting + offsets.values().filter(is_begun).count()) as u64;
        let is_caught_up = files == 0 && !self.inventory.has_trouble();
        SourceStatus { lag: Some(Lag::Files(files)), is_caught_up, outage: self.inventory.outage() }
    }
}
