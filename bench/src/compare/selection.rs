//! Decides which benchmarks run.

use anyhow::{Result, ensure};

use super::args::Args;

/// The values of `--only` that select several benchmarks.
const GROUPS: [&str; 4] = ["seek", "overload", "push", "job"];

/// What the selection needs to know about one benchmark.
#[derive(Clone, Copy)]
pub(super) struct Benchmark {
    pub(super) name: &'static str,
    /// Whether `--quick` includes it.
    pub(super) is_main: bool,
    pub(super) needs_spark: bool,
    pub(super) needs_slow_device: bool,
}

/// The benchmarks to run, and notices about those that were requested and cannot run.
pub(super) struct Selection {
    benchmarks: Vec<Benchmark>,
    pub(super) skip_notices: Vec<String>,
}

impl Selection {
    pub(super) fn new(args: &Args, mut benchmarks: Vec<Benchmark>) -> Result<Self> {
        let names: Vec<_> = benchmarks.iter().map(|benchmark| benchmark.name).chain(GROUPS).collect();
        for name in &args.only {
            ensure!(names.contains(&name.as_str()), "--only {name:?} is not one of {}", names.join(", "));
        }
        benchmarks.retain(|benchmark| benchmark.is_requested(args));
        let mut selection = Self { benchmarks, skip_notices: Vec::new() };
        if args.no_spark {
            selection.skip_benchmarks("--no-spark is set", |benchmark| benchmark.needs_spark);
        }
        if selection.needs_slow_device()
            && let Err(error) = croupier_slow_device::check_requirements()
        {
            selection.skip_benchmarks(&format!("{error:#}"), |benchmark| benchmark.needs_slow_device);
        }
        ensure!(!selection.benchmarks.is_empty(), "nothing to run: {}", selection.skip_notices.join("; "));
        Ok(selection)
    }

    pub(super) fn contains(&self, name: &str) -> bool {
        self.benchmarks.iter().any(|benchmark| benchmark.name == name)
    }

    pub(super) fn needs_slow_device(&self) -> bool {
        self.benchmarks.iter().any(|benchmark| benchmark.needs_slow_device)
    }

    fn skip_benchmarks(&mut self, reason: &str, is_affected: impl Fn(&Benchmark) -> bool) {
        let skipped = self.benchmarks.extract_if(.., |benchmark| is_affected(benchmark));
        let names: Vec<_> = skipped.map(|benchmark| benchmark.name).collect();
        if !names.is_empty() {
            self.skip_notices.push(format!("skipped {}: {reason}", names.join(", ")));
        }
    }
}

impl Benchmark {
    /// `--quick` narrows the default selection and a group, but not a benchmark that `--only` names.
    fn is_requested(&self, args: &Args) -> bool {
        let is_named = |name: &str| args.only.iter().any(|only| only == name);
        let is_in_named_group = GROUPS.iter().any(|group| is_named(group) && self.name.starts_with(group));
        is_named(self.name) || ((args.only.is_empty() || is_in_named_group) && (self.is_main || !args.quick))
    }
}
