//! The shuffle library: writers, spills, formats, the tracker and the reader.

mod arrow;
mod arrow_keys;
mod arrow_layouts;
mod arrow_model;
mod arrow_packed;
mod arrow_released;
mod async_writer;
mod codecs;
mod commit;
mod corruption;
mod engine;
mod files;
mod formats;
mod model;
mod partitioners;
mod paused_readers;
mod read_plan;
mod reader;
mod recovery;
mod spills;
mod support;
mod tracker;
mod typed_keys;
mod typed_records;
mod writers;

use croupier_shuffle::WriterKind;

const WRITERS: [WriterKind; 3] = [WriterKind::Bypass, WriterKind::Serialized, WriterKind::Sort];
