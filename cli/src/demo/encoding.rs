//! Interprets the byte-order mark of an input.

use std::io::{self, Cursor, Read};

const UTF8_BOM: &[u8] = b"\xef\xbb\xbf";
const UTF16_LE_BOM: &[u8] = b"\xff\xfe";
const UTF16_BE_BOM: &[u8] = b"\xfe\xff";
/// The number of UTF-16 bytes that are converted at a time.
const CHUNK_LEN: u64 = 64 << 10;

pub(super) fn has_byte_order_mark(mut reader: impl Read) -> io::Result<bool> {
    let prefix = read_prefix(&mut reader)?;
    Ok([UTF8_BOM, UTF16_LE_BOM, UTF16_BE_BOM].iter().any(|bom| prefix.starts_with(bom)))
}

/// Returns `reader` without its byte-order mark, converted to UTF-8 if that mark is UTF-16's. Input with
/// no mark is unchanged.
pub(super) fn decode_text(mut reader: impl Read + 'static) -> io::Result<Box<dyn Read>> {
    let prefix = read_prefix(&mut reader)?;
    let skip_bom = |bom: &[u8]| Cursor::new(prefix[bom.len()..].to_vec()).chain(reader);
    Ok(if prefix.starts_with(UTF16_LE_BOM) {
        Box::new(Utf16Reader::new(skip_bom(UTF16_LE_BOM), u16::from_le_bytes))
    } else if prefix.starts_with(UTF16_BE_BOM) {
        Box::new(Utf16Reader::new(skip_bom(UTF16_BE_BOM), u16::from_be_bytes))
    } else if prefix == UTF8_BOM {
        Box::new(skip_bom(UTF8_BOM))
    } else {
        Box::new(skip_bom(&[]))
    })
}

fn read_prefix(reader: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut prefix = Vec::new();
    reader.take(UTF8_BOM.len() as u64).read_to_end(&mut prefix)?;
    Ok(prefix)
}

/// Converts UTF-16 to UTF-8. An unpaired surrogate becomes U+FFFD.
struct Utf16Reader<R> {
    reader: R,
    decode_unit: fn([u8; 2]) -> u16,
    /// Code units that have been read and not converted: at most one high surrogate between chunks.
    units: Vec<u16>,
    converted: Cursor<String>,
}

impl<R: Read> Utf16Reader<R> {
    fn new(reader: R, decode_unit: fn([u8; 2]) -> u16) -> Self {
        Self { reader, decode_unit, units: Vec::new(), converted: Cursor::default() }
    }

    fn convert_chunk(&mut self) -> io::Result<()> {
        let mut bytes = Vec::new();
        let has_more = (&mut self.reader).take(CHUNK_LEN).read_to_end(&mut bytes)? as u64 == CHUNK_LEN;
        let (pairs, []) = bytes.as_chunks() else {
            let message = "it has a UTF-16 byte-order mark, but an odd number of bytes";
            return Err(io::Error::new(io::ErrorKind::InvalidData, message));
        };
        self.units.extend(pairs.iter().copied().map(self.decode_unit));
        let high_surrogate = self.units.pop_if(|unit| has_more && (0xd800..0xdc00).contains(unit));
        self.converted = Cursor::new(String::from_utf16_lossy(&self.units));
        self.units = Vec::from_iter(high_surrogate);
        Ok(())
    }
}

impl<R: Read> Read for Utf16Reader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.converted.position() == self.converted.get_ref().len() as u64 {
            self.convert_chunk()?;
        }
        self.converted.read(buffer)
    }
}
