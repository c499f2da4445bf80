//! Admission, expiry and eviction in whole jobs.

use gradhive_storage::Export;
use gradhive_tests::{Sandbox, signal, with_clicks};
use rustix::process::Signal;

use crate::same_bits::assert_same_on_any_cluster;

const JOB: &str = "job.toml --training-data train.csv --model-def deepfm --model-params dim=2,hidden=[4] \
                   --sparse-features user,item,row_id --minibatch-size 50";

fn rows(sandbox: &Sandbox, job: &str) -> u64 {
    let export = Export::open(&sandbox.path(job)).unwrap();
    export.rows(0).map(|part| part.unwrap().ids.len() as u64).sum()
}

#[test]
fn a_stream_of_new_ids_stays_under_the_limit_at_every_checkpoint() {
    let sandbox = with_clicks(60_000);
    sandbox.write("job.toml", "tables.embedding.max_rows = 3000");
    for (job, mode) in [("sync", ""), ("async", "--use-async")] {
        let flags =
            "--num-workers 2 --num-ps-pods 2 --checkpoint-steps 100 --keep-checkpoint-max 0";
        let summary = sandbox.train(job, &format!("{JOB} {mode} {flags}"));
        assert!(
            (2700..=3000).contains(&rows(&sandbox, job))
                && summary.table_rows["embedding"] == rows(&sandbox, job)
        );
        for (_, folder) in sandbox.checkpoints(job) {
            let checkpoint = gradhive_storage::Checkpoint::open(&folder).unwrap();
            let blocks = checkpoint.blocks(0..gradhive_core::PARTITIONS).unwrap();
            let held =
                (0..blocks.parts().count()).map(|number| blocks.read(number).unwrap().0.len());
            assert!(held.sum::<usize>() <= 3000);
        }
    }
}

#[test]
fn only_ids_that_recur_get_rows_and_their_counts_outlast_a_warm_start() {
    let sandbox = with_clicks(10_000);
    sandbox.write("job.toml", "tables.embedding.min_count = 2");
    sandbox.train("first", JOB);
    sandbox.train("second", &format!("{JOB} --checkpoint-dir-for-init first"));
    assert_eq!((rows(&sandbox, "first"), rows(&sandbox, "second")), (340, 10_340));
    assert_eq!(sandbox.summary("first").table_waiting_ids["embedding"], 10_000);
}

#[test]
fn a_table_that_outgrows_memory_fails_the_job_once_and_is_named() {
    let (sandbox, token) = (with_clicks(200_000), "GRADHIVE_TOKEN=secret");
    let model = "--model-def deepfm --model-params dim=1000,hidden=[4] --optimizer adam";
    let master = sandbox.spawn(&format!(
        "{token} gradhive-master --job-dir job {model} --training-data train.csv --sparse-features row_id,user"
    ));
    let role = |name| format!("gradhive-{name} --{name}-id 0 --master-addr {}", master.addr());
    let _worker = sandbox.spawn(&format!("{token} {}", role("worker")));
    // The rows would take 2.4 GB. With one arena, a thread reserves no addresses that it doesn't use.
    let limit = "MALLOC_ARENA_MAX=1 /usr/bin/prlimit --as=800000000";
    let server = sandbox.spawn(&format!("{token} {limit} {}", role("ps")));
    master.wait().expect(1, "out of memory").expect(1, "table `embedding`").expect(1, "max_rows");
    server.wait().expect(0, "");
    assert_eq!(sandbox.summary("job").recoveries, []);
}

#[test]
fn a_bounded_table_has_the_same_bits_on_any_cluster_and_after_a_lost_server() {
    let sandbox = with_clicks(4000);
    sandbox
        .write("job.toml", "tables.embedding = { min_count = 2, max_age = 25, max_rows = 2500 }");
    let flags = format!("{JOB} --grads-to-wait 4 --num-epochs 40");
    assert_same_on_any_cluster(&sandbox, &flags);

    let job = sandbox.spawn(&format!(
        "gradhive train --job-dir killed {flags} --num-ps-pods 2 --checkpoint-steps 7"
    ));
    gradhive_tests::wait_until("a later checkpoint", || {
        sandbox.checkpoints("killed").pop().filter(|(step, _)| *step > 40)
    });
    signal(sandbox.pid_of("--ps-id=1"), Signal::KILL);
    job.wait().expect(0, "loaded the checkpoint");
    assert!(sandbox.export_files("killed") == sandbox.export_files("job-1-1"));
}
