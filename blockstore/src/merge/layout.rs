//! Derives an application's merge directories from the registration of an executor.

use std::path::PathBuf;

use serde_json::Value;

use super::error::{MergeError, check_limit};
use crate::files::LocalDirs;

/// The maximum length in bytes of the JSON in `shuffleManager`.
const MAX_JSON_LEN: u64 = 4 << 10;
/// With three numbers and the other parts, a file name then has at most the usual limit of 255 bytes.
pub(super) const MAX_APP_ID_LEN: usize = 200;
/// The attempt of an application that does not run in YARN's cluster mode.
const UNDEFINED_ATTEMPT: i32 = -1;

/// Where one attempt of an application has its merged files.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct MergeLayout {
    pub(super) attempt: i32,
    pub(super) dirs: LocalDirs,
}

impl MergeLayout {
    /// Returns the layout that an executor with `local_dirs` requests, or `None` if it does not push.
    ///
    /// `shuffle_manager` is a class name, a colon and a JSON object. Spark appends two more braces.
    pub(super) fn parse(shuffle_manager: &str, local_dirs: &LocalDirs) -> Result<Option<Self>, MergeError> {
        let Some((_, json)) = shuffle_manager.split_once(':') else { return Ok(None) };
        check_limit("the length of the JSON in shuffleManager", json.len() as u64, MAX_JSON_LEN)?;
        let first_value = serde_json::Deserializer::from_str(json).into_iter().next();
        let Some(Ok(object @ Value::Object(_))) = first_value else { return Ok(None) };
        let name = object["mergeDir"].as_str().filter(|name| is_file_name(name));
        let name = name.ok_or_else(|| MergeError::InvalidDirectoryName(object["mergeDir"].to_string()))?;
        let attempt = match &object["attemptId"] {
            Value::Null => Some(UNDEFINED_ATTEMPT),
            Value::String(digits) => digits.parse().ok(),
            number => number.as_i64().and_then(|attempt| attempt.try_into().ok()),
        };
        let attempt = attempt.ok_or_else(|| MergeError::InvalidAttempt(object["attemptId"].to_string()))?;
        let directories =
            local_dirs.dirs().iter().map(|directory| directory.parent().map(|parent| parent.join(name)));
        let Some(directories) = directories.collect::<Option<Vec<PathBuf>>>() else { return Ok(None) };
        Ok(LocalDirs::new(directories, local_dirs.sub_dirs()).ok().map(|dirs| Self { attempt, dirs }))
    }
}

/// Whether `app` can be part of a file name.
pub(super) fn is_valid_app_id(app: &str) -> bool {
    app.len() <= MAX_APP_ID_LEN && is_file_name(app)
}

fn is_file_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && name.len() <= 255 && !name.contains(['/', '\\', '\0'])
}
