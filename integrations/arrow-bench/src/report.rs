//! The table of results, in Markdown.

use crate::args::Case;
use crate::stages::Sample;

struct Metric {
    title: &'static str,
    decimal_count: usize,
    /// Whether the cell has Ballista's value divided by croupier's.
    has_ratio: bool,
    get_value: fn(&Sample) -> f64,
}

impl Metric {
    const fn from_seconds(title: &'static str, get_value: fn(&Sample) -> f64) -> Self {
        Self { title, decimal_count: 3, has_ratio: true, get_value }
    }

    fn compute_median(&self, samples: &[Sample]) -> Option<f64> {
        let mut values: Vec<_> = samples.iter().map(self.get_value).collect();
        values.sort_by(f64::total_cmp);
        values.get(values.len().saturating_sub(1) / 2).copied()
    }

    fn format_cell(&self, croupier_samples: &[Sample], ballista_samples: &[Sample]) -> String {
        let precision = self.decimal_count;
        let croupier = self.compute_median(croupier_samples).unwrap_or(f64::NAN);
        match self.compute_median(ballista_samples) {
            None => format!("{croupier:.precision$}"),
            Some(ballista) if self.has_ratio => {
                format!("{croupier:.precision$}, {ballista:.precision$} ({:.2}x)", ballista / croupier)
            }
            Some(ballista) => format!("{croupier:.precision$}, {ballista:.precision$}"),
        }
    }
}

const METRICS: [Metric; 7] = [
    Metric::from_seconds("Write", |sample| sample.write.elapsed.as_secs_f64()),
    Metric::from_seconds("Local read", |sample| sample.local_read.timing.elapsed.as_secs_f64()),
    Metric::from_seconds("Remote read", |sample| sample.remote_read.timing.elapsed.as_secs_f64()),
    Metric::from_seconds("Write and remote read", |sample| {
        (sample.write.elapsed + sample.remote_read.timing.elapsed).as_secs_f64()
    }),
    Metric::from_seconds("Their CPU time", |sample| {
        (sample.write.cpu_time + sample.remote_read.timing.cpu_time).as_secs_f64()
    }),
    Metric {
        title: "MB on disk",
        decimal_count: 1,
        has_ratio: true,
        get_value: |sample| sample.disk_bytes as f64 / 1e6,
    },
    Metric {
        title: "Mean rows in a batch",
        decimal_count: 0,
        has_ratio: false,
        get_value: |sample| sample.local_read.mean_batch_rows as f64,
    },
];

pub(crate) fn print_header() {
    println!(
        "Each cell has croupier's median, then Ballista's. Times are seconds. Ratios above 1 favor croupier.\n"
    );
    println!("| Case | {} |", METRICS.map(|metric| metric.title).join(" | "));
    println!("|{}", " --- |".repeat(1 + METRICS.len()));
}

pub(crate) fn print_row(case: Case, croupier_samples: &[Sample], ballista_samples: &[Sample]) {
    let cells = METRICS.map(|metric| metric.format_cell(croupier_samples, ballista_samples));
    println!("| `{case}` | {} |", cells.join(" | "));
}
