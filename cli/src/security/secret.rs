//! Loads the shared secret from the environment, a setting or a file.

use std::fs::File;
use std::io::Read;

use anyhow::{Result, bail, ensure};
use croupier_transport::security::Secret;

use super::keys::{AUTHENTICATE, SECRET, SECRET_FILE};
use crate::settings::{Setting, Settings};

/// croupier's own variable, which also enables authentication.
const SECRET_VARIABLE: &str = "SPARK_AUTHENTICATE_SECRET";
/// The variable that Spark reads, if `spark.authenticate` is true.
const SPARK_SECRET_VARIABLE: &str = "_SPARK_AUTH_SECRET";
const MAX_SECRET_FILE_LEN: u64 = 64 << 10;

/// Returns the secret, or `None` if authentication is disabled.
pub(super) fn load_secret(settings: &Settings) -> Result<Option<Secret>> {
    let variable = Setting::from_environment(SECRET_VARIABLE)?;
    let authenticate = settings.resolve(AUTHENTICATE)?;
    if let Some(authenticate) = &authenticate
        && !authenticate.parse_bool()?
    {
        if variable.is_some() {
            tracing::warn!("{SECRET_VARIABLE} is ignored, because {authenticate} is false");
        }
        return Ok(None);
    }
    if let Some(variable) = variable {
        let text = variable.value().trim();
        ensure!(!text.is_empty(), "{SECRET_VARIABLE} is set, but empty");
        return Ok(Some(Secret::new(text)));
    }
    if let Some(authenticate) = authenticate {
        return load_spark_secret(settings, &authenticate).map(Some);
    }
    // Spark would run without authentication, which is unlikely to be intended.
    if let Some(secret) = settings.get(SECRET).or(settings.get(SECRET_FILE)) {
        bail!("{secret} is set without {AUTHENTICATE}: set that to true, or to false to run without it");
    }
    if std::env::var_os(SPARK_SECRET_VARIABLE).is_some() {
        tracing::warn!("{SPARK_SECRET_VARIABLE} is ignored, because {AUTHENTICATE} is not set");
    }
    Ok(None)
}

/// Tries the sources in the order of Spark's `SecurityManager`. Like Spark, uses the text verbatim.
fn load_spark_secret(settings: &Settings, authenticate: &Setting) -> Result<Secret> {
    let variable = Setting::from_environment(SPARK_SECRET_VARIABLE)?;
    if let Some(secret) = variable.as_ref().or(settings.get(SECRET)) {
        ensure!(!secret.value().is_empty(), "{secret} is empty");
        return Ok(Secret::new(secret.value()));
    }
    let Some(secret) = settings.parse(SECRET_FILE, read_secret_file)? else {
        bail!(
            "{authenticate} needs a secret: set {SECRET}, {SECRET_FILE}, {SECRET_VARIABLE} or \
             {SPARK_SECRET_VARIABLE}"
        );
    };
    Ok(secret)
}

fn read_secret_file(path: &str) -> Result<Secret> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_SECRET_FILE_LEN + 1).read_to_end(&mut bytes)?;
    ensure!(!bytes.is_empty(), "the file is empty");
    ensure!(bytes.len() as u64 <= MAX_SECRET_FILE_LEN, "the file is over the limit of 64 KiB");
    Ok(Secret::from_file_contents(&bytes))
}
