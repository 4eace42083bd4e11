//! Spark's settings, from a properties file, `--conf` and flags, in order of increasing priority.

mod args;
mod known_keys;
mod network;
mod properties;
mod references;
mod setting;
mod store;

pub use args::{SettingsArgs, usage_error};
pub use setting::Setting;
pub use store::Settings;
