//! `croupier serve` and the library's local reads on a real file system whose device is slow or hung. The tests
//! assert on the order of events and on the device's counters, never on elapsed time.
//!
//! It needs root: `cargo test --workspace --test slow_device`.

mod device;
mod fairness;
mod hung_disk;
mod seeks;
mod support;
