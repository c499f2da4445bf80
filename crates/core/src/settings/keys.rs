//! Every job setting, declared once for the flag, the TOML key and the default.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::sections::*;
use super::stream::{BadRecordLimit, StartFrom};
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
            /// The `[labels.NAME]` tables.
            #[serde(skip_serializing_if = "BTreeMap::is_empty")]
            pub labels: BTreeMap<String, LabelSettings>,
            /// The `[tables.NAME]` tables.
            pub tables: BTreeMap<String, TableSettings>,
            /// Whether a flag or a key gave `num_ps_pods`. If not, it follows the strategy.
            #[serde(skip)]
            pub has_given_servers: bool,
            /// The version of each Delta table that the job reads, by its folder. `data.json` keeps them.
            #[serde(skip)]
            pub table_versions: BTreeMap<PathBuf, u64>,
        }

        impl Default for Settings {
            fn default() -> Self {
                Self {
                    $($( $name: settings!(@default $($default)?), )*)*
                    model_params: Params::default(),
                    features: BTreeMap::new(),
                    labels: BTreeMap::new(),
                    tables: BTreeMap::new(),
                    has_given_servers: false,
                    table_versions: BTreeMap::new(),
                }
            }
        }

        /// Each key, after the heading that it has in `--help`.
        pub(super) const KEYS: &[(&str, &str)] = &[$($(($heading, stringify!($name)),)*)*];

        impl Settings {
            pub(super) fn overlay(&mut self, flags: JobFlags) {
                self.has_given_servers |= flags.num_ps_pods.is_some();
                $($( if let Some(value) = flags.$name { self.$name = value.into(); } )*)*
                flags.model_params.into_iter().for_each(|params| self.model_params.merge(params));
            }

            pub(super) fn set(&mut self, key: &str, value: toml::Value) -> Result<()> {
                self.has_given_servers |= key == "num_ps_pods";
                match key {
                    $($( stringify!($name) => self.$name = typed(key, value)?, )*)*
                    "model_params" => self.model_params = typed(key, value)?,
                    "features" => self.features = typed(key, value)?,
                    "labels" if !value.is_table() => {
                        return Err(Error::input("`labels` holds [labels.NAME] tables; name the columns in `label`"));
                    }
                    "labels" => self.labels = typed(key, value)?,
                    "tables" => self.tables = typed(key, value)?,
                    _ => {
                        let keys = [$($(stringify!($name),)*)* "model_params", "features", "labels", "tables"];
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
            ("a nonzero u32", "a whole number above 0"),
            ("a nonzero u16", "a whole number from 1 to 65535"),
            ("u16", "a whole number from 0 to 65535"),
            ("u32", "a whole number"),
            ("u64", "a whole number"),
            ("f64", "a number"),
            ("invalid type: unit variant, expected string only", "expected a name in quotes"),
        ];
        let why = plain
            .iter()
            .fold(e.to_string().trim().to_owned(), |why, (from, to)| why.replace(from, to));
        Error::input(format!("bad value for `{key}`: {why}"))
    })
}

/// The flags that may stand without a value.
pub(super) const SWITCHES: [&str; 12] = [
    "--include-seen",
    "--watch",
    "--skip-deleted-records",
    "--dashboard",
    "--tensorboard",
    "--shuffle",
    "--use-async",
    "--prefetch",
    "--lr-staleness-modulation",
    "--allow-partial-init",
    "--allow-changed-code",
    "--trust-code",
];

settings! {
    "Job" {
        /// The folder, or s3:// or hdfs:// URL, for logs, checkpoints and the model; a job already there is resumed [default: jobs/NAME-TIME-PID]
        job_dir: Option<PathBuf>, flag(PathBuf, value_name = "DIR");
        /// The job's name [default: the job file's]
        job_name: String = "job".into(), flag(String, value_name = "NAME");
        /// Seeds the shuffle, the first weights and dropout [default: 0]
        seed: u64, flag(u64, value_name = "N");
        /// Checkpoint and fail the job after this long, as in 90s or 2h
        timeout: Option<Span>, flag(Span, value_name = "TIME");
        /// How much the processes log [default: info]
        log_level: LogLevel, flag(LogLevel, value_name = "LEVEL");
        /// json makes each line of the logs and of standard error an object [default: text]
        log_format: LogFormat, flag(LogFormat, value_name = "FORMAT");
    }
    "Model" {
        /// Your own models: a folder of Python modules, a crate, or its built program [default: the built-in ones]
        model_zoo: Option<PathBuf>, flag(PathBuf, value_name = "DIR");
        /// The model: lr, wide_deep, dnn, fm, deepfm, dcn_v2, xdeepfm, final_mlp, dlrm, din, mmoe, two_tower, sasrec, cnn, resnet, mobilenet_v2, or a plugin's: NAME in Rust, module.Class in Python
        model_def: String, flag(String, value_name = "NAME");
        /// Resume a job although its plugin's code has changed
        allow_changed_code: bool, flag(bool, value_name = "BOOL");
        /// One of the model's named losses [default: its `loss`]
        loss: Option<String>, flag(String, value_name = "NAME");
        /// sgd, adam, adamw, amsgrad, adagrad, rowwise_adagrad, rmsprop or ftrl, as name or name(key=value,…)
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
        /// Files, folders, globs, or s3:// or hdfs:// URLs to train on, comma-separated; or a topic, as kafka://HOST:PORT/TOPIC
        training_data: PathList, flag(PathList, value_name = "PATHS");
        /// The same, to evaluate on
        validation_data: PathList, flag(PathList, value_name = "PATHS");
        /// Hold out this share of the training data to evaluate on, as in 0.2
        validation_split: Option<f64>, flag(f64, value_name = "SHARE");
        /// A column of times: hold out the latest records [default: records drawn at random]
        split_by: Option<String>, flag(String, value_name = "COLUMN");
        /// A plugin's reader for those files: NAME in Rust, module.function in Python
        data_reader: Option<String>, flag(String, value_name = "NAME");
        /// The columns of files that have no header; C1..C26 is a range
        column_names: NameList, flag(NameList, value_name = "NAMES");
        /// The encoding of text files, such as windows-1252 or shift_jis [default: UTF-8]
        encoding: Option<String>, flag(String, value_name = "NAME");
        /// Whether 1.234 has a decimal point, or 1,234 a decimal comma [default: as each file shows]
        decimal_mark: Option<DecimalMark>, flag(DecimalMark, value_name = "MARK");
        /// Whether 01/02/2026 has the day or the month first [default: as each file shows]
        date_order: Option<DateOrder>, flag(DateOrder, value_name = "ORDER");
        /// The column to predict, or several [default: the one called label, target or y]
        label: Option<LabelNames>, flag(LabelNames, value_name = "COLUMNS");
        /// What the label is [default: inferred]
        label_type: Option<LabelType>, flag(LabelType, value_name = "TYPE");
        /// The value of a binary label that counts as 1, where the two values don't say
        positive_label: Option<String>, flag(String, value_name = "VALUE");
        /// A column of sample weights
        weight: Option<String>, flag(String, value_name = "COLUMN");
        /// The column, such as a user's id, whose values make the groups of gauc and recall@K
        group: Option<String>, flag(String, value_name = "COLUMN");
        /// Columns of numbers [default: inferred, if neither list is given]
        dense_features: NameList, flag(NameList, value_name = "COLUMNS");
        /// Columns of categories or ids
        sparse_features: NameList, flag(NameList, value_name = "COLUMNS");
        /// Shuffle the records anew in each epoch [default: true]
        shuffle: bool = true, flag(bool, value_name = "BOOL");
        /// Records that the shuffle reads together [default: chosen from the data]
        shuffle_block_records: Option<u32>, flag(u32, value_name = "N");
        /// Skip and report up to this many malformed records, or in a stream a share such as 0.1% [default: 0]
        max_bad_records: BadRecordLimit, flag(BadRecordLimit, value_name = "N");
        /// Records in a minibatch [default: 256 divided by --grads-to-wait, or with --use-async by --num-workers; for retrieval, chosen from the data]
        minibatch_size: Option<u32>, flag(u32, value_name = "N");
        /// Passes over the data [default: 1, or for retrieval chosen from the data]
        num_epochs: Option<u32>, flag(u32, value_name = "N");
        /// Stop after this many steps, if the epochs haven't ended
        max_steps: Option<u64>, flag(u64, value_name = "N");
        /// Records in an asynchronous task [default: chosen from the data]
        records_per_task: Option<u64>, flag(u64, value_name = "N");
    }
    "Retrieval" {
        /// The columns that a plugin's model recommends by: user=COLUMN,item=COLUMNS, and for histories also time=COLUMN
        events: Option<Params>, flag(Params, value_name = "KEY=VALUE,…");
        /// Files with the items that may be recommended, one in each row [default: those of the training data]
        candidates: PathList, flag(PathList, value_name = "PATHS");
        /// Hold out each user's last N events to evaluate on
        hold_out_last: Option<u32>, flag(u32, value_name = "N");
        /// Let items that a user has seen be recommended again
        include_seen: bool, flag(bool, value_name = "BOOL");
    }
    "Streams" {
        /// Go on training on the files that arrive in --training-data, each once
        watch: bool, flag(bool, value_name = "BOOL");
        /// Where a new job begins: earliest or latest, or in a topic also committed or a time in UTC [default: earliest]
        start_from: Option<StartFrom>, flag(StartFrom, value_name = "WHERE");
        /// A file of librdkafka's properties, one KEY=VALUE on each line, as for TLS and SASL
        kafka_config: Option<PathBuf>, flag(PathBuf, value_name = "FILE");
        /// Go on although records were deleted before the job had trained on them
        skip_deleted_records: bool, flag(bool, value_name = "BOOL");
        /// Export the model and succeed once no record has come for this long [default: never]
        idle_timeout: Option<Span>, flag(Span, value_name = "TIME");
        /// How often what has changed is published for `gradhive serve --follow` [default: 1s]
        publish_interval: Option<Span>, flag(Span, value_name = "TIME");
        /// Stop publishing if the loss jumps to this many times its recent highest; 0 never does [default: 1.5]
        publish_guard: Option<f64>, flag(f64, value_name = "FACTOR");
        /// The metrics are of this many records, the latest [default: 50000]
        metrics_window: Option<u64>, flag(u64, value_name = "N");
        /// Train on the same records in the same steps as the job in this folder did
        replay: Option<PathBuf>, flag(PathBuf, value_name = "DIR");
    }
    "Cluster" {
        /// Worker processes [default: 1]
        num_workers: u32 = 1, flag(u32, value_name = "N");
        /// Wait for this many workers before the first step [default: 1]
        min_workers: u32 = 1, flag(u32, value_name = "N");
        /// Server processes [default: 1, or 0 with allreduce]
        num_ps_pods: u32 = 1, flag(u32, value_name = "N");
        /// Copies of each shard, on different servers. With 2 or more, a lost server costs no steps [default: 1]
        ps_replicas: u32 = 1, flag(u32, value_name = "N");
        /// How gradients are exchanged: through servers, or for a model with no tables, among the workers [default: parameter-server]
        distribution_strategy: Strategy, flag(Strategy, value_name = "NAME");
        /// Who starts the servers and workers [default: local; none for gradhive-master]
        launcher: Option<Launcher>, flag(Launcher, value_name = "NAME");
        /// bf16 halves the traffic of weights and gradients in training, and int8 nearly quarters it [default: float32]
        wire_precision: WirePrecision, flag(WirePrecision, value_name = "TYPE");
        /// Relaunch a process this many times between one checkpoint and the next [default: 10]
        max_relaunches: u32 = 10, flag(u32, value_name = "N");
    }
    "Kubernetes" {
        /// The namespace [default: the context's]
        namespace: Option<String>, flag(String, short, value_name = "NAME");
        /// The kubeconfig's context [default: its current one]
        kube_context: Option<String>, flag(String, value_name = "NAME");
        /// The image of the master and the servers
        image_name: Option<String>, flag(String, value_name = "IMAGE");
        /// The image of the workers [default: --image-name]
        worker_image_name: Option<String>, flag(String, value_name = "IMAGE");
        /// When nodes pull the images [default: Kubernetes']
        image_pull_policy: Option<PullPolicy>, flag(PullPolicy, value_name = "WHEN");
        /// Mounted in every pod: claim_name=NAME or host_path=DIR, and mount_path=DIR; several with ; between
        volume: Option<String>, flag(String, value_name = "KEY=VALUE,…");
        /// What the master's pod asks for, as in cpu=1,memory=1Gi
        master_resource_request: Option<String>, flag(String, value_name = "KEY=VALUE,…");
        /// The most that the master's pod may use
        master_resource_limit: Option<String>, flag(String, value_name = "KEY=VALUE,…");
        /// The PriorityClass of the master's pod
        master_pod_priority: Option<String>, flag(String, value_name = "CLASS");
        /// A YAML file with the rest of the master's pod
        master_pod_template: Option<PathBuf>, flag(PathBuf, value_name = "FILE");
        /// What a server's pod asks for, as in cpu=4,memory=16Gi
        ps_resource_request: Option<String>, flag(String, value_name = "KEY=VALUE,…");
        /// The most that a server's pod may use
        ps_resource_limit: Option<String>, flag(String, value_name = "KEY=VALUE,…");
        /// The PriorityClass of a server's pod
        ps_pod_priority: Option<String>, flag(String, value_name = "CLASS");
        /// A YAML file with the rest of a server's pod
        ps_pod_template: Option<PathBuf>, flag(PathBuf, value_name = "FILE");
        /// What a worker's pod asks for, as in cpu=2,memory=4Gi,gpu=1
        worker_resource_request: Option<String>, flag(String, value_name = "KEY=VALUE,…");
        /// The most that a worker's pod may use
        worker_resource_limit: Option<String>, flag(String, value_name = "KEY=VALUE,…");
        /// The PriorityClass of a worker's pod
        worker_pod_priority: Option<String>, flag(String, value_name = "CLASS");
        /// A YAML file with the rest of a worker's pod
        worker_pod_template: Option<PathBuf>, flag(PathBuf, value_name = "FILE");
    }
    "Consistency" {
        /// Apply each gradient as it arrives
        use_async: bool, flag(bool, value_name = "BOOL");
        /// Push and pull while computing, on weights one minibatch older; needs --use-async
        prefetch: bool, flag(bool, value_name = "BOOL");
        /// Minibatches in a synchronous step [default: the number of workers, but at most 32 without --minibatch-size]
        grads_to_wait: Option<u32>, flag(u32, value_name = "N");
        /// Steps that a synchronous worker may run ahead of the servers [default: 0]
        sync_version_tolerance: u32, flag(u32, value_name = "N");
        /// Divide the learning rate by each gradient's staleness
        lr_staleness_modulation: bool, flag(bool, value_name = "BOOL");
        /// Pull the dense weights once in this many minibatches [default: 1]
        get_model_steps: u32 = 1, flag(u32, value_name = "N");
    }
    "Checkpoints" {
        /// Checkpoint this often, as well as after each epoch [default: as often as 2% of the time allows, from 10s to 5m]
        checkpoint_interval: Option<Span>, flag(Span, value_name = "TIME");
        /// Also checkpoint every N steps
        checkpoint_steps: Option<u64>, flag(u64, value_name = "N");
        /// Let up to N checkpoints in a row hold only the rows that changed; 0 writes each one whole [default: 32]
        checkpoint_increments: u32 = 32, flag(u32, value_name = "N");
        /// Keep this many of the latest checkpoints, the best, and any that they build on; 0 keeps all [default: 3]
        keep_checkpoint_max: u32 = 3, flag(u32, value_name = "N");
        /// Start from the weights of this job folder, checkpoint or export
        checkpoint_dir_for_init: Option<PathBuf>, flag(PathBuf, value_name = "DIR");
        /// Let that start leave out what doesn't match the model
        allow_partial_init: bool, flag(bool, value_name = "BOOL");
    }
    "Evaluation" {
        /// Evaluate every N steps [default: every epoch]
        evaluation_steps: Option<u64>, flag(u64, value_name = "N");
        /// The metrics to report: auc, logloss, accuracy, calibration, mae, rmse, gauc, recall@K, ndcg@K, hit@K, or a plugin's [default: the model's]
        metrics: NameList, flag(NameList, value_name = "NAMES");
        /// One of the model's named sets of metrics; --metrics adds to it
        eval_metrics_fn: Option<String>, flag(String, value_name = "NAME");
        /// The metric that picks the best model and finds plateaus [default: the first]
        monitor: Option<String>, flag(String, value_name = "METRIC");
        /// Stop after N evaluations in a row with no improvement
        early_stop_patience: Option<u32>, flag(u32, value_name = "N");
        /// The weights to export [default: best, if there is validation data]
        export: Option<Export>, flag(Export, value_name = "WHICH");
    }
    "Monitoring" {
        /// Serve the job's live page from the master [default: true]
        dashboard: bool = true, flag(bool, value_name = "BOOL");
        /// The page's port [default: any free one]
        dashboard_port: u16, flag(u16, value_name = "PORT");
        /// The page's address. It is plain HTTP, wherever it listens [default: 127.0.0.1]
        dashboard_host: IpAddr = Ipv4Addr::LOCALHOST.into(), flag(IpAddr, value_name = "IP");
        /// Serve Prometheus /metrics from every process: on this port from the master and from each pod. Locally, 0 takes any
        metrics_port: Option<u16>, flag(u16, value_name = "PORT");
        /// Their address. They need no token [default: 127.0.0.1, or in a pod every one]
        metrics_host: Option<IpAddr>, flag(IpAddr, value_name = "IP");
        /// The folder, or s3:// or hdfs:// URL, for TensorBoard's event files [default: tensorboard/ in --job-dir]
        tensorboard_dir: Option<PathBuf>, flag(PathBuf, value_name = "DIR");
        /// Run TensorBoard beside the job
        tensorboard: bool, flag(bool, value_name = "BOOL");
        /// Its port, on loopback; 0 takes any [default: 6006]
        tensorboard_port: u16 = 6006, flag(u16, value_name = "PORT");
        /// Keep it for this long after the job [default: 1m]
        tensorboard_linger: Span = Span(Duration::from_secs(60)), flag(Span, value_name = "TIME");
    }
}
