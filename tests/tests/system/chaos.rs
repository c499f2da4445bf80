//! Seeded runs of random faults, at random moments, on every role.
//!
//! `GRADHIVE_CHAOS_SEEDS=0..200` chooses the seeds. A seed fixes which faults are drawn and when they
//! are due. The machine's timing still varies, and decides which of them hit.

mod faults;
mod storage;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

use faults::{Delivered, SILENCE, Servers, run};
use gradhive_harness::Builder;
use gradhive_tests::{CLICKS, Sandbox, assert_visits, in_repo, optional_data};

use crate::{ALLREDUCE, DENSE, NOISY, ZOO, harnessed, with_zoo};

const ROWS: u32 = 3001;
const EPOCHS: u32 = 8;
/// Most of a run is spent waiting for a timeout.
const AT_ONCE: usize = 3;

const ONE_COPY: Servers = Servers { count: 2, copies: 1 };

fn seeds() -> Range<u64> {
    let text = std::env::var("GRADHIVE_CHAOS_SEEDS").unwrap_or("0..8".to_owned());
    let bounds =
        text.split_once("..").and_then(|(start, end)| Some(start.parse().ok()?..end.parse().ok()?));
    bounds.expect("GRADHIVE_CHAOS_SEEDS is a range, as in 0..200")
}

fn with_data() -> Sandbox {
    let sandbox = with_zoo(ROWS);
    sandbox.write("test.csv", gradhive_tests::clicks(1500, 2));
    sandbox
}

fn job(sandbox: &Sandbox, flags: &str) -> Builder {
    let always = format!("--num-epochs {EPOCHS} --checkpoint-interval 0.15 --max-relaunches 100");
    // Each file that PyTorch opens as it is imported passes through this test, which on a busy machine takes minutes.
    let always = format!("{always} --connect-timeout 15m");
    harnessed(sandbox, &format!("{flags} {always}")).workers(2).servers(2).silence_timeout(SILENCE)
}

/// It overfits, so that the rate falls and the best model is not the last.
const OVERFITTING: &str = "--learning-rate 0.05 --learning-rate-scheduler plateau(factor=0.7)";

#[test]
fn no_faults_change_the_bits_of_a_python_model() {
    let Some(_) = optional_data(
        std::env::var_os("GRADHIVE_PYTHON").unwrap_or("$GRADHIVE_PYTHON".into()).into(),
    ) else {
        return;
    };
    let (sandbox, model) = (with_data(), NOISY.replace("deepfm", "deepfm.DeepFm"));
    let noisy = job(&sandbox, &format!("{CLICKS} {model} {OVERFITTING}"))
        .args(["--model-zoo".into(), in_repo("benches/zoo")]);
    let calm = noisy.clone().workers(1).servers(1).start().unwrap().wait().unwrap();
    assert!(calm.exit_code == Some(0) && calm.export.len() == 3);
    // Fewer, since each of its workers takes seconds to start.
    run_all(seeds().step_by(4), |seed| {
        run((&noisy, ONE_COPY), seed, |_, rough| {
            assert!(rough.export == calm.export && rough.metrics == calm.metrics, "seed {seed}")
        })
    });
}

#[test]
fn no_faults_change_the_bits_or_the_count_of_visits() {
    check_bits_and_visits(seeds(), |_| ONE_COPY);
}

#[test]
fn no_faults_change_them_with_two_copies_of_each_shard() {
    check_bits_and_visits(seeds(), |seed| Servers { count: 2 + (seed / 4 % 2) as u32, copies: 2 });
}

/// The undisturbed job has one copy of each shard.
fn check_bits_and_visits(seeds: Range<u64>, servers: fn(u64) -> Servers) {
    let sandbox = with_data();
    let job = |flags: &str| job(&sandbox, flags);
    // Each record has a row of its own, so a checkpoint between two epochs' ends is an increment.
    let sparse = CLICKS.replace("user,item", "user,item,row_id");
    let noisy = job(&format!("{sparse} {NOISY} {OVERFITTING}"));
    let counting = format!("{ZOO} --model-def visits --validation-data test.csv --export last");
    let counters = ["--grads-to-wait 3", "--use-async", "--use-async --prefetch"]
        .map(|mode| job(&format!("{counting} {mode}")));
    let calm = noisy.start().unwrap().wait().unwrap();
    assert!(calm.exit_code == Some(0) && calm.export.len() == 3);

    run_all(seeds, |seed| match seed % 4 {
        0 | 1 => run((&noisy, servers(seed)), seed, |_, rough| {
            assert!(rough.export == calm.export && rough.metrics == calm.metrics, "seed {seed}")
        }),
        mode => run(
            (&counters[mode as usize - 2 + usize::from(seed % 12 == 7)], servers(seed)),
            seed,
            |cluster, _| assert_visits(cluster.job_dir(), (ROWS, EPOCHS)),
        ),
    });
}

#[test]
fn no_faults_change_the_bits_of_an_allreduce_job() {
    let sandbox = with_data();
    let images =
        optional_data("/usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz".into());
    let cnn = images.map(|images| {
        format!("--model-def cnn --training-data {} --minibatch-size 4 --grads-to-wait 3 --max-steps 100 --checkpoint-steps 20", images.display())
    });
    let models =
        Vec::from_iter([format!("{DENSE} {OVERFITTING}")].into_iter().chain(cnn).map(|flags| {
            let calm = job(&sandbox, &flags).start().unwrap().wait().unwrap();
            assert!(calm.exit_code == Some(0) && calm.export.len() >= 2);
            (job(&sandbox, &format!("{flags} {ALLREDUCE}")), calm)
        }));
    // Three of each eight seeds, the last of them on the CNN.
    run_all(seeds().filter(|seed| [0, 3, 6].contains(&(seed % 8))), |seed| {
        let (job, calm) = &models[usize::from(seed % 8 == 6) % models.len()];
        run((job, Servers { count: 0, copies: 1 }), seed, |_, rough| {
            assert!(rough.export == calm.export && rough.metrics == calm.metrics, "seed {seed}")
        })
    });
}

fn run_all(seeds: impl Iterator<Item = u64> + Send, one: impl Fn(u64) -> Delivered + Sync) {
    let (seeds, tally, failed) =
        (Mutex::new(seeds), Mutex::new(BTreeMap::new()), Mutex::new(Vec::new()));
    let work = || {
        while let Some(seed) = { seeds.lock().unwrap().next() } {
            let Ok(done) = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| one(seed)))
            else {
                failed.lock().unwrap().push(seed);
                continue;
            };
            for name in done
                .iter()
                .flat_map(|(moment, fault, _)| [format!("during {moment:?}"), format!("{fault:?}")])
            {
                *tally.lock().unwrap().entry(name).or_insert(0) += 1;
            }
        }
    };
    std::thread::scope(|scope| (0..AT_ONCE).for_each(|_| _ = scope.spawn(work)));
    eprintln!("faults: {:?}", tally.lock().unwrap());
    assert_eq!(*failed.lock().unwrap(), [0u64; 0], "these seeds failed");
}
