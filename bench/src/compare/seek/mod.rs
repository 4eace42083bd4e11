//! Fetching from a disk that must seek, when the shuffle is larger than memory.
//!
//! Reducers run in waves, and the page cache is evicted before each wave. Each measurement has a new server, so the
//! server's index cache starts empty. It runs once, because the modelled disk makes it repeatable.

mod readers;
mod shapes;

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use croupier_slow_device::{Counters, SlowDevice, Timing, evict_page_cache};
use readers::{CroupierClient, RangeReader, SparkClient, WaveReader};
use shapes::{MAIN_SHAPE_COUNT, SHAPES, Shape};

use super::args::Args;
use super::implementation::Implementation;
use super::row::{Row, Table, Target};
use super::selection::{Benchmark, Selection};
use crate::programs::{mount_slow_device, write_map_outputs};
use crate::server::Server;
use crate::units::MIB;

pub(super) const HARD_DISK: Timing =
    Timing { seek_time: Duration::from_millis(8), mib_per_second: Some(150) };
const EXECUTOR_DIRECTORY: &str = "executor";
const TARGET_SPEEDUP: f64 = 2.0;
const TARGET_FRACTION_OF_LIMIT: f64 = 0.55;
/// `--quick` divides the number of maps by this.
const QUICK_MAP_DIVISOR: u64 = 4;

pub(super) fn list_benchmarks() -> impl Iterator<Item = Benchmark> {
    SHAPES.iter().enumerate().map(|(index, shape)| Benchmark {
        name: shape.name,
        is_main: index < MAIN_SHAPE_COUNT,
        needs_spark: false,
        needs_slow_device: true,
    })
}

pub(super) fn run_benchmarks(
    args: &Args,
    selection: &Selection,
    directory: &Path,
    table: &mut Table,
) -> Result<()> {
    for (index, mut shape) in
        SHAPES.into_iter().enumerate().filter(|(_, shape)| selection.contains(shape.name))
    {
        if args.quick {
            shape.map_count = shape.map_count.div_ceil(QUICK_MAP_DIVISOR);
        }
        let options = shape.format_output_options();
        let device = mount_slow_device(|root| write_map_outputs(&root.join(EXECUTOR_DIRECTORY), &options))?;
        let comparison = Comparison { shape, device, directory };
        comparison.print_rows(args, index < MAIN_SHAPE_COUNT, table)?;
    }
    Ok(())
}

struct Comparison<'a> {
    shape: Shape,
    device: SlowDevice,
    /// A directory that is not on the slow device, for the service's state.
    directory: &'a Path,
}

impl Comparison<'_> {
    fn print_rows(&self, args: &Args, is_main: bool, table: &mut Table) -> Result<()> {
        use Implementation::{Croupier, Spark};
        let create_row = |comparison: &str, baseline_seconds: f64, croupier_seconds: f64, target| Row {
            label: format!("Fetch `{}`, {comparison}", self.shape.name),
            unit: "s",
            baseline: Some(baseline_seconds.into()),
            croupier: croupier_seconds.into(),
            target,
            is_charted: false,
        };
        let croupier_seconds = self.time_service(Croupier, Croupier)?;
        let limit_target = Target::FractionOfLimitTime(TARGET_FRACTION_OF_LIMIT);
        table.print_row(create_row("against the limit", self.time_limit()?, croupier_seconds, limit_target));
        if args.no_spark {
            return Ok(());
        }
        let target = Target::CostReduction(TARGET_SPEEDUP);
        let row =
            create_row("croupier's client", self.time_service(Spark, Croupier)?, croupier_seconds, target);
        table.print_row(Row { is_charted: is_main, ..row });
        if !args.quick {
            let spark_seconds = self.time_service(Spark, Spark)?;
            table.print_row(create_row(
                "Spark's client",
                spark_seconds,
                self.time_service(Croupier, Spark)?,
                target,
            ));
        }
        Ok(())
    }

    fn time_service(&self, server: Implementation, client: Implementation) -> Result<f64> {
        let description = format!("{server}'s server, {client}'s client");
        let state_root = tempfile::tempdir_in(self.directory)?;
        let server = Server::start(server.create_server_command(&[state_root.path(), self.device.path()])?)?;
        let peer = server.peer_addr();
        let directory = self.device.path().join(EXECUTOR_DIRECTORY);
        match client {
            Implementation::Spark => self.time_waves(&description, SparkClient::connect(&peer, &directory)?),
            Implementation::Croupier => {
                self.time_waves(&description, CroupierClient::connect(peer, &directory)?)
            }
        }
    }

    fn time_limit(&self) -> Result<f64> {
        let directory = self.device.path().join(EXECUTOR_DIRECTORY);
        self.time_waves("the limit", RangeReader::open(&directory, self.shape.map_count)?)
    }

    /// Returns the total seconds of all waves, and logs the device's counters.
    fn time_waves(&self, description: &str, mut reader: impl WaveReader) -> Result<f64> {
        let device = &self.device;
        // The first traversal reads directories and inodes, which the counters should not include.
        evict_page_cache(device.path())?;
        device.reset_counters()?;
        let mut seconds = 0.0;
        for wave in self.shape.plan_waves() {
            device.set_timing(HARD_DISK)?;
            let start = Instant::now();
            reader.read_wave(&wave)?;
            seconds += start.elapsed().as_secs_f64();
            device.set_timing(Timing::default())?;
            evict_page_cache(device.path())?;
        }
        let Counters { reads, seeks, bytes } = device.get_counters()?;
        let mib = bytes as f64 / MIB;
        eprintln!(
            "{}, {description}: {seconds:.2} s, {reads} reads, {seeks} seeks, {mib:.1} MiB",
            self.shape.name
        );
        Ok(seconds)
    }
}
