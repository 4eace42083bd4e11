//! The keys of Spark's `TransportConf`, for its `shuffle` module.

use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use croupier_blockstore::RetryPolicy;
use croupier_transport::TransportConfig;

use super::store::Settings;
use crate::units::{parse_duration, parse_size};

/// Represents a disabled timeout. Unlike `Duration::MAX`, it can be added to an `Instant`.
const NO_TIMEOUT: Duration = Duration::from_hours(10 * 365 * 24);

impl Settings {
    /// Returns the transport's default configuration, overridden by the keys that are set.
    ///
    /// # Errors
    ///
    /// Returns an error if one of those keys has an invalid value.
    pub fn transport_config(&self) -> Result<TransportConfig> {
        let defaults = TransportConfig::default();
        let network_timeout = self.parse_timeout("spark.network.timeout")?;
        let idle_timeout = self.parse_timeout("spark.shuffle.io.connectionTimeout")?.or(network_timeout);
        let connect_timeout =
            self.parse_timeout("spark.shuffle.io.connectionCreationTimeout")?.or(idle_timeout);
        let sasl_timeout = self.parse_timeout("spark.shuffle.sasl.timeout")?;
        let handshake_timeout = self.parse_timeout("spark.network.auth.rpcTimeout")?.or(sasl_timeout);
        Ok(TransportConfig {
            idle_timeout: idle_timeout.unwrap_or(defaults.idle_timeout),
            request_timeout: defaults.request_timeout.max(idle_timeout.unwrap_or_default()),
            connect_timeout: connect_timeout.unwrap_or(defaults.connect_timeout),
            handshake_timeout: handshake_timeout.unwrap_or(defaults.handshake_timeout),
            connections_per_peer: self
                .parse_integer("spark.shuffle.io.numConnectionsPerPeer")?
                .map_or(defaults.connections_per_peer, NonZero::get),
            max_body_in_memory: self
                .parse_size("spark.network.maxRemoteBlockSizeFetchToMem", 1)?
                .unwrap_or(defaults.max_body_in_memory),
            temp_dir: self.local_dirs().into_iter().next().unwrap_or_else(|| defaults.temp_dir.clone()),
            backlog: self.parse_positive_integer("spark.shuffle.io.backLog")?,
            send_buffer: self.parse_socket_buffer_size("spark.shuffle.io.sendBuffer")?,
            receive_buffer: self.parse_socket_buffer_size("spark.shuffle.io.receiveBuffer")?,
            keep_alive: self
                .parse_bool("spark.shuffle.io.enableTcpKeepAlive")?
                .unwrap_or(defaults.keep_alive),
            ..defaults
        })
    }

    /// Returns the policy of `spark.shuffle.io.maxRetries` and `spark.shuffle.io.retryWait`.
    ///
    /// # Errors
    ///
    /// Returns an error if either key has an invalid value.
    pub fn retry_policy(&self) -> Result<RetryPolicy> {
        let defaults = RetryPolicy::default();
        Ok(RetryPolicy {
            max_retries: self.parse_integer("spark.shuffle.io.maxRetries")?.unwrap_or(defaults.max_retries),
            wait: self.parse_duration("spark.shuffle.io.retryWait")?.unwrap_or(defaults.wait),
        })
    }

    /// Returns the directories in `SPARK_LOCAL_DIRS`, or else in `spark.local.dir`, as in Spark. Empty if
    /// neither is set.
    pub fn local_dirs(&self) -> Vec<PathBuf> {
        let environment = std::env::var("SPARK_LOCAL_DIRS").ok().filter(|list| !list.trim().is_empty());
        let list = environment.as_deref().or(self.get_text("spark.local.dir")).unwrap_or_default();
        list.split(',').map(str::trim).filter(|dir| !dir.is_empty()).map(PathBuf::from).collect()
    }

    /// Returns the integer value of `key`. As in Spark, zero or less selects the default, and is `None`.
    ///
    /// # Errors
    ///
    /// Returns an error if the value is not a 32-bit integer.
    pub fn parse_positive_integer(&self, key: &str) -> Result<Option<u32>> {
        Ok(self.parse_integer::<i32>(key)?.filter(|&count| count > 0).map(i32::cast_unsigned))
    }

    /// As in Spark, zero or less disables a timeout.
    fn parse_timeout(&self, key: &str) -> Result<Option<Duration>> {
        self.parse(key, |text| {
            let timeout = parse_duration(text.strip_prefix('-').unwrap_or(text))?;
            Ok(if timeout.is_zero() || text.starts_with('-') { NO_TIMEOUT } else { timeout.min(NO_TIMEOUT) })
        })
    }

    /// As in Spark, zero or less leaves the size to the kernel.
    fn parse_socket_buffer_size(&self, key: &str) -> Result<Option<usize>> {
        let size = self.parse(key, |text| {
            if text.parse::<i32>().is_ok_and(i32::is_negative) { Ok(0) } else { parse_size(text) }
        })?;
        Ok(size.filter(|&size| size > 0).map(|size| size.min(i32::MAX as u64) as usize))
    }
}
