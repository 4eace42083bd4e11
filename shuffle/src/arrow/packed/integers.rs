//! Buffered integers, in the fewest bytes that their range allows.

use std::ops::Range;

use super::chunk::ChunkWriter;
use super::packing::{encode_zigzag, fold_bounds, write_constant, write_integers};
use super::types::Footprint;

/// The number of values that are narrowed together. They fit the L1 cache.
const PAGE_LEN: usize = 1024;

/// Integers in insertion order.
#[derive(Default)]
pub(super) struct IntegerBuffer {
    /// Each has [`PAGE_LEN`] values.
    pages: Vec<NarrowIntegers>,
    /// The values after those of `pages`.
    tail: Vec<i64>,
    /// The minimum and the maximum of `pages`.
    bounds: Option<(i64, i64)>,
    page_bytes: usize,
}

impl IntegerBuffer {
    pub(super) fn len(&self) -> usize {
        self.pages.len() * PAGE_LEN + self.tail.len()
    }

    #[inline]
    pub(super) fn push(&mut self, value: i64) {
        self.tail.push(value);
        if self.tail.len() == PAGE_LEN {
            self.finish_page();
        }
    }

    /// Appends each of `values`, through `convert`.
    #[inline]
    pub(super) fn extend<T>(&mut self, mut values: &[T], convert: impl Fn(&T) -> i64) {
        while let Some(page_values) = values.split_off(..PAGE_LEN - self.tail.len()) {
            self.tail.reserve_exact(page_values.len());
            self.tail.extend(page_values.iter().map(&convert));
            self.finish_page();
        }
        self.tail.extend(values.iter().map(convert));
    }

    /// Adds the memory of this buffer, whose values have at most `max_width` bytes.
    pub(super) fn add_footprint(&self, footprint: &mut Footprint, max_width: usize) {
        let width = self.bounds.map_or(max_width, |(min, max)| count_bytes(max.abs_diff(min)));
        footprint.buffered += self.page_bytes + self.tail.capacity() * size_of::<i64>();
        footprint.sorted += self.len() * width;
        footprint.max_sorted += self.len() * max_width;
    }

    /// Returns the values, each at its index in `ranks`.
    pub(super) fn sort(mut self, ranks: &[u32]) -> NarrowIntegers {
        self.finish_page();
        let (min, max) = self.bounds.unwrap_or_default();
        let mut sorted = NarrowIntegers::zeroed(min, max, ranks.len());
        for (page, ranks) in self.pages.into_iter().zip(ranks.chunks(PAGE_LEN)) {
            let delta = page.base.abs_diff(min);
            match_offsets!(&mut sorted.offsets, output => match_offsets!(
                &page.offsets,
                input => scatter_offsets(input.iter().copied(), delta, ranks, output),
                scatter_offsets(std::iter::repeat(0u8), delta, ranks, output)
            ), ());
        }
        sorted
    }

    #[inline(never)]
    fn finish_page(&mut self) {
        let Some(&first) = self.tail.first() else { return };
        let (min, max) = find_bounds(first, &self.tail);
        let mut page = NarrowIntegers::zeroed(min, max, self.tail.len());
        match_offsets!(&mut page.offsets, output => {
            for (offset, value) in output.iter_mut().zip(&self.tail) {
                *offset = Offset::truncate(value.wrapping_sub(min).cast_unsigned());
            }
        }, ());
        let (previous_min, previous_max) = self.bounds.unwrap_or((min, max));
        self.bounds = Some((min.min(previous_min), max.max(previous_max)));
        self.page_bytes += 2 * size_of_val(&page) + self.tail.len() * count_bytes(max.abs_diff(min));
        self.pages.push(page);
        self.tail.clear();
    }
}

/// Returns the minimum and the maximum of `values`, which start with `first`.
///
/// Baseline x86-64 has no vector comparison of 64 bits, so it compares distances from `first` where they fit fewer.
fn find_bounds(first: i64, values: &[i64]) -> (i64, i64) {
    let get_distance = |value: &i64| value.wrapping_sub(first);
    let distance_bits = values.iter().map(get_distance).fold(0, |bits, next| bits | encode_zigzag(next));
    let (min, max): (i64, i64) = match distance_bits {
        0 => (0, 0),
        1..=0xffff => fold_bounds(0, values.iter().map(|value| get_distance(value) as i16)),
        0x1_0000..=0xffff_ffff => fold_bounds(0, values.iter().map(|value| get_distance(value) as i32)),
        _ => return fold_bounds(first, values.iter().copied()),
    };
    // A distance that wrapped around overflows here.
    let bounds = first.checked_add(min).zip(first.checked_add(max));
    bounds.unwrap_or_else(|| fold_bounds(first, values.iter().copied()))
}

fn scatter_offsets<T: Offset>(
    input: impl Iterator<Item: Offset>,
    delta: u64,
    ranks: &[u32],
    output: &mut [T],
) {
    for (offset, &rank) in input.zip(ranks) {
        output[rank as usize] = T::truncate(offset.into() + delta);
    }
}

/// Integers as offsets from their minimum.
pub(super) struct NarrowIntegers {
    base: i64,
    offsets: Offsets,
}

impl NarrowIntegers {
    fn zeroed(min: i64, max: i64, len: usize) -> Self {
        let offsets = match count_bytes(max.abs_diff(min)) {
            0 => Offsets::AllZero,
            1 => Offsets::U8(vec![0; len]),
            2 => Offsets::U16(vec![0; len]),
            4 => Offsets::U32(vec![0; len]),
            _ => Offsets::U64(vec![0; len]),
        };
        Self { base: min, offsets }
    }

    /// Appends the values in `range` to `output`, through `convert`.
    #[inline]
    pub(super) fn copy_range<T>(
        &self,
        range: Range<usize>,
        output: &mut Vec<T>,
        mut convert: impl FnMut(i64) -> T,
    ) {
        let base = self.base;
        match_offsets!(
            &self.offsets,
            offsets => output.extend(offsets[range].iter().map(|&offset| convert(add_offset(base, offset)))),
            output.extend(range.map(|_| convert(base)))
        );
    }

    /// Writes the values in `range` to `chunk`.
    pub(super) fn write_range(&self, chunk: &mut ChunkWriter, range: Range<usize>) {
        if !range.is_empty() {
            match_offsets!(
                &self.offsets,
                offsets => write_integers(chunk, self.base, &offsets[range]),
                write_constant(chunk, self.base)
            );
        }
    }
}

#[inline]
fn add_offset(base: i64, offset: impl Offset) -> i64 {
    base.wrapping_add_unsigned(offset.into())
}

/// Returns the size of the smallest type of offset that holds `max_offset`.
fn count_bytes(max_offset: u64) -> usize {
    match max_offset {
        0 => 0,
        1..=0xff => 1,
        0x100..=0xffff => 2,
        0x1_0000..=0xffff_ffff => 4,
        _ => 8,
    }
}

enum Offsets {
    AllZero,
    U8(Vec<u8>),
    U16(Vec<u16>),
    U32(Vec<u32>),
    U64(Vec<u64>),
}

/// Evaluates `$body` with the vector of `$offsets` bound to `$vector`, or `$all_zero` if there is none.
macro_rules! match_offsets {
    ($offsets:expr, $vector:ident => $body:expr, $all_zero:expr) => {
        match $offsets {
            Offsets::AllZero => $all_zero,
            Offsets::U8($vector) => $body,
            Offsets::U16($vector) => $body,
            Offsets::U32($vector) => $body,
            Offsets::U64($vector) => $body,
        }
    };
}
use match_offsets;

trait Offset: Copy + Into<u64> {
    /// Returns the low bits of `value`.
    fn truncate(value: u64) -> Self;
}

macro_rules! implement_offset {
    ($($type:ty),*) => {$(
        impl Offset for $type {
            #[inline]
            fn truncate(value: u64) -> Self {
                value as Self
            }
        }
    )*};
}
implement_offset!(u8, u16, u32, u64);
