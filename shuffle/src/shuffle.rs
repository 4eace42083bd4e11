//! A registered shuffle, which creates writers and readers.

use std::fmt;
use std::ops::{Bound, Range, RangeBounds, RangeInclusive};
use std::sync::Arc;

use croupier_blockstore::files::MAX_PARTITIONS;

use crate::codec::{Codec, Compressor, IoKey};
use crate::config::ShuffleConfig;
use crate::dependency::{Dependency, Envelope};
use crate::error::{Result, ShuffleError};
use crate::executor::Executor;
use crate::format::{Format, FormatFactory, Pairs};
use crate::memory::MemoryConsumer;
use crate::random::generate_id;
use crate::read::{ReadContext, ReadPlan, ShuffleReader};
use crate::resources::TaskResources;
use crate::spec::ShuffleSpec;
use crate::task_config::TaskConfig;
use crate::tracker::{Encoding, MAX_MAPS};
use crate::write::{MapAttempt, ShuffleWriter, WriteContext, WriterChoice};

/// A shuffle that is registered with one executor. Cheap to clone.
pub struct Shuffle<F: Format = Pairs> {
    executor: Arc<Executor>,
    write_context: Arc<WriteContext>,
    read_context: Arc<ReadContext>,
    factory: Arc<dyn FormatFactory<F>>,
    task_config: TaskConfig,
}

impl<F: Format> Shuffle<F> {
    pub(crate) fn new(executor: Arc<Executor>, spec: ShuffleSpec<F>) -> Result<Self> {
        let ShuffleSpec { dependency, requested_writer, factory } = spec;
        // Spark's messages have signed ids.
        check_range("the shuffle id", dependency.shuffle_id, 0..=i32::MAX as u32)?;
        check_range("the number of maps", dependency.map_count, 0..=MAX_MAPS)?;
        check_range("the number of partitions", dependency.partition_count, 1..=MAX_PARTITIONS)?;
        let config = &executor.config;
        let writer_choice = WriterChoice::select(&dependency, requested_writer, config.bypass_threshold)?;
        tracing::debug!(shuffle = dependency.shuffle_id, choice = %writer_choice, "registered a shuffle");
        let encoding = describe_encoding(&dependency, config);
        let write_context = Arc::new(WriteContext {
            dependency: dependency.clone(),
            writer_choice,
            compressed_envelope: compress_envelope(&dependency.envelope, config.codec)?,
            encoding,
            checksum_algorithm: config.checksum,
            location: executor.location.clone(),
            runtime: executor.runtime.clone(),
        });
        let read_context = Arc::new(ReadContext {
            dependency,
            encoding,
            fetch_context: executor.fetch_context.clone(),
            runtime: executor.runtime.clone(),
        });
        Ok(Self { executor, write_context, read_context, factory, task_config: TaskConfig::default() })
    }

    /// Returns this shuffle with the resources of one task. Its writers and readers use those that `task_config`
    /// sets, and the manager's otherwise.
    #[must_use]
    pub fn for_task(&self, task_config: TaskConfig) -> Self {
        let fetch_context = task_config.override_fetch_context(&self.executor.fetch_context);
        let read_context = Arc::new(ReadContext { fetch_context, ..(*self.read_context).clone() });
        Self { read_context, task_config, ..self.clone() }
    }

    /// Returns the shuffle id.
    pub fn id(&self) -> u32 {
        self.dependency().shuffle_id
    }

    /// Returns the number of maps.
    pub fn maps(&self) -> u32 {
        self.dependency().map_count
    }

    /// Returns the number of partitions.
    pub fn partitions(&self) -> u32 {
        self.dependency().partition_count
    }

    /// Returns the selected writer, and the reason for it.
    pub fn writer_choice(&self) -> WriterChoice {
        self.write_context.writer_choice
    }

    /// Starts an attempt of the map with the zero-based index `map_index`.
    ///
    /// Its files get a random map id, so they cannot collide with those of another attempt or an earlier job.
    /// Of several attempts, readers use the first whose status is registered.
    ///
    /// # Errors
    ///
    /// [`ShuffleError::Invalid`] if `map_index` is out of range.
    pub fn writer(&self, map_index: u32) -> Result<ShuffleWriter<F>> {
        self.writer_with_id(map_index, generate_id())
    }

    /// Like [`writer`](Self::writer), with files named by `map_id`. No other map of the shuffle may use that id.
    ///
    /// Of several attempts with the same id and directories, in any process, the first to commit wins. A later
    /// attempt replaces that output only if it is corrupt.
    ///
    /// # Errors
    ///
    /// [`ShuffleError::Invalid`] if `map_index` is out of range, or `map_id` exceeds [`i64::MAX`].
    pub fn writer_with_id(&self, map_index: u32, map_id: u64) -> Result<ShuffleWriter<F>> {
        let map_count = self.maps();
        if map_index >= map_count {
            return Err(ShuffleError::Invalid(format!(
                "map {map_index} is out of range: the shuffle has {map_count} maps"
            )));
        }
        check_range("the map id", map_id, 0..=i64::MAX as u64)?;
        let context = self.write_context.clone();
        let resources = self.create_resources(MemoryConsumer::Writer { shuffle_id: self.id(), map_index });
        self.factory.create_writer(MapAttempt { context, resources, map_index, map_id })
    }

    /// Creates a reader of `partitions` from every map. It does nothing until it is polled.
    ///
    /// # Errors
    ///
    /// [`ShuffleError::Invalid`] if `partitions` is out of range.
    pub fn reader(&self, partitions: impl RangeBounds<u32>) -> Result<ShuffleReader<F::Batch>> {
        self.reader_of_maps(partitions, ..)
    }

    /// Creates a reader of `partitions` from only `maps`, so that several tasks can split a skewed partition.
    ///
    /// # Errors
    ///
    /// [`ShuffleError::Invalid`] if `partitions` or `maps` is out of range.
    pub fn reader_of_maps(
        &self,
        partitions: impl RangeBounds<u32>,
        maps: impl RangeBounds<u32>,
    ) -> Result<ShuffleReader<F::Batch>> {
        let partitions = resolve_range("partitions", &partitions, self.partitions())?;
        let maps = resolve_range("maps", &maps, self.maps())?;
        Ok(self.create_reader(self.executor.clone().plan_read(self.id(), maps, partitions)))
    }

    /// Creates a reader of the blocks in `plan`, without using the tracker. The read fails with
    /// [`ShuffleError::Invalid`] if a block does not belong to this shuffle.
    pub fn reader_of_plan(&self, plan: ReadPlan) -> ShuffleReader<F::Batch> {
        self.create_reader(std::future::ready(Ok(plan)))
    }

    fn create_reader(
        &self,
        plan: impl Future<Output = Result<ReadPlan>> + Send + 'static,
    ) -> ShuffleReader<F::Batch> {
        let resources = self.create_resources(MemoryConsumer::Reader { shuffle_id: self.id() });
        let decoder = self.factory.create_decoder(&resources);
        ShuffleReader::new(self.read_context.clone(), resources, plan, decoder)
    }

    fn create_resources(&self, consumer: MemoryConsumer) -> TaskResources {
        self.task_config.override_resources(self.executor.create_task_resources(), consumer)
    }

    fn dependency(&self) -> &Dependency {
        &self.write_context.dependency
    }
}

impl<F: Format> Clone for Shuffle<F> {
    fn clone(&self) -> Self {
        Self {
            executor: self.executor.clone(),
            write_context: self.write_context.clone(),
            read_context: self.read_context.clone(),
            factory: self.factory.clone(),
            task_config: self.task_config.clone(),
        }
    }
}

impl<F: Format> fmt::Debug for Shuffle<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Shuffle").field(self.dependency()).field(&self.writer_choice().kind).finish()
    }
}

fn describe_encoding(dependency: &Dependency, config: &ShuffleConfig) -> Encoding {
    Encoding {
        partitions: dependency.partition_count,
        codec: config.codec,
        framing: dependency.framing,
        combined: dependency.combines_on_map_side(),
        envelope_hash: dependency.schema_hash,
        key_fingerprint: config.encryption_key.as_ref().map(IoKey::compute_fingerprint),
    }
}

fn compress_envelope(envelope: &Envelope, codec: Codec) -> Result<Envelope> {
    let compress = |bytes| Compressor::compress_blocks(codec, bytes).map_err(ShuffleError::Compress);
    Ok(Envelope { header: compress(&envelope.header)?, trailer: compress(&envelope.trailer)? })
}

/// Rejects a `value` outside `allowed`. `name` describes it in the error.
fn check_range<T: PartialOrd + fmt::Display>(name: &str, value: T, allowed: RangeInclusive<T>) -> Result<()> {
    if allowed.contains(&value) {
        return Ok(());
    }
    let (min, max) = allowed.into_inner();
    Err(ShuffleError::Invalid(format!("{name} must be from {min} to {max}, not {value}")))
}

/// Converts `bounds` to a range within `0..count`. `name` describes its items in the error.
fn resolve_range(name: &str, bounds: &impl RangeBounds<u32>, count: u32) -> Result<Range<u32>> {
    let start = match bounds.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match bounds.end_bound() {
        Bound::Included(&end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => count,
    };
    if start > end || end > count {
        return Err(ShuffleError::Invalid(format!("cannot read {name} {start}..{end} of {count}")));
    }
    Ok(start..end)
}
