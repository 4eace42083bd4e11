//! The grammar of `java.util.Properties`, in which `spark-defaults.conf` is written.
//!
//! The `java-properties` crate rejects files that Java reads (`\u` in a comment, surrogate pairs), and
//! keeps compiled regular expressions for the life of the process.

use anyhow::{Context, Result};

/// A key and its value.
pub(super) struct Property {
    /// The line on which the key begins, counted from 1.
    pub(super) line_number: usize,
    pub(super) key: String,
    pub(super) value: String,
}

/// Parses the properties in `text`, in order. Values are trimmed, as in Spark.
pub(super) fn parse_properties(text: &str) -> Result<Vec<Property>> {
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let mut lines = (1..).zip(text.split(['\n', '\r']).map(str::trim_start));
    let mut properties = Vec::new();
    while let Some((line_number, line)) = lines.next() {
        if line.is_empty() || line.starts_with(['#', '!']) {
            continue;
        }
        let mut logical_line = line.to_owned();
        let mut physical_line = line;
        while is_continued(physical_line) {
            logical_line.pop();
            physical_line = lines.next().map_or("", |(_, line)| line);
            logical_line.push_str(physical_line);
        }
        let (key, value) = split_key_value(&logical_line);
        let unescape = |text| {
            unescape(text)
                .with_context(|| format!("line {line_number} has \\u without four hexadecimal digits"))
        };
        properties.push(Property {
            line_number,
            key: unescape(key)?,
            value: unescape(value)?.trim().to_owned(),
        });
    }
    Ok(properties)
}

/// Returns whether `line` ends with an odd number of backslashes.
fn is_continued(line: &str) -> bool {
    (line.len() - line.trim_end_matches('\\').len()) % 2 == 1
}

/// The key ends at the first `=`, `:` or white space that is not escaped.
fn split_key_value(line: &str) -> (&str, &str) {
    let mut is_escaped = false;
    let end = line.find(|c: char| {
        let ends_key = !is_escaped && (c == '=' || c == ':' || c.is_whitespace());
        is_escaped = !is_escaped && c == '\\';
        ends_key
    });
    let (key, rest) = line.split_at(end.unwrap_or(line.len()));
    let rest = rest.trim_start();
    (key, rest.strip_prefix(['=', ':']).unwrap_or(rest))
}

/// Replaces the backslash escapes in `text`. Returns `None` for a malformed `\u` escape.
fn unescape(text: &str) -> Option<String> {
    let mut utf16_units = Vec::new();
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        let escaped = if character == '\\' { characters.next() } else { None };
        let character = match escaped {
            Some('u') => {
                let append_digit = |unit, _| Some(unit << 4 | characters.next()?.to_digit(16)? as u16);
                utf16_units.push((0..4).try_fold(0, append_digit)?);
                continue;
            }
            Some('t') => '\t',
            Some('n') => '\n',
            Some('r') => '\r',
            Some('f') => '\x0c',
            Some(other) => other,
            None => character,
        };
        utf16_units.extend_from_slice(character.encode_utf16(&mut [0; 2]));
    }
    Some(String::from_utf16_lossy(&utf16_units))
}
