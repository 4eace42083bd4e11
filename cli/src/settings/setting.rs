//! One setting: its key, its value and its origin.

use std::env::{self, VarError};
use std::fmt::{self, Display};

use anyhow::{Context, Result, bail};

/// A value and where it was set. `Display` and `Debug` show its key and origin, never its value.
#[derive(Clone)]
pub struct Setting {
    pub(super) key: String,
    pub(super) value: String,
    pub(super) origin: String,
}

impl Setting {
    /// Reads the environment variable `name`. Returns `None` if it is not set.
    ///
    /// # Errors
    ///
    /// Returns an error if the value is not UTF-8.
    pub fn from_environment(name: &str) -> Result<Option<Self>> {
        match env::var(name) {
            Ok(value) => Ok(Some(Self { key: name.to_owned(), value, origin: "the environment".to_owned() })),
            Err(VarError::NotPresent) => Ok(None),
            // The message of this error would contain the value.
            Err(VarError::NotUnicode(_)) => bail!("the environment variable {name} is not UTF-8"),
        }
    }

    /// The key, in its original letter case.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// The value.
    pub fn value(&self) -> &str {
        &self.value
    }

    /// Parses the value as `true` or `false`, in any letter case.
    ///
    /// # Errors
    ///
    /// Returns an error for any other value.
    pub fn parse_bool(&self) -> Result<bool> {
        self.parse(|text| text.to_ascii_lowercase().parse().ok().context("expected true or false"))
    }

    /// Converts the value with `parse`.
    ///
    /// # Errors
    ///
    /// Returns the error of `parse`, with the key, the origin and the value. Do not use this for secrets.
    pub fn parse<T>(&self, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
        parse(&self.value).with_context(|| format!("{self} cannot be {:?}", self.value))
    }
}

impl Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (from {})", self.key.escape_debug(), self.origin)
    }
}

impl fmt::Debug for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(self, f)
    }
}
