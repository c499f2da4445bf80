//! `make fuzz-requests`. The first argument that is no flag is the corpus, which gets the seeds.

#![no_main]

use gradhive_serve::fuzzing::{check, seeds};

fn write_seeds() {
    let corpus = std::env::args().skip(1).find(|arg| !arg.starts_with('-')).unwrap();
    for (number, seed) in seeds().into_iter().enumerate() {
        // To replay a crash, that argument is its file instead.
        let _ = std::fs::write(format!("{corpus}/seed-{number}"), seed);
    }
}

libfuzzer_sys::fuzz_target!(init: write_seeds(), |input: &[u8]| {
    check(input);
});
