//! The settings of a command, with typed accessors.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};

use super::references::{expand_references, supports_references};
use super::setting::Setting;
use crate::units::{parse_duration, parse_size_in};

/// Settings by case-insensitive key. `Debug` shows no values, since some are secrets.
///
/// Accessors return `None` for a key that is not set. Those that return a `Result` also expand `${...}`
/// references, so an invalid reference in a setting that is never read is not an error.
#[derive(Clone, Debug, Default)]
pub struct Settings(BTreeMap<String, Setting>);

impl Settings {
    /// Sets `key` to `value`. Errors show `origin` after the word "from", as in "from --port".
    pub fn set(&mut self, key: &str, value: impl Display, origin: impl Display) {
        let setting = Setting { key: key.to_owned(), value: value.to_string(), origin: origin.to_string() };
        self.0.insert(key.to_ascii_lowercase(), setting);
    }

    /// Returns the setting `key`, with references unexpanded.
    pub fn get(&self, key: &str) -> Option<&Setting> {
        self.0.get(&key.to_ascii_lowercase())
    }

    /// Returns the setting `key`, with references expanded if Spark expands them in that key.
    ///
    /// # Errors
    ///
    /// Returns an error if the references are circular, or exceed the limits on their number or length.
    pub fn resolve(&self, key: &str) -> Result<Option<Setting>> {
        let Some(setting) = self.get(key) else { return Ok(None) };
        if !supports_references(key) {
            return Ok(Some(setting.clone()));
        }
        let expanded = expand_references(setting, &|key| self.get_text(key).map(str::to_owned));
        expanded.map(Some).with_context(|| format!("cannot expand the references in {setting}"))
    }

    /// Returns every setting whose key begins with `prefix`, sorted by key.
    pub fn with_prefix(&self, prefix: &str) -> impl Iterator<Item = &Setting> + use<'_> {
        let prefix = prefix.to_ascii_lowercase();
        self.0.iter().filter(move |(key, _)| key.starts_with(&prefix)).map(|(_, setting)| setting)
    }

    /// Returns the value of `key`, with references unexpanded.
    pub fn get_text(&self, key: &str) -> Option<&str> {
        self.get(key).map(Setting::value)
    }

    /// Returns the value of `key` as a boolean.
    ///
    /// # Errors
    ///
    /// Returns an error unless the value is `true` or `false`, in any letter case.
    pub fn parse_bool(&self, key: &str) -> Result<Option<bool>> {
        self.resolve(key)?.as_ref().map(Setting::parse_bool).transpose()
    }

    /// Returns the value of `key` as an integer.
    ///
    /// # Errors
    ///
    /// Returns an error unless the value is an integer in the range of `T`.
    pub fn parse_integer<T: FromStr<Err: Display>>(&self, key: &str) -> Result<Option<T>> {
        self.parse(key, |text| {
            text.parse().map_err(|error| anyhow!("expected an integer in the setting's range ({error})"))
        })
    }

    /// Returns the value of `key` in bytes. A number without a unit is multiplied by `default_unit`,
    /// which Spark defines for each key.
    ///
    /// # Errors
    ///
    /// Returns an error unless the value is a size.
    pub fn parse_size(&self, key: &str, default_unit: u64) -> Result<Option<u64>> {
        self.parse(key, |text| parse_size_in(text, default_unit))
    }

    /// Returns the value of `key` as a duration. A number without a unit is in seconds.
    ///
    /// # Errors
    ///
    /// Returns an error unless the value is a duration.
    pub fn parse_duration(&self, key: &str) -> Result<Option<Duration>> {
        self.parse(key, parse_duration)
    }

    /// Converts the value of `key` with `parse`.
    ///
    /// # Errors
    ///
    /// Returns the errors of [`resolve`](Self::resolve) and [`Setting::parse`].
    pub fn parse<T>(&self, key: &str, parse: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
        self.resolve(key)?.map(|setting| setting.parse(parse)).transpose()
    }
}
