//! Variable-length integers in unsigned LEB128.

/// Appends `value` to `output`.
#[inline]
pub(crate) fn write_u64(output: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        output.push(value as u8 | 0x80);
        value >>= 7;
    }
    output.push(value as u8);
}

/// Returns the encoded length of `value` in bytes.
#[inline]
pub(crate) fn encoded_len(value: u64) -> usize {
    (value | 1).ilog2() as usize / 7 + 1
}

/// Decodes a value from the start of `input`, and advances past it. Returns `None` if `input` is truncated
/// or the encoding is longer than ten bytes.
#[inline]
pub(crate) fn read_u64(input: &mut &[u8]) -> Option<u64> {
    if let [byte @ ..0x80, remaining @ ..] = *input {
        *input = remaining;
        return Some((*byte).into());
    }
    let mut value = 0;
    for (index, &byte) in input.iter().take(10).enumerate() {
        value |= u64::from(byte & 0x7f) << (7 * index);
        if byte < 0x80 {
            *input = &input[index + 1..];
            return Some(value);
        }
    }
    None
}
