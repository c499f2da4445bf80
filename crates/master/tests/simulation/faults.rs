//! What goes wrong.

use std::path::Path;
use std::time::Duration;

use gradhive_control::{Coordinator, Event};
use gradhive_core::{Error, Role};

use crate::network::{MASTER, Pid, pid_of};
use crate::notable::LOST_DURING_REFILL;
use crate::scenario::{JOB_DIR, SILENCE, pick};
use crate::world::World;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Kill,
    Terminate,
    Freeze,
    KillMaster,
    /// If it lasts, another master is started, and the first then wakes up beside it.
    FreezeMaster,
    Scale,
    Stop,
    PowerCut,
    /// Between one worker and one server.
    BreakLink,
    FailStore,
    SlowStore,
    DamageCheckpoint,
    /// Of a stream's broker.
    Outage,
    /// A user stops a stream's publishing, or lets it go on.
    Hold,
}

impl World {
    /// Some faults come during the recovery from the last, and some once the job has gone on.
    pub fn pause_between_faults(&mut self) -> Duration {
        let most_ms = pick(&mut self.net.rng, &[10, 100, 500, 1000, 1500, 3000]);
        self.net.up_to(most_ms)
    }

    pub fn inject_fault(&mut self) {
        use Fault::*;
        if self.scenario.loses_only_spares {
            return self.lose_a_spare_server();
        }
        let common = [Kill, Terminate, Freeze, KillMaster, FreezeMaster, Scale];
        let rare = [Kill, Stop, PowerCut, BreakLink, FailStore, SlowStore, DamageCheckpoint];
        let of_stream = if self.scenario.is_stream { &[Outage, Hold, Hold][..] } else { &[] };
        let fault = pick(&mut self.net.rng, &[&common[..], &common, &rare, of_stream].concat());
        let victim = self.pick_process(|role| role != Role::Master);
        // Some end before anyone gives up, and some after.
        let length = pick(&mut self.net.rng, &[SILENCE / 10, SILENCE * 3 / 4, SILENCE * 2]);
        let (now, until) = (self.net.now, self.net.now + length);
        self.trace(|| format!("FAULT {fault:?} ({victim:?}, {length:?})"));
        self.deaths += u32::from(matches!(fault, Kill | Freeze | Terminate | Scale));
        let is_server =
            victim.is_some_and(|pid| matches!(self.processes[&pid].role, Role::Server(_)));
        let is_filling =
            |own: &Coordinator| own.notes().iter().any(|note| note.contains("being made"));
        if matches!(fault, Kill) && is_server && self.coordinator().is_some_and(is_filling) {
            self.note(LOST_DURING_REFILL);
        }
        match (fault, victim) {
            (Kill, Some(pid)) => self.remove(pid, false),
            (Terminate, Some(pid)) => self.terminate(pid),
            (Freeze, Some(pid)) => self.processes.get_mut(&pid).unwrap().frozen_until = until,
            (Kill | Terminate | Freeze, None) => {}
            (KillMaster, _) => {
                self.remove(self.master, false);
                self.replace_master();
            }
            (FreezeMaster, _) => {
                let process = self.processes.get_mut(&self.master).unwrap();
                process.frozen_until = until;
                process
                    .master
                    .iter_mut()
                    .flat_map(|own| own.take_held())
                    .for_each(|rpc| self.net.retry(rpc));
                if length > SILENCE / 2 {
                    self.replace_master();
                }
            }
            (Scale, _) => {
                self.scenario.workers = pick(&mut self.net.rng, &[1, 2, 3, 4]);
                self.scenario.servers = pick(&mut self.net.rng, &[1, 2, 3, 4])
                    .max(self.scenario.replicas)
                    * u32::from(self.scenario.servers > 0);
                let (workers, servers) = (Some(self.scenario.workers), Some(self.scenario.servers));
                self.tell_master(Event::Scale {
                    workers,
                    servers: servers.filter(|&count| count > 0),
                });
            }
            (Stop, _) => self.tell_master(Event::Stop(Error::stopped(None))),
            (PowerCut, _) => self.restart_all(),
            (BreakLink, _) => {
                let worker = self.pick_process(|role| matches!(role, Role::Worker(_)));
                let server = self.pick_process(|role| matches!(role, Role::Server(_)));
                self.net.broken_links.extend(worker.zip(server).map(|link| (link, (now, until))));
            }
            (FailStore, _) => {
                self.store.0.lock().calls_until_failure = Some(self.net.rng.below(60))
            }
            (SlowStore, _) => self.net.slow_store_until = now + 2 * length,
            // A job that exports its best model can't do without that checkpoint.
            (DamageCheckpoint, _) if self.scenario.exports_last => self.damage_a_checkpoint(),
            (DamageCheckpoint, _) => {}
            (Outage, _) => self.net.topic.down_until = until - self.net.start,
            (Hold, _) => self.as_a_user(|folder| {
                let hold =
                    gradhive_storage::Hold { why: "a user said so".into(), checkpoint: None };
                let is_held = folder.published().hold().unwrap().is_some();
                folder.published().set_hold((!is_held).then_some(&hold)).unwrap();
            }),
        }
    }

    fn coordinator(&self) -> Option<&Coordinator> {
        Some(&self.processes.get(&self.master)?.master.as_ref()?.coordinator)
    }

    fn lose_a_spare_server(&mut self) {
        let is_whole = self.coordinator().is_some_and(|own| {
            let (copies, is_alive) =
                (own.shard_copies().0, |pid| self.processes.contains_key(&pid));
            let all_live = own.servers().all(|(server, ..)| is_alive(pid_of(&server)));
            all_live && !copies.is_empty() && copies.iter().all(|&count| count > 1)
        });
        if let Some(pid) =
            self.pick_process(|role| matches!(role, Role::Server(_))).filter(|_| is_whole)
        {
            self.remove(pid, false);
        }
    }

    fn pick_process(&mut self, is_wanted: impl Fn(Role) -> bool) -> Option<Pid> {
        let pids = Vec::from_iter(
            self.processes.iter().filter(|(_, own)| is_wanted(own.role)).map(|(&pid, _)| pid),
        );
        (!pids.is_empty()).then(|| pick(&mut self.net.rng, &pids))
    }

    fn replace_master(&mut self) {
        self.predecessor = Some("the master was lost".into());
        self.spawn(Role::Master);
        // The new master then knows workers that have yet to learn of it.
        if self.net.rng.below(4) == 0 {
            for (&pid, process) in &self.processes {
                process
                    .worker
                    .iter()
                    .for_each(|own| self.net.replay(pid, MASTER, own.application()));
            }
        }
    }

    fn damage_a_checkpoint(&mut self) {
        let (prefix, mut contents) = (format!("{JOB_DIR}/checkpoints/step-"), self.store.0.lock());
        let mut shards = contents
            .files
            .iter_mut()
            .filter(|(path, _)| path.starts_with(&prefix) && path.ends_with(".bin"));
        // One of the latest files, which may be a link that later checkpoints build on.
        let Some((path, bytes)) = shards.nth_back(pick(&mut self.net.rng, &[0, 0, 2, 5])) else {
            return;
        };
        self.has_damage = true;
        if self.net.rng.below(2) == 0 {
            let place = self.net.rng.below(bytes.len());
            std::sync::Arc::make_mut(bytes)[place] ^= 1;
        } else {
            // A file that goes before its checkpoint is complete looks like a folder that isn't shared,
            // which rightly fails the job.
            let (path, manifest) =
                (path.clone(), Path::new(path).with_file_name("checkpoint.json"));
            if contents.files.contains_key(manifest.to_str().unwrap()) {
                contents.files.remove(&path);
            }
        }
    }
}
