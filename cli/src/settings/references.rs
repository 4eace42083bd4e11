//! `${spark.KEY}`, `${env:NAME}` and `${system:NAME}` references, as Spark's `ConfigReader` expands them.

use std::env;

use anyhow::{Result, ensure};

use super::setting::Setting;

/// The most references that one value may contain, including nested ones. This also bounds the recursion.
const MAX_REFERENCES: usize = 256;
const MAX_EXPANDED_LEN: usize = 1 << 20;

/// The keys that Spark reads through a `ConfigEntry`. It reads most others verbatim, including
/// `spark.local.dir` and `spark.authenticate.secret`. The service must get the same values as the executors.
const EXPANDED_KEYS: [&str; 6] = [
    "spark.authenticate",
    "spark.authenticate.enableSaslEncryption",
    "spark.authenticate.secret.file",
    "spark.network.crypto.enabled",
    "spark.network.maxRemoteBlockSizeFetchToMem",
    "spark.shuffle.service.port",
];
/// The options under `spark.ssl` and `spark.ssl.rpc` that Spark's `SSLOptions` expands.
const EXPANDED_SSL_OPTIONS: [&str; 9] = [
    "enabledAlgorithms",
    "keyPassword",
    "keyStore",
    "keyStorePassword",
    "privateKeyPassword",
    "protocol",
    "trustStore",
    "trustStorePassword",
    "trustStoreType",
];

/// Returns the unexpanded value of a Spark key.
type GetValue<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Returns whether Spark expands references in the value of `key`.
pub(super) fn supports_references(key: &str) -> bool {
    match key.strip_prefix("spark.ssl.rpc.").or_else(|| key.strip_prefix("spark.ssl.")) {
        Some(option) => EXPANDED_SSL_OPTIONS.contains(&option),
        None => EXPANDED_KEYS.contains(&key),
    }
}

/// Returns `setting` with its references expanded recursively.
///
/// As in Spark, a reference to an undefined name is kept as text, since a password may contain `${...}`.
/// The origin then mentions it, so that a later error points to the cause.
pub(super) fn expand_references(setting: &Setting, get_value: GetValue<'_>) -> Result<Setting> {
    let mut expander = Expander {
        get_value,
        output: String::new(),
        active: Vec::new(),
        reference_count: 0,
        has_undefined: false,
    };
    expander.append_expanded(&setting.value)?;
    let mut expanded = Setting { value: expander.output, ..setting.clone() };
    if expander.has_undefined {
        expanded.origin += ", with a ${...} reference that is not defined";
    }
    Ok(expanded)
}

struct Expander<'a> {
    get_value: GetValue<'a>,
    output: String,
    /// The references that are being expanded, outermost first.
    active: Vec<String>,
    reference_count: usize,
    has_undefined: bool,
}

impl Expander<'_> {
    fn append_expanded(&mut self, mut text: &str) -> Result<()> {
        while let Some((literal, reference, remainder)) = split_at_reference(text) {
            self.append_literal(literal)?;
            self.append_reference(reference)?;
            text = remainder;
        }
        self.append_literal(text)
    }

    fn append_literal(&mut self, text: &str) -> Result<()> {
        ensure!(self.output.len() + text.len() <= MAX_EXPANDED_LEN, "the result is over the limit of 1 MiB");
        self.output += text;
        Ok(())
    }

    fn append_reference(&mut self, reference: &str) -> Result<()> {
        self.reference_count += 1;
        ensure!(self.reference_count <= MAX_REFERENCES, "there are more than {MAX_REFERENCES} references");
        ensure!(
            !self.active.iter().any(|active| active == reference),
            "${{{}}} is a circular reference",
            reference.escape_debug()
        );
        let Some(value) = self.look_up_reference(reference)? else {
            self.has_undefined = true;
            return self.append_literal(&format!("${{{reference}}}"));
        };
        self.active.push(reference.to_owned());
        self.append_expanded(&value)?;
        self.active.pop();
        Ok(())
    }

    fn look_up_reference(&self, reference: &str) -> Result<Option<String>> {
        // Spark copies its settings into the JVM's system properties.
        let key = reference.strip_prefix("system:").unwrap_or(reference);
        if key.starts_with("spark.") {
            return Ok((self.get_value)(key));
        }
        match reference.split_once(':') {
            Some(("env", name)) => get_variable(name),
            Some(("system", name)) => get_system_property(name),
            _ => Ok(None),
        }
    }
}

/// Splits `text` into the part before its first `${REFERENCE}`, the reference, and the part after it.
/// A reference is not empty and contains no white space.
fn split_at_reference(text: &str) -> Option<(&str, &str, &str)> {
    let mut offset = 0;
    loop {
        let start = offset + text[offset..].find("${")?;
        let name_start = start + "${".len();
        let end = name_start + text[name_start..].find(|c: char| c == '}' || c.is_ascii_whitespace())?;
        if end > name_start && text[end..].starts_with('}') {
            return Some((&text[..start], &text[name_start..end], &text[end + 1..]));
        }
        offset = end;
    }
}

fn get_variable(name: &str) -> Result<Option<String>> {
    Ok(Setting::from_environment(name)?.map(|variable| variable.value))
}

/// Returns the default value of the JVM system properties that are useful in a path.
fn get_system_property(name: &str) -> Result<Option<String>> {
    match name {
        "user.home" => Ok(env::home_dir().map(|path| path.display().to_string())),
        "user.dir" => Ok(Some(env::current_dir()?.display().to_string())),
        "user.name" => get_variable("USER"),
        "java.io.tmpdir" => Ok(Some("/tmp".to_owned())),
        "file.separator" => Ok(Some("/".to_owned())),
        _ => Ok(None),
    }
}
