//! What the slots of a meeting agree on.
//!
//! A *slot* is one `gradhive join`. It starts `--procs-per-host` *copies* of the command in one of the
//! `--num-workers` places, or one copy in a place of a role that `--roles` counts.

use gradhive_core::{Error, Result, near_miss, quoted};
use gradhive_rpc::proto::{Copy, RoleCount, Terms};

pub(crate) const WORKER: &str = "worker";
pub(crate) const CHIEF: &str = "chief";
/// Each slot is sent the whole cluster.
const MAX_COPIES: u64 = 4096;

/// Whether copies of `role` have ranks. The others are helpers, which end when these have.
pub fn is_ranked(role: &str) -> bool {
    role == WORKER || role == CHIEF
}

/// Such as `worker 2`.
pub fn name_of(copy: &Copy) -> String {
    format!("{} {}", copy.role, copy.index)
}

fn check_role(role: &str) -> Result<()> {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_' || c == '-';
    if role.starts_with(|c: char| c.is_ascii_lowercase())
        && role.chars().all(is_plain)
        && role.len() <= 32
    {
        return Ok(());
    }
    Err(Error::input(format!(
        "{} can't name a role; begin with a lower-case letter, and use up to 32 of those, digits, `-` and `_`",
        quoted(role)
    )))
}

/// A role may have any name, so a misspelt one would silently be a helper that takes a worker's place.
fn check_spelling(terms: &Terms, role: &str) -> Result<()> {
    let listed = terms.roles.iter().map(|counted| counted.role.as_str());
    let known = Vec::from_iter(listed.chain([WORKER, CHIEF, "ps", "evaluator", "master"]));
    match near_miss(role, &known).filter(|&&meant| meant != role) {
        Some(meant) => Err(Error::input(format!(
            "unknown --role {}; did you mean {}? For a role of your own, list it in --roles",
            quoted(role),
            quoted(meant)
        ))),
        None => Ok(()),
    }
}

/// Reads `ps=2,evaluator=1`, into the order of the names.
pub fn parse_roles(text: &str) -> Result<Vec<RoleCount>> {
    let parse = |item: &str| {
        let (role, count) = item.split_once('=').unwrap_or((item, "1"));
        let count = count.trim().parse().map_err(|_| {
            Error::input(format!("--roles has {}; write it like ps=2,evaluator=1", quoted(item)))
        })?;
        Ok(RoleCount { role: role.trim().to_owned(), count })
    };
    let mut roles: Vec<_> =
        text.split(',').filter(|item| !item.is_empty()).map(parse).collect::<Result<_>>()?;
    roles.retain(|role| role.count > 0);
    roles.sort_by(|a, b| a.role.cmp(&b.role));
    Ok(roles)
}

/// Refuses terms, or a wish for a place, that no meeting could meet.
pub fn check_request(terms: &Terms, role: Option<&str>, rank: Option<u32>) -> Result<()> {
    let Terms { num_workers, procs_per_host, roles, .. } = terms;
    roles.iter().map(|counted| counted.role.as_str()).chain(role).try_for_each(check_role)?;
    role.into_iter().try_for_each(|role| check_spelling(terms, role))?;
    let copies =
        roles.iter().fold(u64::from(*num_workers), |sum, role| sum + u64::from(role.count));
    let why = match roles.windows(2).find(|pair| pair[0].role == pair[1].role) {
        Some(pair) => format!("--roles has {} twice", pair[0].role),
        None if counted(terms, Some(WORKER)).is_some() => {
            "--roles has `worker`; count those with --num-workers".to_owned()
        }
        None if *num_workers == 0 || *procs_per_host == 0 => {
            "--num-workers and --procs-per-host must be 1 or more".to_owned()
        }
        None if copies > MAX_COPIES => {
            format!("--num-workers and --roles come to {copies} copies; the most is {MAX_COPIES}")
        }
        None if num_workers % procs_per_host != 0 => {
            format!(
                "--num-workers {num_workers} counts processes, so it must be a multiple of --procs-per-host {procs_per_host}"
            )
        }
        None => {
            let count = role.map_or(total_slots(terms), |_| room(terms, counted(terms, role)));
            match rank.filter(|&rank| rank >= count) {
                Some(rank) => {
                    format!("--rank {rank} is too high; ranks run from 0 to {}", count - 1)
                }
                None => return Ok(()),
            }
        }
    };
    Err(Error::input(why))
}

/// `role`, if `--roles` counts it. `None` stands for the `--num-workers` places.
pub(crate) fn counted<'a>(terms: &'a Terms, role: Option<&str>) -> Option<&'a str> {
    terms.roles.iter().map(|counted| counted.role.as_str()).find(|&name| Some(name) == role)
}

/// How many slots a [`counted`] role has.
pub(crate) fn room(terms: &Terms, counted: Option<&str>) -> u32 {
    let role = terms.roles.iter().find(|role| Some(role.role.as_str()) == counted);
    role.map_or(terms.num_workers / terms.procs_per_host, |role| role.count)
}

/// Each slot's role and number, in the order that `--rank` counts them when there is no `--role`.
pub fn places(terms: &Terms) -> impl Iterator<Item = (&str, u32)> {
    let roles = [WORKER].into_iter().chain(terms.roles.iter().map(|role| role.role.as_str()));
    roles
        .flat_map(|role| (0..room(terms, counted(terms, Some(role)))).map(move |rank| (role, rank)))
}

/// How many slots meet.
pub fn total_slots(terms: &Terms) -> u32 {
    places(terms).count() as u32
}

/// The first flag in which they differ, as each has it.
pub(crate) fn difference(first: &Terms, second: &Terms) -> Option<(String, String)> {
    let flags = |terms: &Terms| {
        let roles =
            Vec::from_iter(terms.roles.iter().map(|role| format!("{}={}", role.role, role.count)));
        [
            format!("--num-workers {}", terms.num_workers),
            if roles.is_empty() {
                "no --roles".to_owned()
            } else {
                format!("--roles {}", roles.join(","))
            },
            format!("--procs-per-host {}", terms.procs_per_host),
            terms.gpus_per_worker.map_or("no --gpus-per-worker".to_owned(), |count| {
                format!("--gpus-per-worker {count}")
            }),
            format!("--max-restarts {}", terms.max_restarts),
        ]
    };
    flags(first).into_iter().zip(flags(second)).find(|(a, b)| a != b)
}

/// Up to eight of `names`, in a sentence.
pub(crate) fn listed(names: &[String]) -> String {
    const MOST: usize = 8;
    match names {
        [] => "none".to_owned(),
        [only] => only.clone(),
        [most @ .., last] if names.len() <= MOST => format!("{} and {last}", most.join(", ")),
        _ => format!("{} and {} more", names[..MOST].join(", "), names.len() - MOST),
    }
}
