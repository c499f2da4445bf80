//! The faults and recoveries that a long run must come across, by what is said of each.

pub const WROTE_INCREMENT: &str = "completing the increment";
pub const CHAIN_WENT: &str = "a link went while an increment was written";
pub const READ_CHAIN: &str = "opening the chain of";
pub const RATE_LOWERED: &str = "the learning rate is now";
pub const FAILED_OVER: &str = "with the other copies";
pub const ROLLED_BACK: &str = "loaded the checkpoint of step";
pub const LOST_DURING_REFILL: &str = "a server is killed during a refill";
pub const FOLLOWED: &str = "serving has taken a change set";
pub const STOPPED_STREAM: &str = "a stream that was stopped has exported";
/// Parts of the master's messages and of errors. A long run must see each, or it has missed a path.
pub const NOTABLE: [&str; 29] = [
    FOLLOWED,
    "the broker is down",
    "nothing more is published",
    "publishing again",
    STOPPED_STREAM,
    RATE_LOWERED,
    FAILED_OVER,
    LOST_DURING_REFILL,
    WROTE_INCREMENT,
    READ_CHAIN,
    CHAIN_WENT,
    "holds only what changed",
    "each shard now has",
    "the model is now on",
    "holds nothing that the others lack",
    "with the same servers",
    "at most that step is redone",
    ROLLED_BACK,
    "resuming from the checkpoint",
    "was silent for",
    "was asked to end",
    "has handed over its share",
    "scaling to",
    "saved a checkpoint of step",
    "is damaged",
    "can't reach ps",
    "the store is down",
    "another master has taken over",
    "stopped answering",
];
