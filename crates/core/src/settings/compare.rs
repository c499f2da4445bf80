//! Whether a command describes the job that a folder already holds.

use serde_json::{Map, Value};

use super::Settings;
use super::keys::KEYS;

/// Settings that don't change what is learnt, and so may differ when a job is resumed. Nor do
/// those of Kubernetes and of monitoring.
const FREE: [&str; 27] = [
    "job_dir",
    "job_name",
    "timeout",
    "log_level",
    "log_format",
    // A plugin may have moved. Its code, and the model that it builds, are compared instead.
    "model_zoo",
    "allow_changed_code",
    "device",
    "records_per_task",
    "max_bad_records",
    "num_workers",
    "min_workers",
    "num_ps_pods",
    "ps_replicas",
    "launcher",
    "max_relaunches",
    "distribution_strategy",
    "checkpoint_steps",
    "checkpoint_interval",
    "checkpoint_increments",
    "keep_checkpoint_max",
    "kafka_config",
    "skip_deleted_records",
    "idle_timeout",
    "publish_interval",
    "publish_guard",
    "metrics_window",
];

impl Settings {
    /// The settings that decide what is learnt, by key.
    pub fn essentials(&self) -> Map<String, Value> {
        let Ok(Value::Object(mut all)) = serde_json::to_value(self) else { return Map::new() };
        let is_under = |key: &str, heading| KEYS.contains(&(heading, key));
        all.retain(|key, _| {
            !(FREE.contains(&key.as_str())
                // A stream that has met too many can only go on with a higher limit.
                || (key == "max_bad_records" && self.is_stream())
                || is_under(key, "Kubernetes")
                || is_under(key, "Monitoring"))
        });
        all
    }

    /// Keeps the optimizers' defaults of a job that an `earlier` release began.
    pub fn keep_optimizer_defaults_of(&mut self, earlier: &Self) {
        let tables = self.tables.iter_mut().filter_map(|(name, own)| {
            Some((&mut own.optimizer, &earlier.tables.get(name)?.optimizer))
        });
        for pair in tables.chain([(&mut self.optimizer, &earlier.optimizer)]) {
            if let (Some(own), Some(old)) = pair {
                own.keep_defaults_of(old);
            }
        }
    }

    /// Each setting that keeps this from being the job `earlier`, in words. A job may be made longer.
    pub fn differences_from(&self, earlier: &Self) -> Vec<String> {
        let (now, before) = (self.essentials(), earlier.essentials());
        let shown = |value: &Value| match value {
            Value::Null => "unset".to_owned(),
            other => other.to_string(),
        };
        let has_grown = |key: &str| match key {
            "num_epochs" => self.num_epochs > earlier.num_epochs,
            "max_steps" => {
                self.max_steps.unwrap_or(u64::MAX) > earlier.max_steps.unwrap_or(u64::MAX)
            }
            _ => false,
        };
        let pairs = now.iter().filter_map(|(key, now)| Some((key, before.get(key)?, now)));
        pairs
            .filter(|(key, before, now)| before != now && !has_grown(key))
            .map(|(key, before, now)| {
                format!("{key} was {} and is now {}", shown(before), shown(now))
            })
            .collect()
    }

    /// Whether this allows more steps than `earlier` did.
    pub fn is_longer_than(&self, earlier: &Self) -> bool {
        self.num_epochs > earlier.num_epochs
            || self.max_steps.unwrap_or(u64::MAX) > earlier.max_steps.unwrap_or(u64::MAX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_may_get_other_machines_and_more_epochs_but_nothing_else() {
        let earlier = Settings { num_epochs: Some(3), max_steps: Some(9), ..Settings::default() };
        let larger =
            Settings { num_epochs: Some(4), max_steps: None, num_ps_pods: 5, ..earlier.clone() };
        assert!(larger.differences_from(&earlier).is_empty() && larger.is_longer_than(&earlier));

        let other = Settings { num_epochs: Some(2), learning_rate: Some(0.5), ..earlier.clone() };
        assert_eq!(
            other.differences_from(&earlier),
            ["learning_rate was unset and is now 0.5", "num_epochs was 3 and is now 2"]
        );
    }
}
