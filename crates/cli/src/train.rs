//! `gradhive train`.

use gradhive_core::settings::Launcher;
use gradhive_launch::JobArgs;
use gradhive_storage::JobFolder;
use indicatif::HumanCount;

use crate::display::{metrics_table, print};
use crate::master::{self, Failure};

pub fn run(args: JobArgs) -> Result<(), Failure> {
    let order = args.into_order(Launcher::Local)?;
    let folder =
        JobFolder::new(order.settings.job_dir.as_deref().expect("an order has a job folder"));
    let summary = master::run(&order, &folder)?;

    let speed = summary
        .samples_per_s
        .map_or(String::new(), |rate| format!(" at {} samples/s", HumanCount(rate as u64)));
    let (cause, records) = (&summary.cause, HumanCount(summary.records_trained));
    let mut text = format!(
        "\nThe job {cause}: {records} records{speed}, {:.1} s in all.\n",
        summary.elapsed_s
    );
    if let Some(version) = summary.exported_version.filter(|_| !summary.metrics.is_empty()) {
        text += &format!(
            "On the validation data, at step {version}:\n{}",
            metrics_table(&summary.metrics)
        );
    }
    Ok(print(&format!("{text}The model is in {}\n", folder.model().display()))?)
}
