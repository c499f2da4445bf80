//! Who gets room when there isn't enough for all.
//!
//! A job can do without any one worker, but not without a server. A waiting worker would take the
//! room that a lost server leaves, so workers stand back until every server in use has a machine.

use std::collections::BTreeMap;

use gradhive_core::{Member, Role, Stage};

/// What the workers must do for the servers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Room {
    /// No worker may be started.
    pub holds_back: bool,
    /// Workers that are waiting for room, and must stop waiting.
    pub withdrawn: Vec<Role>,
    /// A worker whose room a server could take.
    pub spare: Option<Role>,
}

/// The job can't go on without the servers below `needed`.
pub(super) fn make_room(members: &BTreeMap<Role, Member>, needed: u32) -> Room {
    let is_unplaced = |member: &Member| member.stage == Stage::Unplaced;
    let mut servers = (0..needed).map(|id| members.get(&Role::Server(id)));
    if !servers.clone().any(|server| server.is_none_or(is_unplaced)) {
        return Room::default();
    }
    let workers = members.iter().filter(|(role, _)| matches!(role, Role::Worker(_)));
    let (waiting, placed): (Vec<_>, Vec<_>) = workers.partition(|(_, member)| is_unplaced(member));
    let lacks_room =
        servers.any(|server| server.is_some_and(|own| is_unplaced(own) && own.hindrance.is_some()));
    Room {
        holds_back: true,
        withdrawn: waiting.into_iter().map(|(&role, _)| role).collect(),
        spare: placed.iter().skip(1).next_back().filter(|_| lacks_room).map(|(role, _)| **role),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn workers_make_room_for_a_server_in_use_but_the_last_one_stays() {
        let running = Member { stage: Stage::Running, ..Member::default() };
        let crowded = Member { hindrance: Some("no room".into()), ..Member::default() };
        let mut members = BTreeMap::from([
            (Role::Server(0), running.clone()),
            (Role::Server(1), crowded.clone()),
            (Role::Worker(0), running.clone()),
            (Role::Worker(1), running),
            (Role::Worker(2), crowded),
        ]);
        assert_eq!(make_room(&members, 1), Room::default());
        let expected = Room {
            holds_back: true,
            withdrawn: vec![Role::Worker(2)],
            spare: Some(Role::Worker(1)),
        };
        assert_eq!(make_room(&members, 2), expected);
        members.remove(&Role::Worker(1));
        assert_eq!(make_room(&members, 2), Room { spare: None, ..expected });
    }
}
