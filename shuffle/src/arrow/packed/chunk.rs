//! A chunk: a header, and sections that hold consecutive rows of one partition.

use std::ops::Range;

use arrow_buffer::Buffer;
use arrow_schema::ArrowError;

use super::store::Value;
use crate::arrow::batches::BATCH_ROWS;
use crate::varint;

/// The first byte of a chunk. An IPC stream starts with 0xff.
pub(in crate::arrow) const MAGIC: u8 = 0xc1;
/// The number of variants of [`Section`].
pub(in crate::arrow) const SECTION_COUNT: usize = 4;
/// The magic byte, the hash of the types, and the longest varints for two counts and the length of each section.
const MAX_HEADER_LEN: usize = 5 + 10 * (3 + SECTION_COUNT);
/// The limit on the decoded size of a chunk, not counting its largest value, unless it has only one row.
const TARGET_DECODED_SIZE: usize = 1 << 20;
/// No writer exceeds this decoded size, because rows have a size limit.
const MAX_DECODED_SIZE: usize = 1 << 31;
/// A longer body is allocated as it arrives, since its declared length may be corrupt.
const MAX_PREALLOCATED_LEN: usize = 4 << 20;

pub(super) type Result<T> = std::result::Result<T, ArrowError>;

/// The columns append to sections by the kind of data, so that each kind can be compressed or stored.
#[derive(Clone, Copy)]
pub(super) enum Section {
    /// Tags, counts and bit-packed integers, which seldom compress.
    Packed,
    /// Integers of four to eight bytes.
    Wide,
    Bitmaps,
    /// String and binary data.
    Bytes,
}

/// The rows do not fit one chunk.
pub(in crate::arrow) struct ChunkFull;

/// Builds one chunk at a time, reusing its buffers.
#[derive(Default)]
pub(in crate::arrow) struct ChunkWriter {
    sections: [Vec<u8>; SECTION_COUNT],
    row_count: usize,
    decoded_size: usize,
    largest_value_len: usize,
    max_size: usize,
}

impl ChunkWriter {
    /// The approximate limit on the memory of a writer whose chunks have several rows.
    pub(in crate::arrow) const MAX_MEMORY_SIZE: usize = 2 * TARGET_DECODED_SIZE;

    /// Starts a chunk of `row_count` rows. A single row never fails with [`ChunkFull`].
    pub(in crate::arrow) fn start_chunk(&mut self, row_count: usize) {
        self.sections.iter_mut().for_each(Vec::clear);
        self.row_count = row_count;
        self.decoded_size = 0;
        self.largest_value_len = 0;
        self.max_size = if row_count > 1 { TARGET_DECODED_SIZE } else { usize::MAX };
    }

    /// Whether twice as many such rows would fit a chunk easily.
    pub(in crate::arrow) fn is_small(&self) -> bool {
        self.decoded_size - self.largest_value_len < TARGET_DECODED_SIZE / 3
    }

    /// Returns the sections, with the header at the start of the first. `ipc_len` bytes of IPC messages must
    /// follow them.
    pub(in crate::arrow) fn finish_chunk(&mut self, type_hash: u32, ipc_len: usize) -> &[Vec<u8>] {
        let body_len = self.sections[0].len();
        let section_lens = self.sections.each_ref().map(Vec::len);
        let first_section = &mut self.sections[0];
        first_section.push(MAGIC);
        first_section.extend_from_slice(&type_hash.to_le_bytes());
        for field in [self.row_count, self.decoded_size, ipc_len].into_iter().chain(section_lens) {
            varint::write_u64(first_section, field as u64);
        }
        first_section.rotate_left(body_len);
        &self.sections
    }

    /// Adds `bytes` to the decoded size.
    #[inline]
    pub(super) fn add_decoded_size(&mut self, bytes: usize) -> std::result::Result<(), ChunkFull> {
        self.decoded_size += bytes;
        if self.decoded_size - self.largest_value_len > self.max_size { Err(ChunkFull) } else { Ok(()) }
    }

    /// Appends `value` to [`Section::Bytes`]. The largest value is exempt from the limit, so that a large
    /// value that many views share is not stored once for each.
    #[inline]
    pub(super) fn write_value(&mut self, value: Value<'_>) -> std::result::Result<(), ChunkFull> {
        self.largest_value_len = self.largest_value_len.max(value.len);
        self.add_decoded_size(value.len)?;
        value.append_to(self.section_mut(Section::Bytes));
        Ok(())
    }

    pub(super) fn write_varint(&mut self, value: u64) {
        varint::write_u64(self.section_mut(Section::Packed), value);
    }

    #[inline]
    pub(super) fn section_mut(&mut self, section: Section) -> &mut Vec<u8> {
        &mut self.sections[section as usize]
    }
}

/// A chunk that has been read completely. Its sections have not been validated.
pub(in crate::arrow) struct Chunk {
    pub(in crate::arrow) row_count: usize,
    /// The size of the packed columns as arrays.
    pub(in crate::arrow) decoded_size: usize,
    section_lens: [usize; SECTION_COUNT],
    /// The length of the sections and the IPC messages.
    body_len: usize,
    body: Vec<u8>,
}

impl Chunk {
    /// Parses the header at the start of `input`, and advances past it. Returns `None` if it is incomplete.
    fn parse_header(input: &mut &[u8], type_hash: Option<u32>) -> Result<Option<Self>> {
        let Some((&[magic, hash @ ..], remaining)) = input.split_first_chunk::<5>() else { return Ok(None) };
        if magic != MAGIC {
            return Err(create_error(format!("it starts with {magic:#04x}, expected {MAGIC:#04x}")));
        }
        if Some(u32::from_le_bytes(hash)) != type_hash {
            return Err(create_error("it was written with other column types"));
        }
        *input = remaining;
        let mut fields = [0; 3 + SECTION_COUNT];
        for field in &mut fields {
            let Some(value) = varint::read_u64(input) else { return Ok(None) };
            *field = usize::try_from(value).unwrap_or(usize::MAX);
        }
        let [row_count, decoded_size, ipc_len, section_lens @ ..] = fields;
        if !(1..=BATCH_ROWS).contains(&row_count) || decoded_size > MAX_DECODED_SIZE {
            return Err(create_error(format!("it declares {row_count} rows of {decoded_size} bytes")));
        }
        let body_len = section_lens.into_iter().fold(ipc_len, usize::saturating_add);
        let body = Vec::with_capacity(body_len.min(MAX_PREALLOCATED_LEN));
        Ok(Some(Self { row_count, decoded_size, section_lens, body_len, body }))
    }

    /// Removes and returns the IPC messages of the columns that are not packed.
    pub(in crate::arrow) fn take_ipc_messages(&mut self) -> Buffer {
        let sections_len = self.section_lens.iter().sum();
        let messages = Buffer::from(&self.body[sections_len..]);
        self.body.truncate(sections_len);
        self.body.shrink_to_fit();
        messages
    }

    pub(in crate::arrow) fn memory_size(&self) -> usize {
        self.body.capacity()
    }

    pub(super) fn create_cursor(&self) -> ChunkCursor<'_> {
        let mut remaining = &self.body[..];
        let sections = self.section_lens.map(|len| {
            let section;
            (section, remaining) = remaining.split_at(len);
            section
        });
        ChunkCursor { sections, remaining_size: self.decoded_size }
    }
}

/// Collects chunks from input that is split at arbitrary positions.
#[derive(Default)]
pub(in crate::arrow) struct ChunkAssembler {
    /// The start of an incomplete header.
    header: Vec<u8>,
    /// A chunk whose body is incomplete.
    chunk: Option<Chunk>,
}

impl ChunkAssembler {
    /// Consumes `input` up to the end of the next chunk. Returns `None` if `input` is exhausted first.
    pub(in crate::arrow) fn read_chunk(
        &mut self,
        input: &mut Buffer,
        type_hash: Option<u32>,
    ) -> Result<Option<Chunk>> {
        if self.chunk.is_none() {
            self.chunk = self.read_header(input, type_hash)?;
        }
        let Some(chunk) = &mut self.chunk else { return Ok(None) };
        let len = input.len().min(chunk.body_len - chunk.body.len());
        chunk.body.extend_from_slice(&input[..len]);
        input.advance(len);
        Ok(self.chunk.take_if(|chunk| chunk.body.len() == chunk.body_len))
    }

    /// Whether the input so far ends with a complete chunk.
    pub(in crate::arrow) fn is_between_chunks(&self) -> bool {
        self.header.is_empty() && self.chunk.is_none()
    }

    fn read_header(&mut self, input: &mut Buffer, type_hash: Option<u32>) -> Result<Option<Chunk>> {
        let previous_len = self.header.len();
        self.header.extend_from_slice(&input[..input.len().min(MAX_HEADER_LEN - previous_len)]);
        let mut remaining = &self.header[..];
        let chunk = Chunk::parse_header(&mut remaining, type_hash)?;
        if chunk.is_some() {
            input.advance(self.header.len() - remaining.len() - previous_len);
            self.header.clear();
        } else if self.header.len() < MAX_HEADER_LEN {
            input.advance(input.len());
        } else {
            return Err(create_error("its header has an invalid varint"));
        }
        Ok(chunk)
    }
}

/// The unread part of each section of a chunk.
pub(super) struct ChunkCursor<'a> {
    sections: [&'a [u8]; SECTION_COUNT],
    /// The part of the header's decoded size that the columns have not used.
    remaining_size: usize,
}

impl<'a> ChunkCursor<'a> {
    pub(super) fn read_bytes(&mut self, section: Section, len: usize) -> Result<&'a [u8]> {
        let bytes = self.sections[section as usize].split_off(..len);
        bytes.ok_or_else(|| create_error("a column extends past the end of its section"))
    }

    pub(super) fn read_varint(&mut self) -> Result<u64> {
        varint::read_u64(&mut self.sections[Section::Packed as usize])
            .ok_or_else(|| create_error("a column has an invalid varint"))
    }

    /// Must precede the allocation of `bytes`, because a few corrupt bytes can declare any number of values.
    pub(super) fn claim_decoded_size(&mut self, bytes: usize) -> Result<()> {
        let remaining_size = self.remaining_size.checked_sub(bytes);
        self.remaining_size = remaining_size
            .ok_or_else(|| create_error("its columns exceed the decoded size in its header"))?;
        Ok(())
    }

    pub(super) fn check_exhausted(&self) -> Result<()> {
        if self.sections.iter().any(|section| !section.is_empty()) {
            return Err(create_error("a section has bytes after its last column"));
        }
        Ok(())
    }
}

/// The values of one column of one chunk that belong to the batch being decoded.
#[derive(Clone)]
pub(super) struct Selection {
    /// The number of values in the chunk.
    pub(super) value_count: usize,
    /// A part of `0..value_count`.
    pub(super) range: Range<usize>,
}

pub(super) fn count_selected(selections: &[Selection]) -> usize {
    selections.iter().map(|selection| selection.range.len()).sum()
}

#[cold]
pub(super) fn create_error(reason: impl std::fmt::Display) -> ArrowError {
    ArrowError::ParseError(format!("a packed chunk is invalid: {reason}"))
}
