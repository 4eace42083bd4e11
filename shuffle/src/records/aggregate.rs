//! Combining the values of equal keys.

use std::sync::Arc;

use super::framing::{Framing, Record};
use crate::error::{BoxError, Result, ShuffleError};

/// Folds the values of each key into a *combiner*, as Spark's `Aggregator` does. Keys are equal if their
/// bytes are equal.
///
/// A large combiner receives many values per call, so the total cost stays linear in the number of values
/// even if each call decodes the combiner. The order of values is unspecified.
pub trait Aggregator: Send + Sync + 'static {
    /// Writes the combiner for a key's first `value` into `combiner`, which is empty.
    ///
    /// # Errors
    ///
    /// An error fails the task with [`ShuffleError::Record`].
    fn create(&self, combiner: &mut Vec<u8>, value: &[u8]) -> Result<(), BoxError>;

    /// Merges `values` into `combiner`.
    ///
    /// # Errors
    ///
    /// An error fails the task with [`ShuffleError::Record`].
    fn merge_values(&self, combiner: &mut Vec<u8>, values: Values<'_>) -> Result<(), BoxError>;

    /// Merges `others`, which are combiners of the same key, into `combiner`.
    ///
    /// # Errors
    ///
    /// An error fails the task with [`ShuffleError::Record`].
    fn merge_combiners(&self, combiner: &mut Vec<u8>, others: Values<'_>) -> Result<(), BoxError>;
}

/// An iterator over the values or combiners that are passed to an [`Aggregator`].
#[derive(Clone, Debug)]
pub struct Values<'a> {
    /// Delimited by [`Framing::Rows`].
    buffered: &'a [u8],
    last: Option<&'a [u8]>,
}

impl<'a> Iterator for Values<'a> {
    type Item = &'a [u8];

    #[inline]
    fn next(&mut self) -> Option<&'a [u8]> {
        Framing::Rows.read_record(&mut self.buffered).map(|record| record.key).or_else(|| self.last.take())
    }
}

/// An aggregator whose combiners have the same representation as its values.
pub(crate) struct Reduce<F>(pub(crate) F);

impl<F: Fn(&mut Vec<u8>, &[u8]) + Send + Sync + 'static> Aggregator for Reduce<F> {
    fn create(&self, combiner: &mut Vec<u8>, value: &[u8]) -> Result<(), BoxError> {
        combiner.extend_from_slice(value);
        Ok(())
    }

    fn merge_values(&self, combiner: &mut Vec<u8>, values: Values<'_>) -> Result<(), BoxError> {
        values.for_each(|value| self.0(combiner, value));
        Ok(())
    }

    fn merge_combiners(&self, combiner: &mut Vec<u8>, others: Values<'_>) -> Result<(), BoxError> {
        self.merge_values(combiner, others)
    }
}

/// Whether the inputs of an [`Aggregation`] have already been combined.
#[derive(Clone, Copy)]
pub(crate) enum InputKind {
    Values,
    Combiners,
}

/// An aggregator applied to one kind of input.
#[derive(Clone)]
pub(crate) struct Aggregation {
    pub(crate) aggregator: Arc<dyn Aggregator>,
    pub(crate) input_kind: InputKind,
}

impl Aggregation {
    /// Overwrites `combiner` with the combiner of `first_input`.
    #[inline]
    pub(crate) fn init_combiner(&self, combiner: &mut Vec<u8>, first_input: &[u8]) -> Result<()> {
        combiner.clear();
        match self.input_kind {
            InputKind::Values => {
                self.aggregator.create(combiner, first_input).map_err(ShuffleError::record("combine"))
            }
            InputKind::Combiners => {
                combiner.extend_from_slice(first_input);
                Ok(())
            }
        }
    }

    #[inline]
    pub(crate) fn merge_input(&self, combiner: &mut Vec<u8>, input: &[u8]) -> Result<()> {
        self.merge_inputs(combiner, Values { buffered: &[], last: Some(input) })
    }

    #[inline]
    fn merge_inputs(&self, combiner: &mut Vec<u8>, inputs: Values<'_>) -> Result<()> {
        let result = match self.input_kind {
            InputKind::Values => self.aggregator.merge_values(combiner, inputs),
            InputKind::Combiners => self.aggregator.merge_combiners(combiner, inputs),
        };
        result.map_err(ShuffleError::record("combine"))
    }
}

/// A combiner that may become large. Inputs are buffered until they are as large as the combiner, which keeps
/// the total cost linear.
#[derive(Default)]
pub(crate) struct Combiner {
    /// Excludes `buffered_inputs` until [`Self::flush_inputs`] is called.
    pub(crate) bytes: Vec<u8>,
    buffered_inputs: Vec<u8>,
}

impl Combiner {
    pub(crate) fn new(bytes: Vec<u8>) -> Self {
        Self { bytes, buffered_inputs: Vec::new() }
    }

    pub(crate) fn add_input(&mut self, aggregation: &Aggregation, input: &[u8]) -> Result<()> {
        if self.buffered_inputs.len() + input.len() < self.bytes.len() {
            Framing::Rows.write_record(&mut self.buffered_inputs, Record { key: input, value: &[] });
            return Ok(());
        }
        self.merge_buffered_inputs(aggregation, Some(input))
    }

    /// Merges all buffered inputs into `bytes`.
    pub(crate) fn flush_inputs(&mut self, aggregation: &Aggregation) -> Result<()> {
        if self.buffered_inputs.is_empty() { Ok(()) } else { self.merge_buffered_inputs(aggregation, None) }
    }

    pub(crate) fn heap_size(&self) -> usize {
        self.bytes.capacity() + self.buffered_inputs.capacity()
    }

    fn merge_buffered_inputs(&mut self, aggregation: &Aggregation, last: Option<&[u8]>) -> Result<()> {
        aggregation.merge_inputs(&mut self.bytes, Values { buffered: &self.buffered_inputs, last })?;
        self.buffered_inputs.clear();
        Ok(())
    }
}
