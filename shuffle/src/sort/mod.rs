//! External sorting and aggregation, for more records than fit in memory.

mod arena;
mod buffer;
mod index;
mod merge;
mod order;
mod sorter;
mod table;

pub(crate) use order::HashFunction;
pub(crate) use sorter::{ExternalSorter, SortOptions, SortedRecords};
