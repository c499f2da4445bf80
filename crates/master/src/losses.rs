//! What the master does at once when a process is lost, and what it says.

use std::time::Instant;

use gradhive_core::{Role, Task, WorkerId};
use gradhive_storage::{EventKind, Recovery};

use crate::attempts::Death;
use crate::job::{Departure, Job, State};

impl Departure {
    pub(crate) fn unasked(cause: String) -> Self {
        Self { cause, preempted: false, is_external: false }
    }
}

impl State {
    fn is_wanted(&self, role: Role) -> bool {
        match role {
            Role::Worker(id) => id < self.wanted.num_workers || !self.launched.contains_key(&role),
            Role::Server(id) => id < self.servers_in_use,
            Role::Master => true,
        }
    }

    fn mourn(&mut self, role: Role, departure: &Departure) {
        if self.launched.contains_key(&role) {
            self.mourned.insert(role, departure.clone());
        }
    }
}

impl Job {
    /// Deals a worker's tasks to the others. False if it had not joined, or was already given up on.
    pub(crate) fn lose_worker(&self, id: WorkerId, departure: Departure) -> bool {
        let tasks = self.update(|state| state.scheduler.leave(id, Instant::now()));
        tasks.map(|tasks| self.report_worker(id, departure, tasks)).is_some()
    }

    /// Records the loss of a worker whose `tasks` have been taken back.
    pub(crate) fn report_worker(&self, id: WorkerId, departure: Departure, tasks: Vec<Task>) {
        let (role, cause, had_work) =
            (Role::Worker(id.0), departure.cause.clone(), !tasks.is_empty());
        let is_loss = self.update(|state| {
            state.untold.remove(&id);
            state.callers.remove(&id);
            state.replicas.remove(&id);
            self.monitor.tracker.lock().forget(role);
            state.mourn(role, &departure);
            if had_work && !departure.preempted {
                state.deaths.push(Death {
                    worker: id,
                    cause: cause.clone(),
                    is_external: departure.is_external,
                    noticed: Instant::now(),
                    tasks,
                });
            }
            state.is_wanted(role) && !state.ended
        });
        if is_loss {
            // The driver tells what it costs an all-reduce job.
            let cost = if self.settings().is_allreduce() {
                ""
            } else {
                ". Only its minibatches in flight are redone"
            };
            self.tell_as(EventKind::Lost, format!("{cause}{cost}"));
            self.record_recovery(role, cause, 0);
        }
    }

    /// Empties a server's seat, which makes the driver recover. False if it had none.
    pub(crate) fn lose_server(&self, id: u32, departure: Departure) -> bool {
        let was_seated = self.update(|state| state.roster.vacate(id));
        if was_seated {
            self.report_server(id, departure);
        }
        was_seated
    }

    /// Records the loss of a server that no longer has its seat.
    pub(crate) fn report_server(&self, id: u32, departure: Departure) {
        let is_loss = self.update(|state| {
            state.mourn(Role::Server(id), &departure);
            self.monitor.tracker.lock().forget(Role::Server(id));
            let is_loss = state.is_wanted(Role::Server(id)) && !state.ended;
            state.lost_servers.extend(is_loss.then(|| (id, departure.clone())));
            is_loss
        });
        if is_loss {
            self.tell_as(EventKind::Lost, departure.cause);
        }
    }

    pub(crate) fn record_recovery(&self, role: Role, cause: String, steps_redone: u64) {
        self.monitor.note_recovery(role);
        let ((role, id), elapsed_s) = (role.parts(), self.elapsed().as_secs_f64());
        let model_version = self.read(|state| state.progress.model_version);
        let recovery =
            Recovery { role: role.to_owned(), id, cause, model_version, steps_redone, elapsed_s };
        self.journal(|journal| journal.add_recovery(recovery));
        self.persist().unwrap_or_else(|error| self.fail(error));
    }
}
