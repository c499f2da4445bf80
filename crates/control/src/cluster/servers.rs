//! Which process is each server.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::journal::Instance;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Contact {
    /// Only an earlier master has been in touch with it.
    Inherited,
    /// It has answered every ping since this time.
    Answering(Instant),
    /// It missed the last ping.
    Missed,
}

#[derive(Debug)]
struct Server {
    instance: Instance,
    heard: Instant,
    contact: Contact,
    leaving: bool,
}

/// What came of a process's offer to be a server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Registration {
    /// It is that server now, or was already.
    Accepted,
    /// It takes the place of one that this master knew, and that no longer answers.
    Replaced,
    /// Another process is that server, and answers.
    Taken,
    /// It is leaving, and holds nothing that the job needs.
    Dismissed,
}

/// The servers, by id.
#[derive(Debug)]
pub(crate) struct Servers(BTreeMap<u32, Server>);

impl Servers {
    /// Begins with the servers of an earlier master, which may or may not live.
    pub(crate) fn new(inherited: &[Instance], now: Instant) -> Self {
        let server = |instance: &Instance| Server {
            instance: instance.clone(),
            heard: now,
            contact: Contact::Inherited,
            leaving: false,
        };
        Self((0..).zip(inherited.iter().map(server)).collect())
    }

    pub(crate) fn get(&self, id: u32) -> Option<&Instance> {
        self.0.get(&id).map(|server| &server.instance)
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = (u32, &Instance)> {
        self.0.iter().map(|(&id, server)| (id, &server.instance))
    }

    /// Since when the server has answered every ping, if it answered the last.
    pub(crate) fn answering_since(&self, id: u32) -> Option<Instant> {
        if let Contact::Answering(since) = self.0.get(&id)?.contact { Some(since) } else { None }
    }

    pub(crate) fn answers(&self, id: u32) -> bool {
        self.answering_since(id).is_some()
    }

    /// The first `count` servers, if all of them answer.
    pub(crate) fn first(&self, count: u32) -> Option<Vec<Instance>> {
        (0..count).map(|id| self.get(id).filter(|_| self.answers(id)).cloned()).collect()
    }

    /// The servers that were told to end, and wait for a checkpoint.
    pub(crate) fn leaving(&self) -> impl Iterator<Item = u32> {
        self.0.iter().filter(|(_, server)| server.leaving).map(|(&id, _)| id)
    }

    /// A process says that it is server `id`.
    pub(crate) fn register(
        &mut self,
        id: u32,
        instance: Instance,
        leaving: bool,
        now: Instant,
    ) -> Registration {
        let registration = match self.0.get_mut(&id) {
            Some(known) if known.instance.incarnation == instance.incarnation => {
                known.leaving |= leaving;
                return Registration::Accepted;
            }
            _ if leaving => return Registration::Dismissed,
            Some(Server { contact: Contact::Answering(_), .. }) => return Registration::Taken,
            Some(Server { contact: Contact::Missed, .. }) => Registration::Replaced,
            Some(Server { contact: Contact::Inherited, .. }) | None => Registration::Accepted,
        };
        self.0
            .insert(id, Server { instance, heard: now, contact: Contact::Answering(now), leaving });
        registration
    }

    /// The outcome of a ping that was meant for `incarnation`.
    pub(crate) fn note_ping(&mut self, id: u32, incarnation: u64, answered: bool, now: Instant) {
        let server = self.0.get_mut(&id).filter(|own| own.instance.incarnation == incarnation);
        let Some(server) = server else { return };
        server.heard = if answered { now } else { server.heard };
        server.contact = match (server.contact, answered) {
            (Contact::Answering(_), true) | (Contact::Inherited, false) => server.contact,
            (_, true) => Contact::Answering(now),
            (_, false) => Contact::Missed,
        };
    }

    /// Forgets a server. True if this master had been in touch with it.
    pub(crate) fn remove(&mut self, id: u32) -> bool {
        self.0.remove(&id).is_some_and(|server| server.contact != Contact::Inherited)
    }

    /// Forgets the servers from id `count` up.
    pub(crate) fn truncate(&mut self, count: u32) {
        self.0.split_off(&count);
    }

    /// The servers that have answered no ping for `silence`.
    pub(crate) fn silent(&self, silence: Duration, now: Instant) -> Vec<u32> {
        let is_silent = |server: &Server| now.saturating_duration_since(server.heard) >= silence;
        self.0.iter().filter(|(_, server)| is_silent(server)).map(|(&id, _)| id).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn instance(incarnation: u64) -> Instance {
        Instance { addr: format!("host:{incarnation}"), incarnation, pid: 1 }
    }

    #[test]
    fn an_id_changes_hands_only_once_its_server_misses_a_ping() {
        let now = Instant::now();
        let mut servers = Servers::new(&[], now);
        assert_eq!(
            [1, 2].map(|n| servers.register(0, instance(n), false, now)),
            [Registration::Accepted, Registration::Taken]
        );
        servers.note_ping(0, 1, false, now);
        assert_eq!(
            (servers.first(1), servers.register(0, instance(2), false, now)),
            (None, Registration::Replaced)
        );
        // The first wakes up, and a late ping of it fails.
        servers.note_ping(0, 1, false, now);
        assert_eq!(servers.register(0, instance(1), false, now), Registration::Taken);
        assert_eq!(servers.get(0), Some(&instance(2)));
    }

    #[test]
    fn an_earlier_masters_servers_count_once_they_answer() {
        let (start, silence) = (Instant::now(), Duration::from_secs(9));
        let mut servers = Servers::new(&[instance(1), instance(2)], start);
        servers.note_ping(0, 1, true, start + silence);
        assert_eq!((servers.first(1), servers.first(2)), (Some(vec![instance(1)]), None));
        assert_eq!(servers.silent(silence, start + silence), [1]);
        assert_eq!(servers.register(1, instance(3), true, start), Registration::Dismissed);
    }
}
