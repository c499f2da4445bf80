//! The real scheduler, shards and agendas, under seeded interleavings of lost, repeated and delayed
//! messages, deaths, zombies, checkpoints, rollbacks to other numbers of servers, and new masters.

mod model;
mod worker;
mod world;

use world::{Rules, World};

const SEEDS: u64 = 3000;

/// What went wrong under `seed`, if anything.
fn flaw(rules: Rules, seed: u64) -> Option<String> {
    let weights = match World::new(rules, seed).run() {
        Ok(weights) => weights,
        Err(why) => return Some(format!("seed {seed}: {why}")),
    };
    if model::visits(&weights).iter().any(|&visits| visits != model::EPOCHS as f32) {
        return Some(format!("seed {seed}: wrong visits {:?}", model::visits(&weights)));
    }
    (!rules.is_async && weights != model::alone()).then(|| format!("seed {seed}: wrong weights"))
}

fn flaws(rules: Rules, seeds: u64) -> Vec<String> {
    (0..seeds).filter_map(|seed| flaw(rules, seed)).collect()
}

const SYNCHRONOUS: Rules = Rules { is_async: false, confirms: true, keeps_ledger: true };
const ASYNCHRONOUS: Rules = Rules { is_async: true, ..SYNCHRONOUS };

#[test]
fn a_synchronous_job_ends_with_the_bits_of_one_process() {
    assert_eq!(flaws(SYNCHRONOUS, SEEDS), [""; 0]);
}

#[test]
fn an_asynchronous_job_ends_with_each_record_counted_once_an_epoch() {
    assert_eq!(flaws(ASYNCHRONOUS, SEEDS), [""; 0]);
}

#[test]
fn without_confirmation_synchronous_jobs_go_wrong() {
    let flaws = flaws(Rules { confirms: false, ..SYNCHRONOUS }, 300);
    eprintln!("{} of 300: {:?}", flaws.len(), &flaws[..flaws.len().min(5)]);
    assert!(flaws.len() >= 10);
}

#[test]
fn without_the_ledger_asynchronous_jobs_count_records_twice() {
    let flaws = flaws(Rules { keeps_ledger: false, ..ASYNCHRONOUS }, 300);
    eprintln!("{} of 300", flaws.len());
    assert!(flaws.len() >= 10 && flaws.iter().all(|flaw| flaw.contains("wrong visits")));
}
