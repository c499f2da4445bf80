//! Whole jobs in one thread and in simulated time, under seeded faults.
//!
//! The coordinator, the worker's protocol and router, the servers with their tables, the all-reduce and
//! the checkpoint files are the product's own. Only what surrounds them is made up: the network, the
//! store, the launcher, the clock, a stream's topic and the model.
//!
//! `GRADHIVE_SIMULATION_SEEDS=0..1000000` chooses the seeds. A seed always gives the same run, and with
//! `GRADHIVE_SIMULATION_TRACE=1` it is printed.

mod faults;
mod follower;
mod holder;
mod master;
mod model;
mod network;
mod notable;
mod scenario;
mod store;
mod topic;
mod worker;
mod world;

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::catch_unwind;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use scenario::{Mode, Sabotage, Scenario};
use world::{Ending, World};

const DEFAULT_SEEDS: u64 = 5000;

/// What one worker and one server make of a synchronous job with no faults, by whether the model has
/// tables and whether the last one is exported.
static UNDISTURBED: LazyLock<[[Ending; 2]; 2]> = LazyLock::new(|| {
    [false, true].map(|has_tables| {
        [false, true].map(|exports_last| {
            let scenario = Scenario { has_tables, exports_last, ..Scenario::undisturbed() };
            World::new(scenario, 0).run().unwrap()
        })
    })
});

/// Runs a job, and checks what it exported.
fn check(scenario: Scenario, seed: u64) -> Result<Ending, String> {
    let ending = catch_unwind(|| World::new(scenario, seed).run()).map_err(|_| "it panicked")??;
    let epochs = if scenario.is_stream {
        model::EPOCHS
    } else {
        scenario.plan().epoch_of(ending.export.version)
    };
    let visits = ending.export.visits();
    if visits.len() < model::RECORDS || visits.iter().any(|&count| count != epochs as f32) {
        return Err(format!("after {epochs} epochs, records were trained on {visits:?} times"));
    }
    if scenario.is_stream {
        return check_replay(scenario, &ending).map(|()| ending);
    }
    let ends_of_epochs = (1..=model::EPOCHS).map(|epoch| epoch * scenario.plan().epoch_steps());
    if !ending.evaluations.iter().map(|(version, _)| *version).eq(ends_of_epochs) {
        return Err(format!("metrics.jsonl has the evaluations {:?}", ending.evaluations));
    }
    let calm = &UNDISTURBED[usize::from(scenario.has_tables)][usize::from(scenario.exports_last)];
    let is_same = (&ending.export, &ending.evaluations) == (&calm.export, &calm.evaluations);
    if !is_same && !scenario.is_async() {
        return Err("the model is not that of the undisturbed job".into());
    }
    Ok(ending)
}

/// The segments in a synchronous stream's journal must give the same model, with no faults.
fn check_replay(
    Scenario { mode, has_tables, .. }: Scenario,
    ending: &Ending,
) -> Result<(), String> {
    if !matches!(mode, Mode::Synchronous | Mode::AllReduce) {
        return Ok(());
    }
    let mut world =
        World::new(Scenario { has_tables, is_stream: true, ..Scenario::undisturbed() }, 0);
    world.net.topic.history = Some(ending.segments.clone());
    if world.run()?.export == ending.export {
        Ok(())
    } else {
        Err("a replay gives another model".into())
    }
}

/// What went wrong under each of `seeds` that failed, and how often each kind of fault and recovery came up.
fn run_all(
    seeds: Range<u64>,
    scenario: impl Fn(u64) -> Scenario + Sync,
) -> (BTreeMap<u64, String>, BTreeMap<&'static str, u64>) {
    let (next, outcome) =
        (AtomicU64::new(seeds.start), Mutex::<(BTreeMap<_, _>, BTreeMap<_, _>)>::default());
    let work = || {
        while let Some(seed) = Some(next.fetch_add(1, Relaxed)).filter(|seed| seeds.contains(seed))
        {
            match check(scenario(seed), seed) {
                Ok(ending) => {
                    let tally = &mut outcome.lock().1;
                    ending.seen.into_iter().for_each(|what| *tally.entry(what).or_default() += 1);
                }
                Err(why) => drop(outcome.lock().0.insert(seed, why)),
            }
        }
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
    outcome.into_inner()
}

#[test]
fn no_faults_change_the_bits_or_the_count_of_visits() {
    let text = std::env::var("GRADHIVE_SIMULATION_SEEDS").unwrap_or(format!("0..{DEFAULT_SEEDS}"));
    let (start, end) = text.split_once("..").expect("the seeds are a range, as in 0..1000");
    let seeds: Range<u64> = start.parse().unwrap()..end.parse().unwrap();
    let (flaws, tally) = run_all(seeds.clone(), Scenario::of_seed);
    eprintln!("seeds {seeds:?}: {tally:#?}");
    let first = Vec::from_iter(flaws.iter().take(20));
    assert!(flaws.is_empty(), "{} seeds failed: {first:#?}", flaws.len());
    // A fault that never happens proves nothing.
    let count = seeds.count() as u64;
    if count >= 1000 {
        // That one comes up in fewer than one seed in a thousand.
        let is_due = |what: &str| what != notable::CHAIN_WENT || count >= DEFAULT_SEEDS;
        let missed =
            notable::NOTABLE.iter().filter(|what| is_due(what) && !tally.contains_key(*what));
        assert_eq!(Vec::from_iter(missed), [&""; 0]);
    }
}

#[test]
fn a_seed_always_gives_the_same_run() {
    for seed in 0..50 {
        let [first, second] = [(); 2].map(|()| World::new(Scenario::of_seed(seed), seed).run());
        assert!(first == second, "seed {seed}");
    }
}

#[test]
fn the_undisturbed_job_lowers_its_rate_and_exports_an_earlier_model() {
    for [best, last] in &*UNDISTURBED {
        assert!(best.export.version < last.export.version, "{:?}", best.evaluations);
        assert!(best.seen.contains(notable::RATE_LOWERED), "{:?}", best.evaluations);
    }
}

#[test]
fn a_server_whose_shards_have_other_copies_is_lost_with_no_rollback() {
    let scenario = |seed: u64| {
        let mode = [Mode::Synchronous, Mode::Asynchronous, Mode::Prefetching][seed as usize % 3];
        let (servers, replicas) = (2 + (seed % 2) as u32, 2);
        // An export of the best model loads its checkpoint, and a server that is lost then is missed.
        let (loses_only_spares, exports_last) = (true, true);
        Scenario {
            mode,
            servers,
            replicas,
            loses_only_spares,
            exports_last,
            ..Scenario::of_seed(seed)
        }
        .made_valid()
    };
    let (flaws, tally) = run_all(0..300, scenario);
    assert_eq!((flaws, tally.get(notable::ROLLED_BACK)), (BTreeMap::new(), None));
    assert!(tally[notable::FAILED_OVER] >= 200, "{tally:?}");
}

fn assert_needed(sabotage: Sabotage, mode: Mode) {
    let scenario =
        |seed| Scenario { sabotage: Some(sabotage), mode, ..Scenario::of_seed(seed) }.made_valid();
    let (flaws, _) = run_all(0..1000, scenario);
    eprintln!("{sabotage:?}: {} of 1000, such as {:?}", flaws.len(), flaws.first_key_value());
    assert!(flaws.len() >= 5);
}

#[test]
fn jobs_go_wrong_without_confirmation() {
    assert_needed(Sabotage::NoConfirmation, Mode::Synchronous);
}

#[test]
fn jobs_go_wrong_without_the_ledger() {
    assert_needed(Sabotage::NoLedger, Mode::Asynchronous);
}

#[test]
fn jobs_go_wrong_without_fencing() {
    assert_needed(Sabotage::NoFencing, Mode::Synchronous);
}

#[test]
fn jobs_go_wrong_without_the_fence_on_their_folder() {
    assert_needed(Sabotage::NoStoreFence, Mode::Synchronous);
}

#[test]
fn jobs_go_wrong_without_the_journal() {
    assert_needed(Sabotage::NoJournal, Mode::Synchronous);
}
