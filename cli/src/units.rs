//! Sizes and durations in Spark's notation.

use std::time::Duration;

use anyhow::{Context, Result, bail};

/// Parses `text` as a byte count such as `48m`, `1 GB` or `512`. Units are case-insensitive powers of 1,024.
///
/// # Errors
///
/// Returns an error if `text` is not an integer with an optional unit, or the size overflows a `u64`.
pub fn parse_size(text: &str) -> Result<u64> {
    parse_size_in(text, 1)
}

/// Like [`parse_size`], but a number without a unit is multiplied by `default_unit` bytes.
///
/// # Errors
///
/// The same as for [`parse_size`].
pub fn parse_size_in(text: &str, default_unit: u64) -> Result<u64> {
    let (count, unit) = split_unit(text).context("expected a size such as 512k, 48m or 2g")?;
    let unit = match unit.as_str() {
        "" => default_unit,
        "b" => 1,
        "k" | "kb" | "kib" => 1 << 10,
        "m" | "mb" | "mib" => 1 << 20,
        "g" | "gb" | "gib" => 1 << 30,
        "t" | "tb" | "tib" => 1 << 40,
        "p" | "pb" | "pib" => 1 << 50,
        _ => bail!("expected an integer followed by b, k, m, g or t, such as 48m"),
    };
    multiply_by_unit(count, unit).context("the size is too large")
}

/// Parses `text` as a duration such as `500ms`, `2 min` or `120`. Units are case-insensitive, and default to seconds.
///
/// # Errors
///
/// Returns an error if `text` is not an integer with an optional unit, or its microseconds overflow a `u64`.
pub fn parse_duration(text: &str) -> Result<Duration> {
    const SECOND: u64 = 1_000_000;
    let (count, unit) = split_unit(text).context("expected a duration such as 500ms, 120s or 5min")?;
    let micros = match unit.as_str() {
        "us" => 1,
        "ms" => 1000,
        "" | "s" => SECOND,
        "m" | "min" => 60 * SECOND,
        "h" => 3600 * SECOND,
        "d" => 86_400 * SECOND,
        _ => bail!("expected an integer followed by us, ms, s, m, min, h or d, such as 120s"),
    };
    multiply_by_unit(count, micros).map(Duration::from_micros).context("the duration is too long")
}

/// Splits `text` into its leading digits and its lowercase unit. Returns `None` if there are no digits.
fn split_unit(text: &str) -> Option<(&str, String)> {
    let text = text.trim();
    let (count, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    (!count.is_empty()).then(|| (count, unit.trim_start().to_ascii_lowercase()))
}

fn multiply_by_unit(count: &str, unit: u64) -> Option<u64> {
    count.parse::<u64>().ok()?.checked_mul(unit)
}
