//! `gradhive publish`: says what a stream serves, sends that back to a checkpoint, or lets it go on.

use std::path::PathBuf;

use gradhive_core::{Error, Result, printable};
use gradhive_storage::{Checkpoint, Hold, JobFolder};

use crate::display::print;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The folder of a job that learns from a stream
    job: PathBuf,
    /// Serve the checkpoint of this step, and publish nothing more
    #[arg(long, value_name = "STEP")]
    checkpoint: Option<u64>,
    /// Serve the job's latest model again, after that or after its guard has stopped it
    #[arg(long, conflicts_with = "checkpoint")]
    resume: bool,
}

pub fn run(args: Args) -> Result<()> {
    let folder = crate::remote::job_folder(&args.job)?;
    if !folder.settings()?.is_some_and(|job| job.is_stream()) {
        return Err(Error::input(format!(
            "the job in {} has no stream; to serve one of its checkpoints, give that to `gradhive serve --model`",
            args.job.display()
        )));
    }
    if let Some(step) = args.checkpoint {
        send_back(&folder, step)?;
    } else if args.resume {
        folder.published().set_hold(None)?;
    }
    let published = folder.published();
    let mut text = match published.to_serve()? {
        Some(own) => format!("published: step {}\n", own.version()),
        None => "published: nothing yet\n".to_owned(),
    };
    text += &match published.hold()? {
        Some(hold) => format!(
            "Nothing more is published, since {}. --resume ends that.\n",
            printable(&hold.why)
        ),
        None => "While the job runs, it publishes its latest model.\n".to_owned(),
    };
    print(&format!("{text}checkpoints, for --checkpoint: {}\n", steps(&folder)?))
}

/// Those of its checkpoints.
fn steps(folder: &JobFolder) -> Result<String> {
    let mut all =
        Vec::from_iter(folder.checkpoints().list()?.iter().map(|id| id.version.to_string()));
    all.dedup();
    Ok(all.join(", "))
}

fn send_back(folder: &JobFolder, step: u64) -> Result<()> {
    let (published, checkpoints) = (folder.published(), folder.checkpoints());
    let Some(id) = checkpoints.at(step)? else {
        return Err(Error::input(format!(
            "there is no checkpoint of step {step}; give one of {}",
            steps(folder)?
        )));
    };
    let (before, why) = (published.hold()?, format!("serving was sent back to step {step}"));
    published.set_hold(Some(&Hold { why, checkpoint: Some(id) }))?;
    // Only from now on does the job keep it.
    if let Err(flaw) = Checkpoint::open(checkpoints.location(id)) {
        published.set_hold(before.as_ref())?;
        return Err(flaw.into());
    }
    Ok(())
}
