//! `make fuzz`: any bytes are refused by name, or else every record that the index counts can be read.

#![no_main]

use std::sync::{Arc, LazyLock};

use gradhive_core::MinibatchId;
use gradhive_core::settings::{JobFile, Settings};
use gradhive_data::{BadRecords, Notes, Split, fit};
use tempfile::TempDir;

static FOLDER: LazyLock<TempDir> = LazyLock::new(|| tempfile::tempdir().unwrap());

const JOBS: [&str; 4] = [
    "",
    "max_bad_records = 9\nshuffle_block_records = 2",
    "max_bad_records = 9\nweight = 'w'\nfeatures.x.quantiles = 3\nfeatures.h.pooling = 'mean'\nfeatures.c.cross = 'x,h'",
    "column_names = 'x,h,y'\nfeatures.x.shape = [2]\nfeatures.h.separator = ' '",
];

/// No mutation would get past a checksum, so these are worked out.
fn tfrecord(record: &[u8]) -> Vec<u8> {
    let checked = |bytes: &[u8]| {
        [bytes, &crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()]
            .concat()
    };
    [checked(&record.len().to_le_bytes()), checked(record)].concat().repeat(2)
}

fn recordio(chunk: &[u8]) -> Vec<u8> {
    let header = [0x0102_0304, crc32fast::hash(chunk), 0, chunk.len() as u32, 1];
    [&header.map(u32::to_le_bytes).concat(), chunk].concat()
}

fn read(bytes: &[u8], job: &str) {
    std::fs::write(FOLDER.path().join("a-images-idx3"), bytes).unwrap();
    std::fs::write(FOLDER.path().join("a-labels-idx1"), [0, 0, 8, 1, 0, 0, 0, 2, 0, 1]).unwrap();
    let text = format!("training_data = 'a-images-idx3'\n{job}");
    let file = JobFile { path: "job.toml".as_ref(), text: &text };
    let settings = Settings::resolve(Some(file), Default::default(), FOLDER.path()).unwrap();
    match fit(
        &settings,
        &mut BadRecords::new(settings.max_bad_records.count()),
        &mut Notes::default(),
    ) {
        Err(error) => {
            assert!(error.message.contains("/a-") || error.message.contains(['`', '[']), "{error}")
        }
        Ok((schema, dataset)) => {
            let split = Split::training(dataset, &settings);
            let mut reader = split.reader(&Arc::new(schema));
            let batches = (0..split.plan.epoch_minibatches())
                .map(|id| reader.read(MinibatchId(id), 1).unwrap());
            assert_eq!(
                batches.map(|batch| batch.records() as u64).sum::<u64>(),
                split.dataset.records()
            );
        }
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    // The last byte chooses, so that a sample file with a line end added is a seed.
    if let Some((&choice, bytes)) = input.split_last() {
        let job = JOBS[usize::from(choice) % JOBS.len()];
        match choice >> 6 {
            2 => read(&tfrecord(bytes), job),
            3 => read(&recordio(bytes), job),
            _ => read(bytes, job),
        }
    }
});
