//! The GPU's path, on the stand-in of `tests/cuda-stand-in`.

use std::path::{Path, PathBuf};

use gradhive_tests::{CLICKS, Sandbox, in_repo, optional_data, with_clicks};

use crate::{NOISY, ZOO, with_zoo};

const STEPS: usize = 10;

fn programs() -> &'static Path {
    Path::new(env!("CARGO_BIN_EXE_test-zoo")).parent().unwrap()
}

/// `make stand-in` builds it.
fn stand_in() -> Option<PathBuf> {
    optional_data(programs().join("cuda-stand-in"))
}

/// The start of a command that trains `job` on the stand-in, which logs to the folder `job.log`.
fn on_gpu(sandbox: &Sandbox, job: &str) -> Option<String> {
    let (folder, log) = (stand_in()?, sandbox.path(&format!("{job}.log")));
    std::fs::create_dir_all(&log).unwrap();
    let (folder, log) = (folder.display(), log.display());
    Some(format!(
        "LD_LIBRARY_PATH={folder}/rust STAND_IN_LOG={log} gradhive train --job-dir {job} --device cuda"
    ))
}

/// What crossed the bus from one minibatch's start to the next one's.
#[derive(Clone, Debug, Default)]
struct Traffic {
    waits: usize,
    /// The bytes of each copy.
    up: Vec<usize>,
    down: Vec<usize>,
}

/// That of a job's one worker.
fn traffic(sandbox: &Sandbox, job: &str) -> Vec<Traffic> {
    let mut all = vec![Traffic::default()];
    for file in std::fs::read_dir(sandbox.path(&format!("{job}.log"))).unwrap() {
        for line in std::fs::read_to_string(file.unwrap().path()).unwrap().lines() {
            let last = all.last_mut().unwrap();
            match line.split_once(' ') {
                Some(("up", bytes)) => last.up.push(bytes.parse().unwrap()),
                Some((_, bytes)) => last.down.push(bytes.parse().unwrap()),
                None if line == "wait" => last.waits += 1,
                None => all.push(Traffic::default()),
            }
        }
    }
    all
}

/// Trains on the CPU and on the stand-in, and compares. Gives the traffic of the steps after the first few.
#[track_caller]
fn assert_as_on_the_cpu(sandbox: &Sandbox, name: &str, flags: &str) -> Vec<Traffic> {
    assert_as_on_the_cpu_with(sandbox, name, flags, 0)
}

/// The same, for a model that sends its GPU so many arrays of its own in each step.
#[track_caller]
fn assert_as_on_the_cpu_with(
    sandbox: &Sandbox,
    name: &str,
    flags: &str,
    own_copies: usize,
) -> Vec<Traffic> {
    let (cpu, gpu) = (format!("{name}-cpu"), format!("{name}-gpu"));
    let Some(command) = on_gpu(sandbox, &gpu) else { return Vec::new() };
    let flags = format!("{flags} --max-steps {STEPS} --export last");
    let expected = sandbox.train(&cpu, &flags);
    sandbox.run(&format!("{command} {flags}")).expect(0, "computes on GPU");
    let found = sandbox.summary(&gpu);
    if let Some(loss) = expected.metrics.get("loss") {
        assert!((found.metrics["loss"] - loss).abs() <= 1e-3 * loss.abs(), "{name}: {found:?}");
    }
    assert_eq!(found.table_rows, expected.table_rows, "{name}");
    for ((tensor, a), (_, b)) in sandbox.weights(&cpu).into_iter().zip(sandbox.weights(&gpu)) {
        let is_close = |(a, b): (&f32, &f32)| (a - b).abs() < 1e-5 * (1.0 + a.abs());
        assert!(
            a.len() == b.len() && a.iter().zip(&b).all(is_close),
            "{name}, {tensor}: {a:?} and {b:?}"
        );
    }
    // An evaluation waits for each of its results, so only steps of training can pass.
    let all = traffic(sandbox, &gpu);
    let is_lean =
        |step: &Traffic| step.waits == 1 && step.up.len() <= 2 + own_copies && step.down.len() == 1;
    let longest = all.split(|step| !is_lean(step)).max_by_key(|steps| steps.len()).unwrap();
    assert!(longest.len() >= STEPS - 3, "{name}: {all:?}");
    longest.to_vec()
}

#[test]
fn each_model_of_rows_gives_the_cpus_results_with_one_wait_and_few_copies_in_a_step() {
    let sandbox = Sandbox::default();
    sandbox.write("train", crate::zoo::rows(700, 1));
    sandbox.write("history.toml", "features.'item,history'.namespace = 'item'");
    let pairs = "--label click --sparse-features user,item --dense-features v";
    let lists = "history.toml --label again --sparse-features item,history";
    let models = [
        ("lr", pairs),
        ("fm", pairs),
        ("dnn --model-params batch_norm=true", pairs),
        ("deepfm --weight radius", pairs),
        ("wide_deep", lists),
        ("dcn_v2", pairs),
        ("xdeepfm", pairs),
        ("final_mlp", pairs),
        ("dlrm", pairs),
        ("din", lists),
        ("two_tower --model-params item=item --weight radius", pairs),
        ("mmoe", "--label click,quarter,radius --sparse-features user,item --dense-features v"),
    ];
    for (model, data) in models {
        let name = model.split(' ').next().unwrap();
        let job = "--training-data train --validation-data train --minibatch-size 64 --optimizer sgd(lr=0.1)";
        assert_as_on_the_cpu(&sandbox, name, &format!("{data} --model-def {model} {job}"));
    }
}

#[test]
fn a_softmax_sends_its_corrections_in_one_more_copy_and_sasrec_its_packing_in_four() {
    let sandbox = Sandbox::default();
    sandbox.write("train", crate::zoo::rows(700, 1));
    let job = "--training-data train --minibatch-size 4 --optimizer sgd(lr=0.1) --model-def";
    let towers = "two_tower --model-params item=item,in_batch=true --weight radius --label click --sparse-features user,item";
    assert_as_on_the_cpu_with(&sandbox, "towers", &format!("{job} {towers} --dense-features v"), 1);
    sandbox.write("sgd.toml", "tables.embedding.optimizer = 'sgd(lr=0.1)'");
    let next = "sasrec --model-params user=user,item=item,time=radius,dropout=0,max_length=4";
    assert_as_on_the_cpu_with(&sandbox, "next", &format!("sgd.toml {job} {next}"), 5);
}

#[test]
fn so_does_each_model_of_images() {
    let sandbox = Sandbox::default();
    if sandbox.reference("pictures").is_none() {
        return;
    }
    // `gpu_check.py` has `cnn`, which needs larger images.
    for model in ["resnet --model-params width=8", "mobilenet_v2 --model-params multiplier=0.25"] {
        // These magnify a difference in rounding, unless they move only a little.
        let job = "--training-data train --validation-data test --minibatch-size 16 --optimizer sgd(lr=1e-6)";
        assert_as_on_the_cpu(
            &sandbox,
            model.split(' ').next().unwrap(),
            &format!("--model-def {model} {job}"),
        );
    }
}

/// Unused rows and tensors, padded sequences, and rows that count their visits.
#[test]
fn the_gpu_path_keeps_the_model_contract_and_leaves_a_frozen_tensor_on_the_device() {
    let sandbox = with_zoo(200);
    for model in ["part_time", "history", "visits"] {
        assert_as_on_the_cpu(
            &sandbox,
            model,
            &format!("{ZOO} --model-def {model} --num-ps-pods 2"),
        );
    }
    for step in assert_as_on_the_cpu(
        &sandbox,
        "frozen",
        &format!("{ZOO} --model-def frozen --num-ps-pods 2"),
    ) {
        assert!(step.up.iter().chain(&step.down).sum::<usize>() < 4000, "{step:?}");
    }
}

/// A minibatch that got the rows of its neighbour would learn little.
#[test]
fn prefetch_gives_the_cpus_results_though_its_copies_run_during_compute() {
    let model = "--model-def deepfm --model-params batch_norm=true --optimizer sgd(lr=0.1) --minibatch-size 50";
    let mode = "--use-async --prefetch --records-per-task 1000";
    assert_as_on_the_cpu(&with_clicks(1000), "job", &format!("{CLICKS} {model} {mode}"));
}

#[test]
fn a_gpu_that_fails_is_a_lost_worker_and_changes_no_bit() {
    let sandbox = with_clicks(2000);
    let Some((calm, rough)) = on_gpu(&sandbox, "calm").zip(on_gpu(&sandbox, "rough")) else {
        return;
    };
    sandbox.run(&format!("{calm} {CLICKS} {NOISY} --num-workers 2")).expect(0, "");
    sandbox.write("failure", "");
    let failure = sandbox.path("failure");
    sandbox
        .run(&format!("STAND_IN_FAILURE={} {rough} {CLICKS} {NOISY}", failure.display()))
        .expect(0, "");
    let recoveries = sandbox.summary("rough").recoveries;
    assert!(
        recoveries.len() == 1 && recoveries[0].cause.contains("its GPU has failed"),
        "{recoveries:?}"
    );
    assert!(sandbox.export_files("rough") == sandbox.export_files("calm"));
}

#[test]
fn a_job_says_when_its_workers_round_differently_or_cannot_use_their_gpu() {
    let (sandbox, flags) = (with_clicks(200), format!("{CLICKS} --model-def lr"));
    let Some((command, folder)) = on_gpu(&sandbox, "job").zip(stand_in()) else { return };
    // This folder has a driver, and no CUDA half of libtorch that works with it.
    let useless = format!("CUDA_VISIBLE_DEVICES=0 LD_LIBRARY_PATH={}/python", folder.display());
    sandbox
        .run(&format!("{useless} gradhive train --job-dir job {flags} --num-epochs 1"))
        .expect(0, "worker 0 computes on the CPU, though its machine has a CUDA driver");
    sandbox
        .run(&format!("{command} {flags} --num-epochs 2"))
        .expect(0, "may not give the same bits");
    let kinds = sandbox.summary("job").processors;
    assert!(kinds.len() == 2 && kinds.contains(&"Stand-in GPU and libtorch".into()), "{kinds:?}");
    sandbox
        .run(&format!("{}:2 {flags}", on_gpu(&sandbox, "third").unwrap()))
        .expect(2, "this machine has 2 CUDA devices");
}

#[test]
fn the_gpu_check_passes_on_the_stand_in() {
    let python =
        std::env::var("GRADHIVE_TORCH_PYTHON").expect("`make test` names a Python with torch");
    let Some(folder) = stand_in() else { return };
    let mut command = std::process::Command::new(python);
    command.arg(in_repo("benches/gpu_check.py")).arg(programs()).arg("--stand-in").arg(folder);
    let output = command.output().unwrap();
    let [said, errors] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && said.matches("| ok |").count() == 6, "{said}{errors}");
}
