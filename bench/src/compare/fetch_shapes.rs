//! The shapes of the fetch benchmarks.

use super::selection::Benchmark;

pub(super) struct Shape {
    pub(super) name: &'static str,
    pub(super) description: &'static str,
    /// The options of `peer outputs`.
    pub(super) output_options: &'static str,
    /// The required speedup over Spark.
    pub(super) target_speedup: f64,
    flags: &'static [Flag],
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Flag {
    /// One of the five headline shapes, which `--quick` runs.
    Main,
    /// Also compares the servers' CPU time under Spark's client. Spark's must be this multiple of croupier's.
    ServerCpu(f64),
    /// Also times one pass from a warm page cache, after the server has closed its idle files.
    SinglePass,
    /// Also compares with the machine's limit, which `floor.c` measures.
    Limit,
    /// Times one pass from a cold page cache instead. It needs separate files, because pages that were read back
    /// are smaller, and slower to serve, than pages that were written.
    Cold,
    /// Limits the servers to 1,024 file descriptors.
    FewDescriptors,
    Encrypted,
}

#[rustfmt::skip]
pub(super) const SHAPES: [Shape; 16] = {
    use Flag::*;
    [
        Shape::new("tiny", "1 KiB blocks", "--shape tiny", 15.0, &[Main, ServerCpu(10.0), SinglePass]),
        Shape::new("small", "16 KiB", "--shape small", 4.0, &[Main, ServerCpu(4.0), SinglePass]),
        Shape::new("medium", "256 KiB", "--shape medium", 1.3, &[Main, Limit]),
        Shape::new("large", "8 MiB", "--shape large", 1.3, &[Main, Limit]),
        Shape::new("huge", "512 MiB, to disk", "--shape huge", 1.5, &[Main]),
        Shape::new("gcm", "256 KiB, AES-GCM", "--shape medium", 3.0, &[Encrypted]),
        Shape::new("block-100b", "100 bytes", "--shape 500,200,100", 3.0, &[]),
        Shape::new("block-28kib", "28 KiB", "--shape 128,64,28672", 3.0, &[]),
        Shape::new("block-64kib", "64 KiB", "--shape 128,64,65536", 1.0, &[]),
        Shape::new("sparse", "4 KiB, 95% empty", "--shape 1000,500,4096 --empty 0.95", 3.0, &[]),
        Shape::new("skewed", "300 MiB among 8 KiB", "--shape 200,100,8192 --giant 314572800", 1.0, &[]),
        Shape::new("many-maps", "20,000 maps, 1,024 descriptors", "--shape 20000,10,2048", 4.0, &[FewDescriptors]),
        Shape::new("tiny-cold", "one pass from a cold cache", "--shape tiny", 1.0, &[Cold]),
        Shape::new("small-cold", "one pass from a cold cache", "--shape small", 1.0, &[Cold]),
        Shape::new("medium-cold", "one pass from a cold cache", "--shape medium", 1.1, &[Cold]),
        Shape::new("large-cold", "one pass from a cold cache", "--shape large", 1.1, &[Cold]),
    ]
};

impl Shape {
    const fn new(
        name: &'static str,
        description: &'static str,
        output_options: &'static str,
        target_speedup: f64,
        flags: &'static [Flag],
    ) -> Self {
        Self { name, description, output_options, target_speedup, flags }
    }

    pub(super) fn get_cpu_target(&self) -> Option<f64> {
        self.flags
            .iter()
            .find_map(|flag| if let Flag::ServerCpu(factor) = flag { Some(*factor) } else { None })
    }

    pub(super) fn has_flag(&self, flag: Flag) -> bool {
        self.flags.contains(&flag)
    }
}

pub(super) fn list_benchmarks() -> impl Iterator<Item = Benchmark> {
    SHAPES.iter().map(|shape| Benchmark {
        name: shape.name,
        is_main: shape.has_flag(Flag::Main),
        needs_spark: true,
        needs_slow_device: false,
    })
}
