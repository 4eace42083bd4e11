//! Splits the input files among map tasks, and splits their text into words.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::mem;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::encoding::{decode_text, has_byte_order_mark};

/// Far longer than any real word, and within the size limit of a record.
const MAX_WORD_LEN: usize = 1 << 30;
/// The path that stands for standard input.
const STDIN_PATH: &str = "-";

pub(super) struct Input {
    splits_by_map: Vec<Vec<Split>>,
    /// The total size of the regular files. Pipes and standard input count as empty.
    pub(super) known_bytes: u64,
}

/// The part of one file that one map reads.
struct Split {
    path: PathBuf,
    /// The offsets at which the words of this split start. The last word may extend beyond them.
    offsets: Range<u64>,
}

struct InputFile {
    path: PathBuf,
    len: u64,
    is_splittable: bool,
}

impl Input {
    /// Divides the files at `paths` into maps of about equal size.
    pub(super) fn plan_maps(mut paths: Vec<PathBuf>) -> Result<Self> {
        // As with `cat - -`, only the first occurrence reads standard input.
        let mut has_stdin = false;
        paths.retain(|path| !is_stdin(path) || !mem::replace(&mut has_stdin, true));
        let files: Vec<_> = paths.into_iter().map(InputFile::new).collect::<Result<_>>()?;
        let known_bytes: u64 = files.iter().map(|file| file.len).sum();
        let bytes_per_map = known_bytes.div_ceil(8).clamp(64 << 10, 256 << 20);

        let mut splits_by_map = Vec::new();
        let mut splits = Vec::new();
        let mut capacity = bytes_per_map;
        for InputFile { path, len, is_splittable } in files {
            if capacity == 0 {
                splits_by_map.push(mem::take(&mut splits));
                capacity = bytes_per_map;
            }
            let mut start = 0;
            while is_splittable && len - start > capacity {
                splits.push(Split { path: path.clone(), offsets: start..start + capacity });
                splits_by_map.push(mem::take(&mut splits));
                start += capacity;
                capacity = bytes_per_map;
            }
            splits.push(Split { path, offsets: start..u64::MAX });
            capacity = capacity.saturating_sub(len - start);
        }
        splits_by_map.push(splits);
        Ok(Self { splits_by_map, known_bytes })
    }

    pub(super) fn map_count(&self) -> u32 {
        self.splits_by_map.len() as u32
    }

    /// Calls `on_word` with each word of map `map_index`, and `on_progress` with the number of bytes
    /// consumed after each read.
    pub(super) fn read_words(
        &self,
        map_index: u32,
        mut on_word: impl FnMut(&[u8]) -> Result<()>,
        on_progress: impl Fn(u64) -> Result<()>,
    ) -> Result<()> {
        let splits = &self.splits_by_map[map_index as usize];
        splits.iter().try_for_each(|split| split.read_words(&mut on_word, &on_progress))
    }
}

impl InputFile {
    fn new(path: PathBuf) -> Result<Self> {
        if is_stdin(&path) {
            return Ok(Self { path, len: 0, is_splittable: false });
        }
        let metadata = fs::metadata(&path).with_context(|| describe_read_error(&path))?;
        ensure!(!metadata.is_dir(), "{path:?} is a directory: pass the files in it");
        if !metadata.is_file() {
            return Ok(Self { path, len: 0, is_splittable: false });
        }
        // After a byte-order mark, offsets in the decoded text differ from offsets in the file.
        let has_bom =
            File::open(&path).and_then(has_byte_order_mark).with_context(|| describe_read_error(&path))?;
        Ok(Self { path, len: metadata.len(), is_splittable: !has_bom })
    }
}

impl Split {
    fn read_words(
        &self,
        mut on_word: impl FnMut(&[u8]) -> Result<()>,
        on_progress: impl Fn(u64) -> Result<()>,
    ) -> Result<()> {
        let Self { path, offsets } = self;
        // The byte before the split shows whether its first bytes belong to a word of the previous split.
        let mut offset = offsets.start.saturating_sub(1);
        let mut is_in_previous_split = offsets.start > 0;
        let text = self.open_text(offset).with_context(|| describe_read_error(path))?;
        let mut reader = BufReader::with_capacity(128 << 10, text);
        // The beginning of a word that continues in the next buffer.
        let mut partial_word = Vec::new();
        while offset < offsets.end || !partial_word.is_empty() {
            let buffer = reader.fill_buf().with_context(|| describe_read_error(path))?;
            let buffer_len = buffer.len();
            if buffer_len == 0 {
                break;
            }
            let buffer_offset = offset;
            for token in buffer.split_inclusive(|&byte| is_whitespace(byte)) {
                if offset >= offsets.end && partial_word.is_empty() {
                    break;
                }
                offset += token.len() as u64;
                match token {
                    [word @ .., separator] if is_whitespace(*separator) => {
                        if !partial_word.is_empty() {
                            partial_word.extend_from_slice(word);
                            on_word(&mem::take(&mut partial_word))?;
                        } else if !is_in_previous_split && !word.is_empty() {
                            on_word(word)?;
                        }
                        is_in_previous_split = false;
                    }
                    _ if is_in_previous_split => {}
                    word_prefix => partial_word.extend_from_slice(word_prefix),
                }
            }
            ensure!(
                partial_word.len() <= MAX_WORD_LEN,
                "{path:?} has a word of more than {MAX_WORD_LEN} bytes"
            );
            on_progress(offset.min(offsets.end).saturating_sub(buffer_offset.max(offsets.start)))?;
            reader.consume(buffer_len);
        }
        if !partial_word.is_empty() {
            on_word(&partial_word)?;
        }
        Ok(())
    }

    /// Opens the file at `offset`, which is 0 for any file that has a byte-order mark.
    fn open_text(&self, offset: u64) -> io::Result<Box<dyn Read>> {
        if is_stdin(&self.path) {
            return decode_text(io::stdin());
        }
        let mut file = File::open(&self.path)?;
        if offset == 0 {
            return decode_text(file);
        }
        file.seek(SeekFrom::Start(offset))?;
        Ok(Box::new(file))
    }
}

fn is_stdin(path: &Path) -> bool {
    path.as_os_str() == STDIN_PATH
}

fn describe_read_error(path: &Path) -> String {
    if is_stdin(path) { "cannot read standard input".to_owned() } else { format!("cannot read {path:?}") }
}

/// Matches C's `isspace`. Rust's `is_ascii_whitespace` excludes the vertical tab.
fn is_whitespace(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t'..=b'\r')
}
