//! The I/O that a coordinator asks for, and the answer that it expects to each kind.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use gradhive_core::settings::Settings;
use gradhive_core::stream::{Arrival, Offsets, Page, PageId, StreamOp};
use gradhive_core::{Applied, Generation, Holder, Placement, Plan, ShardRef, StepSet, Task};
use gradhive_model::Schema;
use gradhive_model::metrics::{FixedMetric, Metric};
use gradhive_model::spec::{FillRound, ModelSpec, ShardConfig};
use gradhive_model::warm_start::Reshaping;
use gradhive_storage::{
    ChainSize, CheckpointId, Code, CodeRecord, Contents, Hold, Manifest, MetricsLine, Publication,
    Retention, ShardFile, WrittenFile,
};

use crate::journal::Journal;

/// Ties an answer to its request. The calls that go to all servers at once share a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RequestId {
    /// Never reused by one coordinator.
    pub number: u64,
    /// Counts the requests with that number.
    pub part: usize,
}

/// One piece of I/O.
#[derive(Clone, Debug)]
pub enum Request {
    /// A call to a process that holds a shard, about this one. It is safe to repeat, and is retried
    /// until it is answered or cancelled.
    Call(ShardRef, Holder, Call),
    /// An operation on the job's folder. These run one at a time, in the order that they were sent.
    Store(StoreOp),
    /// Work that may take minutes, and runs beside everything else.
    Bulk(Bulk),
    /// An operation on the job's stream. These too run one at a time, in order. Gives [`Answer::Arrival`].
    Stream(StreamOp),
}

/// A call to a server, or to a worker's copy of the model. `server.proto` has the details of each.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Call {
    /// Move to the call's generation, with the copies that you made in generation `moved_in` if you have
    /// yet to use them, and say what you hold. Gives [`Answer::Holding`].
    Adopt { moved_in: Generation, keeps_checkpoint: bool },
    /// Make a round of copying. Gives [`Answer::Found`] once it is done, or after a moment.
    Fill(Box<FillRound>),
    /// Drop what earlier generations loaded, and start with an empty shard.
    Load(Box<ShardConfig>),
    /// Read the checkpoint in `folder`. Gives [`Answer::Restore`].
    Restore { folder: PathBuf, reshapings: Vec<Reshaping> },
    /// Train together with the other copies in `placement`, as the one of `rank`. With `copy`, first
    /// take the primary's weights.
    Regroup { placement: Placement, rank: u32, copy: bool },
    /// Allow steps below `limit`, with this factor on the learning rate.
    Advance { limit: u64, rate_scale: f64 },
    /// Say how far you are, once at `await_version` or after a moment. Gives [`Answer::Observation`].
    Observe { await_version: u64 },
    /// Say how large your file would be, whole and as an increment of `parent`. Gives [`Answer::Size`].
    Measure { parent: PathBuf },
    /// Apply no more steps, in the pause of this number. Gives [`Answer::Applied`].
    Pause { serial: u64 },
    /// While paused, catch up with the `steps` that other servers have. Gives [`Answer::Applied`].
    Align { serial: u64, steps: StepSet },
    /// Start writing to `folder`, if there is one, and end the pause unless told to stay in it. With a
    /// `parent`, write only what has changed since that checkpoint.
    Save { serial: u64, folder: Option<PathBuf>, parent: Option<PathBuf>, stay_paused: bool },
    /// Describe your file in `folder`, if it is written within a moment. Gives [`Answer::Saved`].
    Saved { folder: PathBuf },
    /// Start writing what has changed to `file`, if there is one, and count the changes from now on if
    /// told to. No step may be under way. Gives [`Answer::Written`], which has the file once a repeat finds it stored.
    Publish { serial: u64, tracks: bool, file: Option<PathBuf> },
}

/// An operation on the job's folder, or a quick read of a saved model.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "each variant's comment covers its fields")]
pub enum StoreOp {
    /// Claim the next generation. Gives [`Answer::Generation`].
    ClaimGeneration,
    /// Write the journal.
    WriteJournal(Box<Journal>),
    /// Write `job.toml`.
    WriteSettings(Box<Settings>),
    /// Write `code.json`.
    WriteCode(Box<CodeRecord>),
    /// Add a line to `metrics.jsonl`.
    AddMetrics(Vec<MetricsLine>),
    /// Make the folder agree with servers that are at `version`: drop later lines of `metrics.jsonl`,
    /// and unfinished checkpoints but the one `in_progress`. Gives [`Answer::Rewound`].
    Rewind { version: u64, judged_version: u64, in_progress: Option<CheckpointId> },
    /// Gives [`Answer::Checkpoints`].
    ListCheckpoints,
    /// Read a checkpoint's manifest. Gives [`Answer::Opened`].
    OpenCheckpoint(CheckpointId),
    /// Gives [`Answer::Chain`].
    MeasureChain(CheckpointId),
    /// Move a damaged checkpoint out of the way. Gives [`Answer::Path`].
    SetAside(CheckpointId),
    /// Make the folder that the servers will write to.
    BeginCheckpoint(CheckpointId),
    /// Write the manifest that makes a checkpoint complete. Gives [`Answer::Found`]: whether the chain
    /// that it builds on is still there, without which nothing is written.
    CommitCheckpoint {
        id: CheckpointId,
        parent: Option<CheckpointId>,
        contents: Box<Contents>,
        files: Vec<ShardFile>,
    },
    /// Remove the checkpoints that are no longer needed. A stream keeps those that it has published too.
    /// Gives [`Answer::Checkpoints`].
    Prune { retention: Retention, keeps_served: bool },
    /// Open the model that the job scores, or else starts from. Gives [`Answer::Source`].
    OpenSource { path: PathBuf, to_train: bool },
    /// Make the files of the last [`Bulk::Export`] the job's export.
    PublishExport(Box<Manifest>),
    /// Whether the folder has a sound export of this version. Gives [`Answer::Found`].
    VerifyExport(u64),
    /// Write segments that are leaving the journal.
    WritePage(PageId, Box<Page>),
    /// Make the folder that the servers will write change sets to. Gives [`Answer::Served`].
    PreparePublished,
    /// Write `published/latest.json`, and if it `prunes`, remove the change sets that it no longer lists.
    Publish { publication: Publication, prunes: bool },
    /// Gives [`Answer::Hold`].
    ReadHold,
    /// Stop the publishing, unless that has been done.
    WriteHold(Hold),
    /// Cut down a stream's metrics, if they have grown too long.
    ThinMetrics,
}

/// Work that reads the data, or moves a whole model.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Bulk {
    /// Index the data, and publish it to workers. Gives [`Answer::Data`].
    ReadData,
    /// Find those that can't vary on the validation data. Gives [`Answer::FixedMetrics`].
    CheckMetrics(Vec<Metric>),
    /// Say in words which rows a task reads. Gives [`Answer::Text`].
    DescribeTask(Task),
    /// Write the weights of the export in `folder` to servers that were loaded with `spec`.
    Import { to: Placement, folder: PathBuf, spec: Arc<ModelSpec>, reshapings: Vec<Reshaping> },
    /// Write the vectors of a table's `init_from` to those servers. Gives [`Answer::Text`], to be told.
    Pretrained { to: Placement, spec: Arc<ModelSpec>, table: usize },
    /// Read the model of `version` from the servers, and write the files of its export.
    Export { from: Placement, spec: Arc<ModelSpec>, version: u64, table_rows: Vec<u64> },
}

/// Declares [`Answer`], and lets each variant's contents be taken out by their type.
macro_rules! answers {
    ($($(#[$doc:meta])* $name:ident($contents:ty),)*) => {
        /// What a request gave.
        #[derive(Clone, Debug)]
        pub enum Answer {
            /// For every request that names no other answer.
            Done,
            $($(#[$doc])* $name($contents),)*
        }

        $(impl FromAnswer for $contents {
            fn from_answer(answer: Answer) -> Option<Self> {
                if let Answer::$name(contents) = answer { Some(contents) } else { None }
            }
        })*
    };
}

pub(crate) trait FromAnswer: Sized {
    fn from_answer(answer: Answer) -> Option<Self>;
}

impl FromAnswer for () {
    fn from_answer(answer: Answer) -> Option<Self> {
        matches!(answer, Answer::Done).then_some(())
    }
}

answers! {
    /// What a process has in its memory.
    Holding(Holding),
    /// How far a server has got in reading a checkpoint.
    Restore(RestoreStatus),
    /// A server's counters.
    Observation(Observation),
    /// The steps that a paused server has applied.
    Applied(Applied),
    /// A server's file of a checkpoint, once it is stored.
    Saved(Option<ShardFile>),
    /// The generation that was claimed.
    Generation(Generation),
    /// What the folder holds after a rewind.
    Rewound(Rewound),
    /// The complete checkpoints, the latest last.
    Checkpoints(Vec<CheckpointId>),
    /// A checkpoint's manifest.
    Opened(Opened),
    /// Where something is now.
    Path(PathBuf),
    /// A saved model.
    Source(Arc<Source>),
    /// How large a shard's next file would be.
    Size(SnapshotSize),
    /// How large a checkpoint's chain is, unless it is damaged.
    Chain(Option<ChainSize>),
    /// Whether it is there, or done.
    Found(bool),
    /// The indexed data.
    Data(Arc<DataInfo>),
    /// The metrics that can't vary.
    FixedMetrics(Vec<FixedMetric>),
    /// Words for a message.
    Text(String),
    /// What a stream gave.
    Arrival(Arrival),
    /// A server's file of a change set, once it is stored.
    Written(Option<WrittenFile>),
    /// Why the job may not publish, if it may not.
    Hold(Option<Hold>),
    /// The version that a stream has to serve, if any.
    Served(Option<u64>),
}

/// What a process has in its memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holding {
    /// The generation in which it was last loaded, or 0 if it holds nothing.
    pub loaded_in: Generation,
    /// The generation in which it made the copies of its last move since then, or 0.
    pub moved_in: Generation,
    /// The steps that it has applied.
    pub version: u64,
    /// For a worker's copy, the lanes that had pushed the next step when its group ended.
    pub held_lanes: Vec<u32>,
}

/// How large a shard's file in a checkpoint would be.
#[derive(Clone, Copy, Debug)]
pub struct SnapshotSize {
    /// With all its rows.
    pub whole_bytes: u64,
    /// With those that changed since the parent, if the copy knows which they are.
    pub increment_bytes: Option<u64>,
}

/// How far a server has got in reading a checkpoint.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RestoreStatus {
    /// Ask again.
    Reading,
    /// It has its shard.
    Done,
    /// The checkpoint is damaged, as this says.
    Damaged(String),
}

/// One server's counters.
#[derive(Clone, Debug, Default)]
pub struct Observation {
    /// The steps that it has applied.
    pub applied: Applied,
    /// Its rows in each table.
    pub rows: Vec<u64>,
    /// Its ids that wait for a row in each table.
    pub waiting_ids: Vec<u64>,
    /// The lanes whose pushes for the next synchronous step it holds.
    pub held_lanes: Vec<u32>,
    /// The pushes that it has applied since it was loaded.
    pub pushes: u64,
    /// The steps that were applied between each of those pushes and its pull, added up.
    pub stale_steps: u64,
}

/// What the folder holds after a [`StoreOp::Rewind`].
#[derive(Clone, Debug)]
pub struct Rewound {
    /// The furthest step that `metrics.jsonl` had a line for.
    pub reported_version: u64,
    /// The complete checkpoints, the latest last.
    pub checkpoints: Vec<CheckpointId>,
}

/// What came of reading a checkpoint's manifest.
#[derive(Clone, Debug)]
pub enum Opened {
    /// It is sound, and its files have their sizes.
    Sound(Box<Contents>),
    /// It is damaged, as this says.
    Damaged(String),
}

/// A saved model that a job scores, or starts from.
#[derive(Clone, Debug)]
pub struct Source {
    /// Where it is.
    pub folder: PathBuf,
    /// The model that the weights are of.
    pub manifest: Manifest,
    /// For a checkpoint, all the steps that went into it. An export has `None`, and no optimizer state.
    pub checkpoint_steps: Option<u64>,
}

/// What the coordinator needs to know of the job's data, and of what its folder holds so far.
#[derive(Clone, Debug)]
pub struct DataInfo {
    /// The features and labels.
    pub schema: Arc<Schema>,
    /// The steps of training, or for a job that only scores, the minibatches of its data.
    pub plan: Plan,
    /// Absent if the job only scores. A stream's is empty.
    pub training: Option<SplitInfo>,
    /// Only for a stream.
    pub stream: Option<StreamInfo>,
    /// The data to evaluate on.
    pub validation: Option<SplitInfo>,
    /// Bad records that were left out.
    pub records_skipped: u64,
    /// Of the data, and of the settings that decide what is learnt. Workers must have the same.
    pub digest: u64,
    /// The code that workers must run. If it is empty, the first worker decides.
    pub code: Code,
    /// The model of the job's latest checkpoint, if it is being resumed.
    pub resumed_spec: Option<ModelSpec>,
}

/// Where a stream begins and ends.
#[derive(Clone, Debug, Default)]
pub struct StreamInfo {
    /// Those of its first records.
    pub offsets: Arc<Offsets>,
    /// For a replay, the steps that the other job took.
    pub last_step: Option<u64>,
}

/// The training data, or the validation data.
#[derive(Clone, Debug, Default)]
pub struct SplitInfo {
    /// Its records.
    pub records: u64,
    /// Its minibatches in one pass.
    pub minibatches: u64,
    /// The fewest records that can be read at a time.
    pub block_records: u64,
    /// How many minibatches are shuffled together, and so are cheapest to read together.
    pub window_minibatches: u64,
    /// For each dense feature, how many of its values are outside the range of training.
    pub out_of_range: BTreeMap<String, f64>,
}

impl SplitInfo {
    /// A stream's minibatches are as cheap to read in any order.
    pub fn of_stream() -> Self {
        Self { window_minibatches: u64::MAX, ..Self::default() }
    }
}
