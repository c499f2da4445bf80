//! Every job setting, declared once for the flag, the TOML key and the default.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::values::*;
use crate::{Error, Optimizer, Params, Result, Schedule, unknown_name};

/// `name: type in Settings [= default], flag(type on the command line, clap attributes…)`.
macro_rules! settings {
    (@default) => { Default::default() };
    (@default $value:expr) => { $value };
    ($($heading:literal {$(
        $(#[doc = $doc:literal])+
        $name:ident: $type:ty $(= $default:expr)?, flag($flag:ty, $($attribute:tt)*);
    )*})*) => {
        /// The job flags of a command line.
        #[derive(Clone, Debug, Default, clap::Args)]
        pub struct JobFlags {
            $($(
                $(#[doc = $doc])+
                #[arg(long, help_heading = $heading, allow_negative_numbers = true, $($attribute)*)]
                pub $name: Option<$flag>,
            )*)*
            /// The model's own parameters, as 'dim=16,hidden=[256,128]'; may be repeated
            #[arg(long, help_heading = "Model", value_name = "KEY=VALUE,…")]
            pub model_params: Vec<Params>,
        }

        /// Every setting of a job.
        #[derive(Clone, Debug, Serialize, Deserialize)]
        // What an earlier release stored lacks the later keys.
        #[serde(default)]
        pub struct Settings {
            $($( $(#[doc = $doc])+ pub $name: $type, )*)*
            /// The model's own parameters.
            pub model_params: Params,
            /// The `[features.NAME]` tables. A name may be a list or a range.
            pub features: BTreeMap<String, FeatureSettings>,
            /// The `[tables.NAME]` tables.
            pub tables: BTreeMap<String, TableSettings>,
        }

        impl Default for Settings {
            fn default() -> Self {
                Self {
                    $($( $name: settings!(@default $($default)?), )*)*
                    model_params: Params::default(),
                    features: BTreeMap::new(),
                    tables: BTreeMap::new(),
                }
            }
        }

        impl Settings {
            pub(super) fn overlay(&mut self, flags: JobFlags) {
                $($( if let Some(value) = flags.$name { self.$name = value.into(); } )*)*
                flags.model_params.into_iter().for_each(|params| self.model_params.merge(params));
            }

            pub(super) fn set(&mut self, key: &str, value: toml::Value) -> Result<()> {
                match key {
                    $($( stringify!($name) => self.$name = typed(key, value)?, )*)*
                    "model_params" => self.model_params = typed(key, value)?,
                    "features" => self.features = typed(key, value)?,
                    "tables" => self.tables = typed(key, value)?,
                    _ => {
                        let keys = [$($(stringify!($name),)*)* "model_params", "features", "tables"];
                        return Err(unknown_name("key", key, keys));
                    }
                }
                Ok(())
            }
        }
    };
}

fn typed<T: DeserializeOwned>(key: &str, value: toml::Value) -> Result<T> {
    value.try_into().map_err(|e: toml::de::Error| {
        let plain = [
            ("\n", " "),
            ("u32", "a whole number"),
            ("u64", "a whole number"),
            ("f64", "a number"),
        ];
        let why = plain
            .iter()
            .fold(e.to_string().trim().to_owned(), |why, (from, to)| why.replace(from, to));
        Error::input(format!("bad value for `{key}`: {why}"))
    })
}

/// The flags that may stand without a value.
pub(super) const SWITCHES: [&str; 5] =
    ["--shuffle", "--use-async", "--prefetch", "--lr-staleness-modulation", "--allow-partial-init"];

settings! {
    "Job" {
        /// Where logs, checkpoints and the model go; a job already there is resumed [default: jobs/NAME-TIME-PID]
        job_dir: Option<PathBuf>, flag(PathBuf, value_name = "DIR");
        /// The job's name [default: the job file's]
        job_name: String = "job".into(), flag(String, value_name = "NAME");
        /// Seeds the shuffle, the first weights and dropout [default: 0]
        seed: u64, flag(u64, value_name = "N");
        /// Checkpoint and fail the job after this long, as in 90s or 2h
        timeout: Option<Span>, flag(Span, value_name = "TIME");
        /// How much the processes log [default: info]
        log_level: LogLevel, flag(LogLevel, value_name = "LEVEL");
    }
    "Model" {
        /// A worker program that holds your own models [default: gradhive-worker]
        model_zoo: Option<PathBuf>, flag(PathBuf, value_name = "PROGRAM");
        /// The model; the built-in ones are lr, wide_deep, deepfm and cnn
        model_def: String, flag(String, value_name = "NAME");
        /// sgd, adam, adamw, amsgrad, adagrad, rmsprop or ftrl, as name or name(key=value,…)
        optimizer: Option<Optimizer>, flag(Optimizer, value_name = "NAME");
        /// The rate of every optimizer [default: the optimizer's]
        learning_rate: Option<f64>, flag(f64, value_name = "RATE");
        /// constant, piecewise, warmup, cosine or plateau, as name or name(key=value,…)
        learning_rate_scheduler: Option<Schedule>, flag(Schedule, value_name = "NAME");
        /// Scale each minibatch's gradient down to this L2 norm
        clip_norm: Option<f64>, flag(f64, value_name = "NORM");
        /// auto, cpu, cuda or cuda:N [default: auto]
        device: Device, flag(Device, value_name = "DEVICE");
        /// bf16 runs matrix products and convolutions under autocast [default: float32]
        compute_precision: Precision, flag(Precision, value_name = "TYPE");
        /// Compute threads in each worker [default: 1]
        worker_threads: u32 = 1, flag(u32, value_name = "N");
    }
    "Data" {
        /// Files or folders to train on, comma-separated: CSV, TSV, libsvm or IDX, plain or gzipped
        training_data: PathList, flag(PathList, value_name = "PATHS");
        /// Files or folders to evaluate on
        validation_data: PathList, flag(PathList, value_name = "PATHS");
        /// The columns of files that have no header; C1..C26 is a range
        column_names: NameList, flag(NameList, value_name = "NAMES");
        /// The column to predict [default: the one called label, target or y]
        label: Option<String>, flag(String, value_name = "COLUMN");
        /// What the label is [default: inferred]
        label_type: Option<LabelType>, flag(LabelType, value_name = "TYPE");
        /// The value of a binary label that counts as 1 [default: inferred]
        positive_label: Option<String>, flag(String, value_name = "VALUE");
        /// A column of sample weights
        weight: Option<String>, flag(String, value_name = "COLUMN");
        /// Columns of numbers [default: inferred, if neither list is given]
        dense_features: NameList, flag(NameList, value_name = "COLUMNS");
        /// Columns of categories or ids
        sparse_features: NameList, flag(NameList, value_name = "COLUMNS");
        /// Shuffle the records anew in each epoch [default: true]
        shuffle: bool = true, flag(bool, value_name = "BOOL");
        /// Records in a minibatch [default: 256]
        minibatch_size: u32 = 256, flag(u32, value_name = "N");
        /// Passes over the data [default: 1]
        num_epochs: u32 = 1, flag(u32, value_name = "N");
        /// Stop after this many steps, if the epochs haven't ended
        max_steps: Option<u64>, flag(u64, value_name = "N");
        /// Records in an asynchronous task [default: chosen from the data]
        records_per_task: Option<u64>, flag(u64, value_name = "N");
    }
    "Cluster" {
        /// Worker processes [default: 1]
        num_workers: u32 = 1, flag(u32, value_name = "N");
        /// Wait for this many workers before the first step [default: 1]
        min_workers: u32 = 1, flag(u32, value_name = "N");
        /// Server processes [default: 1]
        num_ps_pods: u32 = 1, flag(u32, value_name = "N");
        /// How gradients are exchanged [default: parameter-server]
        distribution_strategy: Strategy, flag(Strategy, value_name = "NAME");
        /// Who starts the servers and workers [default: local; none for gradhive-master]
        launcher: Option<Launcher>, flag(Launcher, value_name = "NAME");
        /// bf16 halves the traffic of weights and gradients in training [default: float32]
        wire_precision: Precision, flag(Precision, value_name = "TYPE");
        /// Relaunch a process this many times between one checkpoint and the next [default: 10]
        max_relaunches: u32 = 10, flag(u32, value_name = "N");
    }
    "Consistency" {
        /// Apply each gradient as it arrives
        use_async: bool, flag(bool, value_name = "BOOL");
        /// Push and pull while computing, on weights one minibatch older; needs --use-async
        prefetch: bool, flag(bool, value_name = "BOOL");
        /// Minibatches in a synchronous step [default: the number of workers]
        grads_to_wait: Option<u32>, flag(u32, value_name = "N");
        /// Steps that a synchronous worker may run ahead of the servers [default: 0]
        sync_version_tolerance: u32, flag(u32, value_name = "N");
        /// Divide the learning rate by each gradient's staleness
        lr_staleness_modulation: bool, flag(bool, value_name = "BOOL");
        /// Pull the dense weights once in this many minibatches [default: 1]
        get_model_steps: u32 = 1, flag(u32, value_name = "N");
    }
    "Checkpoints" {
        /// Checkpoint this often, as well as after each epoch [default: 5m]
        checkpoint_interval: Span = Span(Duration::from_secs(300)), flag(Span, value_name = "TIME");
        /// Also checkpoint every N steps
        checkpoint_steps: Option<u64>, flag(u64, value_name = "N");
        /// Keep this many of the latest checkpoints, and the best; 0 keeps all [default: 3]
        keep_checkpoint_max: u32 = 3, flag(u32, value_name = "N");
        /// Start from the weights of this job folder, checkpoint or export
        checkpoint_dir_for_init: Option<PathBuf>, flag(PathBuf, value_name = "DIR");
        /// Let that start leave out what doesn't match the model
        allow_partial_init: bool, flag(bool, value_name = "BOOL");
    }
    "Evaluation" {
        /// Evaluate every N steps [default: every epoch]
        evaluation_steps: Option<u64>, flag(u64, value_name = "N");
        /// The metrics to report: auc, logloss, accuracy, mae, rmse [default: the model's]
        metrics: NameList, flag(NameList, value_name = "NAMES");
        /// The metric that picks the best model and finds plateaus [default: the first]
        monitor: Option<String>, flag(String, value_name = "METRIC");
        /// Stop after N evaluations in a row with no improvement
        early_stop_patience: Option<u32>, flag(u32, value_name = "N");
        /// The weights to export [default: best, if there is validation data]
        export: Option<Export>, flag(Export, value_name = "WHICH");
    }
}
