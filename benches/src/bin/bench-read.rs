//! How fast a job's data is indexed on all cores, and then read into shuffled minibatches.
//!
//! Usage: `bench-read JOB.toml DATA…`

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use gradhive_core::settings::{JobFile, JobFlags, Settings};
use gradhive_core::{MinibatchId, Result};
use gradhive_data::{BadRecords, Notes, Split, fit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

/// Rows in a second: of the master's pass, and of a worker's first epoch on one core.
fn measure(settings: &Settings) -> Result<(u64, [f64; 2])> {
    let start = Instant::now();
    let (schema, dataset) = fit(settings, &mut BadRecords::new(0), &mut Notes::default())?;
    let (indexed, split) = (start.elapsed(), Split::training(dataset, settings));

    let (all, mut one) = (sched_getaffinity(None).expect("it is Linux"), CpuSet::new());
    one.set(sched_getcpu());
    sched_setaffinity(None, &one).expect("it is running there");
    let (start, mut reader) = (Instant::now(), split.reader(&Arc::new(schema)));
    for id in 0..split.plan.epoch_minibatches() {
        std::hint::black_box(reader.read(MinibatchId(id), 1)?);
    }
    let (read, records) = (start.elapsed(), split.dataset.records());
    sched_setaffinity(None, &all).expect("it had those before");
    Ok((records, [indexed, read].map(|time| records as f64 / time.as_secs_f64())))
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // As a worker does.
    gradhive_process::tune_allocator();
    let mut args = std::env::args().skip(1);
    let job = args.next().ok_or("give a job file, and then data")?;
    let text = std::fs::read_to_string(&job)?;
    println!("| Data | Rows | Indexed, rows/s | Read on one core, rows/s |\n|---|---|---|---|");
    for data in args {
        let flags = JobFlags {
            training_data: Some(data.parse()?),
            grads_to_wait: Some(1),
            ..JobFlags::default()
        };
        let file = JobFile { path: Path::new(&job), text: &text };
        let settings = Settings::resolve(Some(file), flags, &std::env::current_dir()?)?;
        let runs = (0..3).map(|_| measure(&settings)).collect::<Result<Vec<_>>>()?;
        let [indexed, read] = [0, 1].map(|part| {
            let mut rates: Vec<f64> = runs.iter().map(|run| run.1[part]).collect();
            rates.sort_by(f64::total_cmp);
            rates[1]
        });
        let name = Path::new(&data).file_name().unwrap_or_default().display();
        println!("| {name} | {} | {indexed:.0} | {read:.0} |", runs[0].0);
    }
    Ok(())
}
