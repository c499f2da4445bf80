//! `gradhive zoo check`.

use std::path::PathBuf;
use std::process::Stdio;

use gradhive_core::settings::JobFlags;
use gradhive_core::{Error, Result, printable};
use gradhive_data::{BadRecords, Notes, Pinned, Preparing};
use gradhive_launch::{Findings, Plugin, PluginCommand};
use gradhive_storage::store;

use crate::display::print;
use crate::plugin::{apply_reader, scratch_folder, to_terminal};

pub fn run(file: Option<PathBuf>, flags: JobFlags) -> Result<()> {
    let file = match file {
        Some(folder) if store::is_dir(&folder)? => Some(folder.join("job.toml")),
        None => store::is_file("job.toml".as_ref())?.then(|| "job.toml".into()),
        file => file,
    };
    let mut settings = gradhive_launch::resolve_settings(file.as_deref(), flags)?;
    settings.check()?;
    let plugin = Plugin::prepare(settings.model_zoo.as_deref(), &settings.model_def)?;
    settings.validation_data.0.clear();
    let _converted = apply_reader(&mut settings, Some(&plugin))?;
    let (scratch, mut bad) =
        (scratch_folder("gradhive-check-")?, BadRecords::new(settings.max_bad_records.count()));
    let (folder, notes, pinned) =
        (&scratch.path().into(), &mut Notes::default(), &mut Pinned::default());
    let (mut data, _) = Preparing { settings: &settings, folder, bad: &mut bad, notes, pinned }
        .for_training(None, None)?;
    data.validation = data.training.clone();

    let check = |is_reversed| {
        let output = || if is_reversed { Ok(Stdio::null()) } else { to_terminal() };
        PluginCommand::Check { data: data.clone().into(), is_reversed }
            .run((&plugin, &settings), output)
    };
    let Findings { summary, mut problems, results } = check(false)?;
    // In another process and another order, which shows state that is kept between minibatches.
    let again: Findings = check(true)?;
    if problems.is_empty() {
        problems.extend(again.problems.iter().cloned());
    }
    let others: std::collections::HashMap<_, _> = again.results.into_iter().collect();
    let differs = |(name, sum): &&(String, u64)| others.get(name).is_some_and(|other| other != sum);
    problems.extend(results.iter().find(differs).map(|(name, _)| {
        format!(
            "two runs differ in {name}; keep nothing between minibatches outside parameters and \
             buffers, and draw random numbers from torch's own generator, or in a transform \
             from a new one with its context's seed"
        )
    }));
    let lines = problems.iter().map(|problem| format!("problem: {}\n", printable(problem)));
    print(&format!("{}\n{}", printable(&summary), lines.collect::<String>()))?;
    match problems.len() {
        0 => print("The shapes fit, every parameter learns, all is finite, and two runs agree.\n"),
        1 => Err(Error::failed("the model has 1 problem")),
        count => Err(Error::failed(format!("the model has {count} problems"))),
    }
}
