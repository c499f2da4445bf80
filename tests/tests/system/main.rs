//! The real programs, as separate processes. One test program, because each takes long to link.

mod bad_input;
mod by_hand;
mod endings;
mod evaluation;
mod examples;
mod plugins;
mod pytorch;
mod same_bits;
mod server;
