//! Detects misspelt keys of the service among the keys of Spark's other components.

use super::setting::Setting;
use super::store::Settings;

/// Every key with one of these prefixes is in [`SERVICE_KEYS`] or [`IGNORED_KEYS`].
const SERVICE_PREFIXES: [&str; 3] =
    ["spark.shuffle.service.", "spark.shuffle.io.", "spark.shuffle.push.server."];
/// Any other key is reported only if this many edits turn it into one of [`SERVICE_KEYS`].
const MAX_EDIT_DISTANCE: usize = 2;
/// The maximum number of edits for a suggestion, for a key with one of [`SERVICE_PREFIXES`].
const MAX_SUGGESTION_DISTANCE: usize = 5;

/// The keys that the service reads. Of the security keys only the switches are here: with a valid prefix, an
/// unknown one is an error.
const SERVICE_KEYS: &[&str] = &[
    "spark.authenticate",
    "spark.authenticate.secret",
    "spark.authenticate.secret.file",
    "spark.local.dir",
    "spark.network.auth.rpcTimeout",
    "spark.network.crypto.enabled",
    "spark.network.crypto.saslFallback",
    "spark.network.timeout",
    "spark.shuffle.io.backLog",
    "spark.shuffle.io.connectionTimeout",
    "spark.shuffle.io.enableTcpKeepAlive",
    "spark.shuffle.io.receiveBuffer",
    "spark.shuffle.io.sendBuffer",
    "spark.shuffle.io.serverThreads",
    "spark.shuffle.push.results.timeout",
    "spark.shuffle.push.server.ioExceptionsThresholdDuringMerge",
    "spark.shuffle.push.server.mergedShuffleFileManagerImpl",
    "spark.shuffle.push.server.minChunkSizeInMergedShuffleFile",
    "spark.shuffle.sasl.timeout",
    "spark.shuffle.service.index.cache.size",
    "spark.shuffle.service.port",
    "spark.ssl.rpc.enabled",
];

/// Valid keys of Spark 3.5 to 4.3 that are for clients, or have no effect on this service.
const IGNORED_KEYS: &[&str] = &[
    "spark.shuffle.io.clientThreads",
    "spark.shuffle.io.connectionCreationTimeout",
    "spark.shuffle.io.enableVerboseMetrics",
    "spark.shuffle.io.lazyFD",
    "spark.shuffle.io.maxRetries",
    "spark.shuffle.io.mode",
    "spark.shuffle.io.numConnectionsPerPeer",
    "spark.shuffle.io.preferDirectBufs",
    "spark.shuffle.io.retryWait",
    "spark.shuffle.io.threads",
    "spark.shuffle.push.server.mergedIndexCacheSize",
    "spark.shuffle.push.server.mergedShuffleCleaner.shutdown.timeout",
    "spark.shuffle.service.db.backend",
    "spark.shuffle.service.db.enabled",
    "spark.shuffle.service.enabled",
    "spark.shuffle.service.fetch.rdd.enabled",
    "spark.shuffle.service.index.cache.entries",
    "spark.shuffle.service.name",
    "spark.shuffle.service.removeShuffle",
    "spark.shuffle.service.verifyBlockPathsAtRead",
];

impl Settings {
    /// Returns a warning for each key that is unknown and appears to be meant for the service.
    pub(crate) fn find_misspelt_keys(&self) -> Vec<String> {
        self.with_prefix("").filter_map(describe_misspelling).collect()
    }
}

fn describe_misspelling(setting: &Setting) -> Option<String> {
    let key = setting.key().to_ascii_lowercase();
    let list_known_keys = || SERVICE_KEYS.iter().chain(IGNORED_KEYS);
    if list_known_keys().any(|known| known.eq_ignore_ascii_case(&key)) {
        return None;
    }
    let suggestion = if SERVICE_PREFIXES.iter().any(|prefix| key.starts_with(prefix)) {
        find_closest_key(&key, list_known_keys(), MAX_SUGGESTION_DISTANCE)
    } else {
        Some(find_closest_key(&key, SERVICE_KEYS.iter(), MAX_EDIT_DISTANCE)?)
    };
    let suggestion = suggestion.map(|known| format!(": did you mean {known}?")).unwrap_or_default();
    Some(format!("{setting} is not a known key, and is ignored{suggestion}"))
}

/// Returns the one of `candidates` with the fewest edits from the lowercase `key`, up to `max_distance`.
fn find_closest_key(
    key: &str,
    candidates: impl Iterator<Item = &'static &'static str>,
    max_distance: usize,
) -> Option<&'static str> {
    // This also bounds the time for a key of any length.
    let candidates = candidates.filter(|known| known.len().abs_diff(key.len()) <= max_distance);
    let distances = candidates.map(|&known| (strsim::osa_distance(key, &known.to_ascii_lowercase()), known));
    distances.filter(|&(distance, _)| distance <= max_distance).min().map(|(_, known)| known)
}
