//! Who may have which place, and the cluster that they make. No clock, lock or socket.

use std::collections::{BTreeMap, BTreeSet};

use gradhive_core::printable;
use gradhive_rpc::proto::{Application, Copy, Terms};

use crate::terms::{
    CHIEF, WORKER, counted, difference, is_ranked, listed, places, room, total_slots,
};

/// The role and number that a slot insists on.
pub(crate) fn wish<'a>(terms: &'a Terms, slot: &'a Application) -> (Option<&'a str>, Option<u32>) {
    match (slot.role.as_deref(), slot.rank.and_then(|rank| places(terms).nth(rank as usize))) {
        (None, Some((role, rank))) => (Some(role), Some(rank)),
        (role, _) => (role, slot.rank),
    }
}

fn whereabouts(slot: &Application) -> String {
    format!("pid {} on {}", slot.pid, printable(&slot.machine))
}

/// Names a slot that has no place yet.
pub(crate) fn describe(slot: &Application) -> String {
    match (&slot.role, slot.rank) {
        (Some(role), Some(rank)) => format!("{role} rank {rank} ({})", whereabouts(slot)),
        (None, Some(rank)) => format!("rank {rank} ({})", whereabouts(slot)),
        (Some(role), None) => format!("the {role} with {}", whereabouts(slot)),
        (None, None) => format!("the copy with {}", whereabouts(slot)),
    }
}

/// Why `newcomer` can't meet with those `present`.
pub(crate) fn objection(
    terms: &Terms,
    present: &[&Application],
    newcomer: &Application,
) -> Option<String> {
    let who = describe(newcomer);
    if let Some((ours, theirs)) = difference(terms, newcomer.terms.as_ref().unwrap_or(terms)) {
        let first = present.first().map_or("the meeting".to_owned(), |first| describe(first));
        return Some(format!(
            "{who} has {theirs}, but {first} has {ours}; give every copy the same"
        ));
    }
    let (role, rank) = wish(terms, newcomer);
    if let Some(twin) =
        present.iter().find(|other| rank.is_some() && wish(terms, other) == (role, rank))
    {
        return Some(format!(
            "{who} arrived twice, first as {}; give each copy its own --rank",
            whereabouts(twin)
        ));
    }
    let group = counted(terms, role);
    let is_rival = |other: &&&Application| {
        let theirs = wish(terms, other).0;
        role.is_some() && theirs.is_some() && counted(terms, theirs) == group
    };
    let is_full = present.len() as u32 >= total_slots(terms)
        || present.iter().filter(is_rival).count() as u32 >= room(terms, group);
    is_full.then(|| format!("{who} is one copy too many; check --num-workers and --roles, and that no other job uses this meeting place"))
}

/// Who has yet to come.
pub(crate) fn missing(terms: &Terms, present: &[&Application]) -> String {
    let wishes = Vec::from_iter(present.iter().map(|slot| wish(terms, slot)));
    let is_taken = |&(role, rank): &(&str, u32)| {
        wishes.iter().any(|&(theirs, number)| {
            number == Some(rank) && counted(terms, theirs) == counted(terms, Some(role))
        })
    };
    let name = |(role, rank): (&str, u32)| match role {
        WORKER => format!("rank {rank}"),
        _ => format!("{role} {rank}"),
    };
    let (free, total) = (
        Vec::from_iter(places(terms).filter(|place| !is_taken(place)).map(name)),
        total_slots(terms) as usize,
    );
    if free.len() + present.len() == total {
        return format!("{} never arrived", listed(&free));
    }
    let came = Vec::from_iter(present.iter().map(|slot| describe(slot)));
    format!(
        "{} of {total} copies never arrived, and only {} did",
        total - present.len(),
        listed(&came)
    )
}

fn place_of(slot: &Application) -> (&str, &str) {
    (&slot.machine, &slot.host)
}

/// Numbers the copies, once all have come.
pub(crate) fn lay_out(terms: &Terms, slots: &[(u64, &Application)]) -> Result<Vec<Copy>, String> {
    // Those of a machine side by side, so that its ranks are.
    let mut slots = slots.to_vec();
    slots.sort_by_key(|(_, slot)| place_of(slot));
    let wishes = Vec::from_iter(slots.iter().map(|(_, slot)| wish(terms, slot)));
    let mut vacancies = Vec::from_iter(places(terms).map(|(role, _)| role));
    for &(role, _) in wishes.iter().filter(|(role, _)| role.is_some()) {
        let group = counted(terms, role).unwrap_or(WORKER);
        vacancies.iter().position(|&vacant| vacant == group).map(|at| vacancies.remove(at));
    }
    let (mut vacancies, mut taken) =
        (vacancies.into_iter(), BTreeSet::from_iter(wishes.iter().copied()));
    let mut seated = Vec::new();
    for (&(id, slot), (role, rank)) in slots.iter().zip(wishes) {
        let role = role.or_else(|| vacancies.next()).unwrap_or(WORKER);
        let rank = rank.or_else(|| (0..).find(|&rank| taken.insert((Some(role), Some(rank)))));
        seated.push(((role != CHIEF, role != WORKER, role, rank), id, slot));
    }
    seated.sort_by_key(|(order, ..)| *order);

    let (mut copies, mut handed_out) = (Vec::<Copy>::new(), BTreeMap::new());
    for ((.., role, _), id, slot) in seated {
        let count = if counted(terms, Some(role)).is_some() { 1 } else { terms.procs_per_host };
        for &port in slot.ports.iter().take(count as usize) {
            let index =
                copies.last().filter(|last| last.role == role).map_or(0, |last| last.index + 1);
            // Slots that a scheduler has given different devices don't share them.
            let start = handed_out.entry((place_of(slot), &slot.gpus)).or_insert(0);
            let share = terms.gpus_per_worker.filter(|_| is_ranked(role)).unwrap_or(0) as usize;
            let gpus = slot.gpus.get(*start..*start + share).ok_or_else(|| {
                format!(
                    "{role} {index} has no GPUs left of the {} that it sees on {}; lower --gpus-per-worker, or check CUDA_VISIBLE_DEVICES",
                    slot.gpus.len(),
                    printable(&slot.machine)
                )
            })?;
            *start += share;
            copies.push(Copy {
                slot: id,
                role: role.to_owned(),
                index,
                rank: is_ranked(role).then_some(copies.len() as u32),
                machine: slot.machine.clone(),
                host: slot.host.clone(),
                port,
                gpus: gpus.to_vec(),
            });
        }
    }
    match copies.first().and_then(|first| first.rank) {
        Some(_) => Ok(copies),
        None => {
            Err("every copy is a helper, and helpers end with the workers; give some --role worker"
                .to_owned())
        }
    }
}
