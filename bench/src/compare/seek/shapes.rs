//! The map outputs of the seek-bound benchmarks, and the order in which reducers read them.

use std::time::Duration;

pub(super) const REDUCERS_PER_WAVE: u32 = 16;
/// The delay between the starts of consecutive reducers with [`Order::Staggered`].
const STAGGER_INTERVAL: Duration = Duration::from_millis(40);

#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub(super) name: &'static str,
    pub(super) map_count: u64,
    /// A multiple of [`REDUCERS_PER_WAVE`].
    partition_count: u32,
    mean_block_len: u32,
    sizes: Sizes,
    order: Order,
}

#[derive(Clone, Copy)]
enum Sizes {
    Equal,
    /// Uniformly distributed within 50% of the mean.
    Varied,
    /// A fifth of the blocks are empty, and the others are within 99% of the mean.
    Uneven,
}

#[derive(Clone, Copy, PartialEq)]
enum Order {
    /// A wave's reducers have consecutive partitions and start together. Each has its own random order of maps.
    Random,
    /// As `Random`, but every reducer requests the maps in ascending order.
    Ascending,
    /// As `Random`, but with `n` waves, each wave has every `n`th partition.
    Strided,
    /// As `Random`, but the reducers start [`STAGGER_INTERVAL`] apart.
    Staggered,
}

/// `--quick` runs the first of [`SHAPES`], up to this count.
pub(super) const MAIN_SHAPE_COUNT: usize = 3;
pub(super) const SHAPES: [Shape; 9] = [
    Shape::new("seek-2kib", 200, 64, 2 << 10, Sizes::Equal, Order::Random),
    Shape::new("seek-16kib", 100, 64, 16 << 10, Sizes::Equal, Order::Random),
    Shape::new("seek-256kib", 24, 32, 256 << 10, Sizes::Equal, Order::Random),
    Shape::new("seek-64kib", 48, 32, 64 << 10, Sizes::Varied, Order::Random),
    Shape::new("seek-2mib", 6, 32, 2 << 20, Sizes::Varied, Order::Random),
    Shape::new("seek-uneven", 60, 32, 24 << 10, Sizes::Uneven, Order::Random),
    Shape::new("seek-ascending", 48, 32, 12 << 10, Sizes::Varied, Order::Ascending),
    Shape::new("seek-strided", 32, 64, 8 << 10, Sizes::Varied, Order::Strided),
    Shape::new("seek-staggered", 60, 32, 20 << 10, Sizes::Varied, Order::Staggered),
];

/// One reduce task, which reads one partition of every map.
pub(super) struct Reducer {
    pub(super) partition: u32,
    pub(super) start_delay: Duration,
    pub(super) map_order: Vec<u64>,
}

/// Reducers that run concurrently, in ascending order of partition.
pub(super) type Wave = Vec<Reducer>;

impl Shape {
    const fn new(
        name: &'static str,
        map_count: u64,
        partition_count: u32,
        mean_block_len: u32,
        sizes: Sizes,
        order: Order,
    ) -> Self {
        Self { name, map_count, partition_count, mean_block_len, sizes, order }
    }

    /// Returns the options of `peer outputs`.
    pub(super) fn format_output_options(&self) -> String {
        let size_options = match self.sizes {
            Sizes::Equal => "--spread 0",
            Sizes::Varied => "--spread 0.5",
            Sizes::Uneven => "--spread 0.99 --empty 0.2",
        };
        format!("--shape {},{},{} {size_options}", self.map_count, self.partition_count, self.mean_block_len)
    }

    /// Returns waves that together read every block once. The result is the same on every call.
    pub(super) fn plan_waves(&self) -> Vec<Wave> {
        let wave_count = self.partition_count / REDUCERS_PER_WAVE;
        let plan_reducer = |wave_index, reducer_index| {
            let partition = match self.order {
                Order::Strided => reducer_index * wave_count + wave_index,
                _ => wave_index * REDUCERS_PER_WAVE + reducer_index,
            };
            let start_delay = match self.order {
                Order::Staggered => STAGGER_INTERVAL * reducer_index,
                _ => Duration::ZERO,
            };
            let mut map_order: Vec<_> = (0..self.map_count).collect();
            if self.order != Order::Ascending {
                fastrand::Rng::with_seed(u64::from(partition)).shuffle(&mut map_order);
            }
            Reducer { partition, start_delay, map_order }
        };
        let plan_wave =
            |wave_index| (0..REDUCERS_PER_WAVE).map(|index| plan_reducer(wave_index, index)).collect();
        (0..wave_count).map(plan_wave).collect()
    }
}
