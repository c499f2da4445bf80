//! The wire contract, retrying channels and credentials.
//!
//! Internal to gradhive: nothing here is a stable API.

#[cfg(target_endian = "big")]
compile_error!("tensors are sent and stored as they lie in memory, which must be little-endian");

mod addresses;
mod auth;
mod cause;
mod exchange;
mod int8;
mod listen;
mod payload;
mod peer;
mod selection;
mod servers;
mod socket;
mod tls;
mod wire;

/// Generated from `proto/gradhive/v1`.
#[allow(missing_docs, clippy::all)]
pub mod proto {
    tonic::include_proto!("gradhive.v1");
}

pub use addresses::{default_interface, reachable, reachable_address};
pub use auth::{Guard, PROTOCOL_VERSION, Token, check_protocol};
pub use cause::root_cause;
pub use exchange::{Answering, Inbound, Outbound, Reply, UnreadReply, route_exchanges};
pub use listen::{HOLDING, allow_many_connections, cannot_listen, listen, serve_health, server};
pub use payload::{CHUNK_BYTES, Payload, Values};
pub use peer::{CallError, MasterClient, Peer, RendezvousClient, ServerClient, busy};
pub use selection::Selection;
pub use servers::{Message, Servers};
pub use socket::Socket;
pub use tls::Tls;
pub use tonic::Status;
pub use wire::{Wire, from_json, required, steps_from_wire, steps_to_wire, to_json};

/// Tensors travel in chunks far below this. It leaves room for a job's index.
pub const MAX_MESSAGE_BYTES: usize = 256 << 20;
