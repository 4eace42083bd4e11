use std::cell::RefCell;

use super::skew::{MAX_SKEW_LEN, get_skew_len};

/// Enough for every buffer of one encrypted connection.
const MAX_CACHED_COUNT: usize = 8;
const MAX_CACHED_LEN: usize = (512 << 10) + MAX_SKEW_LEN;

thread_local! {
    /// Released buffers, sorted by length. A thread polls one connection at a time, so its connections reuse
    /// the same few buffers, which are initialized and in the CPU's cache.
    static CACHE: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// A byte queue whose spare capacity is an initialized slice, which system calls can fill in safe code.
#[derive(Debug, Default)]
pub(crate) struct Staging {
    bytes: Vec<u8>,
    start: usize,
    end: usize,
}

impl Staging {
    pub(crate) fn filled(&self) -> &[u8] {
        &self.bytes[self.start..self.end]
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.start == self.end
    }

    pub(crate) fn capacity(&self) -> usize {
        self.bytes.capacity()
    }

    /// Returns `len` writable bytes, with arbitrary content, after the filled ones. [`commit`](Self::commit)
    /// adds them to the queue.
    #[inline]
    pub(crate) fn spare(&mut self, len: usize) -> &mut [u8] {
        if self.end + len > self.bytes.len() {
            self.reserve(len);
        }
        &mut self.bytes[self.end..self.end + len]
    }

    pub(crate) fn commit(&mut self, len: usize) {
        self.end += len;
    }

    pub(crate) fn consume(&mut self, len: usize) {
        self.start += len;
        if self.is_empty() {
            self.start = get_skew_len(self.bytes.as_ptr()).min(self.bytes.len());
            self.end = self.start;
        }
    }

    /// Releases the buffer if at most a quarter of it is filled. The filled bytes move to a buffer of their
    /// exact size. This is cheap enough to call at the end of each poll.
    #[inline]
    pub(crate) fn release(&mut self) {
        if !self.bytes.is_empty() && self.filled().len() <= self.bytes.len() / 4 {
            self.replace_buffer(self.filled().to_vec());
        }
    }

    fn reserve(&mut self, additional_len: usize) {
        let required_len = MAX_SKEW_LEN + self.filled().len() + additional_len;
        if required_len > self.bytes.len()
            && let Some(mut cached) = take_cached_buffer(self.bytes.len())
        {
            cached[..self.filled().len()].copy_from_slice(self.filled());
            self.replace_buffer(cached);
        }
        self.bytes.resize(self.bytes.len().max(required_len), 0);
        let start = get_skew_len(self.bytes.as_ptr());
        self.bytes.copy_within(self.start..self.end, start);
        self.end = start + self.filled().len();
        self.start = start;
    }

    /// Switches to `bytes`, which must start with a copy of the filled bytes.
    fn replace_buffer(&mut self, bytes: Vec<u8>) {
        self.end -= self.start;
        self.start = 0;
        cache_buffer(std::mem::replace(&mut self.bytes, bytes));
    }
}

/// Takes the thread's largest buffer, if it is longer than `current_len`.
fn take_cached_buffer(current_len: usize) -> Option<Vec<u8>> {
    CACHE.with_borrow_mut(|cache| cache.pop_if(|buffer| buffer.len() > current_len))
}

/// Adds `buffer` to the thread's cache, which keeps the largest.
fn cache_buffer(buffer: Vec<u8>) {
    if (1..=MAX_CACHED_LEN).contains(&buffer.len()) {
        CACHE.with_borrow_mut(|cache| {
            let index = cache.partition_point(|cached| cached.len() <= buffer.len());
            cache.insert(index, buffer);
            if cache.len() > MAX_CACHED_COUNT {
                cache.remove(0);
            }
        });
    }
}
