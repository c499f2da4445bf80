//! The `Exchanges` call, which carries all of a job's weights and gradients.
//!
//! It is plain gRPC, which any generated client can speak. But tonic's codec copies each message
//! into one buffer as it sends, and again as it receives. Here tensors go between their own memory
//! and HTTP/2's frames.

mod callee;
mod caller;
mod frames;
#[cfg(test)]
mod tests;

pub use callee::{Answering, route_exchanges};
pub(crate) use caller::StreamPool;
pub use caller::{Reply, UnreadReply};
pub use frames::{Inbound, Outbound};
use http::HeaderValue;

const PATH: &str = "/gradhive.v1.ParameterServer/Exchanges";
const GRPC: HeaderValue = HeaderValue::from_static("application/grpc");
