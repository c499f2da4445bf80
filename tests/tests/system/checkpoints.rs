//! When checkpoints are taken and removed, and what becomes of bad ones.

use std::fs;
use std::process::Command;

use gradhive_harness::Role;
use gradhive_tests::{CLICKS, Sandbox, with_clicks};

use crate::{NOISY, ZOO, harnessed, with_zoo};

fn versions(sandbox: &Sandbox, job: &str) -> Vec<u64> {
    sandbox.checkpoints(job).into_iter().map(|(version, _)| version).collect()
}

#[test]
fn checkpoints_fall_on_their_steps_and_the_best_is_never_pruned() {
    let sandbox = with_clicks(600);
    let flags = format!("{CLICKS} {NOISY} --learning-rate 0.1 --num-epochs 30");
    sandbox.train("all", &format!("{flags} --checkpoint-steps 40 --keep-checkpoint-max 0"));
    assert!([0, 40, 80, 90].iter().all(|version| versions(&sandbox, "all").contains(version)));

    fs::create_dir(sandbox.path("few")).unwrap();
    sandbox.write("few/notes.txt", "mine");
    let best = sandbox
        .train("few", &format!("{flags} --checkpoint-steps 3 --keep-checkpoint-max 2"))
        .exported_version
        .unwrap();
    assert_eq!(versions(&sandbox, "few"), [best, 87, 90]);
    assert!(
        sandbox.export_files("few") == sandbox.export_files("all")
            && sandbox.path("few/notes.txt").exists()
    );
}

#[test]
fn a_cut_export_is_made_again_and_a_sound_one_outlives_the_checkpoint_of_the_best_model() {
    let sandbox = with_clicks(600);
    let flags = format!("{CLICKS} {NOISY} --learning-rate 0.1");
    let (summary, files) =
        (sandbox.train("job", &format!("{flags} --num-epochs 30")), sandbox.export_files("job"));
    sandbox.write("job/model/dense-00000.safetensors", "cut");
    sandbox.train("job", &format!("{flags} --num-epochs 30"));
    assert!(sandbox.export_files("job") == files);

    fs::write(sandbox.checkpoints("job")[0].1.join("shard-00000.bin"), "cut").unwrap();
    let longer = sandbox.train("job", &format!("{flags} --num-epochs 31"));
    assert!(sandbox.export_files("job") == files && longer.metrics == summary.metrics);
}

#[test]
fn a_job_whose_best_model_is_lost_fails_until_it_is_told_to_export_the_last() {
    let sandbox = with_clicks(600);
    let flags = format!("{CLICKS} {NOISY} --learning-rate 0.1 --num-epochs 30");
    let train = |more: &str| sandbox.run(&format!("gradhive train --job-dir job {flags} {more}"));
    let best = sandbox.train("job", &flags).exported_version.unwrap();
    train("--export last").expect(2, "export was unset");

    fs::write(sandbox.checkpoints("job")[0].1.join("shard-00000.bin"), "cut").unwrap();
    fs::remove_dir_all(sandbox.path("job/model")).unwrap();
    // The first run finds the checkpoint damaged, and the second finds it gone.
    for _ in 0..2 {
        train("")
            .expect(1, &format!("the best model, of step {best}, can't be exported"))
            .expect(1, "--export last");
        assert!(!sandbox.path("job/model").exists());
    }
    train("--export last").expect(0, "");
    sandbox.train("last", &format!("{flags} --export last"));
    assert!(sandbox.export_files("job") == sandbox.export_files("last"));
}

#[test]
fn n_steps_and_n_more_on_other_servers_are_2n_steps_for_every_optimizer() {
    let sandbox = with_clicks(1001);
    for (job, optimizer) in
        ["sgd(momentum=0.9)", "amsgrad", "adagrad", "rmsprop(centered=true)", "ftrl"]
            .into_iter()
            .enumerate()
    {
        let flags =
            format!("{CLICKS} {NOISY} --num-epochs 9 --export last --optimizer {optimizer}");
        sandbox.train(
            &format!("{job}-halves"),
            &format!("{flags} --max-steps 8 --num-ps-pods {}", 1 + job),
        );
        sandbox.train(&format!("{job}-halves"), &format!("{flags} --max-steps 16 --num-ps-pods 3"));
        sandbox.train(&format!("{job}-whole"), &format!("{flags} --max-steps 16"));
        assert!(
            sandbox.export_files(&format!("{job}-halves"))
                == sandbox.export_files(&format!("{job}-whole")),
            "{optimizer}"
        );
    }
}

#[test]
fn a_damaged_checkpoint_is_set_aside_and_the_one_before_it_is_used() {
    let sandbox = with_clicks(1001);
    let flags = format!("{CLICKS} {NOISY} --checkpoint-steps 6 --num-ps-pods 2");
    sandbox.train("calm", &format!("{flags} --num-epochs 5"));
    let truncate: fn(&mut Vec<u8>) = |bytes| bytes.truncate(bytes.len() / 2);
    let flip: fn(&mut Vec<u8>) = |bytes| bytes[200] ^= 4;
    for (job, (file, harm)) in
        [("shard-00000.bin", truncate), ("shard-00001.bin", flip), ("checkpoint.json", flip)]
            .into_iter()
            .enumerate()
    {
        let job = format!("job{job}");
        sandbox.train(&job, &format!("{flags} --num-epochs 3"));
        let path = sandbox.checkpoints(&job).pop().unwrap().1.join(file);
        let mut bytes = fs::read(&path).unwrap();
        harm(&mut bytes);
        fs::write(&path, bytes).unwrap();
        let ended = sandbox.run(&format!("gradhive train --job-dir {job} {flags} --num-epochs 5"));
        ended
            .expect(0, &format!("warning: {} is damaged", path.display()))
            .expect(0, "resuming from the checkpoint of step 12");
        assert!(sandbox.export_files(&job) == sandbox.export_files("calm"));
    }
}

#[test]
fn a_checkpoint_of_another_model_or_a_newer_format_is_refused_and_kept() {
    let sandbox = with_clicks(200);
    let flags = format!("{CLICKS} --model-def deepfm");
    sandbox.train("job", &flags);
    sandbox.train("other", &format!("{flags} --model-params dim=4"));
    let [own, foreign] = ["job", "other"].map(|job| sandbox.checkpoints(job).pop().unwrap().1);
    let resume = || sandbox.run(&format!("gradhive train --job-dir job {flags} --num-epochs 2"));

    let manifest = fs::read_to_string(own.join("checkpoint.json")).unwrap();
    fs::write(
        own.join("checkpoint.json"),
        manifest.replacen("\"format_version\": 3", "\"format_version\": 4", 1),
    )
    .unwrap();
    resume().expect(2, "has format version 4, but this gradhive reads 3");
    fs::remove_dir_all(&own).unwrap();
    fs::rename(foreign, &own).unwrap();
    resume().expect(2, "table `embedding` is saved with width 5, but has width 17 in the model");
    assert!(own.join("checkpoint.json").exists());
    sandbox.run(&format!("gradhive train --job-dir job {flags}")).expect(0, "already succeeded");
}

#[test]
fn a_full_disk_fails_the_job_and_leaves_the_earlier_checkpoints_whole() {
    let sandbox = with_clicks(1001);
    let flags =
        format!("{CLICKS} {NOISY} --model-params dim=64 --num-epochs 10 --checkpoint-steps 2");
    let gradhive = std::path::Path::new(env!("CARGO_BIN_EXE_test-zoo")).with_file_name("gradhive");
    // A file system of 2 MB that only these processes see. The job is copied out before it goes.
    let script = "mkdir small && mount -t tmpfs -o size=2m none small || exit 99; \"$@\"; status=$?; cp -a small/job job; exit $status";
    let mut command = Command::new("unshare");
    command.args(["-rm", "sh", "-c", script, "sh"]).arg(gradhive).args([
        "train",
        "--job-dir=small/job",
        "--keep-checkpoint-max=0",
    ]);
    let output =
        command.args(flags.split_whitespace()).current_dir(sandbox.path("")).output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    if gradhive_tests::optional_data(sandbox.path("job")).is_none() {
        return;
    }
    assert!(
        output.status.code() == Some(1)
            && said.contains("the disk is full, but earlier checkpoints are whole"),
        "{said}"
    );

    let ended = sandbox
        .run(&format!("gradhive train --job-dir job {flags}"))
        .expect(0, "resuming from the checkpoint");
    sandbox.train("calm", &flags);
    assert!(
        !ended.stderr.contains("damaged")
            && sandbox.export_files("job") == sandbox.export_files("calm")
    );
}

fn numbered(rows: u32) -> Sandbox {
    let sandbox = with_zoo(1);
    sandbox.write(
        "train.csv",
        (0..rows)
            .fold("x,label\n".to_owned(), |text, number| text + &format!("{number},{number}\n")),
    );
    sandbox
}

const LOPSIDED: &str = "--model-def lopsided --label-type regression";

#[test]
fn servers_hold_even_shares_of_a_lopsided_model() {
    let sandbox = numbered(400);
    sandbox.train("job", &format!("{ZOO} {LOPSIDED} --num-ps-pods 4"));
    // The first has only the dense tensors, and the last is mostly rows.
    for (_, folder) in sandbox.checkpoints("job") {
        let sizes = [0, 1, 2, 3].map(|server| {
            folder.join(format!("shard-{server:05}.bin")).metadata().unwrap().len() as f64
        });
        assert!(
            sizes.iter().all(|size| (4.0 * size / sizes.iter().sum::<f64>() - 1.0).abs() < 0.1),
            "{sizes:?}"
        );
    }
}

#[test]
fn checkpoints_of_a_table_that_is_being_trained_take_little_memory() {
    const TABLE_KB: u64 = 4000 * 50 * 2;
    let sandbox = numbered(4000);
    let cluster = harnessed(
        &sandbox,
        &format!("{ZOO} {LOPSIDED} --num-epochs 4000000000 --keep-checkpoint-max 1"),
    )
    .start()
    .unwrap();
    cluster
        .wait_until("the full table has been saved twice", |status| {
            status.checkpoint_version >= Some(800)
        })
        .unwrap();
    let status =
        fs::read_to_string(format!("/proc/{}/status", cluster.pid(Role::Server(0)).unwrap()))
            .unwrap();
    let peak_kb: u64 =
        status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap();
    assert!((TABLE_KB..TABLE_KB * 5 / 4).contains(&peak_kb), "{peak_kb} KB");
}
