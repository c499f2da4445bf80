//! The real programs, as separate processes. One test program, because each takes long to link.

#![allow(clippy::disallowed_methods, reason = "a failed look only fails the test")]

mod advice;
mod allreduce;
mod bad_input;
mod bounded;
mod by_hand;
mod chaos;
mod checkpoints;
mod commands;
mod copies;
mod endings;
mod evaluation;
mod examples;
mod file_errors;
mod findings;
mod formats;
mod gpu;
mod help;
mod holdout;
mod increments;
mod layout;
mod manifests;
mod monitoring;
mod options;
mod plugins;
mod predicting;
mod pytorch;
mod recovery;
mod regression;
mod relaunch;
mod replicas;
mod s3;
mod same_bits;
mod server;
mod slots;
mod stored;
mod streams;
mod tls;
mod warm_start;
mod zoo;

use gradhive_harness::{Builder, Cluster};
use gradhive_tests::{Sandbox, with_clicks};

/// A model in which any slip changes the bits.
const NOISY: &str = "--model-def deepfm --model-params dim=5,hidden=[24,9],dropout=0.3,batch_norm=true \
                     --validation-data test.csv --minibatch-size 50 --grads-to-wait 4";

/// The same with no table, for a sandbox from [`with_clicks`].
const DENSE: &str = "--model-def dnn --model-params hidden=[24,9],dropout=0.3,batch_norm=true --training-data train.csv \
                     --dense-features x1,x2 --validation-data test.csv --minibatch-size 50 --grads-to-wait 4";
const ALLREDUCE: &str = "--distribution-strategy allreduce";

/// A silence timeout for tests in which nothing falls silent, so that a busy machine adds no loss.
const NEVER: std::time::Duration = std::time::Duration::from_secs(3600);

/// For the models of `test-zoo`, in a sandbox from [`with_zoo`].
const ZOO: &str = "--model-zoo zoo --training-data train.csv --minibatch-size 10";

fn with_zoo(rows: u32) -> Sandbox {
    let sandbox = with_clicks(rows);
    sandbox.link("zoo", env!("CARGO_BIN_EXE_test-zoo").as_ref());
    sandbox
}

/// A job for the harness, from flags that name a sandbox's files.
fn harnessed(sandbox: &Sandbox, flags: &str) -> Builder {
    let resolve =
        |word: &str| if word.ends_with(".csv") { sandbox.path(word) } else { word.into() };
    let job = Cluster::builder()
        .args(flags.replace("--model-zoo zoo", "").split_whitespace().map(resolve));
    if flags.contains("--model-zoo zoo") { job.worker_program(sandbox.path("zoo")) } else { job }
}
