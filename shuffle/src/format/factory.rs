//! The traits that define a format.

use std::any::Any;

use crate::error::Result;
use crate::read::BatchDecoder;
use crate::resources::TaskResources;
use crate::write::{MapAttempt, ShuffleWriter};

/// The kind of records in a shuffle: [`Pairs`](crate::Pairs), [`Typed`](crate::Typed), [`Rows`](crate::Rows),
/// [`Opaque`](crate::Opaque), or `Arrow`. Programs use a format only as a type parameter.
pub trait Format: Send + Sync + 'static {
    /// The item that a reader yields.
    type Batch: Send + 'static;
}

/// A format whose keys are bytes, so that a [`KeyOrder`](crate::KeyOrder) can sort them.
pub trait ByteKeys: Format {}

/// Creates the writers and decoders of one shuffle with format `F`.
pub(crate) trait FormatFactory<F: Format>: Any + Send + Sync {
    fn create_writer(&self, attempt: MapAttempt) -> Result<ShuffleWriter<F>>;

    fn create_decoder(&self, resources: &TaskResources) -> Box<dyn BatchDecoder<F::Batch>>;
}
