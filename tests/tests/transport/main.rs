//! The transport without the block store, over real sockets and files.

mod bodies;
mod budget;
mod calls;
mod cancellation;
mod compatibility;
mod extension_input;
mod flow_control;
mod frames;
mod health;
mod invalid_input;
mod log;
mod mapped_files;
mod page_cache;
mod pool;
mod requests;
mod service;
mod shutdown;
mod streaming;
mod timeouts;
mod tower_layers;
mod unix_sockets;
