//! The encoding of the state file, specified in `docs/formats.md`. Every later release must still decode it.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bytes::BufMut;
use croupier_transport::protocol::{DecodeError, FieldReader, PutFields};

use super::config::MAX_DIRECTORIES;
use crate::executor_id::ExecutorId;
use crate::files::{ChecksumAlgorithm, LocalDirs};

pub(super) const FORMAT_VERSION: u32 = 1;
const FILE_MAGIC: &[u8; 8] = b"CROUPIER";
/// Starts each record, so that the parser can resynchronize after corrupt bytes.
const RECORD_MARKER: &[u8; 4] = b"\xffREC";
const KIND_REGISTERED: u8 = 1;
const KIND_UNREGISTERED: u8 = 2;

/// The directories in which an executor stores its files.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Location {
    /// The layout, with canonical paths.
    pub(super) dirs: LocalDirs,
    /// For each directory, the number of leading path components that form its file system's mount point.
    pub(super) mount_depths: Box<[u32]>,
}

impl Location {
    /// Iterates over each directory and its mount point.
    pub(super) fn iter_mounts(&self) -> impl Iterator<Item = (&Path, &Path)> {
        self.dirs.dirs().iter().zip(&self.mount_depths).map(|(directory, &depth)| {
            let levels_up = directory.components().count().saturating_sub(depth as usize);
            (&**directory, directory.ancestors().nth(levels_up).unwrap_or(directory))
        })
    }
}

/// The result of parsing a state file.
#[derive(Default)]
pub(super) struct Contents {
    /// The format version, or `None` if the header is corrupt.
    pub(super) version: Option<u32>,
    /// The executors that are registered after all records have been applied in order.
    pub(super) executors: BTreeMap<ExecutorId, Location>,
    /// The number of valid records.
    pub(super) record_count: usize,
    /// The number of bytes outside any valid header or record.
    pub(super) corrupt_len: usize,
    /// Whether the only corruption is a truncated last record, which a crash during a write causes.
    pub(super) is_only_truncated: bool,
}

pub(super) fn encode_header(version: u32) -> Vec<u8> {
    let mut header = [&FILE_MAGIC[..], &version.to_be_bytes()].concat();
    header.put_u32(compute_checksum(&header));
    header
}

/// Appends to `output` a record that registers `id` at `location`, or unregisters it if that is `None`.
pub(super) fn encode_record(output: &mut Vec<u8>, id: &ExecutorId, location: Option<&Location>) {
    let mut payload = vec![if location.is_some() { KIND_REGISTERED } else { KIND_UNREGISTERED }];
    payload.put_str(&id.app);
    payload.put_str(&id.executor);
    if let Some(Location { dirs, mount_depths }) = location {
        payload.put_u32(dirs.sub_dirs());
        let entries: Vec<_> = dirs.dirs().iter().zip(mount_depths).collect();
        payload.put_array(&entries, |output, (directory, depth)| {
            output.put_counted(directory.as_os_str().as_bytes());
            output.put_u32(**depth);
        });
    }
    let mut prefixed_payload = Vec::new();
    prefixed_payload.put_counted(&payload);
    output.put_slice(RECORD_MARKER);
    output.put_u32(compute_checksum(&prefixed_payload));
    output.put_slice(&prefixed_payload);
}

/// Decodes every valid record in `bytes`, and skips corrupt ranges.
pub(super) fn parse_file(bytes: &[u8]) -> Contents {
    let mut contents = Contents::default();
    let mut remaining = bytes;
    if let Some(&version) = bytes.get(FILE_MAGIC.len()..).and_then(<[u8]>::first_chunk)
        && let Some(records) = bytes.strip_prefix(&encode_header(u32::from_be_bytes(version))[..])
    {
        contents.version = Some(u32::from_be_bytes(version));
        remaining = records;
    }
    while !remaining.is_empty() {
        let mut fields = FieldReader::new(remaining);
        match decode_record(&mut fields) {
            Ok((id, location)) => {
                match location {
                    Some(location) => contents.executors.insert(id, location),
                    None => contents.executors.remove(&id),
                };
                contents.record_count += 1;
                contents.is_only_truncated = false;
                remaining = fields.rest();
            }
            Err(error) => {
                let next_marker = remaining[1..].array_windows().position(|bytes| bytes == RECORD_MARKER);
                let skipped_len = next_marker.map_or(remaining.len(), |position| position + 1);
                contents.is_only_truncated = error == DecodeError::Truncated
                    && contents.version.is_some()
                    && contents.corrupt_len == 0;
                contents.corrupt_len += skipped_len;
                remaining = &remaining[skipped_len..];
            }
        }
    }
    contents
}

fn decode_record(fields: &mut FieldReader<'_>) -> Result<(ExecutorId, Option<Location>), DecodeError> {
    const CORRUPT: DecodeError = DecodeError::Invalid("a corrupt record");
    if fields.take(RECORD_MARKER.len())? != RECORD_MARKER {
        return Err(CORRUPT);
    }
    let expected_checksum = fields.i32()?.cast_unsigned();
    let checked_bytes = fields.rest();
    let mut payload = FieldReader::new(fields.bytes()?);
    if compute_checksum(&checked_bytes[..checked_bytes.len() - fields.rest().len()]) != expected_checksum {
        return Err(CORRUPT);
    }
    let kind = payload.u8()?;
    let id = ExecutorId::new(payload.str()?, payload.str()?);
    let location = match kind {
        KIND_REGISTERED => {
            let sub_dirs = payload.u31()?;
            let decode_entry = |fields: &mut FieldReader<'_>| {
                Ok((PathBuf::from(OsStr::from_bytes(fields.bytes()?)), fields.u31()?))
            };
            let (directories, depths): (Vec<_>, Vec<_>) =
                payload.array(MAX_DIRECTORIES, decode_entry)?.into_iter().unzip();
            let dirs = LocalDirs::new(directories, sub_dirs).or(Err(CORRUPT))?;
            Some(Location { dirs, mount_depths: depths.into() })
        }
        KIND_UNREGISTERED => None,
        _ => return Err(CORRUPT),
    };
    payload.finish().map(|()| (id, location))
}

fn compute_checksum(bytes: &[u8]) -> u32 {
    ChecksumAlgorithm::Crc32c.checksum(bytes)
}
