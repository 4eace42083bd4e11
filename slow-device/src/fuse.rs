//! A FUSE file system in which every name refers to one file of fixed size. It implements only what a loop device
//! needs of protocol 7.31. The structures are those of `<linux/fuse.h>`, in native byte order.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;

use bytes::{Buf, BufMut};
use rustix::io::Errno;

const LOOKUP: u32 = 1;
const FORGET: u32 = 2;
const GETATTR: u32 = 3;
const OPEN: u32 = 14;
const READ: u32 = 15;
const WRITE: u32 = 16;
const RELEASE: u32 = 18;
const FSYNC: u32 = 20;
const FLUSH: u32 = 25;
const INIT: u32 = 26;
const INTERRUPT: u32 = 36;
const BATCH_FORGET: u32 = 42;

const FUSE_BIG_WRITES: u32 = 1 << 5;
const FOPEN_DIRECT_IO: u32 = 1;

const IN_HEADER_LEN: usize = 40;
const OUT_HEADER_LEN: usize = 16;
const WRITE_IN_LEN: usize = 40;
const INIT_OUT_LEN: usize = 64;
const MAX_WRITE_LEN: u32 = 128 << 10;
/// The root directory is node 1.
const IMAGE_NODE: u64 = 2;
const CACHE_TIMEOUT_SECONDS: u64 = 3600;

/// Serves `image` on `connection`, a mounted `/dev/fuse`, until it is unmounted. Calls `before_read` with the offset
/// and length of each read.
pub(crate) fn serve_image(
    mut connection: &File,
    image: &File,
    mut before_read: impl FnMut(u64, u32),
) -> io::Result<()> {
    let image_len = image.metadata()?.len();
    let mut buffer = vec![0; 2 * MAX_WRITE_LEN as usize];
    loop {
        let request_len = match connection.read(&mut buffer) {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::NODEV) => return Ok(()),
            result => result?,
        };
        let (mut header, body) = buffer[..request_len].split_at(IN_HEADER_LEN);
        header.advance(size_of::<u32>());
        let opcode = header.get_u32_ne();
        let request_id = header.get_u64_ne();
        let node = header.get_u64_ne();
        let result = match opcode {
            INIT => Ok(encode_init()),
            LOOKUP => Ok(encode_entry(image_len)),
            GETATTR => Ok(encode_attributes_response(node, image_len)),
            OPEN => Ok(encode_open()),
            READ => {
                let (offset, len) = decode_range(body);
                before_read(offset, len);
                let mut data = vec![0; len as usize];
                image.read_exact_at(&mut data, offset)?;
                Ok(data)
            }
            WRITE => {
                let (offset, len) = decode_range(body);
                image.write_all_at(&body[WRITE_IN_LEN..], offset)?;
                Ok([len, 0].map(u32::to_ne_bytes).concat())
            }
            RELEASE | FSYNC | FLUSH => Ok(Vec::new()),
            // These have no response.
            FORGET | BATCH_FORGET | INTERRUPT => continue,
            _ => Err(Errno::NOSYS),
        };
        match connection.write_all(&encode_response(request_id, result)) {
            // The kernel has abandoned the request.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            result => result?,
        }
    }
}

/// Returns the offset and length in a `fuse_read_in` or `fuse_write_in`.
fn decode_range(body: &[u8]) -> (u64, u32) {
    let mut fields = &body[size_of::<u64>()..];
    (fields.get_u64_ne(), fields.get_u32_ne())
}

/// Encodes a `fuse_out_header` and its body.
fn encode_response(request_id: u64, result: Result<Vec<u8>, Errno>) -> Vec<u8> {
    let error = result.as_ref().err().map_or(0, |errno| -errno.raw_os_error());
    let body = result.unwrap_or_default();
    let mut response = Vec::with_capacity(OUT_HEADER_LEN + body.len());
    response.put_u32_ne((OUT_HEADER_LEN + body.len()) as u32);
    response.put_i32_ne(error);
    response.put_u64_ne(request_id);
    response.extend(body);
    response
}

/// Encodes a `fuse_init_out`.
fn encode_init() -> Vec<u8> {
    let mut body = Vec::new();
    body.put_u32_ne(7); // major
    body.put_u32_ne(31); // minor
    body.put_u32_ne(0); // max_readahead
    body.put_u32_ne(FUSE_BIG_WRITES);
    body.put_u16_ne(16); // max_background
    body.put_u16_ne(12); // congestion_threshold
    body.put_u32_ne(MAX_WRITE_LEN);
    body.resize(INIT_OUT_LEN, 0);
    body
}

/// Encodes a `fuse_entry_out` for the image.
fn encode_entry(image_len: u64) -> Vec<u8> {
    let mut body = Vec::new();
    body.put_u64_ne(IMAGE_NODE);
    body.put_u64_ne(0); // generation
    body.put_u64_ne(CACHE_TIMEOUT_SECONDS); // entry_valid
    body.put_u64_ne(CACHE_TIMEOUT_SECONDS); // attr_valid
    body.put_bytes(0, 8); // The nanoseconds of both
    put_attributes(&mut body, IMAGE_NODE, image_len);
    body
}

/// Encodes a `fuse_attr_out`.
fn encode_attributes_response(node: u64, image_len: u64) -> Vec<u8> {
    let mut body = Vec::new();
    body.put_u64_ne(CACHE_TIMEOUT_SECONDS);
    body.put_bytes(0, 8); // Nanoseconds and padding
    put_attributes(&mut body, node, image_len);
    body
}

/// Appends a `fuse_attr`.
fn put_attributes(body: &mut Vec<u8>, node: u64, image_len: u64) {
    let (size, mode) = if node == IMAGE_NODE { (image_len, 0o100_600) } else { (0, 0o040_700) };
    body.put_u64_ne(node);
    body.put_u64_ne(size);
    body.put_bytes(0, 44); // blocks and three timestamps
    body.put_u32_ne(mode);
    body.put_u32_ne(1); // nlink
    body.put_bytes(0, 12); // uid, gid and rdev
    body.put_u32_ne(4096); // blksize
    body.put_u32_ne(0); // flags
}

/// Encodes a `fuse_open_out`. Direct I/O keeps the image out of the page cache, so every read reaches the device.
fn encode_open() -> Vec<u8> {
    let mut body = Vec::new();
    body.put_u64_ne(0); // fh
    body.put_u32_ne(FOPEN_DIRECT_IO);
    body.put_u32_ne(0); // padding
    body
}
