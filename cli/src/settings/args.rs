//! The command-line options from which settings are loaded.

use std::fmt::{self, Display};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::error::ErrorKind;

use super::properties::{Property, parse_properties};
use super::store::Settings;

const MAX_FILE_LEN: u64 = 4 << 20;

/// The options of every command that accepts Spark's settings.
#[derive(clap::Args, Clone, Default)]
pub struct SettingsArgs {
    /// A file of Spark settings, such as spark-defaults.conf
    #[arg(long, value_name = "FILE")]
    pub properties_file: Option<PathBuf>,

    /// A Spark setting, which overrides the file; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    pub conf: Vec<String>,
}

impl SettingsArgs {
    /// Reads the properties file, then applies each `--conf`.
    ///
    /// # Errors
    ///
    /// Returns an error if the file cannot be read or parsed, or a `--conf` is not `KEY=VALUE`.
    pub fn load(&self) -> Result<Settings> {
        let mut settings = Settings::default();
        if let Some(path) = &self.properties_file {
            let properties = read_properties_file(path)
                .with_context(|| format!("cannot read the settings in {}", path.display()))?;
            for Property { line_number, key, value } in properties {
                settings.set(&key, value, format_args!("line {line_number} of {}", path.display()));
            }
        }
        for (position, pair) in (1..).zip(&self.conf) {
            // The argument may be a secret whose key was omitted, so the error does not quote it.
            let (key, value) = pair
                .split_once('=')
                .ok_or_else(|| usage_error(format_args!("--conf number {position} is not KEY=VALUE")))?;
            settings.set(key.trim(), value.trim(), "--conf");
        }
        Ok(settings)
    }
}

impl fmt::Debug for SettingsArgs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SettingsArgs").field("properties_file", &self.properties_file).finish_non_exhaustive()
    }
}

/// Creates an error with `message` that ends the command with exit status 2, as an invalid argument does.
pub fn usage_error(message: impl Display) -> anyhow::Error {
    clap::Error::raw(ErrorKind::ValueValidation, message).into()
}

fn read_properties_file(path: &Path) -> Result<Vec<Property>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_LEN + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_FILE_LEN, "the file is over the limit of 4 MiB");
    // Decoded as UTF-8, such a file would match no key, and `spark.authenticate` would be silently ignored.
    ensure!(!bytes.contains(&0), "the file contains NUL bytes, as UTF-16 does: save it as UTF-8");
    parse_properties(&String::from_utf8_lossy(&bytes))
}
