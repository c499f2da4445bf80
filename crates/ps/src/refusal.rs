//! Why a server turns a call down.

/// Why a server refuses a call. It is then unchanged.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum Refusal {
    #[error("malformed request: {0}")]
    Malformed(&'static str),
    #[error("step {step} is beyond the cut at {limit}")]
    BeyondCut { step: u64, limit: u64 },
    #[error("step {step} is too far ahead of version {version}")]
    TooEarly { step: u64, version: u64 },
    #[error("lane {lane} confirms step {step}, which it never pushed")]
    NeverPushed { step: u64, lane: u32 },
    #[error("weights can't be written once training has begun")]
    Training,
    #[error("it is paused for a checkpoint")]
    Paused,
    #[error("that pause is not the current one")]
    OtherPause,
}

impl From<Refusal> for tonic::Status {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Training => Self::already_exists(refusal.to_string()),
            Refusal::Paused => gradhive_rpc::busy(refusal.to_string()),
            _ => Self::invalid_argument(refusal.to_string()),
        }
    }
}

pub(crate) fn require(holds: bool, otherwise: &'static str) -> Result<(), Refusal> {
    if holds { Ok(()) } else { Err(Refusal::Malformed(otherwise)) }
}
