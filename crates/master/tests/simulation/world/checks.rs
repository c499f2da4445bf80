//! What must hold of a job's model, of what it serves, and of the way in which it ends.

use super::*;

impl World {
    /// Checks what a stream has left for serving and for its broker, and gives its segments.
    pub(super) fn check_stream(&mut self, export: &Export) -> Result<Vec<Segment>, String> {
        let (folder, spec) = (self.folder(), spec(self.scenario.has_tables, true));
        let mut fresh = Follower::default();
        if self.was_publishing && !self.has_damage {
            for follower in [&mut self.follower, &mut fresh] {
                follower.look(&folder, spec).map_err(|error| error.message)?;
                if follower.model() != *export {
                    return Err(format!(
                        "serving has step {}, or other weights than the export",
                        follower.model().version
                    ));
                }
            }
        }
        let (state, committed) = (self.last_state.as_ref().unwrap(), &self.net.topic.committed);
        if committed.values().any(|own| own.next != PARTITION_RECORDS)
            && self.net.topic.history.is_none()
        {
            return Err(format!("the committed offsets are {committed:?}"));
        }
        Ok(folder.stream_log().segments_until(state).unwrap())
    }

    /// Lets serving look for a newer model, which must be whole.
    pub(super) fn follow(&mut self) -> Result<(), String> {
        let (mut follower, has_tables) =
            (std::mem::take(&mut self.follower), self.scenario.has_tables);
        let found = self.as_a_user(|folder| follower.look(folder, spec(has_tables, true)));
        self.seen.extend(follower.has_followed.then_some(FOLLOWED));
        self.follower = follower;
        match found {
            Ok(Some(model)) if !model.is_of_one_version(has_tables) => {
                Err(format!("serving mixes versions at step {}", model.version))
            }
            Err(error) if !self.has_damage => {
                Err(format!("serving can't read what is published: {error}"))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn read_model(&self, from: &Placement, version: u64) -> Option<Result<Export>> {
        let mut export = Export { version, ..Export::default() };
        for (id, shard) in (0..).zip(&from.shards) {
            let loaded = match self
                .servers
                .get(&pid_of(&shard.copies[0]))?
                .loaded(ShardRef::new(from.generation.0, id))
            {
                Ok(loaded) => loaded,
                Err(status) => return Some(Err(Error::failed(format!("{:?}", status.code())))),
            };
            export
                .dense
                .extend(loaded.shard.read_dense(0..shard.range.dense.len()).unwrap().values);
            for (number, table) in loaded.shard.tables().iter().enumerate() {
                for (ids, values) in
                    shard.range.partitions.clone().map(|partition| table.dump(partition))
                {
                    let rows = ids.into_iter().zip(values.chunks(table.width()));
                    export.rows.extend(rows.map(|(id, row)| (number, id, row.to_vec())));
                }
            }
        }
        export.rows.sort_by_key(|&(table, id, _)| (table, id));
        Some(Ok(export))
    }

    /// The latest master has ended the job. Unless it succeeded, the user runs the command again.
    pub(super) fn conclude(
        &mut self,
        master: Option<&mut Master>,
        outcome: Result<String>,
    ) -> Result<(), String> {
        if let Some(master) = master {
            master.flush_store();
            self.last_state.clone_from(&master.coordinator.journal().decisions.stream);
            self.was_publishing =
                master.coordinator.progress().stream.as_ref().is_some_and(|own| own.hold.is_none());
            if outcome.is_err()
                && self.scenario.is_stream
                && master.coordinator.summary().exported_version.is_some()
            {
                self.note(STOPPED_STREAM);
            }
            let _ = master.lease.write_journal(&master.coordinator.journal().clone().closed());
        }
        let Err(error) = outcome else {
            self.has_succeeded = true;
            return Ok(());
        };
        self.note(&format!("the job ended: {error}"));
        let store_failed = self.store.0.lock().failures > self.failures_before;
        let ran_out_of_attempts = self.deaths >= 3 && error.message.contains("the last time,");
        if !(store_failed || ran_out_of_attempts || error.kind == ErrorKind::Stopped) {
            return Err(format!("it failed for no good reason: {error}"));
        }
        self.restart_all();
        Ok(())
    }
}
