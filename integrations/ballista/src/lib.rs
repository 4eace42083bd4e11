//! Runs the shuffles of a [Ballista](https://datafusion.apache.org/ballista/) executor on croupier. The
//! scheduler and the clients stay unchanged.
//!
//! The `croupier-ballista-executor` binary replaces `ballista-executor`. An executor with its own functions or
//! codecs calls [`install`] on its configuration instead:
//!
//! ```no_run
//! use std::sync::Arc;
//!
//! use ballista_executor::executor_process::{ExecutorProcessConfig, start_executor_process};
//! use croupier_ballista::ShuffleOptions;
//!
//! # async fn run() -> Result<(), Box<dyn std::error::Error>> {
//! let mut config = ExecutorProcessConfig::default();
//! let _service = croupier_ballista::install(&mut config, ShuffleOptions::default()).await?;
//! start_executor_process(Arc::new(config)).await?;
//! # Ok(())
//! # }
//! ```

mod client_pool;
mod column_stats;
mod descriptor;
mod engine;
mod error;
mod flight;
mod memory;
mod options;
mod reader;
mod routing;
mod service;
mod store;
mod task;
mod writer;

pub use error::InstallError;
pub use options::ShuffleOptions;
pub use service::{ShuffleService, install};
