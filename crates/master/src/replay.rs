//! Reads what `--replay` needs from another job's folder.

use std::path::Path;

use gradhive_core::settings::Settings;
use gradhive_core::stream::Segment;
use gradhive_core::{Error, Result};
use gradhive_storage::{Checkpoint, JobFolder, LeaderLease, StreamStart};

/// What another job trained on, up to its latest checkpoint.
pub(crate) struct Replayed {
    pub start: StreamStart,
    pub segments: Vec<Segment>,
    pub last_step: u64,
}

/// If the job at `path` no longer has its first segments, the replay's `own` folder gets a checkpoint to begin from.
pub(crate) fn read(
    path: &Path,
    settings: &Settings,
    (own, lease): (&JobFolder, &LeaderLease),
) -> Result<Replayed> {
    let (other, refuse) = (JobFolder::new(path), |why: String| {
        Error::input(format!("--replay: {} {why}", path.display()))
    });
    let (start, latest) = (other.stream_log().start()?, other.checkpoints().latest_sound()?);
    let state = latest.as_ref().and_then(|own| own.contents().decisions.stream.as_ref());
    let (Some(start), Some(state), Some(latest), Some(theirs)) =
        (start, state, &latest, other.settings()?)
    else {
        return Err(refuse(
            "has no checkpoint of a stream; name the folder of a job that has trained on one"
                .into(),
        ));
    };
    let same =
        Settings { replay: theirs.replay.clone(), max_steps: theirs.max_steps, ..settings.clone() };
    let differences = same.differences_from(&theirs);
    if !differences.is_empty() {
        return Err(refuse(format!(
            "had other settings: {}; give the same",
            differences.join("; ")
        )));
    }
    let segments = other.stream_log().segments_until(state)?;
    let first_step = segments.first().map_or(state.first_step, |first| first.steps.start);
    if first_step > 0 && own.checkpoints().list()?.is_empty() {
        let all = other.checkpoints().list()?.into_iter();
        let opened = all
            .filter_map(|id| Some((id, Checkpoint::open(other.checkpoints().location(id)).ok()?)));
        let (id, oldest) = { opened }
            .find(|(_, checkpoint)| checkpoint.contents().applied.steps.floor() >= first_step)
            .ok_or_else(|| refuse("has no sound checkpoint left".into()))?;
        // A master leaves the checkpoints of later generations than its own alone, and would never prune.
        while lease.generation() < id.generation {
            lease.renew()?;
        }
        own.checkpoints().adopt(&oldest)?;
    }
    Ok(Replayed { start, segments, last_step: latest.contents().applied.steps.floor() })
}
