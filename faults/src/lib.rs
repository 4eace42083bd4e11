//! Fault injection for services built on croupier. Use it as a dev-dependency: it enables a fault hook
//! in `croupier-transport` that production builds do not contain.
//!
//! | To test | Use |
//! | --- | --- |
//! | Disconnections, stalls, low bandwidth and corruption on the network | [`Proxy`] |
//! | A peer whose every frame the test controls | [`MockServer`], [`MockPeer`] |
//! | A slow, hung, full or failing disk | [`BadDisk`] |
//! | Leaks of files, descriptors and memory | [`leaks`] |
//!
//! These are test utilities, so they panic on errors instead of returning them.

mod disk;
pub mod leaks;
mod mock;
mod proxy;

pub use croupier_transport::disk::fault::Operation;
pub use disk::BadDisk;
pub use mock::{MockPeer, MockServer};
pub use proxy::{Direction, Fault, Harm, Proxy};
