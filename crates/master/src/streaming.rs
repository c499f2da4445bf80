//! Opens the job's stream, and reads it on a thread of its own.

use std::sync::{Arc, mpsc};

use gradhive_control::wording::allow_mismatches;
use gradhive_control::{Answer, StreamInfo};
use gradhive_core::settings::{Settings, StartFrom};
use gradhive_core::stream::{Arrival, Offsets, StreamOp};
use gradhive_core::{Error, Plan, Result, count};
use gradhive_data::stream::{fit_sample, is_named_by};
use gradhive_data::{JobData, Notes};
use gradhive_model::Schema;
use gradhive_model::warm_start::inherit_schema;
use gradhive_storage::{JobFolder, LeaderLease, Saved, StreamStart};
use gradhive_stream::{Committer, HeldSegments, SegmentReader, Source, Tell};
use tokio::sync::oneshot;

use crate::{describe, replay};

pub(crate) struct Stream {
    pub held: Arc<HeldSegments>,
    /// A replay has none, since it must not move the offsets of the job that it replays.
    pub committer: Option<Arc<dyn Committer>>,
    operations: mpsc::Sender<(StreamOp, oneshot::Sender<Result<Arrival>>)>,
}

/// What opening a stream needs of its master.
pub(crate) struct Opening<'a> {
    pub settings: &'a Settings,
    pub folder: &'a JobFolder,
    pub lease: &'a LeaderLease,
    pub connect_timeout: std::time::Duration,
    pub tell: Tell<'a>,
}

impl Stream {
    /// A new job first waits here for the records that its schema is fitted to.
    pub(crate) fn open(opening: &Opening) -> Result<(Self, JobData, StreamInfo)> {
        let Opening { settings, folder, .. } = opening;
        let (mut source, log) = (gradhive_stream::open(settings)?, folder.stream_log());
        let replayed = settings
            .replay
            .as_deref()
            .map(|other| replay::read(other, settings, (folder, opening.lease)));
        let replayed = replayed.transpose()?;
        let start = match log.start()? {
            Some(start) => start,
            None => {
                let start = match &replayed {
                    Some(other) => other.start.clone(),
                    None => {
                        let offsets = first_offsets(&mut *source, opening)?;
                        StreamStart {
                            schema: first_schema(&mut *source, &offsets, opening)?,
                            offsets,
                        }
                    }
                };
                describe::roles(&start.schema).into_iter().for_each(opening.tell);
                log.write_start(&start)?;
                start
            }
        };
        let endless = Plan::endless(settings.minibatch_size().into(), settings.lanes());
        let plan = Plan { max_steps: settings.max_steps, ..endless };
        let data = JobData { stream: Some(plan), ..JobData::new(start.schema, false) };
        let (segments, last_step) = replayed.map(|other| (other.segments, other.last_step)).unzip();
        let committer = source.committer().filter(|_| segments.is_none());
        let mut reader =
            SegmentReader::new(source, (data.schema.clone(), plan, settings), segments);
        let (operations, inbox) = mpsc::channel();
        let stream = Self { held: reader.held(), committer, operations };
        std::thread::spawn(move || {
            inbox.iter().for_each(|(own, reply)| drop(reply.send(reader.run(own))))
        });
        Ok((stream, data, StreamInfo { offsets: start.offsets.into(), last_step }))
    }

    /// Puts `operation` in the queue now. It runs whether or not the future is awaited.
    pub(crate) fn carry_out(
        &self,
        operation: StreamOp,
    ) -> impl Future<Output = Result<Answer>> + use<> {
        let (reply, outcome) = oneshot::channel();
        let _ = self.operations.send((operation, reply));
        async {
            outcome
                .await
                .map_err(|_| Error::failed("reading the stream panicked"))?
                .map(Answer::Arrival)
        }
    }
}

fn first_offsets(source: &mut dyn Source, opening: &Opening) -> Result<Offsets> {
    let mut look_up = || source.first_offsets(opening.connect_timeout, opening.tell);
    if opening.settings.start_from != Some(StartFrom::Latest) {
        return look_up();
    }
    // The end moves on while the job waits for its schema, and a later master must not skip what came meanwhile.
    let log = opening.folder.stream_log();
    if let Some(offsets) = log.first_offsets()? {
        return Ok(offsets);
    }
    let offsets = look_up()?;
    log.write_first_offsets(offsets.clone())?;
    Ok(offsets)
}

/// A warm start's own, unless the job names other columns, and else one that is fitted to the first records.
fn first_schema(source: &mut dyn Source, offsets: &Offsets, opening: &Opening) -> Result<Schema> {
    let Opening { settings, tell, .. } = opening;
    let saved = settings.checkpoint_dir_for_init.as_deref().map(Saved::to_train).transpose();
    let saved = saved.map_err(|error| error.within("--checkpoint-dir-for-init"))?;
    let saved = saved.as_ref().map(|own| &own.model().inputs);
    if let Some(saved) = saved.filter(|saved| is_named_by(saved, settings)) {
        return Ok(saved.clone());
    }
    let (sample, records) = gradhive_stream::await_sample(source, (offsets, settings), tell)?;
    let mut notes = Notes::default();
    let mut schema = fit_sample(&sample, saved, settings, &mut notes)?;
    let mismatches = saved.map(|saved| inherit_schema(&mut schema, saved)).unwrap_or_default();
    notes.into_lines().into_iter().chain(allow_mismatches(settings, &mismatches)?).for_each(tell);
    tell(format!("the columns are those of the stream's first {}", count(records, "record")));
    Ok(schema)
}
