//! An I/O error at each file call of a job in turn, in any of its processes.
//!
//! By default a seeded sample of the calls is tried. `GRADHIVE_FILE_CALLS=TEXT` tries each call whose
//! name holds that text, so an empty one tries them all.

use std::collections::BTreeMap;
use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::{LazyLock, Mutex};

use gradhive_core::random::mix;
use gradhive_tests::{Ended, FileCall, Sandbox};

/// Three epochs of two steps. Each epoch is saved, and all but the best and the latest are pruned.
const JOB: &str = "--model-def lr --monitor loss --minibatch-size 10 --checkpoint-steps 2 \
                   --keep-checkpoint-max 1 --job-dir job";
const EPOCHS: u32 = 3;
const BEST_STEP: u64 = 2;
const LAST_STEP: u64 = 6;
const SAMPLED_VERBS: [&str; 7] = ["stat", "list", "open", "read", "write", "rename", "sync"];
const SEED: u64 = 1;
/// Most of a case is spent in the pauses between retries.
const AT_ONCE: usize = 4;

/// A command, the folder that it starts from, and what it does when nothing fails.
struct Scenario {
    /// Holds `data/`, and `job/` if the command resumes one.
    start: Sandbox,
    export: BTreeMap<String, Vec<u8>>,
    calls: Vec<FileCall>,
}

static FRESH: LazyLock<Scenario> = LazyLock::new(|| Scenario::new(0));
static RESUMED: LazyLock<Scenario> = LazyLock::new(|| Scenario::new(EPOCHS - 1));

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Verdict {
    /// The call depends on timing, and this run didn't make it.
    NotMade,
    Succeeded,
    SucceededWhenRunAgain,
    Wrong,
}

fn copy_folder(from: &Path, to: &Path) {
    let copied = std::process::Command::new("cp").arg("-a").args([from, to]).status();
    assert!(copied.unwrap().success());
}

impl Scenario {
    fn new(epochs_done: u32) -> Self {
        let start = Sandbox::default();
        fs::create_dir(start.path("data")).unwrap();
        // The validation labels are the opposite, so the first epoch's model is the best.
        for (name, flip) in [("data/train.csv", 0), ("data/test.csv", 1)] {
            let rows = (0..20).map(|row| format!("u{},{}\n", row % 4, (row + flip) % 2));
            start.write(
                name,
                String::from_iter(["user,label\n".to_owned()].into_iter().chain(rows)),
            );
        }
        let mut scenario = Self { start, export: BTreeMap::new(), calls: Vec::new() };
        if epochs_done > 0 {
            scenario.start.run(&scenario.command(epochs_done)).expect(0, "");
        }
        let mut calls = Vec::new();
        let (calm, ended) = scenario.run(|call, _| {
            calls.push(call.clone());
            false
        });
        ended.expect(0, "");
        (scenario.export, scenario.calls) = (calm.export_files("job"), calls);
        scenario.assert_undisturbed(&calm);
        scenario
    }

    fn command(&self, epochs: u32) -> String {
        let data = self.start.path("data");
        format!(
            "gradhive train {JOB} --num-epochs {epochs} --training-data {0}/train.csv --validation-data {0}/test.csv",
            data.display()
        )
    }

    fn run(&self, fails: impl FnMut(&FileCall, u32) -> bool + Send) -> (Sandbox, Ended) {
        let sandbox = Sandbox::default();
        if self.start.path("job").exists() {
            copy_folder(&self.start.path("job"), &sandbox.path("job"));
        }
        let watched = [sandbox.path("job"), self.start.path("data")];
        let ended = sandbox.run_failing(&self.command(EPOCHS), &watched, fails);
        (sandbox, ended)
    }

    fn assert_undisturbed(&self, sandbox: &Sandbox) {
        assert!(sandbox.export_files("job") == self.export, "it has another export");
        let summary = sandbox.summary("job");
        assert_eq!((summary.exported_version, summary.model_version), (Some(BEST_STEP), LAST_STEP));
        let saved = Vec::from_iter(sandbox.checkpoints("job").into_iter().map(|(step, _)| step));
        assert!(saved.contains(&BEST_STEP) && saved.contains(&LAST_STEP), "it has saved {saved:?}");
        assert_eq!(sandbox.metrics("job", "evaluation").len(), EPOCHS as usize);

        // The export would be the same if it had thrown its checkpoints away and begun again.
        let events = fs::read_to_string(sandbox.path("job/events.jsonl")).unwrap();
        assert!(!events.contains("is damaged"), "{events}");
        if self.start.path("job").exists() {
            assert_eq!(events.matches("epoch 2, step").count(), 1, "{events}");
        }
    }

    /// Fails the first call that `is_target`, and its retries: the same call by the same thread,
    /// until that turns to another file. Later calls work, so the job is free to act on a wrong belief.
    fn try_failing(&self, is_target: impl Fn(&FileCall) -> bool + Sync) -> Verdict {
        let (mut first, mut is_over) = (None::<(FileCall, u32)>, false);
        let (sandbox, ended) = self.run(|call, thread| {
            if first.is_none() && is_target(call) {
                first = Some((call.clone(), thread));
            }
            let Some((failed, _)) = first.as_ref().filter(|(_, own)| *own == thread) else {
                return false;
            };
            is_over |= call.path != failed.path;
            !is_over && call.verb == failed.verb
        });
        let has_failed = ended.code != Some(0);
        if has_failed {
            // Status 2 would tell a scheduler not to run it again.
            ended.expect(1, "Input/output error");
            sandbox.run(&self.command(EPOCHS)).expect(0, "");
        }
        self.assert_undisturbed(&sandbox);
        match first {
            None => Verdict::NotMade,
            Some(_) if has_failed => Verdict::SucceededWhenRunAgain,
            Some(_) => Verdict::Succeeded,
        }
    }

    /// Every call, or one of each verb. Repeats come last, so that a run that is cut short has variety.
    fn chosen_calls(&self) -> Vec<&FileCall> {
        let mut calls = Vec::from_iter(&self.calls);
        let draw = |name: String| name.bytes().fold(SEED, |sum, byte| mix(sum ^ u64::from(byte)));
        calls.sort_by_cached_key(|call| (call.number, draw(call.to_string())));
        let first_of = |verb| *calls.iter().find(|call| call.verb == verb).expect(verb);
        match std::env::var("GRADHIVE_FILE_CALLS") {
            Ok(text) => calls.into_iter().filter(|call| call.to_string().contains(&text)).collect(),
            Err(_) => SAMPLED_VERBS.map(first_of).to_vec(),
        }
    }

    fn sweep(&self, name: &str) {
        let calls = self.chosen_calls();
        eprintln!("{name}: trying {} of {} calls", calls.len(), self.calls.len());
        let (queue, verdicts) = (Mutex::new(calls.into_iter()), Mutex::new(BTreeMap::new()));
        let work = || {
            while let Some(call) = { queue.lock().unwrap().next() } {
                let attempt = AssertUnwindSafe(|| self.try_failing(|made| made == call));
                let verdict = catch_unwind(attempt).unwrap_or(Verdict::Wrong);
                eprintln!("{name}: {call}: {verdict:?}");
                verdicts
                    .lock()
                    .unwrap()
                    .entry(verdict)
                    .or_insert(Vec::new())
                    .push(call.to_string());
            }
        };
        std::thread::scope(|scope| (0..AT_ONCE).for_each(|_| _ = scope.spawn(work)));
        let verdicts = verdicts.into_inner().unwrap();
        let counts = Vec::from_iter(verdicts.iter().map(|(verdict, calls)| (verdict, calls.len())));
        eprintln!("{name}: {counts:?}");
        assert_eq!(verdicts.get(&Verdict::Wrong), None);
        assert!(verdicts.keys().ne([&Verdict::NotMade]), "no call was made to fail");
    }
}

#[test]
fn a_new_job_exports_the_same_bytes_whichever_file_call_fails() {
    FRESH.sweep("new");
}

#[test]
fn a_resumed_job_exports_the_same_bytes_whichever_file_call_fails() {
    RESUMED.sweep("resumed");
}

fn is_masters(call: &FileCall, verb: &str, path: &str) -> bool {
    call.program == "gradhive-master" && call.verb == verb && call.path.contains(path)
}

#[test]
fn a_failed_look_at_the_best_checkpoint_or_at_their_folder_removes_nothing() {
    let best = format!("step-{BEST_STEP:09}");
    let is_best_manifest =
        |call: &FileCall| is_masters(call, "stat", &best) && call.path.ends_with("checkpoint.json");
    // Each pruning looks at it. The second call only asks its size, to read what it builds on.
    for number in [1, 3] {
        let verdict = FRESH.try_failing(|call| is_best_manifest(call) && call.number == number);
        assert_eq!(verdict, Verdict::SucceededWhenRunAgain);
    }
    let is_listing =
        |call: &FileCall| is_masters(call, "open", "") && call.path == "job/checkpoints";
    assert_eq!(RESUMED.try_failing(is_listing), Verdict::SucceededWhenRunAgain);
}

#[test]
fn a_master_whose_new_claim_cannot_be_synced_does_not_blame_a_rival() {
    let is_renewal = |call: &FileCall| {
        is_masters(call, "sync", "") && call.path == "job/generations" && call.number == 2
    };
    assert_eq!(FRESH.try_failing(is_renewal), Verdict::SucceededWhenRunAgain);
}

#[test]
fn a_job_outlasts_looks_that_fail_twice_before_they_work() {
    let mut failures = BTreeMap::new();
    let (sandbox, ended) = RESUMED.run(|call, thread| {
        let is_look = ["stat", "list"].contains(&call.verb) && call.path.contains("checkpoints");
        let count = failures.entry((thread, call.verb, call.path.clone())).or_insert(0);
        *count += 1;
        is_look && *count <= 2
    });
    ended.expect(0, "resuming from the checkpoint of step 4");
    RESUMED.assert_undisturbed(&sandbox);
}
