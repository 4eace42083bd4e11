//! croupier's executor in real clusters: a stock scheduler, executors and a client, in separate processes.

mod binary;
mod cleanup;
mod faults;
mod memory;
mod mixed;
mod queries;
mod support;
