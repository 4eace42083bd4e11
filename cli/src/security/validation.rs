//! Checks that are shared by the security settings.

use anyhow::{Context, Result, bail};

use super::keys::{AUTHENTICATE, CRYPTO_ENABLED, TLS_ENABLED, is_known_key};
use crate::settings::{Setting, Settings};

/// Each prefix of security keys, and a key that makes all of them inactive when it is set to false.
/// The prefixes are truncated so that they also match common misspellings.
const KEY_GROUPS: [(&str, &str); 4] = [
    ("spark.authenticat", AUTHENTICATE),
    ("spark.network.sasl", AUTHENTICATE),
    ("spark.network.crypto", CRYPTO_ENABLED),
    ("spark.ssl.rpc", TLS_ENABLED),
];

/// Rejects an unknown security key. Whether it is new or misspelled, ignoring it could weaken security.
pub(super) fn reject_unknown_keys(settings: &Settings) -> Result<()> {
    for (prefix, enabled_key) in KEY_GROUPS {
        if settings.parse_bool(enabled_key)? != Some(false)
            && let Some(setting) = settings.with_prefix(prefix).find(|setting| !is_known_key(setting.key()))
        {
            bail!("{setting} is a security setting that croupier does not implement: correct or remove it");
        }
    }
    Ok(())
}

/// Returns `setting` if its value is true.
pub(super) fn filter_enabled(setting: Option<Setting>) -> Result<Option<Setting>> {
    match setting {
        Some(setting) if setting.parse_bool()? => Ok(Some(setting)),
        _ => Ok(None),
    }
}

/// Returns the value in `choices` whose name is `text`, in any letter case.
pub(super) fn parse_choice<T: Copy, const N: usize>(text: &str, choices: [(&str, T); N]) -> Result<T> {
    let choice = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
    choice
        .map(|&(_, value)| value)
        .with_context(|| format!("expected {}", choices.map(|(name, _)| name).join(" or ")))
}
