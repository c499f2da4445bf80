//! Checkpoints that have only the rows that changed, and the chains that they form.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use gradhive_storage::Checkpoint;
use gradhive_tests::{Sandbox, with_clicks};

/// Each record has a row of its own, so 5 of an epoch's 100 steps change about a twentieth of the table.
const JOB: &str = "job.toml --training-data train.csv --model-def deepfm --model-params dim=8,hidden=[4] \
                   --sparse-features row_id,user --minibatch-size 100 --num-epochs 3 --num-ps-pods 2 \
                   --checkpoint-steps 5 --export last";
const WHOLE: &str = "--checkpoint-increments 0";

fn with_table(keys: &str) -> Sandbox {
    let sandbox = with_clicks(10_000);
    sandbox.write("job.toml", format!("tables.embedding = {{ {keys} }}"));
    sandbox
}

/// The folders of the chain that ends in `folder`, the whole checkpoint first.
fn chain(folder: &Path) -> Vec<PathBuf> {
    let checkpoint = Checkpoint::open(folder).unwrap();
    let earlier = checkpoint.builds_on().map(|name| folder.with_file_name(name));
    earlier.chain([folder.to_owned()]).collect()
}

fn latest_chain(sandbox: &Sandbox, job: &str) -> Vec<PathBuf> {
    chain(&sandbox.checkpoints(job).pop().unwrap().1)
}

fn bytes(folder: &Path) -> u64 {
    fs::read_dir(folder).unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum()
}

#[test]
fn a_chain_gives_what_a_whole_checkpoint_does_on_any_number_of_servers() {
    for keys in ["", "min_count = 2", "max_age = 80", "max_rows = 7000"] {
        let sandbox = with_table(keys);
        let all = format!("{JOB} --keep-checkpoint-max 0");
        sandbox.train("whole", &format!("{all} {WHOLE}"));
        sandbox.train("job", &format!("{all} --max-steps 220"));
        let ours = sandbox.checkpoints("job").into_iter().filter(|own| own.0 > 200);
        let (step, link) = ours.max_by_key(|own| chain(&own.1).len()).unwrap();
        let whole = &BTreeMap::from_iter(sandbox.checkpoints("whole"))[&step];
        assert!(chain(&link).len() > 1 && chain(whole).len() == 1, "{keys}");
        assert!(bytes(&link) < bytes(whole) / 5, "{keys}");

        let [ours, theirs] = [("a", &link, 3), ("b", whole, 1)].map(|(job, folder, servers)| {
            let (folder, flags) =
                (folder.display(), JOB.replace("pods 2", &format!("pods {servers}")));
            sandbox
                .train(job, &format!("{flags} --max-steps 3 --checkpoint-dir-for-init {folder}"));
            let scores = sandbox.evaluate(&format!("--model {folder} --validation-data train.csv"));
            (sandbox.weights(job), scores)
        });
        assert!(ours == theirs, "{keys}");

        sandbox.train("job", &all.replace("pods 2", "pods 3"));
        assert!(sandbox.export_files("job") == sandbox.export_files("whole"), "{keys}");
    }
}

#[test]
fn chains_are_bounded_and_pruning_leaves_every_kept_checkpoint_whole() {
    let sandbox = with_table("");
    sandbox.train("all", &format!("{JOB} --keep-checkpoint-max 0 --checkpoint-increments 4"));
    let lengths = sandbox.checkpoints("all").into_iter().map(|own| chain(&own.1).len());
    assert_eq!(lengths.max(), Some(5));

    sandbox.train("one", &format!("{JOB} --keep-checkpoint-max 1"));
    let kept = Vec::from_iter(sandbox.checkpoints("one").into_iter().map(|own| own.1));
    assert_eq!(kept, latest_chain(&sandbox, "one"));
}

#[test]
fn a_missing_or_damaged_link_is_named_and_the_last_whole_chain_is_used() {
    let sandbox = with_table("");
    sandbox.train("calm", JOB);
    let remove: fn(&Path) = |link| fs::remove_dir_all(link).unwrap();
    let flip: fn(&Path) = |link| {
        let mut bytes = fs::read(link.join("shard-00001.bin")).unwrap();
        let middle = bytes.len() / 2;
        bytes[middle] ^= 4;
        fs::write(link.join("shard-00001.bin"), bytes).unwrap();
    };
    for (job, (place, harm)) in [(0, remove), (1, remove), (0, flip), (1, flip)].iter().enumerate()
    {
        let job = format!("job{job}");
        // Until the latest checkpoint has two links before it.
        let links = (150..).step_by(15).find_map(|steps| {
            sandbox.train(&job, &format!("{JOB} --max-steps {steps}"));
            Some(latest_chain(&sandbox, &job)).filter(|links| links.len() > 2)
        });
        let links = links.unwrap();
        harm(&links[*place]);
        let name = links[*place].file_name().unwrap().to_str().unwrap();
        let latest = links.last().unwrap().display();
        sandbox
            .run(&format!("gradhive evaluate --model {latest} --validation-data train.csv"))
            .expect(2, name);
        let resumed = sandbox.run(&format!("gradhive train --job-dir {job} {JOB}")).expect(0, name);
        resumed.expect(0, "resuming from the checkpoint of step");
        assert!(sandbox.export_files(&job) == sandbox.export_files("calm"), "{job}");
    }
}
