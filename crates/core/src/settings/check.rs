//! Settings that are out of range or contradict each other.

use super::{Export, Settings};
use crate::{Error, Result};

/// Each server needs at least one of the table partitions.
const MAX_SERVERS: u64 = 256;

pub(super) fn refuse_if(wrong: bool, message: &str) -> Result<()> {
    if wrong { Err(Error::input(message)) } else { Ok(()) }
}

impl Settings {
    /// Refuses settings with which no training job can run.
    pub fn check(&self) -> Result<()> {
        refuse_if(
            self.model_def.is_empty(),
            "no model is named; give --model-def, or a job file with `model_def`, such as a job's own job.toml",
        )?;
        refuse_if(self.training_data.0.is_empty(), "no data is named; give --training-data")?;
        refuse_if(
            self.allow_partial_init && self.checkpoint_dir_for_init.is_none(),
            "--allow-partial-init needs weights to start from; give --checkpoint-dir-for-init",
        )?;
        for (folder, flag) in
            [(&self.job_dir, "--job-dir"), (&self.tensorboard_dir, "--tensorboard-dir")]
        {
            let holds = |data: &std::path::PathBuf| {
                let below = folder.as_ref().and_then(|folder| folder.strip_prefix(data).ok());
                below.is_some_and(|below| {
                    below.iter().all(|name| !name.to_string_lossy().starts_with(['.', '_']))
                })
            };
            refuse_if(
                self.training_data.0.iter().chain(&self.validation_data.0).any(holds),
                &format!(
                    "the job's folder is inside its data, and would be read as data; give a {flag} elsewhere"
                ),
            )?;
        }
        refuse_if(
            self.metrics_host.is_some() && self.metrics_port.is_none(),
            "--metrics-host needs a --metrics-port; give 0 for any free one",
        )?;
        self.check_ranges()?;
        self.check_consistency()?;
        self.check_stream()?;
        self.check_events()?;
        self.check_evaluation()
    }

    /// Whether the job has data to evaluate on.
    pub fn has_validation(&self) -> bool {
        !self.validation_data.0.is_empty()
            || self.validation_split.is_some()
            || self.hold_out_last.is_some()
    }

    /// Refuses numbers that are out of range.
    pub fn check_ranges(&self) -> Result<()> {
        // TOML integers are signed, and `job.toml` must hold every setting.
        const ANY: u64 = i64::MAX as u64;
        refuse_if(
            self.is_allreduce() && self.num_ps_pods > 0,
            "--distribution-strategy allreduce has no servers; give --num-ps-pods 0, or use parameter-server",
        )?;
        refuse_if(
            !self.is_allreduce() && self.num_ps_pods == 0,
            "--num-ps-pods is 0; it must be at least 1, unless --distribution-strategy is allreduce",
        )?;
        refuse_if(
            self.is_allreduce() && self.ps_replicas > 1,
            "--ps-replicas needs servers, and with allreduce every worker has a copy already; drop it",
        )?;
        if self.ps_replicas > self.num_ps_pods.max(1) {
            return Err(Error::input(format!(
                "--ps-replicas is {0}, but --num-ps-pods is {1}, and each copy of a shard needs a server of its own; give at least {0} servers, or fewer replicas",
                self.ps_replicas, self.num_ps_pods
            )));
        }
        let wide = |value: u32| Some(u64::from(value));
        for (flag, value, least, most) in [
            ("seed", Some(self.seed), 0, ANY),
            ("worker-threads", wide(self.worker_threads), 1, 1024),
            ("minibatch-size", self.minibatch_size.and_then(wide), 1, 1 << 24),
            ("num-epochs", self.num_epochs.and_then(wide), 1, u32::MAX.into()),
            ("hold-out-last", self.hold_out_last.and_then(wide), 1, u32::MAX.into()),
            ("shuffle-block-records", self.shuffle_block_records.and_then(wide), 1, 1 << 20),
            ("max-bad-records", wide(self.max_bad_records.count()), 0, 1_000_000),
            ("metrics-window", self.metrics_window, 100, 1_000_000),
            ("max-steps", self.max_steps, 1, ANY),
            ("records-per-task", self.records_per_task, 1, ANY),
            ("num-workers", wide(self.num_workers), 1, 4096),
            ("min-workers", wide(self.min_workers), 1, self.num_workers.into()),
            ("num-ps-pods", wide(self.num_ps_pods), 0, MAX_SERVERS),
            ("ps-replicas", wide(self.ps_replicas), 1, MAX_SERVERS),
            ("checkpoint-increments", wide(self.checkpoint_increments), 0, 256),
            ("grads-to-wait", self.grads_to_wait.and_then(wide), 1, 4096),
            ("sync-version-tolerance", wide(self.sync_version_tolerance), 0, 1024),
            ("get-model-steps", wide(self.get_model_steps), 1, u32::MAX.into()),
            ("evaluation-steps", self.evaluation_steps, 1, ANY),
            ("checkpoint-steps", self.checkpoint_steps, 1, ANY),
            ("early-stop-patience", self.early_stop_patience.and_then(wide), 1, u32::MAX.into()),
        ] {
            if let Some(value) = value.filter(|value| !(least..=most).contains(value)) {
                let bound =
                    if value < least { format!("least {least}") } else { format!("most {most}") };
                return Err(Error::input(format!("--{flag} is {value}; it must be at {bound}")));
            }
        }
        let mut rates = vec![("--learning-rate".to_owned(), self.learning_rate)];
        for (name, table) in &self.tables {
            rates.push((format!("tables.{name}.learning_rate"), table.learning_rate));
            rates.push((format!("tables.{name}.weight_decay"), table.weight_decay));
        }
        for (name, rate) in rates {
            let wrong = rate.is_some_and(|rate| !(rate >= 0.0 && (rate as f32).is_finite()));
            refuse_if(wrong, &format!("{name} must be a finite number, 0 or more"))?;
        }
        refuse_if(
            self.validation_split.is_some_and(|share| !(1e-6..=1.0 - 1e-6).contains(&share)),
            "--validation-split must be a share between 0 and 1, as in 0.2 for a fifth",
        )?;
        refuse_if(
            self.clip_norm.is_some_and(|norm| !(norm > 0.0 && norm.is_finite())),
            "--clip-norm must be a finite number above 0",
        )
    }

    fn check_consistency(&self) -> Result<()> {
        let stale = self.use_async || self.sync_version_tolerance > 0;
        for (given, what) in [
            (self.use_async, "--use-async"),
            (self.sync_version_tolerance > 0, "--sync-version-tolerance"),
            (self.prefetch, "--prefetch"),
            (self.get_model_steps > 1, "--get-model-steps"),
            (self.lr_staleness_modulation, "--lr-staleness-modulation"),
            (!self.tables.is_empty(), "[tables]"),
        ] {
            let message = format!(
                "{what} needs servers, and allreduce has none; drop it, or use --distribution-strategy parameter-server"
            );
            refuse_if(given && self.is_allreduce(), &message)?;
        }
        for (given, flag) in [
            (self.lanes() > 1, "--grads-to-wait"),
            (self.sync_version_tolerance > 0, "--sync-version-tolerance"),
        ] {
            let message = format!(
                "{flag} is for synchronous jobs; drop it from the flags and the job file, or drop --use-async"
            );
            refuse_if(given && self.use_async, &message)?;
        }
        for (given, flag) in [
            (self.get_model_steps > 1, "--get-model-steps"),
            (self.lr_staleness_modulation, "--lr-staleness-modulation"),
        ] {
            let message = format!(
                "{flag} acts on stale weights, and this job has none; \
                 add --use-async or --sync-version-tolerance, or drop it"
            );
            refuse_if(given && !stale, &message)?;
        }
        refuse_if(
            self.prefetch && !self.use_async,
            "--prefetch computes on stale weights; add --use-async, or drop it",
        )?;
        refuse_if(
            self.prefetch && self.get_model_steps > 1,
            "--prefetch pulls the dense weights for every minibatch; drop it or --get-model-steps",
        )
    }

    fn check_evaluation(&self) -> Result<()> {
        refuse_if(
            self.validation_split.is_some() && !self.validation_data.0.is_empty(),
            "--validation-split and --validation-data both give data to evaluate on; drop one, \
             from the flags or the job file",
        )?;
        refuse_if(
            self.split_by.is_some() && self.validation_split.is_none(),
            "--split-by needs the share to hold out; add it, as in --validation-split 0.2",
        )?;
        for (given, flag) in [
            (self.evaluation_steps.is_some(), "--evaluation-steps"),
            (self.early_stop_patience.is_some(), "--early-stop-patience"),
            (self.monitor.is_some(), "--monitor"),
            (self.export == Some(Export::Best), "--export best"),
        ] {
            let split =
                if self.has_histories() { "--hold-out-last 1" } else { "--validation-split" };
            let message =
                format!("{flag} needs data to evaluate on; give --validation-data or {split}");
            refuse_if(given && !self.has_validation(), &message)?;
        }
        Ok(())
    }
}
